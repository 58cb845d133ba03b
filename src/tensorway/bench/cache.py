"""Times batches of puts and gets on cold data, beside memcpy of as many bytes in one piece.

A round puts a whole working set under new keys and then reads it back, so neither the source nor the stored
bytes are in the CPU's caches. The subjects take turns within each round, and every byte read is checked.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorway import _native, host
from tensorway.bench.figure import Figure, percentiles
from tensorway.bench.timing import fill_with_noise, take_turns, time_each
from tensorway.cache.client import Cache
from tensorway.errors import TensorwayError, UsageError
from tensorway.pages import Pages
from tensorway.units import KIB, MIB, format_size, parse_size

# Beyond this, more batches of a small shape only take longer.
MAX_BATCHES = 16384
SPEED_COLUMNS = ("GB/s", "range", "p50 us", "p99 us")


class Shape(NamedTuple):
    """A batch. Values in several pieces are blocks of a paged buffer, which has one array for each piece."""

    values: int
    value_bytes: int
    pieces: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shape":
        *counts, size = text.lower().replace("*", "x").split("x")
        if len(counts) in (1, 2) and all(count.strip().isdecimal() for count in counts):
            values, pieces, *_ = *map(int, counts), 1
            if (shape := cls(values, pieces * parse_size(size, name="--batch"), pieces)).size:
                return shape
        raise UsageError(
            f"--batch is {text!r}. Write it as COUNTxSIZE or BLOCKSxPIECESxSIZE, all above zero, like 16x72KiB."
        )

    @property
    def size(self) -> int:
        return self.values * self.value_bytes

    def __str__(self) -> str:
        counts = f"{self.values} x {self.pieces}" if self.pieces > 1 else self.values
        return f"{counts} x {format_size(self.value_bytes // self.pieces)}"


# Blocks of 16 tokens of Llama 8B, with K and V for each of 32 layers; the same on one of eight ranks; and smaller yet.
PAGED_SHAPES = tuple(Shape(32, 64 * piece_bytes, 64) for piece_bytes in (32 * KIB, 4 * KIB, KIB))
WHOLE_SHAPES = (Shape(16, 72 * KIB), Shape(32, MIB), Shape(256, 4 * KIB))
DEFAULT_SHAPES = (*PAGED_SHAPES, *WHOLE_SHAPES, Shape(1, 4 * KIB))


class Paged(NamedTuple):
    """Some blocks of a paged buffer, whose array is indexed by piece, block and byte."""

    array: NDArray[np.uint8]
    pages: Pages
    ids: list[int]


class Batch(NamedTuple):
    keys: list[str]
    sources: list[memoryview] | Paged
    destinations: list[memoryview] | Paged
    # A stretch of the batch's size. Paged values lie elsewhere, but all in those of the round's batches.
    source_address: int
    destination_address: int
    size: int


class Subject(Protocol):
    name: str

    def put(self, batch: Batch) -> None: ...
    def get(self, batch: Batch) -> None: ...
    def end_round(self, batches: Sequence[Batch]) -> None: ...


class Memcpy:
    name = "memcpy"

    def get(self, batch: Batch) -> None:
        ctypes.memmove(batch.destination_address, batch.source_address, batch.size)

    put = get

    def end_round(self, batches: Sequence[Batch]) -> None:
        pass


class MemcpyOnAllCores(Memcpy):
    name = "memcpy-all"

    def __init__(self) -> None:
        self._threads = host.cpu_allowance()

    def get(self, batch: Batch) -> None:
        _native.memcpy_on_threads(batch.destination_address, batch.source_address, batch.size, self._threads)

    put = get


class Tensorway:
    """Nothing is deleted between rounds, so puts are timed on a full cache that must evict."""

    def __init__(self, cache: Cache) -> None:
        self.name = cache.transport
        self._cache = cache

    def put(self, batch: Batch) -> None:
        if not (results := self._cache.put(batch.keys, _values(batch.sources))).ok:
            raise TensorwayError(f"A put failed with {results}. Check the node, or lower --batch.")

    def get(self, batch: Batch) -> None:
        if not (results := self._cache.get_into(batch.keys, _values(batch.destinations))).ok:
            raise TensorwayError(f"A get failed with {results}. The node must hold all of --data: lower it.")

    def end_round(self, batches: Sequence[Batch]) -> None:
        pass


def _values(values: list[memoryview] | Paged) -> Any:
    return values.pages[values.ids] if isinstance(values, Paged) else values


class Workspace:
    """A working set: the sources, and after them as many bytes of destinations."""

    def __init__(self, memory: memoryview) -> None:
        self._halves = memory[: len(memory) // 2], memory[len(memory) // 2 :]

    @classmethod
    def of_size(cls, size: int) -> "Workspace":
        memory = memoryview(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE))
        fill_with_noise(memory[:size])
        return cls(memory)

    def batches(self, shape: Shape, *, most: int = MAX_BATCHES) -> list[Batch]:
        """Under new keys. If there is room for more, whole values are spread out."""
        room = len(self._halves[0]) // shape.size
        count = min(room, most)
        starts = [number * shape.size * (1 if shape.pieces > 1 else room // count) for number in range(count)]
        sides = [
            _paged(half[: count * shape.size], shape) if shape.pieces > 1 else _whole(half, starts, shape)
            for half in self._halves
        ]
        source, destination = map(_address, self._halves)
        tag, batches = os.urandom(8).hex(), []
        for start, sources, destinations in zip(starts, *sides, strict=True):
            keys = [f"bench-{tag}-{start}-{place}" for place in range(shape.values)]
            batches.append(Batch(keys, sources, destinations, source + start, destination + start, shape.size))
        return batches


def _whole(memory: memoryview, starts: Sequence[int], shape: Shape) -> Sequence[list[memoryview] | Paged]:
    size = shape.value_bytes
    return [[memory[at : at + size] for at in range(start, start + shape.size, size)] for start in starts]


def _paged(memory: memoryview, shape: Shape) -> Sequence[list[memoryview] | Paged]:
    array = np.frombuffer(memory, np.uint8).reshape(shape.pieces, -1, shape.value_bytes // shape.pieces)
    pages, order = Pages(list(array)), np.random.default_rng(0).permutation(array.shape[1])
    return [Paged(array, pages, ids) for ids in order.reshape(-1, shape.values).tolist()]


def measure(subjects: Sequence[Subject], shape: Shape, workspace: Workspace, *, rounds: int) -> Iterator[Figure]:
    def run_round(subject: Subject) -> dict[str, list[int]]:
        batches = workspace.batches(shape)
        times = {"put": time_each(subject.put, batches)}
        wipe(batches)
        times["get"] = time_each(subject.get, batches)
        check(subject, batches)
        subject.end_round(batches)
        return times

    for name, timed in take_turns({each.name: functools.partial(run_round, each) for each in subjects}, rounds).items():
        yield from (speed(shape, name, call, [each[call] for each in timed]) for call in ("put", "get"))


def speed(shape: Shape, subject: str, operation: str, rounds: Sequence[Sequence[int]]) -> Figure:
    """GB/s, from the nanoseconds of each round's calls."""
    speeds = [shape.size * len(times) / sum(times) for times in rounds]
    return Figure(str(shape), subject, speeds, operation, percentiles(each for times in rounds for each in times))


def describe(figure: Figure) -> dict[str, Any]:
    """A speed as --json prints it."""
    return {
        "batch": figure.case,
        "subject": figure.subject,
        "operation": figure.operation,
        "gb_per_second": figure.median,
        "slowest_gb_per_second": figure.lowest,
        "fastest_gb_per_second": figure.highest,
        **figure.details,
    }


def cells(figure: Figure) -> list[str]:
    """A speed in a table, under SPEED_COLUMNS."""
    latencies = (f"{figure.details[name]:,.1f}" for name in ("p50_microseconds", "p99_microseconds"))
    return [f"{figure.median:#.3g}", figure.range("#.3g"), *latencies]


def wipe(batches: Sequence[Batch]) -> None:
    for batch in batches:
        ctypes.memset(batch.destination_address, 0, batch.size)


def check(subject: Subject, batches: Sequence[Batch]) -> None:
    memcmp = ctypes.CDLL(None).memcmp
    memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    if any(memcmp(batch.source_address, batch.destination_address, batch.size) for batch in batches):
        raise TensorwayError(f"{subject.name} returned other bytes than were put, so its figures mean nothing.")


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
