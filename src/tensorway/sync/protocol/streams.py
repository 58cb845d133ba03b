"""More TCP streams beside a connection to a node, since one cannot fill a long or a fast link.

Every large payload is cut into equal stripes, one for each stream, while its message goes on the connection. So
nothing needs reordering, and the message's checksum covers them all.

The node serves each socket in a process of its own. A session therefore listens on a Unix socket, whose random name
is the ticket in Opened. A client authenticates each stream as usual, and presents that ticket; the process that the
stream lands in hands it to the session. If any stream fails to join, none is used.
"""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable

from tensorway.errors import TensorwayError
from tensorway.sync.protocol.messages import MAX_STREAMS, TICKET_BYTES

# Less is over before the streams have joined and gathered speed.
_WORTH_BYTES = 8 << 20
_JOIN_SECONDS = 10.0

# The tag, the ticket, this stream's index, and their count. A session starts with a zero byte instead.
_JOIN = struct.Struct(f"<c{TICKET_BYTES}sBB")
_JOIN_TAG, _JOINED = b"J", b"+"
_PEER_USER = struct.Struct("4xI4x")  # in struct ucred


class Streams:
    """None at all, unless a subclass finds some."""

    def __init__(self) -> None:
        self.ticket = b""
        self.sockets: dict[int, socket.socket] = {}  # by index

    def count_bytes(self, size: int) -> None:
        """Hears of each payload that is sent or received."""

    def for_sending(self) -> list[int]:
        """The descriptors, once both ends have them all."""
        return []

    def for_receiving(self, count: int) -> list[int]:
        """The descriptors that the peer has sent on, or none if this end does not have just those."""
        return []

    def interrupt(self) -> None:
        for sock in list(self.sockets.values()):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for sock in list(self.sockets.values()):
            sock.close()

    def _descriptors(self, count: int) -> list[int]:
        return (
            [self.sockets[index].fileno() for index in range(count)] if self.sockets.keys() == set(range(count)) else []
        )


class DialedStreams(Streams):
    """The client's. They are dialed on other threads, while the sync goes on."""

    def __init__(self, dial: Callable[[], socket.socket], ticket: bytes, count: int) -> None:
        super().__init__()
        self._dial, self._ticket, self._count = dial, ticket, count
        self._bytes = 0
        self._joined: list[int] = []
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._lock = threading.Lock()

    def count_bytes(self, size: int) -> None:
        if self._bytes < _WORTH_BYTES <= self._bytes + size:
            for index in range(self._count):
                (thread := threading.Thread(target=self._join, args=(index,), daemon=True)).start()
                self._threads.append(thread)
        self._bytes += size

    def for_sending(self) -> list[int]:
        return self._descriptors(self._count) if len(self._joined) == self._count else []

    def for_receiving(self, count: int) -> list[int]:
        # The node may send before its acknowledgements have been read here.
        for thread in self._threads:
            thread.join()
        return self.for_sending() if count == self._count else []

    def close(self) -> None:
        with self._lock:
            self._closed = True
            super().close()

    def _join(self, index: int) -> None:
        with contextlib.suppress(OSError, TensorwayError):
            sock = self._dial()
            with self._lock:
                if self._closed:
                    sock.close()
                    return
                self.sockets[index] = sock
            sock.settimeout(_JOIN_SECONDS)
            sock.sendall(_JOIN.pack(_JOIN_TAG, self._ticket, index, self._count), socket.MSG_NOSIGNAL)
            if sock.recv(1) == _JOINED:
                self._joined.append(index)


class AcceptedStreams(Streams):
    """A session's, in a node. They stay open when its connection closes, for the node to count their bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.ticket = os.urandom(TICKET_BYTES)
        self._count = 0
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(_address(self.ticket))
        self._listener.listen(MAX_STREAMS)
        self._listener.setblocking(False)

    def for_sending(self) -> list[int]:
        if len(self.sockets) < (self._count or MAX_STREAMS):
            self._accept()
        return self._descriptors(self._count)

    def for_receiving(self, count: int) -> list[int]:
        descriptors = self.for_sending()
        return descriptors if len(descriptors) == count else []

    def close(self) -> None:
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            for _ in range(MAX_STREAMS):
                with self._listener.accept()[0] as line:
                    # Any user of this host can connect to an abstract socket.
                    user = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_USER.size)
                    if _PEER_USER.unpack(user)[0] != os.geteuid():
                        continue
                    line.settimeout(_JOIN_SECONDS)
                    request, fds, _flags, _from = socket.recv_fds(line, _JOIN.size, 1)
                    if fds:
                        _tag, _ticket, index, self._count = _JOIN.unpack(request)
                        self.sockets[index] = socket.socket(fileno=fds[0])


def hand_over(sock: socket.socket, timeout: float) -> bool:
    """In a node. Passes a stream on to its session. Returns False for a client that starts a session instead."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        sock.settimeout(timeout)
        if sock.recv(1, socket.MSG_PEEK) != _JOIN_TAG:
            return False
        with sock.makefile("rb") as reader:
            request = reader.read(_JOIN.size)
        if len(request) < _JOIN.size:
            return True
        _, ticket, index, count = _JOIN.unpack(request)
        if index < count <= MAX_STREAMS:
            line.settimeout(_JOIN_SECONDS)
            line.connect(_address(ticket))
            # In this order: the session may write once it has the stream, and waits for it once it is connected.
            sock.sendall(_JOINED, socket.MSG_NOSIGNAL)
            socket.send_fds(line, [request], [sock.fileno()])
    return True


def _address(ticket: bytes) -> bytes:
    return b"\0tensorway-sync-" + ticket.hex().encode()
