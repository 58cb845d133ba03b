"""What a loader needs of its data, be that a Dataset or something made of datasets."""

import abc
import operator
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np

from tensorway.shards.dataset import Columns, Dataset, Sample
from tensorway.shards.format.index import Numbers
from tensorway.shards.loading.shuffle import Order
from tensorway.shards.storage.reader import LARGE_READ_BYTES, LEAST_SAMPLE_BYTES, grouped, read_ahead
from tensorway.units import MIB

# More than a Dataset reads at once, since locating the samples of a Mix or of Sequences costs more.
_LOCAL_READ_BYTES = 2 * MIB


class Source(abc.ABC):
    """An endless series of draws, `count` to an epoch, each of which gives the number of a stored sample.

    What `read` gives is undecoded where that saves work, can be pickled, and has those numbers as `samples`.
    """

    count: int
    # How many numbers there are. That is `count`, except in a Mix and in what is made of one.
    stored: int
    # Whether every epoch has the same samples.
    repeats = True
    # The sources that a Mix draws from.
    parts: Sequence["Source"] = ()
    fingerprint: str
    # The mean sizes of a sample, and of a row group of Parquet. A window's order depends on them.
    sample_bytes: int
    block_bytes = 0
    is_remote: bool
    index_folder: Path

    def draw(self, draws: Numbers, order: Order | None) -> Numbers:
        return order.samples(draws, self.count, self.sample_bytes, self.block_bytes) if order else draws % self.count

    def dealt_before(self, draws: Numbers) -> list[Numbers]:
        """For each of `parts`, how many of the draws before these fell to it."""
        return []

    @abc.abstractmethod
    def read(self, batches: list[Numbers]) -> list[Any]:
        """All in one go, so that neighbours share a request. No batch is empty."""

    @abc.abstractmethod
    def samples(self, raw: Any) -> list[Sample]: ...

    @abc.abstractmethod
    def describe(self, raw: Any, position: int) -> str: ...

    def columns(self, raw: Any) -> Columns | None:
        """The values by name, each as a list or stacked, where that is quicker than `samples`."""
        return None

    def npy_members(self, raw: Any, name: str) -> list[bytes] | None:
        """One field of each sample undecoded, if it is a .npy file in all."""
        return None

    def has_own_decoder(self, name: str) -> bool:
        """Whether the user's code makes that field, which `fingerprint` then does not cover."""
        return False

    def stream(self, batches: Iterable[Numbers]) -> Generator[Any, None, None]:
        size = LARGE_READ_BYTES if self.is_remote else _LOCAL_READ_BYTES
        groups = grouped(batches, size // max(self.sample_bytes, LEAST_SAMPLE_BYTES))
        return read_ahead(self.read, groups) if self.is_remote else (raw for each in groups for raw in self.read(each))

    def split(self, numbers: Numbers | range) -> Iterator[Numbers]:
        """The unshuffled samples of these draws, in batches of a bounded size."""
        size = max(LARGE_READ_BYTES // max(self.sample_bytes, LEAST_SAMPLE_BYTES), 1)
        return (self.draw(np.asarray(numbers[at : at + size]), None) for at in range(0, len(numbers), size))


class _Shards(Source):
    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._reader = dataset, dataset._reader
        self.count = self.stored = len(dataset)
        self.fingerprint, self.index_folder = dataset._fingerprint, dataset._index_dir
        self.sample_bytes, self.is_remote = self._reader.sample_bytes, self._reader.is_remote
        self.block_bytes = self._reader.block_bytes

    def read(self, batches: list[Numbers]) -> list[Any]:
        return self._reader.read_many(batches)

    def stream(self, batches: Iterable[Numbers]) -> Generator[Any, None, None]:
        return self._reader.stream(batches)

    def samples(self, raw: Any) -> list[Sample]:
        return self._dataset._samples(raw)

    def columns(self, raw: Any) -> Columns | None:
        return self._dataset._columns(raw, may_stack=True)

    def describe(self, raw: Any, position: int) -> str:
        return self._reader.describe(raw, position)

    def npy_members(self, raw: Any, name: str) -> list[bytes] | None:
        layout = self._dataset._layout(raw) or ()
        if name.rpartition(".")[2] != "npy" or name not in layout or self.has_own_decoder(name):
            return None
        return list(raw.fields[layout.index(name) :: len(layout)])

    def has_own_decoder(self, name: str) -> bool:
        return self._dataset._decoders.has_own_for(name)


class View:
    """A source as users index it: its first epoch, unshuffled."""

    _source: Source

    def __len__(self) -> int:
        return self._source.count

    def __getitem__(self, number: SupportsIndex) -> Sample:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[SupportsIndex]) -> list[Sample]:
        """Several samples in one read. torch's DataLoader uses this."""
        if not (wanted := list(map(operator.index, numbers))):
            return []
        if outside := [number for number in wanted if not -len(self) <= number < len(self)]:
            raise IndexError(f"There is no sample {outside[0]} among {len(self):,}.")
        [raw] = self._source.read([self._source.draw(np.array(wanted) % len(self), None)])
        return self._source.samples(raw)

    def __iter__(self) -> Iterator[Sample]:
        for raw in self._source.stream(self._source.split(range(len(self)))):
            yield from self._source.samples(raw)

    def __repr__(self) -> str:
        return f"<tensorway.shards.{type(self).__name__} of {len(self):,} samples>"


Data = Dataset | View


def source_of(data: Data, name: str) -> Source:
    if not isinstance(data, Data):
        kind = type(data).__name__
        raise TypeError(f"{name} is a tensorway.shards.Dataset, Sequences or Mix, not {kind}. Pass Dataset(source).")
    return _Shards(data) if isinstance(data, Dataset) else data._source
