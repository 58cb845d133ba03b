"""Sources drawn from by weight."""

import bisect
import math
import numbers
import warnings
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from tensorway.errors import UsageError
from tensorway.shards.arguments import check_count
from tensorway.shards.dataset import Sample
from tensorway.shards.format.index import Numbers
from tensorway.shards.loading.shuffle import Order
from tensorway.shards.loading.source import Data, Source, View, source_of

# Above this, the draws of a few thousand epochs would not fit in 64 bits.
MAX_SAMPLES = 10**15


class Mix(View):
    """`samples` samples an epoch from (source, weight) pairs, where a source is a Dataset, Sequences or Mix.

    Each source has its share to within one, spread evenly over the epoch. Under a Loader it repeats no sample before
    it has given all, across epochs too. `samples` is by default the sum of the sources' lengths.
    """

    def __init__(self, sources: Iterable[tuple[Data, float]], *, samples: int | None = None) -> None:
        pairs = list(sources.items() if isinstance(sources, Mapping) else sources)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise TypeError("sources is a list of (source, weight) pairs, such as [(web, 0.8), (code, 0.2)].")
        parts = [source_of(data, "A source of a Mix") for data, _ in pairs]
        weights = [_check_weight(weight) for _, weight in pairs]
        if not any(weights):
            raise UsageError(
                "A Mix needs a source with a weight above 0. Pass pairs such as [(web, 0.8), (code, 0.2)]."
            )
        count = sum(part.count for part in parts) if samples is None else check_count(samples, "samples")
        if count > MAX_SAMPLES:
            raise UsageError(
                f"samples is {count:,}, and the limit is {MAX_SAMPLES:,}. Pass fewer, and run more epochs."
            )
        shares = _shares(weights, count)
        if unused := [weight for weight, share in zip(weights, shares, strict=True) if weight and not share]:
            warnings.warn(
                f"A weight of {float(min(unused)):g} gives no sample in an epoch of {count:,}, so its source is never "
                f"read. Pass samples={math.ceil(sum(weights) / min(unused)):_} or more.",
                stacklevel=2,
            )
        self._source = _Mixed(parts, shares)


def _check_weight(weight: float) -> Fraction:
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
        raise TypeError(f"A weight is a number, not {type(weight).__name__}.")
    if not 0 <= float(weight) < math.inf:
        raise UsageError(f"A weight is {weight}. Pass a finite number that is 0 or more.")
    return Fraction(float(weight))


def _shares(weights: list[Fraction], count: int) -> list[int]:
    """By the largest remainders."""
    total = sum(weights)
    exact = [weight * count / total for weight in weights]
    shares = list(map(math.floor, exact))
    for number in sorted(range(len(exact)), key=lambda number: shares[number] - exact[number])[: count - sum(shares)]:
        shares[number] += 1
    return shares


class _Piece(NamedTuple):
    """What one source gives to a batch, and where in it."""

    part: int
    positions: list[int]
    raw: Any


class _Raw(NamedTuple):
    samples: Numbers
    pieces: list[_Piece]


class _Mixed(Source):
    """Only the sources shuffle. Shuffling the mix itself would bring a source's repeats before its last new samples."""

    def __init__(self, parts: list[Source], shares: list[int]) -> None:
        self.parts = [part for part, share in zip(parts, shares, strict=True) if share]
        self._shares = list(filter(None, shares))
        # The sources' samples are numbered on from one source to the next.
        self._starts = np.cumsum([0] + [part.stored for part in self.parts])
        self.count, self.stored = sum(shares), int(self._starts[-1])
        described = [(part.fingerprint, share) for part, share in zip(self.parts, self._shares, strict=True)]
        self.fingerprint = xxh3_128_hexdigest(f"mix {described}".encode())
        self.sample_bytes = sum(part.sample_bytes * n for part, n in zip(parts, shares, strict=True)) // self.count
        self.is_remote = any(part.is_remote for part in self.parts)
        self.repeats = all(
            part.repeats and not n % part.count for part, n in zip(self.parts, self._shares, strict=True)
        )
        self.index_folder = self.parts[0].index_folder

    def draw(self, draws: Numbers, order: Order | None) -> Numbers:
        samples = np.empty_like(draws)
        for part, which, its_draws in self._deal(np.arange(len(draws)), draws, 0, len(self.parts)):
            its_order = order.for_part(part, which) if order else None
            samples[which] = self._starts[part] + self.parts[part].draw(its_draws, its_order)
        return samples

    def _deal(self, which: Numbers, draws: Numbers, start: int, stop: int) -> Iterator[tuple[int, Numbers, Numbers]]:
        """Each source from `start` to `stop`, with the draws that fall to it, and their numbers among its own.

        The two halves of the sources take turns as evenly as Bresenham's line does, and so on within each half.
        """
        if not len(draws):
            return
        if stop - start == 1:
            yield start, which, draws
            return
        middle, before, is_first = self._halve(draws, start, stop)
        yield from self._deal(which[is_first], before[is_first], start, middle)
        yield from self._deal(which[~is_first], (draws - before)[~is_first], middle, stop)

    def _halve(self, draws: Numbers, start: int, stop: int) -> tuple[int, Numbers, NDArray[np.bool_]]:
        """Where the second half starts, how many earlier draws fell to the first, and whether each of these does."""
        middle = (start + stop) // 2
        share, total = sum(self._shares[start:middle]), sum(self._shares[start:stop])
        # The product may wrap around, but its small difference from the estimate's is exact.
        estimate = (draws * (share / total)).astype(np.int64)
        carry, rest = np.divmod(draws * share - estimate * total + total // 2, total)
        return middle, estimate + carry, rest + share >= total

    def dealt_before(self, draws: Numbers) -> list[Numbers]:
        def among(draws: Numbers, start: int, stop: int) -> list[Numbers]:
            if stop - start == 1:
                return [draws]
            middle, before, _ = self._halve(draws, start, stop)
            return among(before, start, middle) + among(draws - before, middle, stop)

        return among(draws, 0, len(self.parts))

    def read(self, batches: list[Numbers]) -> list[Any]:
        wanted: dict[int, dict[int, list[int]]] = {}
        starts = self._starts.tolist()
        for number, batch in enumerate(batches):
            for position, sample in enumerate(batch.tolist()):
                wanted.setdefault(bisect.bisect(starts, sample) - 1, {}).setdefault(number, []).append(position)
        raws = [_Raw(batch, []) for batch in batches]
        for part, places in wanted.items():
            read = self.parts[part].read([batches[number][where] - starts[part] for number, where in places.items()])
            for (number, positions), raw in zip(places.items(), read, strict=True):
                raws[number].pieces.append(_Piece(part, positions, raw))
        return raws

    def samples(self, raw: _Raw) -> list[Sample]:
        found: dict[int, Sample] = {}
        for piece in raw.pieces:
            found.update(zip(piece.positions, self.parts[piece.part].samples(piece.raw), strict=True))
        return [found[position] for position in range(len(found))]

    def describe(self, raw: _Raw, position: int) -> str:
        [piece] = [piece for piece in raw.pieces if position in piece.positions]
        return self.parts[piece.part].describe(piece.raw, piece.positions.index(position))
