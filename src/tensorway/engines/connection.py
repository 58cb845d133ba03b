"""A serving engine's way to the cache. The engine starts and serves whether or not a node does."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence

from tensorway import Status
from tensorway.cache.client import connect_lazily
from tensorway.engines.blocks import Values, read_blocks, write_blocks
from tensorway.engines.options import Options
from tensorway.errors import UnavailableError

log = logging.getLogger("tensorway.engines")

_QUIET_SECONDS = 60
# Long enough for a load to follow its lookup on a busy engine. A lease cannot be given back.
LEASE_SECONDS = 10


class Connection:
    """Safe across threads. Wrong options or a wrong token raise at once; a node that is away only gives misses.

    The client warns of an outage itself, once. This adds the warnings that it cannot give.
    """

    def __init__(self, options: Options) -> None:
        self._cache = connect_lazily(
            options.address,
            namespace=options.namespace,
            transport=options.transport,
            timeout=options.timeout,
            write_once=True,
            replicas=options.replicas,
        )
        self._lock = threading.Lock()
        self._warned: dict[str, float] = {}

    def match_prefix(self, keys: Sequence[str], *, lease: float | None = None) -> int:
        return self._cache.match_prefix(keys, lease=lease) if keys else 0

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return list(map(bool, self._cache.exists(keys)))

    def read(self, keys: Sequence[str], blocks: Values) -> list[bool]:
        return read_blocks(self._cache, keys, blocks)

    def write(self, keys: Sequence[str], blocks_at: Callable[[list[int]], Values]) -> dict[int, bool]:
        """Sends the blocks that the cache lacks. Returns, by position, whether it took each that was not there."""
        outcomes = write_blocks(self._cache, keys, blocks_at)
        if Status.NO_SPACE in outcomes.values():
            self.warn("The Tensorway node has no room for a block of KV, so it is not kept. Raise the node's --memory.")
        return {index: bool(status) for index, status in outcomes.items()}

    def delete(self, keys: Sequence[str]) -> list[int]:
        """Returns the size of each value that was removed, and 0 for the other keys."""
        sizes = self._cache.exists(keys).sizes
        return [size if removed else 0 for size, removed in zip(sizes, self._cache.delete(keys), strict=True)]

    def clear(self) -> None:
        """Raises UnavailableError if a node is: whoever clears must know that the old blocks are still there."""
        self._cache.clear()

    def is_up(self) -> bool:
        """Whether every node answers."""
        try:
            return not any(member["error"] for member in self._cache.stats().get("members", ()))
        except UnavailableError:
            return False

    def warn(self, message: str, *, with_traceback: bool = False) -> None:
        """Logs each message at most once a minute."""
        with self._lock:
            now = time.monotonic()
            if now - self._warned.get(message, -math.inf) < _QUIET_SECONDS:
                return
            self._warned[message] = now
        log.warning("%s", message, exc_info=with_traceback)

    def close(self) -> None:
        self._cache.close()
