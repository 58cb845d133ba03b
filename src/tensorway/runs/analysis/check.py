"""Answers "is this run worse than those before it?", for `check` and for the report alike.

Each metric meets two tests. The first compares the run with the recent ones, and sees a sudden drop at once. The
second compares the series' present level with its best, and sees a drop that came slowly or has lasted.
"""

import dataclasses
import itertools
import shlex
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tensorway.errors import UsageError
from tensorway.runs import metrics
from tensorway.runs.analysis.changes import LEVEL_POINTS, MIN_CHANGE, MIN_LEVEL_POINTS, Change, find_changes
from tensorway.runs.analysis.noise import JUMP_SIGMAS, deviation_of
from tensorway.runs.schema import Run
from tensorway.runs.text import count, describe_series, plain, short_commit
from tensorway.runs.unknown import did_you_mean

SEARCH_RUNS = 200
BASELINE_RUNS = 20
NOISE_SIGMAS = 3
# More, because the best spell of many is compared.
WANDER_SIGMAS = 5
DEFAULT_DROP = 0.03

Outcome = Literal["failed", "regression", "not_judged", "too_little_history", "ok"]


@dataclass(frozen=True, kw_only=True)
class Criteria:
    names: Sequence[str] = ()
    """The metrics to judge. By default, each one whose direction is known."""
    max_drop: float | None = None
    """By default 3%, or the series' noise if that is more."""
    min_history: int = 3
    better: metrics.Direction | None = None


@dataclass(frozen=True, kw_only=True)
class MetricCheck:
    verdict: Outcome
    run_id: str
    metric: str
    value: float
    history: int
    baseline: float | None = None
    change: float | None = None
    noise: float | None = None
    """The share of the baseline by which the earlier runs scatter: three standard deviations."""
    first_slow: Run | None = None
    explanation: str


@dataclass(frozen=True)
class RunCheck:
    run: Run
    verdict: Outcome
    metrics: list[MetricCheck]
    moved: dict[str, float]
    """The change of each metric that moved, but whose name does not tell which way is better."""
    advice: list[str]
    """Why the run was not judged, or not wholly; and what to do."""


def check_run(run: Run, earlier: list[Run], criteria: Criteria) -> RunCheck:
    """`earlier` holds the successful, included runs of its series before it, oldest first."""
    run_id, measured = plain(run.run_id), metrics.metrics_of(run)
    if not run.result_success:
        cause = f" ({plain(run.result_error[:200])})" if run.result_error else ""
        return RunCheck(run, "failed", [], {}, [f"The run {run_id} failed{cause}, so its figures are not judged."])
    chosen = metrics.named(criteria.names, measured)
    for name in chosen:
        if name not in measured:
            raise UsageError(
                f"The run {run.run_id!r} has no metric {name!r}.{did_you_mean(name, measured)} "
                f"It has: {plain(', '.join(measured)) or 'none'}."
            )
        if not (criteria.better or metrics.direction(name)):
            raise UsageError(f"The name {name!r} does not tell which way is better. Pass --better higher or lower.")

    checks: list[MetricCheck] = []
    moved: dict[str, float] = {}
    has_a_speed = any(metrics.direction(name) and not metrics.grows_with_steps(name) for name in measured)
    for name in chosen or measured:
        by_steps = not chosen and has_a_speed and metrics.grows_with_steps(name)
        alike = [each for each in earlier if not by_steps or each.metrics_num_steps == run.metrics_num_steps]
        history = _History(run, alike, name, criteria, accepted=_accepted(run, earlier))
        if better := (criteria.better if chosen else None) or metrics.direction(name) or criteria.better:
            checks.append(history.check(better))
        else:
            both = history.check("higher"), history.check("lower")
            if any(each.verdict == "regression" for each in both):
                moved[name] = next(each.change or 0.0 for each in both if each.first_slow)

    # Among the default metrics, a new one must not hide what the others say.
    order: list[Outcome] = (
        ["regression", "too_little_history", "ok"] if chosen else ["regression", "ok", "too_little_history"]
    )
    verdict = next((word for word in order if any(each.verdict == word for each in checks)), None) or "not_judged"
    advice = [
        plain(
            f"Not judged: {name} of {run_id} moved by {change:+.1%}, and its name does not tell which way is better. "
            f"Pass --metric {shlex.quote(name)} with --better higher or lower."
        )
        for name, change in moved.items()
    ]
    if not checks and not moved:
        advice.append(
            f"No name among {plain(', '.join(measured))} tells which way is better. Pass --better higher or lower."
            if measured
            else f"The run {run_id} has no metric."
        )
    return RunCheck(run, verdict, checks, moved, advice)


