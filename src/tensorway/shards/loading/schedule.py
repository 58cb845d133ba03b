"""Which positions of an epoch each rank takes at each step. Nothing here depends on shards or workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tensorway.errors import UsageError
from tensorway.shards.format.index import Numbers

_POSITIONS_AT_ONCE = 8192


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

    def batches(self, rank: int, draw: Callable[[Numbers], Numbers]) -> Iterator[Numbers]:
        """What `draw` gives for the positions of each of this rank's steps."""
        size, step_size = self.batch_size, self.batch_size * self.world_size
        # All but the last two steps are full, and many are worked out at once.
        full, at_once = max(len(self) - 2, 0), max(_POSITIONS_AT_ONCE // size, 1)
        for first in range(0, full, at_once):
            starts = self.start + rank * size + np.arange(first, min(first + at_once, full)) * step_size
            positions: Numbers = (starts[:, None] + np.arange(size)).ravel()
            yield from draw(positions).reshape(-1, size)
        for step in range(full, len(self)):
            yield draw(self.positions(step, rank))

    def positions(self, step: int, rank: int) -> Numbers:
        start, stop = self.boundary(step), self.boundary(step + 1)
        each, extra = divmod(stop - start, self.world_size)
        return start + rank * each + min(rank, extra) + np.arange(each + (rank < extra))
