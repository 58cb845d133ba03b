"""What the machine allows: the work that no cache can avoid, with no keys, no index and no checksum."""

import mmap
import multiprocessing
import socket
import struct
from collections.abc import Callable, Sequence

from cache_peers.site import Site
from tensorway.bench.cache import Batch, Memcpy

_REQUEST = struct.Struct("?QQ")  # whether it is a put, its offset, and its size


class RoundTrip(Memcpy):
    """A put is a memcpy and then one byte each way over a Unix socket, as a commit needs."""

    name = "round trip"

    def __init__(self, site: Site) -> None:
        near, far = socket.socketpair()
        self._socket = site.at_end.enter_context(near)
        _fork(site, far, _echo)

    def put(self, batch: Batch) -> None:
        self.get(batch)
        self._socket.sendall(b"?")
        self._socket.recv(1)


class Stream:
    """One TCP connection to a process that keeps each batch in one piece, in pages that it has touched."""

    name = "stream"

    def __init__(self, site: Site) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._socket = site.at_end.enter_context(socket.create_connection(listener.getsockname()))
            far, _ = listener.accept()
        for end in (self._socket, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _fork(site, far, lambda client: _keep(client, site.data_bytes))
        self._site = site

    def put(self, batch: Batch) -> None:
        at = batch.source_address - self._site.address
        self._socket.sendmsg([_REQUEST.pack(True, at, batch.size), self._site.buffers[at : at + batch.size]])
        self._socket.recv(1)

    def get(self, batch: Batch) -> None:
        at = batch.destination_address - self._site.address
        self._socket.sendall(_REQUEST.pack(False, batch.source_address - self._site.address, batch.size))
        self._socket.recv_into(self._site.buffers[at : at + batch.size], 0, socket.MSG_WAITALL)

    def end_round(self, batches: Sequence[Batch]) -> None:
        pass


def _fork(site: Site, far: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    server = multiprocessing.get_context("fork").Process(target=serve, args=(far,))
    with far:
        server.start()
    site.at_end.callback(server.kill)


def _echo(client: socket.socket) -> None:
    while byte := client.recv(1):
        client.sendall(byte)


def _keep(client: socket.socket, capacity: int) -> None:
    memory = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory[:] = bytes(capacity)
    kept = memoryview(memory)
    while request := client.recv(_REQUEST.size, socket.MSG_WAITALL):
        is_put, at, size = _REQUEST.unpack(request)
        if is_put:
            client.recv_into(kept[at : at + size], 0, socket.MSG_WAITALL)
        client.sendall(b"!" if is_put else kept[at : at + size])
