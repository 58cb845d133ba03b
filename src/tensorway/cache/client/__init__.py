"""The cache's client. A call goes from `cache` to `router`, then to a `node_client` and its `pool` of connections."""

from tensorway.cache.client.cache import Cache, connect, connect_lazily
from tensorway.cache.client.results import Results, Status

__all__ = ["Cache", "Results", "Status", "connect", "connect_lazily"]
