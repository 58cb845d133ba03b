"""The client's side of the handshake."""

import copy
import hmac
import os
import socket
import threading
import time
from typing import Any, NamedTuple

from tensorway import forks
from tensorway.errors import AuthenticationError, UnavailableError
from tensorway.net import handshake, sockets
from tensorway.net.address import Address
from tensorway.net.scope import Scope, claim_of, scope_of
from tensorway.net.token import find_token, token_source

_MAX_PASSED_FILES = 4


class Endpoint(NamedTuple):
    family: socket.AddressFamily
    target: Any


class Dialed(NamedTuple):
    socket: forks.Descriptor
    offer: bytes
    files: list[forks.Descriptor]
    scope: Scope | None


def resolve(address: Address, deadline: float) -> list[Endpoint]:
    """Raises OSError. A name is looked up on another thread, since the resolver takes no timeout."""

    def look_up(flags: int) -> list[Endpoint]:
        found = socket.getaddrinfo(address.host.encode(), address.port, type=socket.SOCK_STREAM, flags=flags)
        return [Endpoint(family, target) for family, _, _, _, target in found]

    def look_up_name() -> None:
        try:
            result.set_result(look_up(0))
        except OSError as error:
            result.set_exception(copy.copy(error))

    try:
        return look_up(socket.AI_NUMERICHOST)
    except socket.gaierror:
        from concurrent.futures import Future  # Slow to import, and most addresses are numbers.

        result: Future[list[Endpoint]] = Future()
        threading.Thread(target=look_up_name, name="tensorway-resolve", daemon=True).start()
        if error := result.exception(_time_left(deadline)):
            # The error itself would form a cycle with this frame, which would hold the callers' buffers.
            raise copy.copy(error) from None
        return result.result()


def dial(endpoint: Endpoint, *, peer: str, token: str | None, greeting: bytes, deadline: float) -> Dialed:
    """Connects and authenticates. Raises OSError if the node cannot be reached by the deadline."""
    with forks.no_fork:
        sock = socket.socket(endpoint.family, socket.SOCK_STREAM)
        owner = forks.Descriptor(sock.fileno())
    try:
        sockets.tune(sock)
        sock.settimeout(_time_left(deadline))
        if endpoint.family == socket.AF_UNIX:
            with sockets.short_path(endpoint.target) as path:
                sock.connect(path)
        else:
            sock.connect(endpoint.target)
        conversation = _Conversation(sock, peer, deadline)
        return Dialed(owner, conversation.authenticate(token, greeting), conversation.files, conversation.scope)
    except BaseException:
        owner.close()
        raise
    finally:
        sock.detach()


class _Conversation:
    def __init__(self, sock: socket.socket, peer: str, deadline: float) -> None:
        self.files: list[forks.Descriptor] = []
        self.scope: Scope | None = None
        self._socket = sock
        self._inbox = handshake.Inbox(peer)
        self._deadline = deadline

    def authenticate(self, given_token: str | None, greeting: bytes) -> bytes:
        sock, peer = self._socket, self._inbox.peer
        sock.sendall(handshake.PREAMBLE, socket.MSG_NOSIGNAL)
        challenge = self._receive(handshake.Challenge).nonce
        token, nonce = given_token or find_token(), os.urandom(handshake.NONCE_BYTES)
        proof = handshake.prove(token, "client", sock.family, challenge, nonce, greeting)
        self.scope = scope_of(token)
        sock.sendall(
            handshake.encode(handshake.Credentials(nonce, proof, greeting, claim_of(token))), socket.MSG_NOSIGNAL
        )

        welcome = self._receive(handshake.Welcome)
        if welcome.proof is None and self.scope:
            raise AuthenticationError(
                f"{peer} refused the token whose scope is {self.scope}. It was made from another main token, or the "
                "node is too old for scoped tokens. Make another with 'tensorway token create', or upgrade the node."
            )
        if welcome.proof is None:
            raise AuthenticationError(
                f"{peer} refused the token{'' if given_token else ' from ' + token_source()}. "
                "Put the node's token in TENSORWAY_TOKEN, or in the file that TENSORWAY_TOKEN_FILE names."
            )
        proof = handshake.prove(token, "node", sock.family, challenge, nonce, welcome.offer, welcome.refusal)
        if not hmac.compare_digest(welcome.proof, proof):
            raise AuthenticationError(f"{peer} could not prove that it holds the token. Check the address.")
        if self.scope and welcome.refusal.startswith(handshake.OUT_OF_SCOPE):
            raise self.scope.refusal(welcome.refusal.removeprefix(handshake.OUT_OF_SCOPE))
        if welcome.refusal:
            raise UnavailableError(f"{peer} turned this client away: {welcome.refusal}")
        return welcome.offer

    def _receive(self, kind: type[handshake.Message]) -> handshake.Message:
        while (message := self._inbox.take(kind)) is None:
            self._socket.settimeout(_time_left(self._deadline))
            if not self._socket.recv(1, socket.MSG_PEEK):
                raise ConnectionResetError(0, "the connection was closed during the handshake")
            with forks.no_fork:
                data, extras, _, _ = self._socket.recvmsg(
                    handshake.MAX_MESSAGE_BYTES,
                    socket.CMSG_SPACE(4 * _MAX_PASSED_FILES),
                    socket.MSG_CMSG_CLOEXEC,
                )
                for level, extra_kind, fds in extras:
                    if (level, extra_kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                        self.files += map(forks.Descriptor, memoryview(fds).cast("i"))
            self._inbox.feed(data)
        return message


def _time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left
