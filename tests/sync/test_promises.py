"""What a sync promises, over local paths, a node and ssh."""

import concurrent.futures
import contextlib
import fcntl
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
from sync.trees import litter, make, names, noise, patch, set_mtime, snapshot

from support import KIB, MIB, eventually
from tensorway import UsageError
from tensorway.sync import SyncError, sync_dir
from tensorway.sync.protocol.connection import Connection
from tensorway.sync.protocol.messages import Queued
from tensorway.sync.send.source import Source

SECOND = 10**9
THEN = 1_700_000_000 * SECOND


def test_a_tree_arrives_with_its_modes_mtimes_links_and_empty_folders(sync, source, target):
    files = {"a": "a", "empty": "", "none": None, "d/e/large": noise(1, 3 * MIB + 5), "d/link": Path("../a")}
    make(source, {**files, "dangling": Path("nowhere"), "d/shortcut": Path("e"), "locked/file": "x"})
    for name, mode in {"a": 0o400, "empty": 0o777, "none": 0o1777, "d/e": 0o2750, "locked": 0o555}.items():
        (source / name).chmod(mode)
    set_mtime(source / "a", -5 * SECOND - 7)
    report = sync(fsync=True)
    assert snapshot(target) == snapshot(source)
    assert (report["files_sent"], report["bytes_sent"]) == (4, 3 * MIB + 7)

    again = sync(fsync=True)
    assert (again["files_sent"], again["bytes_sent"], again["files_unchanged"]) == (0, 0, 4)
    assert snapshot(target) == snapshot(source)
    assert target.stat().st_mtime_ns == source.stat().st_mtime_ns


def test_any_name_that_linux_allows_arrives(sync, tmp_path):
    odd = ["new\nline", "-rf", " ", "$(touch pwned); `x` 'y' \"z\" *", os.fsdecode(b"\xff\xfe"), "é" * 127, "a:b", "\\"]
    source = make(tmp_path / "from $HOME; 'x'", {f"{name}/{name}": name.encode(errors="replace") for name in odd})
    target = tmp_path / os.fsdecode(b'to $(touch pwned) `x` "y" *%20#?\n\xff')
    sync(source, target)
    assert snapshot(target) == snapshot(source)


def test_holes_stay_holes_and_are_not_sent(sync, source, target):
    make(source, {"sparse": "head"})
    patch(source / "sparse", 40 * MIB, b"middle")
    os.truncate(source / "sparse", 60 * MIB)
    assert sync()["bytes_sent"] < 5 * MIB
    assert (target / "sparse").stat().st_blocks * 512 < 5 * MIB
    assert snapshot(target) == snapshot(source)


def test_slashes_change_nothing_and_one_file_is_a_source_too(sync, source, target):
    make(source, {"a": "a", "d/b": "b"})
    sync(f"{source}//", f"{target}/deep/er/")
    sync(source / "d/b", target)
    assert names(target) == ["b", "deep", "deep/er", "deep/er/a", "deep/er/d", "deep/er/d/b"]


