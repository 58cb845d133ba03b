import os
import random
import signal
import socket
import threading
from pathlib import Path

import psutil
import pytest

import tensorway
from faults import Gate, Proxy
from support import MIB, Program, eventually, run, value
from tensorway import Status
from tensorway.cache.client import streams

# Its last stripe ends in what a Gate waits for.
HELD_UP = bytes(5 * MIB) + b"held up" * 9


@pytest.fixture
def transport(monkeypatch):
    monkeypatch.setattr(streams, "count_for", lambda fd: 4)
    return "tcp"


def sockets_to(node):
    return [each for each in psutil.Process().net_connections() if each.raddr == node.endpoint]


def in_pieces(chance, memory):
    cuts = sorted(chance.randrange(len(memory) + 1) for _ in range(chance.randrange(30)))
    return [memoryview(memory)[start:end] for start, end in zip([0, *cuts], [*cuts, len(memory)], strict=True)]


def test_only_a_large_call_opens_streams_and_they_end_with_their_client(node, connect):
    def node_sockets():
        return sum(str(fd.readlink()).startswith("socket:") for fd in Path(f"/proc/{node.process.pid}/fd").iterdir())

    before = eventually(node_sockets)
    cache = connect(node)
    assert cache.put(["small"], [bytes(MIB)]).ok
    assert len(sockets_to(node)) == 1
    assert cache.put(["large"], [value("large", 5 * MIB)]).ok
    assert len(sockets_to(node)) == 4
    cache.close()
    assert sockets_to(node) == []
    eventually(lambda: node_sockets() == before)


def test_a_get_that_allocates_opens_them_once_it_has_seen_a_large_value(node, connect):
    with tensorway.connect(node.address, transport="shm", timeout=20) as writer:
        writer.put(["large"], [value("large", 5 * MIB)])
    cache = connect(node)
    assert cache.get(["large"]) == cache.get(["large"]) == [value("large", 5 * MIB)]
    assert len(sockets_to(node)) == 4


def test_striped_values_are_those_that_any_other_client_sees(node, connect):
    chance, cache, local = random.Random(0), connect(node), connect(node, transport="shm")
    for number in range(12):
        sizes = [chance.choice([0, 1, 999, 300_000, MIB, 5 * MIB]) + number for _ in range(chance.randint(1, 9))]
        keys, values = [f"k{size}/{at}" for at, size in enumerate(sizes)], list(map(chance.randbytes, sizes))
        assert cache.put(keys, [in_pieces(chance, each) for each in values]).ok
        assert local.get(keys) == values
        buffers = list(map(bytearray, sizes))
        results = cache.get_into(["absent", *keys], [bytearray(MIB), *(in_pieces(chance, each) for each in buffers)])
        assert (results, buffers) == ([Status.MISS, *[Status.OK] * len(keys)], values)


def test_a_scoped_token_gets_streams_too(node, connect, monkeypatch):
    monkeypatch.setenv("TENSORWAY_TOKEN", run("token", "create", "team").stdout.strip())
    cache = connect(node, namespace="team")
    assert cache.put(["k"], [value("k", 5 * MIB + 1)]).ok
    assert (cache.get(["k"]), len(sockets_to(node))) == ([value("k", 5 * MIB + 1)], 4)


