"""Garbage, huge lengths and silence end their own connection, and nobody else's."""

import contextlib
import os
import random
import resource
import socket
import struct
import time

import msgspec
import psutil
import pytest

import tensorway
from support import MIB, eventually, value
from tensorway import _native
from tensorway.cache.messages import Greeting
from tensorway.cache.server import sizing
from tensorway.net import handshake
from tensorway.net.acceptor import MAX_HANDSHAKES
from tensorway.net.dial import Endpoint, dial

GET, PUT, RESERVE, COMMIT, CONTROL, FETCH = 1, 6, 7, 8, 9, 10


def authenticated(node, transport):
    endpoint = Endpoint(socket.AF_INET, node.endpoint)
    if transport == "shm":
        endpoint = Endpoint(socket.AF_UNIX, bytes(node.state_dir / "node.sock"))
    greeting = msgspec.msgpack.encode(Greeting(os.urandom(16), 1))
    dialed = dial(endpoint, peer="node", token=None, greeting=greeting, deadline=time.monotonic() + 20)
    sock = socket.socket(fileno=os.dup(dialed.socket.fd))
    sock.settimeout(20)
    return sock


def frame(op, body=b"", *, keys=0, body_bytes=None, numbers=(0,) * 10):
    rest = struct.pack("<IIB3x10Q", len(body) if body_bytes is None else body_bytes, keys, op, *numbers) + body
    return struct.pack("<I", _native.crc32c(rest)) + rest


def question(key, size):
    return struct.pack("<QIIHH", size, 0, 0, 0, len(key)) + key


def is_hung_up_on(sock, data):
    with sock, contextlib.suppress(ConnectionError):
        sock.sendall(data)
        while sock.recv(1 << 16):
            pass
    return True


def test_peers_with_garbage_or_too_old_a_version_are_hung_up_on(node, cache):
    for data in (
        b"GET / HTTP/1.1\r\n\r\n",
        value("garbage", MIB),
        b"TWAY\0\0\0\0",
        handshake.PREAMBLE + b"\xff\xff",
        handshake.PREAMBLE + b"\x05\0\xdd\xff\xff\xff\xff",
        handshake.PREAMBLE + struct.pack("<H", 8003) + b"\x81\xa1x" + b"\x91" * 8000,
    ):
        # Well within the time that a silent stranger is given.
        assert is_hung_up_on(socket.create_connection(node.endpoint, 8), data)
    assert cache.put(["k"], [b"v"]).ok


def test_silent_connections_are_bounded_and_keep_nobody_out(node, connect):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    at_rest = psutil.Process(node.process.pid).num_fds()
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(node.endpoint, 8)) for _ in range(MAX_HANDSHAKES + 200)]
        assert connect(node).put(["k"], [b"v"]).ok
        assert psutil.Process(node.process.pid).num_fds() < at_rest + MAX_HANDSHAKES + 20
        assert is_hung_up_on(silent[0], b"")


@pytest.mark.parametrize(
    "data",
    [
        value("garbage", 1000),
        frame(GET, body_bytes=0xFFFFFFFF),
        frame(GET, keys=0xFFFFFFFF),
        frame(GET, question(b"k" * 5000, 1), keys=1),
        frame(GET, question(b"key", 1)[:-1], keys=1),
        frame(PUT, question(b"k", 1 << 63), keys=1),
        frame(COMMIT, question(b"k", 100), keys=1),
        frame(CONTROL, b"\xc1"),
        frame(CONTROL, b"\x81\xa1x" + b"\x91" * 500_000),
        frame(99),
    ],
    ids=lambda data: f"{_native.crc32c(data):08x}",
)
def test_a_malformed_frame_ends_its_connection_and_changes_nothing(node, cache, transport, data):
    cache.put(["k"], [b"v"])
    assert is_hung_up_on(authenticated(node, transport), data)
    assert cache.get(["k"]) == [b"v"]


def test_well_formed_frames_with_random_fields_never_end_the_node(start_node, connect, transport):
    node, chance = start_node(memory="1MiB"), random.Random(8)
    edges = [0, 0, 0, 1, 63, 64, 5000, MIB, 2**32 - 1, 2**63, 2**64 - 1]
    for _ in range(300):
        with authenticated(node, transport) as sock, contextlib.suppress(OSError):
            for op in chance.choices([*range(1, 9), RESERVE, COMMIT, FETCH], k=4):
                numbers = chance.choices(edges, k=10)
                numbers[0] = chance.random() < 0.1  # the revision, which has the rest refused unless it is zero
                numbers[2] %= 2**32
                numbers[4] %= 2**62
                numbers[5] = 0  # the patience, which would only make the test slow
                sock.sendall(frame(op, question(b"k", chance.choice(edges)), keys=1, numbers=numbers))
            sock.shutdown(socket.SHUT_WR)
            is_hung_up_on(sock, b"")
    cache = connect(node)
    assert eventually(lambda: cache.put(["all"], [bytes(MIB)]).ok)
    assert cache.get(["all"]) == [bytes(MIB)]


def test_a_get_from_disk_gives_up_while_writers_hold_all_the_memory(start_node, connect, tmp_path):
    node = start_node("--disk", tmp_path / "disk", "--disk-size", "16MiB", memory="1MiB")
    cache = connect(node, timeout=1)
    for key in ("spilled", "next"):
        assert eventually(lambda: cache.put([key], [bytes(MIB)]).ok)  # noqa: B023
    eventually(lambda: cache.stats()["disk"]["keys"] == 1)
    cache.delete(["next"])
    wanted = sizing.plan(MIB, None, 16 * MIB).arena_bytes - MIB // 2
    with authenticated(node, "shm") as writer:
        writer.sendall(frame(RESERVE, numbers=(0,) * 8 + (wanted, 0)))
        eventually(lambda: cache.stats()["reserved_bytes"] >= wanted)
        assert cache.get_into(["spilled"], [bytearray(MIB)]) == [tensorway.Status.UNAVAILABLE]
    assert eventually(lambda: cache.get(["spilled"])) == [bytes(MIB)]


def test_a_client_that_stops_in_mid_message_holds_up_nobody(node, cache):
    cache.put(["large"], [bytes(30 * MIB)])
    with authenticated(node, "tcp") as writer, authenticated(node, "tcp") as reader:
        writer.sendall(frame(PUT, question(b"k", MIB), keys=1) + b"a little")
        reader.sendall(frame(GET, question(b"large", 30 * MIB), keys=1))
        assert eventually(lambda: cache.stats()["reserved_bytes"] >= MIB)
        assert reader.recv(1)
        assert cache.put(["k", "pushes out the large one"], [b"v", bytes(60 * MIB)]).ok
        assert cache.get(["k", "large"]) == [b"v", None]


def test_past_its_limit_of_connections_a_node_says_so(node):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 8192:
        pytest.skip("this machine allows too few open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, hard))
    with contextlib.ExitStack() as stack:
        for _ in range(_native.MAX_WRITERS):
            stack.enter_context(authenticated(node, "tcp"))
        with pytest.raises(tensorway.UnavailableError, match="all the connections that it can take"):
            tensorway.connect(node.address, timeout=20)
    assert eventually(lambda: tensorway.connect(node.address).put(["k"], [b"v"]).ok)
