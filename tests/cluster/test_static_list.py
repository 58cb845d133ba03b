import os
import signal
import threading

import numpy as np
import pytest

import eic
import tensorway
from support import Program, alone, eventually, fill, held_by, listed, present, run, value
from tensorway import Status, _native


@pytest.fixture
def nodes(start_node):
    return [start_node(memory=memory) for memory in ("16MiB", "16MiB", "32MiB")]


def test_each_key_has_one_owner_by_capacity_whatever_the_order_of_the_list(nodes, connect, transport):
    cache = connect(listed(nodes))
    keys = fill(cache, "k", 4000, 10)
    shares = [held_by(node, keys) for node in nodes]
    assert sorted(key for share in shares for key in share) == sorted(keys)
    assert [len(share) for share in shares] == pytest.approx([1000, 1000, 2000], rel=0.15)
    assert connect(f" {listed(nodes[::-1])} ,").get(keys) == [value(key, 10) for key in keys]
    assert cache.transport == transport


def test_every_call_means_what_it_does_on_one_node(nodes, connect):
    cache, other = connect(listed(nodes)), connect(listed(nodes), namespace="other")
    keys = [f"k{number}" for number in range(30)]
    pages = np.arange(3000, dtype=np.int32).reshape(30, 100)
    assert cache.put([*keys, "k0"], [b"outranked", *([page[:7], page[7:]] for page in pages[1:]), pages[0]]).ok
    assert other.put(keys, [b"theirs"] * 30).ok
    out = np.zeros_like(pages)
    results = cache.get_into([*keys, "absent", "k1"], [*out, bytearray(4), bytearray(4)])
    assert list(results) == [Status.OK] * 30 + [Status.MISS, Status.SIZE_MISMATCH]
    assert results.sizes == [400] * 30 + [0, 400]
    assert (out == pages).all()
    assert list(cache.delete(["k17", "absent"])) == [Status.OK, Status.MISS]
    assert cache.match_prefix(keys, lease=5) == 17
    assert (cache.get([]), cache.put([], []).ok) == ([], True)
    assert cache.stats()["keys"] == 59
    assert cache.clear() == 29
    assert other.get(keys) == [b"theirs"] * 30
    cache.close()
    with pytest.raises(tensorway.UsageError, match="closed"):
        cache.exists(keys)


def test_a_key_that_repeats_across_staged_ranges_keeps_its_last_value(nodes):
    with tensorway.connect(listed(nodes)) as cache:
        batch = _native.Batch(b"", ["k", "other", "k"], [b"first", b"x", b"last"])
        for begin, end in ((2, 3), (0, 2)):
            cache._router.run(_native.Call.PUT, batch, 0, begin, end)
        assert (batch.statuses(), cache.get(["k"])) == (bytes(3), [b"last"])


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_a_node_that_is_down_costs_only_its_own_keys(nodes, fault):
    with tensorway.connect(listed(nodes), transport="tcp", timeout=1.5) as cache:
        keys = fill(cache, "k", 90, 10)
        lost = held_by(nodes[2], keys)
        getattr(nodes[2], fault)()
        with tensorway.connect(listed(nodes), transport="tcp", timeout=1.5) as latecomer:
            for client in (cache, latecomer):
                assert list(client.exists(keys)) == [Status.UNAVAILABLE if key in lost else Status.OK for key in keys]
                assert client.match_prefix(keys) == keys.index(lost[0])
                with pytest.raises(tensorway.UnavailableError, match=nodes[2].address):
                    client.get(keys)
                assert [member["stats"] is None for member in client.stats()["members"]].count(True) == 1
            nodes[2].start() if fault == "kill" else nodes[2].resume()
            assert eventually(lambda: latecomer.get(keys)) == [value(key, 10) for key in keys]


@pytest.mark.parametrize("repeats", [1, 5000], ids=["on one thread", "on several"])
def test_the_other_owners_are_served_while_one_hangs(nodes, repeats):
    with tensorway.connect(listed(nodes), transport="tcp", timeout=60) as cache:
        keys = fill(cache, "k", 90, 10)
        for hung in nodes:
            theirs, new = held_by(hung, keys), hung.address.encode() * repeats
            others = [key for key in keys if key not in theirs]
            hung.pause()
            put = threading.Thread(target=cache.put, args=(keys, [new] * 90))
            put.start()
            eventually(lambda: cache.get(others) == [new] * len(others))  # noqa: B023
            hung.resume()
            put.join()


