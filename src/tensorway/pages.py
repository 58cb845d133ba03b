"""A paged buffer, described once, so that a batch of its blocks costs no Python for each piece."""

import array
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tensorway import _native, buffers
from tensorway.errors import UsageError

if TYPE_CHECKING:
    import numpy
    import torch

Array: TypeAlias = "torch.Tensor | numpy.ndarray[Any, Any]"
Ids: TypeAlias = "Iterable[int] | slice | Array"

# Past either of these, keeping track of a block's runs would cost more than copying it into one.
_MIN_MEAN_RUN_BYTES = 64
_MAX_RUNS = 1 << 16


class Pages:
    """Arrays or tensors whose first dimension is the block, on the CPU or CUDA devices, with any strides.

    `pages[block_ids]` stands for a list of values or buffers in `put` and `get_into`. Each is that block of each
    tensor in turn, in C order, as a list of those pieces would be.
    """

    def __init__(self, tensors: Iterable[Array]) -> None:
        if buffers.is_tensor(tensors) or _is_array(tensors):
            raise TypeError("Pages takes a list of arrays or tensors. For a single one, write [it].")
        if isinstance(tensors, Mapping):
            raise TypeError("Pages takes a list of arrays or tensors, not a dict. Pass its values, in a fixed order.")
        given = list(tensors)
        self._tensors = [_alias(each) for each in given]
        if len(counts := sorted({len(each) for each in self._tensors})) != 1:
            raise UsageError(
                f"Pages needs one or more tensors with the same number of blocks, and these have {counts or 'none'}. "
                "Make the block the first dimension of each."
            )
        self._count = counts[0]
        # Not their aliases, which stay behind when `module.to()` gives a tensor other memory.
        self._movable = [each for each in given if buffers.is_tensor(each)]
        self._addresses = _addresses_of(self._movable)
        layouts = [_layout(each) for each in self._tensors if math.prod(each.shape)]
        self._is_writable = all(layout.is_writable for layout in layouts)
        self._block_bytes = sum(math.prod(each.shape[1:]) * each.itemsize for each in self._tensors)
        most_runs = len(layouts) + min(self._block_bytes // _MIN_MEAN_RUN_BYTES, _MAX_RUNS)
        self._runs = _runs(layouts) if sum(layout.run_count for layout in layouts) <= most_runs else None

    @property
    def block_bytes(self) -> int:
        """The size of one value."""
        return self._block_bytes

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, block_ids: Ids) -> "Blocks":
        ids = list(range(len(self))[block_ids]) if isinstance(block_ids, slice) else _integers(block_ids)
        if ids and not 0 <= min(ids) <= max(ids) < self._count:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise BlockIdError(f"The block id {wrong} is out of range. Pass ids from 0 to {len(self) - 1}.")
        return Blocks(self, ids)

    def __repr__(self) -> str:
        return f"<tensorway.Pages of {len(self)} blocks of {self._block_bytes} bytes, in {len(self._tensors)} tensors>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has its own memory, so the addresses must be found again.
        return Pages, (self._tensors,)


class BlockIdError(UsageError, IndexError):
    """A block id is out of range."""


class Blocks:
    """Some blocks of a Pages, one for each key of a call."""

    __slots__ = ("_ids", "_pages")

    def __init__(self, pages: Pages, ids: list[int]) -> None:
        self._pages = pages
        self._ids = ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, positions: slice | Iterable[int]) -> "Blocks":
        """The blocks at these positions, for a call on those of the keys."""
        ids = self._ids[positions] if isinstance(positions, slice) else [self._ids[at] for at in _integers(positions)]
        return Blocks(self._pages, ids)

    def add_to(self, batch: _native.Batch, *, writable: bool) -> "Blocks | None":
        """Makes these the batch's values. Blocks in tiny pieces are copied first, and that copy is returned."""
        pages, ids = self._pages, self._ids
        if len(ids) != len(batch):
            raise UsageError(f"There are {len(batch)} keys but {len(ids)} block ids. Pass one for each key.")
        if _addresses_of(pages._movable) != pages._addresses:
            raise UsageError("A tensor's memory has moved or been freed since its Pages was made. Make another.")
        if writable and not pages._is_writable:
            raise UsageError("An array of these Pages is read-only or overlaps itself. Read into plain ones.")
        if writable and len(set(ids)) < len(ids):
            raise UsageError("A block id comes twice, and a block cannot hold two values. Give each key its own.")
        if pages._runs is not None:
            batch.add_blocks(pages._runs, ids, pages)
            return None
        copy = Pages([_gather(each, ids) for each in pages._tensors])[:]
        copy.add_to(batch, writable=writable)
        return copy

    def fill_from(self, copy: "Blocks", positions: list[int]) -> None:
        """Writes back what a get left at these positions of the copy that add_to() returned."""
        ids = [self._ids[at] for at in positions]
        for to, source in zip(self._pages._tensors, copy._pages._tensors, strict=True):
            if not buffers.is_tensor(to):
                to[ids] = source[positions]
                continue
            import torch

            # Engines make their KV tensors in inference mode, outside which torch refuses to write to them.
            with torch.inference_mode():
                to[ids] = source[positions]
            if to.is_cuda:
                torch.cuda.current_stream(to.device).synchronize()


