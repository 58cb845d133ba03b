"""Answers "is this run worse than those before it?", in a word for CI and a sentence for people."""

import itertools
import statistics
from dataclasses import dataclass
from typing import Literal

from tensorway.errors import UsageError
from tensorway.runs import metrics
from tensorway.runs.changes import find_changes
from tensorway.runs.schema import Run
from tensorway.runs.text import count, describe_series, plain
from tensorway.runs.unknown import did_you_mean

# How far back a metric is sought, since not every run need have it.
SEARCH_RUNS = 200
BASELINE_RUNS = 20
NOISE_SIGMAS = 3
DEFAULT_DROP = 0.03


@dataclass(frozen=True, kw_only=True)
class Verdict:
    verdict: Literal["ok", "regression", "too_little_history"]
    run_id: str
    metric: str
    value: float
    history: int
    baseline: float | None = None
    change: float | None = None
    noise: float | None = None
    """The share of the baseline by which the earlier runs scatter: three standard deviations."""
    explanation: str


def check(
    run: Run,
    earlier: list[Run],
    metric: str,
    *,
    max_drop: float | None = None,
    min_history: int = 3,
    better: metrics.Direction | None = None,
) -> Verdict:
    """A regression is worse than the baseline by more than `max_drop`: by default 3%, or its noise if that is more."""
    measured = metrics.metrics_of(run)
    if metric not in measured:
        raise UsageError(
            f"The run {run.run_id!r} has no metric {metric!r}.{did_you_mean(metric, measured)} "
            f"It has: {plain(', '.join(measured)) or 'none'}."
        )
    better = better or metrics.direction(metric)
    if better is None:
        raise UsageError(f"The name {metric!r} does not tell which way is better. Pass --better higher or lower.")
    value, name, run_id = measured[metric], plain(metrics.label(metric)), plain(run.run_id)
    history = [each for other in earlier if (each := metrics.metrics_of(other).get(metric)) is not None]
    if len(history) < min_history:
        explanation = (
            f"Too little history: {run_id} has {count(len(history), 'earlier successful run')} with {name} "
            f"of {describe_series(run)}, and a verdict needs {min_history}."
        )
        return Verdict(
            verdict="too_little_history",
            run_id=run.run_id,
            metric=metric,
            value=value,
            history=len(history),
            explanation=explanation,
        )

    # Runs from before the level last moved say nothing about the level now.
    changes = find_changes(history)
    start = changes[-1].index if changes else 0
    recent = history[start:][-BASELINE_RUNS:]
    baseline = statistics.median(recent)
    change = metrics.relative_change(baseline, value)
    drop = round(-change if better == "higher" else change, 12)
    noise = NOISE_SIGMAS * _deviation(recent) / (abs(baseline) or abs(value) or 1)
    allowed = DEFAULT_DROP if max_drop is None else max_drop
    regressed = drop > allowed and (max_drop is not None or drop > noise)

    how = f"{abs(drop):.1%} {'worse' if drop > 0 else 'better'} than" if abs(drop) >= 0.0005 else "level with"
    since = " since the level last changed" if start > len(history) - BASELINE_RUNS and changes else ""
    explanation = (
        f"{'Regression' if regressed else 'OK'}: {name} of {run_id} is {metrics.show(metric, value)}, {how} "
        f"{metrics.show(metric, baseline)}, the median of {count(len(recent), 'earlier run')}{since}"
    )
    limit = f"{100 * allowed:g}%"
    if drop <= allowed:
        explanation += f"; {limit} worse is allowed."
    elif drop > noise:
        explanation += f"; that is beyond both the allowed {limit} and their noise of {noise:.1%}."
    elif regressed:
        explanation += f"; that is beyond the allowed {limit}, though within their noise of {noise:.1%}."
    else:
        explanation += f"; that is within their noise of {noise:.1%}. It would fail check --max-drop {limit}."
    return Verdict(
        verdict="regression" if regressed else "ok",
        run_id=run.run_id,
        metric=metric,
        value=value,
        history=len(recent),
        baseline=baseline,
        change=change,
        noise=noise,
        explanation=explanation,
    )


def _deviation(values: list[float]) -> float:
    """The lower of two robust estimates: a fresh step inflates the first, and a few spikes the second."""
    if len(values) < 2:
        return 0.0
    middle = statistics.median(values)
    spread = statistics.median(abs(value - middle) for value in values) / 0.6745
    jumps = statistics.median(abs(after - before) for before, after in itertools.pairwise(values)) / 0.9539
    return min(spread, jumps)
