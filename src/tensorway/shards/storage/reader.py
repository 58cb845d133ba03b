"""Samples' bytes by number, from any mix of formats, local and remote."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorway.shards.format import index, names, scan, tar
from tensorway.shards.format.index import Layout, Numbers
from tensorway.shards.storage.catalog import Shard, default_index_dir
from tensorway.shards.storage.files import RemoteFile
from tensorway.shards.storage.local import LocalReader
from tensorway.shards.storage.parquet import ParquetReader, Rows
from tensorway.shards.storage.records import RecordTable, wrong_index
from tensorway.shards.storage.remote import RemoteReader, SampleCache
from tensorway.units import KIB, MIB

# Small batches are read several at a time. Locally that spreads the cost of locating them, and stays within the CPU's
# cache. A larger read gives remote requests to merge and to overlap, and more rows for each row group of Parquet.
SMALL_READ_BYTES = 512 * KIB
LARGE_READ_BYTES = 4 * MIB
MIN_HELD_SAMPLE_BYTES = 8 * KIB
MAX_HELD_SAMPLE_BYTES = 32 * MIB
# About what Python takes to hold the smallest sample.
LEAST_SAMPLE_BYTES = 256


class Raw(NamedTuple):
    """Some samples, undecoded: the fields of one after those of another."""

    samples: Numbers
    layouts: list[int]
    fields: list[bytes]
    # The field of a row of Parquet is empty, and its values are here.
    tables: Sequence[Rows] = ()


class Reader:
    """Every field is checked against its checksum. `columns` and `folder` are for Parquet."""

    def __init__(
        self,
        shards: Sequence[Shard],
        *,
        cache: SampleCache | None = None,
        columns: Collection[str] | None = None,
        folder: Path | None = None,
    ) -> None:
        headers = [shard.index.header for shard in shards]
        self.shards = shards
        self.starts = np.cumsum([0] + [header.samples for header in headers])
        self.sample_bytes = sum(max(each.data_bytes, each.decoded_bytes) for each in headers) // max(len(self), 1)
        groups = sum(len(header.row_groups) for header in headers)
        # The mean size of what can be decoded only as a whole.
        self.block_bytes = sum(header.decoded_bytes for header in headers) // max(groups, 1)
        self._table = RecordTable(shards)
        self.layouts = [(names.PARQUET_ROW,) if each == (index.CHUNK,) else each for each in self._table.layouts]
        self._counts = list(map(len, self.layouts))

        self._is_remote = np.array([isinstance(shard.file, RemoteFile) for shard in shards])
        self.is_remote = bool(self._is_remote.any())
        self._local, self._remote = LocalReader(shards, self._table), RemoteReader(shards, cache)

        self._is_parquet = np.array([header.format == "parquet" for header in headers])
        self._parquet = None
        if self._is_parquet.any():
            if empty := [shard for shard in shards if shard.index.header.samples and not shard.index.header.records]:
                raise wrong_index(empty[0])
            folder = folder or default_index_dir()
            self._parquet = ParquetReader(shards, self._read_records, self._table.starts, columns, folder)
        self._read_bytes = LARGE_READ_BYTES if self.is_remote or self._parquet else SMALL_READ_BYTES

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, samples: Numbers) -> Raw:
        if not self._parquet:
            return Raw(samples, self._table.layout[samples].tolist(), self._read_records(samples))
        shards = self._shards_of(samples)
        is_parquet = self._is_parquet[shards]
        # A Parquet file's first record stands for each of its rows.
        records = self._table.starts[shards] + np.where(is_parquet, 0, samples - self.starts[shards])
        layouts, positions = self._table.layout[records], np.flatnonzero(is_parquet)
        fields = _merged(
            is_parquet.repeat(np.array(self._counts)[layouts]),
            lambda: [b""] * len(positions),
            lambda: self._read_records(records[~is_parquet]),
        )
        tables = self._parquet.read(samples[positions], positions, self.sample_bytes) if len(positions) else ()
        return Raw(samples, layouts.tolist(), fields, tables)

    def read_many(self, batches: list[Numbers]) -> list[Raw]:
        """In one read, so that neighbours share a request whichever batches they are in."""
        return (
            [self.read(batches[0])]
            if len(batches) == 1
            else self.cut(self.read(np.concatenate(batches)), map(len, batches))
        )

    def cut(self, raw: Raw, sizes: Iterable[int]) -> list[Raw]:
        parts, counts, start, field = [], self._counts, 0, 0
        for size in sizes:
            layouts = raw.layouts[start : start + size]
            count = counts[0] * size if len(counts) == 1 else sum(map(counts.__getitem__, layouts))
            tables = [part for rows in raw.tables if len((part := rows.part(start, start + size)).positions)]
            parts.append(Raw(raw.samples[start : start + size], layouts, raw.fields[field : field + count], tables))
            start, field = start + size, field + count
        return parts

    def stream(self, batches: Iterable[Numbers]) -> Generator[Raw, None, None]:
        """Reads each batch. Remote ones are fetched one read ahead."""
        groups = grouped(batches, self._read_bytes // max(self.sample_bytes, LEAST_SAMPLE_BYTES))
        if self.is_remote:
            yield from read_ahead(self.read_many, groups)
            return
        # malloc gives the top of its heap back when a batch there is freed, and the page faults of taking it again
        # cost more than the reading. Holding on to the highest member of the latest reads prevents that.
        highest = collections.deque[bytes](maxlen=2)
        for raws in map(self.read_many, groups):
            if MIN_HELD_SAMPLE_BYTES <= self.sample_bytes <= MAX_HELD_SAMPLE_BYTES:
                on_heap = (field for raw in raws for field in raw.fields if len(field) > KIB)
                highest.append(max(on_heap, key=id, default=b""))
            yield from raws

    def split(self, raw: Raw) -> Iterator[tuple[Layout, list[bytes]]]:
        start = 0
        for number in raw.layouts:
            layout = self.layouts[number]
            yield layout, raw.fields[start : start + len(layout)]
            start += len(layout)

    def in_order(self, start: int = 0, stop: int | None = None) -> Iterator[Numbers]:
        """The numbers from `start` to `stop`, by default all, in batches of a bounded size."""
        step = max(1, SMALL_READ_BYTES // max(self.sample_bytes, LEAST_SAMPLE_BYTES))
        end = len(self) if stop is None else stop
        return (np.arange(first, min(first + step, end)) for first in range(start, end, step))

    def keys(self, raw: Raw) -> list[str]:
        decoders = {names.KEY: tar.text, names.SPLIT_KEY: names.key_in_header}
        return [
            row_key if layout[0] in names.ROWS else decoders[layout[0]](fields[0])
            for row_key, (layout, fields) in zip(self.row_keys(raw.samples), self.split(raw), strict=True)
        ]

    def row_keys(self, samples: Numbers) -> list[str]:
        shards, prefixes = self._shards_of(samples), self._stems
        rows = (samples - self.starts[shards]).tolist()
        return [f"{prefixes[shard]}/{row}" for shard, row in zip(shards.tolist(), rows, strict=True)]

    def describe(self, raw: Raw, position: int) -> str:
        return f"sample {self.keys(raw)[position]!r} of {self.shards[self._shards_of(raw.samples)[position]].name}"

    @functools.cached_property
    def _stems(self) -> list[str]:
        return stems(self.shards)

    def _shards_of(self, samples: Numbers) -> Numbers:
        return self.starts[1:].searchsorted(samples, "right")

    def _read_records(self, records: Numbers) -> list[bytes]:
        if not self.is_remote:
            return self._local.read(records)
        is_remote = self._is_remote[self._table.starts[1:].searchsorted(records, "right")]
        return _merged(
            is_remote[self._table.locate(records).record],
            lambda: self._remote.read(self._table.locate(records[is_remote])),
            lambda: self._local.read(records[~is_remote]),
        )


def grouped(batches: Iterable[Numbers], samples: int) -> Iterator[list[Numbers]]:
    """Groups of just over that many samples, going by the first batch of each."""
    rest = iter(batches)
    return ([first, *itertools.islice(rest, samples // len(first))] for first in rest)


def read_ahead(
    read: Callable[[list[Numbers]], list[Any]], groups: Iterable[list[Numbers]]
) -> Generator[Any, None, None]:
    """Yields the batches of each group, while a thread reads the next."""
    pool = ThreadPoolExecutor(1, "tensorway-shards-ahead")
    try:
        pending = itertools.chain((pool.submit(read, group) for group in groups), [None])
        for current, _ in itertools.pairwise(pending):
            assert current
            raws = current.result()
            # Each batch is let go as it is delivered.
            raws.reverse()
            while raws:
                yield raws.pop()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def stems(shards: Sequence[Shard]) -> list[str]:
    """How the keys of rows start: their file's path below the shared folder, with its extension only if need be."""
    shared = os.path.commonprefix([shard.name for shard in shards]).rfind("/") + 1  # noqa: RUF071
    paths = ["/".join(part for part in shard.name[shared:].split("/") if part.strip(".")) for shard in shards]
    bare = [scan.split_name(path)[0] for path in paths]
    return bare if len(set(bare)) == len(bare) else paths


def _merged(which: Numbers, if_true: Callable[[], list[bytes]], if_false: Callable[[], list[bytes]]) -> list[bytes]:
    if which.all() or not which.any():
        return if_true() if which[0] else if_false()
    sources = iter(if_false()), iter(if_true())
    return [next(sources[each]) for each in which.tolist()]
