"""Measures what sharing a node costs: speed with 1,000 namespaces, and a quota's hit rate beside a flood."""

import argparse
import concurrent.futures
import contextlib
import itertools
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorway
from tensorway.bench import trace
from tensorway.bench.timing import take_turns
from tensorway.cache.client.routing import reach
from tensorway.cli.common import print_table
from tensorway.units import KIB, MIB

NAMESPACES, BATCH, ROUNDS, FLOODERS = 1000, 16, 31, 32


@contextlib.contextmanager
def serving(*flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "tensorway", "serve", "--listen=127.0.0.1:0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as node:
        try:
            assert node.stdout
            yield node.stdout.readline().split()[-1]
        finally:
            node.terminate()


def rounds_of(address: str, names: list[str]) -> Callable[[], tuple[float, float]]:
    """Each round puts a batch of new keys for each name in turn, and reads them. It gives the median call of each."""
    router, serials = reach(address, timeout=60), itertools.count()
    caches, buffers = [tensorway.Cache(router, name) for name in names], [bytearray(4 * KIB) for _ in range(BATCH)]

    def run() -> tuple[float, float]:
        batches, times = [[f"{next(serials)}" for _ in buffers] for _ in caches], []
        for call in (tensorway.Cache.put, tensorway.Cache.get_into):
            took = []
            for cache, keys in zip(caches, batches, strict=True):
                started = time.perf_counter()
                assert call(cache, keys, buffers).ok
                took.append(time.perf_counter() - started)
            times.append(statistics.median(took))
        return times[0], times[1]

    return run


def many_namespaces() -> None:
    names = [f"team-{number}" for number in range(NAMESPACES)]
    quotas = [f"--quota={name}=256KiB" for name in names]
    with (
        serving("--memory=250MiB") as one,
        serving("--memory=250MiB") as many,
        serving("--memory=250MiB", *quotas) as each,
    ):
        subjects = {
            "one": (one, names[:1] * NAMESPACES),
            "without quotas": (many, names),
            "with a quota each": (each, names),
        }
        times = take_turns({name: rounds_of(*terms) for name, terms in subjects.items()}, ROUNDS)
    rows, alone = [[f"{NAMESPACES:,} namespaces, speed over one's", "put", "get"]], times.pop("one")
    for name, rounds in times.items():
        ratios = (statistics.median(a[call] / b[call] for a, b in zip(alone, rounds, strict=True)) for call in (0, 1))
        rows.append([name, *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(rows)


def beside_a_flood(path: Path, blocks: int) -> None:
    requests, quota, stop = trace.read_trace(path), blocks * trace.BLOCK_BYTES, threading.Event()

    def replay(address: str) -> float:
        with tensorway.connect(address, namespace="team", timeout=60) as cache:
            return trace.replay(cache, requests, blocks).hit_rate

    def flood(address: str, number: int) -> int:
        with tensorway.connect(address, namespace="flood", timeout=60) as cache:
            for step in itertools.count():
                if stop.wait(0.05):
                    break
                cache.put([f"{number}/{step}/{each}" for each in range(16)], [bytes(64 * KIB)] * 16)
        return step * MIB

    with serving(f"--memory={quota}") as private:
        alone = replay(private)
    with (
        serving(f"--memory={2 * quota}", f"--quota=team={quota}") as shared,
        concurrent.futures.ThreadPoolExecutor(FLOODERS) as pool,
    ):
        floods = [pool.submit(flood, shared, number) for number in range(FLOODERS)]
        try:
            beside = replay(shared)
        finally:
            stop.set()
        times = sum(each.result() for each in floods) / (2 * quota)
    print(f"\nhit rate: {alone:.2%} alone, {beside:.2%} beside a flood of {times:.0f} times the memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="also replay this trace beside a flood")
    parser.add_argument("--blocks", type=int, default=10_000)
    arguments = parser.parse_args()
    many_namespaces()
    if arguments.trace:
        beside_a_flood(arguments.trace, arguments.blocks)
