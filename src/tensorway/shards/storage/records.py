"""All the shards' indexes as one set of columns, so that a batch is located in a few array operations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorway import _native
from tensorway.shards.errors import ShardError
from tensorway.shards.format import index
from tensorway.shards.format.index import Layout, Numbers
from tensorway.shards.storage.catalog import ACCEPT_CHANGE, Shard
from tensorway.units import MIB


class Fields(NamedTuple):
    """Where the fields of some records lie, those of one after those of another."""

    record: Numbers
    shard: Numbers
    offset: Numbers
    size: Numbers
    checksum: Numbers

    def take(self, which: Numbers) -> "Fields":
        return Fields(*(column[which] for column in self))


def wrong_index(shard: Shard) -> ShardError:
    return ShardError(f"The index of {shard.name} does not fit it. Run: tensorway shards index --force")


def damaged(name: str, offset: int) -> ShardError:
    return ShardError(
        f"{name} differs from its index at offset {offset}: it is damaged, or has changed. {ACCEPT_CHANGE}"
    )


class RecordTable:
    """A small record takes about 9 bytes here, and 8 for each field."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        headers = [shard.index.header for shard in shards]
        self.starts = np.cumsum([0] + [header.records for header in headers])
        rows = np.cumsum([0] + [header.fields for header in headers])
        numbers: dict[Layout, int] = {}
        renumbered = [[numbers.setdefault(each, len(numbers)) for each in shard.index.layouts] for shard in shards]
        self.layouts = list(numbers)
        self._counts = index.field_counts(self.layouts)

        widths, count = np.max([header.widths for header in headers], axis=0), self.starts[-1]
        self.layout = np.empty(count, np.min_scalar_type(len(numbers)))
        self._base = np.empty(count, f"u{widths[1]}")
        self._first = np.zeros(count + 1, np.min_scalar_type(rows[-1]))
        self._distance, self._size = (np.empty(rows[-1], f"u{width}") for width in widths[2:4])
        self._checksum = np.empty(rows[-1], np.uint32)
        for number, shard in enumerate(shards):
            records, fields = slice(*self.starts[number : number + 2]), slice(*rows[number : number + 2])
            columns = [self.layout[records], self._base[records], self._distance[fields], self._size[fields]]
            shard.index.read_columns([*columns, self._checksum[fields]])
            is_sound = not len(columns[0]) or columns[0].max() < len(renumbered[number])
            furthest = max(int(column.max(initial=0)) for column in columns[1:])
            if not is_sound or furthest > shard.stamp.size:
                raise wrong_index(shard)
            if self._number(records, np.array(renumbered[number], self.layout.dtype)) != fields.stop:
                raise wrong_index(shard)

    def locate(self, records: Numbers) -> Fields:
        counts = self._counts[self.layout[records]]
        ends = counts.cumsum()
        owner = np.arange(len(records)).repeat(counts)
        row = np.arange(len(owner)) + (self._first[records].astype(np.int64) - ends + counts)[owner]
        shard = self.starts[1:].searchsorted(records, "right")
        offset = self._base[records].astype(np.int64)[owner] + self._distance[row].astype(np.int64)
        return Fields(owner, shard[owner], offset, self._size[row].astype(np.int64), self._checksum[row])

    def for_mapping(self) -> _native.MappedShards:
        """With no shard added yet."""
        return _native.MappedShards(self._first, self._base, self._distance, self._size, self._checksum)

    def _number(self, records: slice, layout_numbers: Numbers) -> int:
        """Gives a shard's records the table's numbers for their layouts and first fields. Returns where they end."""
        end = int(self._first[records.start])
        for start in range(records.start, records.stop, MIB // 4):
            stop = min(start + MIB // 4, records.stop)
            self.layout[start:stop] = layout = layout_numbers[self.layout[start:stop]]
            self._first[start + 1 : stop + 1] = ends = self._counts[layout].cumsum() + end
            end = int(ends[-1])
        return end