@pytest.mark.parametrize("size", [5, 100_000], ids=["on one thread", "on several"])
def test_after_ctrl_c_nothing_touches_the_buffers(nodes, size):
    source = """
        cache = tensorway.connect(sys.argv[1], transport="tcp", timeout=3)
        keys = [str(number) for number in range(60)]
        cache.put(keys, [b"v" * int(sys.argv[2])] * 60)
        buffers = [bytearray(int(sys.argv[2])) for _ in keys]
        print(flush=True), input()
        try:
            cache.get_into(keys, buffers)
        except KeyboardInterrupt:
            before = b"".join(buffers)
            print("interrupted"), input()
            print(b"".join(buffers) == before)
    """
    with Program(source, listed(nodes), size) as client:
        client.read()
        for node in nodes[1:]:
            node.pause()
        client.tell()
        with alone(nodes[0]) as first:
            eventually(lambda: first.stats()["hits"])
        client.process.send_signal(signal.SIGINT)
        assert client.read() == "interrupted"
        for node in nodes[1:]:
            node.resume()
            held_by(node, ["0"])
        client.tell()
        assert client.read() == "True"


def test_a_forked_child_uses_the_cluster(nodes):
    source = """
        cache = tensorway.connect(sys.argv[1], timeout=20)
        keys = [str(number) for number in range(60)]
        cache.put(keys, [b"parent"] * 60)
        if not os.fork():
            os._exit(not cache.put(keys, [b"child"] * 60).ok)
        print(os.wait()[1], set(cache.get(keys)))
    """
    with Program(source, listed(nodes)) as client:
        assert client.read() == "0 {b'child'}"


def test_a_list_that_cannot_work_is_refused(nodes, monkeypatch):
    with pytest.raises(tensorway.UsageError, match="the same node"):
        tensorway.connect(f"{nodes[0].address},localhost:{nodes[0].endpoint[1]}")
    monkeypatch.setenv("TENSORWAY_TOKEN", "another token")
    with pytest.raises(tensorway.AuthenticationError):
        tensorway.connect(listed(nodes))


def test_a_prefix_is_counted_as_its_client_gets_it(nodes):
    with tensorway.connect(listed(nodes), transport="tcp", timeout=20) as cache:
        keys = fill(cache, "k", 90, 10)
        lost = held_by(nodes[2], keys)
        nodes[2].kill()
        runs = [cache.match_prefix(keys), cache.match_prefix(keys, lease=1)]
        assert runs == [keys.index(lost[0])] * 2
        cache.get_into(keys, [bytearray(10) for _ in keys])
        with tensorway.connect(listed(nodes)) as other:
            stats = eventually(lambda: (seen := other.stats())["misses"] and seen)
    assert (stats["prefix_keys"], stats["prefix_hits"]) == (180, sum(runs))
    assert (stats["hits"], stats["misses"]) == (90 - len(lost), len(lost))


def test_nothing_past_the_first_gap_is_leased(start_node, connect):
    cache = connect(listed([start_node(memory="1MiB") for _ in range(3)]))
    keys = fill(cache, "k", 60, 4096)
    cache.delete([keys[20]])
    assert cache.match_prefix(keys, lease=600) == 20
    fill(cache, "flood", 2000, 4096)
    assert present(cache, keys) == keys[:20]


def test_the_commands_cover_the_whole_cluster(nodes, monkeypatch):
    monkeypatch.setenv("TENSORWAY_ADDRESS", listed(nodes))
    with tensorway.connect() as cache:
        fill(cache, "k", 50, 10)
    assert len(run("cache", "ls").stdout.splitlines()) == 51
    assert "3 of 3 nodes up" in run("status").stdout
    assert run("doctor").returncode == 0
    assert run("cache", "clear", "--all").stdout == "removed 50 keys\n"
    nodes[0].kill()
    status = run("status")
    assert (status.returncode, "2 of 3 nodes up" in status.stdout) == (1, True)
    assert status.stderr.count(f"{nodes[0].address} is unavailable") == 1
    assert run("doctor").returncode == 1


def test_status_watches_until_ctrl_c(nodes):
    source = "os.execv(sys.executable, [sys.executable, '-m', 'tensorway', *sys.argv[1:]])"
    with Program(source, "status", "--watch", "--interval", 0.05, "--address", listed(nodes)) as watcher:
        eventually(lambda: "each second" in watcher.read())
        nodes[0].kill()
        while "2 of 3" not in watcher.read():
            assert watcher.process.poll() is None
        os.kill(watcher.process.pid, signal.SIGINT)
        watcher.process.stdout.read()
        assert watcher.process.wait() == 0


def test_eic_takes_a_list(nodes):
    client = eic.Client()
    assert client.init("instance", listed(nodes), eic.InitOption()) == eic.StatusCode.SUCCESS
    for node in nodes:
        with alone(node) as cache:
            assert cache.stats()["clients"] == 2
