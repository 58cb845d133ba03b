"""Random orders that are computed, not stored. Saved states depend on them, so they use no library's generator."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tensorway.shards.format.index import Numbers
from tensorway.units import KIB

_ROUNDS = 8
# Long enough that a request's cost is small beside its bytes', and short enough for a window to hold many.
_RUN_BYTES = 512 * KIB
# Half a row group of Parquet, on average, is decoded in vain at each end of a run.
_LEAST_BLOCKS_IN_RUN = 6
_LEAST_RUNS = 8
# A window's order takes some 50 bytes for each sample while it is worked out.
_MOST_SAMPLES = 1 << 22
_MOST_STEPS = 1 << 16


class Shuffle:
    """A permutation of range(count) that is computed where it is needed, in memory of the order of sqrt(count).

    It is a Feistel network over a square grid, with random tables for its rounds. The few results that fall past
    `count` go through again.
    """

    def __init__(self, count: int, seed: int | str, epoch: int) -> None:
        self._count = count
        self._side = max(math.isqrt(count - 1) + 1, 8)
        noise = _noise(np.arange(_ROUNDS * self._side), seed, epoch)
        self._tables = (noise % np.uint64(self._side)).astype(np.int64).reshape(_ROUNDS, -1)
        self._wrapped = np.tile(np.arange(self._side), 2)

    def __call__(self, positions: Numbers) -> Numbers:
        samples = self._permute(positions)
        while len(outside := np.flatnonzero(samples >= self._count)):
            samples[outside] = self._permute(samples[outside])
        return samples

    def _permute(self, values: Numbers) -> Numbers:
        row, column = np.divmod(values, self._side)
        for table in self._tables:
            row, column = column, self._wrapped[row + table[column]]
        cells: Numbers = row * self._side + column
        return cells


_shuffle = functools.lru_cache(maxsize=128)(Shuffle)


class Window(NamedTuple):
    """Consecutive steps, whose samples are whole runs of neighbours.

    A rank always fills the same slots of the global batch. So the runs are dealt out by slot, and each slot takes its
    samples in a random order. A rank then reads long ranges that no other rank needs, however many ranks there are.
    """

    size_bytes: int
    slots: int
    steps: int

    @classmethod
    def of(cls, size_bytes: int, slots: int, sample_bytes: int) -> "Window":
        samples = min(size_bytes // max(sample_bytes, 1), _MOST_SAMPLES)
        return cls(size_bytes, slots, min(max(samples // slots, 1), _MOST_STEPS))

    def around(self, position: int, count: int) -> range:
        """The positions of its window. The last two steps may share their samples, so they are in the same one."""
        size = self.steps * self.slots
        last = max(count - self.slots - 1, 0) // size * size
        start = min(position // size * size, last)
        return range(start, count if start == last else start + size)

    def order(self, positions: Numbers, seed: int, epoch: int) -> "Order":
        slot = (positions % self.slots).astype(np.uint64)
        turns = slot << np.uint64(32) | _noise(positions, f"{seed} turns", epoch) >> np.uint64(32)
        return Order(str(seed), self.size_bytes // _LEAST_RUNS, turns)


class Order(NamedTuple):
    """How to shuffle some draws. In a window, they take the next samples of the runs by ascending `turns`."""

    seed: str
    most_run_bytes: int = 0
    turns: NDArray[np.uint64] | None = None

    def for_part(self, part: int, which: Numbers) -> "Order":
        return Order(f"{self.seed}/{part}", self.most_run_bytes, None if self.turns is None else self.turns[which])

    def samples(self, draws: Numbers, count: int, sample_bytes: int, block_bytes: int = 0) -> Numbers:
        """What ascending draws give from `count` samples, which all come once before any comes again."""
        epochs, places = np.divmod(draws, count)
        samples = np.empty_like(places)
        starts = [0, *(np.flatnonzero(epochs[1:] != epochs[:-1]) + 1).tolist()]
        for part in map(slice, starts, [*starts[1:], None]):
            epoch = int(epochs[part.start])
            if self.turns is None:
                samples[part] = _shuffle(count, self.seed, epoch)(places[part])
            else:
                run_bytes = min(max(_RUN_BYTES, _LEAST_BLOCKS_IN_RUN * block_bytes), self.most_run_bytes)
                run = min(max(run_bytes // max(sample_bytes, 1), 1), count)
                samples[part][self.turns[part].argsort(kind="stable")] = self._in_runs(places[part], count, run, epoch)
        return samples

    def _in_runs(self, places: Numbers, count: int, run: int, epoch: int) -> Numbers:
        runs, inside = np.divmod(places, run)
        is_whole = runs < count // run
        runs[is_whole] = _shuffle(count // run, self.seed, epoch)(runs[is_whole])
        # The runs are cut elsewhere in each epoch.
        shift = xxh3_64_intdigest(f"{self.seed} shift {epoch}".encode()) % count
        samples: Numbers = (runs * run + inside + shift) % count
        return samples


def _noise(numbers: Numbers, seed: int | str, epoch: int) -> NDArray[np.uint64]:
    """SplitMix64."""
    start = np.uint64(xxh3_64_intdigest(f"{seed} {epoch}".encode()))
    noise: NDArray[np.uint64] = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start
    noise = (noise ^ noise >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    noise = (noise ^ noise >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    noise ^= noise >> np.uint64(31)
    return noise
