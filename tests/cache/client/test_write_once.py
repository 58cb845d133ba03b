import json

import numpy as np
import pytest

import tensorway
from support import KIB, MIB, Program, alone, eventually, fill, held_by, listed, run, value
from tensorway import Status, chain_keys
from tensorway.cache.messages import CopyRequest

PROMPTS = [chain_keys([f"{prompt}/{block}" for block in range(12)]) for prompt in range(20)]
KEYS = [key for keys in PROMPTS for key in keys]
VALUES = [value(key, 100) for key in KEYS]
one_transport = pytest.mark.parametrize("transport", ["tcp"])


@pytest.fixture
def nodes(start_node):
    return [start_node(memory="4MiB") for _ in range(3)]


def copies(nodes):
    """Of each key."""
    held = [set(held_by(node, KEYS, write_once=True)) for node in nodes]
    return [sum(key in keys for keys in held) for key in KEYS]


def filled(cache, **options):
    assert cache.put(KEYS, VALUES, **options).ok
    return cache


@pytest.mark.parametrize("count", [1, 2])
@one_transport
def test_write_once_keys_never_meet_plain_ones(start_node, connect, count):
    address = listed([start_node(memory="4MiB") for _ in range(count)])
    plain, once = connect(address), connect(address, write_once=True)
    assert plain.put(["a", "b"], [b"plain"] * 2).ok
    assert once.get(["a"]) == [None]
    assert once.put(["a", "b", "a"], [b"once"] * 3).ok
    assert (plain.get(["a"]), once.get(["a"])) == ([b"plain"], [b"once"])
    assert (once.delete(["a"]).ok, plain.exists(["a", "b"]).ok, plain.clear()) == (True, True, 2)
    assert [entry["write_once"] for entry in json.loads(run("cache", "ls", "--json", "--address", address).stdout)] == [
        True
    ]
    assert plain.put(["c"], [b""]).ok
    assert (once.clear(), plain.get(["c"])) == (1, [b""])
    for command in (["rm", "b", "c"], ["clear"]):
        assert once.put(["b"], [b""]).ok and plain.put(["c"], [b""]).ok  # noqa: PT018
        assert run("cache", *command, "--address", address).stdout == "removed 2 keys\n"


@pytest.mark.parametrize(
    "options", [{"replicas": 2}, {"write_once": True, "replicas": 0}, {"write_once": True, "replicas": 9}]
)
def test_replicas_that_cannot_be_are_refused(options):
    with pytest.raises(tensorway.UsageError, match="replicas"):
        tensorway.connect("127.0.0.1:1", **options)


def test_every_call_means_what_it_does_on_one_node(nodes, connect):
    cache = filled(connect(listed(nodes), write_once=True, replicas=2))
    assert copies(nodes) == [2] * len(KEYS)
    out = np.zeros((len(KEYS), 100), np.uint8)
    results = cache.get_into([*KEYS, "absent", KEYS[0]], [*out, bytearray(1), bytearray(1)])
    assert (list(results[-3:]), results.sizes[-3:]) == ([Status.OK, Status.MISS, Status.SIZE_MISMATCH], [100, 0, 100])
    assert out.tobytes() == b"".join(VALUES)
    assert cache.put(["huge"], [bytes(5 * MIB)]) == [Status.NO_SPACE]
    assert cache.delete([KEYS[5], "absent"]) == [Status.OK, Status.MISS]
    assert (cache.match_prefix(KEYS), cache.match_prefix(KEYS, lease=1), cache.match_prefix(KEYS[6:])) == (5, 5, 234)
    assert (cache.get([]), cache.put([], []).ok, cache.match_prefix([]), list(cache.delete([]))) == ([], True, 0, [])
    assert cache.clear() == 2 * len(KEYS) - 2


@one_transport
def test_pages_and_repeated_keys_are_filled_from_further_along_the_order(nodes, connect):
    source = np.arange(40 * 6, dtype=np.int32).reshape(2, 20, 6).swapaxes(0, 1)
    keys, out = KEYS[::12], np.zeros((21, 2, 6), np.int32)
    with alone(nodes[0], write_once=True) as one:
        assert one.put(keys, tensorway.Pages([source])[list(range(20))]).ok
    cache = connect(listed(nodes), write_once=True)
    assert cache.get_into([*keys, keys[3]], tensorway.Pages([out[:, 0], out[:, 1]])[list(range(21))]).ok
    assert (out == source[[*range(20), 3]]).all()


