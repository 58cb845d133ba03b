import socket

import psutil
import pytest

import tensorway
from support import MIB, Program, eventually
from tensorway.settings import default_state_dir


def refuses(address):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", int(address.split(":")[1]))) != 0


def test_another_process_needs_only_the_address_and_nothing_is_left(home):
    before = psutil.Process().children()
    with tensorway.local_node(memory="8MiB") as node, tensorway.connect(node.address) as cache:
        cache.put(["k"], [b"v"])
        with Program("c = tensorway.connect(sys.argv[1]); print(c.transport, c.get(['k']))", node.address) as other:
            assert other.read() == "shm [b'v']"
        assert cache.stats()["capacity_bytes"] == 8 * MIB
    node.close()
    assert refuses(node.address)
    assert psutil.Process().children() == before
    assert not default_state_dir(node.address.split(":")[1]).exists()
    assert [path.name for path in home.iterdir()] == ["token"]


def test_two_local_nodes_share_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWAY_STATE_DIR", str(tmp_path / "state"))
    with tensorway.local_node(memory=MIB) as one, tensorway.local_node(memory=MIB) as two:
        assert tensorway.connect(one.address).put(["k"], [b"v"]).ok
        assert tensorway.connect(two.address).get(["k"]) == [None]
    assert not (tmp_path / "state").exists()


def test_it_ends_with_its_killed_owner_and_not_with_a_forked_child():
    source = """
        with tensorway.local_node(memory="1MiB") as node:
            if not (leaver := os.fork()):
                sys.exit()
            os.waitpid(leaver, 0)
            if os.fork():
                print(node.address)
            sys.stdin.read()
    """
    with Program(source) as owner:
        address = owner.read()
        assert tensorway.connect(address).put(["k"], [b"v"]).ok
        owner.kill()
        assert eventually(lambda: refuses(address))


def test_a_size_that_cannot_work_raises_its_cause():
    with pytest.raises(tensorway.UsageError, match="not a size"):
        tensorway.local_node(memory="big")
    with pytest.raises(tensorway.NodeError, match=r"of memory available, but the cache asks for 4 TiB"):
        tensorway.local_node(memory="4TiB")


def test_it_serves_though_only_its_address_is_kept():
    source = """
        import gc
        address = tensorway.local_node(memory="1MiB").address
        gc.collect()
        time.sleep(0.3)
        print(tensorway.connect(address).put(["k"], [b"v"]))
    """
    with Program(source) as program:
        assert program.read() == "Results(OK)"


def test_any_of_our_errors_in_the_nodes_process_reaches_the_caller(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWAY_UCX_DIR", str(tmp_path))
    with pytest.raises(tensorway.ucx.UcxError, match="TENSORWAY_UCX_DIR"):
        tensorway.LocalNode(MIB, None, ucx=True)
