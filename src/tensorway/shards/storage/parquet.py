"""Rows of Parquet by number. A row group decodes only as a whole, so decoded ones are kept."""

import collections
import contextlib
import functools
import itertools
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_hexdigest

from tensorway.shards.errors import ShardError, describe
from tensorway.shards.format import index
from tensorway.shards.format.index import Numbers
from tensorway.shards.format.parquet import Footer, arrow, with_plain_types
from tensorway.shards.storage import disk
from tensorway.shards.storage.catalog import Shard
from tensorway.shards.storage.processes import PerProcess
from tensorway.shards.storage.records import wrong_index
from tensorway.units import MIB

MAX_DECODED_BYTES = 64 * MIB
# Linux allows a process 65,530 mappings by default.
MAX_MAPPED_GROUPS = 16384
# Once memory is full, a group is kept on disk if less than this share of it is read for each time that it is decoded.
# That shows when it is decoded again, or at once when one read is scattered over many groups.
MIN_USED_SHARE = 1 / 8
_MANY_GROUPS = 8
MIN_FREE_DISK_SHARE = 0.05
_FETCHED_AT_ONCE_BYTES = 16 * MIB
# An Arrow array holds at most 2 GiB of text.
_TABLE_BYTES = 256 * MIB
_FOOTERS_KEPT = 64
_HASH_BYTES = 8


class Rows(NamedTuple):
    """Some of the rows that were asked for: their positions in the request, in order, and an Arrow table of them."""

    positions: Numbers
    table: Any

    def part(self, start: int, stop: int) -> "Rows":
        first, last = self.positions.searchsorted([start, stop]).tolist()
        return Rows(self.positions[first:last] - start, self.table.slice(first, last - first))

    def __reduce__(self) -> tuple[Any, ...]:
        # A slice would take the whole of its table along.
        return Rows, (self.positions, self.table.take(np.arange(len(self.positions))))


class _Tables:
    """Arrow tables by row group. The least recently used go first, and the newest stays whatever it weighs."""

    def __init__(self, limit: int, weigh: Callable[[Any], int]) -> None:
        self._limit, self._weigh, self._total = limit, weigh, 0
        self._tables = collections.OrderedDict[int, Any]()

    def has_room(self, table: Any) -> bool:
        return self._total + self._weigh(table) <= self._limit

    def get(self, group: int) -> Any:
        if group in self._tables:
            self._tables.move_to_end(group)
        return self._tables.get(group)

    def add(self, group: int, table: Any) -> None:
        self._tables[group] = table
        self._total += self._weigh(table)
        while self._total > self._limit and len(self._tables) > 1:
            self._total -= self._weigh(self._tables.popitem(last=False)[1])


class _Kept:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.decoded = _Tables(MAX_DECODED_BYTES, lambda table: int(table.get_total_buffer_size()))
        self.mapped = _Tables(MAX_MAPPED_GROUPS, lambda table: 1)
        self.footers: dict[int, Footer] = {}
        self.rows_decoded, self.rows_read = collections.Counter[int](), collections.Counter[int]()


