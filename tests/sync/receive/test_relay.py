import fcntl
import os
import shutil
import threading

import pytest
from sync.hosts import FileNode, Link
from sync.trees import litter, make, noise, patch, set_mtime, snapshot

from support import KIB, MIB, eventually
from tensorway import UsageError
from tensorway.sync import SyncError, sync_dir
from tensorway.sync.protocol import messages
from tensorway.sync.protocol.connection import Connection
from tensorway.sync.send import sender

SIZE = 6 * MIB + 300 * 4 * KIB


@pytest.fixture
def source(source):
    small = {f"d{number % 150}/{number}": noise(number, 4 * KIB) for number in range(300)}
    return make(source, {"large": noise("large", 6 * MIB), **small})


@pytest.fixture
def folders(tmp_path):
    return [tmp_path / name for name in "abcd"]


def all_match(source, folders):
    return [snapshot(folder) for folder in folders] == [snapshot(source)] * len(folders)


def test_for_four_targets_the_source_sends_about_one_copy(file_node, source, folders):
    with Link(file_node) as link:
        report = sync_dir(source, link.at(folders[0]), *map(file_node.at, folders[1:]), fsync=False)
    assert all_match(source, folders)
    assert SIZE == report["bytes_sent"] < link.sent < 1.05 * SIZE
    assert [target["bytes_sent"] for target in report["targets"]] == [SIZE] * 4
    assert [bool(target["relayed_by"]) for target in report["targets"]] == [False, True, True, True]


def test_a_relay_passes_a_file_on_before_it_has_all_of_it(file_node, tmp_path, folders):
    def hold_back_the_end(data, before):
        if before > 4 * MIB and not passed.is_set():
            eventually(lambda: any(path.stat().st_size >= 2 * MIB for path in folders[1].glob(".*/*")))
            passed.set()
        return data

    source = make(tmp_path / "one", {"large": noise(1, 6 * MIB)})
    passed = threading.Event()

    with Link(file_node, hold_back_the_end) as link:
        sync_dir(source, link.at(folders[0]), file_node.at(folders[1]), fsync=False, timeout=60)
    assert passed.is_set()
    assert all_match(source, folders[:2])


@pytest.mark.parametrize("options", [{}, {"atomic": True}, {"checksum": True}], ids=str)
def test_targets_in_unlike_states_each_get_what_they_lack(file_node, source, folders, tmp_path, options):
    for folder in folders[:2]:
        shutil.copytree(source, folder)
    patch(folders[1] / "large", MIB, b"an older version")
    make(folders[3], {"extra": "e"})
    report = sync_dir(source, *map(file_node.at, folders), delete=True, fsync=False, **options)
    assert all_match(source, folders)
    assert report["bytes_sent"] < 1.05 * SIZE
    assert not litter(tmp_path)


@pytest.mark.parametrize(("room", "together"), [(64 * MIB, messages.MAX_OPEN_FILES), (800 * KIB, 10), (KIB, 1)])
def test_edited_files_do_not_wait_for_one_anothers_answers(file_node, tmp_path, folders, monkeypatch, room, together):
    def note(self, message):
        under_way.append(under_way[-1] + isinstance(message, messages.Begin) - isinstance(message, messages.End))
        if isinstance(message, messages.Compare) and message.file == 0:
            patch(source / "0/file", 0, b"while it was read")
        post(self, message)

    source = make(tmp_path / "many", {f"{number}/file": noise(number, 80 * KIB) for number in range(80)})
    for folder in folders[:2]:
        shutil.copytree(source, folder)
    for number in range(80):
        patch(source / f"{number}/file", number * KIB, b"an edit")
    post, under_way = Connection.post, [0]
    monkeypatch.setattr(Connection, "post", note)
    monkeypatch.setattr(sender, "_OPEN_BYTES", room)
    report = sync_dir(source, *map(file_node.at, folders[:2]), fsync=False)
    assert all_match(source, folders[:2])
    assert (max(under_way), report["bytes_sent"] < 90 * 4 * KIB) == (together, True)


def test_an_edited_file_of_one_piece_costs_one_round_trip(file_node, tmp_path, target, monkeypatch):
    source = make(tmp_path / "two", {name: noise(name, 80 * KIB) for name in "ab"})
    shutil.copytree(source, target)
    for name in "ab":
        patch(source / name, 0, b"an edit")
        set_mtime(source / name, 0)
    post, posted = Connection.post, []
    monkeypatch.setattr(Connection, "post", lambda self, message: (posted.append(type(message)), post(self, message)))
    assert sync_dir(source, file_node.at(target), fsync=False)["bytes_sent"] == 2 * 4 * KIB
    assert posted[1:-1] == [messages.Begin, messages.Compare] * 2 + [messages.End] * 2


