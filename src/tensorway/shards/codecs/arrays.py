"""NumPy's .npy and .npz, WebDataset's .ten, and the bounded unpacking of compressed members."""

import functools
import gzip
import io
import itertools
import math
import re
import struct
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.errors import UsageError
from tensorway.units import GIB, KIB, MIB, format_size

MAX_UNPACKED_BYTES = GIB
# A gzip member larger than this is measured before it is kept.
_UNMEASURED_BYTES = 32 * MIB
_MAX_ROW_BYTES = 64 * KIB
_NPY_VECTOR = re.compile(
    rb"\x93NUMPY\x01\x00v\x00\{'descr': '([<|][iu][1248])', 'fortran_order': False, 'shape': \((\d+),\), \} *\n"
)
_TEN_CHUNK = struct.Struct("<8sq")
_TEN_MAGIC = b"~TenBin~"
_TEN_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")

Array = NDArray[Any]


def gunzip(data: bytes) -> bytes:
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        # A read allocates what it asks for. Deflate packs at most 1032 to 1.
        unpacked = file.read(min(_UNMEASURED_BYTES, 1032 * len(data)))
        if not file.read(1):
            return unpacked
        # The trailer declares a size, but only modulo 4 GiB, and it may lie.
        _check_unpacked(int.from_bytes(data[-4:], "little"))
        while file.read(MIB):
            _check_unpacked(file.tell())
        size = file.tell()
        file.seek(0)
        return file.read(size)


def unzip(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
            raise ValueError("it is a zip with a kind of compression that neither NumPy nor torch writes")
        if (size := sum(entry.file_size for entry in entries)) > len(data):
            _check_unpacked(size)
        # Given no size, a read would unpack all that there is, whatever was declared.
        return {entry.filename: archive.open(entry).read(entry.file_size) for entry in entries}


def _check_unpacked(size: int) -> None:
    if size >= MAX_UNPACKED_BYTES:
        raise UsageError(
            f"It unpacks to {format_size(size)} or more, and the limit is under {format_size(MAX_UNPACKED_BYTES)}. "
            "Store it uncompressed, or give its suffix a function of your own in decode="
        )


def load_npy(data: bytes, unpickle: Any) -> Array:
    start = _npy_start(data)
    shape, dtype, order, size = _npy_header(data[:start])
    if dtype.hasobject:
        objects: Array = unpickle(data[start:])
        return objects
    if size > len(data) - start:
        raise ValueError(f"its header declares {size:,} bytes, and it has {len(data) - start:,}")
    return np.ndarray(shape, dtype, data, start, None, order).copy("K")


def stack_npy(column: list[bytes]) -> Array | None:
    """The arrays along a new first axis, if they are numbers that torch has, and all have the same header."""
    start = _npy_start(column[0])
    shape, dtype, order, size = _npy_header(column[0][:start])
    if dtype.kind not in "biufc" or not dtype.isnative or order != "C" or len(column[0]) != start + size:
        return None
    if (rows := as_rows(column)) is None or (rows[:, :start] != rows[0, :start]).any():
        return None
    return rows[:, start:].copy().view(dtype).reshape(len(column), *shape)


def vector_lengths(column: list[bytes]) -> tuple[np.dtype[Any], Array] | None:
    """For .npy members known to be vectors: their type, if it is one of integers, and how many follow each header."""
    first = _NPY_VECTOR.match(column[0])
    if not first or not all(map(bytes.startswith, column, itertools.repeat(column[0][: first.start(2)]))):
        return None
    dtype = np.dtype(first[1].decode())
    return dtype, (np.fromiter(map(len, column), np.int64, len(column)) - first.end()) / dtype.itemsize


def as_rows(column: list[bytes]) -> Array | None:
    """A matrix of bytes, if the members are of one size, and so small that a copy costs less than a call for each."""
    if len(column[0]) > _MAX_ROW_BYTES or len(set(map(len, column))) > 1:
        return None
    return np.frombuffer(b"".join(column), np.uint8).reshape(len(column), -1)


def _npy_start(data: bytes) -> int:
    start = 10 if data[6:7] == b"\x01" else 12
    start += int.from_bytes(data[8:start], "little")
    if not data.startswith(b"\x93NUMPY") or start > len(data) or start > MIB:
        raise ValueError("it is not in NumPy's .npy format")
    return start


# Parsing a header is nearly all of np.load's time, and a dataset has few distinct ones.
@functools.lru_cache(maxsize=1024)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any], Any, int]:
    # But documents of tokens have a header for each length.
    if vector := _NPY_VECTOR.fullmatch(header):
        dtype, count = np.dtype(vector[1].decode()), int(vector[2])
        return (count,), dtype, "C", count * dtype.itemsize
    file = io.BytesIO(header)
    major, _ = np.lib.format.read_magic(file)
    if major == 3:
        # This is version 2 in UTF-8, which has no public reader. Escapes in its Python literal say the same.
        text = header[12:].decode().encode("ascii", "backslashreplace")
        file = io.BytesIO(len(text).to_bytes(4, "little") + text)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if min(shape, default=0) < 0:
        raise ValueError(f"its header declares the shape {shape}")
    return shape, dtype, "F" if is_fortran else "C", math.prod(shape) * dtype.itemsize


def load_npz(data: bytes, unpickle: Any) -> dict[str, Any]:
    return {
        name.removesuffix(".npy"): load_npy(content, unpickle) if name.endswith(".npy") else content
        for name, content in unzip(data).items()
    }


def dump_npy(value: Any) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(value), allow_pickle=False)
    return file.getvalue()


def dump_npz(value: Mapping[str, Any]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in value.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), dump_npy(array), zipfile.ZIP_DEFLATED)
    return file.getvalue()


def load_ten(data: bytes) -> list[Array]:
    """Chunks padded to 64 bytes. Each array is a header (type, note, rank, shape) and then its data."""
    chunks, start = [], 0
    while start < len(data):
        magic, size = _TEN_CHUNK.unpack_from(data, start)
        start += _TEN_CHUNK.size
        if magic != _TEN_MAGIC or not 0 <= size <= len(data) - start:
            raise ValueError("it is not in WebDataset's .ten format")
        chunks.append(data[start : start + size])
        start += size + -size % 64
    arrays = []
    for header, content in zip(chunks[::2], chunks[1::2], strict=True):
        if (kind := header[:8].rstrip(b"\0").decode()) not in _TEN_TYPES:
            raise ValueError(f"it holds an array of the unknown type {kind!r}")
        rank, *shape = np.frombuffer(header, "<i8", offset=16).tolist()
        arrays.append(np.frombuffer(content, f"<{kind}").reshape(shape[:rank]).copy())
    return arrays


def dump_ten(value: Any) -> bytes:
    chunks = []
    for array in map(np.asarray, value if isinstance(value, list) else [value]):
        if (kind := array.dtype.str[1:]) not in _TEN_TYPES:
            raise ValueError(f".ten holds integers and floats, not {array.dtype}")
        header = struct.pack(f"<8s8s{array.ndim + 1}q", kind.encode(), b"", array.ndim, *array.shape)
        chunks += [header, array.astype(f"<{kind}").tobytes()]
    return b"".join(_TEN_CHUNK.pack(_TEN_MAGIC, len(chunk)) + chunk + bytes(-len(chunk) % 64) for chunk in chunks)
