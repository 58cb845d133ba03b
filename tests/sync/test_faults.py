"""Cut links, stalls, full disks, kills, and files that change under the reader."""

import contextlib
import errno
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from sync.hosts import FileNode, Link
from sync.trees import WORK, litter, make, names, noise, patch, set_mtime, snapshot

import tensorway
from support import KIB, MIB, eventually, pause
from tensorway.sync import SyncError, coordinator, sync_dir
from tensorway.sync.fs import kernel, mounts
from tensorway.sync.locations import parse_location
from tensorway.sync.protocol import blocks
from tensorway.sync.protocol.connection import Connection
from tensorway.sync.protocol.messages import Options


def cut_after(size):
    return lambda data, before: data if before < size else None


def in_child(action):
    """Forked, since a new interpreter would spend most of its life on imports."""
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    return child


@pytest.mark.parametrize("atomic", [False, True])
def test_an_interrupted_file_is_resumed(file_node, source, target, tmp_path, atomic):
    make(source, {"a/first": noise(0, 3 * MIB), "b/large": noise(1, 12 * MIB)})
    before = snapshot(make(target, {"b/large": "old"}))
    with Link(file_node, cut_after(12 * MIB)) as link, pytest.raises(SyncError, match="hung up before the end"):
        sync_dir(source, link.at(target), atomic=atomic, fsync=False)
    assert snapshot(target)["b/large"] == before["b/large"]
    # What has arrived is checked, not believed.
    patch(source / "b/large", 0, b"changed meanwhile")
    assert sync_dir(source, file_node.at(target), atomic=atomic, fsync=False)["bytes_sent"] < 5 * MIB
    assert (snapshot(target), litter(tmp_path)) == (snapshot(source), [])


def test_links_and_full_folders_are_replaced_only_once_all_else_has_arrived(file_node, source, target):
    make(target, {"step_1/w": "1", "latest": Path("step_1"), "model/w": "old", "weights": "old", "state/w": "old"})
    make(source, {"step_2/w": noise(1, 4 * MIB), "state": "a file now", "weights": Path("step_2/w")})
    make(source, {"latest": Path("step_2"), "model": Path("step_2")})
    before = snapshot(target)
    with Link(file_node, cut_after(2 * MIB)) as link, pytest.raises(SyncError):
        sync_dir(source, link.at(target), delete=True, fsync=False)
    assert snapshot(target).items() >= before.items()
    sync_dir(source, file_node.at(target), delete=True)
    assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize("command", ["rm", "sync", "relay"])
def test_an_interrupt_stops_the_deleting(source, target, tmp_path, monkeypatch, command):
    def hang_up_and_tell(connection):
        hang_up(connection)
        if command != "relay" or threading.current_thread().name == "tensorway-relay":
            hung_up.set()

    def interrupt(name, *, dir_fd):
        unlink(name, dir_fd=dir_fd)
        if name.startswith(b"old") and not hung_up.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            hung_up.wait(60)

    make(target, {f"old-{number}": "" for number in range(10)})
    unlink, hang_up, hung_up = os.unlink, Connection.interrupt, threading.Event()
    monkeypatch.setattr(Connection, "interrupt", hang_up_and_tell)
    run = {
        "rm": lambda: coordinator.remove(parse_location(target), Options()),
        "sync": lambda: sync_dir(make(source, {"new": ""}), target, delete=True),
        "relay": lambda: sync_dir(make(source, {"new": ""}), tmp_path / "first", target, delete=True),
    }[command]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patched:
        patched.setattr(os, "unlink", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run()
    signal.signal(signal.SIGINT, handler)
    assert len(list(target.glob("old-*"))) == 9


def test_a_hole_replaces_what_an_interrupted_sync_left_there(file_node, source, target):
    make(source, {"file": noise(1, 6 * MIB)})
    with Link(file_node, cut_after(4 * MIB)) as link, pytest.raises(SyncError):
        sync_dir(source, link.at(target))
    make(source, {"file": ""})
    patch(source / "file", 2 * MIB, b"after a hole")
    sync_dir(source, file_node.at(target))
    assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize("size", [60 * KIB, 3 * MIB])
def test_a_bit_that_flips_on_the_way_never_reaches_the_target(file_node, source, target, size):
    def flip(data, before):
        at = size // 2 - before
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] if 0 <= at < len(data) else data

    make(source, {"file": noise(1, size)})
    make(target, {"file": "old"})
    with Link(file_node, flip) as link, pytest.raises(SyncError, match="damaged on the way"):
        sync_dir(source, link.at(target))
    assert (target / "file").read_text() == "old"


