"""Random access to the samples of tars, JSONL and Parquet, in place."""

import contextlib
import functools
import itertools
import json
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
from xxhash import xxh3_128_hexdigest

from tensorway.cache.client import Cache
from tensorway.errors import MissingExtraError, UsageError
from tensorway.shards.codecs.decode import Decode, Decoders, Function, decode_all, stack_all
from tensorway.shards.errors import SampleError, describe
from tensorway.shards.format import jsonl, names
from tensorway.shards.format.index import Layout, Numbers
from tensorway.shards.storage.catalog import Catalog
from tensorway.shards.storage.reader import Raw, Reader
from tensorway.shards.storage.remote import open_cache
from tensorway.shards.storage.sources import Location, Source, find_shards

Sample = dict[str, Any]
Columns = dict[str, Any]


class Dataset:
    """The samples of some shards, by number or by key. Each is a dict of `__key__` and its suffixes or columns.

    `source` is a file, folder, glob, brace pattern, fsspec URL, or a list of those. Every shard is indexed, or its
    index checked, before this returns, so a cut or damaged one raises ShardError here.

    `columns` names the ones to keep; of Parquet, no others are read. `decode` is True, False for bytes, an image style
    such as "pil", or a dict from suffix to function. Pickles load without running their code unless `trust_pickle`.
    `index_dir` takes new indexes and unpacked shards. `cache`, a node's address or a client, keeps remote samples,
    on `replicas` nodes each. `storage_options` go to fsspec.
    """

    def __init__(
        self,
        source: Source,
        *,
        columns: Iterable[str] | None = None,
        decode: Decode = True,
        trust_pickle: bool = False,
        index_dir: Location | None = None,
        cache: Cache | str | None = None,
        replicas: int = 1,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._decoders = Decoders(decode, trust_pickle=trust_pickle)
        self._wanted = None if columns is None else {names.KEY, *([columns] if isinstance(columns, str) else columns)}
        sample_cache, catalog = open_cache(cache, replicas), Catalog(index_dir)
        shards = catalog.open_all(find_shards(source, storage_options))
        self._index_dir = catalog.folder
        self._reader = Reader(shards, cache=sample_cache, columns=self._wanted, folder=catalog.folder)
        if not len(self):
            others = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
            raise UsageError(
                f"There are no samples in {shards[0].name}{others}. "
                "A sample is a row, or a group of files named KEY.SUFFIX."
            )
        self._check_names(list(decode) if isinstance(decode, Mapping) else [])
        self._fingerprint = xxh3_128_hexdigest(b"".join(shard.index.header.digest for shard in shards))

    def __len__(self) -> int:
        return len(self._reader)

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

    def _check_names(self, decoded: list[str]) -> None:
        if not self._wanted and not decoded:
            return
        known = {names.KEY}.union(*(shard.index.names for shard in self._reader.shards))
        if len(known) > jsonl.MAX_NOTED_COLUMNS:
            return
        if unknown := (self._wanted or known) - known:
            raise UsageError(f"No sample has {unknown.pop()!r}. Choose columns among {sorted(known)!r:.1000}.")
        # One dict may serve several datasets, so a name that this one lacks is no error.
        if decoded and not any(map(self._decoders.has_own_for, known)):
            problem = f"decode names {decoded}, which no sample has. Choose among {sorted(known)!r:.1000}."
            warnings.warn(problem, stacklevel=3)

    def _number(self, which: SupportsIndex | str) -> int:
        if isinstance(which, slice):
            raise TypeError("A Dataset takes a number or a key. For several, write [data[i] for i in range(...)].")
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
        keys = self._keys(self._reader.read(candidates)) if len(candidates) else []
        return [int(number) for number, found in zip(candidates, keys, strict=True) if found == key]

    @functools.cached_property
    def _by_hash(self) -> tuple[Numbers, Numbers]:
        keys = itertools.chain.from_iterable(map(self._keys_of_shard, range(len(self._reader.shards))))
        hashes = np.fromiter(map(hash, keys), np.int64, len(self))
        order = hashes.argsort()
        return hashes[order], order

    def _keys_of_shard(self, number: int) -> Iterable[str]:
        index = self._reader.shards[number].index
        if index.header.format == "tar":
            return index.keys()
        batches = self._reader.in_order(*self._reader.starts[number : number + 2].tolist())
        if names.KEY in index.names:
            return itertools.chain.from_iterable(map(self._keys, self._reader.stream(batches)))
        return itertools.chain.from_iterable(map(self._reader.row_keys, batches))

    def _keys(self, raw: Raw) -> list[str]:
        """A row may bring its own."""
        if not (layout := self._layout(raw)):
            return [self._keys(one)[0] for one in self._reader.cut(raw, [1] * len(raw.samples))]
        rows = self._rows(raw) if layout[0] in names.ROWS else [{}] * len(raw.samples)
        return [str(row.get(names.KEY, key)) for key, row in zip(self._reader.keys(raw), rows, strict=True)]

    def _layout(self, raw: Raw) -> Layout | None:
        """The one that all the samples have."""
        return self._reader.layouts[raw.layouts[0]] if raw.layouts.count(raw.layouts[0]) == len(raw.layouts) else None

    def _columns(self, raw: Raw, *, may_stack: bool = False) -> Columns | None:
        """The decoded values by name, if all the samples have the same names: each a list, or else stacked."""
        if not (layout := self._layout(raw)):
            return None
        if layout[0] in names.ROWS:
            found = self._row_columns(raw)
            return None if found is None else {names.KEY: self._reader.row_keys(raw.samples), **found}
        columns = {}
        for number, name in enumerate(layout):
            if number and self._wanted and name not in self._wanted:
                continue
            column = raw.fields[number :: len(layout)]
            if function := self._decoders.get(name):
                column = self._decoded(function, raw, name, column, may_stack=may_stack)
            columns[name if number else names.KEY] = column
        return columns

    def _samples(self, raw: Raw) -> list[Sample]:
        if not (layout := self._layout(raw)):
            return [self._samples(one)[0] for one in self._reader.cut(raw, [1] * len(raw.samples))]
        if layout[0] in names.ROWS:
            keys = self._reader.row_keys(raw.samples)
            return [{names.KEY: key, **row} for key, row in zip(keys, self._rows(raw), strict=True)]
        columns = self._columns(raw) or {}
        samples = [{names.KEY: key} for key in columns.pop(names.KEY)]
        for name, column in columns.items():
            for sample, value in zip(samples, column, strict=True):
                sample[name] = value
        return samples

    def _row_columns(self, raw: Raw) -> Columns | None:
        if raw.tables and len(raw.tables[0].positions) == len(raw.samples) and not self._decoders.has_own:
            return self._python_columns(raw, 0, raw.tables[0].table)
        rows = self._rows(raw)
        with contextlib.suppress(KeyError):
            if len(set(map(len, rows))) == 1:
                return {name: [row[name] for row in rows] for name in rows[0]}
        return None

    def _rows(self, raw: Raw) -> list[Sample]:
        """Rows of one format, with no key unless they bring their own."""
        if self._reader.layouts[raw.layouts[0]] == (names.JSON_ROW,):
            rows: list[Sample] = self._decoded(json.loads, raw, "row", raw.fields)
            if wanted := self._wanted:
                rows = [{name: value for name, value in row.items() if name in wanted} for row in rows]
        else:
            rows = [{}] * len(raw.samples)
            for positions, table in raw.tables:
                columns = self._python_columns(raw, positions[0], table)
                for position, *values in zip(positions.tolist(), *columns.values(), strict=True):
                    rows[position] = dict(zip(columns, values, strict=True))
        for position, row in enumerate(rows) if self._decoders.has_own else ():
            for name, value in row.items():
                if value is not None and (function := self._decoders.own(name)):
                    row[name] = self._apply(function, raw, position, name, value)
        return rows

    def _python_columns(self, raw: Raw, position: int, table: Any) -> Columns:
        columns = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            try:
                columns[name] = column.to_pylist()
            except (ValueError, OverflowError, KeyError) as error:
                raise SampleError(
                    f"Python cannot hold the column {name!r}, in the batch with the "
                    f"{self._reader.describe(raw, position)}: {describe(error)} Leave it out with columns=."
                ) from error
        return columns

    def _decoded(self, function: Function, raw: Raw, name: str, column: list[bytes], *, may_stack: bool = False) -> Any:
        try:
            stacked = stack_all(function, column) if may_stack else None
            return decode_all(function, column) if stacked is None else stacked
        except Exception:
            # One at a time, to name the culprit.
            return [self._apply(function, raw, position, name, data) for position, data in enumerate(column)]

    def _apply(self, function: Function, raw: Raw, position: int, name: str, data: Any) -> Any:
        try:
            return function(data)
        except MissingExtraError:
            raise
        except Exception as error:
            sample = self._reader.describe(raw, position)
            raise SampleError(f"Cannot decode {name!r} in the {sample}: {describe(error)}") from error
