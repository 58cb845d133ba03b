"""Sums up a log's steps: warm-up dropped, a repeated step counted once, and medians rather than means."""

import hashlib
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorway.runs.ingest.parsed import ParsedRun
from tensorway.runs.ingest.source import Source
from tensorway.runs.text import count

MAX_KEPT_STEPS = 100_000
MAX_CHIPS = 10**9
MAX_TFLOPS_A_CHIP = 100_000
"""Over twenty times the fastest peak that is built in."""
MIN_WARMUP_STEPS, MAX_WARMUP_STEPS = 2, 5
AGREEMENT = 1.5
"""Steps within this factor of their median agree with it."""


def warmup_of(total: int, asked: int | None) -> int:
    return min(max(total // 2, MIN_WARMUP_STEPS), MAX_WARMUP_STEPS) if asked is None else asked


def doubt(steady: Sequence[float], warmup: Sequence[float]) -> str | None:
    """Why the median of these seconds is not a step's time. A job that only queues a step reports it as instant."""
    if not steady:
        return "It gives no speed, since no step comes after the warm-up. Lower --warmup."
    middle = statistics.median(steady)
    if 2 * sum(middle / AGREEMENT <= each <= middle * AGREEMENT for each in steady) <= len(steady):
        return f"It gives no speed, since its steps disagree: they take from {min(steady):g} to {max(steady):g} s."
    # A lone step has only the warm-up to speak for it, where queued steps are the quickest.
    if len(steady) == 1 and warmup and not min(warmup) / 3 <= middle <= max(warmup) * 3:
        return f"It gives no speed, since its only step after the warm-up, of {middle:g} s, is unlike all before."
    if len(steady) == 2 and warmup and middle < min(warmup) / 100:
        return f"It gives no speed, since its two steps after the warm-up, of {middle:g} s, may only have been queued."
    return None


class Step(NamedTuple):
    seconds: float
    tflops_per_chip_second: float | None
    tokens_per_chip_second: float | None
    tokens: float | None


class Steps:
    """Keeps every step up to MAX_KEPT_STEPS, and past that an even sample, chosen by the step's number alone."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.loss: float | None = None
        self.notes: list[str] = []
        self._kept: dict[int, Step] = {}
        self._share = 1 << 32
        self._first: int | None = None
        self._last = 0
        self._untimed: tuple[int, Source, int, float] | None = None

    def wants(self, number: int, seconds: float, source: Source, line: int) -> bool:
        """Counts a step, and tells whether to `keep` it; most steps of a huge log need not be parsed further."""
        # Several hosts may print each step, a little out of turn.
        if number == self._first and self._last > number + MIN_WARMUP_STEPS:
            self.notes = [f"It starts again at step {number}, so only its last attempt counts."]
            self._kept, self._share, self._last, self._untimed = {}, 1 << 32, number, None
        if self._first is None or number < self._first:
            self._first = number
        if number > self._last:
            self._last = number
        if not 0 < seconds < math.inf:
            if self._untimed is None or number > self._untimed[0]:
                self._untimed = number, source, line, seconds
            return False
        return _scatter(number) < self._share

    def keep(self, number: int, step: Step) -> None:
        self._kept[number] = step
        if len(self._kept) > MAX_KEPT_STEPS:
            self._share //= 2
            self._kept = {key: each for key, each in self._kept.items() if _scatter(key) < self._share}

    def summary(self, warmup: int | None) -> ParsedRun:
        if self._first is None:
            raise self.source.error(None, "It has no training steps.")
        total = self._last - self._first + 1
        warmup = warmup_of(total, warmup)
        if self._untimed and self._untimed[0] >= self._first + warmup:
            number, source, line, took = self._untimed
            raise source.error(line, f"Step {number} took {took} seconds, which cannot be. Remove the line.")
        ordered = sorted(self._kept.items())
        steady = [step for number, step in ordered if number >= self._first + warmup]
        if not steady:
            problem = f"It has {count(total, 'step')}, and none after the {warmup} of warm-up. Lower --warmup."
            raise self.source.error(None, problem)

        seconds, tflops, rate, tokens = (_median(column) for column in zip(*steady, strict=True))
        before = [step.seconds for _, step in ordered[: len(ordered) - len(steady)]]
        reason = doubt([step.seconds for step in steady], before)
        if not reason and tflops and tflops > MAX_TFLOPS_A_CHIP:
            reason = f"It gives no speed, since no chip reaches {tflops:,.0f} TFLOP/s: its steps were only queued."
        if reason:
            self.notes.append(reason)
        values: dict[str, Any] = {
            "metrics_step_time": seconds,
            "metrics_tflops_per_second": tflops,
            "metrics_num_steps": total,
        }
        if self.loss is not None:
            values["named_metrics"] = {"loss": self.loss}
        # With padding the count varies, and falls short of what the rate counts.
        if reason:
            values |= {"metrics_step_time": None, "metrics_tflops_per_second": None}
            # The slowest step has the most digits.
            seconds, _, rate, _ = max(steady, key=lambda step: step.seconds)
        if seconds and rate and tokens and all(step.tokens == tokens for step in steady):
            chips = tokens / rate / seconds
            if 0 < chips < MAX_CHIPS and abs(chips - round(chips)) < min(0.01 * chips, 0.25):
                values["hardware_num_chips"] = round(chips)
        fingerprint = hashlib.sha256(repr((self._first, self._last, ordered)).encode()).hexdigest()
        return ParsedRun(self.source, values, self.notes, fingerprint, None if reason else rate, tokens)


def _scatter(number: int) -> int:
    """Fibonacci hashing: unlike every nth step, it does not fall in with checkpoints or the logging period."""
    return number * 0x9E3779B1 & 0xFFFFFFFF


def _median(values: tuple[float | None, ...]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.median(finite) if finite else None
