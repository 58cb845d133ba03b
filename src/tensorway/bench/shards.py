"""Packing and loading, beside webdataset on the same samples and the same tars."""

import functools
import importlib.util
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorway import shards
from tensorway.bench.figure import Figure
from tensorway.bench.timing import take_turns
from tensorway.shards.errors import import_extra
from tensorway.units import KIB

BATCH_SIZE = 256
SHARD_COUNT = 8
TRANSFORM_SECONDS = 0.001
WORKER_SAMPLES = 2048
# What webdataset's own examples shuffle with. Tensorway shuffles the whole dataset.
SHUFFLE_BUFFER = 1000

# Each kind's suffix, its samples' share of the count, and what it makes of random bytes.
KINDS: dict[str, tuple[str, float, Callable[[np.random.Generator], Any]]] = {
    "1KiB": ("bin", 1, lambda random: random.bytes(KIB)),
    "npy": ("npy", 0.5, lambda random: random.random(KIB // 4, np.float32)),
    "tensor": ("pyd", 0.25, lambda random: _torch().from_numpy(random.random(KIB // 4, np.float32))),
    "110KiB": ("bin", 0.05, lambda random: random.bytes(110 * KIB)),
}

# Samples a second: ours, and then those of what it is compared with, unless that is not installed.
Race = list[Figure]


def has_webdataset() -> bool:
    return importlib.util.find_spec("webdataset") is not None


def measure(folder: Path, count: int, rounds: int) -> Iterator[Race]:
    for kind, (suffix, share, make) in KINDS.items():
        random = np.random.default_rng(0)
        numbers = range(max(int(count * share), SHARD_COUNT))
        samples = [{"__key__": f"{number:09d}", "cls": number % 1000, suffix: make(random)} for number in numbers]
        yield from _measure_kind(kind, folder / kind, samples, rounds)
    yield _measure_workers(folder / "1KiB", rounds)


def _measure_kind(kind: str, folder: Path, samples: list[dict[str, Any]], rounds: int) -> Iterator[Race]:
    each = -(-len(samples) // SHARD_COUNT)
    labels = sum(sample["cls"] for sample in samples)

    def pack() -> int:
        return _pack(shards.Writer(folder, max_samples=each), samples)

    def pack_theirs() -> int:
        (folder / "theirs").mkdir(exist_ok=True)
        pattern = str(folder / "theirs").replace("%", "%%") + "/%06d.tar"
        return _pack(_webdataset().ShardWriter(pattern, maxcount=each, verbose=0), samples)

    def drain(batches: Iterable[Mapping[str, Any]]) -> int:
        seen = [(len(batch["__key__"]), int(batch["cls"].sum())) for batch in batches]
        if [sum(column) for column in zip(*seen, strict=True)] != [len(samples), labels]:
            raise shards.SampleError(f"An epoch of {kind} gave the wrong samples.")
        return len(samples)

    def load_theirs() -> int:
        paths = sorted(map(str, folder.glob("*.tar")))
        data = _webdataset().WebDataset(paths, shardshuffle=SHARD_COUNT)
        return drain(data.shuffle(SHUFFLE_BUFFER).decode().batched(BATCH_SIZE))

    def load() -> int:
        return drain(shards.Loader(shards.Dataset(folder), BATCH_SIZE, shuffle=True, world_size=1))

    if kind == "1KiB":
        yield _race(f"pack {kind}", pack, "ShardWriter", pack_theirs if has_webdataset() else None, rounds)
    else:
        pack()
    yield _race(f"load {kind}", load, "webdataset", load_theirs if has_webdataset() else None, rounds)


def _measure_workers(folder: Path, rounds: int) -> Race:
    def run(workers: int) -> int:
        data = shards.Dataset(folder)
        loader = shards.Loader(data, 64, shuffle=True, world_size=1, transform=_spin, num_workers=workers)
        return sum(len(batch["cls"]) for batch in itertools.islice(loader, WORKER_SAMPLES // 64))

    return _race("1 ms transform, 2 workers", lambda: run(2), "no workers", lambda: run(0), rounds)


def _race(case: str, ours: Callable[[], int], baseline: str, theirs: Callable[[], int] | None, rounds: int) -> Race:
    subjects = {"tensorway": ours, baseline: theirs}
    speeds = take_turns({name: functools.partial(_speed, work) for name, work in subjects.items() if work}, rounds)
    return [Figure(case, name, each) for name, each in speeds.items()]


def _speed(work: Callable[[], int]) -> float:
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)


def _pack(writer: Any, samples: list[dict[str, Any]]) -> int:
    with writer:
        for sample in samples:
            writer.write(sample)
    return len(samples)


def _spin(sample: dict[str, Any]) -> dict[str, Any]:
    # By CPU time: a sleep would overlap even on one core.
    until = time.thread_time() + TRANSFORM_SECONDS
    while time.thread_time() < until:
        pass
    return sample


def _torch() -> Any:
    return import_extra("torch", "tensorway bench shards", "torch")


def _webdataset() -> Any:
    return importlib.import_module("webdataset")
