"""The writes that are under way, and the thread that completes their futures.

Progress threads never take the GIL, so a peer is served however busy this interpreter is.
"""

import itertools
import logging
import threading
from concurrent.futures import Future
from typing import NamedTuple

from tensorway.errors import UnavailableError
from tensorway.ucx.errors import QueueFullError
from tensorway.ucx.memory import Pinned
from tensorway.ucx.workers import Workers

log = logging.getLogger(__name__)


class Write(NamedTuple):
    future: Future[None]
    peer: str
    source: Pinned
    pool: object  # so that it is not collected, and closed, under its writes


class PendingWrites:
    def __init__(self, workers: Workers, timeout: float, max_pending: int) -> None:
        self._workers = workers
        self._timeout = timeout
        self._max_pending = max_pending
        self._tickets = itertools.count()
        self._lock = threading.RLock()
        self._writes: dict[int, Write] = {}
        self._by_peer: dict[str, set[int]] = {}
        self._thread = threading.Thread(target=self._complete, name="tensorway-ucx-futures", daemon=True)
        self._thread.start()

    def start(self, write: Write, peer: bytes, worker: bytes, key: bytes, remote_address: int) -> None:
        with self._lock:
            # For each peer, so that one which has stopped leaves room for the others.
            if len(self._by_peer.get(write.peer, ())) >= self._max_pending:
                raise QueueFullError(
                    f"{self._max_pending} writes to {write.peer!r} are unfinished, which is max_pending. "
                    "Wait for some of their futures first."
                )
            ticket, source = next(self._tickets), write.source
            self._writes[ticket] = write
            self._by_peer.setdefault(write.peer, set()).add(ticket)
            try:
                self._workers.native.write(ticket, peer, worker, key, remote_address, source.spans, source.on_gpu)
            except Exception:
                self._forget(ticket)
                self._workers.check_open()
                raise

    def futures(self, peer: str | None = None) -> list[Future[None]]:
        """Those that this thread could wait for: in a future's callback, none."""
        if threading.current_thread() is self._thread:
            return []
        with self._lock:
            tickets = self._writes if peer is None else self._by_peer.get(peer, ())
            return [self._writes[ticket].future for ticket in tickets]

    def join(self, seconds: float) -> None:
        """Once the workers are closed, waits until every future is done."""
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)

    def _forget(self, ticket: int) -> Write:
        write = self._writes.pop(ticket)
        self._by_peer[write.peer].remove(ticket)
        if not self._by_peer[write.peer]:
            del self._by_peer[write.peer]
        return write

    def _complete(self) -> None:
        while completions := self._workers.native.take_completions():
            for ticket, status in completions:
                try:
                    self._finish(ticket, status)
                except BaseException:
                    # A future catches only Exception from its callbacks. The other writes still need this thread.
                    log.exception("A callback of a write's future failed.")
        # Left only by a worker that is stuck. It may still read their sources, so they are kept.
        for write in list(self._writes.values()):
            write.future.set_exception(UnavailableError(f"The pool was closed during a write to {write.peer!r}."))

    def _finish(self, ticket: int, status: int) -> None:
        with self._lock:
            # The source is let go first, so that whoever waits for the future may resize it.
            future, peer = self._forget(ticket)[:2]
        if status == 0:
            future.set_result(None)
        else:
            future.set_exception(UnavailableError(f"A write to {peer!r} failed: {self._explain(status)}"))

    def _explain(self, status: int) -> str:
        from tensorway import _ucx

        if status == _ucx.REFUSED:
            return "the peer has closed that region. Ask it for another."
        if status == _ucx.CANCELED:
            cause = "the pool was closed" if self._workers.closed else "the peer was removed"
        elif status == _ucx.TIMED_OUT:
            cause = f"no progress for {self._timeout:g} s; see whether the peer is stopped"
        else:
            ours = ", ".join(self._workers.lanes)
            cause = f"{_ucx.status_text(status)}; see whether the peer is alive, and on one of the lanes {ours}"
        return f"{cause}. Some of its bytes may still land."
