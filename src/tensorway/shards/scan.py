"""Reads a shard from end to end, and groups its members into samples."""

import bz2
import gzip
import io
import lzma
import posixpath
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_64_intdigest

from tensorway.shards import index, names, tar
from tensorway.shards.errors import ShardError, describe
from tensorway.shards.tar import BLOCK, Damage, Member
from tensorway.units import KIB

MAX_LINK_DEPTH = 40

# An offset, a size and a hash.
Field = tuple[int, int, int]


class _Streams(io.RawIOBase):
    """Unpacks bzip2 or xz streams, with any zeros between and after them, as bsdtar writes to a pipe.

    Python's own readers take such zeros for a cut, or for the end, and pass over a later stream whose start is damaged.
    """

    def __init__(self, file: BinaryIO, new_stream: Callable[[], Any]) -> None:
        self._file, self._new_stream, self._stream, self._position = file, new_stream, new_stream(), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        unpacked = b""
        while not unpacked:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._file.read(64 * KIB)):
                        return 0
                self._stream = self._new_stream()
            elif self._stream.needs_input and not (packed := self._file.read(64 * KIB)):
                raise EOFError("the compressed stream has no end")
            unpacked = self._stream.decompress(packed, len(buffer))
        buffer[: len(unpacked)] = unpacked
        self._position += len(unpacked)
        return len(unpacked)


_UNPACKERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": lambda file: io.BufferedReader(_Streams(file, bz2.BZ2Decompressor)),
    b"\xfd7zXZ\0": lambda file: io.BufferedReader(_Streams(file, lzma.LZMADecompressor)),
}


def unpacker(first_block: bytes) -> Callable[[BinaryIO], Any] | None:
    """What opens a compressed shard, going by its content rather than its name."""
    if len(first_block) == BLOCK and tar.is_header(first_block):
        return None
    return next((open_ for magic, open_ in _UNPACKERS.items() if first_block.startswith(magic)), None)


def scan(name: str, file: BinaryIO, file_bytes: int, copy: BinaryIO | None = None) -> index.Index:
    """Indexes the shard in `file`, and writes its tar, unpacked, to `copy`."""
    first_block = file.read(BLOCK)
    file.seek(0)
    unpack = unpacker(first_block)
    stream = unpack(file) if unpack else file
    samples, probe_offset, last_header = _Samples(), 0, first_block
    try:
        read = _copying(stream, copy) if unpack or copy else stream.read
        for member in tar.members(read, None if unpack else file_bytes):
            samples.add(member)
            probe_offset, last_header = member.offset - BLOCK, member.header
        builder = samples.build()
    except Damage as damage:
        where = f"offset {damage.offset}" + (" of the unpacked tar" if unpack else "")
        raise ShardError(
            f"{name} cannot be read at {where}: {damage.problem}. Fetch or pack it again, or leave it out."
        ) from None
    probe = index.probe(first_block, last_header)
    built = builder.finish(probe_offset=probe_offset, probe=probe, tar_bytes=stream.tell())
    return built.replace(file_bytes=file_bytes, copied=copy is not None)


def _copying(stream: BinaryIO, copy: BinaryIO | None) -> tar.Read:
    position = 0

    def read(size: int) -> bytes:
        nonlocal position
        try:
            data = stream.read(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise Damage(position, f"it is cut or damaged ({describe(error)[:-1]})") from None
        position += len(data)
        if copy:
            copy.write(data)
        return data

    return read


class _Sample(NamedTuple):
    key: bytes
    key_name: str
    key_field: Field
    # A link stands in for its target until the whole archive is known.
    members: dict[str, Field | Member]


class _Samples:
    """Samples in the order of their first members, wherever the others lie."""

    def __init__(self) -> None:
        self._samples: dict[tuple[int, bytes], _Sample] = {}
        self._targets: dict[tuple[int, bytes], Field | Member] = {}

    def add(self, member: Member) -> None:
        path = names.without_leading_dots(member.name)
        entry = (member.offset, member.size, member.checksum) if member.kind == tar.FILE else member
        self._targets[member.archive, path] = entry
        if not (parts := names.split(path)):
            return
        key, suffix = parts
        if not (sample := self._samples.get((member.archive, key))):
            if member.name_offset < 0:
                name, field = names.SPLIT_KEY, (member.offset - BLOCK, BLOCK, xxh3_64_intdigest(member.header))
            else:
                offset = member.name_offset + len(member.name) - len(path)
                name, field = names.KEY, (offset, len(key), xxh3_64_intdigest(key))
            sample = self._samples[member.archive, key] = _Sample(key, name, field, {})
        if suffix in sample.members or suffix == names.KEY:
            raise Damage(member.offset - BLOCK, f"{tar.text(path)!r} comes twice in the sample {tar.text(key)!r}")
        sample.members[sys.intern(suffix)] = entry

    def build(self) -> index.Builder:
        builder = index.Builder()
        for sample in self._joined():
            suffixes, fields = sorted(sample.members), [*sample.key_field]
            for suffix in suffixes:
                entry = sample.members[suffix]
                fields += self._follow(entry) if isinstance(entry, Member) else entry
            builder.add(sample.key, (sample.key_name, *suffixes), fields)
        return builder

    def _joined(self) -> list[_Sample]:
        """In tars joined by `cat`, a key that returns with other suffixes adds to its sample. Else it is a new one."""
        samples, latest = [], dict[bytes, _Sample]()
        for sample in self._samples.values():
            if (earlier := latest.get(sample.key)) and earlier.members.keys().isdisjoint(sample.members):
                earlier.members.update(sample.members)
            else:
                samples.append(sample)
                latest[sample.key] = sample
        return samples

    def _follow(self, link: Member) -> Field:
        entry: Field | Member | None = link
        below: list[bytes] = []
        for _ in range(MAX_LINK_DEPTH):
            if not isinstance(entry, Member):
                break
            folder = posixpath.dirname(entry.name) if entry.kind == tar.SYMBOLIC_LINK else b""
            entry, below = self._nearest(link.archive, posixpath.normpath(posixpath.join(folder, entry.link, *below)))
        if entry is None or isinstance(entry, Member) or below:
            raise Damage(
                link.offset - BLOCK,
                f"{tar.text(link.name)!r} is a link to {tar.text(link.link)!r}, which is no file in the archive "
                "(tar stores the content of links with --dereference)",
            )
        return entry

    def _nearest(self, archive: int, path: bytes) -> tuple[Field | Member | None, list[bytes]]:
        """What lies at a path; or else at a folder above it, which may be a link, with the rest of the path."""
        folder, *below = path.rsplit(b"/", MAX_LINK_DEPTH)
        for kept in range(len(below), -1, -1):
            if entry := self._targets.get((archive, b"/".join([folder, *below[:kept]]))):
                return entry, below[kept:]
        return None, []
