"""Valkey with no persistence, through redis-py with hiredis, and through the leanest client that Python allows."""

import socket
from collections.abc import Sequence
from typing import Any

import redis

from cache_peers import pieces
from cache_peers.install import PROGRAMS
from cache_peers.site import Site, free_port, listens
from tensorway.bench.cache import Batch
from tensorway.units import MIB

_MAX_BUFFERS_PER_CALL = 1024


class Valkey:
    """Most of a large set's time goes on touching new pages. A warm server never gives its pages back."""

    name = "valkey"

    def __init__(self, site: Site, *, warm: bool) -> None:
        self._warm, self._port = warm, free_port()
        command = [PROGRAMS / "bin" / "valkey-server", "--bind", "127.0.0.1", "--port", self._port, "--save", ""]
        command += ["--appendonly", "no", "--maxmemory-policy", "allkeys-lru"]
        allocator = dict.fromkeys(("MALLOC_CONF", "JE_MALLOC_CONF"), "dirty_decay_ms:-1" if warm else "")
        site.serve(command, listens(self._port), allocator)
        pool = redis.ConnectionPool(host="127.0.0.1", port=self._port, socket_read_size=MIB)
        self._client: Any = redis.Redis(connection_pool=pool)

    def put(self, batch: Batch) -> None:
        sources = pieces.joined(batch.sources)
        if len(batch.keys) == 1:
            self._client.set(batch.keys[0], sources[0])
            return
        pipeline = self._client.pipeline(transaction=False)
        for key, source in zip(batch.keys, sources, strict=True):
            pipeline.set(key, source)
        pipeline.execute()

    def get(self, batch: Batch) -> None:
        if len(batch.keys) == 1:
            values = [self._client.get(batch.keys[0])]
        elif batch.size // len(batch.keys) < MIB:
            values = self._client.mget(batch.keys)
        else:
            pipeline = self._client.pipeline(transaction=False)
            for key in batch.keys:
                pipeline.get(key)
            values = pipeline.execute()
        pieces.fill(batch.destinations, values)

    def end_round(self, batches: Sequence[Batch]) -> None:
        # Its eviction is approximate, and would drop keys that the next round is about to read.
        if not self._warm:
            self._client.flushall()
            return
        for batch in batches:
            self._client.delete(*batch.keys)


class BareValkey(Valkey):
    """A bound on any Python client: it parses nothing, copies nothing, and relies on every key being a hit."""

    def __init__(self, site: Site) -> None:
        super().__init__(site, warm=True)
        self._socket = site.at_end.enter_context(socket.create_connection(("127.0.0.1", self._port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def put(self, batch: Batch) -> None:
        size, parts = batch.size // len(batch.keys), []
        for key, source in zip(batch.keys, pieces.listed(batch.sources), strict=True):
            parts += [f"*3\r\n$3\r\nSET\r\n${len(key)}\r\n{key}\r\n${size}\r\n".encode(), *source, b"\r\n"]
        for start in range(0, len(parts), _MAX_BUFFERS_PER_CALL):
            self._socket.sendmsg(parts[start : start + _MAX_BUFFERS_PER_CALL])
        expected = b"+OK\r\n" * len(batch.keys)
        if self._socket.recv(len(expected), socket.MSG_WAITALL) != expected:
            raise RuntimeError("Valkey refused a set.")

    def get(self, batch: Batch) -> None:
        names = "".join([f"${len(key)}\r\n{key}\r\n" for key in batch.keys])
        self._socket.sendall(f"*{len(batch.keys) + 1}\r\n$4\r\nMGET\r\n{names}".encode())
        length = f"${batch.size // len(batch.keys)}\r\n"
        parts: list[Any] = [bytearray(len(f"*{len(batch.keys)}\r\n{length}"))]
        between = bytearray(2 + len(length))
        for destination in pieces.listed(batch.destinations):
            parts += [*destination, between]
        parts[-1] = bytearray(2)
        for start in range(0, len(parts), _MAX_BUFFERS_PER_CALL):
            self._socket.recvmsg_into(parts[start : start + _MAX_BUFFERS_PER_CALL], 0, socket.MSG_WAITALL)
