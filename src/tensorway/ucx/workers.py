"""A native pool with its identity and its guards: what WorkerPool and the cache's transport share."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensorway import forks
from tensorway.errors import UsageError
from tensorway.ucx import handles, lanes, library
from tensorway.ucx.errors import UcxError
from tensorway.ucx.handles import Handle

if TYPE_CHECKING:
    from tensorway import _ucx

_open: "weakref.WeakSet[Workers]" = weakref.WeakSet()


def is_inherited() -> bool:
    """Whether this process was forked from one that had UCX open. A new context would hang in it."""
    return _forked_with_ucx


class Workers:
    def __init__(self, count: int, timeout: float) -> None:
        if is_inherited():
            raise UcxError(
                "UCX cannot be used in a process that was forked while it was open. "
                "Start the process with multiprocessing's 'spawn' method, or fork before the first pool."
            )
        self.library = library.load()
        from tensorway import _ucx

        self.count = count
        self.closed = False
        self._id = os.urandom(16)
        self._owner = os.getpid()
        self._receivers = itertools.cycle(range(count))
        with forks.no_fork:
            _open.add(self)
            try:
                self.native = _ucx.Pool(lanes.settings_for(_ucx.configuration()), count, timeout)
            except (RuntimeError, OSError) as error:
                _open.discard(self)
                raise UcxError(
                    f"{self.library} failed in {error}. Check UCX_TLS and UCX_NET_DEVICES; 'ucx_info -d' lists choices."
                ) from None
        self.lanes = lanes.parse(self.native.describe())

    @property
    def is_ours(self) -> bool:
        return os.getpid() == self._owner

    def check_open(self) -> None:
        if not self.is_ours:
            raise UsageError("This pool belongs to the parent of a fork. Start the process with 'spawn' instead.")
        if self.closed:
            raise UsageError("This pool is closed. Make another.")

    def receiver(self) -> "_ucx.Receiver":
        """On the next worker in rotation."""
        with self.explaining():
            return self.native.receiver(next(self._receivers))

    def address(self, receiver: "_ucx.Receiver") -> bytes:
        return handles.seal("worker address", Handle(self._id, 0, 0, receiver.address))

    def rkey(self, region: "_ucx.Region") -> bytes:
        return handles.seal("rkey", Handle(self._id, region.address, region.size, region.key))

    def add_region(self, address: int, size: int, *, cuda: bool = False, writable: bool) -> "_ucx.Region":
        with self.explaining(remedy="RDMA pins what it registers: raise the limit with 'ulimit -l unlimited'."):
            return self.native.add_region(address, size, cuda, writable)

    def lanes_to(self, peer: bytes) -> list[str]:
        with self.explaining():
            return sorted({lane for number in range(self.count) for lane in self.native.lanes(number, peer)})

    @contextlib.contextmanager
    def explaining(self, *, remedy: str = "UCX_LOG_LEVEL=info shows more.") -> Iterator[None]:
        self.check_open()
        try:
            yield
        except RuntimeError as error:
            self.check_open()
            raise UcxError(f"UCX failed: {error}. {remedy}") from None

    def close(self) -> bool:
        """Fails what is in flight. False if UCX may still touch the memory that it was given."""
        self.closed = True
        if not self.is_ours:
            return True
        with forks.no_fork:
            stopped = self.native.close()
            if stopped:
                _open.discard(self)
        return stopped


_forked_with_ucx = False


def _in_child() -> None:
    global _forked_with_ucx
    _forked_with_ucx = _forked_with_ucx or bool(_open)


os.register_at_fork(after_in_child=_in_child)
