"""What a stalled, dead or forked client costs everyone else."""

import concurrent.futures
import contextlib
import gc
import os
import signal
import subprocess
import sys
import weakref

import numpy as np
import pytest

import tensorway
from faults import Gate, Proxy
from support import KIB, MIB, Program, eventually, fill, listed, present, value
from tensorway import Status
from tensorway.cache.client import connect_lazily

STALLING_WRITER = """
    from faults import tripwire
    source = tripwire(b"s" * (4 << 20))
    cache = tensorway.connect(sys.argv[1], transport="shm", timeout=20)
    if sys.argv[2:] == ["fork"]:
        print(child := os.fork() or time.sleep(170) or os._exit(0))
    print(cache.put(["stalled"], [source]))
"""


@pytest.fixture
def node(start_node):
    return start_node(memory="16MiB")


def reserved_mib(cache):
    return cache.stats()["reserved_bytes"] // MIB


@pytest.mark.parametrize("restarts", [0, 2])
def test_a_stalled_writer_keeps_its_own_space_and_no_more(node, connect, restarts):
    cache = connect(node)
    with Program(STALLING_WRITER, node.address) as writer:
        writer.wait_until_stopped()
        for _ in range(restarts):
            node.kill()
            node.start()
            eventually(cache.stats)

        assert reserved_mib(cache) == 4
        assert cache.put(["stalled"], [b"writable at once"]).ok
        held = present(cache, fill(cache, "flood", 200, 256 * KIB))
        assert len(held) * 256 * KIB >= 12 * MIB

        writer.resume()
        assert writer.read() == ("Results(UNAVAILABLE)" if restarts else "Results(OK)")

    # The end of its copy landed in nobody else's value.
    held = present(cache, held)
    assert len(held) >= 40
    assert cache.get(held) == [value(key, 256 * KIB) for key in held]
    assert cache.get(["stalled"]) == [None if restarts else b"s" * (4 * MIB)]
    assert eventually(lambda: reserved_mib(cache) == 0)


@pytest.mark.parametrize("node_is", ["up", "down", "restarted"])
def test_a_writer_killed_in_mid_put_leaves_the_old_value_and_its_space_returns(node, connect, node_is):
    cache = connect(node)
    cache.put(["stalled"], [b"old"])
    with Program(STALLING_WRITER, node.address) as writer:
        writer.wait_until_stopped()
        if node_is != "up":
            node.kill()
        if node_is == "restarted":
            node.start()
    if node_is == "down":
        node.start()

    assert eventually(lambda: cache.get(["stalled"])) == [b"old"]
    assert cache.put(["stalled"], [bytes(16 * MIB)]).ok


def test_a_dead_writers_space_returns_though_its_forked_child_lives(node, cache):
    with Program(STALLING_WRITER, node.address, "fork") as writer:
        child = int(writer.read())
        try:
            writer.wait_until_stopped()
            assert reserved_mib(cache) == 4
            writer.kill()
            assert eventually(lambda: reserved_mib(cache) == 0)
        finally:
            os.kill(child, signal.SIGKILL)


def test_a_put_that_a_stalled_writer_leaves_no_room_for_evicts_nothing(node, connect):
    cache = connect(node, timeout=1)
    with Program(STALLING_WRITER, node.address) as writer:
        writer.wait_until_stopped()
        keys = fill(cache, "kept", 8, MIB)
        assert cache.put(["large", "small"], [bytes(15 * MIB), b"1"]) == [Status.NO_SPACE, Status.OK]
        assert present(cache, keys) == keys


@pytest.mark.usefixtures("one_stream")
def test_a_remote_writer_cut_off_in_mid_put_gives_its_space_back(node, cache):
    page = bytes(2 * MIB) + b"marker" + bytes(2 * MIB)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with Proxy(node) as proxy:
            proxy.edit_requests = gate = Gate(b"marker")
            put = pool.submit(tensorway.connect(proxy.address, transport="tcp", timeout=20).put, ["k"], [page])
            assert eventually(lambda: reserved_mib(cache) == 4)
        gate.open()
        assert put.result() == [Status.UNAVAILABLE]
    assert eventually(lambda: reserved_mib(cache) == 0)
    assert cache.get(["k"]) == [None]


def test_idle_clients_hold_only_a_small_share_in_advance(node):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(tensorway.connect(node.address, transport="shm")) for _ in range(40)]
        assert all(client.put(["k"], [bytes(200 * KIB)]).ok for client in clients)
        assert 0 < clients[0].stats()["reserved_bytes"] <= 16 * MIB // 32
        assert clients[0].put(["all"], [bytes(16 * MIB)]).ok
    with tensorway.connect(node.address) as cache:
        assert eventually(lambda: cache.stats()["reserved_bytes"] == 0)


def test_writers_of_large_values_take_turns_instead_of_failing(node, connect):
    cache, page = connect(node), bytes(10 * MIB)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda number: cache.put([f"key{number}"], [page]).ok, range(40)))


