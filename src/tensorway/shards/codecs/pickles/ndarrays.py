"""NumPy's arrays, scalars and types, rebuilt from checked parts.

NumPy's own __setstate__ methods trust their input: a pickle that held a real dtype could make bytes pass for pointers.
"""

import functools
import math
import pickle
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorway.shards.codecs.arrays import Array
from tensorway.shards.codecs.pickles.standins import Global, StandIn, refuse


class _Dtype(StandIn):
    __slots__ = ("dtype",)

    def __init__(self, code: str, align: object = False, copy: object = True) -> None:
        self.dtype = _simple_dtype(code)

    def __setstate__(self, state: Any) -> None:
        _, order, subarray, names, fields, size = state[:6]
        if subarray is not None:
            self.dtype = np.dtype((_real(subarray[0]), subarray[1]))
        elif names is not None:
            formats, offsets = [_real(fields[name][0]) for name in names], [fields[name][1] for name in names]
            self.dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
        elif self.dtype.kind in "mM":
            unit, count = state[8][1][:2]
            self.dtype = np.dtype(f"{order}{self.dtype.kind}8" + f"[{count:d}{unit.decode()}]" * (unit != b"generic"))
        elif order == ">":
            self.dtype = self.dtype.newbyteorder(">")
        if self.dtype.hasobject and self.dtype.kind != "O":
            refuse("a structured NumPy array with Python objects in it")

    def resolve(self, resolve: Callable[[Any], Any]) -> Any:
        return self.dtype


class _Array(StandIn):
    __slots__ = ("array", "objects")

    def __init__(self, kind: object, shape: object, code: object) -> None:
        self.array: Array = np.empty(0)
        self.objects: list[Any] = []

    def __setstate__(self, state: Any) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        if not _real(dtype).hasobject:
            self.array, self.objects = _from_bytes(data, dtype, shape, "F" if is_fortran else "C"), []
        elif type(data) is list and len(data) == _count(shape):
            self.array, self.objects = np.empty(shape, object), list(data)
        else:
            raise pickle.UnpicklingError("an array's shape does not fit its items")

    def resolve(self, resolve: Callable[[Any], Any]) -> Any:
        for number, item in enumerate(self.objects):
            self.array.reshape(-1)[number] = resolve(item)
        return self.array


@functools.lru_cache(maxsize=256)
def _simple_dtype(code: str) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufcmMOSUV][0-9]{1,9}", code):
        refuse(f"the NumPy type {code!r:.50}")
    return np.dtype("O" if code[0] == "O" else code)


def _real(dtype: object) -> np.dtype[Any]:
    if type(dtype) is not _Dtype:
        raise pickle.UnpicklingError("an array has no valid type")
    return dtype.dtype


def _count(shape: Any) -> int:
    if type(shape) is not tuple or not all(type(length) is int and length >= 0 for length in shape):
        raise pickle.UnpicklingError("an array has no valid shape")
    return int(math.prod(shape))


def _from_bytes(data: Any, dtype: object, shape: Any, order: Any) -> Array:
    real = _real(dtype)
    if real.hasobject or memoryview(data).nbytes != _count(shape) * real.itemsize:
        raise pickle.UnpicklingError("an array's shape and type do not fit its bytes")
    # A copy, since the pickle may still hold the buffer, and could resize it.
    return np.ndarray(shape, real, data, 0, None, order).copy("K")


def _from_buffer(data: Any, dtype: object, shape: Any, order: str, axes: Any = None) -> _Array:
    """How protocol 5 spells an array."""
    result = _Array(None, None, None)
    result.array = _from_bytes(data, dtype, shape, "C" if order == "K" else order)
    if order == "K" and axes is not None:
        result.array = result.array.transpose(axes)
    return result


def _scalar(dtype: object, data: bytes) -> Any:
    real = _real(dtype)
    return real.type() if not real.itemsize and real.kind in "SU" else _from_bytes(data, dtype, (), "C")[()]


_SCALAR_TYPES = {kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_)}
GLOBALS = {
    ("numpy", "ndarray"): Global(None),
    ("numpy", "dtype"): Global(_Dtype),
    **{("numpy", kind.__name__): Global(None, kind) for kind in _SCALAR_TYPES},
    **{(f"numpy.{core}.multiarray", "_reconstruct"): Global(_Array) for core in ("core", "_core")},
    **{(f"numpy.{core}.multiarray", "scalar"): Global(_scalar) for core in ("core", "_core")},
    **{(f"numpy.{core}.numeric", "_frombuffer"): Global(_from_buffer) for core in ("core", "_core")},
}
