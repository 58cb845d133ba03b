"""Moves values that lie in GPU memory through two pinned slabs, so the GPU fills or drains one while the cache
works on the other.

Copies are queued on each device's current stream, and all have ended when a call returns. The slabs come from
torch's pinned allocator, which keeps them for the next call.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from tensorway import _native
from tensorway.buffers import Value, adapt, is_tensor, plain_tensor
from tensorway.units import KIB, MIB

MIN_GROUP_BYTES = 1 * MIB
MAX_GROUP_BYTES = 16 * MIB
# Pinned memory is never given back to the host, so a larger value goes through pageable memory.
MAX_PINNED_BYTES = 256 * MIB
# Starting a copy takes longer than moving this much, so smaller pieces are joined on the GPU and cross the bus as one.
MAX_JOINED_BYTES = 256 * KIB


class Gpu:
    """All that staging asks of CUDA."""

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda

    def new_slab(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=size <= MAX_PINNED_BYTES)

    def queue_copy(self, to: torch.Tensor, source: torch.Tensor) -> None:
        to.copy_(source, non_blocking=True)

    def queue_gather(self, to: torch.Tensor, sources: list[torch.Tensor]) -> None:
        self.queue_copy(to, torch.cat(sources) if len(sources) > 1 else sources[0])

    def queue_scatter(self, targets: list[torch.Tensor], source: torch.Tensor) -> None:
        if len(targets) == 1:
            self.queue_copy(targets[0], source)
            return
        joined = source.to(targets[0].device, non_blocking=True)
        torch.split_with_sizes_copy(joined, [target.numel() for target in targets], out=targets)

    def mark(self, device: torch.device) -> Callable[[], None]:
        """Returns a function that waits for everything queued so far."""
        event = torch.cuda.current_stream(device).record_event()
        return lambda: event.synchronize()


_Piece = tuple[int, torch.Tensor, int]  # its key, its bytes on the GPU, and their offset in the slab


@dataclass
class _Group:
    """Whole values whose GPU pieces share a slab."""

    begin: int
    end: int
    size: int = 0
    pieces: list[_Piece] = field(default_factory=list)


class Staging:
    def __init__(
        self, namespace: bytes, keys: Iterable[str | bytes], values: Sequence[Value], writable: bool, gpu: Gpu
    ) -> None:
        self._gpu = gpu
        self._waits: tuple[list[Callable[[], None]], ...] = ([], [])
        pieces = [list(value) if isinstance(value, list | tuple) else [value] for value in values]
        on_gpu = [
            {
                place: _as_bytes(plain_tensor(piece, writable))
                for place, piece in enumerate(value)
                if is_tensor(piece) and gpu.holds(piece)
            }
            for value in pieces
        ]
        self._groups = _split([sum(map(torch.numel, value.values())) for value in on_gpu])
        self._slabs = [gpu.new_slab(max((each.size for each in self._groups[turn::2]), default=0)) for turn in (0, 1)]
        for number, group in enumerate(self._groups):
            offset, slab = 0, self._slabs[number % 2].numpy().data
            for key in range(group.begin, group.end):
                for place, piece in on_gpu[key].items():
                    pieces[key][place] = slab[offset : offset + piece.numel()]
                    group.pieces.append((key, piece, offset))
                    offset += piece.numel()
        self.batch = _native.Batch(namespace, keys, pieces, writable, adapt)

    def put(self, put_range: Callable[[int, int], None]) -> None:
        def fill(number: int) -> None:
            self._queue(number, self._groups[number].pieces, to_gpu=False)

        with self._settled():
            fill(len(self._groups) - 1)
            # Last to first, as a put's windows go.
            for number in reversed(range(len(self._groups))):
                self._wait(number)
                if number > 0:
                    fill(number - 1)
                put_range(self._groups[number].begin, self._groups[number].end)

    def get(self, get_range: Callable[[int, int], None]) -> None:
        with self._settled():
            for number, group in enumerate(self._groups):
                self._wait(number)
                try:
                    get_range(group.begin, group.end)
                finally:
                    # A range that fails half-way still reports the keys before that as OK.
                    codes = self.batch.statuses()
                    self._queue(number, [piece for piece in group.pieces if not codes[piece[0]]], to_gpu=True)

    def _queue(self, number: int, pieces: list[_Piece], *, to_gpu: bool) -> None:
        try:
            for start, end, run in _runs(pieces):
                staged = self._slabs[number % 2][start:end]
                self._gpu.queue_scatter(run, staged) if to_gpu else self._gpu.queue_gather(staged, run)
        finally:
            devices = {piece.device for _, piece, _ in self._groups[number].pieces}
            self._waits[number % 2].extend(map(self._gpu.mark, devices))

    def _wait(self, number: int) -> None:
        waits = self._waits[number % 2]
        while waits:
            waits.pop()()

    @contextlib.contextmanager
    def _settled(self) -> Iterator[None]:
        # Engines make their KV tensors in inference mode, outside which torch refuses to write to them.
        with torch.inference_mode(), contextlib.ExitStack() as at_end:
            at_end.callback(self._wait, 0)
            at_end.callback(self._wait, 1)
            yield


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _runs(pieces: list[_Piece]) -> Iterator[tuple[int, int, list[torch.Tensor]]]:
    """Each large piece, and each run of small ones of one device that are neighbours in the slab, with its range."""
    run: list[torch.Tensor] = []
    start, end, open_to = 0, 0, None
    for _, piece, offset in pieces:
        device = piece.get_device() if piece.numel() <= MAX_JOINED_BYTES else None
        if run and (device is None or device != open_to or offset != end):
            yield start, end, run
            run = []
        start, end, open_to = start if run else offset, offset + piece.numel(), device
        run.append(piece)
    if run:
        yield start, end, run


def _split(sizes: list[int]) -> list[_Group]:
    limit = min(max(sum(sizes) // 4, MIN_GROUP_BYTES), MAX_GROUP_BYTES)
    groups = [_Group(0, 0)]
    for key, size in enumerate(sizes):
        if groups[-1].size and groups[-1].size + size > limit:
            groups.append(_Group(key, key))
        groups[-1].end = key + 1
        groups[-1].size += size
    return groups
