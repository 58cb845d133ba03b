"""WebDataset tars: pack them, index them, and feed them to training exactly once an epoch."""

import importlib
from typing import TYPE_CHECKING

from tensorway.shards.errors import SampleError, ShardError

if TYPE_CHECKING:
    from tensorway.shards.dataset import Dataset
    from tensorway.shards.loading.datamodule import DataModule
    from tensorway.shards.loading.loader import Loader
    from tensorway.shards.loading.mix import Mix
    from tensorway.shards.loading.sequences import Sequences
    from tensorway.shards.writer import Writer

__all__ = ["DataModule", "Dataset", "Loader", "Mix", "SampleError", "Sequences", "ShardError", "Writer"]
_MODULES = {
    "DataModule": "loading.datamodule",
    "Dataset": "dataset",
    "Loader": "loading.loader",
    "Mix": "loading.mix",
    "Sequences": "loading.sequences",
    "Writer": "writer",
}


def __getattr__(name: str) -> object:
    # Loader imports torch, and DataModule imports Lightning. Packing and reading need neither.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
