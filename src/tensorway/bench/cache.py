"""Times batches of puts and gets on cold data, beside one thread's memcpy of the same bytes.

A round puts a whole working set under new keys and then reads it back, so neither the source nor the stored
bytes are in the CPU's caches. The subjects take turns within each round, and every byte read is checked.
"""

import ctypes
import mmap
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tensorway.cache.client import Cache
from tensorway.errors import TensorwayError, UsageError
from tensorway.units import KIB, MIB, format_size, parse_size

# Beyond this, more batches of a small shape only take longer.
MAX_BATCHES = 16384


class Shape(NamedTuple):
    values: int
    value_bytes: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        count, cross, size = text.lower().replace("*", "x").partition("x")
        if cross and count.strip().isdecimal() and (shape := cls(int(count), parse_size(size, name="--batch"))).size:
            return shape
        raise UsageError(f"--batch is {text!r}. Write it as COUNTxSIZE, both above zero, like 16x72KiB.")

    @property
    def size(self) -> int:
        return self.values * self.value_bytes

    def __str__(self) -> str:
        return f"{self.values} x {format_size(self.value_bytes)}"


DEFAULT_SHAPES = (Shape(16, 72 * KIB), Shape(32, MIB), Shape(256, 4 * KIB), Shape(1, 4 * KIB))


class Batch(NamedTuple):
    keys: list[str]
    sources: list[Any]
    destinations: list[Any]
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


class Tensorway:
    """Nothing is deleted between rounds, so puts are timed on a full cache that must evict."""

    def __init__(self, cache: Cache) -> None:
        self.name = cache.transport
        self._cache = cache

    def put(self, batch: Batch) -> None:
        if not (results := self._cache.put(batch.keys, batch.sources)).ok:
            raise TensorwayError(f"A put failed with {results}. Check the node, or lower --batch.")

    def get(self, batch: Batch) -> None:
        if not (results := self._cache.get_into(batch.keys, batch.destinations)).ok:
            raise TensorwayError(f"A get failed with {results}. The node must hold all of --data: lower it.")

    def end_round(self, batches: Sequence[Batch]) -> None:
        pass


@dataclass(frozen=True)
class Figure:
    batch: str
    subject: str
    operation: str
    gb_per_second: float  # the median round's bytes over its time
    slowest_gb_per_second: float
    fastest_gb_per_second: float
    p50_microseconds: float
    p99_microseconds: float


class Workspace:
    """The sources and destinations of a working set, with every page touched."""

    def __init__(self, size: int, wrap: Callable[[memoryview], Any] = lambda view: view) -> None:
        self._wrap = wrap
        self._source, self._destination = (mmap.mmap(-1, size, mmap.MAP_PRIVATE) for _ in range(2))
        # Of a prime length, so that neighbouring values differ.
        pattern = os.urandom(min(size, 4_194_301))
        while left := size - self._source.tell():
            self._source.write(pattern[:left])

    def batches(self, shape: Shape) -> list[Batch]:
        total = len(self._source) // shape.size
        count = min(total, MAX_BATCHES)
        source, destination = memoryview(self._source), memoryview(self._destination)
        batches = []
        for number in range(count):
            start = number * (total // count) * shape.size
            places = [slice(at, at + shape.value_bytes) for at in range(start, start + shape.size, shape.value_bytes)]
            sources, destinations = ([self._wrap(view[place]) for place in places] for view in (source, destination))
            addresses = _address(self._source) + start, _address(self._destination) + start
            batches.append(Batch([], sources, destinations, *addresses, shape.size))
        return batches

    def wipe_destinations(self) -> None:
        ctypes.memset(_address(self._destination), 0, len(self._destination))


def measure(subjects: Sequence[Subject], shape: Shape, workspace: Workspace, *, rounds: int) -> Iterator[Figure]:
    batches = workspace.batches(shape)
    timings: dict[tuple[str, str], list[list[int]]] = {}
    for _ in range(rounds + 1):
        for subject in subjects:
            tag = os.urandom(8).hex()
            for number, batch in enumerate(batches):
                batch.keys[:] = (f"bench/{tag}/{number}/{place}" for place in range(shape.values))
            timings.setdefault((subject.name, "put"), []).append(_time(subject.put, batches))
            workspace.wipe_destinations()
            timings.setdefault((subject.name, "get"), []).append(_time(subject.get, batches))
            _check(subject, batches)
            subject.end_round(batches)

    # The first round only warms up.
    for (name, operation), (_, *timed) in timings.items():
        speeds = [shape.size * len(times) / sum(times) for times in timed]
        latencies = sorted(nanoseconds / 1000 for times in timed for nanoseconds in times)
        p50, p99 = (latencies[int(share * len(latencies))] for share in (0.5, 0.99))
        yield Figure(str(shape), name, operation, statistics.median(speeds), min(speeds), max(speeds), p50, p99)


def _time(call: Callable[[Batch], None], batches: Sequence[Batch]) -> list[int]:
    times = []
    for batch in batches:
        started = time.perf_counter_ns()
        call(batch)
        times.append(time.perf_counter_ns() - started)
    return times


def _check(subject: Subject, batches: Sequence[Batch]) -> None:
    memcmp = ctypes.CDLL(None).memcmp
    memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    if any(memcmp(batch.source_address, batch.destination_address, batch.size) for batch in batches):
        raise TensorwayError(f"{subject.name} returned other bytes than were put, so its figures mean nothing.")


def _address(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
