"""Checksummed messages over a socket or a pair of pipes, with a bound on every wait."""

import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from tensorway.sync.errors import LostError, SyncError, printable
from tensorway.sync.fs.buffers import PIECE_BYTES, new_buffer
from tensorway.sync.protocol.messages import VERSION, AnyMessage, Failed, Heartbeat, Message
from tensorway.sync.protocol.rate import RateLimit
from tensorway.sync.protocol.streams import Streams

MAGIC = b"\0TWSYNC\0"
PREAMBLE = MAGIC + struct.pack("<I", VERSION)
MAX_BODY_BYTES = 8 << 20
_MAX_BACKLOG_BYTES = 32 << 20
_MAX_BANNER_BYTES = 64 << 10
_READ_BYTES = 64 << 10
_MIN_STRIPED_BYTES = 128 << 10
_OUTBOX_BYTES = 32 << 10
_HOLD_SECONDS = 0.002
_PROGRESS_SECONDS = 0.25
# A wait is counted in slices, so that a process that was itself suspended does not blame its peer.
_SLICES = 4
_NO_PAYLOAD = memoryview(b"")

# The sizes of the body and of the payload, and a checksum over both. The top byte of the second counts its stripes.
_HEADER = struct.Struct("<IIQ")
_STRIPES = 1 << 24
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(AnyMessage).decode

Kind = TypeVar("Kind", bound=Message)


class PeerFailedError(SyncError):
    """The other end gave up, for the reason given."""


def frame(message: Message, payload: bytes | memoryview = b"", stripes: int = 0) -> bytes:
    """All that goes before the payload."""
    body = _encode(message)
    checksum = xxh3_64_intdigest(payload, xxh3_64_intdigest(body))
    return _HEADER.pack(len(body), stripes * _STRIPES + len(payload), checksum) + body


