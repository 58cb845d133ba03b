"""Buffers for callers that hand over bare addresses, which may be of host or CUDA memory."""

import ctypes
import functools
from types import SimpleNamespace
from typing import TYPE_CHECKING

from tensorway import _native
from tensorway.errors import MissingExtraError, UsageError

if TYPE_CHECKING:
    import torch

# From cuda.h: CU_POINTER_ATTRIBUTE_MEMORY_TYPE and _DEVICE_ORDINAL, and CU_MEMORYTYPE_DEVICE.
_ATTRIBUTES = (ctypes.c_int * 2)(2, 9)
_DEVICE_MEMORY = 2


def at_address(address: int, nbytes: int) -> object:
    """Something that put and get_into accept. The caller keeps the memory alive."""
    if nbytes == 0:
        return bytearray()
    if not (0 < address < 1 << 64 and 0 < nbytes < 1 << 63):
        raise UsageError(f"{nbytes} bytes at the address {address:#x} are not a range of memory.")
    device = cuda_device_of(address)
    return _native.view_address(address, nbytes) if device is None else cuda_tensor(address, nbytes, device)


def cuda_tensor(address: int, nbytes: int, device: int) -> "torch.Tensor":
    try:
        import torch
    except ImportError:
        raise MissingExtraError("A CUDA address", "torch") from None
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{device}")


def cuda_device_of(address: int) -> int | None:
    driver = _driver()
    if driver is None:
        return None
    kind, device = ctypes.c_uint(), ctypes.c_int()
    answers = (ctypes.c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(device))
    # It fails if CUDA has not been initialised in this process, and then there is no device memory.
    failed = driver.cuPointerGetAttributes(2, _ATTRIBUTES, answers, ctypes.c_uint64(address))
    return device.value if not failed and kind.value == _DEVICE_MEMORY else None


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
