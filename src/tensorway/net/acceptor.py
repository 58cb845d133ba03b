"""The node's side of the handshake. One thread holds every stranger, each at a small and fixed cost."""

import array
import contextlib
import functools
import hmac
import logging
import os
import selectors
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorway.errors import TensorwayError
from tensorway.net import handshake, sockets

HANDSHAKE_SECONDS = 10.0
MAX_STRANGERS = 1024
_ACCEPTS_PER_TURN = 32
_SECONDS_BETWEEN_COMPLAINTS = 10.0

log = logging.getLogger(__name__)


@dataclass
class Guest:
    """A client that has proved the token, and waits for welcome() or turn_away()."""

    socket: socket.socket
    peer: str
    greeting: bytes
    _prove: Callable[[bytes, str], bytes]  # an offer and a refusal

    def welcome(self, offer: bytes, files: Sequence[int] = ()) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))] if files else []
        self.socket.sendmsg([handshake.encode(handshake.Verdict(self._prove(offer, ""), offer))], rights)

    def turn_away(self, reason: str) -> None:
        with self.socket, contextlib.suppress(OSError):
            self.socket.send(handshake.encode(handshake.Verdict(self._prove(b"", reason), refusal=reason)))


@dataclass
class _Stranger:
    inbox: handshake.Inbox
    nonce: bytes
    deadline: float


class Acceptor:
    def __init__(self, listeners: Sequence[socket.socket], token: str, admit: Callable[[Guest], None]) -> None:
        self._listeners = listeners
        self._token = token
        self._admit = admit
        self._selector = selectors.DefaultSelector()
        self._strangers: dict[socket.socket, _Stranger] = {}  # oldest first
        self._quiet_until = 0.0

    def run(self, stop_fds: Sequence[int]) -> None:
        """Serves until one of `stop_fds` is readable."""
        for listener in self._listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, (self._accept, listener))
        for fd in stop_fds:
            self._selector.register(fd, selectors.EVENT_READ)
        try:
            while True:
                for key, _ in self._selector.select(self._drop_overdue()):
                    if key.data is None:
                        return
                    handle, sock = key.data
                    handle(sock)
        finally:
            for sock in self._strangers:
                sock.close()
            self._selector.close()

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock, origin = listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                self._complain(f"Cannot accept a connection: {error.strerror}.")
                if not self._drop_oldest():
                    time.sleep(0.05)  # The listener stays readable, so this loop would spin.
                return
            # The oldest gives way, so silent connections cannot keep a real client out.
            if len(self._strangers) >= MAX_STRANGERS:
                self._drop_oldest()
            self._challenge(sock, "A local client" if sock.family == socket.AF_UNIX else f"A client at {origin[0]}")

    def _challenge(self, sock: socket.socket, peer: str) -> None:
        nonce = os.urandom(handshake.NONCE_BYTES)
        self._strangers[sock] = _Stranger(handshake.Inbox(peer), nonce, time.monotonic() + HANDSHAKE_SECONDS)
        self._selector.register(sock, selectors.EVENT_READ, (self._hear, sock))
        try:
            sock.setblocking(False)
            sockets.tune(sock)
            sock.send(handshake.PREAMBLE + handshake.encode(handshake.Challenge(nonce)))
        except OSError:
            self._forget(sock).close()

    def _hear(self, sock: socket.socket) -> None:
        stranger = self._strangers.get(sock)
        if stranger is None:
            return
        try:
            data = sock.recv(handshake.MAX_MESSAGE_BYTES)
            stranger.inbox.feed(data)
            credentials = stranger.inbox.take(handshake.Credentials)
        except BlockingIOError:
            return
        except (OSError, TensorwayError) as error:
            if isinstance(error, TensorwayError):
                self._complain(str(error))
            data, credentials = b"", None
        if credentials is not None:
            self._judge(self._forget(sock), stranger, credentials)
        elif not data:
            self._forget(sock).close()

    def _judge(self, sock: socket.socket, stranger: _Stranger, credentials: handshake.Credentials) -> None:
        terms = (sock.family, stranger.nonce, credentials.nonce)
        if hmac.compare_digest(credentials.proof, handshake.prove(self._token, "client", *terms, credentials.greeting)):
            prove = functools.partial(handshake.prove, self._token, "node", *terms)
            self._admit(Guest(sock, stranger.inbox.peer, credentials.greeting, prove))
            return
        self._complain(f"{stranger.inbox.peer} was refused: it has another token.")
        with sock, contextlib.suppress(OSError):
            sock.send(handshake.encode(handshake.Verdict(None)))

    def _drop_overdue(self) -> float | None:
        """Returns how long the oldest remaining stranger has left."""
        while self._strangers:
            left = next(iter(self._strangers.values())).deadline - time.monotonic()
            if left > 0:
                return left
            self._drop_oldest()
        return None

    def _drop_oldest(self) -> bool:
        if not self._strangers:
            return False
        self._forget(next(iter(self._strangers))).close()
        return True

    def _forget(self, sock: socket.socket) -> socket.socket:
        self._selector.unregister(sock)
        del self._strangers[sock]
        return sock

    def _complain(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _SECONDS_BETWEEN_COMPLAINTS
            log.warning("%s", message)
