"""Random access to the samples of WebDataset tars, in place."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
from xxhash import xxh3_128_hexdigest

from tensorway.cache.client import Cache, connect
from tensorway.errors import MissingExtraError, UsageError
from tensorway.shards import names
from tensorway.shards.catalog import Catalog
from tensorway.shards.decode import Decode, Decoders, decode_all, stack_all
from tensorway.shards.errors import SampleError, describe
from tensorway.shards.index import Numbers
from tensorway.shards.reader import Raw, Reader
from tensorway.shards.sources import Location, Source, find_shards

Sample = dict[str, Any]
Columns = dict[str, Any]


class Dataset:
    """The samples of some shards, by number or by key. Each is a dict of `__key__` and its lower-cased suffixes.

    `source` is a file, folder, glob, brace pattern, fsspec URL, or a list of those. Every shard is indexed, or its
    index checked, before this returns, so a cut or damaged one raises ShardError here.

    `decode` is True, False for bytes, an image style such as "pil", or a dict from suffix to function. Pickles load
    without running their code unless `trust_pickle`. `index_dir` takes new indexes and unpacked shards. `cache`, a
    client or a node's address, keeps remote samples. `storage_options` go to fsspec.
    """

    def __init__(
        self,
        source: Source,
        *,
        decode: Decode = True,
        trust_pickle: bool = False,
        index_dir: Location | None = None,
        cache: Cache | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(cache, Cache | str | None):
            raise TypeError(f"cache is a client from tensorway.connect(), or HOST:PORT, not {type(cache).__name__}.")
        self._decoders = Decoders(decode, trust_pickle=trust_pickle)
        client = connect(cache) if isinstance(cache, str) else cache
        shards = Catalog(index_dir).open_all(find_shards(source, storage_options))
        self._reader = Reader(shards, client)
        if not len(self):
            others = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
            raise UsageError(
                f"There are no samples in {shards[0].name}{others}. A sample is a group of files named KEY.SUFFIX."
            )
        self._fingerprint = xxh3_128_hexdigest(b"".join(shard.contents.header.digest for shard in shards))

    def __len__(self) -> int:
        return len(self._reader.table)

    def __getitem__(self, which: SupportsIndex | str) -> Sample:
        return self.__getitems__([which])[0]

    def __getitems__(self, which: Sequence[SupportsIndex | str]) -> list[Sample]:
        """Several samples in one read. torch's DataLoader uses this."""
        return self._samples(self._reader.read(np.array([self._number(each) for each in which]))) if len(which) else []

    def __iter__(self) -> Iterator[Sample]:
        for raw in self._reader.stream(self._reader.in_order()):
            yield from self._samples(raw)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self._find(key))

    def __repr__(self) -> str:
        return f"<tensorway.shards.Dataset of {len(self):,} samples in {len(self._reader.shards):,} shards>"

    def __getstate__(self) -> dict[str, Any]:
        # Another process hashes strings differently.
        return {name: value for name, value in vars(self).items() if name != "_by_hash"}

    def _number(self, which: SupportsIndex | str) -> int:
        if isinstance(which, str):
            if len(found := self._find(which)) > 1:
                raise UsageError(f"The key {which!r} names samples {found[0]} and {found[1]}. Ask by number.")
            if not found:
                raise KeyError(which)
            return found[0]
        if not -len(self) <= (number := operator.index(which)) < len(self):
            raise IndexError(f"There is no sample {number} among {len(self):,}.")
        return number % len(self)

    def _find(self, key: str) -> list[int]:
        hashes, numbers = self._by_hash
        start, stop = hashes.searchsorted(hash(key)), hashes.searchsorted(hash(key), "right")
        candidates = np.sort(numbers[start:stop])[:2]
        keys = self._reader.keys(self._reader.read(candidates)) if len(candidates) else []
        return [int(number) for number, found in zip(candidates, keys, strict=True) if found == key]

    @functools.cached_property
    def _by_hash(self) -> tuple[Numbers, Numbers]:
        keys = (key for shard in self._reader.shards for key in shard.contents.keys())  # noqa: SIM118
        hashes = np.fromiter(map(hash, keys), np.int64, len(self))
        order = hashes.argsort()
        return hashes[order], order

    def _columns(self, raw: Raw, *, may_stack: bool = False) -> Columns | None:
        """The decoded values by name, if all the samples have the same names: each a list, or else stacked."""
        if raw.layouts.count(raw.layouts[0]) != len(raw.layouts):
            return None
        layout, columns = self._reader.table.layouts[raw.layouts[0]], {}
        for number, name in enumerate(layout):
            column = raw.fields[number :: len(layout)]
            if function := self._decoders.get(name):
                try:
                    stacked = stack_all(function, column) if may_stack else None
                    column = decode_all(function, column) if stacked is None else stacked
                except Exception:
                    # One at a time, to name the culprit.
                    column = [self._decode(raw, position, name, data) for position, data in enumerate(column)]
            columns[name if number else names.KEY] = column
        return columns

    def _samples(self, raw: Raw) -> list[Sample]:
        if columns := self._columns(raw):
            samples = [{names.KEY: key} for key in columns.pop(names.KEY)]
            for name, column in columns.items():
                for sample, value in zip(samples, column, strict=True):
                    sample[name] = value
            return samples
        return [
            {
                names.KEY if name == names.SPLIT_KEY else name: self._decode(raw, position, name, data)
                for name, data in zip(layout, fields, strict=True)
            }
            for position, (layout, fields) in enumerate(self._reader.split(raw))
        ]

    def _decode(self, raw: Raw, position: int, name: str, data: bytes) -> Any:
        function = self._decoders.get(name)
        try:
            return function(data) if function else data
        except MissingExtraError:
            raise
        except Exception as error:
            sample = self._reader.describe(raw, position)
            raise SampleError(f"Cannot decode {name!r} in the {sample}: {describe(error)}") from error
