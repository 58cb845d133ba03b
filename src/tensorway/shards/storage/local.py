"""Reads records from files on this host."""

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
from tensorway.shards.errors import ShardError, describe
from tensorway.shards.format.index import Numbers
from tensorway.shards.storage.catalog import Shard
from tensorway.shards.storage.files import LocalFile, local_stamp
from tensorway.shards.storage.processes import PerProcess
from tensorway.shards.storage.records import Fields, RecordTable, damaged, wrong_index
from tensorway.units import KIB, MIB

# A mapping pays where a system call costs more than the copy, and where one fault maps samples that this process will
# come back for. So it is for small samples that fit in memory, once a share of them has been read.
MAX_MAPPED_SAMPLE_BYTES = 8 * KIB
MAX_MAPPED_SHARDS = 4096
ALWAYS_FITS_BYTES = 128 * MIB
MIN_MAPPED_SAMPLES = 16
SHARE_READ_BEFORE_MAPPING = 1 / 128

# The descriptors that all readers keep open. They leave most of the process's limit to the rest of the program.
_kept: set[int] = set()
_opening = PerProcess(threading.Lock)


class LocalReader:
    def __init__(self, shards: Sequence[Shard], table: RecordTable) -> None:
        self._shards, self._table = shards, table
        self._records_until_mapping = table.starts[-1] * SHARE_READ_BEFORE_MAPPING
        self._descriptors = np.full(len(shards), -1)
        self._is_cold = False
        weakref.finalize(self, _close, self._descriptors)
        _native.set_copy_threads(host.copy_threads())

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalReader, (self._shards, self._table)

    def read(self, records: Numbers) -> list[bytes]:
        blocks = _blocks_read()
        pieces = self._read_mapped(records) or self._read_fields(self._table.locate(records))
        self._is_cold = _blocks_read() != blocks
        return pieces

    def _read_mapped(self, records: Numbers) -> list[bytes] | None:
        """None leaves them to system calls, which also name any fault."""
        if len(records) < MIN_MAPPED_SAMPLES or self._records_until_mapping > 0 or self._is_cold or not self._mapped:
            return None
        return self._mapped.read(records, MAX_MAPPED_SAMPLE_BYTES * len(records))

    @functools.cached_property
    def _mapped(self) -> _native.MappedShards | None:
        are_local = all(isinstance(shard.file, LocalFile) for shard in self._shards)
        size = sum(shard.stamp.size for shard in self._shards)
        fits = size <= ALWAYS_FITS_BYTES or size <= host.available_memory() / 2
        if are_local and fits and len(self._shards) <= MAX_MAPPED_SHARDS:
            with contextlib.suppress(OSError, ShardError):
                mapped = self._table.for_mapping()
                for number, shard in enumerate(self._shards):
                    if shard.index.header.records:
                        with io.FileIO(self._open(number)) as file:
                            mapped.add(file.fileno(), shard.stamp.size, shard.index.header.records)
                return mapped
        return None

    def _read_fields(self, fields: Fields) -> list[bytes]:
        if fields.size.sum() <= MAX_MAPPED_SAMPLE_BYTES * (count := fields.record[-1] + 1):
            self._records_until_mapping -= count
        descriptors = self._descriptors[fields.shard]
        if descriptors.min() < 0:
            self._keep_open(np.unique(fields.shard[descriptors < 0]).tolist())
            descriptors = self._descriptors[fields.shard]
        if descriptors.min() >= 0:
            return self._read(descriptors, fields)
        pieces = np.empty(len(descriptors), object)
        for number in np.unique(fields.shard).tolist():
            its = np.flatnonzero(fields.shard == number)
            with contextlib.ExitStack() as stack:
                if (descriptor := self._descriptors[number]) < 0:
                    stack.callback(os.close, descriptor := self._open(number))
                pieces[its] = np.array(self._read(np.full(len(its), descriptor), fields.take(its)), object)
        return list(pieces)

    def _read(self, descriptors: Numbers, fields: Fields) -> list[bytes]:
        pieces = _native.read_fields(descriptors, fields.offset, fields.size, fields.checksum, self._is_cold)
        if (bad := len(pieces)) < len(descriptors):
            shard = self._shards[fields.shard[bad]]
            raise _fault(shard, int(descriptors[bad]), int(fields.offset[bad]), int(fields.size[bad]))
        return pieces

    def _keep_open(self, numbers: list[int]) -> None:
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4 - len(_kept)
        with _opening():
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


def _fault(shard: Shard, descriptor: int, offset: int, size: int) -> ShardError:
    """Why a field did not come whole and right."""
    if offset + size > shard.stamp.size:
        return wrong_index(shard)
    try:
        if (end := os.fstat(descriptor).st_size) < offset + size:
            return ShardError(f"{shard.name} was cut at offset {end} while it was in use. Restore it.")
        os.pread(descriptor, size, offset)
    except OSError as error:
        return ShardError(f"Cannot read {shard.name} at offset {offset}: {describe(error)}")
    return damaged(shard.name, offset)


def _close(descriptors: Numbers) -> None:
    for descriptor in descriptors[descriptors >= 0].tolist():
        _kept.discard(descriptor)
        os.close(descriptor)
    descriptors[:] = -1


def _blocks_read() -> int:
    """Rises when this thread reads what the page cache does not have."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