def test_each_stream_carries_its_share_and_is_checked(node, connect):
    carried, data = {}, value("k", 8 * MIB)

    def count(chunk):
        carried[threading.get_ident()] = carried.get(threading.get_ident(), 0) + len(chunk)
        return chunk

    with Proxy(node) as proxy:
        cache, proxy.edit_requests = connect(proxy), count
        assert cache.put(["k"], [data]).ok
        assert [size // MIB for size in carried.values() if size > MIB] == [2] * 4

        proxy.edit_requests = lambda chunk: chunk.replace(b"good", b"evil")
        assert cache.put(["k"], [bytes(7 * MIB) + b"good" * 1000]) == [Status.UNAVAILABLE]
        proxy.edit_replies = lambda chunk: chunk.replace(data[-9:], bytes(9))
        assert cache.get_into(["k"], [bytearray(len(data))]) == [Status.UNAVAILABLE]
    assert connect(node).get(["k"]) == [data]


def test_a_batch_larger_than_the_cache_still_leaves_its_leading_keys(start_node, connect):
    cache, keys = connect(start_node(memory="4MiB")), [f"k{number}" for number in range(12)]
    assert cache.put(keys, [value(key, MIB) for key in keys]).ok
    assert cache.get(keys[:5]) == [*(value(key, MIB) for key in keys[:4]), None]


def test_a_put_that_finds_no_room_leaves_the_streams_in_step(start_node, connect):
    node, gate = start_node(memory="8MiB"), Gate(b"held up")
    with Proxy(node) as proxy:
        slow, cache, proxy.edit_requests = connect(proxy), connect(node, timeout=3), gate
        putting = threading.Thread(target=slow.put, args=(["slow"], [bytes(7 * MIB) + b"held up" * 9]))
        putting.start()
        eventually(lambda: cache.stats()["reserved_bytes"] > 7 * MIB)
        assert cache.put(["k"], [value(1, 6 * MIB)]) == [Status.NO_SPACE]
        gate.open()
        putting.join()
    assert cache.put(["k"], [value(2, 6 * MIB)]).ok
    assert cache.get(["k"]) == [value(2, 6 * MIB)]


def test_a_call_does_without_streams_that_cannot_be_opened(node, connect):
    with Proxy(node) as proxy:
        cache, proxy.refuses = connect(proxy), True
        assert cache.put(["k"], [value("k", 5 * MIB)]).ok
        assert cache.get(["k"]) == [value("k", 5 * MIB)]


def test_a_stream_that_was_closed_while_idle_costs_no_put(node, connect):
    with Proxy(node) as proxy:
        cache = connect(proxy)
        assert cache.put(["k"], [value("old", 5 * MIB)]).ok
        proxy.client.shutdown(socket.SHUT_RDWR)
        eventually(lambda: psutil.CONN_CLOSE_WAIT in [each.status for each in psutil.Process().net_connections()])
        assert cache.put(["k"], [value("new", 5 * MIB)]).ok
        assert cache.get(["k"]) == [value("new", 5 * MIB)]


@pytest.mark.parametrize("lost", ["stream", "node"])
def test_a_put_that_loses_a_stripe_fails_whole_and_frees_its_room(node, connect, lost):
    with Proxy(node) as proxy:
        cache = connect(proxy)
        assert cache.put(["k"], [value("old", 5 * MIB)]).ok

        def lose(chunk):
            if b"held up" in chunk:
                if lost == "node":
                    node.kill()
                raise ConnectionResetError
            return chunk

        proxy.edit_requests = lose
        assert cache.put(["k"], [HELD_UP]) == [Status.UNAVAILABLE]
    if lost == "node":
        node.start()
    cache = connect(node)
    eventually(lambda: cache.stats()["reserved_bytes"] == 0)
    assert cache.get(["k"]) == [value("old", 5 * MIB)]


def test_the_late_stripe_of_a_put_that_timed_out_never_replaces_a_later_value(node, connect):
    with Proxy(node) as proxy:
        cache = connect(proxy, timeout=3)
        eventually(lambda: cache.put(["k"], [value("old", 5 * MIB)]).ok)
        proxy.edit_requests = gate = Gate(b"held up")
        earlier = set(proxy.open_directions)
        assert (cache.put(["k"], [HELD_UP]), gate.reached.is_set()) == ([Status.UNAVAILABLE], True)
        eventually(lambda: cache.put(["k"], [value("new", 5 * MIB)]).ok)
        gate.open()
        eventually(lambda: not earlier & proxy.open_directions)
    cache = connect(node)
    eventually(lambda: cache.stats()["reserved_bytes"] == 0)
    assert cache.get(["k"]) == [value("new", 5 * MIB)]


def test_a_forked_child_opens_its_own_streams_and_leaves_its_parents_alone(node):
    source = """
        from tensorway.cache.client import streams
        streams.count_for = lambda fd: 4
        cache = tensorway.connect(sys.argv[1], transport="tcp", timeout=60)
        cache.put(["k"], [bytes(5 << 20)])
        child = os.fork()
        key, buffer = str(child), bytearray(5 << 20)
        for data in (os.urandom(5 << 20) for _ in range(3)):
            assert cache.put([key], [data]).ok and cache.get_into([key], [buffer]).ok and buffer == data
        if child:
            print(os.wait()[1], cache.put([key], [data]))
    """
    with Program(source, node.address) as program:
        assert program.read() == "0 Results(OK)"


@pytest.mark.parametrize("ended_by", ["timeout", "interrupt"])
def test_nothing_touches_a_buffer_after_a_get_whose_stream_stalls(node, connect, ended_by):
    gate, buffer = Gate(b"held up"), bytearray(8 * MIB)
    with Proxy(node) as proxy:
        cache = connect(proxy, timeout=3 if ended_by == "timeout" else 60)
        assert cache.put(["k"], [(b"\1" * 7 * MIB + b"held up" * 9).ljust(8 * MIB, b"\2")]).ok
        proxy.edit_replies = gate
        if ended_by == "timeout":
            assert cache.get_into(["k"], [buffer]) == [Status.UNAVAILABLE]
        else:
            threading.Thread(target=lambda: gate.reached.wait(60) and os.kill(os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                cache.get_into(["k"], [buffer])
        gate.open()
        assert eventually(lambda: cache.get(["k"]))[0][-1] == 2
        assert buffer[-1] == 0


def test_a_short_link_gets_a_stream_for_each_core(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sock:
        counts = []
        for cpus in (1, 2, 3, 64):
            monkeypatch.setattr(streams.host, "cpu_allowance", lambda cpus=cpus: cpus)
            counts.append(streams.count_for(sock.fileno()))
        monkeypatch.setattr(streams, "_LONG_LINK_MICROSECONDS", 1)
        assert [*counts, streams.count_for(sock.fileno())] == [1, 2, 3, 4, 8]
