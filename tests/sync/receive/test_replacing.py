"""What may replace a good copy, and when."""

import contextlib
import errno
import fcntl
import mmap
import os
from pathlib import Path

import pytest
from sync.hosts import Link
from sync.trees import litter, make, names, noise, snapshot

from support import KIB, MIB
from tensorway.sync import SyncError, sync_dir


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    """In this process, a writer that has paused at all has paused for long."""
    monkeypatch.setattr("tensorway.sync.send.reading.RECENT_NS", 0)


@contextlib.contextmanager
def being_written(path, data, mode="wb"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode, buffering=0) as file:
        file.write(data)
        yield file


@pytest.mark.parametrize("options", [{}, {"atomic": True, "checksum": True}], ids=str)
def test_half_a_checkpoint_does_not_replace_a_whole_one(sync, source, target, tmp_path, options):
    whole = noise("old", 2 * MIB)
    make(source, {"last.pt": whole, "latest": "1", "old": "o"})
    sync()
    before = snapshot(target)
    (make(source, {"latest": "22"}) / "old").unlink()
    with being_written(source / "last.pt", noise("new", MIB)) as file:
        with pytest.raises(SyncError, match=r"last\.pt is open for writing.*once it is closed") as raised:
            sync(delete=True, **options)
        assert (snapshot(target), litter(tmp_path)) == (before, [])
        assert raised.value.report["open_for_writing"] == ["last.pt"]
        file.write(noise("rest", MIB))
    sync(delete=True, **options)
    assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize(
    ("old", "written", "mode"),
    [
        (b"whole", b"", "wb"),
        (b"whole", b"who", "wb"),
        (b"whole", b"longer, but another", "wb"),
        (b"whole", b"wh", "ab"),
        (noise(1, MIB), noise(1, MIB - 1) + b"in place", "wb"),
        (Path("step_1"), b"half", "wb"),
    ],
    ids=["emptied", "a prefix", "longer", "appended anew", "large", "a link"],
)
@pytest.mark.parametrize("leases", [True, False])
def test_an_open_file_replaces_nothing_but_its_own_start(source, target, monkeypatch, old, written, mode, leases):
    def without_leases(fd, command, *rest):
        if command == fcntl.F_SETLEASE:
            raise OSError(errno.EACCES, "as for another user's file")
        return control(fd, command, *rest)

    control, before = fcntl.fcntl, snapshot(make(target, {"file": old}))
    if not leases:
        monkeypatch.setattr(fcntl, "fcntl", without_leases)
    with being_written(source / "file", written, mode), pytest.raises(SyncError, match="open for writing"):
        sync_dir(source, target, fsync=False)
    assert snapshot(target) == before


@pytest.mark.parametrize(
    ("old", "ok"),
    [
        (None, True),
        ({}, True),
        ({"d/open": ""}, True),
        ({"d/open": "ha"}, True),
        ({"d/open": "who"}, False),
        ({"d/open": "half and more"}, False),
        ({"d/open": Path("other")}, False),
        ({"d/open/w": "w"}, False),
        ({"d": "a file"}, False),
        ({"d": Path()}, False),
    ],
    ids=str,
)
def test_a_dry_run_says_of_an_open_file_what_the_sync_will(sync, source, target, old, ok):
    def outcome(**options):
        try:
            report = sync(delete=True, **options)
        except SyncError as error:
            report = error.report
        return report["ok"], report["open_for_writing"], report["files_sent"], report["targets"][0]["error"]

    before = {} if old is None else snapshot(make(target, old))
    with being_written(source / "d/open", b"half", "ab"):
        predicted = outcome(dry_run=True)
        assert (snapshot(target), predicted[:2]) == (before, (ok, ["d/open"]))
        assert outcome() == predicted


def test_what_is_new_arrives_beside_an_open_file_under_max_size_too(source, target):
    make(target, {"last.pt": "whole"})
    with being_written(make(source, {"new": "n"}) / "last.pt", b"half"), pytest.raises(SyncError, match="is open"):
        sync_dir(source, target, max_size="1MiB", fsync=False)
    assert [(target / name).read_text() for name in ("last.pt", "new")] == ["whole", "n"]


@pytest.mark.parametrize("name", ["step_{}/model.pt", "epoch={}-loss=0.{}.ckpt"])
def test_delete_keeps_the_last_checkpoint_while_the_next_is_being_written(source, target, name):
    old, new = name.format(9, 75), name.format(10, 5)
    make(target, {old: "whole", "extra": "e", "log-1": "rotated"})
    with being_written(source / new, b"half"), being_written(source / "log-2", b"line", "ab"):
        for _ in range(2):
            assert new in sync_dir(source, target, delete=True, fsync=False)["open_for_writing"]
            assert [(target / each).exists() for each in (old, "extra", "log-1")] == [True, False, False]
    sync_dir(source, target, delete=True, fsync=False)
    assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize("checksum", [False, True])
