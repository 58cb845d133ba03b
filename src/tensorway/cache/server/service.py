"""The cache inside a node: a thread for each connection, which stays in native code between control messages."""

import contextlib
import errno
import logging
import os
import select
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import msgspec

from tensorway import _native, host, settings
from tensorway.cache.messages import (
    CAPABILITIES,
    READ_COUNTS,
    AdoptRequest,
    ClearRequest,
    CopyRequest,
    DescribeRequest,
    DrainRequest,
    Greeting,
    Listed,
    ListRequest,
    MemberListRequest,
    Offer,
    Page,
    Stats,
    StatsRequest,
    StreamsRequest,
    TallyRequest,
    UcxAnswer,
    UcxRequest,
    ViewRequest,
    WeightsRequest,
)
from tensorway.cache.server.access import check_request
from tensorway.cache.server.disk import DiskTier
from tensorway.cache.server.memory_file import MemoryFile
from tensorway.cache.server.namespaces import namespace_stats
from tensorway.cache.server.ownership import Ownership
from tensorway.cache.server.replicator import Replicator
from tensorway.cluster.member_list import process_of
from tensorway.net.acceptor import PendingClient
from tensorway.net.address import Address
from tensorway.net.scope import Scope

if TYPE_CHECKING:
    from tensorway.cache.over_ucx import NodeEnd

# How long a client may stop in the middle of a message. Over TCP and UCX the node itself fills the reserved
# space, so dropping the connection frees it safely.
STALL_SECONDS = 30.0
# Only a read from a disk that hangs takes longer to end, and its connection is fenced off by then.
_STOP_SECONDS = 4.0
# Further streams only add speed, so they never take the place of a client's first.
_MAX_CONNECTIONS_FOR_STREAMS = _native.MAX_WRITERS // 4

_Request = (
    StatsRequest
    | StreamsRequest
    | ListRequest
    | ClearRequest
    | UcxRequest
    | MemberListRequest
    | WeightsRequest
    | ViewRequest
    | AdoptRequest
    | TallyRequest
    | CopyRequest
    | DescribeRequest
    | DrainRequest
)
_requests = msgspec.msgpack.Decoder(_Request)
log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Connection:
    client: PendingClient
    greeting: Greeting
    writer: int
    # Copies of the sockets of its further streams; or, of such a stream, whether a connection has taken it.
    streams: list[socket.socket] = field(default_factory=list)
    is_taken: bool = False


