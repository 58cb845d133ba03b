"""One epoch of a client's contact with a node: its connections, and its mapping of the memory file."""

import logging
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from tensorway import _native, forks, settings
from tensorway.cache.messages import SOCKET_NAME, Greeting, Offer
from tensorway.errors import TensorwayError, UnavailableError
from tensorway.net import handshake
from tensorway.net.address import Address
from tensorway.net.dial import Dialed, Endpoint, dial

if TYPE_CHECKING:
    from tensorway.cache.over_ucx import ClientEnd

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Route:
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


class Channel(NamedTuple):
    """A connection that one thread has at a time."""

    connection: _native.Connection
    socket: forks.Descriptor
    # While this is open, the node keeps this connection's reservation, even across a restart.
    writer_lock: forks.Descriptor | None
    ucx_peer: bytes = b""

    def close(self) -> None:
        if self.writer_lock:
            self.writer_lock.close()
        self.socket.close()


class Attachment:
    """Broken until it is opened."""

    def __init__(self, address: Address, route: Route, greeting: Greeting, ucx: "ClientEnd | None") -> None:
        self.mapping: Mapping | None = None
        self.offer: Offer | None = None
        self.transport = "tcp"
        self.ucx = ucx
        self.broken = True
        # Why it broke, if that is worth a warning, and until when calls fail at once instead of dialing anew.
        self.fault = ""
        self.down_until = 0.0
        self._address = address
        self._route = route
        self._greeting = msgspec.msgpack.encode(greeting)
        # Appends and pops are atomic, so it needs no lock.
        self._idle: list[Channel] = []

    def open(self, endpoints: Sequence[Endpoint], deadline: float) -> None:
        """Raises OSError or a TensorwayError if the node cannot be used."""
        route = self._route
        self._endpoint, dialed = self._dial_any(endpoints, deadline)
        self.offer = self._offer = handshake.decode(dialed.offer, Offer, peer=str(self._address))
        if route.transport in ("auto", "shm"):
            try:
                self._endpoint, dialed = self._map(deadline)
            except UnavailableError as error:
                if route.transport == "shm":
                    raise
                log.info("%s", error)
        self.transport = "shm" if self.mapping else "tcp"
        wants_ucx = route.transport == "ucx" or (route.prefers_ucx and not self.mapping and self._offer.ucx)
        self._idle.append(self._first_ucx_channel(dialed) if wants_ucx else self._new_channel(dialed, self.mapping))
        self.broken = False

    def take_idle(self) -> Channel | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def take(self) -> Channel:
        if channel := self.take_idle():
            return channel
        mapping = self.mapping
        if not self.broken:
            dialed = self._redial(self._endpoint, time.monotonic() + self._route.timeout)
            # If a newer epoch began during the dial, its fence has missed this connection.
            if not self.broken:
                return self._new_channel(dialed, mapping)
        raise ConnectionResetError(0, "the connection was lost")

    def give_back(self, channel: Channel) -> None:
        self._idle.append(channel)
        if self.broken:
            self.abandon()

    def unmap(self) -> None:
        self.abandon()
        self.mapping = None

    def lanes(self) -> list[str]:
        """UCX's, to this node."""
        return sorted({lane for channel in self._idle if self.ucx for lane in self.ucx.lanes_to(channel.ucx_peer)})

    def abandon(self) -> None:
        """Closes the idle connections. Those in use are closed by their threads, which may be copying."""
        self.broken = True
        while channel := self.take_idle():
            channel.close()

    def _dial(self, endpoint: Endpoint, deadline: float) -> Dialed:
        peer, token = str(self._address), self._route.token
        return dial(endpoint, peer=peer, token=token, greeting=self._greeting, deadline=deadline)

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
        if endpoint.family == socket.AF_UNIX and len(dialed.files) != 2:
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
                reader = _native.LocalReader(dialed.files[0].fd, watched.fd, self._route.timeout)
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

    def _first_ucx_channel(self, dialed: Dialed) -> Channel:
        from tensorway.cache.over_ucx import ClientEnd

        try:
            if not self._offer.ucx:
                raise UnavailableError(
                    f"The node at {self._address} does not offer UCX. Start it with 'tensorway serve --ucx'."
                )
            self.ucx, self.transport = self.ucx or ClientEnd.shared(), "ucx"
            return self._new_channel(dialed, None)
        except (OSError, TensorwayError) as error:
            dialed.socket.close()
            if self._route.transport == "ucx":
                raise
            log.warning("Using TCP instead of UCX: %s", describe(error))
        self.transport = "tcp"
        return self._new_channel(self._redial(self._endpoint, time.monotonic() + self._route.timeout), None)

    def _new_channel(self, dialed: Dialed, mapping: Mapping | None) -> Channel:
        reader = mapping.reader if mapping else None
        connection = _native.Connection(dialed.socket.fd, reader, self._offer.max_value_bytes, self._route.timeout)
        peer = self.ucx.upgrade(connection, str(self._address)) if self.ucx and self.transport == "ucx" else b""
        return Channel(connection, dialed.socket, dialed.files[1] if mapping else None, peer)


def describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer within the timeout"
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)
