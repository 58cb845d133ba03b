"""Groups runs into series, and finds where each metric of a series changed level."""

from collections.abc import Iterable
from dataclasses import dataclass

from tensorway.runs import metrics
from tensorway.runs.changes import Change, find_changes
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


def main_metrics(series: list[Run]) -> list[str]:
    """Those of the newest successful run that has any."""
    return next(filter(None, (metrics.main_metrics(run) for run in reversed(series) if run.result_success)), [])


def tracks(series: list[Run], *, min_change: float, only: Iterable[str] = ()) -> list[Track]:
    counted = [(run, metrics.metrics_of(run)) for run in series if run.result_success and run.excluded is None]
    found = []
    for metric in only or dict.fromkeys(name for _, measured in reversed(counted) for name in measured):
        if runs := [run for run, measured in counted if metric in measured]:
            values = [measured[metric] for _, measured in counted if metric in measured]
            found.append(Track(metric, runs, values, find_changes(values, min_change=min_change)))
    return found
