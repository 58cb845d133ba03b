"""All the shards' indexes as one set of columns, so that a batch is located in a few array operations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorway import _native
from tensorway.shards import index
from tensorway.shards.catalog import Shard
from tensorway.shards.errors import ShardError
from tensorway.shards.index import Layout, Numbers
from tensorway.units import MIB


class Places(NamedTuple):
    """Where some samples lie. Sample i has the fields from `bounds[i]` to `bounds[i + 1]`."""

    shard: Numbers
    base: Numbers
    bounds: Numbers
    # For each field: its sample, its place in the table, its distance from that sample's base, and its size.
    owner: Numbers
    row: Numbers
    distance: Numbers
    size: Numbers

    def ranges(self) -> tuple[Numbers, Numbers, Numbers]:
        """Each field's shard, offset and size."""
        return self.shard[self.owner], self.base[self.owner] + self.distance, self.size


def wrong_index(shard: Shard) -> ShardError:
    return ShardError(f"The index of {shard.name} does not fit it. Run: tensorway shards index --force")


class Table:
    """A small sample takes about 9 bytes here, and 4 for each field."""

    def __init__(self, shards: Sequence[Shard], *, with_checksums: bool) -> None:
        headers = [shard.contents.header for shard in shards]
        self.starts = np.cumsum([0] + [header.samples for header in headers])
        rows = np.cumsum([0] + [header.fields for header in headers])
        numbers: dict[Layout, int] = {}
        renumbered = [[numbers.setdefault(each, len(numbers)) for each in s.contents.layouts] for s in shards]
        self.layouts = list(numbers)
        self._counts = index.field_counts(self.layouts)
        self.field_counts: list[int] = self._counts.tolist()

        widths = np.max([header.widths for header in headers], axis=0)
        self.layout = np.empty(len(self), np.min_scalar_type(len(numbers)))
        self._base = np.empty(len(self), f"u{widths[1]}")
        self._first = np.zeros(len(self) + 1, np.min_scalar_type(rows[-1]))
        self._distance, self._size = (np.empty(rows[-1], f"u{width}") for width in widths[2:4])
        self.checksum = np.empty(rows[-1] * with_checksums, np.uint32)
        for number, shard in enumerate(shards):
            samples, fields = slice(*self.starts[number : number + 2]), slice(*rows[number : number + 2])
            columns = [self.layout[samples], self._base[samples], self._distance[fields], self._size[fields]]
            shard.contents.read_columns([*columns, self.checksum[fields]])
            is_sound = columns[0].max(initial=0) < max(len(renumbered[number]), 1)
            furthest = max(int(column.max(initial=0)) for column in columns[1:])
            if not is_sound or furthest > shard.stamp.size:
                raise wrong_index(shard)
            if self._number(samples, np.array(renumbered[number], self.layout.dtype)) != fields.stop:
                raise wrong_index(shard)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def shard_of(self, samples: Numbers) -> Numbers:
        return self.starts.searchsorted(samples, "right") - 1

    def locate(self, samples: Numbers) -> Places:
        counts = self._counts[self.layout[samples]]
        bounds = np.zeros(len(samples) + 1, np.int64)
        counts.cumsum(out=bounds[1:])
        owner = np.arange(len(samples)).repeat(counts)
        row = np.arange(len(owner)) + (self._first[samples].astype(np.int64) - bounds[:-1])[owner]
        base, distance, size = self._base[samples], self._distance[row], self._size[row]
        wide = np.int64
        return Places(
            self.shard_of(samples), base.astype(wide), bounds, owner, row, distance.astype(wide), size.astype(wide)
        )

    def for_mapping(self) -> _native.MappedShards:
        """With no shard added yet."""
        return _native.MappedShards(self._first, self._base, self._distance, self._size)

    def _number(self, samples: slice, layout_numbers: Numbers) -> int:
        """Gives a shard's samples the table's numbers for their layouts and first fields. Returns where they end."""
        end = int(self._first[samples.start])
        for start in range(samples.start, samples.stop, MIB // 4):
            stop = min(start + MIB // 4, samples.stop)
            self.layout[start:stop] = layout = layout_numbers[self.layout[start:stop]]
            self._first[start + 1 : stop + 1] = ends = self._counts[layout].cumsum() + end
            end = int(ends[-1])
        return end
