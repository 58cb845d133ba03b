"""The tar format: a strict reader of ustar, GNU and PAX archives, and the headers that the writer uses."""

import functools
import io
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from tensorway.shards.format.stream import Damage, Stream
from tensorway.units import MIB, format_size

BLOCK = 512
ZERO_BLOCK = bytes(BLOCK)
END_MARKER = bytes(2 * BLOCK)
MAX_EXTENSION_BYTES = MIB
# tar pads an archive to a whole record, which is 10 KiB by default. Far more zeros are a hole where data was.
MAX_ZERO_RUN_BYTES = 4 * MIB
HARD_LINK, SYMBOLIC_LINK, FILE = b"1"[0], b"2"[0], b"0"[0]

_MAX_TAIL_BYTES = 4 * MAX_ZERO_RUN_BYTES
_FILE_KINDS = b"0\x007"
_EXTENSION_KINDS = b"xXgLK"
_KINDS_WITHOUT_DATA = b"123456"
_ADLER_MODULUS = 65521
_MAX_OCTAL_SIZE = 8**11 - 1
_NOT_A_TAR = "it is not a tar (plain, gzip, bzip2, xz or zstd), or its first header is damaged"
_NO_SPARSE = "leave out GNU tar's --sparse, or give bsdtar --no-read-sparse"

Read = Callable[[int], bytes]


class Member(NamedTuple):
    name: bytes
    kind: int
    # Where the name stands in the archive in one piece, or -1 if the header splits it in two.
    name_offset: int
    offset: int
    size: int
    checksum: int
    link: bytes
    # How many end markers came before it: tars joined by `cat` are one archive after another.
    archive: int
    header: bytes


def members(stream: Stream) -> Iterator[Member]:
    """Yields the files and links of an archive. Memory is bounded."""
    read, most = stream.read, stream.most_bytes
    position = zeros = archive = 0
    extended: dict[bytes, tuple[bytes, int]] = {}
    while len(header := read(BLOCK)) == BLOCK:
        if header == ZERO_BLOCK:
            if extended:
                raise Damage(position, "a member's header is missing")
            position, zeros = position + BLOCK, zeros + BLOCK
            if zeros > MAX_ZERO_RUN_BYTES:
                raise Damage(position - zeros, f"it has a hole of over {format_size(MAX_ZERO_RUN_BYTES)} of zeros")
            continue
        if zeros == BLOCK or not is_header(header):
            raise Damage(position - BLOCK * (zeros == BLOCK), "a tar header is damaged" if position else _NOT_A_TAR)
        if zeros:
            zeros, archive = 0, archive + 1
        kind, offset = header[156], position + BLOCK
        size = _size(header, extended, position)
        if kind in _EXTENSION_KINDS:
            _read_extension(read, kind, offset, size, extended)
            position = offset + padded(size)
            continue
        name, name_offset = header[:100].partition(b"\0")[0], position
        if header[345] and header[257:263] == b"ustar\0":
            name, name_offset = split_name(header), -1
        link = header[157:257].partition(b"\0")[0] if header[157] else b""
        if extended or kind == b"S"[0]:
            name, name_offset = extended.get(b"path", (name, name_offset))
            link = extended.get(b"linkpath", (link, 0))[0]
            if kind == b"S"[0] or any(key.startswith(b"GNU.sparse.") for key in extended):
                raise Damage(position, f"{text(name)!r} is a sparse member ({_NO_SPARSE})")
            extended = {}
        stored = padded(size)
        if offset + stored > most and stream.is_compressed:
            raise stream.too_large(position, f"{text(name)!r} declares {size:,} bytes")
        checksum = None if offset + stored > most else _read_checksum(read, size, stored)
        if checksum is None:
            raise Damage(position, f"it is cut inside {text(name)!r}, whose header declares {size:,} bytes")
        if kind in _FILE_KINDS and not name.endswith(b"/"):
            yield Member(name, FILE, name_offset, offset, size, checksum, b"", archive, header)
        elif kind in (HARD_LINK, SYMBOLIC_LINK):
            yield Member(name, kind, name_offset, offset, 0, 0, link, archive, header)
        position = offset + stored
    if header.strip(b"\0"):
        raise Damage(position, "it is cut inside a header" if position else _NOT_A_TAR)
    if not zeros:
        raise Damage(position, "it is cut short, with no end-of-archive marker" if position else "it is empty")


def ends_at(read: Callable[[int, int], bytes], offset: int, file_bytes: int) -> bool:
    """Whether only folders and padding follow a member that ends there. `read` takes an offset and a size."""
    size = file_bytes - offset
    if size <= len(END_MARKER):
        return True
    if size > _MAX_TAIL_BYTES:
        return False
    try:
        return not any(members(Stream(io.BytesIO(read(offset, size)), size, None, None)))
    except Damage:
        return False


def stored_bytes(header: bytes) -> int:
    """What a member takes with its header, unless a PAX extension gives it another size."""
    try:
        return BLOCK + padded(_size(header, {}, 0))
    except Damage:
        return BLOCK


def is_header(block: bytes) -> bool:
    field = block[148:156]
    try:
        stated = int(field.partition(b"\0")[0], 8)
    except ValueError:
        return False
    # Adler-32's low half is one more than the sum of the bytes, and takes a tenth of the time of sum().
    return ((zlib.adler32(block) & 0xFFFF) - 1 - sum(field) + 256 - stated) % _ADLER_MODULUS == 0


