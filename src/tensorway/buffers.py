"""Turns the values that native code cannot use as they are into plain buffers, or says what is wrong."""

import ctypes
import re
import sys
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from tensorway import _native
from tensorway.errors import UsageError

if TYPE_CHECKING:
    import torch

# Anything with the buffer protocol, a torch tensor, or a list of those. Python 3.11 has no type for the first.
Value: TypeAlias = Any


class NeedsStaging(Exception):
    """A value lies in a GPU's memory."""


def is_tensor(piece: object) -> "TypeGuard[torch.Tensor]":
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(piece, torch.Tensor)


def adapt(piece: Value, writable: bool) -> object:
    if is_tensor(piece):
        if piece.is_cuda:
            raise NeedsStaging
        return _tensor_buffer(piece, writable)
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


def plain_tensor(tensor: "torch.Tensor", writable: bool) -> "torch.Tensor":
    """A tensor whose memory holds its elements in order: this one, or for a source a copy."""
    import torch

    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError("A sparse, nested or quantized tensor is not one run of bytes. Pass its plain tensors.")
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    if writable:
        raise _not_contiguous()
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _tensor_buffer(tensor: "torch.Tensor", writable: bool) -> object:
    # From now on, ordinary tensors never get this far.
    _native.register_tensor_type(sys.modules["torch"].Tensor)
    if not tensor.is_cpu:
        raise TypeError(f"A tensor is on the device '{tensor.device}'. Move it to the CPU or a CUDA device.")
    tensor = plain_tensor(tensor, writable)
    if tensor.numel() == 0:
        return bytearray()
    try:
        address = tensor.data_ptr() if tensor.untyped_storage().data_ptr() else 0
    except RuntimeError:
        address = 0
    if not address:
        raise TypeError(f"This {type(tensor).__name__} has no memory of its own. Pass a plain tensor.")
    buffer: Any = (ctypes.c_char * tensor.nbytes).from_address(address)
    buffer.owner = tensor
    return buffer


def _not_contiguous() -> UsageError:
    return UsageError(
        "A destination is not contiguous, or is a conjugate view. "
        "Read into a contiguous one, or pass a list of its contiguous pieces."
    )
