"""One revision of a cluster's membership."""

import hashlib
import secrets
from collections.abc import Iterable
from typing import Annotated, Self

import msgspec

from tensorway import _native

FORMAT_VERSION = 1
# The revision that a node serves while it is in no cluster. Those of static lists are above it, and etcd's below.
STATIC = 1 << 62
# How long a process that is not cut off is given to hear of a change.
SETTLE_SECONDS = 1.0
_Number = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


def process_of(instance: bytes) -> int:
    """A node's mark in a static list, from the instance in its offer."""
    return int.from_bytes(instance[:6], "little") + 1


def random_id() -> int:
    """Never zero, and exact in any reader of JSON."""
    return secrets.randbelow((1 << 53) - 1) + 1


class Member(msgspec.Struct, frozen=True, omit_defaults=True):
    id: _Number
    address: str
    weight: Annotated[int, msgspec.Meta(gt=0, le=(1 << 63) - 1)]
    # Its grace is over. It owns its keys for one more revision, in which nobody may use them, so that every client has
    # stopped reading its memory before another node takes writes for them.
    expired: bool = msgspec.field(default=False, name="lapsed")
    # Each start of a node is a revision, so values that another process of this id ran without are known to be old.
    process: _Number = 0


class MemberList(msgspec.Struct, frozen=True):
    """`number` orders the lists of one `cluster`. Requests carry `revision`, which is random, so that it names one
    list even after etcd has been wiped or restored. A static list has no `cluster`.
    """

    members: tuple[Member, ...] = ()
    cluster: _Number = 0
    number: _Number = 0
    revision: _Number = 0
    version: int = FORMAT_VERSION

    @classmethod
    def standalone(cls, address: str, revision: int) -> Self:
        return cls((Member(0, address, 1),), revision=revision)

    @property
    def is_standalone(self) -> bool:
        return len(self.members) == 1 and not self.members[0].id

    def find(self, node_id: int) -> Member | None:
        return next((member for member in self.members if member.id == node_id), None)

    def followed_by(self, members: Iterable[Member]) -> "MemberList":
        return MemberList(tuple(members), self.cluster or random_id(), self.number + 1, random_id())

    def is_after(self, other: "MemberList") -> bool:
        return self.cluster == other.cluster and self.number > other.number

    def placement(self) -> _native.Placement:
        return _native.Placement([(member.id, member.weight) for member in self.members])


def owned_throughout(node_id: int, member_lists: Iterable[MemberList]) -> _native.Placement | None:
    """A placement whose first member owns only keys that the node owned in every list; None if there can be none."""
    weights, rivals = [], set[tuple[int, int]]()
    for member_list in member_lists:
        if not (member := member_list.find(node_id)):
            return None
        weights.append(member.weight)
        rivals.update((other.id, other.weight) for other in member_list.members if other.id != node_id)
    return _native.Placement([(node_id, min(weights)), *rivals]) if weights else None


def id_of_address(address: str) -> int:
    return int.from_bytes(hashlib.sha256(address.encode()).digest()[:8], "little") >> 1
