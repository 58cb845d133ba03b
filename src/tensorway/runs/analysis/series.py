"""Groups runs into series, and finds where each metric of a series changed level."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tensorway.runs import metrics
from tensorway.runs.analysis.changes import MIN_LEVEL_POINTS, Change, find_changes
from tensorway.runs.schema import Run, series_of

# The part of its `benchmark_type` that a result of `vllm bench serve` lacks if no request completed.
_VLLM_LENGTHS = re.compile(r", about \d+ tokens in(, \d+ out)?")


@dataclass(frozen=True)
class Track:
    """One metric of one series: the successful, included runs that have it, oldest first."""

    metric: str
    runs: list[Run]
    values: list[float]
    changes: list[Change]


def group(runs: Iterable[Run]) -> list[list[Run]]:
    series: dict[object, list[Run]] = {}
    for run in runs:
        series.setdefault(series_of(run), []).append(run)
    return list(series.values())


def newest(runs: Iterable[Run]) -> list[Run]:
    """The newest included run of each series, from runs that come oldest first.

    A run that fails early may not show its batch or its lengths, and then no later run joins its series. It is left
    out once each series that it may belong to has run again, or one of them twice.
    """
    included = [run for run in runs if run.excluded is None]
    position = {run.run_id: at for at, run in enumerate(included)}
    groups = group(included)
    passed = [good for some in groups if (good := [run for run in some if run.result_success])]

    def is_made_good(failed: Run) -> bool:
        alike = (good for good in passed if _may_belong(failed, good[-1]))
        later = [sum(position[run.run_id] > position[failed.run_id] for run in good[-2:]) for good in alike]
        return bool(later) and (all(later) or 2 in later)

    return [some[-1] for some in groups if any(run.result_success for run in some) or not is_made_good(some[-1])]


def _may_belong(failed: Run, other: Run) -> bool:
    *fields, kind = series_of(failed)
    *others, other_kind = series_of(other)
    is_alike = all(not one or one == two for one, two in zip(fields, others, strict=True))
    return is_alike and kind in ("", other_kind, _VLLM_LENGTHS.sub("", other_kind))


def tracks(series: list[Run], *, min_change: float, only: Iterable[str] = ()) -> list[Track]:
    counted = [(run, metrics.metrics_of(run)) for run in series if run.result_success and run.excluded is None]
    found = []
    for metric in only or dict.fromkeys(name for _, measured in reversed(counted) for name in measured):
        if runs := [run for run, measured in counted if metric in measured]:
            values = [measured[metric] for _, measured in counted if metric in measured]
            found.append(Track(metric, runs, values, find_changes(values, min_change=min_change)))
    return found


def distinct_changes(some: Iterable[Track]) -> Iterator[tuple[Track, Change]]:
    """The columns all measure one speed, so a change that shows in several of them is given once, in the first."""
    seen: set[str] = set()
    for track in some:
        is_speed, near = track.metric in metrics.COLUMNS, MIN_LEVEL_POINTS // 2
        changes = [each for each in track.changes if not (is_speed and track.runs[each.index].run_id in seen)]
        yield from ((track, change) for change in changes)
        for change in changes if is_speed else ():
            seen.update(run.run_id for run in track.runs[change.index - near : change.index + near + 1])
