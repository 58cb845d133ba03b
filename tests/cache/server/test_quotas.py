import concurrent.futures
import contextlib
import json
import random

import pytest

import tensorway
from support import KIB, MIB, Program, eventually, fill, present, run, value
from tensorway import Status
from tensorway.cache.client.admin import clear_namespace
from tensorway.cache.client.node_client import NodeClient

SIZE = 64 * KIB


def open_in(stack, node, namespace, transport="shm"):
    return stack.enter_context(tensorway.connect(node.address, namespace=namespace, transport=transport, timeout=30))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


def test_a_namespace_holds_its_quota_and_others_use_what_it_leaves(start_node, connect):
    node = start_node("--quota", "team=2MiB", memory="8MiB")
    team, other = connect(node, namespace="team"), connect(node, namespace="other")
    borrowed = fill(other, "k", 128, SIZE)
    assert present(other, borrowed) == borrowed
    keys = fill(team, "k", 96, SIZE)
    assert present(team, keys) == keys[-32:]
    assert team.put(["larger than the quota"], [bytes(2 * MIB + 1)]) == [Status.NO_SPACE]
    assert team.get([keys[0], *keys[-2:]]) == [None, *(value(key, SIZE) for key in keys[-2:])]
    figures = team.stats()["namespaces"]
    assert figures["team"] == {
        "keys": 32,
        "bytes": 2 * MIB,
        "disk_bytes": 0,
        "quota_bytes": 2 * MIB,
        "pinned_bytes": 0,
        "pinnable_bytes": 2 * MIB,
        "hits": 2,
        "misses": 1,
        "evictions": 64,
    }
    assert (figures["other"]["bytes"], figures["other"]["evictions"], figures["other"]["hits"]) == (6 * MIB, 32, 0)


def test_batches_larger_than_the_quota_go_in_and_rewriting_evicts_nothing(start_node, connect):
    team = connect(start_node("--quota", "team=1MiB"), namespace="team")
    keys = [f"k{number}" for number in range(100)]
    assert team.put(keys, [bytes(SIZE)] * 100).ok
    assert present(team, keys) == keys[:16]
    assert team.put(keys[:12], [value(0, SIZE)] * 12).ok
    assert present(team, keys) == keys[:16]


