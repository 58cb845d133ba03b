"""Tokens packed into sequences of one length."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_128_hexdigest

from tensorway import _native
from tensorway.errors import UsageError
from tensorway.shards.arguments import check_count
from tensorway.shards.dataset import Columns, Sample
from tensorway.shards.format.index import Numbers
from tensorway.shards.loading.shuffle import Order
from tensorway.shards.loading.source import Data, Source, View, source_of
from tensorway.shards.loading.tokens.documents import Documents
from tensorway.shards.loading.tokens.files import TokenFiles
from tensorway.shards.loading.tokens.pieces import Pieces
from tensorway.shards.storage import sources

# Over all epochs, after which they start again. It leaves a Mix room to number the sequences of many sources.
_MOST_TOKENS = 1 << 52


class Sequences(View):
    """The tokens of `source`, end to end, cut into sequences of `length`. Only a shorter tail is left out.

    A sample has `input_ids`, and `position_ids`, which start again at each document and at each sequence.

    `source` is a Dataset, Mix or Sequences whose samples are documents, with their tokens in `field`; `eos` is put
    after each. Or it names flat .npy files, or .bin files of `dtype`, in which `eos` already ends each document.
    The first use of a source reads it once, for an index that is kept. Of a Mix, each epoch goes on through the
    documents where the last one ended.
    """

    def __init__(
        self,
        source: Data | sources.Source,
        length: int,
        *,
        field: str = "npy",
        eos: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        length = check_count(length, "length")
        eos = None if eos is None else check_count(eos, "eos", least=0)
        if eos is not None and eos >= 1 << 63:
            raise UsageError(f"eos is {eos}, which does not fit in 64 bits. Pass the tokenizer's eos_token_id.")
        tokens: Documents | TokenFiles
        if not isinstance(source, Data):
            tokens = TokenFiles(source, length, eos, dtype)
        elif dtype is not None:
            raise UsageError("dtype is for a .bin file, and a dataset's tokens have their own. Leave it out.")
        else:
            tokens = Documents(source_of(source, "source"), length, eos, field)
        if tokens.total < length:
            raise UsageError(
                f"There are {tokens.total:,} tokens, too few for one sequence of {length:,}. Lower length."
            )
        self._source = _Packed(tokens, length, eos)


class _Raw(NamedTuple):
    samples: Numbers
    pieces: Pieces


class _Packed(Source):
    def __init__(self, tokens: Documents | TokenFiles, length: int, eos: int | None) -> None:
        self._tokens, self._length, self._eos = tokens, length, eos
        self.count, self.repeats = tokens.total // length, tokens.repeats
        # Where epochs differ, each has sequences of its own, which go on where those of the last one ended.
        self.stored = self.count * (1 if self.repeats else max(_MOST_TOKENS // tokens.total, 1))
        self.fingerprint = xxh3_128_hexdigest(f"sequences {tokens.fingerprint} {length} {eos}".encode())
        self.sample_bytes, self.block_bytes = tokens.size_bytes // self.count, tokens.block_bytes
        self.is_remote, self.index_folder = tokens.is_remote, tokens.index_folder

    def draw(self, draws: Numbers, order: Order | None) -> Numbers:
        return super().draw(draws, order) + (draws - draws % self.count) % self.stored

    def read(self, batches: list[Numbers]) -> list[Any]:
        (stored, cuts, dtype), firsts = self._tokens.read(np.concatenate(batches))
        bounds = itertools.pairwise(firsts[[0, *itertools.accumulate(map(len, batches))]].tolist())
        return [
            _Raw(batch, Pieces(stored[start:stop], cuts[start:stop], dtype))
            for batch, (start, stop) in zip(batches, bounds, strict=True)
        ]

    def columns(self, raw: _Raw) -> Columns:
        stored, cuts, dtype = raw.pieces
        tokens, positions = (np.empty((len(raw.samples), self._length), np.int64) for _ in range(2))
        has_stored_eos = self._eos is not None and isinstance(self._tokens, TokenFiles)
        _native.pack_tokens(
            stored, cuts, dtype.itemsize, dtype.kind == "i", self._eos or 0, has_stored_eos, tokens, positions
        )
        return {"input_ids": tokens, "position_ids": positions}

    def samples(self, raw: _Raw) -> list[Sample]:
        rows = zip(*self.columns(raw).values(), strict=True)
        return [{"input_ids": tokens, "position_ids": positions} for tokens, positions in rows]

    def describe(self, raw: _Raw, position: int) -> str:
        number = int(raw.samples[position])
        return f"sequence {number}, which starts in {self._tokens.describe(number)}"
