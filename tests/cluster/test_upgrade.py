"""This tree beside a build of the first release."""

import sys

import pytest

import tensorway
from etcd_server import Etcd
from support import Program, eventually, listed

pytestmark = pytest.mark.services
KEYS = [f"k{number}" for number in range(200)]

CLIENT = """
    from support import eventually
    cache = tensorway.connect(sys.argv[1], transport=sys.argv[2], timeout=20)
    keys = [f"k{number}" for number in range(200)]
    while word := input():
        if word == "get":
            print(*set(eventually(lambda: cache.get(keys))))
        elif word == "all":
            print(cache.transport, cache.match_prefix(keys, lease=1), cache.delete(keys[:1]).ok, cache.stats()["keys"])
            print(cache.clear())
        else:
            print(eventually(lambda: cache.put(keys, [word.encode()] * len(keys)).ok))
"""


def ask(client, word):
    client.tell(word)
    return client.read()


def test_a_released_client_works_with_a_new_node(released, node, cache, transport):
    with Program(CLIENT, node.address, transport, python=released) as old:
        assert ask(old, "old") == "True"
        assert cache.get(KEYS) == [b"old"] * 200
        assert cache.put(KEYS, [b"new"] * 200).ok
        assert ask(old, "get") == "b'new'"
        assert (ask(old, "all"), old.read()) == (f"{transport} 200 True 199", "199")


def test_a_new_client_works_with_a_released_node(released, start_node, transport):
    with Program(CLIENT, start_node(python=released).address, transport) as new:
        assert (ask(new, "v"), ask(new, "get")) == ("True", "b'v'")
        assert (ask(new, "all"), new.read()) == (f"{transport} 200 True 199", "199")


@pytest.mark.parametrize("transport", ["tcp"])
def test_write_once_keys_pass_over_released_nodes_and_released_clients_do_not_see_them(released, start_node, connect):
    nodes = [start_node(memory="4MiB", python=released), start_node(memory="4MiB")]
    with pytest.raises(tensorway.VersionError, match="no write-once keys"):
        connect(nodes[0], write_once=True)
    cache = connect(listed(nodes), write_once=True)
    assert cache.put(KEYS, [b"once"] * 200).ok
    with Program(CLIENT, listed(nodes), "auto", python=released) as old:
        assert (ask(old, "get"), ask(old, "plain")) == ("None", "True")
        assert (ask(old, "all"), old.read()) == ("shm 200 True 399", "199")
    assert cache.get(KEYS) == [b"once"] * 200


@pytest.mark.parametrize("transport", ["auto"])
@pytest.mark.parametrize("membership", ["etcd", "list"])
def test_a_cluster_is_upgraded_one_node_at_a_time(released, start_node, connect, tmp_path, membership, transport):
    with Etcd(tmp_path / "etcd") as etcd:
        flags = ["--cluster", etcd.address, "--grace", 60] if membership == "etcd" else []
        nodes = [start_node("--keep-memory", *flags, memory="4MiB", python=released) for _ in range(3)]
        address = etcd.address if flags else listed(nodes)
        with Program(CLIENT, address, transport, python=released) as old:
            assert ask(old, "0") == "True"
            new = connect(address)
            for step, node in enumerate(nodes):
                node.stop()
                node.python = sys.executable
                node.start()
                assert eventually(lambda: new.get(KEYS)) == [b"%d" % step] * 200
                eventually(lambda: new.put(KEYS, [b"new"] * 200).ok)
                assert ask(old, "get") == "b'new'"
                assert ask(old, str(step + 1)) == "True"
