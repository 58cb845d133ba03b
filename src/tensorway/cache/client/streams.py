"""Opens more TCP streams for a connection, the first time that it has much to move. See native/wire/streams.h."""

import os
import socket
import struct
from collections.abc import Callable

import msgspec

from tensorway import _native, forks, host
from tensorway.cache.client.fan_out import fan_out
from tensorway.cache.messages import MAX_STREAMS, StreamsRequest

# From here on, the 4 MiB that Linux lets one stream have in flight carry less than a core can copy.
_LONG_LINK_MICROSECONDS = 2000
_MOST_ON_A_SHORT_LINK = 4
_MIN_ROUND_TRIP = struct.Struct("148xI")  # tcpi_min_rtt, in struct tcp_info


def count_for(fd: int) -> int:
    """Enough for a long link's windows; or on a short one, one for each core, since the sender's copy is the limit."""
    sock = socket.socket(fileno=fd)
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_ROUND_TRIP.size)
    finally:
        sock.detach()
    if _MIN_ROUND_TRIP.unpack(info.ljust(_MIN_ROUND_TRIP.size, b"\0"))[0] >= _LONG_LINK_MICROSECONDS:
        return MAX_STREAMS
    return min(host.cpu_allowance(), _MOST_ON_A_SHORT_LINK)


class Streams:
    """A connection's further streams. It tries once, and does without any that cannot be opened."""

    def __init__(self, connection: _native.TcpConnection, fd: int) -> None:
        self._connection, self._fd = connection, fd
        self._sockets: list[forks.Descriptor] = []
        self._has_tried = False

    def open_for(self, keys: _native.Keys, dial: Callable[[bytes], forks.Descriptor]) -> None:
        if self._has_tried or not self._connection.could_use_streams(keys):
            return
        self._has_tried = True
        if not (ids := [os.urandom(16) for _ in range(count_for(self._fd) - 1)]):
            return
        # So that a frozen node costs one timeout here, and not one for the streams and another for the call.
        self._ask([])
        dialed = zip(ids, fan_out(dial, ids), strict=True)
        opened = {name: each for name, each in dialed if not isinstance(each, Exception)}
        if self._ask(list(opened)):
            self._sockets = list(opened.values())
            self._connection.add_streams([each.fd for each in self._sockets])

    def close(self) -> None:
        for each in self._sockets:
            each.close()

    def _ask(self, ids: list[bytes]) -> bool:
        return self._connection.control(msgspec.msgpack.encode(StreamsRequest(ids))) == msgspec.msgpack.encode(True)
