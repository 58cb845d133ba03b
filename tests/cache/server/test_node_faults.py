"""What a client sees when its node is killed, frozen, stopped or replaced."""

import itertools
import logging
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tensorway
from faults import Gate, Proxy
from support import KIB, MIB, Program, eventually, fill, present, value
from tensorway import Status

UNAVAILABLE = [Status.UNAVAILABLE]


def test_values_ttls_and_recency_survive_a_killed_node(start_node, connect):
    node = start_node(memory="4MiB")
    cache = connect(node)
    used, unused = fill(cache, "used", 30, 64 * KIB), fill(cache, "unused", 30, 64 * KIB)
    cache.get(used)
    cache.put(["replaced", "deleted"], [b"old", b"old"])
    cache.put(["replaced"], [b"new"])
    cache.delete(["deleted"])
    cache.put(["brief"], [b"1"], ttl=0.1)

    node.kill()
    time.sleep(0.1)
    node.start()

    assert eventually(lambda: cache.get(["replaced", "deleted", "brief"])) == [b"new", None, None]
    assert present(cache, unused) == unused
    fill(cache, "new", 33, 64 * KIB)
    assert cache.get(used + unused) == [value(key, 64 * KIB) for key in used] + [None] * 30


def test_no_acknowledged_write_is_lost_or_undone_by_kills_under_load(start_node, connect):
    node = start_node(memory="16MiB")
    cache, chance = connect(node), random.Random(6)
    keys = [f"key{number}" for number in range(600)]
    possible = {key: [None] for key in keys}
    values = [None, *(value(number, chance.randrange(8000)) for number in range(500))]

    for _ in range(12):
        killer = threading.Timer(chance.uniform(0.01, 0.08), node.kill)
        killer.start()
        results = None
        while results is None or Status.UNAVAILABLE not in results:
            some = chance.sample(keys, 200)
            new = [None] * 200 if chance.random() < 0.2 else chance.choices(values[1:], k=200)
            results = cache.delete(some) if new[0] is None else cache.put(some, new)
            for key, each, status in zip(some, new, results, strict=True):
                possible[key] = [*possible[key], each] if status is Status.UNAVAILABLE else [each]
        killer.join()
        node.start()
        for key, got in zip(keys, eventually(lambda: cache.get(keys)), strict=True):
            assert got in possible[key]
            possible[key] = [got]

    assert cache.put(["all"], [bytes(16 * MIB)]).ok


def test_while_the_node_is_down_every_call_says_so_and_then_they_work_again(node, cache, caplog):
    cache.put(["k"], [b"v"])
    node.kill()

    assert cache.get_into(["k"], [bytearray(1)]) == cache.exists(["k"]) == UNAVAILABLE
    assert cache.put(["k"], [b"w"]) == cache.delete(["k"]) == UNAVAILABLE
    assert cache.match_prefix(["k"]) == 0
    for call in (lambda: cache.get(["k"]), cache.stats, cache.clear):
        with pytest.raises(tensorway.UnavailableError, match=node.address):
            call()
    assert [record.levelno for record in caplog.records].count(logging.WARNING) == 1

    node.start()
    assert eventually(lambda: cache.put(["new"], [b"1"]).ok)
    assert cache.get(["k", "new"]) == [b"v", b"1"]


def test_a_restart_between_two_calls_goes_unnoticed(node, connect):
    writer, reader = connect(node), connect(node)
    node.kill()
    node.start()
    assert writer.put(["k"], [b"v"]).ok
    assert reader.get(["k"]) == [b"v"]


def test_a_frozen_node_costs_one_timeout_and_then_calls_fail_at_once(node, connect):
    cache = connect(node, timeout=0.5)
    node.pause()
    # If each of these waited, the test would run out of time.
    assert all(cache.put(["k"], [b"v"]) == UNAVAILABLE for _ in range(2048))
    node.resume()
    assert eventually(lambda: cache.put(["k"], [b"v"]).ok)


def test_reads_over_shared_memory_need_nothing_from_the_node(node):
    with tensorway.connect(node.address, transport="shm", timeout=0.5) as cache:
        cache.put(["k"], [b"v"])
        node.pause()
        assert cache.get(["k"]) == [b"v"]
        assert cache.delete(["other"]) == UNAVAILABLE
        assert (cache.get(["k"]), cache.match_prefix(["k"]), cache.exists(["k"]).ok) == ([b"v"], 1, True)

        # Nor do they stumble while the client reconnects, which takes its mapping away.
        node.resume()
        until = time.monotonic() + 1
        while time.monotonic() < until:
            assert cache.get(["k"]) == [b"v"]


def test_the_timeout_is_time_without_progress(node):
    page = value("slow", 3 * MIB)
    with Proxy(node) as proxy, tensorway.connect(proxy.address, transport="tcp", timeout=1) as cache:
        proxy.edit_requests = proxy.edit_replies = lambda chunk: time.sleep(len(chunk) / (1.5 * MIB)) or chunk
        assert cache.put(["k"], [page]).ok
        assert cache.get(["k"]) == [page]


@pytest.mark.usefixtures("one_stream")
def test_a_trickle_in_the_middle_of_a_large_value_is_progress(node):
    """The receiver of a large value asks to be woken only by far more than arrives here within its timeout."""
    page, chunks = value("slow", 16 * MIB), itertools.count()
    with Proxy(node) as proxy, tensorway.connect(proxy.address, transport="tcp", timeout=2) as cache:

        def trickle(chunk):
            slow_bytes = min(len(chunk), 30) if next(chunks) == 3 else 0
            for at in range(slow_bytes):
                proxy.client.sendall(chunk[at : at + 1])
                time.sleep(0.1)
            return chunk[slow_bytes:]

        assert cache.put(["k"], [page]).ok
        proxy.edit_replies = trickle
        assert cache.get(["k"]) == [page]


