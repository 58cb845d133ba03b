"""Worker processes, run by torch's DataLoader. Each is told a batch's numbers, and hands back the whole batch."""

import copy
import ctypes
import io
import multiprocessing
import pickle
import time
import traceback
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from tensorway.shards.errors import SampleError, describe
from tensorway.shards.loading.batches import BatchMaker
from tensorway.units import KIB

# Passing shared memory costs a few hundred microseconds, in which a pipe carries about this much.
MIN_SHARED_BYTES = 256 * KIB
_IDLE = -1

# Roughly what it costs the main process to receive a batch from a worker, and to start the workers.
_SECONDS_FOR_BATCH, _SECONDS_FOR_SAMPLE, _SECONDS_FOR_BYTE = 500e-6, 5e-6, 1e-9
_SECONDS_TO_START = 0.1
# One stall, such as a garbage collection, tells nothing of the data.
_MOST_SECONDS_COUNTED = 0.04


def while_cheap(batches: Iterable[Any], batch_size: int, sample_bytes: int) -> Iterator[Any]:
    """Yields batches that this process makes, for as long as that delays it less than workers would."""
    allowed = _SECONDS_FOR_BATCH + batch_size * (_SECONDS_FOR_SAMPLE + sample_bytes * _SECONDS_FOR_BYTE)
    credit, started = _SECONDS_TO_START, time.perf_counter()
    for batch in batches:
        spent = min(time.perf_counter() - started - allowed, _MOST_SECONDS_COUNTED)
        credit = min(credit - spent, _SECONDS_TO_START)
        yield batch
        if credit < 0:
            return
        started = time.perf_counter()


class Workers:
    def __init__(self, maker: BatchMaker, count: int, options: dict[str, Any]) -> None:
        self._job = _Job(maker, count)
        self._tasks = _Tasks()
        self._options = {**options, "sampler": self._tasks, "num_workers": count, "collate_fn": _as_is}
        self._loader: DataLoader[Any] | None = None

    def run(self, tasks: Iterator[Any]) -> Iterator[Any]:
        """A task is a list of samples to read, or what the source has read."""
        self._tasks.tasks = tasks
        if self._loader is None:
            job: Any = self._job
            self._loader = DataLoader(job, None, **self._options)
        try:
            for packed in self._loader:
                yield packed.unpack()
        except Exception as error:
            # torch's own errors are of a worker that was killed, or has hung, and could not say where.
            samples = self._job.samples_at_work() if str(error).startswith("DataLoader") else []
            # The workers end with the last reference to their iterator. The next loop starts new ones.
            self._loader = None
            traceback.clear_frames(error.__traceback__)
            if not samples:
                raise
            raise SampleError(f"{describe(error)} The workers were at the {' and the '.join(samples)}.") from error


class _Tasks:
    """The main process decides every batch, so workers that persist need no word of epochs or positions."""

    tasks: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.tasks


class _Job:
    def __init__(self, maker: BatchMaker, workers: int) -> None:
        self._maker = maker
        self._at_work = [multiprocessing.RawArray(ctypes.c_int64, [_IDLE]) for _ in range(workers)]

    def __getitem__(self, task: Any) -> "_PackedBatch":
        worker = get_worker_info()
        at_work: Any = self._at_work[worker.id if worker else 0]
        at_work[0] = task[0] if type(task) is list else task.samples[0]
        try:
            raw = self._maker.source.read([np.array(task)])[0] if type(task) is list else task
            batch = self._maker.make(raw, at_work)
            try:
                return _PackedBatch(batch)
            except Exception as error:
                sample = self._maker.source.describe(raw, 0)
                raise SampleError(
                    f"A worker cannot hand over the batch with the {sample}: {describe(error)}"
                ) from error
        finally:
            at_work[0] = _IDLE

    def samples_at_work(self) -> list[str]:
        batches = [np.array([slot[0]]) for slot in self._at_work if slot[0] != _IDLE]
        for slot in self._at_work:
            slot[0] = _IDLE
        source = self._maker.source
        return [source.describe(source.read([batch])[0], 0) for batch in batches]


class _PackedBatch:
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

    def unpack(self) -> Any:
        pickled = self._pickled if isinstance(self._pickled, bytes) else self._pickled.numpy().data
        return pickle.loads(pickled, buffers=self._large)

    def pin_memory(self) -> "_Pinned":
        """DataLoader calls this in its pinning thread."""
        return _Pinned(pin(self.unpack()))


class _Pinned:
    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def unpack(self) -> Any:
        return self._batch


def pin(value: Any) -> Any:
    """Pins what torch's DataLoader would."""
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if isinstance(value, MutableMapping):
        pinned = copy.copy(value)
        pinned.update({name: pin(each) for name, each in value.items()})
        return pinned
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(pin, value))
    return value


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
