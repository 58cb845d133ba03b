"""From samples' bytes to a batch: decode, transform, collate."""

import copy
import datetime
import decimal
import uuid
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from tensorway.shards.dataset import Columns, Sample
from tensorway.shards.errors import SampleError, describe
from tensorway.shards.loading.source import Source

Transform = Callable[[Sample], Any]
Collate = Callable[[list[Any]], Any]

# Parquet's columns give these.
_WITHOUT_TENSOR = datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID


class BatchMaker:
    def __init__(self, source: Source, transform: Transform | None, collate: Collate | None) -> None:
        for name, function in (("transform", transform), ("collate_fn", collate)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} is a function, not {type(function).__name__}.")
        self.source, self._transform, self._collate = source, transform, collate

    def make(self, raw: Any, at_work: MutableSequence[int] | None = None) -> Any:
        """`at_work[0]` follows the sample being transformed, for whoever outlives this process."""
        if not self._transform and not self._collate and (columns := self.source.columns(raw)):
            return self._collated(raw, _collate_columns, columns)
        samples: list[Any] = self.source.samples(raw)
        if transform := self._transform:
            for position, number in enumerate(raw.samples.tolist()):
                if at_work is not None:
                    at_work[0] = number
                try:
                    samples[position] = transform(samples[position])
                except Exception as error:
                    sample = self.source.describe(raw, position)
                    raise SampleError(f"The transform failed on the {sample}: {describe(error)}") from error
        return self._collated(raw, self._collate or _collate, samples)

    def _collated(self, raw: Any, collate: Callable[[Any], Any], values: Any) -> Any:
        try:
            return collate(values)
        except Exception as error:
            remedy = "" if self._collate else " For samples that differ, pass a collate_fn, such as list."
            position = error.position if isinstance(error, _Misfit) else 0
            sample = self.source.describe(raw, position)
            cause = str(error) if isinstance(error, _Misfit) else describe(error)
            raise SampleError(f"Cannot collate the batch with the {sample}: {cause}{remedy}") from error


class _Misfit(Exception):
    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def _collate_columns(columns: Columns) -> dict[str, Any]:
    """A column may be stacked already."""
    collated = {name: _collate(each, repr(name)) if type(each) is list else each for name, each in columns.items()}
    return {name: torch.from_numpy(each) if type(each) is np.ndarray else each for name, each in collated.items()}


def _collate(column: Sequence[Any], path: str = "") -> Any:
    """What torch's default_collate gives, except where that depends on which sample happens to come first.

    torch would drop whatever the first lacks, round floats to 32 bits after an integer, and take None only after text.
    """
    first = column[0]
    if isinstance(first, str | bytes):
        return column
    kinds = set(map(type, column))
    if kinds == {int}:
        try:
            return torch.from_numpy(np.array(column, np.int64))
        except OverflowError:  # such as a 64-bit hash
            return column
    if float in kinds and kinds <= {float, int, bool}:
        return torch.from_numpy(np.array(column, np.float64))
    if type(None) in kinds or isinstance(first, _WITHOUT_TENSOR):
        return column
    if kinds == {np.ndarray} and first.dtype.kind in "biufc" and first.dtype.isnative:
        if all(each.shape == first.shape and each.dtype == first.dtype for each in column):
            return torch.from_numpy(np.array(column, order="C"))
    elif isinstance(first, Mapping):
        _check_alike(column, path, lambda each: isinstance(each, Mapping) and each.keys() == first.keys())
        fields: Any = copy.copy(first) if isinstance(first, MutableMapping) else {}
        for name in first:
            fields[name] = _collate([each[name] for each in column], f"{path}[{name!r}]" if path else repr(name))
        return fields
    elif isinstance(first, Sequence):
        _check_alike(column, path, lambda each: _form(each) == _form(first))
        items = [_collate(each, f"{path}[{number}]") for number, each in enumerate(zip(*column, strict=True))]
        return getattr(first, "_make", list)(items)
    try:
        return default_collate(list(column))
    except (RuntimeError, TypeError):
        _check_alike(column, path, lambda each: _form(each) == _form(first))
        raise


def _check_alike(column: Sequence[Any], path: str, fits: Callable[[Any], bool]) -> None:
    for position, value in enumerate(column):
        if not fits(value):
            where = path and f" at {path}"
            raise _Misfit(
                position, f"it has {_form(value)}{where}, and the batch's first sample has {_form(column[0])}."
            )


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return str(list(value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return f"{len(value)} items"
    return f"the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a value of type {type(value).__name__}"
