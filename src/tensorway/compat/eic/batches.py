"""The keys and memory that go into one call, and the values that come out."""

from collections.abc import Iterator
from operator import index


class StringVector(list[str]):
    """The keys of one call."""

    __slots__ = ()


class IOBuffers:
    """Ranges of host or CUDA memory, one per key. The caller keeps them alive until the call returns."""

    __slots__ = ("_ranges",)

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []

    def append(self, address: int, nbytes: int, registered: bool = False) -> None:
        self._ranges.append((index(address), index(nbytes)))

    def __len__(self) -> int:
        return len(self._ranges)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._ranges)


class Value:
    """What `mget` returns for one key when it is given no buffers."""

    # Not a subclass of bytes, whose constructor would copy the value again.
    __slots__ = ("_data",)

    def __init__(self, data: bytes) -> None:
        self._data = data

    def encode(self) -> bytes:
        return self._data

    def __len__(self) -> int:
        return len(self._data)
