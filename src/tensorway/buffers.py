"""Turns the values that native code cannot use as they are into plain buffers, or says what is wrong."""

import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from tensorway import _native
from tensorway.errors import UsageError

if TYPE_CHECKING:
    import torch

# Anything with the buffer protocol, a torch tensor, or a list of those. Python 3.11 has no type for the first.
Value: TypeAlias = Any


def is_tensor(piece: object) -> "TypeGuard[torch.Tensor]":
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(piece, torch.Tensor)


def adapt(piece: Value, writable: bool) -> object:
    """A plain buffer; or for a tensor its address, size and device, and what keeps those alive."""
    if is_tensor(piece):
        return _tensor_place(piece, writable)
    role = "A destination" if writable else "A value"
    try:
        view: memoryview | None = memoryview(piece)
    except TypeError:
        remedy = "Encode it first." if isinstance(piece, str) and not writable else "Nothing is pickled."
        raise TypeError(
            f"{role} is a buffer (such as bytes or a NumPy array), a torch tensor, or a flat list of those, "
            f"not {type(piece).__name__}. {remedy}"
        ) from None
    except (ValueError, BufferError) as error:
        if not hasattr(piece, "dtype"):
            raise UsageError(f"{role} gives no buffer ({error}). Pass one that is still open.") from None
        # NumPy has no buffer format for some dtypes, such as dates and bfloat16.
        view = None if piece.dtype.hasobject else memoryview(piece.view(f"V{piece.itemsize}"))
    if view is None or "O" in re.sub(":[^:]*:", "", view.format):
        raise TypeError(f"{role} is an array of Python objects, which holds only pointers. Use a numeric dtype.")
    if not writable:
        return view.tobytes()
    if view.readonly:
        raise UsageError(
            f"A destination ({type(piece).__name__}) is read-only. Pass a bytearray, a writable array or a tensor."
        )
    raise _not_contiguous()


def check_tensor(tensor: "torch.Tensor") -> None:
    """Refuses one whose elements cannot be reached through its address and strides."""
    if tensor.layout != sys.modules["torch"].strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError("A sparse, nested or quantized tensor is not one run of bytes. Pass its plain tensors.")
    if not tensor.is_cpu and not tensor.is_cuda:
        raise TypeError(f"A tensor is on the device '{tensor.device}'. Move it to the CPU or a CUDA device.")
    try:
        has_memory = tensor.numel() == 0 or (tensor.untyped_storage().data_ptr() and tensor.data_ptr())
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise TypeError(f"This {type(tensor).__name__} has no memory of its own. Pass a plain tensor.")


def device_of(tensor: "torch.Tensor") -> int:
    return tensor.get_device() if tensor.is_cuda else _native.HOST


def as_integers(tensor: "torch.Tensor") -> "torch.Tensor":
    """Copies of integers keep every bit, which those of booleans and NaNs need not."""
    import torch

    plain = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.itemsize, tensor.dtype)
    return tensor.detach().resolve_conj().resolve_neg().view(plain)


def may_overlap(dimensions: Iterable[tuple[int, int]], itemsize: int) -> bool:
    """Whether a stride falls short of what the smaller ones reach, as after expand() or unfold()."""
    reach = itemsize
    for stride, length in sorted((abs(stride), length) for length, stride in dimensions if length > 1):
        if stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def _tensor_place(tensor: "torch.Tensor", writable: bool) -> tuple[int, int, int, object]:
    # From now on, ordinary tensors never get this far.
    _native.register_tensor_type(sys.modules["torch"].Tensor)
    check_tensor(tensor)
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        if writable:
            raise _not_contiguous()
        tensor = as_integers(tensor).contiguous()
    return tensor.data_ptr(), tensor.nbytes, device_of(tensor), tensor


def _not_contiguous() -> UsageError:
    return UsageError(
        "A destination is not contiguous, or is a conjugate view. "
        "Read into a contiguous one, pass a list of its contiguous pieces, or describe it with tensorway.Pages."
    )
