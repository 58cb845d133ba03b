"""Worker addresses and rkeys, as they travel between peers.

UCX parses its own with no bounds and checks no range, so a damaged one would crash this process or the peer. Ours wrap
them with a checksum, the pool that they belong to, and a region's range.
"""

import functools
import struct
import zlib
from typing import Literal, NamedTuple

from tensorway.errors import UsageError, VersionError

Kind = Literal["worker address", "rkey"]

_VERSION = 1
_MAGIC: dict[Kind, bytes] = {"worker address": b"TWUA", "rkey": b"TWUK"}
_SOURCE: dict[Kind, str] = {"worker address": "receive_address()", "rkey": "a region's .rkey"}
_PREFIX = struct.Struct("<4sIB")  # magic, CRC-32 of the rest, version
_FIELDS = struct.Struct("<16sQQ")
_MAX_BYTES = 1 << 20


class Handle(NamedTuple):
    pool: bytes
    address: int  # this and the size are 0 for a worker
    size: int
    packed: bytes  # UCX's own


def seal(kind: Kind, handle: Handle) -> bytes:
    body = bytes([_VERSION]) + _FIELDS.pack(*handle[:3]) + handle.packed
    return _MAGIC[kind] + zlib.crc32(body).to_bytes(4, "little") + body


def open_pair(worker: bytes, rkey: bytes, *, remember: bool = False) -> tuple[Handle, Handle]:
    """`remember` is for a pair that comes again with each write."""
    return (_remembered if remember else _open_pair)(_as_bytes("worker address", worker), _as_bytes("rkey", rkey))


def _open_pair(worker: bytes, rkey: bytes) -> tuple[Handle, Handle]:
    address, key = _open("worker address", worker), _open("rkey", rkey)
    if address.pool != key.pool:
        raise UsageError(
            "The worker address and the rkey come from different pools. If the peer has restarted, ask it for both."
        )
    return address, key


_remembered = functools.lru_cache(1024)(_open_pair)


def _as_bytes(kind: Kind, given: bytes) -> bytes:
    if not isinstance(given, bytes | bytearray | memoryview):
        raise TypeError(f"The {kind} is {type(given).__name__}. Pass the bytes that {_SOURCE[kind]} gave the peer.")
    return bytes(given[: _MAX_BYTES + 1])


def _open(kind: Kind, sealed: bytes) -> Handle:
    if _PREFIX.size + _FIELDS.size < len(sealed) <= _MAX_BYTES:
        magic, check, version = _PREFIX.unpack_from(sealed)
        if magic == _MAGIC[kind] and check == zlib.crc32(sealed[_PREFIX.size - 1 :]):
            if version != _VERSION:
                raise VersionError(
                    f"The {kind} has version {version}, and this process knows version {_VERSION}. "
                    "Install the same release of Tensorway on both ends."
                )
            pool, address, size = _FIELDS.unpack_from(sealed, _PREFIX.size)
            return Handle(pool, address, size, sealed[_PREFIX.size + _FIELDS.size :])
    raise UsageError(f"The {kind} is malformed. Pass exactly the bytes that {_SOURCE[kind]} gave the peer.")
