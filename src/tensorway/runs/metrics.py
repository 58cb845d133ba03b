"""A run's metrics by name, whether they have a column or not: their values, their direction and how they are shown."""

import re
from collections.abc import Collection, Iterable
from typing import Literal

from tensorway.errors import UsageError
from tensorway.runs.names import column_called
from tensorway.runs.schema import Run

Direction = Literal["higher", "lower"]

COLUMNS = {
    "mfu": "metrics_mfu",
    "step_time": "metrics_step_time",
    "tokens_per_second": "metrics_tokens_per_second",
    "tflops_per_second": "metrics_tflops_per_second",
    "e2e_time": "metrics_e2e_time",
}
LABELS = {
    "mfu": "MFU",
    "step_time": "step time",
    "tokens_per_second": "tokens/s",
    "tflops_per_second": "TFLOP/s a chip",
    "e2e_time": "total time",
}

_RATE = re.compile(r"\bper (s|sec|second)\b|\b(mfu|throughput|goodput|bandwidth|accuracy|speedup|hit rate|[gm]bps)\b")
_COST = re.compile(r"\b(time|(milli|micro|nano)?seconds|[mun]?s|latency|duration|loss|perplexity|memory|errors?)\b")


def metrics_of(run: Run) -> dict[str, float]:
    own = {name: value for name, column in COLUMNS.items() if (value := getattr(run, column)) is not None}
    return own | (run.named_metrics or {})


def named(names: Iterable[str] | None, known: Collection[str] = ()) -> list[str]:
    """Metrics as a user typed them. A column goes by any of its names, such as MFU, step-time or metrics_mfu.

    A name that is `known` as it stands means that metric, and not the column that it resembles.
    """
    by_column = {column: name for name, column in COLUMNS.items()}
    return [name if name in known else by_column.get(column_called(name) or "", name) for name in names or ()]


def main_metrics(run: Run) -> list[str]:
    """What is judged by default: one measure of speed, or else each metric whose direction is clear."""
    names = list(metrics_of(run))
    return [name for name in names if name in COLUMNS][:1] or [name for name in names if direction(name)] or names


def direction(name: str) -> Direction | None:
    """Which way is better, as far as the name tells."""
    words = re.sub(r"[\W_]+", " ", re.sub(r"/s(ec)?\b", " per s", name.lower()))
    return "higher" if _RATE.search(words) else "lower" if _COST.search(words) else None


def judge(name: str, change: float) -> Literal["better", "worse"] | None:
    if not change or not (better := direction(name)):
        return None
    return "better" if (change > 0) == (better == "higher") else "worse"


def relative_change(before: float, after: float) -> float:
    """From a level of zero, any move counts as 100%."""
    return (after - before) / (abs(before) or abs(after) or 1.0)


def label(name: str) -> str:
    return LABELS.get(name, name)


def show(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if name == "mfu":
        return f"{value:.2%}"
    number = f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return f"{number} s" if name in ("step_time", "e2e_time") else number


def parse_share(text: str, *, name: str) -> float:
    """Reads `3%` or `0.03`. A bare 3 is refused: it would mean 300%."""
    match = re.fullmatch(r"(\d{1,6}(?:[.,]\d*)?|[.,]\d+) ?(%?)", text.strip())
    number = float(match[1].replace(",", ".")) if match else 1
    if not match or (number >= 1 and not match[2]):
        raise UsageError(f"{name} is {text!r}. Write it as a percentage, like 3%, or as a fraction, like 0.03.")
    return number / 100 if match[2] else number