def _stripes(data: memoryview, fds: Sequence[int]) -> dict[int, memoryview]:
    size, count = len(data), len(fds)
    stripes = {fd: data[size * number // count : size * (number + 1) // count] for number, fd in enumerate(fds)}
    return {fd: stripe for fd, stripe in stripes.items() if stripe}


class Connection:
    """Owns its descriptors. One thread uses it, and one of its own sends heartbeats."""

    def __init__(self, read_fd: int, write_fd: int, *, peer: str, timeout: float) -> None:
        self.peer = peer
        self.timeout = timeout
        self.wire_bytes = 0
        # Sent as each heartbeat if `leads`, and otherwise updated from the peer's.
        self.progress = Heartbeat()
        # The leading end reads ahead while it writes, so that the two never both wait to write.
        self.leads = False
        # Set while another thread does the reading, and so hears whether the peer is alive.
        self.unbounded_writes = False
        # The connection of whoever ordered this one, if that is not its peer.
        self.requester: Connection | None = None
        # Within one process there is no delay to hide, and descriptors are scarcer.
        self.is_local = False
        # ssh damages no byte, but whatever a login has left running writes to the same stream.
        self.is_login = False
        # Those of the end that takes what is sent here, which may lie beyond the peer.
        self.capabilities: list[str] = []
        self.streams = Streams()
        self.rate_limit: RateLimit | None = None
        self.payload = _NO_PAYLOAD
        self.is_greeted = False
        self.on_close: Callable[[], object] = lambda: None
        self._read_fd, self._write_fd = read_fd, write_fd
        self._buffer = memoryview(b"")
        self._inbox = bytearray()
        self._outbox: list[bytes] = []
        self._outbox_bytes = 0
        self._hold_until = 0.0
        self._preamble = PREAMBLE
        self._ended = self._closed = self._heartbeat_due = False
        self._writing = threading.Lock()
        self._heartbeat_seconds = timeout / _SLICES
        self._retimed = threading.Event()
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        threading.Thread(target=self._send_heartbeats, name="tensorway-sync-beat", daemon=True).start()

    def set_timeout(self, timeout: float, *, progress: bool = False) -> None:
        self.timeout = timeout
        self._heartbeat_seconds = min(timeout / _SLICES, _PROGRESS_SECONDS if progress else 5.0)
        self._retimed.set()

    def send(self, message: Message, payload: bytes | memoryview = b"") -> None:
        self.streams.count_bytes(len(payload))
        streams = self.streams.for_sending() if len(payload) >= _MIN_STRIPED_BYTES else []
        self._outbox.append(frame(message, payload, len(streams)))
        self._send(payload, streams)

    def post(self, message: Message) -> None:
        """As `send`, but messages in quick succession leave together: at the latest before `receive` reads again."""
        self._outbox.append(head := frame(message))
        self._outbox_bytes += len(head)
        if self._outbox_bytes > _OUTBOX_BYTES or time.monotonic() > self._hold_until:
            self.flush()

    def flush(self) -> None:
        if self._outbox:
            self._send(b"")

    def greet(self, most_bytes: int = _MAX_BANNER_BYTES) -> None:
        """Reads the peer's preamble, before which a login script may have printed lines of its own."""
        while (start := self._inbox.find(MAGIC)) < 0:
            if len(self._inbox) > most_bytes:
                raise self.violation("something other than a sync")
            self._fill(len(self._inbox) + 1)
        end = start + len(MAGIC) + 4
        self._fill(end)
        version = int.from_bytes(self._inbox[end - 4 : end], "little")
        if version != VERSION:
            raise self.violation(f"version {version} of the sync protocol, and this end speaks version {VERSION}")
        del self._inbox[:end]
        self.is_greeted = True

    def banner(self) -> bytes:
        """What has come in place of a preamble."""
        return b"" if self.is_greeted else bytes(self._inbox)

    def receive(self) -> Message:
        """The next message that is not a heartbeat. Its `payload` is good until the next call."""
        while isinstance(message := self._next(), Heartbeat):
            if not self.leads:
                self.progress.done_bytes, self.progress.total_bytes = message.done_bytes, message.total_bytes
                self.progress.queued = message.queued
        if isinstance(message, Failed):
            raise PeerFailedError(printable(message.reason))
        return message

    def expect(self, kind: type[Kind]) -> Kind:
        message = self.receive()
        if not isinstance(message, kind):
            raise self.violation(f"{type(message).__name__} out of turn")
        return message

    def check(self) -> None:
        """Reads what has come, without waiting. Raises if the peer has hung up."""
        while self._read_available():
            if len(self._inbox) > _MAX_BACKLOG_BYTES:
                raise self.violation("more than was asked for")
        if self._ended or (self.requester and self.requester.has_hung_up()):
            raise self._hung_up()

    def check_alive(self) -> None:
        """Raises if the peer has hung up, and otherwise reads nothing."""
        if self.has_hung_up():
            self.check()

    def has_hung_up(self) -> bool:
        return self._closed or bool(self._poll({self._read_fd: select.POLLRDHUP}, 0))

    def violation(self, what: str) -> SyncError:
        return SyncError(f"{self.peer} sent {what}. Install the same release of Tensorway on both ends.")

    def send_last(self, message: Message) -> None:
        """Sends a last message, and reads on for a while: closing with bytes unread could reset it away."""
        head = self._empty_outbox() + frame(message)
        with contextlib.suppress(LostError):
            with self._writing:
                self._write(head, b"", read_ahead=False)
                self._heartbeat_seconds = threading.TIMEOUT_MAX
                if not self._shut_down(socket.SHUT_WR):
                    return
            deadline = time.monotonic() + min(self.timeout, 5.0)
            while not self._ended and self._poll({self._read_fd: select.POLLIN}, deadline - time.monotonic()):
                self._read_available()
                self._inbox.clear()
                if time.monotonic() > deadline:
                    return

    def interrupt(self) -> None:
        """Ends the wait of another thread."""
        self._shut_down(socket.SHUT_RDWR)
        self.streams.interrupt()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._retimed.set()
        # A forked child of the caller may hold a copy of the socket.
        self.interrupt()
        with self._writing:
            for fd in {self._read_fd, self._write_fd}:
                os.close(fd)
            self.streams.close()
        self.on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _empty_outbox(self) -> bytes:
        frames, self._outbox, self._outbox_bytes = self._outbox, [], 0
        return b"".join(frames)

    def _send(self, payload: bytes | memoryview, streams: Sequence[int] = ()) -> None:
        head = self._empty_outbox()
        if self.leads:
            self.check()
        with self._writing:
            if self._heartbeat_due:
                head, self._heartbeat_due = frame(self.progress) + head, False
            self._write(head, payload, streams, read_ahead=self.leads)
        self._hold_until = time.monotonic() + _HOLD_SECONDS

    def _shut_down(self, how: int) -> bool:
        if self._read_fd != self._write_fd:
            return False
        sock = socket.socket(fileno=self._write_fd)
        with contextlib.suppress(OSError):
            sock.shutdown(how)
        sock.detach()
        return True

    def _send_heartbeats(self) -> None:
        while not self._closed:
            if self._retimed.wait(min(self._heartbeat_seconds, threading.TIMEOUT_MAX)):
                self._retimed.clear()
            elif not self._writing.acquire(blocking=False):
                self._heartbeat_due = True
            else:
                try:
                    if not self._closed and self._poll({self._write_fd: select.POLLOUT}, 0):
                        self._write(frame(self.progress), b"", read_ahead=False)
                except LostError:
                    return
                finally:
                    self._writing.release()

    def _write(
        self, head: bytes, payload: bytes | memoryview, streams: Sequence[int] = (), *, read_ahead: bool
    ) -> None:
        own = [memoryview(self._preamble + head if self._preamble else head)]
        self._preamble = b""
        if streams:
            # The peer reads no stripe before it has the head.
            self._write_all({self._write_fd: own}, read_ahead)
            self._write_all({fd: [part] for fd, part in _stripes(memoryview(payload), streams).items()}, read_ahead)
        else:
            self._write_all({self._write_fd: [*own, memoryview(payload)]}, read_ahead)

    def _write_all(self, unsent: dict[int, list[memoryview]], read_ahead: bool) -> None:
        while True:
            has_moved = any([self._write_some(fd, parts) for fd, parts in unsent.items()])  # noqa: C419
            if not (unsent := {fd: parts for fd, parts in unsent.items() if parts}):
                return
            if not has_moved:
                events = dict.fromkeys(unsent, select.POLLOUT)
                if read_ahead:
                    events[self._read_fd] = events.get(self._read_fd, 0) | select.POLLIN
                if self.unbounded_writes:
                    self._poll(events, self.timeout)
                else:
                    self._wait(events)
            if read_ahead and (self.rate_limit or not has_moved):
                self.check()

    def _write_some(self, fd: int, parts: list[memoryview]) -> bool:
        """Takes what was written out of `parts`."""
        try:
            count = os.writev(fd, [parts[0][: self.rate_limit.wait()]] if self.rate_limit else parts)
        except BlockingIOError:
            return False
        except OSError:
            raise self._hung_up() from None
        self.wire_bytes += count
        if self.rate_limit:
            self.rate_limit.spend(count)
        while parts and count >= len(parts[0]):
            count -= len(parts.pop(0))
        if parts:
            parts[0] = parts[0][count:]
        return True

    def _next(self) -> Message:
        if not self.is_greeted:
            self.greet()
        inbox = self._inbox
        if len(inbox) < _HEADER.size:
            self._fill(_HEADER.size)
        body_bytes, payload_bytes, checksum = _HEADER.unpack_from(inbox)
        stripes, payload_bytes = divmod(payload_bytes, _STRIPES)
        if body_bytes > MAX_BODY_BYTES or payload_bytes > PIECE_BYTES:
            raise self._stray_output() if self.is_login else self.violation("a message that is too long")
        body: bytearray | memoryview
        if not payload_bytes and (end := _HEADER.size + body_bytes) <= len(inbox):
            body, self.payload = inbox[_HEADER.size : end], _NO_PAYLOAD
            del inbox[:end]
        else:
            del inbox[: _HEADER.size]
            content = self._read_exactly(body_bytes, payload_bytes, stripes)
            body, self.payload = content[:body_bytes], content[body_bytes:]
        if xxh3_64_intdigest(self.payload, xxh3_64_intdigest(body)) != checksum:
            if self.is_login:
                raise self._stray_output()
            raise LostError(f"Bytes from {self.peer} were damaged on the way. Check the network, and run it again.")
        try:
            message: Message = _decode(body)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            raise self.violation("a malformed message") from None
        return message

    def _read_exactly(self, body_bytes: int, payload_bytes: int, stripes: int) -> memoryview:
        """Into a buffer that is used again: the page faults of a new one would cost more than the reading."""
        if (size := body_bytes + payload_bytes) > len(self._buffer):
            self._buffer = new_buffer(max(size, PIECE_BYTES + _READ_BYTES))
        content, own = self._buffer[:size], body_bytes if stripes else size
        filled = min(own, len(self._inbox))
        content[:filled] = self._inbox[:filled]
        del self._inbox[:filled]
        unread = {self._read_fd: content[filled:own]} if filled < own else {}
        if stripes:
            if not (streams := self.streams.for_receiving(stripes)):
                raise LostError(f"A stream from {self.peer} was lost. Run the sync again, or pass --streams 1.")
            unread |= _stripes(content[own:], streams)
        while unread:
            counts = {fd: self._read_some(fd, part) for fd, part in unread.items()}
            unread = {fd: part[counts[fd] :] for fd, part in unread.items() if counts[fd] < len(part)}
            if not any(counts.values()):
                self._wait(dict.fromkeys(unread, select.POLLIN))
        self.streams.count_bytes(payload_bytes)
        return content

    def _read_some(self, fd: int, part: memoryview) -> int:
        try:
            count = os.readv(fd, [part])
        except BlockingIOError:
            return 0
        except OSError:
            count = 0
        if not count:
            raise self._hung_up()
        self.wire_bytes += count
        return count

    def _fill(self, size: int) -> None:
        while len(self._inbox) < size:
            if self._outbox:
                self.flush()
            # One piece is likely to follow another, and is better read straight into its buffer.
            elif not self._read_available(size - len(self._inbox) + (256 if self.payload else _READ_BYTES)):
                if self._ended:
                    raise self._hung_up()
                self._wait({self._read_fd: select.POLLIN})

    def _read_available(self, most: int = _READ_BYTES) -> bool:
        try:
            data = os.read(self._read_fd, min(most, PIECE_BYTES))
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._inbox += data
        self.wire_bytes += len(data)
        self._ended = not data
        return bool(data)

    def _wait(self, events: dict[int, int]) -> None:
        if self.requester:
            if self.requester.has_hung_up():
                raise self._hung_up()
            events = {self.requester._read_fd: select.POLLRDHUP, **events}
        if not any(self._poll(events, self.timeout / _SLICES) for _ in range(_SLICES)):
            # Nothing more is waited for, not even to say goodbye.
            seconds, self.timeout = self.timeout, 0.0
            raise LostError(f"{self.peer} has not answered for {seconds:g} s. Check it, and run the sync again.")

    @staticmethod
    def _poll(events: dict[int, int], seconds: float) -> list[tuple[int, int]]:
        poller = select.poll()
        for fd, mask in events.items():
            poller.register(fd, mask)
        return poller.poll(min(max(seconds, 0) * 1000, 1 << 30))

    def _stray_output(self) -> SyncError:
        return SyncError(
            f"Another program on {self.peer} printed into the sync's stream. "
            "If a login script starts one in the background, send its output to /dev/null."
        )

    def _hung_up(self) -> LostError:
        return LostError(f"{self.peer} hung up before the end. Check that it is running, and run the sync again.")
