"""The one error that names every unknown id, what may have been meant, and the command that registers it."""

import difflib
import shlex
from collections.abc import Collection, Mapping, Sequence

from tensorway.runs.errors import UnknownIdError
from tensorway.runs.schema import REAL, TEST, Place, TableSchema
from tensorway.runs.text import plain


def unknown_ids(
    unknown: Mapping[TableSchema, tuple[Sequence[str], Collection[str]]], place: Place, ledger: str
) -> UnknownIdError:
    """`unknown` holds, for each table, the ids that it lacks and those that it has."""
    lines = [f"Nothing was stored, since these ids are not registered in {plain(ledger)}:"]
    for table, (missing, registered) in unknown.items():
        lines += [f"  {describe_unknown(table, each, registered, place)}" for each in missing]
    return UnknownIdError("\n".join(lines))


def describe_unknown(table: TableSchema, unknown: str, registered: Collection[str], place: Place) -> str:
    flags = "" if place == REAL else "--test " if place == TEST else f"--place {place} "
    argument = f"-- {shlex.quote(unknown)}" if unknown.startswith("-") else shlex.quote(unknown)
    command = plain(f"tensorway runs register {table.noun} {flags}{argument}")
    return f"{table.key} {unknown!r}.{did_you_mean(unknown, registered)} To register it: {command}"


def did_you_mean(wrong: str, right: Collection[str]) -> str:
    by_lower_case = {each.lower(): each for each in right}
    near = difflib.get_close_matches(wrong.lower(), by_lower_case, n=3)
    return f" Did you mean {' or '.join(repr(by_lower_case[each]) for each in near)}?" if near else ""