class CacheService:
    def __init__(
        self,
        store: _native.CacheStore,
        memory: MemoryFile,
        read_counts_fd: int,
        socket_path: bytes,
        *,
        address: Address,
        disk: DiskTier | None,
        ucx: bool,
    ) -> None:
        self._memory, self._disk = memory, disk
        self._store, self._read_counts_fd = store, read_counts_fd
        self._transports = ("shm", "tcp", "ucx") if ucx else ("shm", "tcp")
        instance = os.urandom(16)
        self.ownership = Ownership(self._store, process_of(instance))
        self.replicator = Replicator(store, self.ownership, str(address), memory.shape.memory_bytes)
        self.capacity_bytes = memory.shape.memory_bytes + (disk.size if disk else 0)
        self._ucx: NodeEnd | None = None
        if ucx:
            from tensorway.cache import over_ucx

            self._ucx = over_ucx.NodeEnd(self._store, cpus=host.cpu_allowance(), stall_seconds=STALL_SECONDS)
        offer = Offer(instance, socket_path, self._store.max_value_bytes, self.capacity_bytes, ucx, CAPABILITIES)
        self._offer = msgspec.msgpack.encode(offer)
        self._scoped_offer = msgspec.msgpack.encode(msgspec.structs.replace(offer, socket_path=b"", ucx=False))
        self._started = time.monotonic()
        self._changed = threading.Condition()
        self._connections: dict[bytes, set[_Connection]] = {}  # by client
        self._store.mark_alive()

    def admit(self, client: PendingClient) -> None:
        with contextlib.ExitStack() as opened:
            try:
                greeting = msgspec.msgpack.decode(client.greeting, type=Greeting)
                if greeting.stream and self._count_connections() >= _MAX_CONNECTIONS_FOR_STREAMS:
                    client.refuse("it keeps its other connections for requests.")
                    return
                files = []
                if client.socket.family == socket.AF_UNIX:
                    files = [self._memory.fd, self._memory.reopen()]
                    # Once it is sent, the client alone holds this descriptor and its lock.
                    opened.callback(os.close, files[1])
                    files += [self._read_counts_fd] * (READ_COUNTS in greeting.capabilities)
                if client.scope:
                    # So that it can fence off no connection of another token's.
                    greeting.client = client.scope.claim.encode() + b"." + greeting.client
                connection = _Connection(client, greeting, self._store.open_writer(files[1] if files else -1))
            except (OSError, msgspec.DecodeError, RecursionError) as error:
                client.refuse(f"{getattr(error, 'strerror', error)}.")
                return
            self._enter(connection)
            try:
                client.welcome(self._scoped_offer if client.scope else self._offer, files)
                threading.Thread(target=self._serve, args=(connection,), name="tensorway-session", daemon=True).start()
            except (OSError, RuntimeError):
                self._leave(connection)

    def stop(self) -> None:
        """Hangs up on every client, and waits until no thread touches the memory."""
        self.replicator.stop()
        self._store.mark_stopped()
        with self._changed:
            for connections in self._connections.values():
                for connection in connections:
                    self._cut_off(connection)
            self._changed.wait_for(lambda: not self._connections, _STOP_SECONDS)
        if self._ucx:
            self._ucx.close()

    def stats(self, scope: Scope | None = None) -> Stats:
        usage, on_disk = self._store.usage()
        transports = {name: self._store.traffic(number) for number, name in enumerate(self._transports)}
        totals = {name: sum(traffic[name] for traffic in transports.values()) for name in transports["shm"]}
        stats = {
            "version": settings.VERSION,
            "uptime_seconds": round(time.monotonic() - self._started, 3),
            "clients": len(self._connections),
            "capacity_bytes": self._memory.shape.memory_bytes,
            "max_value_bytes": self._store.max_value_bytes,
            "max_keys": self._memory.shape.max_keys,
            **usage,
            **totals,
            "transports": transports,
            "copies": self.replicator.stats(),
            "namespaces": namespace_stats(self._store, scope.namespaces if scope else None),
        }
        if self._disk:
            stats["disk"] = {"capacity_bytes": self._disk.size, **on_disk}
        if member_list := self.ownership.member_list:
            stats["revision"] = member_list.number
        return cast(Stats, stats)

    def latencies(self) -> dict[tuple[str, str], tuple[list[int], float]]:
        """A histogram for each call and transport."""
        return {
            (call, name): self._store.latency(number, call == "put")
            for call in ("get", "put")
            for number, name in enumerate(self._transports)
        }

    def _count_connections(self) -> int:
        with self._changed:
            return sum(map(len, self._connections.values()))

    def _enter(self, connection: _Connection) -> None:
        with self._changed:
            connections = self._connections.setdefault(connection.greeting.client, set())
            # Before the welcome, so that no late put can follow a write that is acknowledged on this connection.
            for earlier in connections:
                if earlier.greeting.epoch < connection.greeting.epoch:
                    self._cut_off(earlier)
            connections.add(connection)

    def _cut_off(self, connection: _Connection) -> None:
        self._store.fence(connection.writer)
        with contextlib.suppress(OSError):
            connection.client.socket.shutdown(socket.SHUT_RDWR)

    def _leave(self, connection: _Connection) -> None:
        with self._changed:
            self._store.close_writer(connection.writer)
            connection.client.socket.close()
            for stream in connection.streams:
                with stream, contextlib.suppress(OSError):
                    stream.shutdown(socket.SHUT_RDWR)
            connections = self._connections[connection.greeting.client]
            connections.remove(connection)
            if not connections:
                del self._connections[connection.greeting.client]
            self._changed.notify_all()

    def _serve(self, connection: _Connection) -> None:
        sock = connection.client.socket
        try:
            if connection.greeting.stream:
                hang_up = select.poll()
                hang_up.register(sock, select.POLLRDHUP)
                hang_up.poll()
                return
            shared = sock.family == socket.AF_UNIX
            session = _native.Session(self._store, sock.fileno(), connection.writer, shared, STALL_SECONDS)
            if scope := connection.client.scope:
                session.confine(scope.namespaces, scope.read_only)
            while (message := session.serve()) is not None:
                answer = self._answer(connection, session, _requests.decode(message))
                session.reply_control(msgspec.msgpack.encode(answer))
        except (OSError, msgspec.DecodeError, RecursionError) as error:
            gone = isinstance(error, ConnectionError) or getattr(error, "errno", 0) == errno.ECANCELED
            log.log(logging.DEBUG if gone else logging.WARNING, "%s was dropped: %s", connection.client.peer, error)
        finally:
            self._leave(connection)

    def _add_streams(self, connection: _Connection, session: _native.Session, ids: list[bytes]) -> bool:
        with self._changed:
            others = self._connections[connection.greeting.client]
            waiting = {each.greeting.stream: each for each in others if each.greeting.stream and not each.is_taken}
            if len(waiting.keys() & ids) < len(ids):
                return False
            for stream in map(waiting.pop, ids):
                stream.is_taken = True
                connection.streams.append(stream.client.socket.dup())
        session.add_streams([each.fileno() for each in connection.streams])
        return True

    def _answer(self, connection: _Connection, session: _native.Session, request: _Request) -> object:
        if scope := connection.client.scope:
            check_request(scope, request)
        match request:
            case UcxRequest(window):
                return self._ucx.adopt(session, window) if self._ucx else UcxAnswer(None, "it runs without --ucx")
            case StreamsRequest(ids):
                return self._add_streams(connection, session, ids)
            case StatsRequest():
                return self.stats(scope)
            case MemberListRequest():
                return self.ownership.await_member_list(request)
            case ViewRequest(revision):
                return self.ownership.view(revision)
            case AdoptRequest():
                return self.ownership.adopt(request, scope)
            case TallyRequest(namespace, misses, prefix_keys, prefix_hits, further_hits):
                session.tally(namespace, misses, prefix_keys, prefix_hits, further_hits)
                return None
            case WeightsRequest(known, wanted):
                return self.ownership.recall_weights(WeightsRequest({} if scope else known, wanted))
            case CopyRequest():
                if not (scope and scope.read_only):
                    self.replicator.submit(request)
                return None
            case DescribeRequest(namespace, keys):
                return self.replicator.describe(namespace, keys)
            case DrainRequest():
                self.replicator.start_drain()
                return None
            case ClearRequest(cursor, only, revision, plain, write_once):
                try:
                    cursor, removed = self._store.clear(connection.writer, cursor, only, revision, plain, write_once)
                except _native.Moved:
                    return Page(0, moved=True)
                return Page(cursor, removed=removed)
            case ListRequest(cursor, only, plain, write_once):
                cursor, rows = self._store.list(cursor, only, plain, write_once)
                return Page(cursor, [Listed.of_row(row) for row in rows])