def test_a_damaged_copy_that_a_relay_skipped_does_not_spread(file_node, source, folders):
    shutil.copytree(source, folders[0])
    for name in ("large", "d0/0"):
        patch(folders[0] / name, 5, b"rot")
        set_mtime(folders[0] / name, (source / name).stat().st_mtime_ns)
    sync_dir(source, *map(file_node.at, folders[:2]), fsync=False)
    assert all_match(source, folders[1:2])


@pytest.mark.parametrize("broken", range(3))
def test_a_target_that_fails_does_not_fail_the_others(file_node, source, folders, broken):
    make(source, {"d99/clash": "a file"})
    make(folders[broken], {"d99/clash/precious": "p"})
    with pytest.raises(SyncError, match="--delete") as raised:
        sync_dir(source, *map(file_node.at, folders[:3]), fsync=False)
    assert [target["ok"] for target in raised.value.report["targets"]] == [number != broken for number in range(3)]
    assert all_match(source, [folder for folder in folders[:3] if folder != folders[broken]])


def test_a_target_that_is_down_or_cut_off_does_not_fail_the_others(file_node, source, folders):
    with (
        Link(file_node, admits=lambda number: False) as down,
        Link(file_node, lambda data, before: data if before < MIB else None) as cut,
        pytest.raises(SyncError) as raised,
    ):
        sync_dir(source, down.at(folders[0]), file_node.at(folders[1]), cut.at(folders[2]), file_node.at(folders[3]))
    assert [target["ok"] for target in raised.value.report["targets"]] == [False, True, False, True]
    assert all_match(source, folders[1::2])


def test_a_target_that_its_relay_cannot_reach_is_served_by_the_source(file_node, source, folders):
    # The caller's connection comes first, and the relay's second.
    with Link(file_node, admits=lambda number: number != 1) as link:
        report = sync_dir(source, file_node.at(folders[0]), link.at(folders[1]), file_node.at(folders[2]), fsync=False)
    assert all_match(source, folders[:3])
    assert report["bytes_sent"] == 2 * SIZE


def test_a_relay_does_not_write_where_an_address_means_another_place(file_node, source, folders, tmp_path):
    def move_the_link_for_the_relay(number):
        (tmp_path / "moving").unlink(missing_ok=True)
        (tmp_path / "moving").symlink_to(folders[2] if number == 1 else folders[1])
        return True

    with Link(file_node, admits=move_the_link_for_the_relay) as link:
        sync_dir(source, file_node.at(folders[0]), link.at(tmp_path / "moving"), fsync=False)
    assert all_match(source, folders[:2])
    assert not folders[2].exists()


def test_a_busy_target_does_not_hold_up_its_relay(file_node, source, folders):
    def let_go():
        eventually(lambda: not litter(folders[0]) and all_match(source, folders[:1]), 100)
        os.close(held)

    held = os.open(make(folders[1], {}), os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    threading.Thread(target=let_go).start()
    sync_dir(source, *map(file_node.at, folders[:2]), fsync=False)
    assert all_match(source, folders[:2])


def test_local_and_remote_targets_mix_and_a_node_is_a_source_for_others(file_node, source, folders):
    targets = [file_node.at(folders[0]), folders[1], folders[2]]
    assert sync_dir(file_node.at(source), *targets, fsync=False)["bytes_sent"] == SIZE
    assert all_match(source, folders[:3])


@pytest.mark.parametrize("reachable", [True, False])
def test_between_nodes_the_bytes_go_directly_or_else_through_the_caller(file_node, source, folders, reachable):
    with Link(file_node, admits=lambda number: reachable or number != 1) as link:
        report = sync_dir(file_node.at(source), link.at(folders[0]), file_node.at(folders[1]), fsync=False)
    assert all_match(source, folders[:2])
    assert report["bytes_sent"] == SIZE


def test_targets_that_overlap_are_refused(file_node, source, folders):
    with pytest.raises(UsageError, match="overlap"):
        sync_dir(source, folders[0], file_node.at(folders[0] / "inner"))
    assert not folders[0].exists()


def test_a_node_with_another_token_fails_alone(file_node, source, folders, tmp_path):
    with FileNode(tmp_path / "state", tmp_path, token="another") as other, pytest.raises(SyncError, match="token"):
        sync_dir(source, other.at(folders[0]), file_node.at(folders[1]), fsync=False)
    assert all_match(source, folders[1:2])
    assert not folders[0].exists()
