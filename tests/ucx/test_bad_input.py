import pickle
import random
import struct
import zlib

import pytest

import tensorway
from tensorway import UsageError
from tensorway.ucx import UcxError, WorkerPool


@pytest.fixture
def own(make_pool):
    """A pool, 64 bytes that it has registered, and the arguments that write to them."""
    pool, memory = make_pool(), bytearray(64)
    region = pool.register(memory)
    return pool, memory, ["self", pool.receive_address("self"), region.rkey, region.address]


@pytest.mark.parametrize(("place", "name"), [(1, "worker address"), (2, "rkey")])
def test_a_damaged_address_or_rkey_is_named(own, place, name):
    pool, memory, arguments = own
    good, chance = arguments[place], random.Random(2)
    flipped = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in range(len(good))]
    cut = [good[:length] for length in range(len(good))]
    for bad in [*flipped, *cut, good + b"\0", arguments[3 - place], chance.randbytes(200), bytes(1 << 24)]:
        with pytest.raises(UsageError, match=f"The {name} is malformed"):
            pool.write(*arguments[:place], bad, *arguments[place + 1 :], b"x")
    for bad in (good.hex(), None, 7):
        with pytest.raises(TypeError, match=f"The {name} is"):
            pool.write(*arguments[:place], bad, *arguments[place + 1 :], b"x")
    assert memory == bytes(64)

    pool.write(*arguments[:place], bytearray(good), *arguments[place + 1 :], b"x").result()
    assert memory[0] == ord("x")


def test_an_rkey_of_a_newer_release_or_another_pool_is_refused(own, make_pool):
    pool, _, (peer, worker, rkey, address) = own
    body = b"\2" + rkey[9:]
    with pytest.raises(tensorway.VersionError, match="version 2"):
        pool.write(peer, worker, rkey[:4] + struct.pack("<I", zlib.crc32(body)) + body, address, b"x")
    with pytest.raises(UsageError, match="different pools"):
        pool.write(peer, make_pool().receive_address(peer), rkey, address, b"x")


@pytest.mark.parametrize(("offset", "size"), [(-1, 1), (0, 65), (64, 1), (60, 5), (65, 0), (2**64, 1), (-(2**64), 1)])
def test_a_range_outside_the_region_is_refused(own, offset, size):
    pool, memory, (*arguments, address) = own
    with pytest.raises(UsageError, match="outside the peer's region, which has 64 bytes"):
        pool.write_many(*arguments, address + offset, [b"x"] * size)
    assert memory == bytes(64)


def test_other_bad_arguments_are_named(own):
    pool, _, arguments = own
    for error, cause, call in [
        (TypeError, "not str", lambda: pool.write(*arguments, "text")),
        (TypeError, "pieces is a list", lambda: pool.write_many(*arguments, b"bytes")),
        (TypeError, "named by a str", lambda: pool.receive_address(7)),
        (TypeError, "integer", lambda: pool.write(*arguments[:3], 1.0, b"x")),
        (UsageError, "read-only", lambda: pool.register(b"bytes")),
        (UsageError, "not contiguous", lambda: pool.register(memoryview(bytearray(8))[::2])),
        (UsageError, "empty", lambda: pool.register(bytearray())),
        (TypeError, "not a list", lambda: pool.register([bytearray(8)])),
        (TypeError, "cannot be pickled", lambda: pickle.dumps(pool)),
        (UsageError, "from 1 to 64", lambda: WorkerPool(0)),
        (UsageError, "from 1 to 64", lambda: WorkerPool(10**9)),
        (UsageError, "timeout", lambda: WorkerPool(timeout=0)),
        (UsageError, "max_pending", lambda: WorkerPool(max_pending=0)),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_a_closed_pool_says_so(own):
    pool, _, arguments = own
    pool.close()
    for call in (
        lambda: pool.write(*arguments, b"x"),
        lambda: pool.write_many(*arguments, []),
        lambda: pool.register(bytearray(1)),
        lambda: pool.receive_address("self"),
        lambda: pool.remove_peer("self"),
        pool.lanes,
        pool.stats,
    ):
        with pytest.raises(UsageError, match="closed"):
            call()


@pytest.mark.parametrize(("ours", "theirs"), [("sysv", "tcp"), ("tcp", "sysv")])
def test_a_peer_with_no_lane_in_common_fails_the_future(make_pool, start_target, monkeypatch, ours, theirs):
    monkeypatch.setenv("UCX_TLS", theirs)
    target = start_target()
    monkeypatch.setenv("UCX_TLS", ours)
    with pytest.raises(tensorway.UnavailableError, match=f"unreachable.* {ours}/"):
        target.write(make_pool(), b"x").result()


@pytest.mark.parametrize(("name", "setting"), [("UCX_TLS", "nonsense"), ("UCX_NET_DEVICES", "none0")])
def test_settings_that_leave_no_lane_are_named(monkeypatch, name, setting):
    monkeypatch.setenv(name, setting)
    with pytest.raises(UcxError, match=name):
        WorkerPool()
