"""One revision of a cluster's membership."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Self

import msgspec

from tensorway import _native

FORMAT_VERSION = 1
_Number = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


def random_id() -> int:
    """Never zero, and exact in any reader of JSON."""
    return secrets.randbelow((1 << 53) - 1) + 1


class Member(msgspec.Struct, frozen=True, omit_defaults=True):
    id: _Number
    address: str
    weight: Annotated[int, msgspec.Meta(gt=0, le=(1 << 63) - 1)]
    # Its grace is over. It owns its keys for one more revision, in which nobody may use them, so that every client has
    # stopped reading its memory before another node takes writes for them.
    lapsed: bool = False
    # Each start of a node is a revision, so values that another process of this id ran without are known to be old.
    process: _Number = 0


class Roster(msgspec.Struct, frozen=True):
    """`number` orders the rosters of one `cluster`. Requests carry `revision`, which is random, so that it names one
    roster even after etcd has been wiped or restored. A static list has zero for all of them.
    """

    members: tuple[Member, ...] = ()
    cluster: _Number = 0
    number: _Number = 0
    revision: _Number = 0
    version: int = FORMAT_VERSION

    @classmethod
    def of_list(cls, weights: Mapping[str, int]) -> Self:
        """A listed node's id comes from its address, so it is known while the node is down."""
        return cls(tuple(Member(_id_of(address), address, weight) for address, weight in weights.items()))

    def find(self, node_id: int) -> Member | None:
        return next((member for member in self.members if member.id == node_id), None)

    def followed_by(self, members: Iterable[Member]) -> "Roster":
        return Roster(tuple(members), self.cluster or random_id(), self.number + 1, random_id())

    def is_after(self, other: "Roster") -> bool:
        return self.cluster == other.cluster and self.number > other.number

    def placement(self) -> _native.Placement:
        return _native.Placement([(member.id, member.weight) for member in self.members])


def owned_throughout(node_id: int, rosters: Iterable[Roster]) -> _native.Placement | None:
    """A placement whose first member owns only keys that the node owned in every roster; None if there can be none."""
    weights, rivals = [], set[tuple[int, int]]()
    for roster in rosters:
        if not (member := roster.find(node_id)):
            return None
        weights.append(member.weight)
        rivals.update((other.id, other.weight) for other in roster.members if other.id != node_id)
    return _native.Placement([(node_id, min(weights)), *rivals]) if weights else None


def _id_of(address: str) -> int:
    return int.from_bytes(hashlib.sha256(address.encode()).digest()[:8], "little") >> 1
