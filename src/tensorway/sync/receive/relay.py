"""Passes on what a target receives to the next one, piece by piece as it arrives.

A relay sends only what it has had from the source in this sync. Of a file that it skipped it knows just the size and
the mtime, and a damaged copy must not spread. A later round brings those to whoever lacks them.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from tensorway.errors import TensorwayError
from tensorway.sync.errors import SyncError
from tensorway.sync.fs import folders
from tensorway.sync.fs.folders import closing, join
from tensorway.sync.protocol import messages
from tensorway.sync.protocol.connection import Connection
from tensorway.sync.protocol.messages import Begin, Entry, Hop, Listing, Notes, Outcome
from tensorway.sync.receive.held import held_name
from tensorway.sync.receive.target import Target
from tensorway.sync.send import reading, sender

# More than a sender may leave unsettled, so that when it is reached the relay has work that needs no more input.
_MAX_BACKLOG = 2 * messages.WINDOW

Connect = Callable[[Hop], Connection]


class IncomingFile:
    def __init__(self, begin: Begin, fd: int) -> None:
        self.begin, self.fd = begin, fd
        self.ready_bytes = 0
        self.whole: bool | None = None


class PendingListing:
    """A listing, and how far the files that this target wants of it have come."""

    def __init__(self, listing: Listing, awaited: set[int], compared: set[int]) -> None:
        self.listing, self.awaited, self.compared = listing, awaited, compared
        self.under_way: set[int] = set()
        self.with_writer: set[int] = set()
        self.received: dict[int, Entry | None] = {}
        self.incoming_files: dict[int, IncomingFile] = {}


class Relay:
    """The receiver calls the first methods. The others make it a FileSource for the sender on its own thread."""

    def __init__(
        self, route: list[Hop], target: Target, options: messages.Options, connect: Connect, requester: Connection
    ) -> None:
        self._target, self._options, self._requester = target, options, requester
        self._changed = threading.Condition()
        self._backlog: collections.deque[PendingListing] = collections.deque()
        self._backlog_weight = 0
        self._notes: Notes | None = None
        self._stopped = False
        self._outcomes: list[Outcome] = []
        self._root = self._work = -1
        self._thread = threading.Thread(target=self._run, args=(route, connect), name="tensorway-relay", daemon=True)
        self._thread.start()

    def announce(self, pending: PendingListing) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._backlog_weight < _MAX_BACKLOG)
            if not self._stopped:
                if self._root < 0:
                    self._root = os.open(b".", folders.STEP, dir_fd=self._target.root)
                    self._work = os.open(b".", folders.STEP, dir_fd=self._target.work)
                self._backlog.append(pending)
                self._backlog_weight += pending.listing.weight
                self._changed.notify_all()

    @contextlib.contextmanager
    def arriving(self, pending: PendingListing, begin: Begin, fd: int) -> Iterator[IncomingFile]:
        with self._changed:
            incoming = pending.incoming_files[begin.index] = IncomingFile(begin, fd)
            self._changed.notify_all()
        try:
            yield incoming
        finally:
            with self._changed:
                incoming.whole = begin.index not in pending.awaited
                del pending.incoming_files[begin.index]
                self._changed.notify_all()

    def advance(self, incoming: IncomingFile, ready_bytes: int) -> None:
        with self._changed:
            incoming.ready_bytes = ready_bytes
            self._changed.notify_all()

    def settle(self, pending: PendingListing, results: dict[int, Entry | None]) -> None:
        with self._changed:
            pending.received.update(results)
            pending.awaited.difference_update(results)
            self._changed.notify_all()

    def end(self, notes: Notes) -> None:
        with self._changed:
            self._notes = notes
            self._changed.notify_all()

    def finish(self) -> list[Outcome]:
        self._thread.join()
        return self._outcomes

    def close(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _run(self, route: list[Hop], connect: Connect) -> None:
        try:
            # Whatever goes wrong further on, the caller's next round reaches those targets itself, and reports it.
            with contextlib.suppress(TensorwayError, OSError), connect(route[0]) as connection:
                connection.requester = self._requester
                connection.send(messages.Receive(route[1:], relayed=True))
                self._outcomes = sender.send(self, connection, self._options).outcomes[: len(route)]
        finally:
            self.close()
            for fd in {self._root, self._work} - {-1}:
                os.close(fd)

    def wait_for(self, condition: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or condition())
        if self._stopped:
            raise SyncError("The relay's own sync failed.")

    def batches(self) -> Iterator[PendingListing | None]:
        while True:
            if not self._backlog:
                yield None
            self.wait_for(lambda: self._backlog or self._notes is not None)
            with self._changed:
                if not self._backlog:
                    return
                pending = self._backlog.popleft()
                self._backlog_weight -= pending.listing.weight
                self._changed.notify_all()
            yield pending

    def read_small(self, batch: PendingListing, index: int) -> bytes | None:
        entry = batch.listing.entries[index]
        if entry.size > messages.SMALL_BYTES:
            return None
        self.wait_for(lambda: index not in batch.awaited)
        if batch.received.get(index) is not entry:
            return None
        with closing(self._open(batch, entry)) as fd:
            data = os.read(fd, entry.size)
        return data if len(data) == entry.size else None

    def attempts(self, batch: PendingListing, index: int) -> Iterator[sender.Readable]:
        while True:
            with self._changed:
                self.wait_for(lambda: index not in batch.awaited or index in batch.incoming_files)
                incoming = batch.incoming_files[index] if index in batch.awaited else None
                fd = os.dup(incoming.fd) if incoming else -1
            if not incoming:
                break
            with closing(fd):
                yield (growing := _GrowingFile(self, incoming, fd))
            growing.is_steady()  # Waits, so that the same arrival is not tried twice.
        if entry := batch.received.get(index):
            with closing(self._open(batch, entry)) as fd:
                yield _ReceivedFile(fd, index, entry, has_writer=index in batch.with_writer)

    def unreadable(self, batch: PendingListing, index: int, error: OSError) -> None:
        raise error

    def refused(self, batch: PendingListing, index: int) -> None:
        pass  # The next target counts it as omitted, and the source serves it in a later round.

    def last_notes(self) -> Notes:
        assert self._notes is not None
        return self._notes

    def _open(self, pending: PendingListing, entry: Entry) -> int:
        path = join(pending.listing.folder, entry.name)
        try:
            fd = os.open(held_name(path), folders.READ, dir_fd=self._work)
        except FileNotFoundError:
            fd = folders.open_below(self._root, path, folders.READ)
        status = os.fstat(fd)
        lag_ns = entry.mtime_ns - status.st_mtime_ns
        # The file system may have rounded the time, to two seconds at most.
        if status.st_size != entry.size or (lag_ns and (status.st_mtime_ns % 100 or abs(lag_ns) > 2 * 10**9)):
            os.close(fd)
            raise SyncError("Something else changed a file after it arrived.")
        return fd


class _ReceivedFile(reading.OpenFile):
    def __init__(self, fd: int, index: int, entry: Entry, *, has_writer: bool) -> None:
        super().__init__(fd, index)
        self.begin.mode, self.begin.mtime_ns, self.begin.has_writer = entry.mode, entry.mtime_ns, has_writer

    def is_steady(self) -> bool:
        # Its ctime moves when it takes its place, which may be meanwhile.
        return reading.version(os.fstat(self.fd))[:2] == reading.version(self._status)[:2]


class _GrowingFile:
    def __init__(self, relay: Relay, incoming: IncomingFile, fd: int) -> None:
        self.fd, self.begin, self.is_log = fd, incoming.begin, False
        self._relay, self._incoming = relay, incoming

    def extents(self) -> Iterator[tuple[int, int]]:
        incoming, position = self._incoming, 0

        def has_more() -> bool:
            return incoming.ready_bytes > position or incoming.whole is not None

        while position < self.begin.size:
            self._relay.wait_for(has_more)
            if incoming.whole is False:
                return
            start, position = position, incoming.ready_bytes
            yield from folders.extents(self.fd, start, position)

    def is_steady(self) -> bool:
        self._relay.wait_for(lambda: self._incoming.whole is not None)
        return bool(self._incoming.whole)
