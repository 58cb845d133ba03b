"""What a node adopts at its start, and leaves at its stop."""

import contextlib
import shutil
import subprocess
import sys

import pytest

import tensorway
from etcd_server import Etcd
from support import KIB, MIB, Node, Program, eventually, fill, present, reserve_port, value
from tensorway.cluster.address import parse_etcd_address
from tensorway.cluster.registry import Registry

KEYS = [f"k{number}" for number in range(300)]


def put_all(node, data):
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.put(KEYS, [data] * len(KEYS)).ok


def get_all(node):
    with tensorway.connect(node.address, timeout=20) as cache:
        return set(cache.get(KEYS))


@pytest.mark.parametrize("between", ["not mounted", "not mounted, any port", "no flag", "another folder"])
def test_a_disk_that_missed_a_run_brings_no_old_value_back(start_node, tmp_path, between, capfd):
    disk, aside = tmp_path / "disk", tmp_path / "aside"
    node = start_node("--disk", disk, "--disk-size", "8MiB", memory="1MiB")
    flags = node.flags
    put_all(node, b"old")
    node.stop()

    def start():
        node.address = "127.0.0.1:0" if "any port" in between else node.address
        node.start()

    if between.startswith("not mounted"):
        disk.rename(aside)
    else:
        node.flags = flags[:-4] if between == "no flag" else [*flags[:-3], tmp_path / "other", *flags[-2:]]
    start()
    put_all(node, b"new")
    node.stop()
    if between.startswith("not mounted"):
        shutil.rmtree(disk)
        aside.rename(disk)
    node.flags = flags
    start()
    assert get_all(node) == {None}
    assert "has run without" in capfd.readouterr().err

    put_all(node, b"newer")
    node.stop()
    start()
    assert get_all(node) == {b"newer"}


def test_a_disk_that_missed_a_run_at_another_address_of_its_state_directory_is_dropped(start_node, tmp_path):
    node = start_node("--disk", tmp_path / "disk", "--disk-size", "8MiB", memory="1MiB")
    put_all(node, b"old")
    node.stop()
    stand_in = Node(node.state_dir, "1MiB", address=f"127.0.0.2:{node.endpoint[1]}")
    stand_in.start()
    stand_in.stop()
    node.start()
    assert get_all(node) == {None}


@pytest.mark.services
def test_a_disk_that_was_not_mounted_is_dropped_even_if_the_home_is_on_it(start_node, tmp_path, shm_dir, monkeypatch):
    mounted = tmp_path / "mounted"
    mounted.mkdir()
    monkeypatch.setenv("TENSORWAY_TOKEN", "secret")
    node = start_node(memory="1MiB")
    node.stop()
    monkeypatch.setenv("TENSORWAY_HOME", str(mounted / "home"))
    with Program("print(flush=True); input()", prefix=["unshare", "--map-root-user", "--mount"]) as mounts:
        mounts.read()
        node.prefix = ["nsenter", "--preserve-credentials", "--user", "--mount", f"--target={mounts.process.pid}"]
        node.flags += ["--disk", mounted / "disk", "--disk-size", "8MiB"]
        mount, unmount = ["mount", "--bind", shm_dir, mounted], ["umount", mounted]
        subprocess.run([*node.prefix, "mount", "-t", "tmpfs", "none", "/var/tmp"], check=True)
        for command, data in [(mount, b"old"), (unmount, b"new"), (mount, b"newer")]:
            subprocess.run([*node.prefix, *command], check=True)
            node.start()
            assert get_all(node) == {None}
            put_all(node, data)
            node.stop()
        node.start()
        assert get_all(node) == {b"newer"}


def test_a_memory_file_that_missed_a_run_brings_no_old_value_back(start_node, tmp_path):
    node = start_node("--keep-memory", memory="1MiB")
    put_all(node, b"old")
    node.stop()
    stand_in = Node(tmp_path / "other", "1MiB", address=node.address)
    stand_in.start()
    stand_in.stop()
    node.start()
    assert get_all(node) == {None}


@pytest.mark.parametrize("removed", ["the folder", "its files", "its socket"])
def test_a_node_whose_state_directory_is_emptied_shares_and_keeps_its_memory(start_node, shm_dir, removed, capfd):
    node = start_node("--keep-memory", memory="1MiB", state_dir=shm_dir / "state")
    put_all(node, b"kept")
    for _ in range(2):
        for path in node.state_dir.glob("*.sock" if removed == "its socket" else "*"):
            path.unlink()
        if removed == "the folder":
            node.state_dir.rmdir()
        with tensorway.connect(node.address, timeout=20) as cache:
            assert cache.transport == "shm"
    assert capfd.readouterr().err.count("RemoveIPC") == (removed != "its socket")
    shutil.rmtree(node.state_dir)
    node.stop()
    node.start()
    assert get_all(node) == {b"kept"}


