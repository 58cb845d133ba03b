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
from tensorway.sync import blocks, folders, messages, reading, sender
from tensorway.sync.channel import Channel
from tensorway.sync.errors import SyncError
from tensorway.sync.folders import closing, join
from tensorway.sync.messages import Begin, Entry, Hop, Listing, Notes, Outcome
from tensorway.sync.target import Target

# More than a sender may leave unsettled, so that when it is reached the relay has work that needs no more input.
_MAX_BACKLOG = 2 * messages.WINDOW

Connect = Callable[[Hop], Channel]


class Arrival:
    def __init__(self, begin: Begin, fd: int) -> None:
        self.begin, self.fd = begin, fd
        self.ready_bytes = 0
        self.whole: bool | None = None


class Delivery:
    """A listing, and how far the files that this target wants of it have come."""

    def __init__(self, listing: Listing, awaited: set[int], compared: set[int]) -> None:
        self.listing, self.awaited, self.compared = listing, awaited, compared
        self.under_way: set[int] = set()
        self.received: dict[int, Entry | None] = {}
        self.arrivals: dict[int, Arrival] = {}


class Relay:
    """The receiver calls the first methods. The others make it a supply for the sender on its own thread."""

    def __init__(self, route: list[Hop], target: Target, connect: Connect) -> None:
        self._target = target
        self._changed = threading.Condition()
        self._backlog: collections.deque[Delivery] = collections.deque()
        self._backlog_weight = 0
        self._notes: Notes | None = None
        self._stopped = False
        self._outcomes: list[Outcome] = []
        self._root = -1
        self._thread = threading.Thread(target=self._run, args=(route, connect), name="tensorway-relay", daemon=True)
        self._thread.start()

    def announce(self, delivery: Delivery) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._backlog_weight < _MAX_BACKLOG)
            if not self._stopped:
                if self._root < 0:
                    self._root = os.open(b".", folders.STEP, dir_fd=self._target.root)
                self._backlog.append(delivery)
                self._backlog_weight += delivery.listing.weight
                self._changed.notify_all()

    @contextlib.contextmanager
    def arriving(self, delivery: Delivery, begin: Begin, fd: int) -> Iterator[Arrival]:
        with self._changed:
            arrival = delivery.arrivals[begin.index] = Arrival(begin, fd)
            self._changed.notify_all()
        try:
            yield arrival
        finally:
            with self._changed:
                arrival.whole = begin.index not in delivery.awaited
                del delivery.arrivals[begin.index]
                self._changed.notify_all()

    def advance(self, arrival: Arrival, ready_bytes: int) -> None:
        with self._changed:
            arrival.ready_bytes = ready_bytes
            self._changed.notify_all()

    def settle(self, delivery: Delivery, results: dict[int, Entry | None]) -> None:
        with self._changed:
            delivery.received.update(results)
            delivery.awaited.difference_update(results)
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
            with contextlib.suppress(TensorwayError, OSError), connect(route[0]) as channel:
                channel.send(messages.Receive(route[1:], relayed=True))
                self._outcomes = sender.send(self, channel).outcomes[: len(route)]
        finally:
            self.close()
            if self._root >= 0:
                os.close(self._root)

    def wait_for(self, condition: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or condition())
        if self._stopped:
            raise SyncError("The relay's own sync failed.")

    def batches(self) -> Iterator[Delivery | None]:
        while True:
            if not self._backlog:
                yield None
            self.wait_for(lambda: self._backlog or self._notes is not None)
            with self._changed:
                if not self._backlog:
                    return
                delivery = self._backlog.popleft()
                self._backlog_weight -= delivery.listing.weight
                self._changed.notify_all()
            yield delivery

    def read_small(self, batch: Delivery, index: int) -> bytes | None:
        entry = batch.listing.entries[index]
        if entry.size > messages.SMALL_BYTES:
            return None
        self.wait_for(lambda: index not in batch.awaited)
        if batch.received.get(index) is not entry:
            return None
        with closing(self._open(batch, entry)) as fd:
            data = os.read(fd, entry.size)
        return data if len(data) == entry.size else None

    def attempts(self, batch: Delivery, index: int) -> Iterator[sender.Readable]:
        while True:
            with self._changed:
                self.wait_for(lambda: index not in batch.awaited or index in batch.arrivals)
                arrival = batch.arrivals[index] if index in batch.awaited else None
                fd = os.dup(arrival.fd) if arrival else -1
            if not arrival:
                break
            with closing(fd):
                yield (growing := _Growing(self, arrival, fd))
            growing.is_steady()  # Waits, so that the same arrival is not tried twice.
        if entry := batch.received.get(index):
            with closing(self._open(batch, entry)) as fd:
                file = reading.OpenFile(fd, index)
                samples = list(blocks.samples(fd, entry.size))
                file.begin = Begin(index, entry.mode, entry.size, entry.mtime_ns, reading.new_seed(), samples)
                yield file

    def unreadable(self, batch: Delivery, index: int, error: OSError) -> None:
        raise error

    def last_notes(self) -> Notes:
        assert self._notes is not None
        return self._notes

    def _open(self, delivery: Delivery, entry: Entry) -> int:
        fd = folders.open_below(self._root, join(delivery.listing.folder, entry.name), folders.READ)
        status = os.fstat(fd)
        lag_ns = entry.mtime_ns - status.st_mtime_ns
        # The file system may have rounded the time, to two seconds at most.
        if status.st_size != entry.size or (lag_ns and (status.st_mtime_ns % 100 or abs(lag_ns) > 2 * 10**9)):
            os.close(fd)
            raise SyncError("Something else changed a file after it arrived.")
        return fd


class _Growing:
    def __init__(self, relay: Relay, arrival: Arrival, fd: int) -> None:
        self.fd, self.begin = fd, arrival.begin
        self._relay, self._arrival = relay, arrival

    def extents(self) -> Iterator[tuple[int, int]]:
        arrival, position = self._arrival, 0

        def has_more() -> bool:
            return arrival.ready_bytes > position or arrival.whole is not None

        while position < self.begin.size:
            self._relay.wait_for(has_more)
            if arrival.whole is False:
                return
            start, position = position, arrival.ready_bytes
            yield from folders.extents(self.fd, start, position)

    def is_steady(self) -> bool:
        self._relay.wait_for(lambda: self._arrival.whole is not None)
        return bool(self._arrival.whole)
