"""Versions of a model's tensors, on the cache. After the first, only the elements that changed cross between hosts."""

import importlib.util
from typing import TYPE_CHECKING

from tensorway.errors import MissingExtraError
from tensorway.weights.errors import WeightsError
from tensorway.weights.manifest import Version

__all__ = ["Publisher", "Subscriber", "Version", "WeightsError"]

if TYPE_CHECKING:
    from tensorway.weights.publisher import Publisher
    from tensorway.weights.subscriber import Subscriber
else:
    # On first use, so that listing and removing need no torch.
    def __getattr__(name: str) -> object:
        if name not in ("Publisher", "Subscriber"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if not importlib.util.find_spec("torch"):
            raise MissingExtraError("Publishing and loading weights", "weights")
        return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
