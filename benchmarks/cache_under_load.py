"""Looks for cliffs in the cache: many clients, reads mixed with writes, many keys, and delay.

Each client is a process that calls with random batches, without a pause. Loads of one kind take turns in each round,
and each is compared with the first of them. `--case` and `--transport` run a part.
"""

import argparse
import collections
import contextlib
import ctypes
import functools
import gc
import mmap
import multiprocessing
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import sync_delay

import tensorway
from tensorway import Status
from tensorway.bench.cache import SPEED_COLUMNS, Shape, cells
from tensorway.bench.figure import Figure, percentiles
from tensorway.bench.timing import fill_with_noise, take_turns
from tensorway.cli.bench.record import record_figures
from tensorway.cli.common import print_table
from tensorway.units import KIB, MIB

PAGES, LARGE, SMALL, TINY = Shape(16, 72 * KIB), Shape(32, MIB), Shape(256, 4 * KIB), Shape(256, 512)
DATA_BYTES = 512 * MIB
# A check costs as much as a get, and takes that from the other clients.
CHECK_EVERY = 16
LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class Load:
    label: str
    shape: Shape = PAGES
    transport: str = "shm"
    writes: float = 0  # the share of calls that are puts
    clients: int = 1
    data_bytes: int = DATA_BYTES  # of the keys, before the spread. The node has a quarter more.
    spread: int = 1  # with 2, the cache is full and must evict
    delay_ms: float = 0

    @property
    def call(self) -> str:
        return "get" if self.writes == 0 else "put" if self.writes == 1 else "both"


def both_calls(loads: Sequence[Load], transports: Sequence[str] = ("shm", "tcp")) -> list[list[Load]]:
    """Gets that all hit; and puts into a full cache, which replace some values and evict others."""
    calls: tuple[dict[str, Any], ...] = {}, {"writes": 1, "spread": 2}
    return [[replace(load, transport=over, **call) for load in loads] for over in transports for call in calls]


CASES = {
    "clients": both_calls([Load(f"{count} at once", clients=count) for count in (1, 32, 256)]),
    "mixed": [
        [Load(f"{share:.0%} puts", PAGES, over, share, clients=4, spread=2) for share in (0, 0.1, 0.5, 0.9)]
        for over in ("shm", "tcp")
    ],
    "keys": both_calls([Load(f"{keys:,} keys", TINY, data_bytes=keys * 512) for keys in (1 << 17, 10 << 17)]),
    "delay": [
        [
            Load("20 ms round trip", shape, "tcp", writes, data_bytes=64 * MIB, spread=1 + writes, delay_ms=20)
            for shape in (Shape(1, 4 * KIB), PAGES, SMALL, LARGE)
            for writes in (0, 1)
        ]
    ],
}


class Tally(NamedTuple):
    nanoseconds: list[int]  # of each call
    moved: int  # values
    missed: int
    failed: int


