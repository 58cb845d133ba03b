"""The messages with which a client and a node prove to each other that they hold the token.

Each side first sends the preamble. Then come Challenge, Credentials and Welcome, each as a 16-bit length and
MessagePack. Nothing here touches a socket.
"""

import hmac
import socket
import struct
from typing import Literal, TypeVar

import msgspec

from tensorway.errors import ProtocolError, VersionError

# Of these messages alone, and the oldest that this release speaks. A peer with a later one speaks down to it. What the
# two ends can do beyond that, they name as capabilities in the greeting and the offer.
PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 8192
NONCE_BYTES = 32
# A refusal that starts with this goes on to name what a scoped token does not allow.
OUT_OF_SCOPE = "out of scope: "

_MAGIC = b"TWAY"
PREAMBLE = _MAGIC + struct.pack("<I", PROTOCOL_VERSION)


class Challenge(msgspec.Struct):
    nonce: bytes


class Credentials(msgspec.Struct):
    nonce: bytes
    proof: bytes
    greeting: bytes  # for the service
    claim: str = ""  # of a scoped token


class Welcome(msgspec.Struct):
    proof: bytes | None  # None: the token is refused
    offer: bytes = b""  # from the service
    refusal: str = ""  # why a client with the right token is turned away


Message = TypeVar("Message", bound=msgspec.Struct)


def prove(token: str, role: Literal["client", "node"], family: int, *said: bytes | str) -> bytes:
    """`said` is both nonces, and all else in the message that carries the proof, which has no other checksum."""
    # The kind of socket is covered so that a proof relayed from TCP cannot buy the memory file.
    context = f"tensorway {role} {'unix' if family == socket.AF_UNIX else 'tcp'} ".encode()
    return hmac.digest(token.encode("utf-8", "surrogateescape"), context + msgspec.msgpack.encode(said), "sha256")


def encode(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return struct.pack("<H", len(body)) + body


def decode(body: bytes, kind: type[Message], *, peer: str) -> Message:
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        raise _not_tensorway(peer) from None


class Inbox:
    """Turns a peer's first bytes into messages."""

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self._data = b""
        self._has_preamble = False

    def feed(self, data: bytes) -> None:
        self._data += data

    def take(self, kind: type[Message]) -> Message | None:
        """The next message, or None if more bytes are needed."""
        if not self._has_preamble:
            self._check_preamble()
        if not self._has_preamble or len(self._data) < 2:
            return None
        length = int.from_bytes(self._data[:2], "little")
        if length > MAX_MESSAGE_BYTES:
            raise _not_tensorway(self.peer)
        if len(self._data) < 2 + length:
            return None
        body, self._data = self._data[2 : 2 + length], self._data[2 + length :]
        return decode(body, kind, peer=self.peer)

    def _check_preamble(self) -> None:
        if not _MAGIC.startswith(self._data[: len(_MAGIC)]):
            raise _not_tensorway(self.peer)
        if len(self._data) < len(PREAMBLE):
            return
        version = int.from_bytes(self._data[len(_MAGIC) : len(PREAMBLE)], "little")
        if version < PROTOCOL_VERSION:
            raise VersionError(
                f"{self.peer} speaks version {version} of Tensorway's protocol, and this process needs "
                f"version {PROTOCOL_VERSION} or later. Upgrade it."
            )
        self._data, self._has_preamble = self._data[len(PREAMBLE) :], True


def _not_tensorway(peer: str) -> ProtocolError:
    return ProtocolError(f"{peer} does not speak Tensorway's protocol. Check the host and the port.")
