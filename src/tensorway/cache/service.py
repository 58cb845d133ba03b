"""The cache inside a node: a thread for each connection, which stays in native code between control messages."""

import contextlib
import errno
import logging
import os
import socket
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import msgspec

from tensorway import _native, host, settings
from tensorway.cache.disk import DiskTier
from tensorway.cache.holdings import Holdings
from tensorway.cache.memory_file import MemoryFile
from tensorway.cache.messages import (
    ClearRequest,
    Greeting,
    Listed,
    ListRequest,
    Offer,
    Page,
    RosterRequest,
    Stats,
    StatsRequest,
    UcxAnswer,
    UcxRequest,
    WeightsRequest,
)
from tensorway.net.acceptor import Guest

if TYPE_CHECKING:
    from tensorway.cache.over_ucx import NodeEnd

# How long a client may stop in the middle of a message. Over TCP and UCX the node itself fills the reserved
# space, so dropping the connection frees it safely.
STALL_SECONDS = 30.0
# Only a read from a disk that hangs takes longer to end, and its connection is fenced off by then.
_STOP_SECONDS = 4.0

_Request = StatsRequest | ListRequest | ClearRequest | UcxRequest | RosterRequest | WeightsRequest
_requests = msgspec.msgpack.Decoder(_Request)
log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Visit:
    guest: Guest
    greeting: Greeting
    writer: int


class CacheService:
    def __init__(self, memory: MemoryFile, socket_path: bytes, *, disk: DiskTier | None, ucx: bool) -> None:
        self._memory, self._disk = memory, disk
        self._store = disk.open_store(memory) if disk else _native.Store(memory.fd)
        self._transports = ("shm", "tcp", "ucx") if ucx else ("shm", "tcp")
        self.holdings = Holdings(self._store)
        self.capacity_bytes = memory.shape.memory_bytes + (disk.size if disk else 0)
        self._ucx: NodeEnd | None = None
        if ucx:
            from tensorway.cache import over_ucx

            self._ucx = over_ucx.NodeEnd(self._store, cpus=host.cpu_allowance(), stall_seconds=STALL_SECONDS)
        offer = Offer(os.urandom(16), socket_path, self._store.max_value_bytes, self.capacity_bytes, ucx)
        self._offer = msgspec.msgpack.encode(offer)
        self._started = time.monotonic()
        self._changed = threading.Condition()
        self._visits: dict[bytes, set[_Visit]] = {}  # by client
        self._store.start_pulse()

    def admit(self, guest: Guest) -> None:
        with contextlib.ExitStack() as opened:
            try:
                greeting = msgspec.msgpack.decode(guest.greeting, type=Greeting)
                files = []
                if guest.socket.family == socket.AF_UNIX:
                    files = [self._memory.fd, self._memory.reopen()]
                    # Once it is sent, the client alone holds this descriptor and its lock.
                    opened.callback(os.close, files[1])
                visit = _Visit(guest, greeting, self._store.open_writer(files[1] if files else -1))
            except (OSError, msgspec.DecodeError, RecursionError) as error:
                guest.turn_away(f"{getattr(error, 'strerror', error)}.")
                return
            self._enter(visit)
            try:
                guest.welcome(self._offer, files)
                threading.Thread(target=self._serve, args=(visit,), name="tensorway-session", daemon=True).start()
            except (OSError, RuntimeError):
                self._leave(visit)

    def stop(self) -> None:
        """Hangs up on every client, and waits until no thread touches the memory. For the thread that made this."""
        self._store.stop_pulse()
        with self._changed:
            for visits in self._visits.values():
                for visit in visits:
                    self._cut_off(visit)
            self._changed.wait_for(lambda: not self._visits, _STOP_SECONDS)
        if self._ucx:
            self._ucx.close()

    def stats(self) -> Stats:
        usage, on_disk = self._store.usage()
        transports = {name: self._store.traffic(number) for number, name in enumerate(self._transports)}
        totals = {name: sum(traffic[name] for traffic in transports.values()) for name in transports["shm"]}
        stats = {
            "version": settings.VERSION,
            "uptime_seconds": round(time.monotonic() - self._started, 3),
            "clients": len(self._visits),
            "capacity_bytes": self._memory.shape.memory_bytes,
            "max_value_bytes": self._store.max_value_bytes,
            "max_keys": self._memory.shape.max_keys,
            **usage,
            **totals,
            "transports": transports,
        }
        if self._disk:
            stats["disk"] = {"capacity_bytes": self._disk.size, **on_disk}
        if roster := self.holdings.roster:
            stats["revision"] = roster.number
        return cast(Stats, stats)

    def latencies(self) -> dict[tuple[str, str], tuple[list[int], float]]:
        """A histogram for each call and transport."""
        return {
            (call, name): self._store.latency(number, call == "put")
            for call in ("get", "put")
            for number, name in enumerate(self._transports)
        }

    def _enter(self, visit: _Visit) -> None:
        with self._changed:
            visits = self._visits.setdefault(visit.greeting.client, set())
            # Before the welcome, so that no late put can follow a write that is acknowledged on this connection.
            for earlier in visits:
                if earlier.greeting.epoch < visit.greeting.epoch:
                    self._cut_off(earlier)
            visits.add(visit)

    def _cut_off(self, visit: _Visit) -> None:
        self._store.fence(visit.writer)
        with contextlib.suppress(OSError):
            visit.guest.socket.shutdown(socket.SHUT_RDWR)

    def _leave(self, visit: _Visit) -> None:
        with self._changed:
            self._store.close_writer(visit.writer)
            visit.guest.socket.close()
            visits = self._visits[visit.greeting.client]
            visits.remove(visit)
            if not visits:
                del self._visits[visit.greeting.client]
            self._changed.notify_all()

    def _serve(self, visit: _Visit) -> None:
        sock = visit.guest.socket
        try:
            shared = sock.family == socket.AF_UNIX
            session = _native.Session(self._store, sock.fileno(), visit.writer, shared, STALL_SECONDS)
            while (message := session.serve()) is not None:
                answer = self._answer(visit, session, _requests.decode(message))
                session.reply_control(msgspec.msgpack.encode(answer))
        except (OSError, msgspec.DecodeError, RecursionError) as error:
            gone = isinstance(error, ConnectionError) or getattr(error, "errno", 0) == errno.ECANCELED
            log.log(logging.DEBUG if gone else logging.WARNING, "%s was dropped: %s", visit.guest.peer, error)
        finally:
            self._leave(visit)

    def _answer(self, visit: _Visit, session: _native.Session, request: _Request) -> object:
        match request:
            case UcxRequest(window):
                return self._ucx.adopt(session, window) if self._ucx else UcxAnswer(None, "it runs without --ucx")
            case StatsRequest():
                return self.stats()
            case RosterRequest():
                return self.holdings.await_roster(request)
            case WeightsRequest():
                return self.holdings.recall_weights(request)
            case ClearRequest(cursor, namespace, revision):
                try:
                    cursor, removed = self._store.clear(visit.writer, cursor, namespace, revision)
                except _native.Moved:
                    return Page(0, moved=True)
                return Page(cursor, removed=removed)
            case ListRequest(cursor, only):
                cursor, rows = self._store.list(cursor, only)
                now = time.time_ns()
                listed = [
                    Listed(namespace, key, size, max(expires - now, 0) / 1e9 if expires else None)
                    for namespace, key, size, expires in rows
                ]
                return Page(cursor, listed)