@one_transport
def test_a_small_node_can_be_asked_about_a_large_value(start_node, connect):
    nodes = [start_node(memory="1MiB"), start_node(memory="1MiB"), start_node(memory="16MiB")]
    key, other = (f"{{{tag}}}" for tag, _ in connect(listed(nodes), write_once=True)._router.tags()[:2])
    with alone(nodes[2], write_once=True) as large:
        assert large.put([key, other], [bytes(2 * MIB)] * 2).ok
    cache = connect(listed(nodes), write_once=True)
    pools = [node.pool for node in cache._router.members.map.nodes]
    assert cache.get_into([key, other], [bytearray(2 * MIB) for _ in range(2)]).ok
    assert [node.pool for node in cache._router.members.map.nodes] == pools, "a node hung up"


def test_a_put_of_a_key_that_is_there_is_ok_and_costs_it_no_pin(start_node, connect):
    node = start_node("--quota", "full=1MiB", memory="4MiB")
    full, roomy = (connect(node, namespace=name, write_once=True) for name in ("full", "roomy"))
    data = bytes(100 * KIB)
    keys = [key for key in "abcdefghijkl" if full.put([key], [data], pin=True).ok]
    assert 0 < len(keys) < 12
    for pin in (True, False):
        assert full.put([keys[0], "new", keys[1]], [data] * 3, pin=pin) == [Status.OK, Status.NO_SPACE, Status.OK]
    assert [roomy.put(["k"], [data], pin=pin).ok for pin in (True, False)] == [True, True]
    assert roomy.stats()["pinned_keys"] == len(keys) + 1


def test_a_forked_child_finds_back_a_node_that_was_down_at_the_fork(nodes):
    source = """
        cache = tensorway.connect(sys.argv[1], transport="tcp", write_once=True, timeout=20)
        if not os.fork():
            print("forked"), input()
            keys = [str(number) for number in range(60)]
            print(cache.put(keys, [b""] * 60).ok)
            os._exit(0)
        os.wait()
    """
    tensorway.connect(listed(nodes), timeout=20).close()
    nodes[0].kill()
    with Program(source, listed(nodes)) as client:
        assert client.read() == "forked"
        nodes[0].start()
        client.tell()
        assert client.read() == "True"
    assert held_by(nodes[0], [str(number) for number in range(60)], write_once=True)


@one_transport
def test_a_prompt_lies_with_its_anchors_and_a_hit_asks_no_other_node(nodes, connect):
    cache = filled(connect(listed(nodes), write_once=True))
    run_of_one_anchor = PROMPTS[0][1:8]
    [holder] = [node for node in nodes if held_by(node, run_of_one_anchor, write_once=True)]
    for node in nodes:
        if node is not holder:
            node.pause()
    assert (cache.get(run_of_one_anchor), cache.match_prefix(run_of_one_anchor)) == (VALUES[1:8], 7)
    assert not any(node.is_down for node in cache._router.members.map.nodes)


@pytest.mark.parametrize("fault", ["kill", "pause"])
@one_transport
def test_a_dead_nodes_keys_miss_and_can_be_stored_again_at_once(nodes, connect, fault):
    cache = filled(connect(listed(nodes), write_once=True, timeout=2))
    lost = held_by(nodes[0], KEYS, write_once=True)
    getattr(nodes[0], fault)()
    assert cache.get(KEYS) == [None if key in lost else data for key, data in zip(KEYS, VALUES, strict=True)]
    assert filled(cache).get(KEYS) == VALUES
    assert cache.delete(KEYS[:1]) == [Status.UNAVAILABLE]
    assert cache.get(KEYS[:1]) == [None]
    nodes[1].kill()
    assert filled(cache).match_prefix(KEYS) == len(KEYS)
    with pytest.raises(tensorway.UnavailableError):
        cache.clear()
    nodes[2].kill()
    assert cache.put(["k"], [b""]) == cache.exists(["k"]) == [Status.UNAVAILABLE]


@one_transport
def test_a_put_finds_a_node_that_is_back_when_the_last_other_one_dies(start_node, connect, monkeypatch):
    monkeypatch.setattr("tensorway.cache.client.node_client._FIRST_PROBE_SECONDS", 600)
    nodes = [start_node(memory="4MiB") for _ in range(2)]
    cache = connect(listed(nodes), write_once=True)
    nodes[0].kill()
    filled(cache)
    nodes[0].start()
    nodes[1].kill()
    filled(cache)


