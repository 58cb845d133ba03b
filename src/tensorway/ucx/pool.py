"""The worker pool as programs use it."""

import concurrent.futures
import itertools
import operator
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Self, TypedDict

from tensorway.buffers import Value
from tensorway.errors import UsageError
from tensorway.ucx import handles
from tensorway.ucx.errors import UcxError
from tensorway.ucx.memory import Pinned
from tensorway.ucx.pending import PendingWrites, Write
from tensorway.ucx.workers import Workers
from tensorway.units import check_seconds

if TYPE_CHECKING:
    from tensorway import _ucx

MAX_WORKERS = 64
_DRAIN_SECONDS = 1.0
# Cancelling needs nothing from the peer, so this is reached only behind a slow callback.
_CANCEL_SECONDS = 5.0

_Regions = dict[object, tuple["_ucx.Region", Pinned]]
_never_freed: list[object] = []


class WorkerStats(TypedDict):
    writes: int
    endpoints: int
    rkeys: int


class Region:
    """Memory that peers may write to. Send them `rkey`, `address` and `size`."""

    def __init__(self, pool: "WorkerPool", address: int, size: int, rkey: bytes) -> None:
        self._pool = pool
        self._token = object()
        self.address = address
        self.size = size
        self.rkey = rkey

    def close(self) -> None:
        """Lets go of the buffer. No peer may write to it any more, and none of their writes may be unfinished."""
        self._pool._deregister(self)

    def __repr__(self) -> str:
        return f"<tensorway.ucx.Region of {self.size} bytes at {self.address:#x}>"