def test_threads_share_one_client(start_node, connect):
    cache = connect(start_node(memory="64MiB"))

    def work(thread):
        for step in range(60):
            keys = [f"{thread}/{number}" for number in range(4)]
            values = [value((key, step), [10, 300 * KIB][step % 2]) for key in keys]
            assert cache.put(keys, values).ok
            assert cache.get(keys) == values
        return cache.delete(keys).ok

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        assert all(pool.map(work, range(12)))


def test_children_forked_from_a_busy_parent_work_and_leave_it_working(start_node, transport):
    source = """
        import threading, warnings
        from support import value
        warnings.simplefilter("ignore")
        cache = tensorway.connect(sys.argv[1], transport=sys.argv[2], timeout=20)
        wrong, done = [], False

        def round_trip(key):
            page = value(key, 1 << 20)
            return cache.put([key], [page]).ok and cache.get([key]) == [page] and cache.delete([key]).ok

        def keep_busy(key):
            while not done:
                wrong.extend([] if round_trip(key) else [key])

        threads = [threading.Thread(target=keep_busy, args=(f"parent{n}",)) for n in range(2)]
        for thread in threads:
            thread.start()
        codes = set()
        for number in range(20):
            if not (child := os.fork()):
                right = round_trip(f"child{number}") and cache.transport == sys.argv[2].replace("ucx", "shm")
                cache.close()
                os._exit(0 if right else 1)
            codes.add(os.waitpid(child, 0)[1])
        done = True
        for thread in threads:
            thread.join()
        print(codes, wrong)
    """
    with Program(source, start_node(memory="64MiB").address, transport) as program:
        assert program.read() == "{0} []"


def test_a_process_exits_cleanly_while_daemon_threads_are_in_calls(node, transport):
    source = """
        import threading
        cache = tensorway.connect(sys.argv[1], transport=sys.argv[2])

        def work():
            while True:
                cache.put(["k"], [bytes(2 << 20)]), cache.get(["k"])

        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
    """
    for _ in range(4):
        with Program(source, node.address, transport) as program:
            assert program.process.wait(60) == 0


@pytest.mark.parametrize("over", ["shm", "tcp"])
def test_a_put_waits_for_room_once_and_not_for_each_value(node, over):
    cache, page = tensorway.connect(node.address, transport=over, timeout=2), bytes(15 * MIB)
    with cache, Program(STALLING_WRITER, node.address) as writer:
        writer.wait_until_stopped()
        # A second for each would run out of time.
        assert set(cache.put([f"key{number}" for number in range(200)], [page] * 200)) == {Status.NO_SPACE}


def test_the_largest_value_fits_a_large_cache_beside_an_idle_client():
    with tensorway.local_node(memory="1GiB") as node:
        idle, cache = (tensorway.connect(node.address, timeout=20) for _ in range(2))
        assert idle.put(["small"], [bytes(7 * MIB)]).ok
        stats = cache.stats()
        assert stats["reserved_bytes"] >= 7 * MIB
        assert stats["max_value_bytes"] > 0.95 * stats["capacity_bytes"]
        assert cache.put(["largest"], [bytes(stats["max_value_bytes"])]).ok


def test_a_lazy_client_starts_before_its_node_but_not_with_a_wrong_token(node, transport, monkeypatch, caplog):
    node.kill()
    with connect_lazily(node.address, transport=transport, timeout=20) as cache:
        assert (cache.put(["k"], [b"v"]), cache.match_prefix(["k"])) == ([Status.UNAVAILABLE], 0)
        with pytest.raises(tensorway.UnavailableError, match="Cannot reach"):
            cache.stats()
        node.start()
        eventually(lambda: cache.put(["k"], [b"v"]).ok)
        assert (cache.transport, caplog.text.count("Cannot reach")) == (transport, 1)
    monkeypatch.setenv("TENSORWAY_TOKEN", "another token")
    with pytest.raises(tensorway.AuthenticationError):
        connect_lazily(node.address)


def test_a_client_that_is_left_open_exits_in_silence(node):
    source = "import sys, tensorway, torch; cache = tensorway.connect(sys.argv[1]); cache.put(['k'], [torch.ones(4)])"
    result = subprocess.run([sys.executable, "-c", source, node.address], capture_output=True, text=True, check=True)
    assert result.stderr == ""


@pytest.mark.parametrize("write_once", [False, True])
def test_a_call_that_meets_a_dead_member_keeps_no_buffer_for_the_collector(start_node, connect, write_once):
    nodes, keys = [start_node(), start_node()], [f"k{number}" for number in range(64)]
    cache = connect(listed(nodes), write_once=write_once)
    assert cache.put(keys, [b"held"] * len(keys)).ok
    nodes[0].kill()
    gc.disable()  # as engines do
    try:
        for call in (cache.put, cache.get_into) * 2:
            buffers = np.zeros((len(keys), 4), np.uint8)
            call(keys, list(buffers))
            watched = weakref.ref(buffers)
            del buffers
            eventually(lambda watched=watched: watched() is None)
    finally:
        gc.enable()