@one_transport
def test_two_replicas_outlive_any_one_node(nodes, connect):
    cache = filled(connect(listed(nodes), write_once=True, replicas=2))
    nodes[0].kill()
    assert (cache.match_prefix(KEYS, lease=1), cache.get(KEYS)) == (len(KEYS), VALUES)
    filled(cache)
    assert copies(nodes[1:]) == [2] * len(KEYS)


@one_transport
def test_a_join_loses_nothing_and_reads_bring_values_forward_with_their_ttl(nodes, start_node, connect):
    filled(connect(listed(nodes), write_once=True), ttl=1000)
    joined = [start_node(memory="4MiB") for _ in range(2)]
    cache = connect(listed(nodes + joined), write_once=True)
    assert (cache.match_prefix(KEYS), cache.exists(KEYS).ok, cache.get(KEYS)) == (len(KEYS), True, VALUES)
    further = cache.stats()["further_hits"]
    assert further > 0
    eventually(lambda: cache.stats()["copies"]["forwarded"] == further)
    assert (cache.get(KEYS), cache.stats()["further_hits"]) == (VALUES, further)
    assert (cache.stats()["hits"], cache.stats()["misses"]) == (2 * len(KEYS), 0)
    entries = json.loads(run("cache", "ls", "--json", "--address", listed(nodes)).stdout)
    assert all(900 < entry["ttl"] <= 1000 for entry in entries)
    assert "past a key's first node" in run("status", "--address", listed(nodes)).stdout


@pytest.mark.parametrize(("how", "replicas"), [("stop", 1), ("drain", 2)])
@one_transport
def test_a_node_that_leaves_hands_its_values_on(nodes, connect, how, replicas):
    cache = filled(connect(listed(nodes), write_once=True, replicas=replicas))
    count = len(held_by(nodes[0], KEYS, write_once=True))
    if how == "drain":
        assert run("drain", "--address", nodes[0].address).stdout == f"handed on {count} values\n"
        assert cache.get(KEYS) == VALUES
        assert f"done, {count} handed on" in run("status", "--address", listed(nodes)).stdout
        nodes[0].kill()
    else:
        nodes[0].stop()
    assert (cache.get(KEYS), copies(nodes[1:])) == (VALUES, [replicas] * len(KEYS))


@one_transport
def test_a_drain_of_a_full_cluster_evicts_nothing_for_second_copies(nodes, connect):
    cache = connect(listed(nodes), write_once=True, replicas=2)
    with alone(nodes[0]) as leaving:
        fill(leaving, "plain", 80, 64 * KIB)
    filled(cache)
    assert run("drain", "--address", nodes[0].address).stdout == "handed on 0 values\n"
    assert (cache.get(KEYS), held_by(nodes[0], KEYS, write_once=True)) == (VALUES, [])


@one_transport
def test_a_drain_passes_over_nodes_that_are_down_or_drained_and_says_what_is_left(nodes, start_node, connect):
    nodes.append(start_node(memory="4MiB"))
    cache = connect(listed(nodes), write_once=True)
    nodes[3].kill()
    filled(cache)
    assert [run("drain", "--address", node.address).returncode for node in nodes[:2]] == [0, 0]
    assert held_by(nodes[2], KEYS, write_once=True) == KEYS
    last = run("drain", "--address", nodes[2].address)
    assert (last.returncode, f"still has {len(KEYS)} write-once values" in last.stderr) == (1, True)
    assert cache.get(KEYS) == VALUES


@one_transport
def test_a_drain_takes_values_from_the_disk_too(start_node, connect, tmp_path):
    leaving = start_node("--disk", tmp_path / "disk", "--disk-size", "64MiB", memory="1MiB")
    cache = connect(listed([leaving, start_node(memory="32MiB")]), write_once=True)
    keys = [f"k{number}" for number in range(60)]
    for key in keys:
        assert cache.put([key], [value(key, 100 * KIB)]).ok
    eventually(lambda: cache.stats()["disk"]["keys"])
    assert run("drain", "--address", leaving.address).returncode == 0
    leaving.kill()
    assert cache.get(keys) == [value(key, 100 * KIB) for key in keys]


@one_transport
def test_a_restart_with_kept_memory_hands_nothing_on(start_node, connect):
    nodes = [start_node("--keep-memory", memory="4MiB") for _ in range(2)]
    cache = filled(connect(listed(nodes), write_once=True))
    nodes[0].stop()
    nodes[0].start()
    eventually(lambda: cache.get(KEYS) == VALUES)
    assert copies(nodes) == [1] * len(KEYS)