def test_a_node_leaves_alone_the_one_that_took_its_removed_folder(start_node, capfd):
    first = start_node("--keep-memory", memory="1MiB")
    shutil.rmtree(first.state_dir)
    second = start_node(memory="1MiB", state_dir=first.state_dir)
    put_all(second, b"second")
    first.stop()
    log = capfd.readouterr().err
    assert ("they are lost" in log, "Kept the values" in log) == (True, False)
    second.kill()
    second.start()
    assert get_all(second) == {b"second"}


def test_a_clean_stop_keeps_only_the_pinned_values_and_their_memory(start_node, shm_dir):
    node = start_node(memory="64MiB", state_dir=shm_dir / "state")
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.put(["pinned"], [value(0, MIB)], pin=True).ok
        keys = fill(cache, "k", 32, MIB)
    node.stop()
    assert node.memory_file.stat().st_blocks * 512 < 20 * MIB
    node.start()
    assert node.memory_file.stat().st_blocks * 512 >= node.memory_file.stat().st_size
    with tensorway.connect(node.address, timeout=20) as cache:
        assert (cache.get(["pinned"]), present(cache, keys)) == ([value(0, MIB)], [])
        assert cache.delete(["pinned"]).ok
    node.stop()
    assert not node.memory_file.exists()


def test_pinned_values_that_the_disk_cannot_take_keep_the_memory_file(start_node, tmp_path):
    node = start_node("--disk", tmp_path / "disk", "--disk-size", "1MiB", memory="8MiB")
    values = [value(number, 512 * KIB) for number in range(6)]
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.put(KEYS[:6], values, pin=True).ok
    node.stop()
    node.start()
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.get(KEYS[:6]) == values


@pytest.mark.services
@pytest.mark.parametrize(
    ("address", "step"), [("the same", "Storage.open"), ("another", "Storage.open"), ("the same", "Ownership.follow")]
)
def test_a_member_that_is_starting_keeps_its_place(start_node, tmp_path, address, step):
    slow = """
        import tensorway.cli
        from tensorway.cache.server.ownership import Ownership
        from tensorway.node.storage import Storage

        kind, name = sys.argv.pop(1).split(".")
        work = getattr(globals()[kind], name)

        def slowly(*arguments):
            setattr(globals()[kind], name, work)
            print("recovering"), input(), work(*arguments)

        setattr(globals()[kind], name, slowly)
        print("imported"), input()
        tensorway.cli.main()
    """
    with Etcd(tmp_path / "etcd") as etcd:
        flags = ("--cluster", etcd.address, "--grace", 3)
        node, witness, _ = (start_node(*flags, memory="1MiB") for _ in range(3))
        listen = node.address if address == "the same" else f"127.0.0.1:{reserve_port()}"
        with (
            contextlib.closing(Registry(parse_etcd_address(etcd.address, name="etcd"), 20)) as registry,
            Program(slow, step, "serve", "--listen", listen, *node.flags) as starting,
        ):

            def members():
                return {member.address: member.expired for member in registry.read().member_list.members}

            assert starting.read() == "imported"
            node.kill()
            starting.tell()
            assert starting.read() == "recovering"
            # The witness goes later, so once it has been removed, the node's own grace is over.
            witness.kill()
            eventually(lambda: witness.address not in members(), 60)
            assert members()[node.address] is False
            starting.tell()
            assert starting.read().startswith("tensorway node ready")


@pytest.mark.services
@pytest.mark.parametrize("keeps", [["--keep-memory"], []], ids=["memory file", "manifest"])
def test_a_full_node_of_the_first_release_hands_over_every_value(start_node, released, tmp_path, keeps):
    flags = ["--disk", tmp_path / "disk", "--disk-size", "16MiB", *keeps]
    node = start_node(*flags, memory="2MiB", python=released)
    with tensorway.connect(node.address, timeout=20) as cache:
        keys = fill(cache, "k", 500, 10 * KIB)
        with pytest.raises(tensorway.VersionError, match="no pins"):
            cache.put(["pinned"], [b"v"], pin=True)
        assert cache.exists(["pinned"]) == [tensorway.Status.MISS]
    node.stop()
    node.python, node.flags = sys.executable, [*node.flags, "--quota", "=1MiB"]
    node.start()
    source = """
        from support import value
        for transport in ("shm", "tcp"):
            cache, keys = tensorway.connect(sys.argv[1], transport=transport, timeout=20), sys.argv[2:]
            is_whole = cache.get(keys) == [value(key, 10240) for key in keys]
            print(is_whole, cache.put(["k"], [b"v"]).ok, cache.stats()["keys"])
    """
    with Program(source, node.address, *keys, python=released) as client:
        assert [client.read(), client.read()] == ["True True 501"] * 2
    listing = subprocess.check_output([released, "-m", "tensorway", "cache", "ls", "--address", node.address])
    assert len(listing.splitlines()) == 502
