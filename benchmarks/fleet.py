"""The cache in a fleet: three nodes beside one, placement, disk hits beside plain reads, and a trace on disk."""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorway
from tensorway import _native
from tensorway.bench import trace
from tensorway.bench.cache import WHOLE_SHAPES, Batch, Shape, Tensorway, Workspace, check, measure, wipe
from tensorway.cache.server.disk import VALUES_NAME
from tensorway.cli.bench.cache import print_figures
from tensorway.units import GIB, KIB, MIB

DATA_BYTES = 512 * MIB


def three_nodes(rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        subjects = []
        for name, count in (("one", 1), ("three", 3)):
            nodes = [stack.enter_context(tensorway.local_node(memory=768 * MIB // count)) for _ in range(count)]
            cache = tensorway.connect(",".join(node.address for node in nodes), transport="tcp", timeout=30)
            subjects.append(Tensorway(stack.enter_context(cache)))
            subjects[-1].name = name
        workspace = Workspace.of_size(DATA_BYTES)
        figures = [each for shape in WHOLE_SHAPES for each in measure(subjects, shape, workspace, rounds=rounds)]
    print_figures(figures, ["one"])


def placement() -> None:
    chance = random.Random(0)
    members = [(chance.getrandbits(53), chance.randrange(64 * GIB, 256 * GIB)) for _ in range(1000)]
    placed, counts, times = _native.Placement(members), [0] * len(members), []
    for number in range(1000):
        keys = [f"{number}/{place}" for place in range(128)]
        started = time.perf_counter()
        _native.Batch(b"", keys).by_owner(placed)
        times.append(time.perf_counter() - started)
    for number in range(50):
        for part in _native.Batch(b"", [f"key/{number}/{place}" for place in range(100_000)]).by_owner(placed):
            counts[part.member] += len(part)
    per_weight = sum(counts) / sum(weight for _, weight in members)
    shares = [count / (weight * per_weight) for count, (_, weight) in zip(counts, members, strict=True)]
    print(f"128 keys among 1,000 members: {statistics.median(times) * 1000:.2f} ms")
    print(f"of {sum(counts):,} keys, each member has {min(shares):.3f} to {max(shares):.3f} of its weight's share")


@contextlib.contextmanager
def node_with_disk(folder: Path, memory_bytes: int, disk_bytes: int) -> Iterator[tuple[str, Path]]:
    with tempfile.TemporaryDirectory(dir=folder) as disk:
        flags = [
            "--listen",
            "127.0.0.1:0",
            "--memory",
            str(memory_bytes),
            "--disk",
            disk,
            "--disk-size",
            str(disk_bytes),
        ]
        with subprocess.Popen([sys.executable, "-m", "tensorway", "serve", *flags], stdout=subprocess.PIPE) as node:
            try:
                assert node.stdout
                yield node.stdout.readline().split()[-1].decode(), Path(disk)
            finally:
                node.terminate()


def disk_hits(folder: Path, rounds: int) -> None:
    """The reads go round in one order, so each value has left memory again before its turn."""
    batches = Workspace.of_size(GIB).batches(Shape(32, MIB))
    with (
        node_with_disk(folder, 64 * MIB, 2 * GIB) as (address, disk),
        tensorway.connect(address, timeout=60) as cache,
        (disk / VALUES_NAME).open("rb", buffering=0) as file,
    ):
        for batch in batches:
            Tensorway(cache).put(batch)
            while cache.stats()["disk"]["pending_bytes"]:
                time.sleep(0.01)

        def read_plainly(number: int, batch: Batch) -> None:
            assert isinstance(batch.destinations, list)
            for place, destination in enumerate(batch.destinations):
                os.preadv(file.fileno(), [destination], (number * 32 + place) * MIB)

        def read_from_cache(number: int, batch: Batch) -> None:
            Tensorway(cache).get(batch)

        readers = {"plain": read_plainly, "cache": read_from_cache}
        for state in ("warm", "cold"):
            speeds: dict[str, list[float]] = {name: [] for name in readers}
            for is_timed in [False] + [True] * rounds:
                hits = cache.stats()["disk_hits"]
                for name, read in readers.items():
                    wipe(batches)
                    os.fdatasync(file.fileno())
                    if state == "cold":
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    started = time.perf_counter_ns()
                    for number, batch in enumerate(batches):
                        read(number, batch)
                    speeds[name].append(GIB / (time.perf_counter_ns() - started))
                check(Tensorway(cache), batches)
                # At first, the last values that were put are still on their way to the disk.
                if is_timed and (hits := cache.stats()["disk_hits"] - hits) < 32 * len(batches):
                    sys.exit(f"Only {hits} of {32 * len(batches)} values came from disk, so the figures mean nothing.")
            ratios = [ours / plain for plain, ours in zip(speeds["plain"][1:], speeds["cache"][1:], strict=True)]
            plain, ours = (statistics.median(speeds[name][1:]) for name in readers)
            print(
                f"page cache {state}: plain reads {plain:.2f} GB/s, disk hits {ours:.2f} GB/s, "
                f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
            )


def trace_on_disk(path: Path, folder: Path, capacities: Sequence[int]) -> None:
    requests = trace.read_trace(path)
    for blocks in capacities:
        total = blocks * trace.BLOCK_BYTES
        with tensorway.local_node(memory=total) as node, tensorway.connect(node.address, timeout=60) as cache:
            in_memory = trace.replay(cache, requests, blocks)
        with (
            node_with_disk(folder, total // 10, total - total // 10) as (address, _),
            tensorway.connect(address, timeout=60) as cache,
        ):
            tiered, disk = trace.replay(cache, requests, blocks), cache.stats()["disk"]
        print(
            f"{blocks:,} blocks: {in_memory.hit_rate:.2%} in memory, {tiered.hit_rate:.2%} with nine tenths on disk; "
            f"{disk['spills_dropped']} spills dropped, {disk['written_bytes'] / disk['writes'] / KIB:.0f} KiB a write"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["nodes", "placement", "disk"])
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="a folder on the disk to measure")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trace", type=Path, help="instead, replay this trace")
    parser.add_argument("--blocks", type=int, nargs="+", default=[10_000, 50_000])
    arguments = parser.parse_args()
    if arguments.trace:
        trace_on_disk(arguments.trace, arguments.dir, arguments.blocks)
        return
    if arguments.only in (None, "nodes"):
        three_nodes(arguments.rounds)
    if arguments.only in (None, "placement"):
        placement()
    if arguments.only in (None, "disk"):
        disk_hits(arguments.dir, arguments.rounds)


if __name__ == "__main__":
    main()
