"""What `check` found, as a comment for a pull request."""

import re
from collections.abc import Sequence

from tensorway.runs import metrics
from tensorway.runs.analysis.check import MetricCheck, RunCheck
from tensorway.runs.text import count, describe_series, plain, short_commit

# GitHub takes 65,536 characters in a comment.
MAX_CHARACTERS = 60_000

_TITLES = {
    "failed": "A run failed",
    "regression": "Performance regressed",
    "not_judged": "Not judged",
    "too_little_history": "Too little history to judge",
    "ok": "No regression",
}
_ORDER = list(_TITLES)


def summary(checks: Sequence[RunCheck], verdict: str) -> str:
    """The worst comes first, so that a long summary loses only what passed."""
    lines = [f"### {_TITLES[verdict]}"]
    for check in sorted(checks, key=lambda each: _ORDER.index(each.verdict)):
        run = check.run
        commit = f" at {_code(short_commit(run.git_commit))}" if run.git_commit else ""
        lines += ["", f"{_code(describe_series(run))}, run {_code(run.run_id)}{commit}"]
        if check.metrics:
            lines += ["", "| Metric | This run | Baseline | Change | Verdict |", "|---|--:|--:|--:|---|"]
            lines += map(_row, sorted(check.metrics, key=lambda each: _ORDER.index(each.verdict)))
        for sentence in check.advice:
            lines += ["", _code(sentence)]
    text = "\n".join(lines)
    if len(text) > MAX_CHARACTERS:
        text = text[:MAX_CHARACTERS].rpartition("\n")[0] + "\n\nThe rest is left out; `check --json` gives it all."
    return text


def _row(check: MetricCheck) -> str:
    verdict = f"too little history ({count(check.history, 'run')})" if check.verdict != "ok" else "ok"
    if slow := check.first_slow:
        commit = f" at {_code(short_commit(slow.git_commit))}" if slow.git_commit else ""
        verdict = "**worse**" + (f" since {_code(slow.run_id)}{commit}" if slow.run_id != check.run_id else "")
    cells = [
        metrics.LABELS.get(check.metric) or _code(check.metric),
        *(metrics.show(check.metric, each) for each in (check.value, check.baseline)),
        "-" if check.change is None else f"{check.change:+.1%}",
        verdict,
    ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _code(text: str) -> str:
    """Only in a code span can users' text neither make markup nor mention a person or an issue."""
    text = plain(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
