"""Tensorway keeps and moves the bytes that ML jobs wait for."""

from tensorway.cache.client import Cache, connect
from tensorway.cache.results import Results, Status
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
from tensorway.node.local import LocalNode, local_node
from tensorway.settings import VERSION as __version__

__all__ = [
    "AuthenticationError",
    "Cache",
    "LocalNode",
    "MissingExtraError",
    "NodeError",
    "ProtocolError",
    "Results",
    "Status",
    "TensorwayError",
    "UnavailableError",
    "UsageError",
    "VersionError",
    "__version__",
    "connect",
    "local_node",
]
