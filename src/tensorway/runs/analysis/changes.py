"""Finds where a series moved from one level to another.

Each position is scored by a t statistic between the points just before it and just after it, at several widths:
narrow windows see a large step soon after it happens, and wide ones see a small one. Two things in real benchmarks
fool a plain t-test, and each has its guard: spikes are flattened first, and a series that wanders counts as noisier.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tensorway.runs.metrics import relative_change

Floats = NDArray[np.float64]

MIN_CHANGE = 0.01
MIN_LEVEL_POINTS = 5
WIDTHS = (MIN_LEVEL_POINTS, 10, 20, 40)
MIN_SCORE = 7.0
SPIKE_SIGMAS = 3.0
NOISE_POINTS = 61
LEVEL_POINTS = 10


@dataclass(frozen=True)
class Change:
    index: int
    """The first point of the new level."""
    before: float
    after: float

    @property
    def size(self) -> float:
        return relative_change(self.before, self.after)


def find_changes(values: Sequence[float], *, min_change: float = MIN_CHANGE) -> list[Change]:
    """Returns the changes of at least `min_change`, in order, with the median of up to 10 points on each side."""
    raw = np.asarray(values, dtype=np.float64)
    if len(raw) < 2 * MIN_LEVEL_POINTS or raw.min() == raw.max():
        return []
    points = raw / np.abs(raw).max()
    noise = _noise(points)
    typical = np.median(_windows(points, 2 * MIN_LEVEL_POINTS - 1), axis=1)
    points = np.where(np.abs(points - typical) > SPIKE_SIGMAS * noise, typical, points)

    cuts = [0, len(points)]
    spans = [(0, len(points))]
    while spans:
        start, end = spans.pop()
        if offset := _best_cut(points[start:end], noise[start:end]):
            cuts.append(start + offset)
            spans += [(start, start + offset), (start + offset, end)]
    return _measure(raw, sorted(cuts), min_change)


def _windows(points: Floats, width: int) -> Floats:
    """The `width` points around each point; near an end, the nearest `width`."""
    width = min(width, len(points))
    starts = np.clip(np.arange(len(points)) - width // 2, 0, len(points) - width)
    return sliding_window_view(points, width)[starts]


def _noise(points: Floats) -> Floats:
    """The standard deviation around each point, from the jumps between neighbours, which a step does not inflate.

    The upper quartile, unlike the median, also sees a series that flips between two values at random.
    """
    jumps = np.abs(np.diff(points))
    quartiles: Floats = np.quantile(_windows(np.append(jumps, np.median(jumps)), NOISE_POINTS), 0.75, axis=1)
    # For normal noise, that quartile is 1.627 standard deviations.
    return np.maximum(quartiles / 1.627, 1e-9)


def _best_cut(points: Floats, noise: Floats) -> int | None:
    if len(points) < 2 * MIN_LEVEL_POINTS:
        return None
    scores = np.max([_scores(points, noise, width) for width in WIDTHS], axis=0)
    return MIN_LEVEL_POINTS + int(scores.argmax()) if scores.max() >= MIN_SCORE else None


def _scores(points: Floats, noise: Floats, width: int) -> Floats:
    """The t statistic at each position that has enough points on both sides."""
    points = points - points.mean()
    cut = np.arange(MIN_LEVEL_POINTS, len(points) - MIN_LEVEL_POINTS + 1)
    low, high = np.maximum(cut - width, 0), np.minimum(cut + width, len(points))
    sums, squares, jumps = (np.append(0, each.cumsum()) for each in (points, points**2, np.diff(points) ** 2))
    before, after = (sums[cut] - sums[low]) / (cut - low), (sums[high] - sums[cut]) / (high - cut)
    freedom = high - low - 2
    variance = (squares[high] - squares[low] - before**2 * (cut - low) - after**2 * (high - cut)) / freedom
    jitter = (jumps[cut - 1] - jumps[low] + jumps[high - 1] - jumps[cut]) / freedom / 2
    # For independent points the two estimates agree. Where neighbours are alike, the points are worth fewer: this
    # is the factor (1 + r) / (1 - r) for a lag-one correlation of r.
    wander = np.maximum(2 * variance / np.maximum(jitter, 1e-18) - 1, 1)
    # A few points that happen to lie close together must not pass for a quiet series.
    variance = np.maximum(variance * wander, (0.7 * noise[cut]) ** 2)
    scores: Floats = np.abs(after - before) / np.sqrt(variance * (1 / (cut - low) + 1 / (high - cut)))
    return scores


def _measure(values: Floats, cuts: list[int], min_change: float) -> list[Change]:
    changes = [
        Change(
            cut,
            float(np.median(values[max(low, cut - LEVEL_POINTS) : cut])),
            float(np.median(values[cut : min(high, cut + LEVEL_POINTS)])),
        )
        for low, cut, high in zip(cuts, cuts[1:], cuts[2:], strict=False)
    ]
    return [change for change in changes if abs(change.size) >= min_change and change.before != change.after]
