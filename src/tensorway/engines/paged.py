"""Moves blocks between an engine's paged KV buffers and the cache, beside the forward pass.

Host memory is read and written in place. On a GPU, a block's many small runs are gathered into one first, since
a copy across the bus costs more to start than such a run takes to move.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from tensorway.engines.blocks import Pieces, leading
from tensorway.engines.connection import Connection
from tensorway.engines.options import UnsupportedEngineError
from tensorway.units import MIB

WINDOW_BYTES = 32 * MIB
_MAX_RUNS_PER_LAYER = 1024


class _Run(NamedTuple):
    """A stretch of bytes that every block has."""

    storage: int
    start: int
    size: int
    step: int
    """From one block's stretch to the next block's."""


class Pages:
    """Where each block's bytes lie, given views whose first dimension is the block. Any strides will do.

    A block's value is its bytes in each view in turn, in the order in which they lie in memory.
    """

    def __init__(self, views: Sequence[torch.Tensor]) -> None:
        devices = {view.device for view in views}
        if len(devices) != 1 or views[0].device.type not in ("cpu", "cuda"):
            raise UnsupportedEngineError(
                f"The KV lies on {sorted(map(str, devices))}, and Tensorway moves it from one CPU or CUDA device. "
                "Run without it."
            )
        self.device = views[0].device
        self.layout = [(str(view.dtype), tuple(view.shape[1:]), _inner_order(view)) for view in views]
        self._count = min(map(len, views))
        self._storages = {view.untyped_storage().data_ptr(): _whole_storage(view) for view in views}
        self._runs = _joined([run for view in views for run in _runs_of(view)])
        self.block_bytes = sum(run.size for run in self._runs)

    def in_place(self) -> Callable[[int], Pieces]:
        """Returns what gives a block's own memory, which must be the host's."""
        # Slicing a tensor takes twenty times as long, with the GIL held.
        memory = {address: storage.numpy().data for address, storage in self._storages.items()}
        runs = [(memory[run.storage], run.start, run.start + run.size, run.step) for run in self._runs]
        return lambda block: [data[start + block * step : end + block * step] for data, start, end, step in runs]

    def columns(self, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs each run of all blocks with its place in `rows`, which has one whole block in each row."""
        for run, column in zip(self._runs, rows.split([run.size for run in self._runs], dim=1), strict=True):  # type: ignore[no-untyped-call]
            yield self._storages[run.storage].as_strided((self._count, run.size), (run.step, 1), run.start), column


