"""A leased value goes only when nothing else is left but the put that needs the room."""

import concurrent.futures
import time

import pytest

import tensorway
from support import KIB, MIB, fill, present


@pytest.fixture
def node(start_node):
    return start_node(memory="16MiB")


def test_a_lease_protects_until_it_ends(small):
    long, brief = fill(small, "long", 8, 64 * KIB), fill(small, "brief", 8, 64 * KIB)
    assert small.match_prefix(long, lease=600) == small.match_prefix(brief, lease=0.05) == 8
    time.sleep(0.1)

    fill(small, "flood", 200, 64 * KIB)
    assert small.put([f"one call {number}" for number in range(200)], [bytes(64 * KIB)] * 200).ok

    assert present(small, long + brief) == long


def test_a_lease_never_fails_a_put(small):
    leased = fill(small, "leased", 64, 64 * KIB)
    assert small.match_prefix(leased, lease=600) == 64
    new = [f"new{number}" for number in range(16)]

    assert small.put(new, [bytes(64 * KIB)] * 16).ok

    assert present(small, new + leased) == new + leased[:48]


def test_other_writers_do_not_make_a_put_break_leases(node, connect):
    cache = connect(node)
    leased = fill(cache, "leased", 32, 256 * KIB)
    assert cache.match_prefix(leased, lease=600) == 32

    def write(thread):
        return all(
            cache.put([f"{thread}/{step}/{n}" for n in range(8)], [bytes(128 * KIB)] * 8).ok for step in range(150)
        )

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert all(pool.map(write, range(3)))
    assert present(cache, leased) == leased


def test_a_long_leased_prefix_loses_its_end_first(node, connect):
    cache = connect(node)
    leased = fill(cache, "leased", 4096, 4 * KIB)
    assert cache.match_prefix(leased, lease=600) == 4096
    assert cache.put(["large"], [bytes(10 * MIB)]).ok
    assert present(cache, leased) == leased[:1536]


def test_of_two_leases_the_one_renewed_last_holds(node, connect):
    cache = connect(node)
    renewed, other = fill(cache, "renewed", 7, MIB), fill(cache, "other", 7, MIB)
    cache.match_prefix(renewed, lease=100)
    cache.match_prefix(other, lease=200)
    fill(cache, "flood", 8, MIB)
    cache.match_prefix(renewed, lease=100)

    assert cache.put(["large"], [bytes(6 * MIB)]).ok

    assert present(cache, renewed + other) == renewed + other[:3]


def test_an_advance_reservation_breaks_no_lease(start_node):
    # Long keys make the arena the limit, as it is in any large cache.
    node, keys = start_node(memory="4MiB"), [str(number).ljust(4000) for number in range(1200)]
    with tensorway.connect(node.address, transport="tcp") as filler, tensorway.connect(node.address) as cache:
        assert filler.put(keys, [b""] * 1200).ok
        assert filler.match_prefix(keys, lease=600) == 1200
        assert cache.put(["fits"], [bytes(100 * KIB)]).ok
        assert cache.match_prefix([*keys, "fits"]) == 1201
