"""Which rank this process is, and of how many."""

import os

import torch

from tensorway.errors import UsageError
from tensorway.shards.arguments import check_count

# SLURM_NTASKS would not do: it is set in a batch script too, where one process runs alone.
_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))


class Ranks:
    """What the caller did not give is looked up at each use, since a loader may be older than its process group."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else check_count(rank, "rank", least=0)
        self._world_size = None if world_size is None else check_count(world_size, "world_size")

    def find(self) -> tuple[int, int]:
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
