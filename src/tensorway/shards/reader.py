"""Samples' bytes by number, from any mix of local and remote shards."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tensorway.cache.client import Cache
from tensorway.shards import names, tar
from tensorway.shards.catalog import Shard
from tensorway.shards.files import RemoteFile
from tensorway.shards.index import Layout, Numbers
from tensorway.shards.local import LocalReader
from tensorway.shards.remote import RemoteReader
from tensorway.shards.table import Table
from tensorway.units import KIB, MIB

# Small batches are read several at a time. Locally that spreads the cost of locating them, and stays within the CPU's
# cache; remotely it gives requests to merge and to overlap.
LOCAL_WINDOW_BYTES = 512 * KIB
REMOTE_WINDOW_BYTES = 4 * MIB
MIN_HELD_SAMPLE_BYTES = 8 * KIB
MAX_HELD_SAMPLE_BYTES = 32 * MIB


class Raw(NamedTuple):
    """Some samples, undecoded: the fields of one after those of another."""

    samples: Numbers
    layouts: list[int]
    fields: list[bytes]


class Reader:
    def __init__(self, shards: Sequence[Shard], cache: Cache | None = None) -> None:
        self.shards = shards
        self._is_remote = np.array([isinstance(shard.file, RemoteFile) for shard in shards])
        self.table = Table(shards, with_checksums=bool(self._is_remote.any()))
        self._local = LocalReader(shards, self.table)
        self._remote = RemoteReader(shards, self.table.checksum, cache) if self._is_remote.any() else None
        self._sample_bytes = sum(shard.stamp.size for shard in shards) // max(len(self.table), 1)

    def read(self, samples: Numbers) -> Raw:
        return Raw(samples, self.table.layout[samples].tolist(), self._read_fields(samples))

    def stream(self, batches: Iterable[Numbers]) -> Iterator[Raw]:
        """Reads each batch. Remote ones are fetched a window ahead."""
        windows = self._windows(batches, REMOTE_WINDOW_BYTES if self._remote else LOCAL_WINDOW_BYTES)
        if not self._remote:
            # malloc gives the top of its heap back when a batch there is freed, and the page faults of taking it again
            # cost more than the reading. Holding on to the highest member of the latest windows prevents that.
            highest = collections.deque[bytes](maxlen=2)
            for window in map(self._read_window, windows):
                if MIN_HELD_SAMPLE_BYTES <= self._sample_bytes <= MAX_HELD_SAMPLE_BYTES:
                    on_heap = (field for raw in window for field in raw.fields if len(field) > KIB)
                    highest.append(max(on_heap, key=id, default=b""))
                yield from window
            return
        pool = ThreadPoolExecutor(1, "tensorway-shards-ahead")
        try:
            pending = itertools.chain((pool.submit(self._read_window, window) for window in windows), [None])
            for current, _ in itertools.pairwise(pending):
                assert current
                yield from current.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def split(self, raw: Raw) -> Iterator[tuple[Layout, list[bytes]]]:
        start = 0
        for number in raw.layouts:
            layout = self.table.layouts[number]
            yield layout, raw.fields[start : start + len(layout)]
            start += len(layout)

    def in_order(self) -> Iterator[Numbers]:
        """Every sample's number, in batches of a bounded size."""
        step = max(1, LOCAL_WINDOW_BYTES // max(self._sample_bytes, 1))
        return (np.arange(start, min(start + step, len(self.table))) for start in range(0, len(self.table), step))

    def keys(self, raw: Raw) -> list[str]:
        return [
            names.key_in_header(fields[0]) if layout[0] == names.SPLIT_KEY else tar.text(fields[0])
            for layout, fields in self.split(raw)
        ]

    def describe(self, raw: Raw, position: int) -> str:
        return f"sample {self.keys(raw)[position]!r} of {self.shards[self.table.shard_of(raw.samples)[position]].name}"

    def _windows(self, batches: Iterable[Numbers], limit_bytes: int) -> Iterator[list[Numbers]]:
        window, size = [], 0
        for batch in batches:
            window.append(batch)
            size += len(batch) * self._sample_bytes
            if size >= limit_bytes:
                yield window
                window, size = [], 0
        if window:
            yield window

    def _read_window(self, batches: list[Numbers]) -> list[Raw]:
        if len(batches) == 1:
            return [self.read(batches[0])]
        _, layouts, fields = self.read(np.concatenate(batches))
        counts = self.table.field_counts
        cut, sample, field = [], 0, 0
        for batch in batches:
            its_layouts = layouts[sample : sample + len(batch)]
            size = counts[0] * len(batch) if len(counts) == 1 else sum(map(counts.__getitem__, its_layouts))
            cut.append(Raw(batch, its_layouts, fields[field : field + size]))
            sample, field = sample + len(batch), field + size
        return cut

    def _read_fields(self, samples: Numbers) -> list[bytes]:
        if not self._remote or not (is_remote := self._is_remote[self.table.shard_of(samples)]).any():
            return self._local.read(samples)
        places = self.table.locate(samples)
        if is_remote.all():
            return self._remote.read(places)
        sources = [iter(self._read_fields(samples[which])) for which in (~is_remote, is_remote)]
        return [next(sources[which]) for which in is_remote[places.owner].tolist()]
