"""Paged values, for the peers that have no call that takes pieces. NumPy joins and splits them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorway.bench.cache import Paged


def joined(values: list[memoryview] | Paged) -> Sequence[memoryview]:
    if isinstance(values, Paged):
        return [values.array[:, block].ravel().data for block in values.ids]
    return values


def fill(destinations: list[memoryview] | Paged, values: Iterable[Any]) -> None:
    if isinstance(destinations, Paged):
        array = destinations.array
        for block, value in zip(destinations.ids, values, strict=True):
            array[:, block] = np.frombuffer(value, np.uint8).reshape(len(array), -1)
    else:
        for destination, value in zip(destinations, values, strict=True):
            destination[:] = value


def listed(values: list[memoryview] | Paged) -> Iterable[Iterable[Any]]:
    """Each value's pieces, for a scattering system call."""
    return (values.array[:, block] for block in values.ids) if isinstance(values, Paged) else zip(values)
