"""What a benchmark found."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True)
class Figure:
    """One quantity, such as a speed or a time, of one subject at one task, as each timed round measured it."""

    case: str
    subject: str
    rounds: Sequence[float]
    operation: str = ""
    # What else the benchmark knows of it, under the names that its JSON has.
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def lowest(self) -> float:
        return min(self.rounds)

    @property
    def highest(self) -> float:
        return max(self.rounds)

    def range(self, spec: str) -> str:
        return f"{self.lowest:{spec}}-{self.highest:{spec}}"

    def over(self, other: "Figure") -> Self:
        """The ratio within each round, since the machine's speed drifts from one round to the next."""
        return replace(self, rounds=[ours / theirs for ours, theirs in zip(self.rounds, other.rounds, strict=True)])


def percentiles(nanoseconds: Iterable[float]) -> dict[str, float]:
    """The details that tell how long single calls took."""
    times = sorted(nanoseconds)
    return {f"p{share}_microseconds": times[share * len(times) // 100] / 1000 for share in (50, 99)}
