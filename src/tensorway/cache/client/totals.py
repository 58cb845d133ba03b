"""A cluster's statistics, from its nodes'."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from tensorway.cache.messages import MemberStats, Stats
from tensorway.cluster.member_list import Member
from tensorway.errors import UnavailableError

_LEAST = ("uptime_seconds", "max_value_bytes", "version")
_GREATEST = ("clients", "revision")


def add_up(address: str, answers: Sequence[tuple[Member, Stats | Exception]]) -> Stats:
    """Raises only if no node has answered."""
    members = [
        MemberStats(address=member.address, weight=member.weight, error=str(answer), stats=None)
        if isinstance(answer, Exception)
        else MemberStats(address=member.address, weight=member.weight, error=None, stats=dict(answer))
        for member, answer in sorted(answers, key=lambda pair: pair[0].address)
    ]
    answered = [member["stats"] for member in members if member["stats"]]
    if not answered:
        raise UnavailableError(members[0]["error"] if members else f"The cluster {address} has no members.")
    return cast(Stats, {**_combine(answered), "members": members})


def _combine(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    combined: dict[str, Any] = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        values = [part[name] for part in parts if name in part]
        if isinstance(values[0], dict):
            combined[name] = _combine(values)
        else:
            combined[name] = min(values) if name in _LEAST else max(values) if name in _GREATEST else sum(values)
    return combined