def test_the_copy_of_a_mapped_file_follows_writes_that_move_no_time(source, tmp_path, checksum):
    targets = [tmp_path / "first", tmp_path / "relayed"]
    with (make(source, {"array": bytes(MIB)}) / "array").open("r+b") as file, mmap.mmap(file.fileno(), 0) as array:
        array[:4] = b"half"
        for _ in range(2):
            sync_dir(source, *targets, checksum=checksum, fsync=False)
        array[:4] = b"done"
    sync_dir(source, *targets, fsync=False)
    assert [snapshot(each) for each in targets] == [snapshot(source)] * 2


def test_a_folder_with_an_open_file_does_not_replace_a_file(source, target):
    before = snapshot(make(target, {"last.ckpt": "whole"}))
    with being_written(source / "last.ckpt/shard", b"half"), pytest.raises(SyncError, match="open for writing"):
        sync_dir(source, target, fsync=False)
    assert snapshot(target) == before


@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_an_open_log_arrives_and_grows(source, target, mode):
    with being_written(source / "log", b"one\n", mode) as file:
        for more in (b"two\n", noise(1, MIB), b"three\n"):
            file.write(more)
            assert sync_dir(source, target, delete=True, fsync=False)["open_for_writing"] == ["log"]
            assert (target / "log").read_bytes() == (source / "log").read_bytes()
    sync_dir(source, target, fsync=False)
    assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize("size", [KIB, MIB])
def test_each_target_of_a_chain_keeps_its_own_copy_from_an_open_file(source, tmp_path, size):
    targets = [tmp_path / "none", make(tmp_path / "whole", {"file": "whole"}), make(tmp_path / "start", {"file": "a"})]
    with being_written(source / "file", b"a" * size), pytest.raises(SyncError) as raised:
        sync_dir(source, *targets, fsync=False)
    assert [each["ok"] for each in raised.value.report["targets"]] == [True, False, True]
    assert [(each / "file").read_text() for each in targets] == ["a" * size, "whole", "a" * size]


@pytest.mark.parametrize("fault", ["cut", "open file"])
def test_nothing_is_replaced_until_all_that_is_new_has_arrived(file_node, source, target, fault):
    def version(step):
        pointers = {"latest": f"step_{step}", "a/tracker.txt": str(step), "a/last.pt": noise(step, MIB + step)}
        return {**pointers, f"step_{step}/w": noise(-step, 4 * MIB), "z/busy": str(step)}

    before = snapshot(make(target, {**version(1), "a/sharded": "one file so far"}))
    make(source, {**version(20), "a/sharded/deep/part": "p"})
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(
            Link(file_node, lambda data, sent: None if fault == "cut" and sent > 3 * MIB else data)
        )
        if fault == "open file":
            stack.enter_context(being_written(source / "z/busy", b"half"))
        with pytest.raises(SyncError):
            sync_dir(source, link.at(target), fsync=False)
    after = snapshot(target)
    assert [name for name, facts in before.items() if facts[2] and after[name] != facts] == []
    report = sync_dir(source, file_node.at(target), delete=True, fsync=False)
    assert snapshot(target) == snapshot(source)
    # What was held when the link was cut is not sent again.
    assert report["bytes_sent"] < 4 * MIB


@pytest.mark.parametrize("latest", ["step_1", Path("step_1")], ids=["file", "link"])
def test_a_first_sync_that_fails_leaves_no_latest(file_node, source, target, latest):
    make(source, {"latest": latest, "step_1/w": noise(1, 4 * MIB)})
    with Link(file_node, lambda data, sent: data if sent < 2 * MIB else None) as link, pytest.raises(SyncError):
        sync_dir(source, link.at(target), fsync=False)
    assert "latest" not in names(target)


def test_replacements_land_large_then_small_then_pointers(source, target, monkeypatch):
    make(target, {"latest": "1", "meta": "1", "z/weights": "1"})
    make(source, {"latest": "22", "meta": "22", "z/weights": noise(1, MIB), "z/z/new": "n"})
    rename, landed = os.rename, []
    monkeypatch.setattr(os, "rename", lambda old, new, **at: (landed.append(new), rename(old, new, **at)))
    sync_dir(source, target, fsync=False)
    assert [name for name in landed if name.isalpha()] == [b"new", b"weights", b"meta", b"latest"]