@pytest.mark.parametrize("flooder", ["with a quota", "without one"])
@pytest.mark.parametrize("has_disk", [False, True], ids=["memory", "disk"])
def test_a_flood_from_32_clients_costs_a_namespace_within_its_quota_no_key(
    start_node, stack, tmp_path, flooder, has_disk
):
    flags = ["--quota", "team=4MiB", "--quota", "with a quota=4MiB"]
    node = start_node(*flags, *["--disk", tmp_path / "disk", "--disk-size", "16MiB"] * has_disk, memory="8MiB")
    team = open_in(stack, node, "team")
    keys = fill(team, "early", 512, 4 * KIB)
    if has_disk:
        node.stop()
        node.start()

    def flood(number):
        cache, size = floods[number], (8, 4 * KIB, SIZE, 600 * KIB)[number % 4]
        count = min(max(256 * KIB // size, 1), 300)
        for step in range(14):
            names = [f"{number}/{step}/{each}" for each in range(count)]
            assert cache.put(names, [bytes(size)] * count).ok
            cache.match_prefix(names, lease=60)

    floods = [open_in(stack, node, flooder, ("shm", "tcp")[number // 4 % 2]) for number in range(32)]
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        flooding = pool.map(flood, range(32))
        keys += fill(team, "late", 512, 4 * KIB)
        list(flooding)
    figures = team.stats()
    assert figures["written_bytes"] > 80 * MIB
    assert (figures["namespaces"]["team"]["evictions"], figures["namespaces"][flooder]["bytes"] <= 6 * MIB) == (0, True)
    assert team.get(keys) == [value(key, 4 * KIB) for key in keys]


def test_a_quota_hits_as_often_as_a_private_node_of_its_size(start_node, stack):
    shared = start_node("--quota", "team=1MiB", memory="4MiB")
    teams, flood = (
        [open_in(stack, node, "team") for node in (shared, start_node(memory="1MiB"))],
        open_in(stack, shared, ""),
    )
    chance, hits = random.Random(0), [0, 0]
    for step in range(600):
        chat = int(chance.paretovariate(0.4)) % 200
        keys = [f"{chat}/{block}" for block in range(chance.randint(1, 24))]
        for number, team in enumerate(teams):
            hits[number] += team.match_prefix(keys)
            assert team.put(keys, [bytes(4 * KIB)] * len(keys)).ok
        assert flood.put([f"{step}"], [bytes(SIZE)]).ok
    assert hits[0] == hits[1] > 1000


def test_a_stalled_writer_takes_only_from_its_own_namespace_also_after_a_kill(start_node, stack):
    node = start_node("--quota", "slow=4MiB", memory="8MiB")
    slow, other = open_in(stack, node, "slow"), open_in(stack, node, "other")
    fill(slow, "k", 64, SIZE)
    theirs = fill(other, "k", 64, SIZE)
    source = """
        from faults import tripwire
        data = tripwire(bytes(3 << 20))
        tensorway.connect(sys.argv[1], namespace="slow", transport="shm", timeout=120).put(["stalled"], [data])
    """
    with Program(source, node.address) as writer:
        writer.wait_until_stopped()
        for _ in range(2):
            fill(slow, "more", 64, SIZE)
            assert slow.stats()["namespaces"]["slow"]["bytes"] < 2 * MIB
            assert present(other, theirs) == theirs
            node.kill()
            node.start()
            eventually(lambda: slow.stats() and other.stats())
    eventually(lambda: fill(slow, "again", 64, SIZE) and slow.stats()["namespaces"]["slow"]["bytes"] == 4 * MIB)


def test_pins_fill_a_quota_and_the_figures_outlast_a_kill_and_a_lower_quota(start_node, stack):
    node = start_node("--quota", "team=2MiB", memory="8MiB")
    team, other = open_in(stack, node, "team"), open_in(stack, node, "other")
    keys = [f"k{number}" for number in range(49)]
    assert team.put(keys[:32], [bytes(SIZE)] * 32, pin=True).ok
    assert [team.put(["more"], [b"v"], pin=pin)[0] for pin in (True, False)] == [Status.NO_SPACE] * 2
    assert list(other.put(keys, [bytes(SIZE)] * 49, pin=True)).count(Status.OK) == 48
    before = team.stats()["namespaces"]
    node.kill()
    node.start()
    assert eventually(team.stats)["namespaces"] == before
    node.kill()
    node.flags[-1] = "team=1MiB"
    node.start()
    assert eventually(lambda: present(team, keys)) == keys[:32]


def test_a_namespace_of_tiny_values_gives_back_only_what_it_borrowed_of_the_index(start_node, stack):
    node = start_node("--quota", "a=1MiB", "--quota", "b=1MiB", "--max-keys", 400, memory="4MiB")
    a, b, other = (open_in(stack, node, name) for name in ("a", "b", "other"))
    for cache in (a, b, other):
        fill(cache, "k", 1000, 8)
    assert {name: each["keys"] for name, each in a.stats()["namespaces"].items()} == {"a": 100, "b": 100, "other": 200}


@pytest.mark.parametrize("has_disk", [False, True], ids=["memory", "disk"])
def test_the_limits_pins_and_figures_hold_through_random_calls_and_restarts(start_node, stack, tmp_path, has_disk):
    quotas, chance = {"a": 256 * KIB, "b": 512 * KIB}, random.Random(has_disk)
    flags = [f"--quota={name}={size}" for name, size in quotas.items()]
    flags += ["--max-keys", 160, *["--disk", tmp_path / "disk", "--disk-size", "2MiB"] * has_disk]
    node = start_node(*flags, memory="1MiB")
    caches = {name: open_in(stack, node, name, via) for name, via in zip("abcd", ["shm", "tcp"] * 2, strict=True)}
    latest = {name: {} for name in caches}  # each key's value, and whether it is pinned
    for step in range(1, 2001):
        name, kind = chance.choice("abcd"), chance.random()
        cache, model, keys = caches[name], latest[name], [f"k{number}" for number in chance.sample(range(90), 3)]
        if kind < 0.5:
            values = [value(step, chance.choice([0, 70, 5000, 30_000, 90_000])) for _ in keys]
            for key, data, status in zip(keys, values, cache.put(keys, values, pin=kind < 0.08), strict=True):
                assert status in (Status.OK, Status.NO_SPACE)
                model.update({key: (data, kind < 0.08)} if status else {})
        elif kind < 0.6:
            cache.delete(keys)
            model.update(dict.fromkeys(keys, (None, False)))
        else:
            cache.match_prefix(keys, lease=0.05)
            for key, found in zip(keys, cache.get(keys), strict=True):
                data, is_pinned = model.get(key, (None, False))
                assert found == data or (found is None and not is_pinned)
        if step % 500 == 0:
            node.kill() if step % 1000 else node.stop()
            node.start()
            eventually(lambda: all(each.stats() for each in caches.values()))
        if step % 50 == 0:
            stats = cache.stats()
            assert (stats["used_bytes"] <= MIB, stats["keys"] <= 160, stats["checksum_failures"]) == (True, True, 0)
            assert sum(each["bytes"] for each in stats["namespaces"].values()) == stats["used_bytes"]
            for name, each in stats["namespaces"].items():
                assert each["bytes"] <= quotas.get(name, MIB)
                assert each["pinned_bytes"] == sum(len(data) for data, is_pinned in latest[name].values() if is_pinned)


def test_status_and_clear_cope_with_many_namespaces(start_node):
    node = start_node(*(f"--quota=n{number}=8KiB" for number in range(1000)), memory="16MiB")
    with tensorway.connect(node.address, timeout=20) as cache:
        for number in range(3000):
            assert (
                tensorway.Cache(cache._router, f"n{number}" + "\033" * (number > 999) * 990)
                .put(["k"], [bytes(number)])
                .ok
            )
        listed = cache.stats()["namespaces"]
        assert (1000 < len(listed) < 3000, listed["n999"]["bytes"]) == (True, 999)
        shown = run("status", "--address", node.address).stdout
        assert ("NAMESPACE" in shown, "\033" in shown, "smaller ones" in shown) == (True, False, True)
        assert json.loads(run("cache", "clear", "--all", "--json", "--address", node.address).stdout) == {
            "removed": 3000
        }
        assert cache.stats()["keys"] == 0


def test_clearing_all_goes_over_the_index_once_however_many_namespaces_there_are(start_node, monkeypatch):
    requests, ask = [], NodeClient.ask
    with tensorway.connect(start_node(memory="1MiB").address, timeout=20) as cache:
        for number in range(200):
            assert tensorway.Cache(cache._router, f"n{number}").put(["k"], [b"v"]).ok
        monkeypatch.setattr(NodeClient, "ask", lambda *arguments: requests.append(arguments) or ask(*arguments))
        assert (clear_namespace(cache._router, None), len(requests)) == (200, 1)


@pytest.mark.parametrize(
    ("quotas", "cause"),
    [
        (["team"], "NAMESPACE=SIZE"),
        (["team=1MiB", "team=2MiB"], "twice"),
        (["a=1MiB,b=1MiB"], "once for each"),
        (["team=16"], "with its unit"),
        (["team=lots"], "not a size"),
        (["a=3MiB", "b=2MiB"], "add up to 5 MiB"),
    ],
)
def test_a_bad_quota_is_named(quotas, cause, tmp_path):
    flags = ["--listen", "127.0.0.1:0", "--memory", "4MiB", "--state-dir", tmp_path / "state"]
    result = run("serve", *flags, *(f"--quota={quota}" for quota in quotas))
    assert (result.returncode, cause in result.stderr, (tmp_path / "state").exists()) == (2, True, False)