def _accepted(run: Run, earlier: list[Run]) -> set[str] | None:
    """The ids from the newest accepted run on, or None if no run was accepted."""
    runs = [*earlier, run]
    start = max((at for at, each in enumerate(runs) if each.accepted is not None), default=None)
    return None if start is None else {each.run_id for each in runs[start:]}


class _History:
    """One metric of a run, and of those that it is compared with."""

    def __init__(
        self, run: Run, earlier: list[Run], metric: str, criteria: Criteria, *, accepted: set[str] | None
    ) -> None:
        self.run, self.metric, self.criteria, self.is_accepted = run, metric, criteria, accepted is not None
        self.value = metrics.value_of(run, metric) or 0.0
        found = [(each, value) for each in earlier if (value := metrics.value_of(each, metric)) is not None]
        self.all_values = [value for _, value in found]
        self.runs = [each for each, _ in found if accepted is None or each.run_id in accepted]
        self.values = self.all_values[len(found) - len(self.runs) :]
        self.changes = find_changes(self.values)

    def check(self, better: metrics.Direction) -> MetricCheck:
        self.sign = -1 if better == "higher" else 1
        name, run_id = plain(metrics.label(self.metric)), plain(self.run.run_id)
        subject = f"{name} of {run_id} is {metrics.show(self.metric, self.value)}"
        result = MetricCheck(
            verdict="ok",
            run_id=self.run.run_id,
            metric=self.metric,
            value=self.value,
            history=len(self.values),
            explanation=f"OK: {subject}, which was accepted as the new level.",
        )
        if self.run.accepted is not None:
            return result
        if len(self.values) < (needed := 1 if self.is_accepted else self.criteria.min_history):
            explanation = (
                f"Too little history: {run_id} has {count(len(self.values), 'earlier successful run')} with {name} "
                f"of {describe_series(self.run)}, and a verdict needs {needed}."
            )
            return dataclasses.replace(result, verdict="too_little_history", explanation=explanation)

        # Runs from before the level last moved say nothing about the level now.
        start = self.changes[-1].index if self.changes else 0
        recent = self.values[start:][-BASELINE_RUNS:]
        baseline, basis = statistics.median(recent), f"the median of {count(len(recent), 'earlier run')}"
        if self.changes and len(recent) < BASELINE_RUNS:
            basis += " since the level last changed"
        # The few runs since an accepted one cannot show the noise.
        noise = self._noise(recent if len(recent) >= MIN_LEVEL_POINTS else self.all_values[-BASELINE_RUNS:], baseline)
        if len(self.values) >= 3 * BASELINE_RUNS:  # Fewer runs show spells by chance, which would hide a sudden drop.
            noise = max(noise, NOISE_SIGMAS * self._wander(baseline))
        allowed = DEFAULT_DROP if self.criteria.max_drop is None else self.criteria.max_drop
        limit = max(allowed, noise) if self.criteria.max_drop is None else allowed
        first_slow = None
        if self._drop(baseline, self.value) > limit:
            first_slow = self._first_beyond(baseline, limit)
        elif lost := self._lost_level(max(allowed, noise)):
            baseline, first_slow = lost
            basis = "the level that the series had reached before"

        drop, percent = self._drop(baseline, self.value), f"{100 * allowed:g}%"
        how = f"{abs(drop):.1%} {'worse' if drop > 0 else 'better'} than" if abs(drop) >= 0.0005 else "level with"
        if drop <= allowed:
            why = f"{percent} worse is allowed."
        elif drop > noise:
            why = f"that is beyond both the allowed {percent} and their noise of {noise:.1%}."
        elif first_slow:
            why = f"that is beyond the allowed {percent}, though within their noise of {noise:.1%}."
        else:
            why = f"that is within their noise of {noise:.1%}. It would fail check --max-drop {percent}."
        if first_slow and first_slow is not self.run:
            commit = f", at commit {short_commit(first_slow.git_commit)}" if first_slow.git_commit else ""
            why += plain(f" The first slow run was {first_slow.run_id}{commit}.")
        word = "Regression" if first_slow else "OK"
        return dataclasses.replace(
            result,
            verdict="regression" if first_slow else "ok",
            history=len(recent),
            baseline=baseline,
            change=metrics.relative_change(baseline, self.value),
            noise=noise,
            first_slow=first_slow,
            explanation=f"{word}: {subject}, {how} {metrics.show(self.metric, baseline)}, {basis}; {why}",
        )

    def _lost_level(self, limit: float) -> tuple[float, Run] | None:
        """A level that both this run and the last few fall short of, and the run where it was lost."""
        values = self.values
        if len(values) < MIN_LEVEL_POINTS:
            return None
        width = min(max(len(values) // 4, MIN_LEVEL_POINTS), LEVEL_POINTS)
        levels = (statistics.median(values[at : at + width]) for at in range(len(values) - width + 1))
        best = min(levels, key=lambda level: self.sign * level)
        now = statistics.median([*values, self.value][-MIN_LEVEL_POINTS:])
        limit = max(limit, self._noise(values, best), WANDER_SIGMAS * self._wander(best))

        def is_lost(level: float) -> bool:
            return min(self._drop(level, now), self._drop(level, self.value)) > limit

        # A step names the run to blame, and its level was not picked for being the luckiest of many.
        def is_to_blame(change: Change) -> bool:
            return is_lost(change.before) and self._drop(change.before, change.after) > self._drop(best, now) / 4

        if not is_lost(best):
            return None
        since = itertools.takewhile(lambda each: self._drop(best, each.after) > MIN_CHANGE, reversed(self.changes))
        if steps := list(filter(is_to_blame, since)):
            return steps[-1].before, self.runs[steps[-1].index]
        return best, self._first_beyond(best, limit)

    def _wander(self, level: float) -> float:
        """The standard deviation between its good and bad spells, if the series has such spells.

        A series that wanders moves both ways. Steps and drift go one way, so the lesser way counts.
        """
        values, lag = self.values, MIN_LEVEL_POINTS
        if len(values) < BASELINE_RUNS:
            return 0.0
        gains = [self.sign * (before - after) for before, after in zip(values, values[lag:], strict=False)]
        low, _, high = statistics.quantiles(gains)
        deviation = min(high, -low) / JUMP_SIGMAS / (abs(level) or abs(self.value) or 1)
        return deviation if NOISE_SIGMAS * deviation > 1.3 * self._noise(values, level) else 0.0

    def _first_beyond(self, level: float, limit: float) -> Run:
        """The start of the unbroken row of slow runs that ends in this one."""
        slow = list(itertools.takewhile(lambda value: self._drop(level, value) > limit, reversed(self.values)))
        return self.runs[-len(slow)] if slow else self.run

    def _drop(self, level: float, value: float) -> float:
        return round(self.sign * metrics.relative_change(level, value), 12)

    def _noise(self, values: list[float], level: float) -> float:
        return NOISE_SIGMAS * deviation_of(values) / (abs(level) or abs(self.value) or 1)
