import collections
import itertools
import json
import random
import tracemalloc
from typing import Any, NamedTuple

import numpy as np
import pytest
from shards.helpers import labels, pack

from tensorway import UsageError
from tensorway.shards import Dataset, Loader, Mix, Sequences, Writer

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:A weight of")
# A sample's number is its leaf's times this, plus its own.
LEAF = 1000


class Node(NamedTuple):
    data: Any
    leaves: set[int]
    parts: list[tuple["Node", float]]


def grow(chance, folder, names, depth):
    if depth:
        parts = [
            (grow(chance, folder, names, chance.randrange(depth)), chance.choice([1, 0.3, 7, chance.random()]))
            for _ in range(chance.randint(1, 4))
        ]
        mix = Mix(
            [(node.data, weight) for node, weight in parts], samples=chance.choice([None, chance.randint(9, 200)])
        )
        return Node(mix, set().union(*(node.leaves for node, _ in parts)), parts)
    leaf, count, kind = next(names), chance.randint(6, 60), chance.choice(["samples", "documents", "flat"])
    tokens = (leaf * LEAF + np.arange(count)).repeat(4)
    if kind == "flat":
        np.save(folder / f"{leaf}.npy", tokens)
        return Node(Sequences(folder / f"{leaf}.npy", 4), {leaf}, [])
    cuts = count if kind == "samples" else sorted(chance.choices(range(len(tokens)), k=count))
    with Writer(folder / str(leaf), max_samples=25) as out:
        for number, document in enumerate(np.split(tokens, cuts)):
            out.write({"__key__": str(number), "npy": document})
    data = Dataset(folder / str(leaf))
    return Node(data if kind == "samples" else Sequences(data, 4), {leaf}, [])


def numbers(samples):
    return [int(sample.get("input_ids", sample.get("npy"))[0]) for sample in samples]


def check(node, drawn):
    """`drawn` is all that the node has given, in order."""
    epochs = [drawn[start : start + len(node.data)] for start in range(0, len(drawn), len(node.data))]
    if not node.parts:
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)
    for part, weight in node.parts:
        share = len(node.data) * weight / sum(weight for _, weight in node.parts)
        for epoch in epochs[: len(drawn) // len(node.data)]:
            assert abs(sum(number // LEAF in part.leaves for number in epoch) - share) < 1
        check(part, [number for number in drawn if number // LEAF in part.leaves])


@pytest.mark.parametrize("seed", range(60))
def test_the_promises_hold_for_any_nesting_window_ranks_workers_and_resume_point(tmp_path, seed):
    chance = random.Random(seed)
    root = grow(chance, tmp_path, itertools.count(), chance.choice([0, 1, 2, 3]))
    window, step_size = chance.choice([None, 1, 3000, 40_000, "1GiB"]), chance.choice([12, 24])
    order = {"shuffle": chance.random() < 0.85, "seed": seed, "window": window, "collate_fn": numbers}

    def ranks(count, **options):
        return [
            Loader(root.data, step_size // count, rank=rank, world_size=count, **order, **options)
            for rank in range(count)
        ]

    def steps(loaders, count=None):
        taken = [list(itertools.islice(loader, count)) for loader in loaders]
        assert all(all(batches) for batches in taken)
        assert count is not None or len(taken[0]) <= len(loaders[0])
        return [list(itertools.chain(*step)) for step in zip(*taken, strict=True)]

    alone = ranks(1)
    epochs = [steps(alone) for _ in range(3)]
    drawn = [number for epoch in epochs for step in epoch for number in step]
    assert len(drawn) == 3 * len(root.data)
    check(root, drawn)
    if not order["shuffle"]:
        assert drawn[: len(root.data)] == numbers(root.data) == [*numbers(root.data)[:-1], *numbers([root.data[-1]])]

    first, stop = ranks(chance.choice([1, 2, 3, 4])), chance.randrange(len(epochs[0]))
    seen = steps(first) + steps(first, stop)
    assert seen[: len(epochs[0]) - 2] == epochs[0][:-2]
    second = ranks(chance.choice([1, 2, 3]), num_workers=2 * (seed % 15 == 0))
    for loader in second:
        loader.load_state_dict(json.loads(json.dumps(first[-1].state_dict())))
    assert list(itertools.chain(*seen, *steps(second), *steps(second))) == drawn


def test_each_batch_has_each_source_in_its_share(folder, tmp_path):
    with Writer(tmp_path / "other") as out:
        out.write({"__key__": "a", "cls": -1, "bin": b""})
    mix = Mix([(Dataset(folder), 0.75), (Dataset(tmp_path / "other"), 0.25)], samples=160)
    assert {batch["cls"].tolist().count(-1) for batch in Loader(mix, 8, shuffle=True)} == {2}


@pytest.mark.parametrize("window", [None, "1MiB"])
@pytest.mark.parametrize("samples", [10**9, 10**14])
def test_a_vast_mix_holds_nothing_for_each_sample_and_stays_exact(folder, tmp_path, samples, window):
    np.save(tmp_path / "a.npy", np.arange(100, 107))
    sources = [(Dataset(folder), 0.7), (Sequences(tmp_path / "a.npy", 1), 0.3)]
    tracemalloc.start()
    try:
        loader = Loader(Mix(sources, samples=samples), 1000, shuffle=True, window=window, collate_fn=list)
        loader.load_state_dict({**loader.state_dict(), "epoch": 3, "offset": samples - 2000})
        seen = [sample["cls"] if "cls" in sample else int(sample["input_ids"][0]) for each in loader for sample in each]
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    counts = collections.Counter(seen)
    assert sum(counts[number] for number in range(53)) == 1400
    assert all(abs(counts[number] - (1400 / 53 if number < 53 else 600 / 7)) < 2 for number in counts)


def test_a_state_fits_only_its_mix_and_keeps_its_order(folder, tmp_path):
    one, other = Dataset(folder), Dataset(pack(tmp_path / "other", 5))
    loader = Loader(Mix([(one, 2), (other, 1)]), 8, shuffle=True, seed=3)
    assert labels(itertools.islice(loader, 1)) == [12, 3, 37, 28, 0, 13, 15, 2]
    with pytest.raises(UsageError, match="other data"):
        Loader(Mix([(one, 1), (other, 1)]), 8, shuffle=True, seed=3).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("weights", "options", "error"),
    [
        ([], {}, UsageError),
        ([0, 0], {}, UsageError),
        ([1, -1], {}, UsageError),
        ([float("nan")], {}, UsageError),
        (["0.5"], {}, TypeError),
        ([1], {"samples": 0}, UsageError),
        ([1], {"samples": 10**16}, UsageError),
    ],
)
def test_bad_weights_and_counts_are_refused(folder, weights, options, error):
    with pytest.raises(error, match=next(iter(options), "weight")):
        Mix([(Dataset(folder), weight) for weight in weights], **options)


def test_a_weight_too_small_for_one_sample_is_told_the_length_that_it_needs(folder):
    pairs = [(Dataset(folder), 255), (Dataset(folder), 1)]
    with pytest.warns(UserWarning, match="never read. Pass samples=256 or more"):
        Mix(pairs, samples=100)
