"""Groups runs into series, and finds where each metric of a series changed level."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tensorway.runs import metrics
from tensorway.runs.analysis.changes import MIN_LEVEL_POINTS, Change, find_changes
from tensorway.runs.schema import Run, series_of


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
