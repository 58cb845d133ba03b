"""One HTML file that holds its data, its scripts and the chart library (uPlot, in assets/ with its notice)."""

import base64
import hashlib
import html
import json
import string
from datetime import UTC, datetime
from importlib import resources
from typing import Any

from tensorway.runs import metrics, series, text, verdict
from tensorway.runs.changes import LEVEL_POINTS, MIN_LEVEL_POINTS
from tensorway.runs.schema import Run, time_of


def render(runs: list[Run], *, title: str, min_change: float) -> str:
    """`runs` are oldest first."""
    data = {
        "made": datetime.now(UTC).timestamp(),
        "minChange": min_change,
        "levelPoints": LEVEL_POINTS,
        "minRuns": 2 * MIN_LEVEL_POINTS,
        "labels": list(metrics.LABELS.items()),
        "series": [_series(each, min_change) for each in series.group(runs)],
    }
    script = f"/*\n{_asset('uPlot.notice.txt')}*/\n{_asset('uPlot.iife.min.js')}\n{_asset('report.js')}"
    return string.Template(_asset("page.html")).substitute(
        title=html.escape(text.plain(title)),
        style=_asset("uPlot.min.css") + _asset("report.css"),
        # With no "<" in it, no text of a user's can end the element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (resources.files(__name__) / "assets" / name).read_text(encoding="utf-8")


def _series(runs: list[Run], min_change: float) -> dict[str, Any]:
    positions = {run.run_id: position for position, run in enumerate(runs)}
    main = series.main_metrics(runs)
    tracks = sorted(series.tracks(runs, min_change=min_change), key=lambda track: track.metric not in main)
    return {
        "name": text.series_name(runs[0]),
        "chips": runs[0].hardware_num_chips,
        "details": text.series_details(runs[-1]),
        "runs": [
            {
                "id": run.run_id,
                "time": time_of(run).timestamp(),
                "commit": run.git_commit or "",
                "experiment": run.experiment_id or "",
                "state": text.state(run),
                "reason": run.excluded or "",
                "metrics": list(metrics.metrics_of(run).items()),
            }
            for run in runs
        ],
        "tracks": [
            {
                "metric": track.metric,
                "main": track.metric in main,
                "better": metrics.direction(track.metric),
                "runs": [positions[run.run_id] for run in track.runs],
                "values": track.values,
                "changes": [
                    {**vars(change), "size": change.size, "verdict": metrics.judge(track.metric, change.size)}
                    for change in track.changes
                ],
                "newest": _newest(track),
            }
            for track in tracks
        ],
    }


def _newest(track: series.Track) -> dict[str, Any] | None:
    """What `check` says of the newest run, with its defaults."""
    if metrics.direction(track.metric) is None:
        return None
    found = verdict.check(track.runs[-1], track.runs[-1 - verdict.SEARCH_RUNS : -1], track.metric)
    return {
        "verdict": found.verdict,
        "baseline": found.baseline,
        "history": found.history,
        "change": found.change,
        "explanation": found.explanation,
    }
