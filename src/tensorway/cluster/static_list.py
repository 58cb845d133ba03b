"""How the nodes of a static list come to one member list, with no etcd. Nothing here touches a socket.

Each node remembers the last few lists. A client asks all that it can reach, works out the list that they should
serve, and has them adopt it before it uses that list itself. The same answers give the same list, so clients need not
take turns. A node that is up stays a member whoever lists it, so clients with different lists do not undo one another.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from tensorway.cluster.member_list import STATIC, Member, MemberList, id_of_address

# So that a history fits one frame.
_MAX_HISTORY, _MAX_REMEMBERED_MEMBERS = 16, 8192


class Witness(NamedTuple):
    """A listed node that is up."""

    id: int
    address: str
    weight: int
    # Names its process. Zero for a node of the first release, which takes no part.
    process: int
    # Under which its values were stored, or zero.
    revision: int


def is_static(revision: int) -> bool:
    return revision > STATIC


def number_of(revision: int) -> int:
    return (revision - STATIC) >> 32 if is_static(revision) else 0


def newest(histories: Iterable[Sequence[MemberList]]) -> Sequence[MemberList]:
    """A history starts with its latest list."""
    return max(histories, key=lambda history: history[0].revision if history else 0, default=())


def next_history(
    history: Sequence[MemberList], witnesses: Sequence[Witness], absent: Iterable[Member]
) -> Sequence[MemberList]:
    """The history in which these nodes are the members. It is the same one if nothing has changed."""
    absent = list(absent)
    last = max(history[0].revision if history else 0, *(witness.revision for witness in witnesses))
    if is_static(last) and (not history or history[0].revision != last):
        # The nodes that knew it have all restarted. If it had these members, its revision proves that.
        members = [Member(each.id, each.address, each.weight) for each in witnesses]
        recalled = _numbered([*members, *absent], number_of(last))
        history = [recalled] if recalled.revision == last else []
    latest = history[0] if history else MemberList()
    known = {earlier.revision for earlier in history}
    members = absent
    for witness in witnesses:
        entry = latest.find(witness.id)
        # One that comes without the values of this history gets a new mark, so that those can never come back.
        process = entry.process if entry and witness.revision in known else witness.process
        members.append(Member(witness.id, entry.address if entry else witness.address, witness.weight, process=process))
    if _has_forked(history, witnesses):
        history = []  # Either side may have replaced the other's values, so no node keeps any.
    elif set(members) == set(latest.members):
        return history
    depth = min(_MAX_HISTORY, max(_MAX_REMEMBERED_MEMBERS // len(members), 1))
    return [_numbered(members, number_of(last) + 1), *history][:depth]


def alone_after(last: MemberList, witness: Witness) -> Sequence[MemberList]:
    """The history of a node that goes on without that list's other members, so that their values cannot come back."""
    return [_numbered([Member(witness.id, witness.address, witness.weight, process=witness.process)], last.number + 1)]


def unbroken_since(history: Sequence[MemberList], node_id: int, revision: int, process: int) -> Sequence[MemberList]:
    """The lists back to that of a node's values. None of them, if the node has run without those values since."""
    revisions = [earlier.revision for earlier in history]
    if revision in revisions:
        since = history[: revisions.index(revision) + 1]
    elif not revision and (history[-1].number == 1 or len(history) == len(history[0].members) == 1):
        since = history  # Its values were stored before there was any agreement.
    else:
        return ()
    entries = [earlier.find(node_id) for earlier in since]
    allowed = {entries[-1].process if entries[-1] and revision else 0, process}
    return since if all(entry and entry.process in allowed for entry in entries) else ()


def has_placement(member_list: MemberList, revision: int) -> bool:
    """Whether it places keys as the list of that revision does."""
    return _numbered(member_list.members, number_of(revision)).revision == revision


def keeps_placement(history: Sequence[MemberList]) -> bool:
    """Whether its latest list only continues the one before, as when a member has restarted."""
    return len(history) > 1 and has_placement(history[0], history[1].revision)


def new_id(address: str, taken: set[int]) -> int:
    """It comes from the address, since that is how clients of the first release place keys."""
    node_id = id_of_address(address)
    while node_id in taken:
        node_id = id_of_address(str(node_id))
    return node_id


def _has_forked(history: Sequence[MemberList], witnesses: Iterable[Witness]) -> bool:
    """Whether one of its members, past or present, has served another list in the place of one of these."""
    revisions = {earlier.number: earlier.revision for earlier in history}
    return any(
        revisions.get(number_of(witness.revision), witness.revision) != witness.revision
        and any(earlier.find(witness.id) for earlier in history)
        for witness in witnesses
    )


def _numbered(members: Iterable[Member], number: int) -> MemberList:
    """The revision holds the number and a hash of the placement, since a node stores nothing else with its values."""
    members = sorted(members, key=lambda member: member.id)
    digest = hashlib.sha256(msgspec.json.encode([(member.id, member.weight) for member in members])).digest()
    return MemberList(tuple(members), 0, number, STATIC + (number << 32) + int.from_bytes(digest[:4], "little"))
