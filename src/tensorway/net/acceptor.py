"""The node's side of the handshake. One thread holds every unfinished handshake, each at a small and fixed cost."""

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
from tensorway.net.scope import Scope, derive

HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 1024
_ACCEPTS_PER_TURN = 32
_SECONDS_BETWEEN_WARNINGS = 10.0

log = logging.getLogger(__name__)


@dataclass
class PendingClient:
    """A client that has proved the token, and waits for welcome() or refuse()."""

    socket: socket.socket
    peer: str
    greeting: bytes
    scope: Scope | None  # None: it holds a main token
    _prove: Callable[[bytes, str], bytes]  # an offer and a refusal

    def welcome(self, offer: bytes, files: Sequence[int] = ()) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))] if files else []
        self.socket.sendmsg([handshake.encode(handshake.Welcome(self._prove(offer, ""), offer))], rights)

    def refuse(self, reason: str) -> None:
        with self.socket, contextlib.suppress(OSError):
            self.socket.send(handshake.encode(handshake.Welcome(self._prove(b"", reason), refusal=reason)))


@dataclass
class _Handshake:
    inbox: handshake.Inbox
    nonce: bytes
    deadline: float


class Acceptor:
    def __init__(
        self, listeners: Sequence[socket.socket], tokens: Sequence[str], admit: Callable[[PendingClient], None]
    ) -> None:
        self._listeners = listeners
        self._tokens = tokens
        self._admit = admit
        self._selector = selectors.DefaultSelector()
        self._handshakes: dict[socket.socket, _Handshake] = {}  # oldest first
        self._quiet_until = 0.0

    def run(self, stop_fds: Sequence[int]) -> None:
        """Serves until one of `stop_fds` is readable."""
        for listener in self._listeners:
            self.add_listener(listener)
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
            for sock in self._handshakes:
                sock.close()
            self._selector.close()

    def add_listener(self, listener: socket.socket) -> None:
        """For the thread that runs it."""
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, (self._accept, listener))

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock, origin = listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                self._warn(f"Cannot accept a connection: {error.strerror}.")
                if not self._drop_oldest():
                    time.sleep(0.05)  # The listener stays readable, so this loop would spin.
                return
            # The oldest gives way, so silent connections cannot keep a real client out.
            if len(self._handshakes) >= MAX_HANDSHAKES:
                self._drop_oldest()
            self._challenge(sock, "A local client" if sock.family == socket.AF_UNIX else f"A client at {origin[0]}")

    def _challenge(self, sock: socket.socket, peer: str) -> None:
        nonce = os.urandom(handshake.NONCE_BYTES)
        self._handshakes[sock] = _Handshake(handshake.Inbox(peer), nonce, time.monotonic() + HANDSHAKE_SECONDS)
        self._selector.register(sock, selectors.EVENT_READ, (self._read, sock))
        try:
            sock.setblocking(False)
            sockets.tune(sock)
            sock.send(handshake.PREAMBLE + handshake.encode(handshake.Challenge(nonce)))
        except OSError:
            self._forget(sock).close()

    def _read(self, sock: socket.socket) -> None:
        pending = self._handshakes.get(sock)
        if pending is None:
            return
        try:
            data = sock.recv(handshake.MAX_MESSAGE_BYTES)
            pending.inbox.feed(data)
            credentials = pending.inbox.take(handshake.Credentials)
        except BlockingIOError:
            return
        except (OSError, TensorwayError) as error:
            if isinstance(error, TensorwayError):
                self._warn(str(error))
            data, credentials = b"", None
        if credentials is not None:
            self._authenticate(self._forget(sock), pending, credentials)
        elif not data:
            self._forget(sock).close()

    def _authenticate(self, sock: socket.socket, pending: _Handshake, credentials: handshake.Credentials) -> None:
        terms = (sock.family, pending.nonce, credentials.nonce)
        for token in (derive(main_token, credentials.claim) for main_token in self._tokens):
            if not hmac.compare_digest(
                credentials.proof, handshake.prove(token, "client", *terms, credentials.greeting)
            ):
                continue
            try:
                scope = Scope.of_claim(credentials.claim) if credentials.claim else None
            except TensorwayError:
                break
            prove = functools.partial(handshake.prove, token, "node", *terms)
            client = PendingClient(sock, pending.inbox.peer, credentials.greeting, scope, prove)
            if scope and sock.family == socket.AF_UNIX:
                client.refuse(handshake.OUT_OF_SCOPE + "shared memory")
            else:
                self._admit(client)
            return
        self._warn(f"{pending.inbox.peer} was refused: it has another token.")
        with sock, contextlib.suppress(OSError):
            sock.send(handshake.encode(handshake.Welcome(None)))

    def _drop_overdue(self) -> float | None:
        """Returns how long the oldest remaining handshake has left."""
        while self._handshakes:
            left = next(iter(self._handshakes.values())).deadline - time.monotonic()
            if left > 0:
                return left
            self._drop_oldest()
        return None

    def _drop_oldest(self) -> bool:
        if not self._handshakes:
            return False
        self._forget(next(iter(self._handshakes))).close()
        return True

    def _forget(self, sock: socket.socket) -> socket.socket:
        self._selector.unregister(sock)
        del self._handshakes[sock]
        return sock

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("%s", message)