@one_transport
def test_what_is_put_to_a_drained_node_is_handed_on_when_it_stops(start_node, connect):
    nodes = [start_node("--keep-memory", memory="4MiB") for _ in range(2)]
    cache = connect(listed(nodes), write_once=True)
    assert run("drain", "--address", nodes[0].address).returncode == 0
    filled(cache, pin=True)
    nodes[0].stop()
    assert cache.get(KEYS) == VALUES


@one_transport
def test_pins_have_their_replicas_and_no_more_after_a_join_and_a_drain_at_once(nodes, start_node, connect):
    filled(connect(listed(nodes), write_once=True, replicas=2), pin=True)
    nodes.append(start_node(memory="4MiB"))
    connect(listed(nodes), write_once=True)
    assert run("drain", "--address", nodes[0].address).returncode == 0
    nodes[0].kill()
    eventually(lambda: copies(nodes[1:]) == [2] * len(KEYS), 60)


@one_transport
def test_a_pinned_value_outlives_its_nodes_one_by_one(nodes, start_node, connect):
    nodes.append(start_node(memory="4MiB"))
    cache = filled(connect(listed(nodes), write_once=True, replicas=2), pin=True)
    while len(nodes) > 2:
        nodes.pop().kill()
        eventually(lambda: copies(nodes) == [2] * len(KEYS), 60)
    nodes.pop().kill()
    for number in range(100):
        assert cache.put([f"flood{number}"], [bytes(100 * KIB)]).ok
    assert cache.get(KEYS) == VALUES


@pytest.fixture
def far_and_near(start_node):
    """A client that can map the memory of only one of two nodes."""
    far, near = start_node(memory="16MiB"), start_node(memory="1MiB")
    far.hide_socket()
    with tensorway.connect(listed([far, near]), write_once=True, timeout=20) as cache:
        yield cache, near


def test_what_a_host_reads_often_comes_over_shared_memory(far_and_near):
    cache, near = far_and_near
    filled(cache)
    own = held_by(near, KEYS, write_once=True)
    once, *often = [key for key in KEYS if key not in own][:20]
    cache.get([once])
    eventually(lambda: cache.get(often) and held_by(near, often, write_once=True) == often)
    before = cache.stats()["transports"]
    assert cache.get(often) == [value(key, 100) for key in often]
    after = cache.stats()["transports"]
    assert [after[via]["hits"] - before[via]["hits"] for via in ("shm", "tcp")] == [len(often), 0]
    assert not held_by(near, [once], write_once=True)
    assert cache.delete(often).ok
    assert cache.get(often) == [None] * len(often)


def stored_afar(cache, near, sizes):
    probes = {f"{{{tag}}}": tag for tag, _ in cache._router.tags()}
    assert cache.put(list(probes), [b""] * 2).ok
    [tag] = [tag for key, tag in probes.items() if not held_by(near, [key], write_once=True)]
    keys = [f"{{{tag}}}{number}" for number in range(len(sizes))]
    assert cache.put(keys, list(map(bytes, sizes))).ok
    return keys


def test_late_reports_of_reads_do_not_buy_more_copies(far_and_near):
    cache, near = far_and_near
    *large, last = keys = stored_afar(cache, near, [40 * KIB] * 9 + [1])
    known = cache._router.members.map
    [asked] = [node for node in known.nodes if node.transport == "shm"]
    [far] = [member.id for member in known.member_list.members if member.address != near.address]
    for read in [large[:3]] * 6 + [large[3:6]] * 6 + [large[6:]] * 6 + [[last]] * 3:
        asked.ask(CopyRequest(b"", [key.encode() for key in read], far), None)
    eventually(lambda: held_by(near, [last], write_once=True))
    assert held_by(near, keys, write_once=True) == [*large[:3], last]


def test_copies_of_one_prompt_do_not_crowd_out_a_nodes_own_values(far_and_near):
    cache, near = far_and_near
    filled(cache)
    own = held_by(near, KEYS, write_once=True)
    large = stored_afar(cache, near, [40 * KIB] * 100)
    with alone(near) as direct:
        eventually(lambda: cache.get(large) and direct.stats()["copies"]["fetched"])
        for _ in range(6):
            cache.get(large)
            cache.stats()
        assert direct.stats()["used_bytes"] <= MIB // 8 + 100 * len(own)
    assert held_by(near, own, write_once=True) == own
