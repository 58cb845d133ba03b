import json

import pytest

import tensorway
from faults import flip_bit
from support import KIB, MIB, eventually, fill, listed, present, run, value
from tensorway import Status

SIZE = 64 * KIB
KEYS = [f"pinned{number}" for number in range(32)]
VALUES = [value(key, SIZE) for key in KEYS]


def test_pins_take_half_of_the_memory_and_too_many_lose_nothing(small):
    others = fill(small, "other", 32, SIZE)
    assert small.put(KEYS, VALUES, pin=True).ok
    assert small.put(["one", "two"], [b"x", bytes(MIB)], pin=True) == [Status.NO_SPACE] * 2
    assert small.put([others[0]], [bytes(SIZE)], pin=True) == [Status.NO_SPACE]
    assert small.put(["too large to lie beside them"], [bytes(3 * MIB)]) == [Status.NO_SPACE]
    assert small.get(KEYS + others) == [value(key, SIZE) for key in KEYS + others]
    stats = small.stats()
    assert (stats["pinned_bytes"], stats["pinnable_bytes"], stats["evictions"]) == (2 * MIB, 0, 0)


def test_a_batch_is_pinned_as_far_as_the_limit(small):
    statuses = list(small.put([f"k{number}" for number in range(40)], [bytes(SIZE)] * 40, pin=True))
    assert (statuses.count(Status.OK), statuses.count(Status.NO_SPACE)) == (32, 8)


def test_a_pin_ends_when_its_value_is_replaced_deleted_or_expires(small):
    assert small.put(KEYS[:31], VALUES[:31], pin=True).ok
    assert small.put(["brief"], [bytes(SIZE)], pin=True, ttl=0.2).ok
    assert small.put([KEYS[0]], [VALUES[1]], pin=True).ok
    eventually(lambda: small.put([KEYS[31]], [VALUES[31]], pin=True).ok)
    assert small.put([KEYS[1]], [b"plain"]).ok
    assert small.delete([KEYS[2]]).ok
    assert small.stats()["namespaces"][""]["pinnable_bytes"] == 2 * SIZE
    fill(small, "flood", 100, SIZE)
    assert present(small, KEYS) == [KEYS[0], *KEYS[3:]]


@pytest.mark.parametrize(("size", "pin"), [(2 * MIB, True), (3 * MIB, False)])
def test_a_pin_whose_key_is_damaged_gives_its_room_back(start_node, size, pin):
    node = start_node(memory="4MiB")
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.put(["the damaged key"], [bytes(2 * MIB)], pin=True).ok
        flip_bit(node.memory_file, b"the damaged key")
        assert cache.delete(["the damaged key"]) == [Status.MISS]
        assert cache.put(["next"], [bytes(size)], pin=pin).ok
        assert cache.stats()["checksum_failures"] == 1


@pytest.mark.parametrize("has_disk", [False, True], ids=["memory", "disk"])
def test_a_pinned_value_survives_floods_a_kill_and_a_clean_restart(start_node, tmp_path, has_disk):
    flags = ["--disk", tmp_path / "disk", "--disk-size", "8MiB"] * has_disk
    node = start_node("--max-keys", 500, *flags, memory="4MiB")
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.put(KEYS, VALUES, pin=True).ok
        for end in (node.kill, node.stop, node.stop, node.kill):
            fill(cache, "large", 300, SIZE)
            fill(cache, "small", 2000, 8)
            end()
            assert node.memory_file.exists() == (end == node.kill or not has_disk)
            node.start()
            assert eventually(cache.stats)["pinned_bytes"] == 2 * MIB
            assert cache.get(KEYS[:4]) == VALUES[:4]
        assert cache.get(KEYS) == VALUES
    assert json.loads(run("cache", "ls", "pinned0", "--json", "--address", node.address).stdout)[0]["pinned"]


def test_another_put_of_a_write_once_key_keeps_its_pin(start_node, connect):
    cache = connect(start_node(memory="4MiB"), write_once=True)
    assert cache.put(KEYS, VALUES, pin=True).ok
    assert cache.put(KEYS, VALUES, ttl=0.001).ok
    fill(cache, "flood", 100, SIZE)
    assert cache.get(KEYS) == VALUES


def test_a_join_keeps_pinned_write_once_keys_and_warns_of_the_plain_ones_that_it_drops(start_node, capfd):
    nodes = [start_node(memory="16MiB") for _ in range(2)]
    for write_once in (False, True):
        with tensorway.connect(nodes[0].address, write_once=write_once, timeout=20) as cache:
            assert cache.put(KEYS, VALUES, pin=True).ok
    with tensorway.connect(listed(nodes), timeout=20) as cache:
        lost = len(KEYS) - len(present(cache, KEYS))
    assert f"WARNING {lost} of those were pinned" in capfd.readouterr().err
    with tensorway.connect(listed(nodes), write_once=True, timeout=20) as cache:
        eventually(lambda: cache.get(KEYS) == VALUES)


def test_tiny_pins_leave_half_of_the_index_to_others(start_node):
    with tensorway.connect(start_node("--max-keys", 100, memory="1MiB").address, timeout=20) as cache:
        assert list(cache.put([f"{number}" for number in range(200)], [b""] * 200, pin=True)).count(Status.OK) == 50
        keys = fill(cache, "k", 50, 8)
        assert present(cache, keys) == keys