class WorkerPool:
    """Workers with a progress thread each, which write into peers' memory and receive their writes. Thread-safe.

    A peer is any name that the caller chooses. Its writes fail once the oldest has made no progress for `timeout`
    seconds, and at most `max_pending` of them may be unfinished.
    """

    def __init__(self, workers: int = 2, *, timeout: float = 5.0, max_pending: int = 4096) -> None:
        workers, max_pending = operator.index(workers), operator.index(max_pending)
        timeout = check_seconds(timeout, name="timeout")
        if not 1 <= workers <= MAX_WORKERS:
            raise UsageError(f"workers is {workers}. Pass a number from 1 to {MAX_WORKERS}.")
        if max_pending < 1:
            raise UsageError(f"max_pending is {max_pending}. Pass 1 or more.")
        self._workers = Workers(workers, timeout)
        self._writes = PendingWrites(self._workers, timeout, max_pending)
        self._lock = threading.Lock()
        # Held for good, since a program may give one address to any number of peers.
        self._held = [self._workers.receiver() for _ in range(workers)]
        self._addresses = itertools.cycle([self._workers.address(receiver) for receiver in self._held])
        self._receivers: dict[str, bytes] = {}
        self._regions: _Regions = {}
        self._finalizer = weakref.finalize(self, _shut_down, self._workers, self._regions)

    def register(self, buffer: Value) -> Region:
        """Opens a writable, contiguous buffer or tensor to peers, until the region or the pool is closed."""
        if isinstance(buffer, list | tuple):
            raise TypeError("A region is one run of memory, not a list. Register each buffer by itself.")
        pinned = self._pin([buffer], writable=True)
        if not pinned.size:
            raise UsageError("The buffer is empty. Register one of at least a byte.")
        native = self._workers.add_region(*pinned.spans[0], cuda=bool(pinned.on_gpu), writable=True)
        region = Region(self, native.address, native.size, self._workers.rkey(native))
        with self._lock:
            self._workers.check_open()
            self._regions[region._token] = (native, pinned)
        return region

    def receive_address(self, peer: str) -> bytes:
        """The worker that `peer` should write to: the next in rotation, and then the same until it is removed."""
        _encode(peer)
        self._workers.check_open()
        with self._lock:
            if peer not in self._receivers:
                self._receivers[peer] = next(self._addresses)
            return self._receivers[peer]

    def write(self, peer: str, worker: bytes, rkey: bytes, remote_address: int, data: Value) -> Future[None]:
        """Writes `data` into the peer's region. The future completes once it is there; until then, leave it alone."""
        return self.write_many(peer, worker, rkey, remote_address, data if isinstance(data, list | tuple) else [data])

    def write_many(
        self, peer: str, worker: bytes, rkey: bytes, remote_address: int, pieces: Iterable[Value]
    ) -> Future[None]:
        """Writes the pieces one after another into one range, with one future."""
        name, remote_address = _encode(peer), operator.index(remote_address)
        address, key = handles.open_pair(worker, rkey, remember=True)
        if isinstance(pieces, str | bytes | bytearray | memoryview):
            raise TypeError(f"pieces is a list, not {type(pieces).__name__}. For a single one, call write().")
        source = self._pin(list(pieces), writable=False)
        if not key.address <= remote_address <= key.address + key.size - source.size:
            raise UsageError(
                f"{source.size} bytes at {remote_address:#x} lie outside the peer's region, which has {key.size} bytes "
                f"at {key.address:#x}. Pass the region's address plus an offset."
            )
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        if source.size:
            self._writes.start(Write(future, peer, source, self), name, address.packed, key.packed, remote_address)
        else:
            future.set_result(None)
        return future

    def remove_peer(self, peer: str) -> None:
        """Forgets the peer's receive worker, closes the endpoints to it, and fails its unfinished writes."""
        name = _encode(peer)
        self._workers.check_open()
        with self._lock:
            self._receivers.pop(peer, None)
        unfinished = self._writes.futures(peer)
        self._workers.native.remove_peer(name)
        concurrent.futures.wait(unfinished, _CANCEL_SECONDS)

    def lanes(self, peer: str | None = None) -> list[str]:
        """Those of the open endpoints to `peer`, or else all that the pool has, such as "rc_mlx5/mlx5_0:1"."""
        self._workers.check_open()
        return list(self._workers.lanes) if peer is None else self._workers.lanes_to(_encode(peer))

    def stats(self) -> list[WorkerStats]:
        """For each worker: the writes that it has issued, and the endpoints and rkeys that it holds."""
        with self._workers.explaining():
            rows = map(self._workers.native.stats, range(self._workers.count))
            return [WorkerStats(writes=writes, endpoints=endpoints, rkeys=rkeys) for writes, endpoints, rkeys in rows]

    def close(self) -> None:
        """Gives unfinished writes a second, and fails the rest. Afterwards no write lands in the pool's regions."""
        if not self._workers.is_ours:
            return
        concurrent.futures.wait(self._writes.futures(), _DRAIN_SECONDS)
        _shut_down(self._workers, self._regions)
        self._finalizer.detach()
        self._writes.join(_CANCEL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("A pool cannot be pickled. Send a worker address and an rkey, and make a pool over there.")

    def _pin(self, pieces: list[Value], *, writable: bool) -> Pinned:
        self._workers.check_open()
        pinned = Pinned(pieces, writable=writable)
        if pinned.on_gpu:
            with self._workers.explaining():
                has_cuda = self._workers.native.has_cuda()
            if not has_cuda:
                raise UcxError(
                    f"{self._workers.library} has no CUDA lane here. If UCX_TLS is set, add cuda_copy to it; else name "
                    "a UCX with CUDA modules in TENSORWAY_UCX_DIR, or use memory of the host."
                )
            pinned.synchronize()
        return pinned

    def _deregister(self, region: Region) -> None:
        if self._workers.is_ours and (held := self._regions.pop(region._token, None)):
            self._workers.native.remove_region(held[0])


def _shut_down(workers: Workers, regions: _Regions) -> None:
    if not workers.close():
        _never_freed.append(dict(regions))
    regions.clear()


def _encode(peer: str) -> bytes:
    if not isinstance(peer, str):
        raise TypeError(f"A peer is named by a str, not {type(peer).__name__}.")
    return peer.encode(errors="surrogatepass")
