"""WebDataset tars: pack them, index them, and feed them to training exactly once an epoch."""

import importlib
from typing import TYPE_CHECKING

from tensorway.shards.errors import SampleError, ShardError

if TYPE_CHECKING:
    from tensorway.shards.datamodule import DataModule
    from tensorway.shards.dataset import Dataset
    from tensorway.shards.loader import Loader
    from tensorway.shards.writer import Writer

__all__ = ["DataModule", "Dataset", "Loader", "SampleError", "ShardError", "Writer"]


def __getattr__(name: str) -> object:
    # Loader imports torch, and DataModule imports Lightning. Packing and reading need neither.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)


def __dir__() -> list[str]:
    return __all__
