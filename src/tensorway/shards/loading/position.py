"""A loader's position, and the rule for where a loop starts after one that was left early."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorway.errors import UsageError

MAX_PEEKS = 9


class Position(NamedTuple):
    epoch: int
    # How many samples of the epoch all ranks together have been given.
    offset: int


@dataclass
class Loop:
    start: Position
    batches: int = 0


class Cursor:
    """Every rank applies the rule alone, so none of it may depend on what another rank did."""

    def __init__(self, *, shuffle: bool, rewind: bool | None) -> None:
        self.shuffle, self.rewind = shuffle, rewind
        self.move(Position(0, 0))

    def move(self, position: Position, *, is_loaded: bool = False) -> None:
        self.position = position
        # Where to start again.
        self.origin, self.is_loaded = position, is_loaded
        self.starts_again = False
        # The latest loop, unless it ran to its end.
        self.loop: Loop | None = None
        self._peeks = 0
        # A trainer that resumes may be in an earlier epoch than this loader, if the loader had run out.
        self.trainer_epoch: int | None = None
        # Whether it then gives nothing more until the trainer's next epoch.
        self.sits_out = False

    def set_epoch(self, epoch: int) -> None:
        if epoch == self.trainer_epoch:
            return
        if epoch == self.origin.epoch and self.trainer_epoch is None:
            # Not at once, for a loop may be running.
            self.starts_again = True
        else:
            self.move(Position(epoch, 0))

    def begin(self) -> Loop:
        self.position = self._next_start()
        if self.position.epoch != self.origin.epoch:
            self.move(self.position)
        self.starts_again = False
        self.loop = Loop(self.position)
        return self.loop

    def advance(self, position: Position) -> None:
        """Counts a batch of the latest loop."""
        assert self.loop
        self.loop.batches += 1
        self.position, self.starts_again = position, False
        # Trainers never ask past the last batch. But a loop that has had only that one may still prove to be a peek.
        if not position.offset and self.loop.batches > 1:
            self.move(position)

    def _next_start(self) -> Position:
        peeks, self._peeks = self._peeks, 0
        if self.starts_again or self.rewind:
            return self.origin
        if self.rewind is False or not self.loop or not self.loop.batches:
            return self.position
        if self.loop.batches > 1:
            return self.position if self.shuffle else self.origin
        is_whole_epoch = not self.loop.start.offset and not self.position.offset
        if self.shuffle and not is_whole_epoch:
            self._peeks = peeks + 1
        if self._peeks >= MAX_PEEKS:
            raise UsageError(
                f"{MAX_PEEKS} loops in a row took one batch each, as next(iter(loader)) does, and all got the same "
                "one. Keep one iterator; or pass rewind=False for a new batch each time, or rewind=True for this one."
            )
        return self.loop.start
