"""A client's connections to one node, and its mapping of the memory file. After a fault it makes a new pool."""

import logging
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from tensorway import _native, forks, settings
from tensorway.cache.client.streams import Streams
from tensorway.cache.messages import SOCKET_NAME, STREAMS, Greeting, Offer
from tensorway.errors import TensorwayError, UnavailableError
from tensorway.net import handshake
from tensorway.net.address import Address
from tensorway.net.dial import Dialed, Endpoint, dial

if TYPE_CHECKING:
    from tensorway.cache.over_ucx import ClientEnd

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClientOptions:
    """How a client reaches its nodes."""

    transport: str
    timeout: float
    token: str | None = None
    # Whether "auto" tries UCX before TCP.
    prefers_ucx: bool = False


class Mapping(NamedTuple):
    reader: _native.LocalReader
    # Only ever polled. It outlasts the connection that it copies, so reads go on while the node is frozen.
    watched_socket: forks.Descriptor


class PooledConnection(NamedTuple):
    """A connection that one thread has at a time."""

    connection: _native.Connection
    socket: forks.Descriptor
    # While this is open, the node keeps this connection's reservation, even across a restart.
    writer_lock: forks.Descriptor | None
    ucx_peer: bytes = b""
    streams: Streams | None = None

    def close(self) -> None:
        if self.writer_lock:
            self.writer_lock.close()
        if self.streams:
            self.streams.close()
        self.socket.close()


