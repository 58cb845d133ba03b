"""One HTML file that holds its data, its scripts and the chart library (uPlot, in assets/ with its notice)."""

import base64
import collections
import hashlib
import html
import itertools
import json
import string
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import resources
from typing import Any

from tensorway.runs import metrics, text
from tensorway.runs.analysis import series
from tensorway.runs.analysis.changes import LEVEL_POINTS, Change
from tensorway.runs.analysis.check import MetricCheck, RunCheck
from tensorway.runs.schema import RUNS, Run, series_of, time_of

# A page is passed around, so the environment stays out of it.
COLUMNS = [name for name in RUNS.columns if name != "configs_env"]
MAX_TEXT_CHARACTERS = 1000

_NOT_SETTINGS = {"run_id", "named_metrics", "result_success", "result_error", "excluded", "accepted", "git_commit"}
_SETTINGS = [name for name in COLUMNS if name not in {*_NOT_SETTINGS, *metrics.COLUMNS.values(), "update_timestamp"}]


def shortened(run: Run) -> Run:
    """A run may carry megabytes of configuration, and a page has many runs."""
    for name, value in RUNS.values(run).items():
        if isinstance(value, str) and len(value) > MAX_TEXT_CHARACTERS:
            setattr(run, name, f"{value[:MAX_TEXT_CHARACTERS]}\u2026")
    return run


def render(runs: list[Run], checks: Sequence[RunCheck], *, title: str, min_change: float, is_filtered: bool) -> str:
    """`runs` are oldest first, and `checks` has what `check` says of the newest included run of each series."""
    groups, check_of = series.group(runs), {series_of(each.run): each for each in checks}
    # Series lead with the same metric where they can, so that one slowdown does not read two ways.
    common = collections.Counter(name for some in groups for name in metrics.metrics_of(some[-1]))
    order = [*sorted(metrics.COLUMNS, key=lambda name: (name == "e2e_time", -common[name])), *common]
    rank = {name: at for at, name in enumerate(dict.fromkeys(order))}
    settings: dict[tuple[str, str], int] = {}
    data = {
        "made": datetime.now(UTC).timestamp(),
        "isFiltered": is_filtered,
        "minChange": min_change,
        "levelPoints": LEVEL_POINTS,
        "labels": list(metrics.LABELS.items()),
        "metrics": list(rank),
        "series": [_series(some, check_of.get(series_of(some[0])), min_change, rank, settings) for some in groups],
        "settings": list(settings),
    }
    script = f"/*\n{_asset('uPlot.notice.txt')}*/\n" + "\n".join(
        map(_asset, ["uPlot.iife.min.js", "format.js", "chart.js", "table.js", "report.js"])
    )
    return string.Template(_asset("page.html")).substitute(
        title=html.escape(text.plain(title)),
        style=_asset("uPlot.min.css") + _asset("report.css"),
        # With no "<" in it, no text of a user's can end the element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (resources.files("tensorway.runs.report") / "assets" / name).read_text(encoding="utf-8")


def _series(
    runs: list[Run],
    check: RunCheck | None,
    min_change: float,
    rank: dict[str, int],
    settings: dict[tuple[str, str], int],
) -> dict[str, Any]:
    positions = {run.run_id: position for position, run in enumerate(runs)}
    tracks = sorted(series.tracks(runs, min_change=min_change), key=lambda each: rank.get(each.metric, len(rank)))
    checked = {each.metric: each for each in check.metrics} if check else {}
    included = (run for run in reversed(runs) if run.excluded is None)
    return {
        "name": text.series_name(runs[0]),
        "ids": [runs[0].model_id, runs[0].hardware_id],
        "details": text.series_details(runs[-1]),
        "verdict": check and check.verdict,
        "failures": sum(1 for _ in itertools.takewhile(lambda run: not run.result_success, included)),
        "newest": check and positions[check.run.run_id],
        "findings": _findings(tracks, check) if check else [],
        "runs": [_run(run, settings) for run in runs],
        "tracks": [
            {
                "metric": track.metric,
                "better": metrics.direction(track.metric),
                "runs": [positions[run.run_id] for run in track.runs],
                "values": track.values,
                "changes": [
                    {**vars(change), "size": change.size, "verdict": metrics.better_or_worse(track.metric, change.size)}
                    for change in track.changes
                ],
                "newest": (found := checked.get(track.metric)) and {**vars(found), "first_slow": None},
            }
            for track in tracks
        ],
    }


def _findings(tracks: list[series.Track], check: RunCheck) -> list[dict[str, Any]]:
    """What fails `check` comes first. Then, of each other metric, a last change that was not for the better."""
    failing = {each.metric: each for each in check.metrics if each.first_slow}
    found, told = [], set()
    for track in sorted(tracks, key=lambda each: each.metric not in failing):
        # The speed columns all measure one thing.
        subject = "speed" if track.metric in metrics.COLUMNS else (track.metric,)
        last = track.changes[-1] if track.changes else None
        if subject in told:
            continue
        if track.metric in failing:
            found.append(_regression(track, failing[track.metric]))
        elif track.metric in check.moved:
            found.append({"metric": track.metric, "size": check.moved[track.metric], **_blame(check.run)})
        elif last and metrics.better_or_worse(track.metric, last.size) != "better":
            found.append(_step(track, last))
        else:
            continue
        told.add(subject)
    return found


def _regression(track: series.Track, check: MetricCheck) -> dict[str, Any]:
    assert check.first_slow
    start = next((at for at, run in enumerate(track.runs) if run.run_id == check.first_slow.run_id), 0)
    steps = [_step(track, each) for each in track.changes if each.index >= start]
    if len(steps) == 1 and steps[0]["run"] == check.first_slow.run_id and abs(steps[0]["size"] - check.change) < 0.02:
        return steps[0] | {"fails": True}
    whole = {"metric": track.metric, "size": check.change, "verdict": "worse", **_blame(check.first_slow)}
    return whole | {"fails": True, "steps": steps if len(steps) > 1 else []}


def _step(track: series.Track, change: Change) -> dict[str, Any]:
    verdict = metrics.better_or_worse(track.metric, change.size)
    return {"metric": track.metric, "size": change.size, "verdict": verdict, **_blame(track.runs[change.index])}


def _blame(run: Run) -> dict[str, Any]:
    return {"run": run.run_id, "commit": text.short_commit(run.git_commit), "time": time_of(run).timestamp()}


def _run(run: Run, settings: dict[tuple[str, str], int]) -> dict[str, Any]:
    """Most settings are those of many runs, so each stands in the page once, and a run has its number."""
    own = ((name, str(value)) for name in _SETTINGS if (value := getattr(run, name)) not in (None, ""))
    values = {
        "fullCommit": run.git_commit,
        "commit": text.short_commit(run.git_commit),
        "experiment": run.experiment_id,
        "state": text.state(run) or ("" if run.accepted is None else "accepted"),
        "error": run.result_error,
        "excluded": run.excluded,
        "accepted": run.accepted,
    }
    return {
        "id": run.run_id,
        "time": time_of(run).timestamp(),
        "metrics": list(metrics.metrics_of(run).items()),
        "settings": [settings.setdefault(each, len(settings)) for each in own],
        **{name: value for name, value in values.items() if value},
    }
