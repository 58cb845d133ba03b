"""The index of one shard: where each record's fields lie, and their checksums.

The file is an envelope (magic, checksum of all that follows, format version, header length), a MessagePack header,
five little-endian columns, each as narrow as its values allow, and the keys, ended by NULs.

A record is a run of fields, each a range of the shard. In a tar it is a sample: its key, then its members by suffix,
so reading needs no keys in memory. In JSONL it is a line. In Parquet it is a column chunk, or the footer.
"""

import contextlib
import io
import os
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128

from tensorway.errors import VersionError
from tensorway.shards.errors import ShardError
from tensorway.shards.format import tar
from tensorway.shards.format.names import JSON_ROW, KEY, SPLIT_KEY
from tensorway.units import MIB

EXTENSION = ".twindex"
COPY_EXTENSION = ".twcopy"
# Version 2 added the formats other than tar. A tar's index is still of version 1, so every release can share it.
FORMAT_VERSION = 2
CHECKSUM_MASK = 0xFFFFFFFF
# Two for each record: its layout's number and its first byte. Three for each field: its distance from there, its
# size and its checksum.
COLUMNS = ("layout", "base", "distance", "size", "checksum")

_MAGIC = b"TWINDEX\0"
_ENVELOPE = struct.Struct("<8sQII")
_SUMMED_FROM = 16

# What a Parquet file's records are called. They are never given out as samples.
CHUNK = "/chunk"
_ONLY_LAYOUTS = {"jsonl": (JSON_ROW,), "parquet": (CHUNK,)}

Layout = tuple[str, ...]
Numbers = NDArray[np.integer[Any]]
Count = Annotated[int, msgspec.Meta(ge=0)]


