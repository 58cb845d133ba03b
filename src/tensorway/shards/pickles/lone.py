"""Pickles that hold one contiguous tensor and nothing else, read by their known form with no unpickler.

Whatever differs from that form gives None, and is left to the unpickler.
"""

import functools
import math
import pickle
import re
from typing import NamedTuple

import numpy as np

from tensorway.shards import arrays
from tensorway.shards.pickles.tensors import SAVED_STORAGE, STORAGE_TYPES_BY_BYTES

import torch  # isort: skip  (After tensors, which names the extra if torch is missing.)

_BEFORE = re.compile(
    rb"\x80[\x04\x05]\x95(?P<frame>.{8})\x8c\x0ctorch\._utils\x94\x8c\x12_rebuild_tensor_v2\x94\x93\x94"
    rb"\(\x8c\x0dtorch\.storage\x94\x8c\x10_load_from_bytes\x94\x93\x94(?P<size>B....|C.)" + SAVED_STORAGE.pattern,
    re.DOTALL,
)
# The shape and the strides are spelled with the opcodes of integers and tuples alone.
_AFTER = re.compile(
    rb"(?:\x95(?P<frame>.{8}))?\x94\x85\x94R\x94K\0(?P<view>(?:K.|M..|J....|[()t\x85-\x87\x94]){2,80})"
    rb"\x89\x8c\x0bcollections\x94\x8c\x0bOrderedDict\x94\x93\x94\)R\x94t\x94R\x94\.",
    re.DOTALL,
)
_MAX_AFTER_BYTES = 512


class _Form(NamedTuple):
    before: re.Match[bytes]
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def load(data: bytes) -> torch.Tensor | None:
    if not (form := _form(data)):
        return None
    tensor = torch.frombuffer(bytearray(memoryview(data)[form.before.end() : form.stop]), dtype=form.dtype)
    return tensor if len(form.shape) == 1 else tensor.view(form.shape)


def stack(column: list[bytes]) -> torch.Tensor | None:
    if not (form := _form(column[0])) or (rows := arrays.as_rows(column)) is None:
        return None
    start = form.before.end()
    differs = rows[:, :start] != rows[0, :start]
    # torch names a storage by its address, which means nothing here.
    for key in (slice(*form.before.span(name)) for name in ("key", "listed")):
        differs[:, key] = rows[:, key] - np.uint8(ord("0")) > 9
    if differs.any() or (rows[:, form.stop :] != rows[0, form.stop :]).any():
        return None
    return torch.frombuffer(rows[:, start : form.stop].copy(), dtype=form.dtype).view(len(column), *form.shape)


def _form(data: bytes) -> _Form | None:
    if not (before := _BEFORE.match(data)) or not (dtype := STORAGE_TYPES_BY_BYTES.get(before["type"])):
        return None
    count = int.from_bytes(before["count"], "little")
    stop = before.end() + count * dtype.itemsize
    if stop != before.end("size") + int.from_bytes(before["size"][1:], "little") or len(data) > stop + _MAX_AFTER_BYTES:
        return None
    # A large storage stands between two frames, and a small one inside the only one.
    framed = before.start("size") if data.startswith(pickle.FRAME, stop) else len(data)
    if framed != before.end("frame") + int.from_bytes(before["frame"], "little"):
        return None
    shape = _shape(data[stop:], count)
    return None if shape is None else _Form(before, stop, dtype, shape)


@functools.lru_cache(maxsize=4096)
def _shape(rest: bytes, count: int) -> tuple[int, ...] | None:
    """That of a view that covers `count` items in order."""
    after = _AFTER.fullmatch(rest)
    if not after or (after["frame"] and int.from_bytes(after["frame"], "little") != len(rest) - after.end("frame")):
        return None
    try:
        # Nothing but integers and tuples can come of this. The None stays first only if its marks are balanced.
        first, (shape, strides) = pickle.loads(b"(N(" + after["view"] + b"tt.")
    except (pickle.UnpicklingError, TypeError, ValueError):
        return None
    if first is not None or type(shape) is not tuple or not all(type(each) is int and each > 0 for each in shape):
        return None
    in_order = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return shape if math.prod(shape) == count and strides == in_order else None