class _Layout(NamedTuple):
    """Where one tensor's blocks lie. All is in bytes."""

    address: int
    device: int
    block_stride: int
    outer: Sequence[tuple[int, int]]  # the length and stride of each dimension that a run does not cover
    run_bytes: int
    is_writable: bool

    @property
    def run_count(self) -> int:
        return math.prod(length for length, _ in self.outer)


def _is_array(thing: object) -> bool:
    return "numpy" in sys.modules and isinstance(thing, sys.modules["numpy"].ndarray)


def _addresses_of(tensors: list[Any]) -> list[int]:
    return list(map(sys.modules["torch"].Tensor.data_ptr, tensors)) if tensors else []


def _alias(tensor: Any) -> Any:
    """The same memory under a plain dtype, which its owner cannot reshape and which any indexing copies exactly."""
    if not buffers.is_tensor(tensor) and not _is_array(tensor):
        raise TypeError(f"Pages takes NumPy arrays and torch tensors, not {type(tensor).__name__}.")
    if buffers.is_tensor(tensor):
        buffers.check_tensor(tensor)
    if tensor.ndim == 0:
        raise UsageError("A tensor of Pages has no dimensions. Its first must be the block.")
    if not buffers.is_tensor(tensor):
        if tensor.dtype.hasobject:
            raise TypeError("An array of Python objects holds only pointers. Use a numeric dtype.")
        return sys.modules["numpy"].asarray(tensor).view(f"V{tensor.itemsize}")
    if tensor.is_conj() or tensor.is_neg():
        raise UsageError("A tensor of Pages is a conjugate or negative view. Pass the tensor that it was made from.")
    return buffers.as_integers(tensor)


def _layout(tensor: Any) -> _Layout:
    if buffers.is_tensor(tensor):
        address, device, is_writable = tensor.data_ptr(), buffers.device_of(tensor), True
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
    else:
        address, device, is_writable = tensor.ctypes.data, _native.HOST, tensor.flags.writeable
        strides = tensor.strides
    # A dimension of length one has no place in memory, whatever its stride says.
    outer = [(length, stride) for length, stride in zip(tensor.shape[1:], strides[1:], strict=True) if length > 1]
    is_writable = is_writable and not buffers.may_overlap([(len(tensor), strides[0]), *outer], tensor.itemsize)
    run_bytes = tensor.itemsize
    while outer and outer[-1][1] == run_bytes:
        run_bytes *= outer.pop()[0]
    return _Layout(address, device, strides[0], outer, run_bytes, is_writable)


def _runs(layouts: Iterable[_Layout]) -> bytes:
    """The stretches of memory of block zero, as Batch.add_blocks takes them. The host's neighbours are joined."""
    runs, follows = array.array("q"), None
    for address, device, block_stride, outer, size, _ in layouts:
        for offsets in itertools.product(*([step * stride for step in range(length)] for length, stride in outer)):
            start = address + sum(offsets)
            if follows == (start, block_stride, device):
                runs[-3] += size
            else:
                runs.extend((start, size, block_stride, device))
            # CUDA refuses one copy that spans two allocations.
            follows = (start + size, block_stride, device) if device == _native.HOST else None
    return runs.tobytes()


def _gather(tensor: Any, ids: list[int]) -> Any:
    return tensor[ids].contiguous() if buffers.is_tensor(tensor) else tensor.take(ids, axis=0)


def _integers(given: Any) -> list[int]:
    if type(given) is list and set(map(type, given)) <= {int}:
        return given.copy()
    listed = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(listed, Iterable) or isinstance(listed, str | bytes | set | frozenset | dict):
        raise TypeError(f"Block ids are a list, not {type(listed).__name__}. For a single one, write [it].")
    ids = list(listed)
    if wrong := [kind for kind in set(map(type, ids)) if kind is bool or not hasattr(kind, "__index__")]:
        raise TypeError(f"A block id is an integer, not {wrong[0].__name__}. Pass a flat list of them.")
    return list(map(operator.index, ids))
