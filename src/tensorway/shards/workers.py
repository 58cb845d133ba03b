"""Worker processes, run by torch's DataLoader. Each is told a batch's numbers, and hands back the whole batch."""

import ctypes
import io
import multiprocessing
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from tensorway.shards.batches import BatchMaker
from tensorway.shards.errors import SampleError, describe
from tensorway.shards.index import Numbers
from tensorway.shards.sampler import Pass
from tensorway.units import KIB

# Passing shared memory costs a few hundred microseconds, in which a pipe carries about this much.
MIN_SHARED_BYTES = 256 * KIB
_IDLE = -1


class Workers:
    def __init__(self, maker: BatchMaker, count: int, options: dict[str, Any]) -> None:
        self._job = _Job(maker, count)
        self._tasks = _Tasks()
        job: Any = self._job
        self._loader = DataLoader(job, None, sampler=self._tasks, num_workers=count, collate_fn=_as_is, **options)

    def run(self, route: Pass) -> Iterator[Any]:
        self._tasks.route = route
        parcels: Any = iter(self._loader)
        try:
            for parcel in parcels:
                yield parcel.open()
        except Exception as error:
            # torch's own errors are of a worker that was killed, or has hung, and could not say where.
            samples = self._job.samples_at_work() if str(error).startswith("DataLoader") else []
            # Or the error's traceback would keep the workers alive. The next loop starts new ones.
            self._loader._iterator = None
            parcels._shutdown_workers()
            if not samples:
                raise
            raise SampleError(f"{describe(error)} The workers were at the {' and the '.join(samples)}.") from error


class _Tasks:
    """The main process decides every batch, so workers that persist need no word of epochs or positions."""

    route: Pass

    def __iter__(self) -> Iterator[list[int]]:
        return (batch.tolist() for batch in self.route.batches())


class _Job:
    def __init__(self, maker: BatchMaker, workers: int) -> None:
        self._maker = maker
        self._at_work = [multiprocessing.RawArray(ctypes.c_int64, [_IDLE]) for _ in range(workers)]

    def __getitem__(self, numbers: list[int]) -> "_Parcel":
        worker = get_worker_info()
        at_work: Any = self._at_work[worker.id if worker else 0]
        at_work[0] = numbers[0]
        try:
            raw = self._maker.reader.read(np.array(numbers))
            batch = self._maker.make(raw, at_work)
            try:
                return _Parcel(batch)
            except Exception as error:
                sample = self._maker.reader.describe(raw, 0)
                raise SampleError(
                    f"A worker cannot hand over the batch with the {sample}: {describe(error)}"
                ) from error
        finally:
            at_work[0] = _IDLE

    def samples_at_work(self) -> list[str]:
        numbers: Numbers = np.array([slot[0] for slot in self._at_work if slot[0] != _IDLE])
        for slot in self._at_work:
            slot[0] = _IDLE
        reader = self._maker.reader
        return [reader.describe(reader.read(numbers), position) for position in range(len(numbers))]


class _Parcel:
    """A batch on its way: one pickle, with the small tensors inside it and the large ones in shared memory.

    torch alone would give each tensor, however small, a shared file of its own, and push large bytes through a pipe.
    """

    def __init__(self, batch: Any) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(batch)
        self._large = pickler.large
        self._pickled: bytes | torch.Tensor
        if file.tell() < MIN_SHARED_BYTES:
            self._pickled = file.getvalue()
        else:
            self._pickled = _shared(torch.frombuffer(file.getbuffer(), dtype=torch.uint8))

    def open(self) -> Any:
        pickled = self._pickled if isinstance(self._pickled, bytes) else self._pickled.numpy().data
        return pickle.loads(pickled, buffers=self._large)

    def pin_memory(self) -> "_Pinned":
        """DataLoader calls this in its pinning thread."""
        return _Pinned(pin_memory(self.open()))  # type: ignore[no-untyped-call]


class _Pinned:
    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def open(self) -> Any:
        return self._batch


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5, buffer_callback=self._is_in_band)
        self.large: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        is_plain = value.layout is torch.strided and value.is_cpu and not (value.is_nested or value.is_quantized)
        if is_plain and value.nbytes < MIN_SHARED_BYTES and not value.requires_grad:
            flat = value.resolve_conj().resolve_neg().contiguous().as_strided((value.numel(),), (1,))
            return _small_tensor, (bytearray(flat.view(torch.uint8).numpy().data), value.dtype, tuple(value.shape))
        if not is_plain or value.requires_grad or value.is_conj() or value.is_neg():
            return NotImplemented
        # An out-of-band buffer is a slot that loads() fills with whatever it is given.
        self.large.append(_shared(value))
        self._slot = pickle.PickleBuffer(bytearray())
        return _as_is, (self._slot,)

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        return buffer is not getattr(self, "_slot", None)


def _small_tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)


def _shared(tensor: torch.Tensor) -> torch.Tensor:
    """Here, and not in the queue's thread, where a full /dev/shm would lose the batch and hang the loader."""
    tensor.share_memory_()  # type: ignore[no-untyped-call]
    return tensor


def _as_is(value: Any) -> Any:
    return value
