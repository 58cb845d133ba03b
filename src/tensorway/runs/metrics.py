"""A run's metrics by name, whether they have a column or not: their values, their direction and how they are shown."""

import functools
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

# The words that a name's direction is read from. Each pattern matches whole words of `_words`.
_UNIT = r"(?:[mun]?s|[mun]?secs?|(?:milli|micro|nano)?seconds?|minutes?|hours?)"
_COUNTED = r"(?:[a-z]+[a-rt-z]s|tok|token|it|iter|op|req|img|im|seq|msg|row|sample|[kmgtp]i?(?:b|bit|flop|op|tok))"
_STATISTIC = r"(?:median|mean|avg|min|max|p\d+)"
_RATE = rf"per {_UNIT}|{_COUNTED} (?:(?:/|per) (?:gpu|chip|device|node) /?|/) ?(?:{_UNIT}|min|h)"
_GAIN = r"mfu|throughput|goodput|bandwidth|accuracy|speedup|hit rate|[kmg]bps|qps|rps|fps|iops"
_LOSS = r"loss|perplexity|ppl"
_COST = rf"{_LOSS}|time|runtime|latency|duration|memory|errors?|ttft|tpot|itl|e2el"
# A unit of time at the end of "tok_s" or "ops_ms" may be what is left of a slash.
_TIME = rf"(?:{_STATISTIC}|step|wall|elapsed) {_UNIT}|{_UNIT} (?:per|/) \w+|[mun]s|(?:milli|micro|nano)?seconds"
_MAYBE_RATE = rf"(?:{_COUNTED}|/|rate|speed|tput|thr?pt|bw) (?:[mun]s|(?:milli|micro|nano)?second)"
# As in tokens_per_wall_time and samples_in_60_seconds, where the cost is what is divided by.
_OVER_A_COST = (
    rf"(?!(?:{_UNIT}|{_COST}) ){_COUNTED} (?:(?:per|in) .*|/ (?:\w+ )?(?:time|runtime|latency|memory|seconds))"
)
# With one of these, more may be better or worse whatever else the name says.
_DOUBT = (
    r"free|available|idle|saved|savings?|reduction|improvement|gain|drop|degradation|penalty|overhead|between|remaining"
    r"|budget|limit|target|timeout|scale|weight|coef|std|stddev|variance|delta|diff|ratio|utilization|efficiency|start"
    r"|end|hits|uptime|score|factor|inv|inverse|neg|negative|reciprocal|corrected|detected|supported|1 /"
)
_BAD_COUNT = (
    r"fail\w*|miss\w*|faults?|retries|retrans\w*|drop\w*|evictions?|timeouts|stalls|pauses|restarts|preemptions|ooms?"
    r"|crashes|aborts|rejections|collisions|conflicts|switches|interrupts|allocations|cost|price|dollars|usd|joules"
)
# Much that is counted by the minute or the hour is a cost, so there the name must tell of work.
_SLOW_RATE = r"(?:per|/) (?:minutes?|min|hours?|h)"
_WORK = (
    r"(?:tok|token|sample|example|seq|sequence|image|frame|req|request|query|querie|prompt|step|it|iter|iteration"
    r"|batch|batche|epoch|row|op|[kmgt]i?b)s?"
)


def metrics_of(run: Run) -> dict[str, float]:
    own = {name: value for name, column in COLUMNS.items() if (value := getattr(run, column)) is not None}
    return own | (run.named_metrics or {})


def value_of(run: Run, name: str) -> float | None:
    return getattr(run, COLUMNS[name]) if name in COLUMNS else (run.named_metrics or {}).get(name)


def named(names: Iterable[str] | None, known: Collection[str] = ()) -> list[str]:
    """Metrics as a user typed them. A column goes by any of its names, such as MFU, step-time or metrics_mfu.

    A name that is `known` as it stands means that metric, and not the column that it resembles.
    """
    by_column = {column: name for name, column in COLUMNS.items()}
    return [name if name in known else by_column.get(column_called(name) or "", name) for name in names or ()]


@functools.cache
def direction(name: str) -> Direction | None:
    """Which way is better, where the name leaves no doubt."""
    words = _words(name)

    def has(pattern: str) -> bool:
        return bool(re.search(rf"(?<!\S)(?:{pattern})(?!\S)", words))

    # The importer of pytest-benchmark puts this after a test's name, which may hold any word.
    if words.endswith(" median seconds"):
        return "lower"
    words = re.sub(r"\bmemory (?=bandwidth|throughput)|\bend to end\b|\b(?:cold|warm) start\b", "", words)
    if has(_DOUBT) or has(rf"{_WORK} to (?:\w+ )?accuracy") or (has(_SLOW_RATE) and not has(_WORK) and not has(_COST)):
        return None
    if has(_RATE) or has(_GAIN):
        return None if has(_COST) or has(_BAD_COUNT) or (has(_TIME) and not has(_RATE)) else "higher"
    is_cost = has(_COST) or (has(_TIME) and not has(_MAYBE_RATE))
    return "lower" if is_cost and not has(_OVER_A_COST) else None


def is_loss(name: str) -> bool:
    return direction(name) == "lower" and bool(re.search(rf"\b(?:{_LOSS})\b", _words(name)))


def grows_with_steps(name: str) -> bool:
    """Whether a longer run has another value, though nothing else changed."""
    is_quality = is_loss(name) or "accuracy" in _words(name)
    return not name.endswith(" median_seconds") and (is_quality or name.lower() in ("e2e_time", "runtime", "_runtime"))


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower().replace("/", " / ")
    return " ".join(re.findall(r"[^\W_]+|/", re.sub("[\xb5\u03bc]", "u", spaced)))


def better_or_worse(name: str, change: float) -> Literal["better", "worse"] | None:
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