def test_a_stalled_node_gives_one_line_and_the_old_file_is_whole(source, target, tmp_path):
    def stall(data, before):
        if before > MIB and not stopped:
            stopped.extend(node.sessions())
            pause(stopped[0])
        return data

    make(source, {"file": noise(1, 8 * MIB)})
    make(target, {"file": "old"})
    stopped = []
    with FileNode(tmp_path / "state", tmp_path) as node, Link(node, stall) as link:
        sync_dir(source / "file", node.at(tmp_path / "warm"))
        eventually(lambda: not node.sessions())
        with pytest.raises(SyncError, match=r"^[^\n]*has not answered for 2 s[^\n]*$"):
            sync_dir(source, link.at(target), timeout=2)
        with tensorway.connect(node.address, timeout=20) as cache:
            assert cache.put(["the cache"], [b"goes on"]).ok
    assert (target / "file").read_text() == "old"
    eventually(lambda: not stopped[0].is_running() or stopped[0].status() == psutil.STATUS_ZOMBIE)


def test_a_slow_disk_is_not_taken_for_a_stall(source, target, monkeypatch):
    fsync, waits = os.fsync, [3]
    monkeypatch.setattr(os, "fsync", lambda fd: (time.sleep(waits.pop() if waits else 0), fsync(fd)))
    assert sync_dir(make(source, {"a": "a"}), target, timeout=2)["ok"]


def test_a_stalled_sender_gives_up_its_turn(file_node, source, target):
    make(source, {"file": noise(1, 4 * MIB)})
    with Link(file_node, lambda data, before: data if before < MIB else b"") as link:
        child = in_child(lambda: sync_dir(source, link.at(target), timeout=2))
        eventually(lambda: litter(target))
        sync_dir(source, file_node.at(target))
        child.kill()
        child.join()
    assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize(("count", "kind"), [(1, b"ext4"), (40, b"ext4"), (40, b"fuse")])
