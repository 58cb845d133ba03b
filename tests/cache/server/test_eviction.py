import collections
import mmap
import random
import threading
import time

import pytest

import tensorway
from support import KIB, MIB, eventually, fill, present, value
from tensorway import _native


def test_eviction_is_exactly_least_recently_used(small):
    chance, model, page = random.Random(3), collections.OrderedDict(), bytes(64 * KIB)
    for _ in range(3000):
        key = f"key{int(chance.paretovariate(0.4)) % 200}"
        assert (small.get([key]) == [page]) == (key in model)
        if key not in model:
            assert small.put([key], [page]).ok
        model[key] = None
        model.move_to_end(key)
        if len(model) > 64:
            model.popitem(last=False)
    assert small.stats()["evictions"] > 100


def test_match_prefix_counts_as_a_use_and_exists_does_not(small):
    matched, looked_at = fill(small, "matched", 32, 64 * KIB), fill(small, "looked at", 32, 64 * KIB)
    small.match_prefix(matched)
    small.exists(looked_at)
    fill(small, "new", 32, 64 * KIB)
    assert present(small, matched + looked_at) == matched


@pytest.mark.parametrize("use", ["put", "get", "match_prefix"])
def test_within_one_call_earlier_keys_outlive_later_ones(small, use):
    keys = [f"block{number}" for number in range(2048)]
    assert small.put(keys[::-1], [bytes(2 * KIB)] * 2048).ok
    small.put(keys, [bytes(2 * KIB)] * 2048) if use == "put" else getattr(small, use)(keys)

    fill(small, "new", 24, 64 * KIB)

    assert present(small, keys) == keys[:1280]


@pytest.mark.parametrize("size", [4 * KIB, 64 * KIB, MIB])
def test_a_batch_larger_than_the_cache_leaves_its_leading_keys(small, size):
    keys = [f"block{number}" for number in range(12 * MIB // size)]
    assert small.put(keys, [bytes(size)] * len(keys)).ok
    assert present(small, keys) == keys[: len(keys) // 3]


def test_expired_values_go_before_live_ones(small):
    old = fill(small, "old", 32, 64 * KIB)
    small.put([f"brief{number}" for number in range(32)], [bytes(64 * KIB)] * 32, ttl=0.05)
    time.sleep(0.1)
    fill(small, "new", 32, 64 * KIB)
    assert present(small, old) == old
    assert small.stats().items() >= {"expirations": 32, "evictions": 0}.items()


def test_the_index_is_bounded_apart_from_the_memory(start_node, connect):
    cache = connect(start_node("--max-keys", 100))
    keys = [f"key{number}" for number in range(5000)]
    assert cache.put(keys, [b""] * 5000).ok
    assert present(cache, keys) == keys[:100]


def test_long_keys_with_no_value_cannot_outgrow_the_memory(small):
    keys = [str(number).ljust(4096) for number in range(3000)]
    assert small.put(keys, [b""] * 3000).ok
    assert 1000 < small.match_prefix(keys) == small.stats()["keys"] < 1300


def test_ten_times_the_capacity_goes_in_while_it_is_being_read(start_node, connect):
    node = start_node(memory="16MiB")
    writer, reader = connect(node), connect(node)
    keys = [f"key{number}" for number in range(640)]
    done, seen = threading.Event(), collections.Counter()

    def read():
        while not done.is_set():
            reader.match_prefix(held := present(reader, keys), lease=60)
            for key, got in zip(held, reader.get(held), strict=True):
                seen["miss" if got is None else "right" if got == value(key, 256 * KIB) else "wrong"] += 1

    thread = threading.Thread(target=read)
    thread.start()
    try:
        fill(writer, "key", 640, 256 * KIB)
    finally:
        done.set()
        thread.join()
    assert seen["right"] > 0 == seen["wrong"]


@pytest.mark.parametrize("memory", [256 * MIB, 1024 * MIB])
def test_nine_tenths_of_the_memory_holds_values_as_their_sizes_shift(memory):
    chance, data, sizes = random.Random(4), memoryview(value("data", 32 * MIB)), {}
    phases = [
        lambda: 4 * KIB,
        lambda: 72 * KIB,
        lambda: 32 * MIB,
        lambda: int(2 ** chance.uniform(8, 23)),
        lambda: 4 * KIB,
    ]
    with tensorway.local_node(memory=memory) as node, tensorway.connect(node.address, timeout=20) as cache:
        for phase in phases:
            written = 0
            while written < 2 * memory:
                batch = {f"key{len(sizes) + number}": phase() for number in range(max(1, min(256, MIB // phase())))}
                assert cache.put(list(batch), [data[:size] for size in batch.values()]).ok
                sizes |= batch
                written += sum(batch.values())
                # Reads scramble the order of eviction, so that the holes are scattered.
                cache.match_prefix([f"key{chance.randrange(len(sizes))}"])
            held = present(cache, list(sizes))
            assert 0.9 * memory <= sum(sizes[key] for key in held) <= memory
            for key in chance.sample(held, 8):
                assert cache.get([key]) == [data[: sizes[key]].tobytes()]


@pytest.mark.parametrize("junk", [b"\xff", b"\x7f", b"\0", None])
def test_junk_in_the_side_table_costs_only_hit_rate(start_node, connect, junk):
    node = start_node("--max-keys", 1000, memory="4MiB")
    cache = connect(node)
    old = fill(cache, "old", 64, 64 * KIB)
    # With this few keys, the side table is the last 64 KiB before the arena.
    arena = _native.file_bytes(0, 1000)
    with node.memory_file.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[arena - 64 * KIB : arena] = junk * (64 * KIB) if junk else value("junk", 64 * KIB)

    assert cache.get(old) == [value(key, 64 * KIB) for key in old]
    new = fill(cache, "new", 200, 64 * KIB)[-32:]
    assert cache.get(new) == [value(key, 64 * KIB) for key in new]


def test_churn_loses_not_one_line_of_space(start_node, connect):
    node, chance = start_node("--max-keys", 20_000, memory="64KiB"), random.Random(9)

    def lines_that_fit():
        with tensorway.connect(node.address, transport="tcp", timeout=20) as probe:
            assert eventually(lambda: probe.stats()["reserved_bytes"] == 0)
            probe.clear()
            assert all(probe.put([f"{number}"], [b""]).ok for number in range(6000))
            return probe.clear()

    fresh = lines_that_fit()
    with connect(node) as cache:
        for _ in range(4000):
            # Long keys fill the arena before the values reach their limit, so records get chained.
            keys = [str(chance.randrange(10**6)).ljust(chance.randrange(300)) for _ in range(6)]
            assert cache.put(keys, [bytes(chance.randrange(40)) for _ in keys]).ok
            cache.match_prefix(keys[: chance.randrange(4)], lease=chance.choice([None, 0.05]))
    assert 5000 < fresh == lines_that_fit() < 6000
