"""Moves a TCP connection's values onto UCX. Each end then reads from the other's memory, and neither writes to it."""

import logging
import os
import weakref
from typing import TYPE_CHECKING

import msgspec

from tensorway import _native, forks
from tensorway.cache.messages import UcxAnswer, UcxRequest, Window
from tensorway.errors import TensorwayError, UnavailableError
from tensorway.net import handshake
from tensorway.ucx import handles, lanes
from tensorway.ucx.workers import Workers

if TYPE_CHECKING:
    from tensorway import _ucx

# A client keeps its own deadlines, which differ between the clients that share the workers.
_NO_DEADLINE = 1e9
_CLIENT_WORKERS = 2
_MAX_NODE_WORKERS = 4

log = logging.getLogger(__name__)


class NodeEnd:
    """Lets clients read the values in the store's memory, until it is closed."""

    def __init__(self, store: _native.CacheStore, *, cpus: int, stall_seconds: float) -> None:
        self._workers = Workers(min(cpus, _MAX_NODE_WORKERS), stall_seconds)
        self._store = store  # whose mapping must outlive the workers
        try:
            self._arena = self._workers.add_region(*store.arena, writable=False)
        except BaseException:
            self.close()
            raise
        log.info("Offering %s, on the lanes %s.", self._workers.library, ", ".join(self._workers.lanes))
        if not lanes.reaches_other_hosts(self._workers.lanes):
            log.warning("None of those lanes reaches another host. See 'tensorway doctor'.")

    def adopt(self, session: _native.Session, client: Window) -> UcxAnswer:
        try:
            receiver = self._workers.receiver()
            session.use_ucx(_open_remote(self._workers, os.urandom(16), client, self._arena, receiver))
        except (OSError, TensorwayError) as error:
            return UcxAnswer(None, f"it cannot read this process's memory: {_cause(error)}", self._workers.lanes)
        window = Window(self._workers.address(receiver), self._workers.rkey(self._arena))
        return UcxAnswer(window, lanes=self._workers.lanes)

    def close(self) -> None:
        self._workers.close()


class ClientEnd:
    """The workers that a process's clients share. They end with the last of those."""

    _shared: "weakref.ref[ClientEnd] | None" = None

    @classmethod
    def shared(cls) -> "ClientEnd":
        with forks.no_fork:
            end = cls._shared() if cls._shared else None
            if end is None:
                cls._shared = weakref.ref(end := cls())
            return end

    def __init__(self) -> None:
        self._workers = Workers(_CLIENT_WORKERS, _NO_DEADLINE)
        # At exit, daemon threads may still be in a call; theirs then fails.
        weakref.finalize(self, self._workers.close)

    def upgrade(self, terms: tuple[int, int, float], node: str) -> tuple[_native.UcxConnection, bytes]:
        """Takes a TcpConnection's arguments, and also returns its name as a peer. An error spoils the socket."""
        workers, peer = self._workers, os.urandom(16)
        with workers.explaining(remedy="RDMA pins what it registers: raise the limit with 'ulimit -l unlimited'."):
            staging = workers.native.staging_region(_native.STAGING_BYTES)
        receiver = workers.receiver()
        request = UcxRequest(Window(workers.address(receiver), workers.rkey(staging)))
        reply = _native.TcpConnection(*terms).control(msgspec.msgpack.encode(request))
        answer = handshake.decode(reply, UcxAnswer, peer=node)
        refusal = answer.refusal
        if answer.window:
            try:
                remote = _open_remote(workers, peer, answer.window, staging, receiver)
                return _native.UcxConnection(*terms, remote), peer
            except ConnectionAbortedError as error:
                refusal = f"its memory cannot be read: {_cause(error)}"
        raise UnavailableError(
            f"Cannot use UCX with {node}, as {refusal}. The node has the lanes {', '.join(answer.lanes)}, and this "
            f"process {', '.join(workers.lanes)}. Give both one in common with UCX_TLS and UCX_NET_DEVICES."
        )

    def lanes_to(self, peer: bytes) -> list[str]:
        return self._workers.lanes_to(peer)


def _open_remote(
    workers: Workers, peer: bytes, window: Window, local: "_ucx.Region", receiver: "_ucx.Receiver"
) -> object:
    worker, key = handles.open_pair(window.worker, window.rkey)
    with workers.explaining():
        return workers.native.open_remote(peer, worker.packed, key.packed, key.address, key.size, local, receiver)


def _cause(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).rstrip(".")