def test_only_the_changed_blocks_of_a_large_file_are_sent(sync, source, target):
    size = 5 * MIB
    make(source, {"weights": noise(1, size), "log": noise(2, size)})
    shutil.copytree(source, target)
    patch(source / "weights", 1_234_567, noise(3, size // 100))
    patch(source / "log", size, b"one more line")
    report = sync()
    assert size // 100 <= report["bytes_sent"] < report["wire_bytes"] <= size * 0.02
    assert snapshot(target) == snapshot(source)


def test_a_file_that_the_target_holds_under_another_name_is_reused(sync, source, target):
    frozen = {f"shard-{number}": noise(number, 300 * KIB) for number in range(3)}
    make(target / "step_100", {**frozen, "head": noise("old", 300 * KIB)})
    make(source / "step_200", {**frozen, "head": noise("new", 300 * KIB)})
    (source / "step_200/shard-0").rename(source / "step_200/renamed")
    report = sync(delete=True)
    assert (report["bytes_sent"], report["bytes_reused"]) == (300 * KIB, 900 * KIB)
    assert snapshot(target) == snapshot(source)


def test_the_step_beside_the_target_is_reused(sync, source, target):
    make(target / "step_100", {"frozen": noise(1, MIB)})
    make(source, {"frozen": noise(1, MIB)})
    assert sync(goal=target / "step_200")["bytes_sent"] == 0
    assert snapshot(target / "step_200") == snapshot(source)


def test_a_new_file_of_an_old_size_is_sent_without_hashing(sync, source, target):
    header = noise("header", 8 * KIB)
    make(target, {"model": header + noise(1, 8 * MIB)})
    make(source, {"model": header + noise(2, 8 * MIB)})
    report = sync()
    # The hashes of its blocks would come to 8 KiB.
    assert (report["bytes_reused"], report["wire_bytes"] - report["bytes_sent"] < 4 * KIB) == (0, True)
    assert snapshot(target) == snapshot(source)


def test_an_mtime_that_differs_by_under_a_second_is_a_change(sync, source, target):
    for name, fraction in {"whole": 0, "not whole": 1}.items():
        set_mtime(make(target, {name: "old"}) / name, THEN + fraction)
        set_mtime(make(source, {name: "new"}) / name, THEN + 1000)
    assert sync()["files_sent"] == 2
    assert snapshot(target) == snapshot(source)


def test_a_copy_whose_mtime_lost_its_fraction_is_not_sent_again(sync, source, target):
    set_mtime(make(target, {"a": "same"}) / "a", THEN)
    set_mtime(make(source, {"a": "same"}) / "a", THEN + SECOND // 2)
    assert sync()["files_sent"] == 0
    assert snapshot(target) == snapshot(source)


def test_checksum_finds_a_change_whose_mtime_was_put_back(sync, source, target):
    make(source, {"small": "old", "large": noise(1, MIB), "same": noise(2, MIB), "touched": "t"})
    shutil.copytree(source, target)
    for name in ("small", "large"):
        mtime_ns = (source / name).stat().st_mtime_ns
        patch(source / name, 1, b"!")
        set_mtime(source / name, mtime_ns)
    assert sync()["files_sent"] == 0
    set_mtime(source / "touched", THEN)
    assert sync(checksum=True)["files_sent"] == 2
    assert snapshot(target) == snapshot(source)


def test_a_new_mode_does_not_reach_a_hard_linked_snapshot(sync, source, target, tmp_path):
    make(source, {"a": "a", "b": "b", "run": "#!"})
    shutil.copytree(source, target)
    (tmp_path / "kept").hardlink_to(target / "a")
    before = (tmp_path / "kept").stat().st_mode
    for name, mode in {"a": 0o600, "b": 0o600, "run": 0o6755}.items():
        (source / name).chmod(mode)
    assert sync()["bytes_sent"] == 0
    assert [(target / name).stat().st_mode & 0o7777 for name in ("a", "b", "run")] == [0o600, 0o600, 0o755]
    assert (tmp_path / "kept").stat().st_mode == before


def test_a_target_that_was_there_keeps_its_own_mode(sync, source, target):
    make(source, {"a": "a"}).chmod(0o700)
    make(target, {}).chmod(0o1777)
    sync()
    assert target.stat().st_mode & 0o7777 == 0o1777


def test_nothing_is_deleted_without_delete_and_excludes_protect(sync, source, target):
    make(source, {"keep": "k", "tmp/new": "x", "d/tmp/deep/new": "x", "d/new.log": "x", "d/wanted.log": "w"})
    make(target, {"extra": "e", "tmp/mine": "m", "gone/a": "a", "gone/b.log": "b", "void/a/b": None})
    exclude = ["tmp", "*.log", "!wanted.log"]
    assert sync(exclude=exclude)["files_deleted"] == 0
    assert {"extra", "gone/a"} < set(names(target))
    assert sync(exclude=exclude, delete=True)["files_deleted"] == 2
    assert names(target) == ["d", "d/wanted.log", "gone", "gone/b.log", "keep", "tmp", "tmp/mine"]


def test_delete_tells_spellings_apart_where_the_target_does(sync, source, target):
    make(source, {"Model": "new", "both": "1", "BOTH": "2", "\u00e9": "new"})
    make(target, {"model": "old", "mODEL": "old", "MODEL": "old", "e\u0301": "old"})
    assert sync(delete=True)["files_deleted"] == 4
    assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize("files", [None, {}, {"only.tmp": "x"}], ids=["missing", "empty", "all excluded"])
def test_delete_refuses_a_source_with_nothing_in_it(sync, source, target, files):
    if files is not None:
        make(source, files)
    before = snapshot(make(target, {"precious": "p"}))
    with pytest.raises(SyncError, match="No such file" if files is None else "would empty the target"):
        sync(delete=True, exclude=["*.tmp"])
    assert snapshot(target) == before


@pytest.mark.parametrize("files", [{"saves": None}, {"latest": Path("../nowhere")}, {"saves/a.tmp": "x"}], ids=str)
def test_delete_refuses_a_source_without_any_file(sync, source, target, files):
    make(source, files)
    make(target, {"saves/step_1/w": "whole"})
    with pytest.raises(SyncError, match="would empty the target"):
        sync(delete=True, exclude=["*.tmp"])
    assert (target / "saves/step_1/w").read_text() == "whole"


def test_files_and_links_give_way_but_a_full_folder_needs_delete(sync, source, target):
    make(target, {"file": "f", "link": Path("file"), "empty": None, "full/precious": "p"})
    make(source, {"file/in": "1", "link/in": "2", "empty": Path("full"), "full": "now a file"})
    with pytest.raises(SyncError, match=r"full is a folder with files in it.*--delete"):
        sync()
    assert (target / "full/precious").read_text() == "p"
    sync(delete=True)
    assert snapshot(target) == snapshot(source)


def test_links_in_the_target_are_never_followed(sync, source, target, tmp_path):
    outside = make(tmp_path / "outside", {"file": "mine", "folder/file": "mine", "large": noise(1, MIB)})
    make(target, {name: outside / name for name in ("file", "folder", "large")} | {"extra": outside / "folder"})
    make(target, {".tensorway-partial": outside / "folder"})
    make(source, {"file": "new", "folder/file": "new", "large": noise(1, MIB)})
    before = snapshot(outside)
    assert sync(delete=True)["bytes_reused"] == 0
    assert snapshot(outside) == before
    assert snapshot(target) == snapshot(source)


def test_a_hugging_face_snapshot_arrives_as_data_also_through_a_link(sync, target, tmp_path):
    hub = make(tmp_path / "hub", {"blobs/1": noise(1, MIB), "blobs/2": "{}", "more/x": "x", "more/y": Path("x")})
    links = {"model.safetensors": "../../blobs/1", "sub/config.json": "../../../blobs/2", "more": "../../more"}
    links |= {"alias": "model.safetensors", "absolute": hub / "snapshots/abc/sub", "lost": "../../blobs/3", "up": ".."}
    make(hub / "snapshots/abc", {name: Path(link) for name, link in links.items()})
    os.mkfifo(hub / "snapshots/abc/pipe")
    report = sync(make(tmp_path, {"latest": hub / "snapshots/abc"}) / "latest")
    shutil.rmtree(hub)
    assert (target / "alias").read_bytes() == noise(1, MIB)
    assert (target / "absolute/config.json").read_text() == "{}"
    assert {name: facts for name, facts in snapshot(target).items() if isinstance(facts, str)} == {
        "alias": "model.safetensors",
        "absolute": "sub",
        "more/y": "x",
    }
    assert report["skipped"] == ["lost", "pipe", "up"]


@pytest.mark.parametrize(("origin", "goal"), [("s", "s/"), ("s", "s/in/new"), ("s/in", "s"), ("s", "alias/in")])
def test_an_overlap_is_refused(sync, tmp_path, origin, goal):
    top = make(tmp_path / "top", {"s/a": "a", "s/in/b": "b", "alias": Path("s")})
    before = snapshot(top)
    with pytest.raises(UsageError, match="overlap"):
        sync(f"{top}/{origin}", f"{top}/{goal}", delete=True)
    assert snapshot(top) == before


def test_a_link_from_the_source_into_the_target_is_an_overlap(sync, source, target):
    make(target, {"blobs/1": "the only copy"})
    make(source, {"model": target / "blobs/1"})
    with pytest.raises(SyncError, match="overlaps a target"):
        sync(delete=True)
    assert names(target) == ["blobs", "blobs/1"]


def test_a_target_that_is_a_file_is_refused(sync, source, target):
    make(source, {"a": "a"})
    target.write_text("mine")
    with pytest.raises(SyncError, match="is a file"):
        sync()
    assert target.read_text() == "mine"


@pytest.mark.parametrize("checksum", [False, True])
def test_a_dry_run_names_the_changes_and_makes_none(sync, source, target, tmp_path, checksum):
    make(source, {"same": "s", "changed": noise(1, MIB), "d/new": "new", "link": Path("same")})
    make(target, {"changed": noise(2, MIB), "extra/a": "a", "d": "a file"})
    set_mtime(target / "changed", THEN)
    shutil.copy2(source / "same", target)
    before = snapshot(tmp_path)
    report = sync(dry_run=True, delete=True, checksum=checksum)
    assert (report["files_sent"], report["bytes_sent"], report["files_unchanged"]) == (2, MIB + 3, 1)
    assert report["targets"][0]["would_send"] == ["changed", "d/new", "link"]
    assert report["targets"][0]["would_delete"] == ["extra/a"]
    assert snapshot(tmp_path) == before


def test_max_size_refuses_before_anything_changes_and_counts_only_what_is_new(sync, source, target):
    make(source, {"a": bytes(600), "b": bytes(600)})
    with pytest.raises(SyncError, match=r"1\.2 KiB, which exceeds the limit of 1 KiB"):
        sync(max_size="1KiB")
    assert not target.exists()
    shutil.copy2(source / "a", make(target, {}))
    assert sync(max_size="1KiB")["files_sent"] == 1


def test_atomic_replaces_the_folder_and_never_touches_the_old_one(sync, source, target, tmp_path):
    make(source, {"same": noise(1, MIB), "changed": "old", "mode": "m"})
    sync(atomic=True, fsync=True)
    make(target, {"mine/file": "kept", "mine/link": Path("/elsewhere")})
    old = shutil.copytree(target, tmp_path / "old", symlinks=True, copy_function=os.link)
    before, folder = snapshot(old), target.stat().st_ino
    make(source, {"changed": "newer", "added": "a"})
    (source / "mode").chmod(0o600)
    assert sync(atomic=True)["files_sent"] == 2
    assert snapshot(target) == before | snapshot(source)
    assert (snapshot(old), target.stat().st_ino != folder, litter(tmp_path)) == (before, True, [])


def test_a_failed_atomic_sync_leaves_all_of_the_old(sync, source, target, tmp_path):
    before = snapshot(make(target, {"a": "old", "z/z/full/precious": "p"}))
    make(source, {"a": "newer", "z/z/full": "a file"})
    with pytest.raises(SyncError, match="--delete"):
        sync(atomic=True)
    assert (snapshot(target), litter(tmp_path)) == (before, [])


@pytest.mark.parametrize("atomic", [False, True])
def test_different_sources_into_one_target_at_once_all_arrive(sync, target, tmp_path, atomic):
    sources = [
        make(tmp_path / name, {f"d/{name}{number}": noise(number, 100 * KIB) for number in range(10)}) for name in "abc"
    ]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert all(report["ok"] for report in pool.map(lambda source: sync(source, atomic=atomic), sources))
    assert names(target) == sorted({name for source in sources for name in names(source)})
    assert not litter(tmp_path)


def test_a_sync_waits_for_the_one_before_it(sync, source, target, monkeypatch):
    def note(message):
        if isinstance(message, Queued):
            queued.set()
        return message

    # Whichever end this process is, the message passes through it.
    queued, send, receive = threading.Event(), Connection.send, Connection.receive
    monkeypatch.setattr(Connection, "send", lambda self, message, *payload: send(self, note(message), *payload))
    monkeypatch.setattr(Connection, "receive", lambda self: note(receive(self)))
    make(source, {"a": "a"})
    held = os.open(make(target, {}), os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(sync)
        seen = (queued.wait(60), waiting.done(), names(target))
        os.close(held)
    assert (seen, waiting.result()["files_sent"]) == ((True, False, []), 1)


@contextlib.contextmanager
def meanwhile(action):
    def repeat():
        while not stop.is_set():
            action()

    stop = threading.Event()
    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_files_that_come_and_go_do_not_stop_the_rest(sync, source, target):
    make(source, {f"stays-{number}": "s" for number in range(50)})

    def flicker():
        make(source, {"brief": "b", "briefer/inner": "i"})
        (source / "brief").unlink()
        shutil.rmtree(source / "briefer")

    with meanwhile(flicker):
        report = sync()
    assert len([name for name in names(target) if name.startswith("stays")]) == 50
    assert set(report["vanished"]) <= {"brief", "briefer", "briefer/inner"}


@pytest.mark.parametrize("sync", ["local", "to-node"], indirect=True)
def test_what_vanished_is_listed_and_its_old_copy_spared(sync, source, target, monkeypatch):
    def vanishing(self):
        for batch in batches(self):
            (source / "brief").unlink(missing_ok=True)
            shutil.rmtree(source / "folder", ignore_errors=True)
            yield batch

    make(source, {"stays": "s", "brief": "new", "folder/inner": "new"})
    make(target, {"brief": "older", "folder/inner": "older"})
    batches = Source.batches
    monkeypatch.setattr(Source, "batches", vanishing)
    assert sync(delete=True)["vanished"] == ["brief", "folder"]
    assert names(target) == ["brief", "folder", "folder/inner", "stays"]


def test_a_file_that_keeps_being_rewritten_is_refused_and_the_rest_arrives(sync, source, target):
    make(source, {"busy": bytes(4 * MIB), "calm": "c"})
    make(target, {"busy": "old", "extra": "e"})
    with (source / "busy").open("r+b", buffering=0) as file:

        def rewrite():
            os.pwrite(file.fileno(), os.urandom(8), 2 * MIB)
            time.sleep(0.002)

        with meanwhile(rewrite), pytest.raises(SyncError, match="busy kept changing while it was read"):
            sync(delete=True)
    assert {name: (target / name).read_text() for name in names(target)} == {"busy": "old", "calm": "c", "extra": "e"}


def test_a_log_that_is_being_appended_to_arrives_as_far_as_it_was(sync, source, target):
    log = make(source, {"log": "line\n"}) / "log"
    with log.open("ab", buffering=0) as file, meanwhile(lambda: (file.write(b"line\n"), time.sleep(0.002))):
        eventually(lambda: log.stat().st_size > 50)
        sync()
    assert len((target / "log").read_bytes()) > 50
    assert log.read_bytes().startswith((target / "log").read_bytes())


@pytest.mark.parametrize(("count", "width"), [(255, 1), (256, 1), (257, 1), (1100, 1), (300, 255)])
def test_every_name_of_a_folder_arrives_wherever_its_listings_end(source, target, count, width):
    make(source, {f"{number:0{width}}": "" if number % 50 else None for number in range(count)})
    sync_dir(source, target, fsync=False)
    assert snapshot(target) == snapshot(source)


def test_a_flush_in_the_middle_of_a_listing_does_not_lose_its_folder(source, target, tmp_path, monkeypatch):
    files = {f"{folder:02}/{folder}-{number}": "same" for folder in range(12) for number in range(3)}
    sync_dir(make(source, files), target, fsync=False)
    shutil.copytree(target, tmp_path / "snapshot", copy_function=os.link)
    for name in files:
        (source / name).chmod(0o600)
    monkeypatch.setattr("tensorway.sync.receive.tree._MAX_WAITING", 34)
    assert sync_dir(source, target)["files_sent"] == 0
    assert snapshot(target) == snapshot(source)
