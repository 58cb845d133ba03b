"""Tells a table that has a row for each step from one that has a row for each run, and sums the steps up."""

import collections
import itertools
import json
import math
import re
import statistics
from collections.abc import Sequence
from typing import Any

from tensorway.runs import metrics
from tensorway.runs.errors import InvalidRowError
from tensorway.runs.ingest import steps
from tensorway.runs.ingest.parsed import ReadOptions
from tensorway.runs.ingest.table import Record
from tensorway.runs.schema import SERIES_FIELDS
from tensorway.runs.text import count

_STEP = re.compile(
    r"(.*/)?_?((global|train|training|current|optimizer)[ _.]?)?(step|it|iter|iteration|batch(?=.))"
    r"([ _]?(num|number|idx|index))?",
    re.IGNORECASE,
)
_EPOCH = re.compile(r"(.*/)?epoch", re.IGNORECASE)
_RANK = re.compile(r"(local_|global_)?rank|host(name)?|process", re.IGNORECASE)
_SO_FAR = re.compile(r"error|peak|max.*mem", re.IGNORECASE)
_OF_A_RUN = ("run_id", "experiment_id", "git_commit", *SERIES_FIELDS)
_NAMES_A_RUN = re.compile(r"(run[ _]?|job[ _]?)?(name|id)|job|seed|trial", re.IGNORECASE)


def summed_up(records: list[Record], options: ReadOptions, notes: list[str]) -> list[Record]:
    """A record for each run. Rows are steps if a count of steps or epochs rises from row to row of the same run."""
    not_finite = {id(values): _pop_not_finite(values) for _, values in records}
    if options.join is not False:
        _find_counter([values for _, values in records])
    names = dict.fromkeys(name for _, values in records for name in values.get("named_metrics", ()))
    counters = [*filter(_EPOCH.fullmatch, names), *filter(_STEP.fullmatch, names)]
    if options.join is False or not counters:
        return records
    runs: dict[str, list[Record]] = {}
    for record in records:
        runs.setdefault(_identity(record[1]), []).append(record)
    ranks = list(filter(_RANK.fullmatch, names))
    if not options.join and not _rises(list(runs.values()), counters, has_ranks=bool(ranks)):
        return records
    notes.append(
        f"Its {count(len(records), 'row')} count {counters[-1]!r} upward, so they are the steps of "
        f"{count(len(runs), 'run')}. If each is a run, pass --no-join."
    )
    summaries = []
    for some in runs.values():
        rows = _last_attempt([row for _, row in some], counters, notes)
        _check_unmixed(rows, counters, ranks)
        summary = _summary(rows, counters, ranks, options, notes)
        summary["named_metrics"] |= _diverged(rows, [not_finite[id(row)] for row in rows])
        summaries.append((some[0][0], summary))
    return summaries


def _diverged(rows: list[dict[str, Any]], not_finite: list[dict[str, float]]) -> dict[str, float]:
    """The losses that ended as NaN. In a column with no empty cell, NaN may stand for one, as between evaluations."""
    finite = [row.get("named_metrics", {}) for row in rows]
    has_a_loss, found = any(map(metrics.is_loss, set().union(*finite))), {}
    for name in filter(metrics.is_loss, dict.fromkeys(itertools.chain.from_iterable(not_finite))):
        cells = "".join(
            "1" if name in one else "n" * (name in other) for one, other in zip(finite, not_finite, strict=True)
        )
        *gaps, end = cells.split("1")
        is_past_its_gaps = len(end) > max(map(len, gaps)) if gaps else not has_a_loss
        if end and (len(cells) < len(rows) or is_past_its_gaps):
            found[name] = math.nan
    return found


def _check_unmixed(rows: list[dict[str, Any]], counters: list[str], ranks: list[str]) -> None:
    """Where most steps give one metric under two labels, such as train and val, either could be the run's."""
    firsts: dict[tuple[float, ...], dict[str, Any]] = {}
    clashes = collections.defaultdict[str, list[tuple[str, str]]](list)
    for row in rows:
        first = firsts.setdefault(_position(row, [*counters, *ranks]), row)
        if first is row or not (_measured(first) & _measured(row)) - {*counters, *ranks}:
            continue
        earlier = _labels(first)
        for name, label in _labels(row).items():
            if earlier.get(name, label) != label and not _RANK.fullmatch(name):
                clashes[name].append((str(earlier[name]), str(label)))
    for name, pairs in clashes.items():
        [((one, other), times)] = collections.Counter(pairs).most_common(1)
        if times > max(len(firsts) / 2, 1):
            raise InvalidRowError(
                f"Its steps come twice, with {name!r} as {one[:40]!r} and as {other[:40]!r}. "
                "Keep the rows of one, or if they are two runs, call that column 'name'."
            )


def _measured(row: dict[str, Any]) -> set[str]:
    return {*(row.keys() & metrics.COLUMNS.values()), *row.get("named_metrics", ())}


