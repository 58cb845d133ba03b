"""Reads and writes the chunks of torch tensors, on any device and with any strides."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, TypeVar

import numpy as np
import torch

from tensorway import buffers, host
from tensorway.errors import UsageError, VersionError
from tensorway.units import MIB
from tensorway.weights.chunks import CHUNK_BYTES, Bytes, Checksum, Chunk, Spec

# What is in hand at once. A few copies of this bound the memory that publishing and loading take.
_BATCH_BYTES = 32 * MIB
_MOST_THREADS = 8

Progress = Callable[[int, int], object]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Shard:
    """What this process has of one tensor: all of it, or a DTensor's local part."""

    def __init__(self, name: str, tensor: torch.Tensor, *, writable: bool = False) -> None:
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(f"Weights map names to torch tensors, but {name!r} is a {type(tensor).__name__}.")
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise TypeError(f"{name} is sparse, nested or quantized. Pass the plain tensors that it is made of.")
        self.spec = Spec(name, str(tensor.dtype).removeprefix("torch."), tensor.itemsize, tuple(tensor.shape))
        self.box = self.spec.whole()
        local = tensor.detach()
        if (module := sys.modules.get("torch.distributed.tensor")) and isinstance(tensor, module.DTensor):
            if any(placement.is_partial() for placement in tensor.placements):
                raise UsageError(f"{name} is a DTensor whose ranks have not been summed. Redistribute it first.")
            # The same description of a shard that torch's own checkpoints use.
            [box] = tensor.__create_chunk_list__()
            self.box = Chunk(self.spec, tuple(box.offsets), tuple(box.sizes))
            local = tensor.to_local().detach()
        if local.numel() and not _has_memory(local):
            raise TypeError(f"{name} has no memory of its own: it is on the meta device, freed, or a wrapper.")
        repeats = buffers.may_overlap(zip(local.shape, local.stride(), strict=True), 1)
        if writable and local.numel() and (repeats or local.is_conj() or local.is_neg()):
            raise UsageError(f"{name} is an overlapping, conjugate or negated view, which cannot be written. Clone it.")
        self._tensor = tensor
        self._local = buffers.as_integers(local)

    @property
    def identity(self) -> Hashable:
        """Equal for tied tensors."""
        local, spec = self._local, self.spec
        return local.device, local.data_ptr(), local.stride(), spec.dtype, spec.shape, self.box.start, self.box.shape

    @functools.cached_property
    def extent(self) -> tuple[str, int, int]:
        """The device, and the addresses between which the elements lie."""
        local = self._local
        reach = sum((size - 1) * stride for size, stride in zip(local.shape, local.stride(), strict=True)) + 1
        return str(local.device), local.data_ptr(), local.data_ptr() + reach * local.itemsize

    def memory(self, chunk: Chunk) -> Bytes | None:
        """The chunk's own bytes, if they lie in order in the host's memory."""
        view = self._local[chunk.within(self.box)]
        return _bytes_of(view) if view.is_cpu and view.is_contiguous() else None

    def read(self, chunk: Chunk) -> Bytes:
        """The chunk's own bytes where that can be, and otherwise a copy."""
        return _bytes_of(self._local[chunk.within(self.box)].contiguous().cpu())

    def write(self, chunk: Chunk, data: Bytes) -> None:
        with torch.inference_mode():
            self._local[chunk.within(self.box)] = torch.from_numpy(data).view(self._local.dtype).view(chunk.shape)

    def mark_changed(self) -> None:
        """Tells autograd, and whatever else watches the tensor's version, as an operation of torch's own would."""
        if not self._tensor.is_inference():
            torch.autograd.graph.increment_version(self._tensor)


class Scratch:
    """Memory for the chunks of one batch after another. New memory for each would cost more than filling it."""

    def __init__(self) -> None:
        self._memory = np.empty(_BATCH_BYTES + CHUNK_BYTES, np.uint8)
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def take(self, nbytes: int) -> Bytes:
        # Aligned for any dtype, which may leave many small chunks short of room.
        start, self._used = self._used, self._used + nbytes + -nbytes % 64
        return self._memory[start : start + nbytes] if self._used <= len(self._memory) else np.empty(nbytes, np.uint8)


def dtype_of(spec: Spec) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, spec.dtype, None), torch.dtype):
        raise VersionError(f"{spec.name} is {spec.dtype}, which torch {torch.__version__} lacks. Upgrade torch.")
    return dtype


def empty(spec: Spec) -> torch.Tensor:
    return torch.empty(spec.shape, dtype=dtype_of(spec), device="cpu")


def no_progress(done_bytes: int, total_bytes: int) -> None:
    pass


def shards_of(tensors: Mapping[str, torch.Tensor], *, writable: bool = False) -> dict[str, Shard]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"Weights map names to tensors, as state_dict() does, and this is a {type(tensors).__name__}.")
    return {name: Shard(name, tensor, writable=writable) for name, tensor in tensors.items()}


def checksums(parts: Sequence[tuple[Shard, Chunk]]) -> list[Checksum]:
    found = []
    for batch in batches(parts, lambda part: part[1].nbytes):
        # Read on this thread, whose CUDA stream is the caller's.
        found += in_parallel(
            Chunk.checksum, [chunk for _, chunk in batch], [shard.read(chunk) for shard, chunk in batch]
        )
    return found


def batches(items: Iterable[_Item], size_of: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    size = 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def in_parallel(work: Callable[..., _Result], *columns: Sequence[object]) -> list[_Result]:
    """Like `map`, for native loops, which release the GIL."""
    calls = list(zip(*columns, strict=True))
    threads = min(host.cpu_allowance(), _MOST_THREADS, len(calls))
    results: list[Any] = [None] * len(calls)
    numbers = iter(range(len(calls)))

    def take_calls() -> None:
        for number in numbers:
            results[number] = work(*calls[number])

    helpers = [_pool(os.getpid()).submit(take_calls) for _ in range(threads - 1)]
    try:
        take_calls()
    finally:
        # Also after Ctrl-C, since they may be writing to the caller's tensors.
        begun = futures.wait([helper for helper in helpers if not helper.cancel()]).done
    for helper in begun:
        helper.result()
    return results


@functools.cache
def _pool(pid: int) -> futures.ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork, and are too slow to start for each batch."""
    return futures.ThreadPoolExecutor(_MOST_THREADS - 1, "tensorway-weights")


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        return bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return False


def _bytes_of(tensor: torch.Tensor) -> Bytes:
    # Not `.numpy()`, after which FSDP could no longer resize the tensor's storage.
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return np.frombuffer(memory, np.uint8)
