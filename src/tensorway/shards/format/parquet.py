"""Parquet, through pyarrow, which is only ever given bytes that were already read.

The index's records are the column chunks of each row group in turn, and then the footer.
"""

import bisect
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from tensorway.shards.errors import describe, import_extra
from tensorway.shards.format import index, tar
from tensorway.shards.format.stream import Damage, Stream
from tensorway.units import GIB, format_size

MAX_ROW_GROUP_BYTES = 8 * GIB
_MAGIC = b"PAR1"
# The footer's length, and the magic.
_TAIL_BYTES = 8
_ROWS_CHECKED_AT_ONCE = 1024


def arrow(module: str = "pyarrow") -> Any:
    return import_extra(module, "Reading Parquet", "parquet")


class Footer:
    def __init__(self, data: bytes) -> None:
        self._metadata = arrow("pyarrow.parquet").read_metadata(arrow().BufferReader(_MAGIC + data))
        self.columns: list[str] = self._metadata.schema.to_arrow_schema().names
        self.row_groups = [self._metadata.row_group(each).num_rows for each in range(self._metadata.num_row_groups)]

    def chunks(self, group: int, columns: Sequence[str]) -> Iterator[tuple[int, int, int]]:
        """The record, offset and size of each chunk of those columns. A nested column has several."""
        row_group, prefixes = self._metadata.row_group(group), tuple(f"{name}." for name in columns)
        for number in range(row_group.num_columns):
            chunk = row_group.column(number)
            if f"{chunk.path_in_schema}.".startswith(prefixes):
                start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
                yield group * row_group.num_columns + number, start, chunk.total_compressed_size

    def file(self, chunks: Mapping[int, bytes]) -> Any:
        """A ParquetFile that has only these chunks, by their offsets."""
        source = _Sparse(chunks)
        return arrow("pyarrow.parquet").ParquetFile(source, metadata=self._metadata, pre_buffer=False)


def with_plain_types(table: Any) -> Any:
    """Arrow cannot take rows of views, as Polars writes, nor always join the dictionaries of several row groups."""
    types = arrow().types

    def plain(kind: Any) -> Any:
        if types.is_string_view(kind) or types.is_binary_view(kind):
            return arrow().large_string() if types.is_string_view(kind) else arrow().large_binary()
        if types.is_dictionary(kind):
            return plain(kind.value_type)
        if types.is_struct(kind):
            return arrow().struct([field.with_type(plain(field.type)) for field in kind])
        if types.is_map(kind):
            return arrow().map_(*(each.with_type(plain(each.type)) for each in (kind.key_field, kind.item_field)))
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            return kind if (item := plain(kind.value_type)) == kind.value_type else arrow().large_list(item)
        return kind

    schema = arrow().schema([field.with_type(plain(field.type)) for field in table.schema])
    return table if schema == table.schema else table.cast(schema)


def scan(stream: Stream) -> index.Index:
    file, size, errors = stream.file, stream.file.seek(0, os.SEEK_END), arrow().ArrowException
    builder, place, decoded_bytes = index.Builder(), "its footer", 0

    def read(offset: int, count: int) -> bytes:
        if not 0 <= offset <= offset + count <= size:
            raise Damage(place, "it names bytes outside the file")
        file.seek(offset)
        return file.read(count)

    if size < len(_MAGIC) + _TAIL_BYTES or not (tail := read(size - _TAIL_BYTES, _TAIL_BYTES)).endswith(_MAGIC):
        raise Damage(place, "it is cut short, encrypted, or not Parquet")
    footer_bytes = int.from_bytes(tail[:4], "little") + _TAIL_BYTES
    data = read(size - footer_bytes, footer_bytes)
    try:
        footer, row = Footer(data), 0
        if len(set(footer.columns)) < len(footer.columns):
            raise Damage(place, "two columns have one name", "Rename one")
        for group, rows in enumerate(footer.row_groups):
            place, chunks = f"row group {group} (rows {row:,} to {row + rows - 1:,})", {}
            for _, offset, count in footer.chunks(group, footer.columns):
                chunks[offset] = read(offset, count)
                builder.add(b"", (index.CHUNK,), [offset, count, xxh3_64_intdigest(chunks[offset])])
            decoded_bytes += _check(footer.file(chunks), group, rows, place) if rows else 0
            row += rows
    except (errors, OSError, UnicodeDecodeError) as error:
        raise Damage(place, " ".join(describe(error)[:-1].split())) from None
    builder.add(b"", (index.CHUNK,), [size - footer_bytes, footer_bytes, xxh3_64_intdigest(data)])
    file.seek(0)
    return builder.finish(
        format="parquet",
        data_bytes=size,
        probe_offset=max(size - tar.BLOCK, 0),
        headers=xxh3_64_intdigest(data),
        columns=footer.columns,
        row_groups=tuple(footer.row_groups),
        decoded_bytes=decoded_bytes,
    )


def _check(file: Any, group: int, rows: int, place: str) -> int:
    """Decodes a row group, so that a bad one is found before training. Returns its decoded size."""
    size = 0
    for batch in file.iter_batches(_ROWS_CHECKED_AT_ONCE, [group], use_threads=False):
        batch.validate(full=True)
        rows, size = rows - batch.num_rows, size + batch.nbytes
        if size > MAX_ROW_GROUP_BYTES:
            limit = format_size(MAX_ROW_GROUP_BYTES)
            raise Damage(place, f"it decodes to over {limit}, the limit", "Write it with a smaller row_group_size")
    if rows:
        raise Damage(place, "it has other rows than the footer declares")
    return size


class _Sparse(io.RawIOBase):
    """Zeros, but for some pieces. pyarrow reads a little past the chunks of old writers."""

    def __init__(self, pieces: Mapping[int, bytes]) -> None:
        self._pieces, self._starts, self._position = pieces, sorted(pieces), 0
        self._size = max((start + len(piece) for start, piece in pieces.items()), default=0)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        start = self._starts[bisect.bisect(self._starts, self._position) - 1]
        data = self._pieces[start][self._position - start :][:size]
        self._position += size
        return data.ljust(size, b"\0")
