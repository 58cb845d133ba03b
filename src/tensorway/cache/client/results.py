"""What a call did with each of its keys."""

import enum
from collections.abc import Iterator, Sequence
from typing import NoReturn, overload


class Status(enum.Enum):
    """Only OK is truthy."""

    OK = 0
    MISS = 1
    SIZE_MISMATCH = 2
    NO_SPACE = 3
    UNAVAILABLE = 4

    def __bool__(self) -> bool:
        return self is Status.OK

    def __repr__(self) -> str:
        return f"Status.{self.name}"


_BY_CODE = tuple(Status)


class Results(Sequence[Status]):
    """One Status for each key, in order."""

    __slots__ = ("_codes", "_sizes")

    def __init__(self, codes: bytes, sizes: bytes) -> None:
        self._codes = codes
        self._sizes = sizes

    @property
    def ok(self) -> bool:
        """Whether every key is OK."""
        return not self._codes.lstrip(b"\0")

    @property
    def sizes(self) -> list[int]:
        """The size in bytes of each stored value, for OK and SIZE_MISMATCH. It is 0 otherwise, and for delete."""
        return memoryview(self._sizes).cast("Q").tolist()

    def __len__(self) -> int:
        return len(self._codes)

    @overload
    def __getitem__(self, index: int) -> Status: ...
    @overload
    def __getitem__(self, index: slice) -> "Results": ...
    def __getitem__(self, index: int | slice) -> "Status | Results":
        if isinstance(index, slice):
            return Results(self._codes[index], memoryview(self._sizes).cast("Q")[index].tobytes())
        return _BY_CODE[self._codes[index]]

    def __iter__(self) -> Iterator[Status]:
        return iter([_BY_CODE[code] for code in self._codes])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Results | list | tuple):
            return NotImplemented
        return list(self) == list(other)

    def __bool__(self) -> NoReturn:
        raise TypeError("Results has a status for each key, and no truth value. Use .ok, any() or all().")

    def __repr__(self) -> str:
        names = [status.name for status in self[:16]]
        if len(self) > len(names):
            names.append(f"and {len(self) - len(names)} more")
        return f"Results({', '.join(names)})"
