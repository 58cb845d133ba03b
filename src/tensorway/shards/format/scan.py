"""The formats of shards, and how one is read from end to end to index it."""

from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from tensorway.shards.errors import ShardError
from tensorway.shards.format import index, jsonl, parquet, stream, tar, webdataset
from tensorway.shards.format.stream import Damage, Stream
from tensorway.units import MIB


class Format(NamedTuple):
    # The endings of the files that a folder is taken to hold as shards.
    extensions: tuple[str, ...]
    scan: Callable[[Stream], index.Index]


def _compressed(*extensions: str) -> tuple[str, ...]:
    return tuple(each + ending for each in extensions for ending in ("", ".gz", ".bz2", ".xz", ".zst", ".zstd"))


TAR = Format((*_compressed(".tar"), ".tgz", ".tbz2", ".tbz", ".txz"), webdataset.scan)
# C4 and Dolma call their JSONL .json.gz. In a folder, though, a plain .json file is seldom data.
COMPRESSED_JSON = _compressed(".json")[1:]
JSONL = Format(_compressed(".jsonl", ".ndjson") + COMPRESSED_JSON, jsonl.scan)
PARQUET = Format((".parquet",), parquet.scan)
_BY_EXTENSION = {extension: each for each in (TAR, JSONL, PARQUET) for extension in each.extensions} | {".json": JSONL}
EXTENSIONS = TAR.extensions + JSONL.extensions + PARQUET.extensions


def split_name(name: str) -> tuple[str, Format]:
    """A shard's name without its extension, and its format. A file with no known extension is a tar."""
    extension = next(filter(name.lower().endswith, _BY_EXTENSION), "")
    return name[: len(name) - len(extension)], _BY_EXTENSION.get(extension, TAR)


def unpacker(first_block: bytes) -> stream.Unpacker | None:
    """What opens a compressed shard, going by its content. A tar starts with a name, which may look like anything."""
    return None if len(first_block) == tar.BLOCK and tar.is_header(first_block) else stream.unpacker(first_block)


def scan(name: str, file: BinaryIO, file_bytes: int, copy: BinaryIO | None = None) -> index.Index:
    """Indexes the shard in `file`, and writes it, unpacked, to `copy`."""

    def read(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(size)

    unpack = unpacker(read(0, tar.BLOCK))
    file.seek(0)
    source = Stream(file, file_bytes, unpack, copy)
    try:
        built = split_name(name)[1].scan(source)
        while copy and source.read(MIB):
            pass
    except Damage as damage:
        place = damage.place
        if isinstance(place, int):
            place = f"offset {place}" + " of the unpacked data" * bool(unpack)
        raise ShardError(f"{name} cannot be read at {place}: {damage.problem}. {damage.remedy}.") from None
    probe = 0 if unpack else index.probe(read, built.header.probe_offset, file_bytes)
    return built.replace(probe=probe, file_bytes=file_bytes, copied=copy is not None)