def _find_counter(rows: list[dict[str, Any]]) -> None:
    """A column called `steps` or `batch` is a run's length or batch size, unless it counts the rows one by one."""
    counters = {"metrics_num_steps": "step"}
    # With no loss beside it, a batch of 1, 2, 3, ... is a sweep.
    if any(metrics.is_loss(name) for row in rows[:1] for name in row.get("named_metrics", ())):
        counters["workload_gbs"] = "batch_index"
    for field, name in counters.items():
        ones = sum(after.get(field) == before.get(field, math.nan) + 1 for before, after in itertools.pairwise(rows))
        if ones > max(len(rows) / 2, 3):
            for row in rows:
                if field in row:
                    row.setdefault("named_metrics", {})[name] = row.pop(field)


def _pop_not_finite(values: dict[str, Any]) -> dict[str, float]:
    named = values.get("named_metrics", {})
    odd = {
        name: named.pop(name)
        for name, value in list(named.items())
        if isinstance(value, float) and (math.isnan(value) or (math.isinf(value) and not metrics.is_loss(name)))
    }
    if odd and not named:
        del values["named_metrics"]
    return odd


def _last_attempt(rows: list[dict[str, Any]], counters: list[str], notes: list[str]) -> list[dict[str, Any]]:
    """A job that was launched again writes its steps under those of the attempt that died."""
    positions = [_position(row, counters) for row in rows]
    first = next((each for each in positions if each[-1] >= 0), None)
    for at in range(len(rows) - 1, steps.MIN_WARMUP_STEPS, -1):
        if first == positions[at] < positions[at - steps.MIN_WARMUP_STEPS] <= positions[at - 1]:
            notes.append("It starts again at its first step, so only its last attempt counts.")
            return rows[at:]
    return rows


def _labels(values: dict[str, Any]) -> dict[str, Any]:
    """A row's cells of text."""
    others = values.get("workload_others", "")
    try:
        return {str(name): label for name, label in dict(json.loads(others)).items()} if others else {}
    except (ValueError, TypeError, RecursionError):
        return {"name": others}


def _identity(values: dict[str, Any]) -> str:
    labels = _labels(values) | values.get("named_metrics", {})
    own = [each for each in labels.items() if _NAMES_A_RUN.fullmatch(each[0])]
    return repr([own, *map(values.get, _OF_A_RUN)])


def _position(values: dict[str, Any], counters: Sequence[str]) -> tuple[float, ...]:
    return tuple(values.get("named_metrics", {}).get(name, -1) for name in counters)


def _rises(runs: list[list[Record]], counters: Sequence[str], *, has_ranks: bool) -> bool:
    """A resumed run goes back now and then, and an evaluation or another rank may repeat a step."""
    moves = [
        (after > before) - (after < before)
        for rows in runs
        for before, after in itertools.pairwise(_position(values, counters) for _, values in rows)
    ]
    up, down = moves.count(1), moves.count(-1)
    # A table of runs that gives each one's last step or epoch has few values in that column, in no order.
    return up > 3 * down and (has_ranks or 3 * up >= len(moves)) and len(moves) >= len(runs)


def _is_speed(name: str, values: list[float]) -> bool:
    """A time that only ever rises is the time so far."""
    is_total = len(values) > 3 and all(before < after for before, after in itertools.pairwise(values))
    return bool(metrics.direction(name)) and not (metrics.grows_with_steps(name) or _SO_FAR.search(name) or is_total)


def _summary(
    rows: list[dict[str, Any]], counters: list[str], ranks: list[str], options: ReadOptions, notes: list[str]
) -> dict[str, Any]:
    """Speeds are medians after the warm-up. Anything else, such as the loss, is as it was last."""
    by_step: dict[tuple[float, ...], dict[str, Any]] = {}
    for row in rows:
        by_step.setdefault(_position(row, counters), {}).update(row.get("named_metrics", {}), **row)
    last = {name: value for row in rows for name, value in row.items()}
    named = {name: value for row in rows for name, value in row.get("named_metrics", {}).items()}
    last["named_metrics"] = named = {name: value for name, value in named.items() if name not in (*counters, *ranks)}
    if times := [row["start_time"] for row in rows if "start_time" in row]:
        last["start_time"] = min(times)

    after_warmup = list(by_step.values())[steps.warmup_of(len(by_step), options.warmup) :]
    timed = [row["metrics_step_time"] for row in by_step.values() if row.get("metrics_step_time")]
    steady = [row["metrics_step_time"] for row in after_warmup if row.get("metrics_step_time")]
    doubt = steps.doubt(steady, timed[: len(timed) - len(steady)]) if timed or not after_warmup else None
    speeds = [(last, column) for name, column in metrics.COLUMNS.items() if name != "e2e_time" and column in last]
    speeds += [
        (named, name) for name in named if _is_speed(name, [row[name] for row in by_step.values() if name in row])
    ]
    for holder, name in speeds:
        if (values := [row[name] for row in after_warmup if name in row]) and not doubt:
            holder[name] = statistics.median(values)
        else:
            del holder[name]
    if doubt and speeds:
        notes.append(doubt)
    # A table that has every tenth step, or a row for each epoch, does not tell how many steps there were.
    numbers = [position[-1] for position in by_step]
    if _STEP.fullmatch(counters[-1]) and all(b - a == 1 or b <= 1 for a, b in itertools.pairwise(numbers)):
        last.setdefault("metrics_num_steps", len(by_step))
    return last
