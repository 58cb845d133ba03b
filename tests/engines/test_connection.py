import logging

import pytest

from support import KIB, MIB, Node, eventually
from tensorway import AuthenticationError, UnavailableError, UsageError
from tensorway.engines.connection import Connection
from tensorway.engines.options import read_options


def options(shared=False, **given):
    return read_options(given, engine="engine", where="the config", shared=shared)


def write(connection, key, size=KIB):
    return connection.write([key], lambda indices: [bytes(size)])


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, "tensorway")
    return lambda: [record.getMessage() for record in caplog.records]


def test_a_node_that_is_down_at_first_costs_one_warning_and_is_found_later(node, warnings, home):
    node.kill()
    # As on a host where no node has ever run.
    (home / "token").unlink()
    connection = Connection(options(address=node.address))
    for _ in range(3):
        assert write(connection, "a") == {0: False}
        assert (connection.match_prefix(["a"]), connection.exists(["a"]), connection.delete(["a"])) == (0, [False], [0])
        assert connection.read(["a"], [bytearray(KIB)]) == [False]
    assert not connection.is_up()
    with pytest.raises(UnavailableError):
        connection.clear()
    node.start()
    eventually(connection.is_up)
    assert write(connection, "a") == {0: True}
    assert write(connection, "a") == {}
    assert len(warnings()) == 1
    assert node.address in warnings()[0]
    connection.close()


@pytest.mark.parametrize(("fault", "cure"), [(Node.kill, Node.start), (Node.pause, Node.resume)])
def test_an_outage_costs_one_warning_and_hits_resume(node, warnings, fault, cure):
    connection = Connection(options(address=node.address, transport="tcp", timeout=1))
    eventually(lambda: write(connection, "a") != {0: False})
    before = len(warnings())
    fault(node)
    for _ in range(3):
        assert write(connection, "b") == {0: False}
        assert connection.match_prefix(["a"]) == 0
    assert len(warnings()) == before + 1
    cure(node)
    eventually(lambda: connection.match_prefix(["a"]) == 1)
    connection.close()


def test_a_node_with_no_room_costs_one_warning(start_node, warnings):
    connection = Connection(options(address=start_node(memory="1MiB").address, timeout=20))
    assert [write(connection, key, 2 * MIB) for key in "abc"] == [{0: False}] * 3
    assert len(warnings()) == 1
    assert "--memory" in warnings()[0]
    connection.close()


def test_a_wrong_token_or_option_stops_the_start(node, monkeypatch):
    with pytest.raises(UsageError, match="transport"):
        Connection(options(address=node.address, transport="pigeon"))
    monkeypatch.setenv("TENSORWAY_TOKEN", "another")
    with pytest.raises(AuthenticationError):
        Connection(options(address=node.address, timeout=20))


def test_options_have_defaults_and_may_come_in_quotes():
    assert (options().namespace, options().address, options(timeout="0.5").timeout) == ("engine", None, 0.5)
    assert options(shared=True, backend_name="x", prefetch_timeout_base=1, namespace="n").namespace == "n"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"adress": "a"}, "Did you mean 'address'"),
        ({"TENSORWAY_ADDRESS": "a", "shared": True}, "Did you mean 'address'"),
        ({"model-id": "a", "shared": True}, "Did you mean 'model_id'"),
        ({"host": "a"}, "It has address, namespace"),
        ({"timeout": "soon"}, "timeout"),
        ({"salt": 3}, "salt"),
    ],
)
def test_a_mistaken_option_is_named(given, message):
    with pytest.raises(UsageError, match=message):
        options(**given)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_dead_node_costs_only_the_blocks_that_it_alone_held_until_they_are_stored_again(start_node, replicas):
    nodes = [start_node(), start_node()]
    connection = Connection(options(address=",".join(node.address for node in nodes), timeout=20, replicas=replicas))
    keys = [f"block {number}" for number in range(64)]

    def store():
        return connection.write(keys, lambda indices: [keys[index].encode() for index in indices])

    assert all(store().values())
    assert connection.is_up()
    nodes[1].kill()
    blocks = [bytearray(len(key)) for key in keys]
    filled = connection.read(keys, blocks)
    assert (any(filled), all(filled), connection.is_up()) == (True, replicas == 2, False)
    assert all(block == key.encode() for key, block, ok in zip(keys, blocks, filled, strict=True) if ok)
    assert list(store().values()) == [True] * filled.count(False)
    assert connection.match_prefix(keys) == len(keys)
    connection.close()