def split_name(header: bytes) -> bytes:
    return header[345:500].partition(b"\0")[0] + b"/" + header[:100].partition(b"\0")[0]


def padded(size: int) -> int:
    return (size + BLOCK - 1) & -BLOCK


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _size(header: bytes, extended: dict[bytes, tuple[bytes, int]], position: int) -> int:
    kind, field = header[156], header[124:136]
    if kind in _KINDS_WITHOUT_DATA:
        return 0
    try:
        if b"size" in extended and kind not in _EXTENSION_KINDS:
            size = int(extended[b"size"][0])
        elif field[0] == 0x80:
            size = int.from_bytes(field[1:])
        else:
            size = int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        size = -1
    if size < 0:
        raise Damage(position, "a tar header has no valid size")
    return size


def _read_checksum(read: Read, size: int, stored: int) -> int | None:
    """Reads a payload and its padding. Returns None if they are cut short."""
    if stored <= MIB:
        data = read(stored)
        return xxh3_64_intdigest(data[:size]) if len(data) == stored else None
    digest = xxh3_64()
    for start in range(0, stored, MIB):
        wanted = min(MIB, stored - start)
        if len(data := read(wanted)) < wanted:
            return None
        digest.update(data[: size - start])
    return digest.intdigest()


def _read_extension(read: Read, kind: int, offset: int, size: int, into: dict[bytes, tuple[bytes, int]]) -> None:
    """Notes what a GNU or PAX extension says of the next member, and where in the archive each value stands."""
    if size > MAX_EXTENSION_BYTES:
        limit = format_size(MAX_EXTENSION_BYTES)
        raise Damage(offset - BLOCK, f"an extended header declares {size:,} bytes, and the limit is {limit}")
    if len(data := read(padded(size))) < padded(size):
        raise Damage(offset - BLOCK, "it is cut inside an extended header")
    if kind in b"LK":
        into[b"path" if kind == b"L"[0] else b"linkpath"] = data[:size].partition(b"\0")[0], offset
    start = 0
    while kind in b"xX" and start < size and data[start]:
        # Each record is "LENGTH KEY=VALUE\n".
        digits = data[start : start + 9].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        equals = data.find(b"=", start, end)
        if equals < 0 or end > size or data[end - 1] != b"\n"[0]:
            raise Damage(offset - BLOCK, "an extended header is damaged")
        key, value = data[start + len(digits) + 1 : equals], data[equals + 1 : end - 1]
        if key in (b"path", b"linkpath", b"size"):
            into[key] = value.partition(b"\0")[0], offset + equals + 1
        elif key.startswith(b"GNU.sparse."):
            into[b"GNU.sparse."] = b"", 0
        start = end


# Mode 644, owned by root, dated 1970: nothing of the machine or the moment gets into a shard.
_OWNER = b"0000644\0" + b"0000000\0" * 2
_TIME = b"\0" + b"00000000000\0"
_MAGIC = bytes(100) + b"ustar\x0000" + bytes(80)
_CONSTANT_SUM = sum(_OWNER + _TIME + b" " * 8 + _MAGIC)


def file_header(name: bytes, size: int) -> tuple[bytes, int]:
    """The blocks that go before a file's data, and where the name stands in them (-1 if it is split in two)."""
    if size <= _MAX_OCTAL_SIZE:
        if len(name) <= 100:
            middle, checksum = _middle(size)
            return name.ljust(100, b"\0") + middle + _tail(checksum + zlib.adler32(name, 0) % 65536), 0
        if 0 < (slash := name.find(b"/", len(name) - 101)) <= 155:
            return _header(name[slash + 1 :], size, b"0", prefix=name[:slash]), -1
    path = _record(b"path", name)
    records = path + (_record(b"size", b"%d" % size) if size > _MAX_OCTAL_SIZE else b"")
    blocks = _header(b"PaxHeader", len(records), b"x") + records.ljust(padded(len(records)), b"\0")
    return blocks + _header(name[:100], size if size <= _MAX_OCTAL_SIZE else 0, b"0"), BLOCK + path.index(b"=") + 1


@functools.lru_cache(maxsize=4096)
def _middle(size: int) -> tuple[bytes, int]:
    """A file's header between its name and its checksum, and the sum of all but its name."""
    digits = b"%011o" % size
    return _OWNER + digits + _TIME, _CONSTANT_SUM + FILE + sum(digits)


@functools.lru_cache(maxsize=4096)
def _tail(checksum: int) -> bytes:
    return (b"%06o\0 0" % checksum + _MAGIC).ljust(BLOCK - 148, b"\0")


def _header(name: bytes, size: int, kind: bytes, prefix: bytes = b"") -> bytes:
    digits = b"%011o" % size
    checksum = b"%06o\0 " % (_CONSTANT_SUM + sum(name + digits + kind + prefix))
    return (name.ljust(100, b"\0") + _OWNER + digits + _TIME + checksum + kind + _MAGIC + prefix).ljust(BLOCK, b"\0")


def _record(key: bytes, value: bytes) -> bytes:
    body = b" %b=%b\n" % (key, value)
    # The length counts its own digits.
    length = len(body) + len(str(len(body) + len(str(len(body)))))
    return b"%d%b" % (length, body)