class _InPlace:
    def __init__(self, pages: Pages, connection: Connection) -> None:
        self._pieces = pages.in_place()
        self._connection = connection

    def after_queued_work(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def load(self, keys: Sequence[str], blocks: Sequence[int]) -> int:
        return leading(self._connection.read(keys, [self._pieces(block) for block in blocks]))

    def save(self, keys: Sequence[str], blocks: Sequence[int]) -> None:
        self._connection.write(keys, lambda indices: [self._pieces(blocks[index]) for index in indices])


class _Gathered:
    """One thread's window of device memory, and the stream on which it is filled and emptied."""

    def __init__(self, pages: Pages, connection: Connection) -> None:
        self._pages = pages
        self._connection = connection
        # Taken now, since an engine that serves leaves little free.
        shape = (max(1, WINDOW_BYTES // pages.block_bytes), pages.block_bytes)
        self._window = torch.empty(shape, dtype=torch.uint8, device=pages.device)
        self._stream = torch.cuda.Stream(pages.device) if pages.device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def after_queued_work(self) -> contextlib.AbstractContextManager[None]:
        """Call it on the engine's thread, and enter it on ours. Leaving it waits until our copies have ended."""
        if self._stream is None:
            return torch.inference_mode()
        return _on_stream(self._stream, torch.cuda.current_stream(self._pages.device).record_event())

    def load(self, keys: Sequence[str], blocks: Sequence[int]) -> int:
        loaded = 0
        for start in range(0, len(keys), len(self._window)):
            some = keys[start : start + len(self._window)]
            count = leading(self._connection.read(some, self._window[: len(some)].unbind()))
            index = self._index(blocks[start : start + count])
            for run, column in self._pages.columns(self._window[:count]):
                run.index_copy_(0, index, column)
            loaded += count
            if count < len(some):
                break
        return loaded

    def save(self, keys: Sequence[str], blocks: Sequence[int]) -> None:
        # Last to first, so that a chain's start is the last to be evicted.
        for start in reversed(range(0, len(keys), len(self._window))):
            end = start + len(self._window)
            self._save_window(keys[start:end], blocks[start:end])

    def _save_window(self, keys: Sequence[str], blocks: Sequence[int]) -> None:
        def gather(indices: list[int]) -> Sequence[Pieces]:
            rows, index = self._window[: len(indices)], self._index([blocks[index] for index in indices])
            for run, column in self._pages.columns(rows):
                column.copy_(run.index_select(0, index))
            return rows.unbind()

        self._connection.write(keys, gather)

    def _index(self, blocks: Sequence[int]) -> torch.Tensor:
        return torch.tensor(blocks, dtype=torch.int64, device=self._pages.device)


class Mover:
    """Runs loads in order on one thread and saves on another, so that no load waits for a save.

    Each job starts after the work that its caller had queued on the current CUDA stream, and is done only once its
    bytes are in place for every stream. The caller keeps a job's blocks unchanged until then. No job raises.
    """

    def __init__(self, pages: Pages, connection: Connection, *, gather: bool | None = None) -> None:
        kind = _Gathered if (pages.device.type != "cpu" if gather is None else gather) else _InPlace
        self._connection = connection
        self._loader, self._saver = kind(pages, connection), kind(pages, connection)
        self._loads = ThreadPoolExecutor(1, "tensorway-load")
        self._saves = ThreadPoolExecutor(1, "tensorway-save")

    def load(self, keys: Sequence[str], blocks: Sequence[int]) -> Future[int]:
        """The result is how many leading blocks hold their value."""
        order = self._loader.after_queued_work()
        return self._loads.submit(self._guarded, order, lambda: self._loader.load(keys, blocks))

    def save(self, keys: Sequence[str], blocks: Sequence[int]) -> Future[int]:
        """Sends the blocks that the cache lacks."""
        order = self._saver.after_queued_work()
        return self._saves.submit(self._guarded, order, lambda: self._saver.save(keys, blocks))

    def refresh(self, keys: Sequence[str]) -> None:
        """Makes a chain that was saved in parts outlive its own end, once the saves so far are done."""
        self._saves.submit(self._connection.match_prefix, keys)

    def close(self) -> None:
        self._loads.shutdown()
        self._saves.shutdown()

    def _guarded(self, order: contextlib.AbstractContextManager[None], job: Callable[[], int | None]) -> int:
        try:
            with order:
                return job() or 0
        except Exception:
            # Such as a GPU with no memory to spare. The engine waits for this job, and can do without its blocks.
            self._connection.warn("Tensorway could not move some KV, which will be recomputed.", with_traceback=True)
            return 0


@contextlib.contextmanager
def _on_stream(stream: "torch.cuda.Stream", ready: "torch.cuda.Event") -> Iterator[None]:
    # Engines make their KV tensors in inference mode, outside which torch refuses to write to them.
    with torch.inference_mode(), torch.cuda.device(stream.device), torch.cuda.stream(stream):
        stream.wait_event(ready)
        try:
            yield
        finally:
            stream.synchronize()


def _whole_storage(view: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())


def _inner_order(view: torch.Tensor) -> list[int]:
    """The dimensions within a block, outermost first. One of size 1 has no place, whatever its stride says."""
    return sorted((dim for dim in range(1, view.ndim) if view.shape[dim] > 1), key=view.stride, reverse=True)


def _runs_of(view: torch.Tensor) -> list[_Run]:
    outer, length = _inner_order(view), 1
    while outer and view.stride(outer[-1]) == length:
        length *= view.shape[outer.pop()]
    if view[0].numel() // length > _MAX_RUNS_PER_LAYER:
        raise UnsupportedEngineError(
            f"A block of KV with shape {tuple(view.shape[1:])} and strides {view.stride()[1:]} lies in too many "
            "pieces for Tensorway to move. Choose another KV layout or attention back end."
        )
    offsets = itertools.product(*([step * view.stride(dim) for step in range(view.shape[dim])] for dim in outer))
    address, first, width = view.untyped_storage().data_ptr(), int(view.storage_offset()), view.element_size()
    return [_Run(address, (first + sum(offset)) * width, length * width, view.stride(0) * width) for offset in offsets]


def _joined(runs: list[_Run]) -> list[_Run]:
    joined = runs[:1]
    for run in runs[1:]:
        last = joined[-1]
        if (run.storage, run.start, run.step) == (last.storage, last.start + last.size, last.step):
            joined[-1] = last._replace(size=last.size + run.size)
        else:
            joined.append(run)
    return joined
