"""A loader's place in its data, and its rank."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tensorway.errors import UsageError, VersionError
from tensorway.shards.arguments import check_count
from tensorway.shards.index import Numbers
from tensorway.shards.order import Schedule, Shuffle

STATE_VERSION = 1
# SLURM_NTASKS would not do: it is set in a batch script too, where one process runs alone.
_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))


class Position(NamedTuple):
    epoch: int
    # How many samples of the epoch all ranks together have been given.
    offset: int


class Pass(NamedTuple):
    """One rank's way from a position to the end of its epoch."""

    epoch: int
    rank: int
    schedule: Schedule
    shuffle: Shuffle | None

    def batches(self) -> Iterator[Numbers]:
        return self.schedule.batches(self.rank, self.shuffle)

    def position_after(self, steps: int) -> Position:
        if steps == len(self.schedule):
            return Position(self.epoch + 1, 0)
        return Position(self.epoch, self.schedule.boundary(steps))


class Sampler:
    """`loader.sampler`. Its surface is `epoch` and `set_epoch`."""

    def __init__(
        self,
        count: int,
        fingerprint: str,
        *,
        batch_size: int,
        shuffle: bool,
        seed: int,
        rank: int | None,
        world_size: int | None,
        drop_last: bool,
    ) -> None:
        self._count, self._fingerprint = count, fingerprint
        self._batch_size, self._drop_last = batch_size, bool(drop_last)
        self._shuffle, self._seed = bool(shuffle), check_count(seed, "seed", least=-(1 << 64))
        self._rank = None if rank is None else check_count(rank, "rank", least=0)
        self._world_size = None if world_size is None else check_count(world_size, "world_size")
        self._position = Position(0, 0)

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of that epoch, unless it is the current one: a restored position must survive this."""
        if (epoch := check_count(epoch, "epoch", least=0)) != self.epoch:
            self._position = Position(epoch, 0)

    def _schedule(self, offset: int) -> Schedule:
        return Schedule(self._count, offset, self._batch_size, self._ranks()[1], self._drop_last)

    def _pass(self) -> Pass:
        epoch, offset = self._position
        shuffle = Shuffle(self._count, self._seed, epoch) if self._shuffle else None
        return Pass(epoch, self._ranks()[0], self._schedule(offset), shuffle)

    def _ranks(self) -> tuple[int, int]:
        rank, world_size = self._rank, self._world_size
        if world_size == 1 and rank is None:
            rank = 0
        if rank is None or world_size is None:
            found = _launched_ranks()
            if not found and (rank or world_size):
                raise UsageError("Only one of rank and world_size is given, and no launcher set the other. Pass both.")
            found_rank, found_size = found or (0, 1)
            rank, world_size = found_rank if rank is None else rank, world_size or found_size
        if not 0 <= rank < world_size:
            raise UsageError(f"There is no rank {rank} in a world of size {world_size}. Ranks count from 0.")
        return rank, world_size

    def _state(self, position: Position) -> dict[str, Any]:
        order = {"fingerprint": self._fingerprint, "shuffle": self._shuffle, "seed": self._seed}
        return {"version": STATE_VERSION, **position._asdict(), **order}

    def _load(self, state: Mapping[str, Any]) -> None:
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > STATE_VERSION:
            raise VersionError(
                f"The loader's state has version {version}, and this release reads {STATE_VERSION}. Upgrade Tensorway."
            )
        ours = self._state(self._position)
        if version is None or any(type(state.get(name)) is not type(value) for name, value in ours.items()):
            raise UsageError("This is not a loader's state. Pass what Loader.state_dict() returned.")
        if state["fingerprint"] != self._fingerprint:
            raise UsageError(
                "The loader's state was saved on other data: the shards, their order or their content differ. "
                "Use the same shards; or leave the state out, and start an epoch with sampler.set_epoch()."
            )
        position = Position(state["epoch"], state["offset"])
        if position.epoch < 0 or not 0 <= position.offset < self._count:
            raise UsageError(f"The loader's state is damaged: there is no {position}. Use another checkpoint.")
        if position.offset and (state["shuffle"] != self._shuffle or (self._shuffle and state["seed"] != self._seed)):
            raise UsageError(
                f"The loader's state was saved in mid-epoch with shuffle={state['shuffle']} and seed={state['seed']}, "
                "and another order would repeat samples. Pass those to the loader."
            )
        self._schedule(position.offset)
        self._position = position


def _launched_ranks() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    for variables in _RANK_VARIABLES:
        rank, world_size = (os.environ.get(name, "").strip() for name in variables)
        if rank and (world_size or variables[0] == "RANK"):
            if not (rank.isdecimal() and world_size.isdecimal()):
                raise UsageError(
                    f"{variables[0]} is {rank!r} and {variables[1]} is {world_size!r}. "
                    "Set both to numbers, or pass rank and world_size."
                )
            return int(rank), int(world_size)
    return None
