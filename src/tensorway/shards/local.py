"""Reads samples from files on this host."""

import contextlib
import functools
import io
import os
import resource
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorway import _native, host
from tensorway.shards.catalog import Shard
from tensorway.shards.errors import ShardError, describe
from tensorway.shards.files import LocalFile, local_stamp
from tensorway.shards.index import Numbers
from tensorway.shards.table import Places, Table, wrong_index
from tensorway.units import KIB, MIB

# Up to here, one read and a copy of each member out of it cost less than a read for each member.
MAX_SPAN_BYTES = 32 * KIB
# A mapping pays where a system call costs more than the copy, and where one fault maps samples that this process will
# come back for. So it is for small samples that fit in memory, once a share of them has been read.
MAX_MAPPED_SAMPLE_BYTES = 8 * KIB
MAX_MAPPED_SHARDS = 4096
ALWAYS_FITS_BYTES = 128 * MIB
MIN_MAPPED_SAMPLES = 16
SHARE_READ_BEFORE_MAPPING = 1 / 128

# The descriptors that all readers keep open. They leave most of the process's limit to the rest of the program.
_kept: set[int] = set()


class LocalReader:
    def __init__(self, shards: Sequence[Shard], table: Table) -> None:
        self._shards, self._table = shards, table
        self._descriptors = np.full(len(shards), -1)
        self._locks: dict[int, threading.Lock] = {}
        self._sizes = np.array([shard.stamp.size for shard in shards])
        self._samples_until_mapping = len(table) * SHARE_READ_BEFORE_MAPPING
        self._is_cold = False
        weakref.finalize(self, _close, self._descriptors)

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalReader, (self._shards, self._table)

    def read(self, samples: Numbers) -> list[bytes]:
        blocks = _blocks_read()
        fields = self._read_mapped(samples) or self._read_places(self._table.locate(samples))
        self._is_cold = _blocks_read() != blocks
        return fields

    def _read_mapped(self, samples: Numbers) -> list[bytes] | None:
        """None leaves them to system calls, which also name any fault."""
        if len(samples) < MIN_MAPPED_SAMPLES or self._samples_until_mapping > 0 or self._is_cold or not self._mapped:
            return None
        return self._mapped.read(samples, MAX_MAPPED_SAMPLE_BYTES * len(samples))

    def _read_places(self, places: Places) -> list[bytes]:
        end = places.distance + places.size
        span = np.maximum.reduceat(end, places.bounds[:-1])
        total = int(span.sum())
        if (outside := places.base + span > self._sizes[places.shard]).any():
            raise wrong_index(self._shards[places.shard[outside.argmax()]])
        if total > MAX_SPAN_BYTES * len(span):
            return self._read(*places.ranges())
        if total <= MAX_MAPPED_SAMPLE_BYTES * len(span):
            self._samples_until_mapping -= len(span)
        spans = self._read(places.shard, places.base, span)
        cuts = zip(places.owner.tolist(), places.distance.tolist(), end.tolist(), strict=True)
        return [spans[owner][start:stop] for owner, start, stop in cuts]

    @functools.cached_property
    def _mapped(self) -> _native.MappedShards | None:
        are_local = all(isinstance(shard.file, LocalFile) for shard in self._shards)
        fits = self._sizes.sum() <= ALWAYS_FITS_BYTES or self._sizes.sum() <= host.available_memory() / 2
        if are_local and fits and len(self._shards) <= MAX_MAPPED_SHARDS:
            with contextlib.suppress(OSError, ShardError):
                mapped = self._table.for_mapping()
                for number, shard in enumerate(self._shards):
                    with io.FileIO(self._open(number)) as file:
                        mapped.add(file.fileno(), shard.stamp.size, shard.contents.header.samples)
                return mapped
        return None

    def _read(self, shards: Numbers, offsets: Numbers, sizes: Numbers) -> list[bytes]:
        descriptors = self._descriptors[shards]
        if descriptors.min() < 0:
            self._keep_open(np.unique(shards[descriptors < 0]).tolist())
            descriptors = self._descriptors[shards]
        ranges, total = (descriptors.tolist(), sizes.tolist(), offsets.tolist()), int(sizes.sum())
        if descriptors.min() >= 0:
            try:
                pieces = self._read_open(*ranges)
                if sum(map(len, pieces)) == total:
                    return pieces
            except OSError:
                pass
        # Some shards cannot be kept open, or one has a fault, which this names.
        return list(map(self._read_one, shards.tolist(), *ranges))

    def _read_open(self, descriptors: list[int], sizes: list[int], offsets: list[int]) -> list[bytes]:
        if self._is_cold:
            # Lets the device work on the whole batch at once.
            for descriptor, size, offset in zip(descriptors, sizes, offsets, strict=True):
                os.posix_fadvise(descriptor, offset, size or 1, os.POSIX_FADV_WILLNEED)
        return list(map(os.pread, descriptors, sizes, offsets))

    def _read_one(self, number: int, kept: int, size: int, offset: int) -> bytes:
        descriptor = kept if kept >= 0 else self._open(number)
        name, data = self._shards[number].name, b""
        try:
            # One read gives at most 2 GiB.
            while len(data) < size and (piece := os.pread(descriptor, size - len(data), offset + len(data))):
                data += piece
        except OSError as error:
            raise ShardError(f"Cannot read {name} at offset {offset}: {describe(error)}") from error
        finally:
            if kept < 0:
                os.close(descriptor)
        if len(data) < size:
            raise ShardError(f"{name} was cut at offset {offset + len(data)} while it was in use. Restore it.")
        return data

    def _keep_open(self, numbers: list[int]) -> None:
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4 - len(_kept)
        # A lock for each process, since a fork may copy one that is held.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            for number in numbers[: max(room, 0)]:
                if self._descriptors[number] < 0:
                    self._descriptors[number] = descriptor = self._open(number)
                    _kept.add(descriptor)

    def _open(self, number: int) -> int:
        shard = self._shards[number]
        assert isinstance(shard.file, LocalFile)
        try:
            descriptor = os.open(shard.file.path, os.O_RDONLY)
        except OSError as error:
            raise ShardError(f"Cannot read {shard.name}: {describe(error)} Restore it.") from error
        if local_stamp(os.fstat(descriptor)) != shard.stamp:
            os.close(descriptor)
            raise ShardError(f"{shard.name} has changed since the dataset was opened. Open the dataset again.")
        return descriptor


def _close(descriptors: Numbers) -> None:
    for descriptor in descriptors[descriptors >= 0].tolist():
        _kept.discard(descriptor)
        os.close(descriptor)
    descriptors[:] = -1


def _blocks_read() -> int:
    """Rises when this thread reads what the page cache does not have."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