class ParquetReader:
    """`read_records` gives checked bytes by record number, and `first_records` is where each shard's records start."""

    def __init__(
        self,
        shards: Sequence[Shard],
        read_records: Callable[[Numbers], list[bytes]],
        first_records: Numbers,
        columns: Collection[str] | None,
        folder: Path,
    ) -> None:
        self._shards, self._read_records, self._first_records = shards, read_records, first_records
        self._columns, self._folder = columns, folder
        headers = [shard.index.header for shard in shards]
        # Each group's shard, its number there, and its first row among all the samples. Other shards count as one.
        rows = [header.row_groups if header.format == "parquet" else [header.samples] for header in headers]
        self._groups = [(shard, number) for shard, each in enumerate(rows) for number in range(len(each))]
        self._starts = np.cumsum([0, *itertools.chain.from_iterable(rows)])
        self._kept = PerProcess(_Kept)

    def read(self, samples: Numbers, positions: Numbers, sample_bytes: int) -> list[Rows]:
        """In as few tables as their schemas and their size allow. A row with none of the columns is in none."""
        order = samples.argsort()
        groups, firsts = np.unique(self._starts[1:].searchsorted(samples[order], "right"), return_index=True)
        by_group = dict(zip(groups.tolist(), np.split(order, firsts[1:]), strict=True))
        rows_in_table = max(_TABLE_BYTES // max(sample_bytes, 1), 1)
        schemas, parts = list[Any](), collections.defaultdict[tuple[int, int], list[Rows]](list)
        rows_touched = (self._starts[groups + 1] - self._starts[groups]).sum()
        is_scattered = len(groups) >= _MANY_GROUPS and len(samples) < rows_touched * MIN_USED_SHARE
        with (kept := self._kept()).lock:
            for group, table in self._tables(list(by_group), kept, is_scattered):
                kept.rows_read[group] += len(its := by_group[group])
                if table.schema not in schemas:
                    schemas.append(table.schema)
                for part in set((its // rows_in_table).tolist()) if table.num_columns else ():
                    taken = its[its // rows_in_table == part]
                    rows = Rows(positions[taken], table.take(samples[taken] - self._starts[group]))
                    parts[part, schemas.index(table.schema)].append(rows)
        return [_joined(parts.pop(key)) for key in list(parts)]

    def _tables(self, groups: list[int], kept: _Kept, is_scattered: bool) -> Iterator[tuple[int, Any]]:
        missing = []
        for group in groups:
            table = kept.decoded.get(group)
            if table is not None or (table := kept.mapped.get(group)) is not None:
                yield group, table
            elif (table := _load_copy(self._copy_path(group))) is not None:
                kept.mapped.add(group, table)
                yield group, table
            else:
                missing.append(group)
        for group, table in self._decode(missing, kept):
            is_wasted = is_scattered or kept.rows_read[group] < kept.rows_decoded[group] * MIN_USED_SHARE
            if kept.decoded.has_room(table) or not is_wasted or not self._save(group, table):
                kept.decoded.add(group, table)
            kept.rows_decoded[group] += int(self._starts[group + 1] - self._starts[group])
            yield group, table

    def _decode(self, groups: list[int], kept: _Kept) -> Iterator[tuple[int, Any]]:
        """The chunks of several groups are fetched in one read, so that remote requests merge and overlap."""
        wanted, size = [], 0
        for group in groups:
            shard, number = self._groups[group]
            with self._naming(group):
                footer = self._footer(shard, kept)
                columns = [name for name in footer.columns if self._columns is None or name in self._columns]
                chunks = list(footer.chunks(number, columns))
            wanted.append((group, footer, columns, chunks))
            size += sum(size for _, _, size in chunks)
            if size < _FETCHED_AT_ONCE_BYTES and group != groups[-1]:
                continue
            records = [self._first_records[self._groups[each[0]][0]] + chunk[0] for each in wanted for chunk in each[3]]
            pieces = iter(self._read_records(np.array(records)) if records else [])
            for each, footer, columns, chunks in wanted:
                with self._naming(each):
                    file = footer.file({offset: next(pieces) for _, offset, _ in chunks})
                    table = with_plain_types(file.read_row_group(self._groups[each][1], columns, use_threads=False))
                yield each, table
            wanted, size = [], 0

    def _footer(self, shard: int, kept: _Kept) -> Footer:
        if shard not in kept.footers:
            if len(kept.footers) == _FOOTERS_KEPT:
                kept.footers.clear()
            [data] = self._read_records(self._first_records[shard + 1 : shard + 2] - 1)
            footer = Footer(data)
            if tuple(footer.row_groups) != self._shards[shard].index.header.row_groups:
                raise wrong_index(self._shards[shard])
            kept.footers[shard] = footer
        return kept.footers[shard]

    @contextlib.contextmanager
    def _naming(self, group: int) -> Iterator[None]:
        try:
            yield
        except (arrow().ArrowException, ValueError, OverflowError) as error:
            shard, number = self._groups[group]
            problem = f"Cannot decode row group {number} of {self._shards[shard].name}: {describe(error)}"
            raise ShardError(f"{problem} Leave out the column with columns=.") from error

    @functools.cached_property
    def _columns_hash(self) -> str:
        return xxh3_64_hexdigest(ascii(self._columns and sorted(self._columns)).encode())

    def _copy_path(self, group: int) -> Path:
        shard, number = self._groups[group]
        digest = self._shards[shard].index.header.digest.hex()
        return self._folder / f"{digest}-{number}-{self._columns_hash}{index.COPY_EXTENSION}"

    def _save(self, group: int, table: Any) -> bool:
        """Writes Arrow's stream format, and its hash. Without room, the group is only slower to read."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            usage = shutil.disk_usage(self._folder)
            if usage.free - table.nbytes > usage.total * MIN_FREE_DISK_SHARE:
                sink = arrow().BufferOutputStream()
                with arrow().ipc.new_stream(sink, table.schema) as writer:
                    writer.write_table(table)
                with disk.replacing(self._copy_path(group)) as file:
                    file.writelines([data := sink.getvalue(), xxh3_64(data).digest()])
                return True
        return False


def _joined(parts: list[Rows]) -> Rows:
    positions = np.concatenate([part.positions for part in parts])
    order = positions.argsort()
    return Rows(positions[order], arrow().concat_tables([part.table for part in parts]).take(order))


def _load_copy(path: Path) -> Any:
    """None if it is missing or damaged."""
    with contextlib.suppress(OSError), arrow().memory_map(str(path)) as file:
        data = file.read_buffer()
        if xxh3_64_digest(data[:-_HASH_BYTES]) == data[-_HASH_BYTES:].to_pybytes():
            return arrow().ipc.open_stream(data[:-_HASH_BYTES]).read_all()
    return None
