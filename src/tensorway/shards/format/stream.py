"""A shard's bytes from end to end, unpacked within a limit."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from tensorway.shards.errors import describe
from tensorway.units import KIB, MIB, format_size

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A tar of bare labels, which is nearly all padding, packs about 200 to 1 with xz. Zeros pack 1,000 to 1 or more.
MAX_UNPACKED_RATIO = 300
ALWAYS_UNPACKED_BYTES = 512 * MIB
UNPACK_IT = "If it is meant to be so large, unpack it yourself"
# What `zstd --long=31` needs, with which large corpora are published.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}

Unpacker = Callable[[BinaryIO], Any]


class Damage(Exception):
    """The shard cannot be read on from a place: an offset, or words such as "line 7"."""

    def __init__(self, place: int | str, problem: str, remedy: str = "Fetch or pack it again, or leave it out") -> None:
        super().__init__(place, problem, remedy)
        self.place, self.problem, self.remedy = place, problem, remedy


class Stream:
    """What is read also goes to `copy`."""

    def __init__(self, file: BinaryIO, file_bytes: int, unpack: Unpacker | None, copy: BinaryIO | None) -> None:
        self.file, self.is_compressed, self.position = file, bool(unpack), 0
        self.most_bytes = max(ALWAYS_UNPACKED_BYTES, MAX_UNPACKED_RATIO * file_bytes) if unpack else file_bytes
        self._read: Callable[[int], bytes] = (unpack(file) if unpack else file).read
        self._copy = copy

    def read(self, size: int) -> bytes:
        try:
            data = self._read(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise Damage(self.position, f"it is cut or damaged ({describe(error)[:-1]})") from None
        self.position += len(data)
        if self.is_compressed and self.position > self.most_bytes:
            raise self.too_large(self.position, "there is more")
        if self._copy:
            self._copy.write(data)
        return data

    def too_large(self, offset: int, what: str) -> Damage:
        return Damage(
            offset,
            f"{what}, and the limit for a compressed shard of this size is {format_size(self.most_bytes)} unpacked",
            UNPACK_IT,
        )


def unpacker(start: bytes) -> Unpacker | None:
    """What opens a file that starts so, if it is compressed."""
    return next((open_ for magic, open_ in _UNPACKERS.items() if start.startswith(magic)), None)


class _Streams(io.RawIOBase):
    """Unpacks bzip2, xz or zstd streams, with any zeros between and after them, as bsdtar writes to a pipe.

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


def _streams(new_stream: Callable[[], Any]) -> Unpacker:
    return lambda file: io.BufferedReader(_Streams(file, new_stream))


_UNPACKERS: dict[bytes | tuple[bytes, ...], Unpacker] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": _streams(bz2.BZ2Decompressor),
    b"\xfd7zXZ\0": _streams(lzma.LZMADecompressor),
    # pzstd starts with a frame that is to be skipped.
    (b"\x28\xb5\x2f\xfd", b"P*M\x18"): _streams(lambda: zstd.ZstdDecompressor(options=_ZSTD_OPTIONS)),
}
