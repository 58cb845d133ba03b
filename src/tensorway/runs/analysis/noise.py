"""How much a series scatters, leaving its steps and its rare spikes aside."""

import itertools
import math
import statistics

# Half of the differences between two normal values are within this many of their standard deviations.
JUMP_SIGMAS = 0.9539


def deviation_of(values: list[float]) -> float:
    """The lower of two robust standard deviations: a fresh step inflates the first, and a few spikes the second."""
    if len(values) < 2:
        return 0.0
    middle = statistics.median(values)
    changes = [after - before for before, after in itertools.pairwise(values)]
    spreads, jumps = sorted(abs(value - middle) for value in values), sorted(map(abs, changes))
    by_median = min(statistics.median(spreads) / 0.6745, statistics.median(jumps) / JUMP_SIGMAS)
    # A series that flips between two levels hides the rarer one from a median.
    by_quartile = min(_upper_quartile(spreads) / 1.150, _upper_quartile(jumps) / 1.627)
    return max(by_quartile if by_quartile > 3 * by_median else by_median, _rounding(changes) / 2)


def _upper_quartile(ordered: list[float]) -> float:
    return ordered[(len(ordered) - 1) * 3 // 4]


def _rounding(changes: list[float]) -> float:
    """The step that the values were rounded to, if they have gone up and down by it more than once."""
    step = min(filter(None, map(abs, changes)), default=0.0)
    counts = (sum(math.isclose(change, way * step, rel_tol=1e-6) for change in changes) for way in (1, -1))
    return step if min(counts) >= 2 else 0.0
