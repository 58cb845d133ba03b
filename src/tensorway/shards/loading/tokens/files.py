"""Tokens in flat .bin and .npy files."""

import bisect
import contextlib
import io
import itertools
import math
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_64, xxh3_64_intdigest

from tensorway import _native
from tensorway.errors import UsageError
from tensorway.shards.errors import ShardError, describe
from tensorway.shards.format.index import CHECKSUM_MASK, Numbers
from tensorway.shards.loading.tokens.index import TokenIndex
from tensorway.shards.loading.tokens.pieces import Pieces
from tensorway.shards.storage import sources
from tensorway.shards.storage.catalog import default_index_dir
from tensorway.shards.storage.files import File, LocalFile, RemoteFile
from tensorway.shards.storage.remote import CONCURRENT_REQUESTS, MAX_MERGED_BYTES
from tensorway.units import KIB

_MAX_NPY_HEADER_BYTES = 16 * KIB
# llm.c starts a file with 256 numbers of 32 bits: a magic one, a version, and the count of tokens.
_LLM_C_DTYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLM_C_HEADER_BYTES = KIB


class _Extent(NamedTuple):
    """The tokens of a flat file."""

    file: File
    offset: int
    size: int
    dtype: np.dtype[Any]


class TokenFiles:
    """The index has the checksum of each sequence, and last that of them all."""

    repeats = True

    def __init__(self, source: sources.Source, length: int, eos: int | None, dtype: DTypeLike | None) -> None:
        self._extents = [_extent(file, dtype) for file in sources.find_shards(source)]
        first = self._extents[0]
        if other := next((each for each in self._extents if each.dtype != first.dtype), None):
            raise UsageError(f"{first.file.name} holds {first.dtype}, and {other.file.name} {other.dtype}. Mix them.")
        if eos is not None and eos > np.iinfo(first.dtype).max:
            raise UsageError(f"eos is {eos}, which no {first.dtype} of {first.file.name} can be. Check eos and dtype.")
        self._length, self._dtype = length, first.dtype
        self._sequence_bytes = length * first.dtype.itemsize
        # Where each file's tokens start among the bytes of all, and what to add to those to get an offset in it.
        self._starts = np.cumsum([0] + [extent.size for extent in self._extents])
        self._shifts = [extent.offset for extent in self._extents] - self._starts[:-1]
        self.size_bytes, self.block_bytes = int(self._starts[-1]), 0
        self.total = self.size_bytes // first.dtype.itemsize
        self.is_remote = not all(isinstance(extent.file, LocalFile) for extent in self._extents)
        self.index_folder = default_index_dir()
        # Not the files' times: tokens that changed in a file of the same size are damage until the user says otherwise.
        key = f"{[(extent.file.identity, extent.size) for extent in self._extents]} {self._sequence_bytes}"
        self._index = TokenIndex(self.index_folder, key, (self.total // length + 1,), self._build_index)
        self.fingerprint = f"{self._index.rows[-1]} {first.dtype.str}"

    def _build_index(self) -> Iterator[Numbers]:
        count, step, digest = self.total // self._length, MAX_MERGED_BYTES // self._sequence_bytes + 1, xxh3_64()
        for start in range(0, count, step):
            hashes = np.array(
                list(map(xxh3_64_intdigest, self._read(np.arange(start, min(start + step, count))))), "<u8"
            )
            digest.update(hashes.tobytes())
            yield hashes & CHECKSUM_MASK
        yield np.array([digest.intdigest() >> 1])

    def read(self, sequences: Numbers) -> tuple[Pieces, Numbers]:
        """Also where each sequence's pieces start among them, and where the last one's end."""
        stored = self._read_locally(sequences) or self._read_and_check(sequences)
        if not self._dtype.isnative:
            stored = [np.frombuffer(data, self._dtype).byteswap().tobytes() for data in stored]
        return Pieces(stored, np.full((len(stored), 2), self._length), self._dtype), np.arange(len(stored) + 1)

    def describe(self, sequence: int) -> str:
        number = bisect.bisect(self._starts, start := sequence * self._sequence_bytes) - 1
        extent = self._extents[number]
        return f"{extent.file.name} at offset {extent.offset + start - self._starts[number]}"

    def _read_locally(self, sequences: Numbers) -> list[bytes] | None:
        """None leaves them to the slower way, which reads across the ends of files, and names any fault."""
        if self.is_remote:
            return None
        starts = sequences * self._sequence_bytes
        files = self._starts[1:].searchsorted(starts, "right")
        descriptors = np.empty(len(self._extents), np.int64)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for number in set(files.tolist()):
                file = self._extents[number].file
                assert isinstance(file, LocalFile)
                descriptors[number] = stack.enter_context(io.FileIO(file.path)).fileno()
            sizes, checksums = np.full(len(starts), self._sequence_bytes), self._index.rows[sequences].astype(np.uint32)
            stored = _native.read_fields(descriptors[files], starts + self._shifts[files], sizes, checksums, False)
            if len(stored) == len(sequences):
                return stored
        return None

    def _read_and_check(self, sequences: Numbers) -> list[bytes]:
        numbers, places = np.unique(sequences, return_inverse=True)
        stored = self._read(numbers)
        for number, data, checksum in zip(numbers.tolist(), stored, self._index.rows[numbers].tolist(), strict=True):
            if xxh3_64_intdigest(data) & CHECKSUM_MASK != checksum:
                raise ShardError(
                    f"The tokens in {self.describe(number)} differ from their checksum: the file is damaged, or has "
                    f"changed. Restore it; or, if the change is meant, delete {self._index.path}."
                )
        return [stored[place] for place in places.tolist()]

    def _read(self, numbers: Numbers) -> list[bytes]:
        """Ascending sequences, with one read for each run of neighbours."""
        in_block = numbers * self._sequence_bytes // MAX_MERGED_BYTES
        runs = np.split(numbers, np.flatnonzero((np.diff(numbers) > 1) | (np.diff(in_block) > 0)) + 1)
        with ThreadPoolExecutor(CONCURRENT_REQUESTS, "tensorway-shards") as pool:
            return list(itertools.chain.from_iterable((pool.map if self.is_remote else map)(self._read_run, runs)))

    def _read_run(self, numbers: Numbers) -> list[bytes]:
        start, stop, data = int(numbers[0]) * self._sequence_bytes, int(numbers[-1] + 1) * self._sequence_bytes, b""
        while start < stop:
            number = bisect.bisect(self._starts, start) - 1
            file, size = self._extents[number].file, min(stop, int(self._starts[number + 1])) - start
            try:
                piece = file.read(start + int(self._shifts[number]), size)
            except OSError as error:
                raise ShardError(f"Cannot read {file.name}: {describe(error)} Restore it.") from error
            if len(piece) < size:
                raise ShardError(f"{file.name} was cut while it was in use. Restore it.")
            data, start = data + piece, start + size
        return [data[at : at + self._sequence_bytes] for at in range(0, len(data), self._sequence_bytes)]


def _extent(file: File, given: DTypeLike | None) -> _Extent:
    suffix, size = (
        Path(file.name.partition("?")[0] if "://" in file.name else file.name).suffix.lower(),
        file.stamp().size,
    )
    if suffix not in (".bin", ".npy"):
        raise UsageError(f"{file.name} is no .bin or .npy file of tokens. For shards, pass Dataset(source).")
    if isinstance(file, RemoteFile) and not file.serves_ranges(size):
        file.copies = default_index_dir()
    head, offset = file.read(0, min(size, _MAX_NPY_HEADER_BYTES)) if size else b"", 0
    if header := _header(file, suffix, head):
        offset, shape, dtype = header
        if given is not None and np.dtype(given) != dtype:
            raise UsageError(
                f"dtype is {np.dtype(given)}, but {file.name} says that it holds {dtype}. Leave dtype out."
            )
        if size - offset != math.prod(shape) * dtype.itemsize:
            raise ShardError(f"{file.name} is cut or damaged: its size does not fit the shape {shape}. Restore it.")
    elif given is None:
        raise UsageError(f"{file.name} does not say how wide its tokens are. Pass dtype, such as 'uint16'.")
    elif size % (dtype := np.dtype(given)).itemsize:
        raise ShardError(f"The {size:,} bytes of {file.name} are no whole number of {dtype}. Check dtype and the file.")
    if dtype.kind not in "iu":
        raise UsageError(f"Tokens are whole numbers, and {file.name} would give {dtype}. Check dtype and the file.")
    return _Extent(file, offset, size - offset, dtype)


def _header(file: File, suffix: str, head: bytes) -> tuple[int, tuple[int, ...], np.dtype[Any]] | None:
    """Its size, and the shape and dtype that it declares."""
    if name := _LLM_C_DTYPES.get(head[:8]):
        return _LLM_C_HEADER_BYTES, (int.from_bytes(head[8:12], "little"),), np.dtype(name)
    if suffix != ".npy" and not head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    try:
        is_first = np.lib.format.read_magic(stream := io.BytesIO(head)) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
    except ValueError as error:
        raise ShardError(f"{file.name} is not in NumPy's format. If it has no header, name it .bin.") from error
    if is_fortran:
        raise UsageError(f"{file.name} is stored by columns. Save numpy.ascontiguousarray of its tokens.")
    return stream.tell(), shape, dtype