class ConnectionPool:
    """Broken until it is opened."""

    def __init__(self, address: Address, options: ClientOptions, greeting: Greeting, ucx: "ClientEnd | None") -> None:
        self.mapping: Mapping | None = None
        self.offer: Offer | None = None
        self.transport = "tcp"
        self.ucx = ucx
        self.broken = True
        # Why it broke, if that is worth a warning, and until when calls fail at once instead of dialing anew.
        self.fault = ""
        self.down_until = 0.0
        self._address = address
        self._options = options
        self._greeting = greeting
        # Appends and pops are atomic, so it needs no lock.
        self._idle: list[PooledConnection] = []

    def open(self, endpoints: Sequence[Endpoint], deadline: float) -> None:
        """Raises OSError or a TensorwayError if the node cannot be used."""
        options = self._options
        self._endpoint, dialed = self._dial_any(endpoints, deadline)
        self.offer = self._offer = handshake.decode(dialed.offer, Offer, peer=str(self._address))
        if dialed.scope and options.transport in ("shm", "ucx"):
            dialed.socket.close()
            raise dialed.scope.refusal("shared memory" if options.transport == "shm" else "UCX")
        if options.transport in ("auto", "shm") and not dialed.scope:
            try:
                self._endpoint, dialed = self._map(deadline)
            except UnavailableError as error:
                if options.transport == "shm":
                    raise
                log.info("%s", error)
        self.transport = "shm" if self.mapping else "tcp"
        wants_ucx = options.transport == "ucx" or (options.prefers_ucx and not self.mapping and self._offer.ucx)
        self._idle.append(
            self._first_ucx_connection(dialed) if wants_ucx else self._new_connection(dialed, self.mapping)
        )
        self.broken = False

    def take_idle(self) -> PooledConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def take(self) -> PooledConnection:
        if pooled := self.take_idle():
            return pooled
        mapping = self.mapping
        if not self.broken:
            dialed = self._redial(self._endpoint, time.monotonic() + self._options.timeout)
            # If a newer epoch began during the dial, its fence has missed this connection.
            if not self.broken:
                return self._new_connection(dialed, mapping)
        raise ConnectionResetError(0, "the connection was lost")

    def dial_stream(self, name: bytes) -> forks.Descriptor:
        return self._dial(self._endpoint, time.monotonic() + self._options.timeout / 2, name).socket

    def give_back(self, pooled: PooledConnection) -> None:
        self._idle.append(pooled)
        if self.broken:
            self.abandon()

    def unmap(self) -> None:
        self.abandon()
        self.mapping = None

    def lanes(self) -> list[str]:
        """UCX's, to this node."""
        return sorted({lane for pooled in self._idle if self.ucx for lane in self.ucx.lanes_to(pooled.ucx_peer)})

    def abandon(self) -> None:
        """Closes the idle connections. Those in use are closed by their threads, which may be copying."""
        self.broken = True
        while pooled := self.take_idle():
            pooled.close()

    def _dial(self, endpoint: Endpoint, deadline: float, stream: bytes = b"") -> Dialed:
        peer, token = str(self._address), self._options.token
        greeting = msgspec.msgpack.encode(msgspec.structs.replace(self._greeting, stream=stream))
        return dial(endpoint, peer=peer, token=token, greeting=greeting, deadline=deadline)

    def _dial_any(self, endpoints: Sequence[Endpoint], deadline: float) -> tuple[Endpoint, Dialed]:
        for number, endpoint in enumerate(endpoints[:-1]):
            now = time.monotonic()
            try:
                return endpoint, self._dial(endpoint, now + (deadline - now) / (len(endpoints) - number))
            except OSError:
                continue
        return endpoints[-1], self._dial(endpoints[-1], deadline)

    def _redial(self, endpoint: Endpoint, deadline: float) -> Dialed:
        dialed = self._dial(endpoint, deadline)
        # A remote node's socket path may well exist on this host too, with another node behind it.
        if handshake.decode(dialed.offer, Offer, peer=str(self._address)).instance != self._offer.instance:
            raise ConnectionResetError(0, "another node answers there")
        if endpoint.family == socket.AF_UNIX and len(dialed.files) < 2:
            raise ConnectionResetError(0, "the memory file did not arrive")
        return dialed

    def _map(self, deadline: float) -> tuple[Endpoint, Dialed]:
        paths = [self._offer.socket_path]
        # In a container, the node's state directory may be mounted elsewhere.
        if state_dir := settings.path_variable("STATE_DIR"):
            paths.append(os.fsencode(state_dir / SOCKET_NAME))
        for path in paths:
            endpoint = Endpoint(socket.AF_UNIX, path)
            try:
                dialed = self._redial(endpoint, deadline)
                with forks.no_fork:
                    watched = forks.Descriptor(os.dup(dialed.socket.fd))
                counts = dialed.files[2].fd if len(dialed.files) > 2 else -1
                reader = _native.LocalReader(dialed.files[0].fd, counts, watched.fd, self._options.timeout)
            except (OSError, TensorwayError) as error:
                shown = os.fsdecode(path).replace("\0", "@")
                cause = f"{shown}: {describe(error)}"
            else:
                self.mapping = Mapping(reader, watched)
                return endpoint, dialed
        raise UnavailableError(
            f"Cannot share memory with {self._address} ({cause}). That needs the same host, and access to "
            "the node's state directory; if it is mounted elsewhere here, set TENSORWAY_STATE_DIR. TCP needs neither."
        )

    def _first_ucx_connection(self, dialed: Dialed) -> PooledConnection:
        from tensorway.cache.over_ucx import ClientEnd

        try:
            if not self._offer.ucx:
                raise UnavailableError(
                    f"The node at {self._address} does not offer UCX. Start it with 'tensorway serve --ucx'."
                )
            self.ucx, self.transport = self.ucx or ClientEnd.shared(), "ucx"
            return self._new_connection(dialed, None)
        except (OSError, TensorwayError) as error:
            dialed.socket.close()
            if self._options.transport == "ucx":
                raise
            log.warning("Using TCP instead of UCX: %s", describe(error))
        self.transport = "tcp"
        return self._new_connection(self._redial(self._endpoint, time.monotonic() + self._options.timeout), None)

    def _new_connection(self, dialed: Dialed, mapping: Mapping | None) -> PooledConnection:
        terms = (dialed.socket.fd, self._offer.max_value_bytes, self._options.timeout)
        if mapping:
            return PooledConnection(_native.ShmConnection(*terms, mapping.reader), dialed.socket, dialed.files[1])
        if self.ucx and self.transport == "ucx":
            connection, peer = self.ucx.upgrade(terms, str(self._address))
            return PooledConnection(connection, dialed.socket, None, peer)
        tcp = _native.TcpConnection(*terms)
        streams = Streams(tcp, dialed.socket.fd) if STREAMS in self._offer.capabilities else None
        return PooledConnection(tcp, dialed.socket, None, streams=streams)


def describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer within the timeout"
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)
