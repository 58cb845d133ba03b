"""Sums up a log's steps: warm-up dropped, a repeated step counted once, and medians rather than means."""

import hashlib
import math
import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorway.runs.importers.files import Source
from tensorway.runs.text import count

MAX_KEPT_STEPS = 100_000
MAX_CHIPS = 10**9
MIN_WARMUP_STEPS, MAX_WARMUP_STEPS = 2, 5


@dataclass
class LoggedRun:
    """What a log says of one run."""

    source: Source
    fingerprint: str
    """The same for the same run, however its log was saved."""
    values: dict[str, Any]
    tokens_per_chip_second: float | None = None
    tokens_per_step: float | None = None
    notes: list[str] = field(default_factory=list)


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

    def summary(self, warmup: int | None) -> LoggedRun:
        if self._first is None:
            raise self.source.error(None, "It has no training steps.")
        total = self._last - self._first + 1
        if warmup is None:
            warmup = min(max(total // 2, MIN_WARMUP_STEPS), MAX_WARMUP_STEPS)
        if self._untimed and self._untimed[0] >= self._first + warmup:
            number, source, line, took = self._untimed
            raise source.error(line, f"Step {number} took {took} seconds, which cannot be. Remove the line.")
        ordered = sorted(self._kept.items())
        steady = [step for number, step in ordered if number >= self._first + warmup]
        if not steady:
            problem = f"It has {count(total, 'step')}, and none after the {warmup} of warm-up. Lower --warmup."
            raise self.source.error(None, problem)

        seconds, tflops, rate, tokens = (_median(column) for column in zip(*steady, strict=True))
        values: dict[str, Any] = {
            "metrics_step_time": seconds,
            "metrics_tflops_per_second": tflops,
            "metrics_num_steps": total,
        }
        if self.loss is not None and math.isfinite(self.loss):
            values["named_metrics"] = {"loss": self.loss}
        elif self.loss is not None:
            self.notes.append(f"Its last loss is {self.loss}; the run may have diverged.")
        # With padding the count varies, and falls short of what the rate counts.
        if seconds and rate and tokens and all(step.tokens == tokens for step in steady):
            chips = tokens / rate / seconds
            if 0 < chips < MAX_CHIPS and abs(chips - round(chips)) < min(0.01 * chips, 0.25):
                values["hardware_num_chips"] = round(chips)
        fingerprint = hashlib.sha256(repr((self._first, self._last, ordered)).encode()).hexdigest()
        return LoggedRun(self.source, fingerprint, values, rate, tokens, self.notes)


def _scatter(number: int) -> int:
    """Fibonacci hashing: unlike every nth step, it does not fall in with checkpoints or the logging period."""
    return number * 0x9E3779B1 & 0xFFFFFFFF


def _median(values: tuple[float | None, ...]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.median(finite) if finite else None
