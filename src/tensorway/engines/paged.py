"""Moves blocks between an engine's paged KV buffers and the cache, beside the forward pass."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from tensorway import Pages
from tensorway.engines.blocks import leading
from tensorway.engines.connection import Connection
from tensorway.engines.options import UnsupportedEngineError

# A load from a slow node leaves the others their turn.
_LOAD_THREADS = 4


class Transfer(NamedTuple):
    pages: Pages
    keys: list[str]
    blocks: list[int]


class Outcome(NamedTuple):
    ok: bool
    nbytes: int
    seconds: float
    leading: int
    """The values that were moved before the first that was not."""


class Mover:
    """Runs saves in order on one thread and loads on others, so that no load waits for a save.

    Each job starts after the work that its caller had queued on the current CUDA stream, and is done only once its
    bytes are in place for every stream. The caller keeps a job's blocks unchanged until then. No job raises.
    """

    def __init__(self, device: torch.device, connection: Connection) -> None:
        if device.type not in ("cpu", "cuda"):
            raise UnsupportedEngineError(
                f"The KV lies on {device}, and Tensorway moves it from a CPU or a CUDA device."
            )
        self._device = device
        self._connection = connection
        self._thread = threading.local()
        self._loads = ThreadPoolExecutor(_LOAD_THREADS, "tensorway-load")
        self._saves = ThreadPoolExecutor(1, "tensorway-save")

    def load(self, transfers: Sequence[Transfer], allowed: Callable[[], bool] = lambda: True) -> Future[Outcome]:
        """The job fails unless `allowed`, which it calls at its start."""
        return self._loads.submit(self._run, self._queued_work(), allowed, self._load, transfers)

    def save(self, transfers: Sequence[Transfer], allowed: Callable[[], bool] = lambda: True) -> Future[Outcome]:
        """Sends the blocks that the cache lacks."""
        return self._saves.submit(self._run, self._queued_work(), allowed, self._save, transfers)

    def refresh(self, keys: Sequence[str]) -> None:
        """Makes a chain that was saved in parts outlive its own end, once the saves so far are done."""
        self._saves.submit(self._connection.match_prefix, keys)

    def close(self) -> None:
        self._loads.shutdown()
        self._saves.shutdown()

    def _load(self, transfer: Transfer) -> list[bool]:
        return self._connection.read(transfer.keys, transfer.pages[transfer.blocks])

    def _save(self, transfer: Transfer) -> list[bool]:
        return list(self._connection.write(transfer.keys, transfer.pages[transfer.blocks].__getitem__).values())

    def _run(
        self,
        queued: "torch.cuda.Event | None",
        allowed: Callable[[], bool],
        move: Callable[[Transfer], list[bool]],
        transfers: Sequence[Transfer],
    ) -> Outcome:
        start, nbytes = time.monotonic(), 0
        moved: list[bool] = []
        try:
            with self._after(queued):
                ok = allowed()
                for transfer in transfers if ok else ():
                    moved += (some := move(transfer))
                    nbytes += sum(some) * transfer.pages.block_bytes
        except Exception:
            # Such as a GPU with no memory to spare. The engine waits for this job, and can do without its blocks.
            self._connection.warn("Tensorway could not move some KV, which will be recomputed.", with_traceback=True)
            ok, moved = False, []
        return Outcome(ok and all(moved), nbytes, time.monotonic() - start, leading(moved))

    def _queued_work(self) -> "torch.cuda.Event | None":
        return torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None

    @contextlib.contextmanager
    def _after(self, queued: "torch.cuda.Event | None") -> Iterator[None]:
        """On this thread's own stream, so that its copies wait for no later pass."""
        if queued is None:
            yield
            return
        if not hasattr(self._thread, "stream"):
            self._thread.stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        with torch.cuda.device(self._device), torch.cuda.stream(self._thread.stream):
            self._thread.stream.wait_event(queued)
            try:
                yield
            finally:
                self._thread.stream.synchronize()
