"""Which samples come next: a loader's order, rank and position together, and its saved state."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from tensorway.errors import UsageError, VersionError
from tensorway.shards.arguments import check_count
from tensorway.shards.format.index import Numbers
from tensorway.shards.loading.position import Cursor, Position
from tensorway.shards.loading.ranks import Ranks
from tensorway.shards.loading.schedule import Schedule
from tensorway.shards.loading.shuffle import Order, Window
from tensorway.shards.loading.source import Source

# Version 2 adds a window. A state without one stays at version 1.
STATE_VERSION = 2


class Plan(NamedTuple):
    """One rank's way from a position to the end of its epoch."""

    epoch: int
    rank: int
    schedule: Schedule
    source: Source
    # None leaves the samples in order.
    seed: int | None
    window: Window | None

    def batches(self) -> Iterator[Numbers]:
        if self.window:
            return itertools.chain.from_iterable(self.windows())
        order = None if self.seed is None else Order(str(self.seed))
        return self.schedule.batches(self.rank, lambda positions: self._draw(positions, order))

    def windows(self) -> Iterator[list[Numbers]]:
        """The batches of each window."""
        window, batches = self.window, self.schedule.batches(self.rank, lambda positions: positions)
        assert window
        assert self.seed is not None
        for span, inside in itertools.groupby(batches, lambda batch: window.around(int(batch[0]), self.source.count)):
            positions = np.arange(span.start, span.stop)
            samples = self._draw(positions, window.order(positions, self.seed, self.epoch))
            yield [samples[batch - span.start] for batch in inside]

    def _draw(self, positions: Numbers, order: Order | None) -> Numbers:
        return self.source.draw(self.epoch * self.source.count + positions, order)

    def position_after(self, steps: int) -> Position:
        if steps == len(self.schedule):
            return Position(self.epoch + 1, 0)
        return Position(self.epoch, self.schedule.boundary(steps))


class Planner:
    def __init__(
        self,
        source: Source,
        ranks: Ranks,
        *,
        batch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        rewind: bool | None,
        window_bytes: int | None,
    ) -> None:
        self._source, self._ranks = source, ranks
        self._count, self.fingerprint = source.count, source.fingerprint
        self._window_bytes = window_bytes if shuffle else None
        self._batch_size, self._drop_last = batch_size, bool(drop_last)
        self._shuffle, self._seed = bool(shuffle), check_count(seed, "seed", least=-(1 << 64))
        self.cursor = Cursor(shuffle=self._shuffle, rewind=None if rewind is None else bool(rewind))

    def schedule(self, offset: int) -> Schedule:
        return Schedule(self._count, offset, self._batch_size, self._ranks.find()[1], self._drop_last)

    def plan(self, start: Position) -> Plan:
        rank, seed = self._ranks.find()[0], self._seed if self._shuffle else None
        return Plan(start.epoch, rank, self.schedule(start.offset), self._source, seed, self._window())

    def _window(self) -> Window | None:
        if self._window_bytes is None:
            return None
        return Window.of(self._window_bytes, self._batch_size * self._ranks.find()[1], self._source.sample_bytes)

    def state(self, position: Position) -> dict[str, Any]:
        order = {"fingerprint": self.fingerprint, "shuffle": self._shuffle, "seed": self._seed}
        state = {"version": 1, **position._asdict(), **order}
        return {**state, "version": 2, "window": window._asdict()} if (window := self._window()) else state

    def load(self, state: Mapping[str, Any]) -> None:
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > STATE_VERSION:
            raise VersionError(
                f"The loader's state has version {version}, and this release reads {STATE_VERSION}. Upgrade Tensorway."
            )
        ours = self.state(self.cursor.position)
        window = ours.pop("window", None)
        if version is None or any(type(state.get(name)) is not type(value) for name, value in ours.items()):
            raise UsageError("This is not a loader's state. Pass what Loader.state_dict() returned.")
        if state["fingerprint"] != self.fingerprint:
            raise UsageError(
                "The loader's state was saved on other data: the shards differ in their order or content, or are "
                "packed or mixed otherwise. Use the same; or leave the state out, and start an epoch with set_epoch()."
            )
        position = Position(state["epoch"], state["offset"])
        if position.epoch < 0 or not 0 <= position.offset < self._count:
            raise UsageError(f"The loader's state is damaged: there is no {position}. Use another checkpoint.")
        if position.offset and (state["shuffle"] != self._shuffle or (self._shuffle and state["seed"] != self._seed)):
            raise UsageError(
                f"The loader's state was saved in mid-epoch with shuffle={state['shuffle']} and seed={state['seed']}, "
                "and another order would repeat samples. Pass those to the loader."
            )
        if position.offset and (saved := state.get("window")) != window:
            how = "no window"
            if isinstance(saved, Mapping):
                how = f"window={saved.get('size_bytes')} and batch_size * world_size = {saved.get('slots')}"
            raise UsageError(
                f"The loader's state was saved in mid-epoch with {how}, and another order would repeat samples. "
                "Use the same until this epoch ends."
            )
        self.schedule(position.offset)
        self.cursor.move(position, is_loaded=True)


class Sampler(DistributedSampler[int]):
    """`loader.sampler`. Its base class tells Lightning Fabric that the samples are shared among the ranks already."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._before_set_epoch: tuple[int, dict[str, Any]] | None = None

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """The epoch of the loader's position."""
        return self._planner.cursor.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """The next loop starts at the top of that epoch, or at the position that was loaded in it."""
        epoch = check_count(epoch, "epoch", least=0)
        self._before_set_epoch = epoch, vars(self._planner.cursor).copy()
        self._planner.cursor.set_epoch(epoch)

    def __len__(self) -> int:
        return sum(map(len, self._planner.plan(Position(self.epoch, 0)).batches()))

    def __iter__(self) -> Iterator[int]:
        for batch in self._planner.plan(Position(self.epoch, 0)).batches():
            yield from batch.tolist()
