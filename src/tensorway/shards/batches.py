"""From samples' bytes to a batch: decode, transform, collate."""

from collections.abc import Callable, MutableSequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from tensorway.shards.dataset import Columns, Dataset, Sample
from tensorway.shards.errors import SampleError, describe
from tensorway.shards.reader import Raw

Transform = Callable[[Sample], Any]
Collate = Callable[[list[Any]], Any]


class BatchMaker:
    def __init__(self, dataset: Dataset, transform: Transform | None, collate: Collate | None) -> None:
        for name, function in (("transform", transform), ("collate_fn", collate)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} is a function, not {type(function).__name__}.")
        self.reader = dataset._reader
        self._dataset, self._transform, self._collate = dataset, transform, collate

    def make(self, raw: Raw, at_work: MutableSequence[int] | None = None) -> Any:
        """`at_work[0]` follows the sample being transformed, for whoever outlives this process."""
        if not self._transform and not self._collate and (columns := self._dataset._columns(raw, may_stack=True)):
            return self._collated(raw, _collate_columns, columns)
        samples: list[Any] = self._dataset._samples(raw)
        if transform := self._transform:
            for position, number in enumerate(raw.samples.tolist()):
                if at_work is not None:
                    at_work[0] = number
                try:
                    samples[position] = transform(samples[position])
                except Exception as error:
                    sample = self.reader.describe(raw, position)
                    raise SampleError(f"The transform failed on the {sample}: {describe(error)}") from error
        return self._collated(raw, self._collate or _collate_samples, samples)

    def _collated(self, raw: Raw, collate: Callable[[Any], Any], values: Any) -> Any:
        try:
            return collate(values)
        except Exception as error:
            remedy = "" if self._collate else " For samples that differ, pass a collate_fn, such as list."
            position = error.position if isinstance(error, _Misfit) else 0
            sample = self.reader.describe(raw, position)
            cause = str(error) if isinstance(error, _Misfit) else describe(error)
            raise SampleError(f"Cannot collate the batch with the {sample}: {cause}{remedy}") from error


class _Misfit(Exception):
    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def _collate_samples(samples: list[Any]) -> Any:
    if type(samples[0]) is not dict:
        return _collate_column(samples)
    names = samples[0].keys()
    # torch would drop, without a word, whatever the first sample lacks.
    for position, sample in enumerate(samples):
        if not isinstance(sample, dict) or sample.keys() != names:
            found = list(sample) if isinstance(sample, dict) else type(sample).__name__
            raise _Misfit(position, f"it has {found}, and the batch's first sample has {list(names)}.")
    return _collate_columns({name: [sample[name] for sample in samples] for name in names})


def _collate_columns(columns: Columns) -> dict[str, Any]:
    return {name: _collate_column(column) for name, column in columns.items()}


def _collate_column(column: Any) -> Any:
    """What torch's default_collate gives, with quicker ways for the usual cases. It may be stacked already."""
    if type(column) is not list:
        return torch.from_numpy(column) if type(column) is np.ndarray else column
    first = column[0]
    if isinstance(first, str | bytes):
        return column
    if type(first) is int and (numbers := np.array(column)).dtype == np.int64:
        return torch.from_numpy(numbers)
    if type(first) is np.ndarray and first.dtype.kind in "biufc" and first.dtype.isnative:
        alike = (
            type(each) is np.ndarray and each.shape == first.shape and each.dtype == first.dtype for each in column
        )
        if all(alike):
            return torch.from_numpy(np.array(column, order="C"))
    try:
        return default_collate(column)
    except RuntimeError:
        shapes = [tuple(getattr(each, "shape", ())) for each in column]
        for position, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise _Misfit(position, f"it has the shape {shape} where the first sample has {shapes[0]}.") from None
        raise