class Work:
    """A node that is filled with a load's batches."""

    def __init__(self, load: Load, source: memoryview, stack: contextlib.ExitStack) -> None:
        self._load, size = load, load.shape.size
        count = load.data_bytes // size * load.spread
        # Few objects, since a forked client copies the page of each that it uses.
        self.keys = [
            " ".join(f"load/{number}/{place}" for place in range(load.shape.values)) for number in range(count)
        ]
        self.sources = [source[at : at + size] for at in range(0, min(count, len(source) // size, 512) * size, size)]
        self.values = [self.cut(memory) for memory in self.sources]
        self.address = stack.enter_context(serving(load))
        with tensorway.connect(self.address, transport="shm") as cache:
            for number, keys in enumerate(self.keys):
                cache.put(keys.split(), self.values[number % len(self.values)])

    def cut(self, memory: memoryview) -> list[Any]:
        size = self._load.shape.value_bytes
        return [memory[at : at + size] for at in range(0, len(memory), size)]


@contextlib.contextmanager
def serving(load: Load) -> Iterator[str]:
    memory, keys = load.data_bytes * 5 // 4, 2 * load.data_bytes // load.shape.value_bytes
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        flags = f"--memory {memory} --max-keys {keys} --state-dir {folder}"
        flags += f" --listen {sync_delay.NEAR if load.delay_ms else '127.0.0.1'}:0"
        command = [sys.executable, "-m", "tensorway", "serve", *flags.split()]
        log = Path(folder, "log")
        with (
            log.open("w") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as node,
        ):
            try:
                assert node.stdout
                if not (line := node.stdout.readline()):
                    raise SystemExit(f"The node did not start:\n{log.read_text()}")
                yield line.split()[-1]
            finally:
                node.kill()


def be_client(load: Load, work: Work, boss: Connection) -> None:
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.SIG_DFL)
    chance, destination = random.Random(), memoryview(bytearray(load.shape.size))
    targets, address = work.cut(destination), work.address.replace(sync_delay.NEAR, sync_delay.FAR)
    with tensorway.connect(address, transport=load.transport) as cache:
        boss.send(None)
        while True:
            starts_at, ends_at = boss.recv()
            time.sleep(max(starts_at - time.monotonic(), 0))
            times: list[int] = []
            counts: collections.Counter[Status] = collections.Counter()
            while not times or time.monotonic() < ends_at:
                number, is_put = chance.randrange(len(work.keys)), chance.random() < load.writes
                keys, slot = work.keys[number].split(), number % len(work.sources)
                started = time.perf_counter_ns()
                results = cache.put(keys, work.values[slot]) if is_put else cache.get_into(keys, targets)
                times.append(time.perf_counter_ns() - started)
                counts.update({Status.OK: len(keys)} if results.ok else results)
                is_checked = not is_put and results.ok and len(times) % CHECK_EVERY == 1
                if is_checked and not are_equal(destination, work.sources[slot]):
                    raise SystemExit("The cache returned other bytes than were put.")
            moved, missed = counts.pop(Status.OK, 0), counts.pop(Status.MISS, 0)
            boss.send((time.monotonic(), Tally(times, moved, missed, counts.total())))


def are_equal(one: memoryview, other: memoryview) -> bool:
    starts = (ctypes.byref(ctypes.c_char.from_buffer(each)) for each in (one, other))
    return not LIBC.memcmp(*starts, ctypes.c_size_t(len(one)))


class Clients:
    def __init__(self, load: Load, work: Work, stack: contextlib.ExitStack) -> None:
        self._load = load
        self._lines = []
        context = multiprocessing.get_context("fork")
        for _ in range(load.clients):
            near, far = context.Pipe()
            process = context.Process(target=be_client, args=(load, work, far), daemon=True)
            with far:
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            self._lines.append(stack.enter_context(near))
            near.recv()

    def run_round(self, seconds: float) -> tuple[float, Sequence[Tally]]:
        """GB/s, from their common start until the last call of the last has returned, and their tallies."""
        starts_at = time.monotonic() + 0.01 + 0.001 * len(self._lines)
        for line in self._lines:
            line.send((starts_at, starts_at + seconds))
        ends, tallies = zip(*(line.recv() for line in self._lines), strict=True)
        moved = sum(tally.moved for tally in tallies) * self._load.shape.value_bytes
        return moved / (max(ends) - starts_at) / 1e9, tallies


def figure_of(load: Load, rounds: Sequence[tuple[float, Sequence[Tally]]]) -> Figure:
    tallies = [tally for _, each in rounds for tally in each]
    times = [each for tally in tallies for each in tally.nanoseconds]
    details = percentiles(times) | {
        "max_microseconds": max(times) / 1000,
        "missed": sum(tally.missed for tally in tallies) / (len(times) * load.shape.values),
        "failed": sum(tally.failed for tally in tallies),
    }
    return Figure(str(load.shape), load.label, [speed for speed, _ in rounds], load.call, details)


def row(load: Load, figure: Figure, first: Figure) -> list[str]:
    if load.delay_ms:
        compared = f"{figure.details['p50_microseconds'] / 1000 / load.delay_ms:.1f} round trips"
    else:
        compared = f"{figure.over(first).median:.2f} of the first"
    more = (cell.format_map(figure.details) for cell in ("{max_microseconds:,.0f}", "{missed:.0%}", "{failed:,}"))
    return [figure.case, load.transport, figure.operation, figure.subject, *cells(figure), *more, compared]


def measure(loads: Sequence[Load], source: memoryview, rounds: int, seconds: float) -> list[Figure]:
    with contextlib.ExitStack() as stack:
        if loads[0].delay_ms:
            stack.enter_context(sync_delay.delayed_link(loads[0].delay_ms / 1000))
        work_for = functools.cache(lambda load: Work(load, source, stack))
        works = [work_for(replace(load, label="", writes=0, clients=1)) for load in loads]
        # Or each client's collector would copy all of this process's pages.
        gc.freeze()
        stack.callback(gc.unfreeze)
        groups = {load: Clients(load, work, stack) for load, work in zip(loads, works, strict=True)}
        timed = take_turns({load: functools.partial(each.run_round, seconds) for load, each in groups.items()}, rounds)
        return [figure_of(load, each) for load, each in timed.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=list(CASES), default=list(CASES), help="delay needs root")
    parser.add_argument("--transport", nargs="+", choices=["shm", "tcp"], default=["shm", "tcp"])
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one to warm up")
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of a round")
    parser.add_argument("--record", action="store_true", help="keep the figures in the ledger")
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be above zero.")
    if "delay" in options.case:
        sync_delay.enter_own_network()
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # This process holds three descriptors for each client.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    # Otherwise each forked client would pay, on the clock, for its first touch of each small page.
    source = mmap.mmap(-1, DATA_BYTES, mmap.MAP_PRIVATE)
    source.madvise(mmap.MADV_HUGEPAGE)
    fill_with_noise(source)
    for case in options.case:
        rows = [["batch", "over", "call", case, *SPEED_COLUMNS, "max us", "missed", "failed", ""]]
        metrics = {}
        for loads in CASES[case]:
            if loads[0].transport in options.transport:
                figures = measure(loads, memoryview(source), options.rounds, options.seconds)
                for load, figure in zip(loads, figures, strict=True):
                    rows.append(row(load, figure, figures[0]))
                    metrics[f"{' '.join(rows[-1][:4])} GB/s"] = figure.median
        print_table(rows, text_columns=4)
        print(flush=True)
        if options.record and metrics:
            record_figures(f"load-{case}", metrics, {"seconds": options.seconds})


if __name__ == "__main__":
    main()
