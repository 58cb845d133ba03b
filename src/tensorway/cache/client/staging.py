"""Moves the pieces of a batch that lie in GPU memory through two pinned slabs, so that the GPU fills or drains one
while the cache works on the other.

A piece is only an address and a size here, and the pieces of a slab are joined on the GPU by one kernel and cross the
bus as one copy. Copies are queued on each device's current stream, and all have ended when a call returns. The slabs
come from torch's pinned allocator, which keeps them for the next call.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tensorway import _native
from tensorway.cache.client.raw_memory import cuda_tensor
from tensorway.units import KIB, MIB

MIN_GROUP_BYTES = 1 * MIB
MAX_GROUP_BYTES = 16 * MIB
# Pinned memory is never given back to the host, so a larger value goes through pageable memory.
MAX_PINNED_BYTES = 256 * MIB
# The kernel moves rows of equal length: the largest power of two, up to this, that divides every address and size.
_MAX_ROW_BYTES = 4 * KIB
# Starting a copy takes about as long as listing this many rows, so longer pieces cross the bus one by one.
_MAX_ROWS_PER_PIECE = 1024

_Numbers: TypeAlias = NDArray[np.int64]


class Gpu:
    """All that staging asks of CUDA."""

    def new_slab(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=size <= MAX_PINNED_BYTES)

    def view(self, address: int, size: int, device: int) -> torch.Tensor:
        """Bytes of a device, from the start of one piece to the end of another. What lies between is never touched."""
        return cuda_tensor(address, size, device)

    def queue(self, work: Callable[[], object]) -> None:
        """`work` calls torch, which queues it on the current stream."""
        work()

    def mark(self, device: int) -> Callable[[], None]:
        """Returns a function that waits for everything queued so far."""
        event = torch.cuda.current_stream(device).record_event()
        return lambda: event.synchronize()


class _Group(NamedTuple):
    """Whole values whose GPU pieces share a slab."""

    keys: range
    pieces: slice
    size: int


class Staging:
    def __init__(self, batch: _native.Batch) -> None:
        self._batch, self._gpu = batch, Gpu()
        self._waits: tuple[list[Callable[[], None]], ...] = ([], [])
        table = np.frombuffer(batch.gpu_pieces(), np.int64).reshape(-1, 4)
        self._keys, self._addresses, self._sizes, self._devices = table.T
        # The bytes of the pieces before each, and of them all.
        self._starts = np.concatenate([[0], self._sizes.cumsum()])
        self._groups = list(self._split())
        self._slabs = [
            self._gpu.new_slab(max((each.size for each in self._groups[turn::2]), default=0)) for turn in (0, 1)
        ]
        places = self._starts[:-1].copy()
        for number, group in enumerate(self._groups):
            places[group.pieces] += self._slabs[number % 2].data_ptr() - self._starts[group.pieces.start]
        batch.stage(places.tobytes(), self._slabs)

    def put(self, put_range: Callable[[int, int], None]) -> None:
        def fill(number: int) -> None:
            self._queue(number, self._devices[self._groups[number].pieces], to_gpu=False)

        with self._settled():
            fill(len(self._groups) - 1)
            # Last to first, as a put's windows go.
            for number, group in reversed(list(enumerate(self._groups))):
                self._wait(number)
                if number > 0:
                    fill(number - 1)
                put_range(group.keys.start, group.keys.stop)

    def get(self, get_range: Callable[[int, int], None]) -> None:
        with self._settled():
            for number, group in enumerate(self._groups):
                self._wait(number)
                try:
                    get_range(group.keys.start, group.keys.stop)
                finally:
                    # A range that fails half-way still reports the keys before that as OK.
                    failed = np.frombuffer(self._batch.statuses(), np.uint8)[self._keys[group.pieces]]
                    self._queue(number, np.where(failed, _native.HOST, self._devices[group.pieces]), to_gpu=True)

    def _split(self) -> Iterator[_Group]:
        first_pieces = self._keys.searchsorted(np.arange(len(self._batch) + 1))
        starts = self._starts[first_pieces]
        limit = min(max(int(starts[-1]) // 4, MIN_GROUP_BYTES), MAX_GROUP_BYTES)
        begin = 0
        while begin < len(self._batch):
            end = max(int(starts.searchsorted(starts[begin] + limit, "right")) - 1, begin + 1)
            pieces = slice(int(first_pieces[begin]), int(first_pieces[end]))
            yield _Group(range(begin, end), pieces, int(starts[end] - starts[begin]))
            begin = end

    def _queue(self, number: int, devices: _Numbers, *, to_gpu: bool) -> None:
        """Queues each run of the group's pieces that one device has. Those marked as the host's are left out."""
        first = self._groups[number].pieces.start
        edges = [0, *((devices[1:] != devices[:-1]).nonzero()[0] + 1).tolist(), len(devices)]
        used = set()
        try:
            for begin, end in itertools.pairwise(edges):
                if begin < end and (device := int(devices[begin])) != _native.HOST:
                    used.add(device)
                    run, starts = slice(first + begin, first + end), self._starts[first + begin : first + end + 1]
                    staged = self._slabs[number % 2][starts[0] - self._starts[first] : starts[-1] - self._starts[first]]
                    self._move(staged, self._addresses[run], self._sizes[run], device, to_gpu)
        finally:
            self._waits[number % 2].extend(map(self._gpu.mark, used))

    def _move(self, staged: torch.Tensor, addresses: _Numbers, sizes: _Numbers, device: int, to_gpu: bool) -> None:
        base = int(addresses.min())
        memory = self._gpu.view(base, int((addresses + sizes).max()) - base, device)
        bits = int(np.bitwise_or.reduce(addresses | sizes)) | _MAX_ROW_BYTES
        row_bytes = bits & -bits
        if len(sizes) == 1 or len(staged) // row_bytes > _MAX_ROWS_PER_PIECE * len(sizes):
            for start, part in zip((addresses - base).tolist(), torch.split(staged, sizes.tolist()), strict=True):
                self._gpu.queue(functools.partial(_copy, memory[start : start + len(part)], part, to_gpu))
            return
        counts = sizes // row_bytes
        rows = np.repeat((addresses - base) // row_bytes - (counts.cumsum() - counts), counts)
        rows += np.arange(len(rows))
        # In steps, which bound the GPU memory that a large value takes.
        step = MAX_GROUP_BYTES // max(row_bytes, rows.itemsize)
        for start in range(0, len(rows), step):
            part = staged[start * row_bytes : (start + step) * row_bytes]
            self._gpu.queue(functools.partial(_copy_rows, memory, rows[start : start + step], part, to_gpu))

    def _wait(self, number: int) -> None:
        waits = self._waits[number % 2]
        # Cleared last, so that Ctrl-C loses none.
        for wait in waits:
            wait()
        waits.clear()

    @contextlib.contextmanager
    def _settled(self) -> Iterator[None]:
        try:
            yield
        finally:
            try:
                self._wait(0)
            finally:
                self._wait(1)


def _copy(memory: torch.Tensor, staged: torch.Tensor, to_gpu: bool) -> None:
    to, source = (memory, staged) if to_gpu else (staged, memory)
    to.copy_(source, non_blocking=True)


def _copy_rows(memory: torch.Tensor, rows: _Numbers, staged: torch.Tensor, to_gpu: bool) -> None:
    row_bytes = len(staged) // len(rows)
    # A GPU thread moves one element, so wide ones are faster.
    word = torch.int64 if row_bytes % 8 == 0 else torch.uint8
    table = memory.view(word).view(-1, row_bytes // word.itemsize)
    # This one blocks: CUDA does not promise to have read pageable memory on return, and `rows` is freed by then.
    index = torch.from_numpy(rows).to(memory.device)
    if to_gpu:
        joined = torch.empty_like(staged, device=memory.device).copy_(staged, non_blocking=True)
        table.index_copy_(0, index, joined.view(word).view(len(rows), -1))
    else:
        staged.copy_(table.index_select(0, index).view(torch.uint8).view(-1), non_blocking=True)
