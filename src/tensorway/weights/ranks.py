"""The ranks of a sharded trainer, which exchange descriptions of their shards but never the tensors."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist

from tensorway.cache.client.kept_errors import detached
from tensorway.errors import UsageError
from tensorway.weights.chunks import Chunk, Spec
from tensorway.weights.manifest import Layout
from tensorway.weights.tensors import Shard

_Result = TypeVar("_Result")


class Ranks:
    """Those of the largest device mesh among the tensors, or with plain tensors just this process."""

    def __init__(self, tensors: Iterable[object]) -> None:
        meshes = [mesh for tensor in tensors if (mesh := getattr(tensor, "device_mesh", None)) is not None]
        mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)
        self._groups: list[dist.ProcessGroup] = mesh.get_all_groups() if mesh else []
        self.rank = dist.get_rank() if mesh else 0
        self.leader: int = int(mesh.mesh.min()) if mesh else 0

    @property
    def is_leader(self) -> bool:
        return self.rank == self.leader

    def on_each(self, work: Callable[[], _Result]) -> dict[int, _Result]:
        """Returns every rank's result. If one raises, all do, so that none waits for it."""
        try:
            outcome: Any = work()
        except Exception as error:
            if not self._groups:
                raise
            outcome = detached(error)
        outcomes = {self.rank: outcome}
        # Along one axis of the mesh after another, since a group of all its ranks may not exist.
        for group in self._groups:
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, outcomes, group)
            outcomes = dict(sorted((item for each in gathered for item in each.items()), key=lambda item: item[0]))
        if errors := [each for each in outcomes.values() if isinstance(each, Exception)]:
            raise detached(errors[0])
        return outcomes

    def on_leader(self, work: Callable[[], _Result]) -> _Result:
        return self.on_each(lambda: work() if self.is_leader else None)[self.leader]  # type: ignore[return-value]

    def lay_out(self, shards: Callable[[], dict[str, Shard]]) -> tuple[Layout, set[Chunk]]:
        """Returns the layout, and the shards that this rank is to publish."""
        described = self.on_each(lambda: _describe(shards()))
        specs: dict[str, Spec] = {}
        tied_to: dict[str, set[str]] = {}
        holders: dict[Chunk, list[int]] = {}
        for rank, boxes in described.items():
            for box, first_name in boxes:
                name = box.spec.name
                if specs.setdefault(name, box.spec) != box.spec:
                    raise UsageError(f"The ranks disagree on the dtype or shape of {name}. Publish one model.")
                if box.nbytes:
                    tied_to.setdefault(name, set()).add(first_name)
                    holders.setdefault(box, []).append(rank)
        ties = {name: other for name, (other, *more) in tied_to.items() if other != name and not more}
        ties = {name: other for name, other in ties.items() if other not in ties}
        boxes_held = [box for box in holders if box.spec.name not in ties]
        covered = dict.fromkeys(specs, 0)
        for box in holders:
            covered[box.spec.name] += box.nbytes
        if uncovered := [name for name, spec in specs.items() if covered[name] != spec.nbytes]:
            raise UsageError(f"The ranks' shards do not add up to {uncovered[0]}. Publish from every rank of its mesh.")
        mine = {box for box in boxes_held if holders[box][0] == self.rank}
        return Layout(list(specs.values()), boxes_held, ties), mine


def _describe(shards: dict[str, Shard]) -> list[tuple[Chunk, str]]:
    """Each box, with the first name that its memory has."""
    # In the model's own order, where that is the name which its safetensors files have.
    first: dict[object, str] = {}
    for name, shard in shards.items():
        first.setdefault(shard.identity, name)
    return [(shard.box, first[shard.identity]) for _, shard in sorted(shards.items())]