@pytest.mark.usefixtures("one_stream")
def test_a_large_put_over_tcp_is_sent_whole_before_any_reply(node):
    keys, values = [f"key{number}" for number in range(12)], [value(number, MIB) for number in range(12)]
    with Proxy(node) as proxy, tensorway.connect(proxy.address, transport="tcp", timeout=20) as cache:
        proxy.edit_replies = gate = Gate(b"")
        with tensorway.connect(node.address) as other, ThreadPoolExecutor() as pool:
            put = pool.submit(cache.put, keys, values)
            eventually(lambda: other.exists(keys).ok)
            gate.open()
            assert put.result().ok
        assert cache.get(keys) == values


@pytest.mark.parametrize("late", ["put", "delete", "clear"])
@pytest.mark.parametrize("transport", ["tcp", "ucx"])
def test_a_late_write_never_lands_after_the_next_acknowledged_one(node, late, transport):
    with (
        Proxy(node) as proxy,
        eventually(
            lambda: tensorway.connect(proxy.address, namespace="held-up", transport=transport, timeout=0.5)
        ) as cache,
    ):
        proxy.edit_requests = gate = Gate(b"held-up")
        if late == "clear":
            with pytest.raises(tensorway.UnavailableError):
                cache.clear()
        else:
            assert (cache.put(["k"], [b"late"]) if late == "put" else cache.delete(["k"])) == UNAVAILABLE
        assert eventually(lambda: cache.put(["k"], [b"acknowledged"]).ok)

        gate.open()
        time.sleep(0.3)

        assert cache.get(["k"]) == [b"acknowledged"]


def test_a_dead_nodes_file_is_not_read_once_another_has_taken_its_place(node):
    with tensorway.connect(node.address, transport="shm") as idle:
        idle.put(["k"], [b"old"])
        node.kill()
        node.memory_file.unlink()
        node.start()
        with tensorway.connect(node.address) as other:
            other.put(["k"], [b"new"])

        assert idle.get(["k"]) == [b"new"]
        assert idle.transport == "shm"


def test_a_clean_stop_frees_the_memory_under_a_reader_without_crashing_it(start_node, shm_dir):
    node = start_node(memory="32MiB", state_dir=shm_dir)
    source = """
        from faults import tripwire
        buffer = tripwire(bytes(1 << 20))
        cache = tensorway.connect(sys.argv[1], transport="shm")
        cache.put(["page"], [b"x" * len(buffer)])
        print(cache.get_into(["page"], [buffer]))
    """
    with Program(source, node.address) as reader, node.memory_file.open("rb") as file:
        reader.wait_until_stopped()
        node.stop()

        assert os.fstat(file.fileno()).st_blocks == 0
        assert list(shm_dir.iterdir()) == []
        reader.resume()
        assert reader.read() == "Results(UNAVAILABLE)"


def test_shared_memory_falls_back_to_tcp_where_the_socket_is_out_of_reach(node):
    node.hide_socket()
    with tensorway.connect(node.address) as cache:
        assert (cache.transport, cache.put(["k"], [b"v"]).ok) == ("tcp", True)
    with pytest.raises(tensorway.UnavailableError, match=r"Cannot share memory.*node\.sock.*TENSORWAY_STATE_DIR"):
        tensorway.connect(node.address, transport="shm")


def test_another_node_at_the_same_socket_path_is_not_mistaken_for_a_remote_one(start_node):
    remote, local = start_node(), start_node()
    (local.state_dir / "node.sock").rename(remote.state_dir / "node.sock")
    with tensorway.connect(remote.address) as cache:
        assert cache.transport == "tcp"


def test_a_state_directory_that_is_mounted_elsewhere_is_found_by_its_setting(node, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWAY_STATE_DIR", str(node.state_dir.rename(tmp_path / "mounted")))
    with tensorway.connect(node.address) as cache:
        assert cache.transport == "shm"


def test_ctrl_c_ends_a_wait_and_the_client_goes_on(node, transport):
    source = """
        import signal
        from support import eventually
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cache = tensorway.connect(sys.argv[1], transport=sys.argv[2], timeout=3600)
        try:
            input("connected\\n")
            cache.put(["k"], [b"interrupted"])
        except KeyboardInterrupt:
            print("interrupted")
        print(cache.put(["k"], [b"next"]), cache.get(["k"]))
    """
    with Program(source, node.address, transport) as program:
        assert program.read() == "connected"
        node.pause()
        program.tell()
        time.sleep(0.3)
        program.process.send_signal(signal.SIGINT)
        assert program.read() == "interrupted"
        node.resume()
        assert program.read() == "Results(OK) [b'next']"


def test_reconnecting_leaks_no_descriptors_or_mappings(node, transport):
    def held():
        me = psutil.Process()
        return me.num_fds(), sum(str(node.state_dir) in area.path for area in me.memory_maps(grouped=False))

    before = held()
    with tensorway.connect(node.address, transport=transport) as cache:
        for _ in range(3):
            node.kill()
            assert cache.exists(["k"]) == UNAVAILABLE
            node.start()
            assert eventually(lambda: cache.put(["k"], [b"v"]).ok)
    assert eventually(lambda: held()[0] <= before[0] and held()[1] == 0)
