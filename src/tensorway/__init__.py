"""Tensorway keeps and moves the bytes that ML jobs wait for."""

import importlib
from typing import TYPE_CHECKING

from tensorway.errors import (
    AuthenticationError,
    MissingExtraError,
    NodeError,
    ProtocolError,
    TensorwayError,
    UnavailableError,
    UsageError,
    VersionError,
)
from tensorway.settings import VERSION as __version__

__all__ = [
    "AuthenticationError",
    "Cache",
    "LocalNode",
    "MissingExtraError",
    "NodeError",
    "Pages",
    "ProtocolError",
    "RayNodes",
    "Results",
    "Status",
    "TensorwayError",
    "UnavailableError",
    "UsageError",
    "VersionError",
    "__version__",
    "chain_keys",
    "connect",
    "local_node",
    "ray_nodes",
]

# Each part is imported on first use, so that a command or a program pays only for its own.
_PACKAGES = ("aio", "compat", "runs", "shards", "sync", "ucx", "weights")
_HOMES = {
    "Cache": "cache.client",
    "connect": "cache.client",
    "chain_keys": "cache.chains",
    "Results": "cache.client",
    "Status": "cache.client",
    "Pages": "pages",
    "LocalNode": "node.local",
    "local_node": "node.local",
    "RayNodes": "node.on_ray",
    "ray_nodes": "node.on_ray",
}

if TYPE_CHECKING:
    from tensorway.cache.chains import chain_keys
    from tensorway.cache.client import Cache, connect
    from tensorway.cache.client.results import Results, Status
    from tensorway.node.local import LocalNode, local_node
    from tensorway.node.on_ray import RayNodes, ray_nodes
    from tensorway.pages import Pages
else:

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
