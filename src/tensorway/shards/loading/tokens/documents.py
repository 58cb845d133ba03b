"""Tokens in the samples of a dataset."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from tensorway.shards.codecs.arrays import vector_lengths
from tensorway.shards.errors import SampleError, ShardError
from tensorway.shards.format.index import Numbers
from tensorway.shards.loading.source import Source
from tensorway.shards.loading.tokens.index import TokenIndex
from tensorway.shards.loading.tokens.pieces import Pieces

_PROBED_DOCUMENTS = 64


class _Offsets:
    """Where each draw of a source starts among the tokens of all its epochs, unshuffled.

    The index has the offset of each document of one epoch, without and with an eos after each.
    """

    def __init__(self, source: Source, field: str, has_eos: bool) -> None:
        self._source, self._field, self._column = source, field, int(has_eos)
        self.fingerprint = f"{source.fingerprint} {field}"
        if source.has_own_decoder(field):
            # Such as a tokenizer, which only its results tell from another.
            probed = _read(source, np.arange(0, source.count, -(-source.count // _PROBED_DOCUMENTS)))
            tokens = np.concatenate(_decode(source, field, probed))
            self.fingerprint += xxh3_128_hexdigest(tokens.astype("<i8").tobytes())
        self._index = TokenIndex(source.index_folder, self.fingerprint, (source.count + 1, 2), self._build_index)
        self.paths = [self._index.path]

    def _build_index(self) -> Iterator[Numbers]:
        offsets = np.zeros((1, 2), np.int64)
        yield offsets
        for raw in self._source.stream(self._source.split(range(self._source.count))):
            lengths = np.array([len(tokens) for tokens in _decode(self._source, self._field, [raw])])
            yield (offsets := offsets[-1] + np.stack([lengths, lengths + 1], axis=1).cumsum(axis=0))

    def of(self, draws: Numbers) -> Numbers:
        offsets, (epochs, places) = self._index.rows[:, self._column], np.divmod(draws, self._source.count)
        return np.asarray(epochs * offsets[-1] + offsets[places])

    def holding(self, tokens: Numbers) -> Numbers:
        """The draws that hold these tokens."""
        offsets = self._index.rows[:, self._column]
        epochs, places = np.divmod(tokens, offsets[-1])
        return np.asarray(epochs * self._source.count + offsets.searchsorted(places, "right") - 1)


class _MixedOffsets:
    """The same for a Mix, worked out from those of its sources, since it draws other documents in each epoch."""

    def __init__(self, source: Source, field: str, has_eos: bool) -> None:
        self._source, self._parts = source, [_offsets(part, field, has_eos) for part in source.parts]
        self.fingerprint: str = f"{source.fingerprint} {[part.fingerprint for part in self._parts]}"
        self.paths: list[Path] = [path for part in self._parts for path in part.paths]

    def of(self, draws: Numbers) -> Numbers:
        dealt = zip(self._parts, self._source.dealt_before(draws), strict=True)
        return np.asarray(sum(part.of(its) for part, its in dealt))

    def holding(self, tokens: Numbers) -> Numbers:
        step, draws = 1 << self._source.count.bit_length(), np.zeros_like(tokens)
        while self.of(np.array([step]))[0] <= tokens.max():
            step *= 2
        while step := step // 2:
            draws += step * (self.of(draws + step) <= tokens)
        return draws


def _offsets(source: Source, field: str, has_eos: bool) -> _Offsets | _MixedOffsets:
    return (_MixedOffsets if source.parts else _Offsets)(source, field, has_eos)


class Documents:
    def __init__(self, source: Source, length: int, eos: int | None, field: str) -> None:
        self._source, self._length, self._field, self._has_eos = source, length, field, eos is not None
        self.is_remote, self.index_folder, self.repeats = source.is_remote, source.index_folder, source.repeats
        self.size_bytes, self.block_bytes = source.sample_bytes * source.count, source.block_bytes
        self._offsets = _offsets(source, field, self._has_eos)
        self.fingerprint = self._offsets.fingerprint
        self.total = int(self._offsets.of(np.array([source.count]))[0])

    def read(self, sequences: Numbers) -> tuple[Pieces, Numbers]:
        """Also where each sequence's pieces start among them, and where the last one's end."""
        starts = sequences * self._length
        first, last = self._offsets.holding(np.stack([starts, starts + self._length - 1]))
        counts = last + 1 - first
        bounds = np.concatenate([[0], counts.cumsum()])
        documents = np.arange(bounds[-1]) + (first - bounds[:-1]).repeat(counts)
        (begins, ends), starts = self._offsets.of(np.stack([documents, documents + 1])), starts.repeat(counts)
        cut_at = np.maximum(begins, starts)
        cuts = np.stack([ends - self._has_eos - cut_at, np.minimum(ends, starts + self._length) - cut_at], axis=1)

        numbers, once, places = np.unique(documents, return_index=True, return_inverse=True)
        stored, dtype = self._stored(_read(self._source, numbers), (ends - begins)[once] - self._has_eos)
        return Pieces([stored[place] for place in places.tolist()], cuts, dtype), bounds

    def describe(self, sequence: int) -> str:
        [raw] = _read(self._source, self._offsets.holding(np.array([sequence * self._length])))
        return f"the {self._source.describe(raw, 0)}"

    def _stored(self, raws: list[Any], lengths: Numbers) -> tuple[list[bytes], np.dtype[Any]]:
        """Bytes that end in each document's tokens. The usual .npy members are that as they are."""
        members = [member for raw in raws for member in self._source.npy_members(raw, self._field) or ()]
        if len(members) == len(lengths) and (found := vector_lengths(members)) and (found[1] == lengths).all():
            return members, found[0]
        documents = _decode(self._source, self._field, raws)
        if list(map(len, documents)) != lengths.tolist():
            raise ShardError(
                f"The documents' lengths differ from their index: it is damaged, or the function that decodes "
                f"{self._field!r} has changed. To build it again, delete {' and '.join(map(str, self._offsets.paths))}."
            )
        dtypes = {tokens.dtype for tokens in documents}
        dtype = dtypes.pop().newbyteorder("=") if len(dtypes) == 1 else np.dtype(np.int64)
        return [tokens.astype(dtype, copy=False).tobytes() for tokens in documents], dtype


def _read(source: Source, documents: Numbers) -> list[Any]:
    return source.read(list(source.split(documents)))


def _decode(source: Source, field: str, raws: list[Any]) -> list[Numbers]:
    return [
        value
        if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu"
        else _converted(value, source, field, raw, position)
        for raw in raws
        for position, value in enumerate(sample.get(field) for sample in source.samples(raw))
    ]


def _converted(value: Any, source: Source, field: str, raw: Any, position: int) -> Numbers:
    found = f"a {type(value).__name__}"
    with contextlib.suppress(ValueError, TypeError):
        if not isinstance(value, str | bytes | dict | None):
            tokens = np.asarray(value)
            if tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not len(tokens)):
                return tokens if len(tokens) else tokens.astype(np.uint8)
            found = f"{tokens.dtype} of the shape {tokens.shape}"
    sample = source.describe(raw, position)
    if field not in (names := list(source.samples(raw)[position])):
        raise SampleError(f"The {sample} has no {field!r}, but {names}. Pass the one with tokens as field.")
    raise SampleError(
        f"The {field!r} of the {sample} is {found}, and tokens are a flat list of whole numbers. "
        f"Tokenize text first, or give the Dataset decode={{{field!r}: tokenize}}."
    )