class Header(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["tar", "jsonl", "parquet"] = "tar"
    records: Count = msgspec.field(name="samples")
    fields: Count
    # Each distinct list of field names, and the bytes in a value of each column.
    layouts: list[Layout]
    widths: Annotated[list[Literal[1, 2, 4, 8]], msgspec.Meta(min_length=len(COLUMNS), max_length=len(COLUMNS))]
    # Of the layouts, columns and keys, and so of every payload. It names the data wherever that lies.
    digest: bytes
    # The offset of a late block (a tar's last header), and the hash of that block and the first.
    probe_offset: Count = 0
    probe: int = 0
    # The size of what the offsets refer to, and of the file: they differ if that is compressed.
    data_bytes: Count = msgspec.field(name="tar_bytes")
    file_bytes: Count
    # The hash of all of a tar's headers, or of a Parquet footer. The first release wrote none.
    headers: int = 0
    # The names in the rows of JSONL or Parquet, and the rows and the decoded size of Parquet's row groups.
    columns: Layout = ()
    row_groups: tuple[Count, ...] = ()
    decoded_bytes: Count = 0
    # Whether the data is read from an unpacked copy beside this index.
    copied: bool = False
    # The shard's modification time or ETag. An index beside a shard has none, so that packing gives the same bytes
    # each time; its own modification time is set to the shard's instead.
    version: str = ""

    def __post_init__(self) -> None:
        _unescaped(self.columns)
        for layout in map(_unescaped, self.layouts):
            if self.format != "tar":
                if layout != _ONLY_LAYOUTS[self.format]:
                    raise ValueError("a row is one field")
            elif len(layout) < 2 or layout[0] not in (KEY, SPLIT_KEY):
                raise ValueError("a layout starts with a key")
            elif len({KEY, SPLIT_KEY, *layout[1:]}) != len(layout) + 1:
                raise ValueError("a layout's suffixes are distinct")

    @property
    def samples(self) -> int:
        return sum(self.row_groups) if self.format == "parquet" else self.records


class Builder:
    """Gathers one shard's records, from the writer or from a scan."""

    def __init__(self) -> None:
        self._keys = bytearray()
        self._layouts: dict[Layout, int] = {}
        self._layout_numbers = array("I")
        self._starts, self._fields = array("Q"), array("Q")

    def add(self, key: bytes, layout: Layout, fields: list[int], start: int = 0) -> None:
        """`fields` holds an offset from `start`, a size and a hash for each name of the layout."""
        self._keys += key + b"\0"
        self._layout_numbers.append(self._layouts.setdefault(layout, len(self._layouts)))
        self._starts.append(start)
        self._fields.fromlist(fields)

    def finish(self, *, data_bytes: int, columns: Iterable[str] = (), **facts: Any) -> "Index":
        """`facts` are the header's other fields."""
        layouts = list(self._layouts)
        layout = np.asarray(self._layout_numbers)
        offset, size, checksum = np.asarray(self._fields).reshape(-1, 3).T
        counts = field_counts(layouts)[layout]
        offset = offset + np.repeat(np.asarray(self._starts), counts)
        base = np.minimum.reduceat(offset, np.cumsum(counts) - counts) if layouts else offset
        numbers = [layout, base, offset - np.repeat(base, counts), size, checksum & np.uint64(CHECKSUM_MASK)]
        widths: list[Any] = [np.min_scalar_type(column.max(initial=0)).itemsize for column in numbers]
        parts = [column.astype(f"<u{width}").tobytes() for column, width in zip(numbers, widths, strict=True)]
        body, layouts = b"".join([*parts, self._keys]), list(map(_escaped, layouts))
        digest = xxh3_128(msgspec.msgpack.encode(layouts))
        digest.update(body)
        header = Header(
            records=len(layout),
            fields=len(size),
            layouts=layouts,
            widths=widths,
            digest=digest.digest(),
            data_bytes=data_bytes,
            file_bytes=data_bytes,
            columns=_escaped(columns),
            **facts,
        )
        return Index(header, body)


class Index:
    """An index whose checksum held. Its columns stay in the file until they are asked for."""

    def __init__(self, header: Header, source: Path | bytes, version: str = "") -> None:
        self.header = header
        self.version = header.version or version
        self.path = source if isinstance(source, Path) else None
        self._source = source

    @property
    def layouts(self) -> list[Layout]:
        return list(map(_unescaped, self.header.layouts))

    @property
    def names(self) -> set[str]:
        """The suffixes or the columns of its samples."""
        return {*_unescaped(self.header.columns), *(name for layout in self.layouts for name in layout[1:])}

    def has_structure_of(self, other: "Index") -> bool:
        """Whether nothing but payloads can differ between the two shards."""
        ours, theirs = self.header, other.header
        # In an index of the first release, only the probe speaks for the headers.
        headers = (ours.headers, theirs.headers) if ours.headers and theirs.headers else (ours.probe, theirs.probe)
        return (
            (ours.format, ours.data_bytes, ours.layouts) == (theirs.format, theirs.data_bytes, theirs.layouts)
            and (ours.format == "jsonl" or headers[0] == headers[1])
            and all(map(np.array_equal, self.columns()[:-1], other.columns()[:-1]))
        )

    def replace(self, **changes: Any) -> "Index":
        with self._body() as body:
            return Index(msgspec.structs.replace(self.header, **changes), body.read())

    def write(self, file: BinaryIO) -> None:
        with self._body() as source:
            header, body = msgspec.msgpack.encode(self.header), source.read()
        version = 1 if self.header.format == "tar" else FORMAT_VERSION
        checksum = xxh3_64(_ENVELOPE.pack(_MAGIC, 0, version, len(header))[_SUMMED_FROM:] + header)
        checksum.update(body)
        file.writelines([_ENVELOPE.pack(_MAGIC, checksum.intdigest(), version, len(header)), header, body])

    def read_columns(self, targets: Sequence[Numbers]) -> None:
        """Fills the leading columns into `targets`, which may be wider, a piece at a time."""
        with self._body() as body:
            for target, width in zip(targets, self.header.widths, strict=False):
                for start in range(0, len(target), MIB):
                    piece = target[start : start + MIB]
                    piece[:] = np.frombuffer(body.read(len(piece) * width), f"<u{width}")

    def columns(self) -> list[Numbers]:
        columns: list[Numbers] = [np.empty(length, np.int64) for length in column_lengths(self.header)]
        self.read_columns(columns)
        layout, counts = columns[0], field_counts(self.layouts)
        self._check(((layout >= 0) & (layout < len(counts))).all() and counts[layout].sum() == self.header.fields)
        return columns

    def payloads_end(self) -> int:
        layout, base, distance, size, _ = self.columns()
        return int((np.repeat(base, field_counts(self.layouts)[layout]) + distance + size).max(initial=0))

    def keys(self) -> list[str]:
        with self._body() as body:
            body.seek(_column_bytes(self.header), os.SEEK_CUR)
            keys = tar.text(body.read()).split("\0")[:-1]
        self._check(len(keys) == self.header.records)
        return keys

    def _check(self, holds: object) -> None:
        if not holds:
            name = self.path or "beside a remote shard"
            raise ShardError(f"The index {name} contradicts itself. Run: tensorway shards index --force")

    @contextlib.contextmanager
    def _body(self) -> Iterator[BinaryIO]:
        if isinstance(self._source, bytes):
            yield io.BytesIO(self._source)
            return
        with contextlib.suppress(FileNotFoundError), self._source.open("rb") as file:
            header = _read_header(file)
            if header and header.digest == self.header.digest:
                yield file
                return
        raise ShardError(f"The index {self._source} has changed since the dataset was opened. Open the dataset again.")


def load(path: Path) -> Index | None:
    """Returns None for an index that is missing or damaged."""
    try:
        with path.open("rb") as file:
            header = _verify(file, str(path))
            return Index(header, path, str(os.fstat(file.fileno()).st_mtime_ns)) if header else None
    except OSError:
        return None


def parse(data: bytes, name: str) -> Index | None:
    file = io.BytesIO(data)
    header = _verify(file, name)
    return Index(header, file.read()) if header else None


def probe(read: Callable[[int, int], bytes], offset: int, file_bytes: int) -> int:
    """A cheap sign of which file this is. `read` takes an offset and a size."""
    return xxh3_64_intdigest(b"".join(read(at, min(tar.BLOCK, file_bytes - at)) for at in (0, offset)))


def field_counts(layouts: Sequence[Layout]) -> Numbers:
    return np.array([len(layout) for layout in layouts], np.int64)


def column_lengths(header: Header) -> list[int]:
    return [header.records] * 2 + [header.fields] * 3


def _escaped(names: Iterable[str]) -> Layout:
    """Names that are not UTF-8 have surrogates, which MessagePack refuses."""
    return tuple(name.encode("unicode_escape").decode() for name in names)


def _unescaped(layout: Layout) -> Layout:
    return tuple(name.encode().decode("unicode_escape") for name in layout)


def _column_bytes(header: Header) -> int:
    return sum(length * width for length, width in zip(column_lengths(header), header.widths, strict=True))


def _verify(file: BinaryIO, name: str) -> Header | None:
    envelope = file.read(_ENVELOPE.size)
    if len(envelope) < _ENVELOPE.size or not envelope.startswith(_MAGIC):
        return None
    _, stated, version, header_bytes = _ENVELOPE.unpack(envelope)
    checksum = xxh3_64(envelope[_SUMMED_FROM:])
    while piece := file.read(MIB // 8):
        checksum.update(piece)
    if checksum.intdigest() != stated:
        return None
    if version > FORMAT_VERSION:
        raise VersionError(
            f"The index {name} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade Tensorway, or delete the index to have it rebuilt."
        )
    size = file.tell()
    file.seek(0)
    header = _read_header(file) if header_bytes < size else None
    return header if header and file.tell() + _column_bytes(header) <= size else None


def _read_header(file: BinaryIO) -> Header | None:
    try:
        return msgspec.msgpack.decode(file.read(_ENVELOPE.unpack(file.read(_ENVELOPE.size))[3]), type=Header)
    except (struct.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