def test_everything_is_flushed_before_it_takes_its_name(source, target, monkeypatch, count, kind):
    def note_syncfs(fd):
        calls.append("syncfs")
        flushed.update(path.lstat().st_ino for path in [target, *target.rglob("*")])

    def note_fsync(fd):
        calls.append("fsync")
        flushed.add(os.fstat(fd).st_ino)

    def check_rename(old, new, *, src_dir_fd, dst_dir_fd):
        assert src_dir_fd == dst_dir_fd or os.lstat(old, dir_fd=src_dir_fd).st_ino in flushed
        flushed.discard(os.fstat(dst_dir_fd).st_ino)
        rename(old, new, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

    make(source, {"a": "a", "b": "b", "d/large": noise(1, MIB), "d/e/c": "c"})
    make(source, {f"{number}/file": bytes(number % 2 * 100 * KIB) for number in range(count)})
    rename, flushed, calls = os.rename, set(), []
    monkeypatch.setattr(mounts, "kind", lambda device: kind)
    monkeypatch.setattr(kernel, "flush_file_system", note_syncfs)
    monkeypatch.setattr(os, "fsync", note_fsync)
    monkeypatch.setattr(os, "rename", check_rename)
    sync_dir(source, target)
    assert {path.stat().st_ino for path in [target.parent, target, *target.rglob("*")]} <= flushed
    assert len(calls) < 10 if (count, kind) == (40, b"ext4") else "syncfs" not in calls
    flushed.clear()
    monkeypatch.setattr(os, "rename", rename)
    sync_dir(source, target / "again", fsync=False)
    assert not flushed


def test_atomic_refuses_up_front_where_folders_cannot_be_exchanged(source, target, tmp_path, monkeypatch):
    def as_on_nfs(*arguments):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(kernel, "exchange", as_on_nfs)
    before = snapshot(make(target, {"a": "old"}))
    with pytest.raises(SyncError, match="cannot exchange two folders") as raised:
        sync_dir(make(source, {"a": "newer"}), target, atomic=True)
    assert (raised.value.report["bytes_sent"], snapshot(target), litter(tmp_path)) == (0, before, [])


def test_a_write_that_fails_leaves_the_old_file_and_no_litter(source, target, tmp_path):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        with pytest.raises(SyncError, match=r"Cannot write .*/target/large: File too large"):
            sync_dir(source, target)

    make(source, {"large": noise(1, 8 * MIB)})
    before = snapshot(make(target, {"large": "old"}))
    child = in_child(limited)
    child.join()
    assert (child.exitcode, snapshot(target), litter(tmp_path)) == (0, before, [])


def test_a_user_without_root_syncs_closed_folders_and_hears_of_what_cannot_be_read(shm_dir):
    def as_a_user():
        if os.geteuid() == 0:
            os.chown(shm_dir, 65534, 65534)
            os.setuid(65534)
        source, target = shm_dir / "source", shm_dir / "target"
        make(source, {"closed/inner/a": "a", "closed/b": noise(1, MIB)})
        for atomic in (False, True, False):
            for folder in (source, source / "closed", source / "closed/inner"):
                folder.chmod(0o755)
            (source / "closed/inner").rename(source / f"closed/{os.urandom(4).hex()}")
            make(source, {"closed/inner/a": "again"})
            for folder in (*(source / "closed").iterdir(), source / "closed", source):
                folder.chmod(0o555)
            sync_dir(source, target, delete=True, atomic=atomic)
            assert (snapshot(target), litter(shm_dir)) == (snapshot(source), [])
        before = names(target)
        (source / "closed/inner").chmod(0)
        with pytest.raises(SyncError, match=r"Cannot read .*closed/inner: Permission denied"):
            sync_dir(source, target, delete=True)
        assert names(target) == before

    sync_dir(make(shm_dir / "imports", {"a": "a", "b": "b"}), shm_dir / "done")
    __import__("concurrent.futures.thread")
    child = in_child(as_a_user)
    child.join()
    assert child.exitcode == 0


def test_a_tree_deeper_than_any_path_may_be_long_arrives_and_is_deleted(source, target):
    fd = os.open(make(source, {"top": "t"}), os.O_RDONLY)
    for _ in range(40):
        os.mkdir("d" * 200, dir_fd=fd)
        fd, _ = os.open("d" * 200, os.O_RDONLY, dir_fd=fd), os.close(fd)
    os.mknod("file", dir_fd=fd)
    os.close(fd)
    assert sync_dir(source, target, atomic=True)["files_sent"] == 2
    shutil.rmtree(source / ("d" * 200))
    assert sync_dir(source, target, atomic=True, delete=True)["files_deleted"] == 1
    assert names(target) == ["top"]


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("victim", ["sender", "receiver"])
def test_after_a_kill_at_any_moment_files_are_whole_and_the_next_sync_ends_clean(shm_dir, victim, atomic):
    """KILLS in the environment sets how many moments each of the four cases tries."""
    chance, target = random.Random(f"{victim} {atomic}"), shm_dir / "top/target"
    versions = []
    for age in ("old", "new"):
        files = {f"d{number % 5}/{number}": noise((age, number), 3 * KIB) for number in range(100)}
        files |= {"large": noise(age, 4 * MIB), "edited": noise(0, 2 * MIB) + age.encode(), f"only-{age}/file": age}
        versions.append(make(shm_dir / age, files))
    snapshots = [snapshot(version) for version in versions]

    with FileNode(shm_dir / "state", shm_dir) as node:

        def run(source):
            sync_dir(source, node.at(target), atomic=atomic, delete=True, timeout=120)

        def run_quietly(source):
            with contextlib.suppress(SyncError):
                run(source)

        run(versions[1])
        took, cut_short, turn = 0.05, 0, 0
        while cut_short < int(os.environ.get("KILLS", 6)):
            source, new, old = versions[turn % 2], snapshots[turn % 2], snapshots[1 - turn % 2]
            turn += 1
            child = in_child(lambda source=source: run_quietly(source))
            while child.is_alive() and not any(
                path.name.startswith(WORK) for path in target.parent.glob(f"{'' if atomic else '*/'}.*")
            ):
                time.sleep(0.001)
            time.sleep(chance.random() * took)
            for process in [child] if victim == "sender" else node.sessions():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            child.join()
            eventually(lambda: not node.sessions())

            found = {name: facts for name, facts in snapshot(target).items() if not name.startswith(WORK)}
            if atomic:
                assert snapshot(target) in (old, new)
            files = {name for name, facts in found.items() if facts[2]}
            assert all(found[name] in (old.get(name), new.get(name)) for name in files)
            assert files >= {name for name in old.keys() & new.keys() if old[name][2]}
            # The moments spread over the whole sync, however fast this machine is.
            finished = found == new and not litter(target.parent)
            took *= 0.7 if finished else 1.15
            cut_short += not finished

            run(source)
            assert (snapshot(target), litter(target.parent)) == (new, [])


def test_a_killed_node_takes_its_syncs_with_it(source, target, tmp_path):
    def kill(data, before):
        if before > MIB and not sessions:
            sessions.extend(node.sessions())
            node.process.kill()
            eventually(lambda: not sessions[0].is_running() or sessions[0].status() == psutil.STATUS_ZOMBIE)
        return data

    make(source, {"file": noise(1, 4 * MIB)})
    make(target, {"file": "old"})
    sessions = []
    with FileNode(tmp_path / "state", tmp_path) as node, Link(node, kill) as link, pytest.raises(SyncError):
        sync_dir(source, link.at(target))
    assert (target / "file").read_text() == "old"
    sync_dir(source, target)
    assert snapshot(target) == snapshot(source)


@contextlib.contextmanager
def mounted(folder, *arguments):
    folder.mkdir(parents=True)
    subprocess.run(["mount", *arguments, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.services
@pytest.mark.parametrize("sync", ["local", "to-node", "from-node", "to-ssh"], indirect=True)
def test_a_full_disk_gives_one_line_and_leaves_the_old_copy_and_no_litter(sync, source, tmp_path):
    make(source, {"large": noise(1, 16 * MIB)})
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=4m", "tmpfs") as disk:
        before = snapshot(make(disk / "target", {"large": noise(2, MIB)}))
        for atomic in (False, True):
            with pytest.raises(
                SyncError, match=r"^[^\n]*target/large: No space left on device. Free some space[^\n]*$"
            ):
                sync(goal=disk / "target", atomic=atomic)
            assert (snapshot(disk / "target"), litter(disk)) == (before, [])


def test_whole_seconds_at_the_target_do_not_make_files_look_new(source, target, monkeypatch):
    utime = os.utime
    set_mtime(make(source, {"a": "a"}) / "a", 1_700_000_000_500_000_000)
    monkeypatch.setattr(blocks, "file_digest", None)  # They are not read again either.
    monkeypatch.setattr(os, "utime", lambda path, ns: utime(path, ns=tuple(time // 10**9 * 10**9 for time in ns)))
    assert [sync_dir(source, target, dry_run=dry)["files_sent"] for dry in (False, False, True)] == [1, 0, 0]
    assert (target / "a").stat().st_mtime_ns == 1_700_000_000 * 10**9


@pytest.mark.services
@pytest.mark.parametrize("bind", [False, True])
def test_a_mount_inside_the_target_is_written_to_but_never_emptied(source, target, tmp_path, bind):
    make(source, {"disk/a": "a", "disk/large": noise(1, MIB), "stays": "s"})
    how = ["--bind", make(tmp_path / "volume", {})] if bind else ["-t", "tmpfs", "tmpfs"]
    with mounted(target / "disk", *how):
        sync_dir(source, target)
        assert snapshot(target) == snapshot(source)
        shutil.rmtree(source / "disk")
        for atomic in (False, True):
            with pytest.raises(SyncError, match="mount"):
                sync_dir(source, target, delete=True, atomic=atomic)
        assert names(target) == ["disk", "disk/a", "disk/large", "stays"]
        with pytest.raises(SyncError, match="to a mount point"):
            sync_dir(source, target / "disk", atomic=True)
        for path in (target / "disk", target):
            with pytest.raises(SyncError, match="mount"):
                coordinator.remove(parse_location(path), Options())
        assert names(target / "disk") == ["a", "large"]


@pytest.mark.services
def test_an_overlap_is_seen_through_a_bind_mount(tmp_path):
    run = make(tmp_path / "the run", {"deep/ckpt/weights": "the only copy"})
    with mounted(tmp_path / "a volume", "--bind", run / "deep/ckpt") as volume:
        for origin, goal in ((volume, run), (run, volume), (run, volume / "new")):
            with pytest.raises(tensorway.UsageError, match="overlap"):
                sync_dir(origin, goal, delete=True)
        assert sync_dir(volume, run / "deep/copy")["files_sent"] == 1
    assert (run / "deep/ckpt/weights").read_text() == "the only copy"


def test_memory_does_not_grow_with_the_files_in_a_folder(shm_dir):
    program = (
        "import sys, tracemalloc, tensorway.sync.receive.receiver, tensorway.sync.fs.kernel; tracemalloc.start()\n"
        "tensorway.sync.sync_dir(*sys.argv[1:], delete=True, fsync=False); print(tracemalloc.get_traced_memory()[1])"
    )
    peaks = []
    for count in (5000, 15_000):
        folder = make(shm_dir / str(count), {"source": None, "target": None})
        for number in range(count):
            os.mknod(f"{folder}/source/{number}")
            os.link(f"{folder}/source/{number}", f"{folder}/target/{number}")
        peaks.append(
            int(subprocess.check_output([sys.executable, "-c", program, folder / "source", folder / "target"]))
        )
    assert (peaks[1] - peaks[0]) / 10_000 < 30
