"""Cuts tensors into chunks, the units that are stored and compared, and names their contents."""

import hashlib
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorway import _native
from tensorway.units import MIB

CHUNK_BYTES = 4 * MIB

Bytes: TypeAlias = NDArray[np.uint8]
Checksum: TypeAlias = bytes

_LANES = struct.Struct("<2Q")


class Spec(msgspec.Struct, frozen=True, array_like=True):
    """A whole tensor, apart from its bytes."""

    name: str
    dtype: str
    itemsize: int
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def whole(self) -> "Chunk":
        return Chunk(self, (0,) * len(self.shape), self.shape)


class Chunk(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """A box within a tensor. Its bytes are its elements in row-major order."""

    spec: Spec
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.spec.itemsize

    def split(self, axis: int = 0) -> Iterator["Chunk"]:
        """Into boxes of at most CHUNK_BYTES, and none that is empty."""
        if self.nbytes <= CHUNK_BYTES:
            yield from [self] if self.nbytes else []
            return
        length = self.shape[axis]
        step = max(1, CHUNK_BYTES // (self.nbytes // length))
        for offset in range(0, length, step):
            start = (*self.start[:axis], self.start[axis] + offset, *self.start[axis + 1 :])
            shape = (*self.shape[:axis], min(step, length - offset), *self.shape[axis + 1 :])
            yield from Chunk(self.spec, start, shape).split(axis + 1)

    def overlap(self, other: "Chunk") -> "Chunk":
        """The part of this box that lies in the other, which may be empty."""
        start = tuple(map(max, self.start, other.start))
        ends = (min(a + b, c + d) for a, b, c, d in zip(self.start, self.shape, other.start, other.shape, strict=True))
        return Chunk(self.spec, start, tuple(max(0, end - at) for at, end in zip(start, ends, strict=True)))

    def within(self, outer: "Chunk") -> tuple[slice, ...]:
        """This box's place in an array that holds `outer`."""
        return tuple(
            slice(at - base, at - base + size)
            for at, base, size in zip(self.start, outer.start, self.shape, strict=True)
        )

    def checksum(self, data: Bytes) -> Checksum:
        """The checksums of boxes that tile a tensor add up to the same value, whichever boxes they are."""
        sizes = self.spec.shape
        strides = [math.prod(sizes[axis + 1 :]) * self.spec.itemsize for axis in range(len(sizes))]
        positions = np.array([sum(at * stride for at, stride in zip(self.start, strides, strict=True))], np.uint64)
        # Each step along an axis before the last that is cut begins another run of the tensor's bytes.
        last_cut = max((axis for axis, size in enumerate(sizes) if self.shape[axis] < size), default=0)
        for size, stride in zip(self.shape[:last_cut], strides, strict=False):
            positions = np.add.outer(positions, np.arange(0, size * stride, stride, dtype=np.uint64)).ravel()
        return _LANES.pack(*_native.tensor_checksum(data, positions))


def add_up(checksums: Iterable[Checksum]) -> Checksum:
    return bytes(np.frombuffer(b"".join(checksums), "<u8").reshape(-1, 2).sum(0, dtype="<u8"))


def digest(checksums: Mapping[Spec, Checksum]) -> str:
    """Names a set of whole tensors."""
    described = sorted((spec.name, spec.dtype, spec.shape, checksum.hex()) for spec, checksum in checksums.items())
    return hashlib.sha256(msgspec.json.encode(described)).hexdigest()
