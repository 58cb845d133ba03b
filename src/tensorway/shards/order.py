"""Which samples each rank takes at each step. Nothing here depends on shards or workers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from tensorway.errors import UsageError
from tensorway.shards.index import Numbers

_ROUNDS = 8
_POSITIONS_AT_ONCE = 8192


class Shuffle:
    """A permutation of range(count) that is computed where it is needed, in memory of the order of sqrt(count).

    It is a Feistel network over a square grid, with random tables for its rounds. The few results that fall past
    `count` go through again. Saved states depend on it, so it uses no generator that a library might change.
    """

    def __init__(self, count: int, seed: int, epoch: int) -> None:
        self._count = count
        self._side = max(math.isqrt(count - 1) + 1, 8)
        start = np.uint64(xxh3_64_intdigest(f"{seed} {epoch}".encode()))
        # SplitMix64.
        noise = np.arange(_ROUNDS * self._side, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start
        noise = (noise ^ noise >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        noise = (noise ^ noise >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        noise ^= noise >> np.uint64(31)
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


@dataclass(frozen=True)
class Schedule:
    """Cuts an epoch's positions, from `start` on, into steps. Each step is a run of positions that all ranks share."""

    count: int
    start: int
    batch_size: int
    world_size: int
    drop_last: bool

    def __post_init__(self) -> None:
        left = self.count - self.start
        if not self.drop_last and left < len(self) * self.world_size:
            which = f"The {left:,} samples left in this epoch" if self.start else f"{left:,} samples"
            other = "use fewer ranks" if left < self.world_size else "raise batch_size"
            raise UsageError(
                f"{which} cannot give {self.world_size} ranks equal steps with batch_size={self.batch_size}, unless "
                f"some batch is empty. Pass drop_last=True to leave out the last few, or {other}."
            )

    def __len__(self) -> int:
        left, step_size = self.count - self.start, self.batch_size * self.world_size
        return left // step_size if self.drop_last else -(-left // step_size)

    def boundary(self, step: int) -> int:
        """The position at which a step starts, and the one before it ends."""
        step_size = self.batch_size * self.world_size
        position = min(self.start + step * step_size, self.count)
        if 0 < self.count - position < self.world_size and not self.drop_last:
            # Too few for every rank, so the last two steps share theirs. The first may take the odd one.
            return self.count - (self.count - position + step_size) // 2
        return position

    def batches(self, rank: int, shuffle: Shuffle | None) -> Iterator[Numbers]:
        """The samples of each of this rank's steps."""
        size, step_size = self.batch_size, self.batch_size * self.world_size
        # All but the last two steps are full, and many are worked out at once.
        full, at_once = max(len(self) - 2, 0), max(_POSITIONS_AT_ONCE // size, 1)
        for first in range(0, full, at_once):
            starts = self.start + rank * size + np.arange(first, min(first + at_once, full)) * step_size
            positions = (starts[:, None] + np.arange(size)).ravel()
            yield from (shuffle(positions) if shuffle else positions).reshape(-1, size)
        for step in range(full, len(self)):
            start, stop = self.boundary(step), self.boundary(step + 1)
            each, extra = divmod(stop - start, self.world_size)
            positions = start + rank * each + min(rank, extra) + np.arange(each + (rank < extra))
            yield shuffle(positions) if shuffle else positions
