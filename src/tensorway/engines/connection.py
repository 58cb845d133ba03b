"""A serving engine's way to the cache. The engine starts and serves whether or not a node does."""

import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from tensorway import Cache, Status, connect
from tensorway.engines.blocks import Pieces, read_blocks, write_blocks
from tensorway.engines.options import Options
from tensorway.errors import TensorwayError, UnavailableError

log = logging.getLogger("tensorway.engines")

_RETRY_SECONDS = 0.5
_QUIET_SECONDS = 60
# Long enough for a load to follow its lookup on a busy engine. A lease cannot be given back.
LEASE_SECONDS = 10


class Connection:
    """Safe across threads. Wrong options or a wrong token raise at once; a node that is away only gives misses.

    The client warns of an outage itself, once. This adds the warnings that it cannot give.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._cache: Cache | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._warned: dict[str, float] = {}
        try:
            self._connect()
        except UnavailableError as error:
            log.warning("%s The engine recomputes its KV until the node is there.", error)
            threading.Thread(target=_retry, args=(weakref.ref(self),), name="tensorway-connect", daemon=True).start()

    def match_prefix(self, keys: Sequence[str], *, lease: float | None = None) -> int:
        cache = self._cache
        return cache.match_prefix(keys, lease=lease) if cache and keys else 0

    def exists(self, keys: Sequence[str]) -> list[bool]:
        cache = self._cache
        return list(map(bool, cache.exists(keys))) if cache else [False] * len(keys)

    def read(self, keys: Sequence[str], blocks: Sequence[Pieces]) -> list[bool]:
        cache = self._cache
        return read_blocks(cache, keys, blocks) if cache else [False] * len(keys)

    def write(self, keys: Sequence[str], blocks_at: Callable[[list[int]], Sequence[Pieces]]) -> dict[int, bool]:
        """Sends the blocks that the cache lacks. Returns, by position, whether it took each that was not there."""
        if not (cache := self._cache):
            return dict.fromkeys(range(len(keys)), False)
        outcomes = write_blocks(cache, keys, blocks_at)
        if Status.NO_SPACE in outcomes.values():
            self.warn("The Tensorway node has no room for a block of KV, so it is not kept. Raise the node's --memory.")
        return {index: bool(status) for index, status in outcomes.items()}

    def delete(self, keys: Sequence[str]) -> list[int]:
        """Returns the size of each value that was removed, and 0 for the other keys."""
        if not (cache := self._cache):
            return [0] * len(keys)
        sizes = cache.exists(keys).sizes
        return [size if removed else 0 for size, removed in zip(sizes, cache.delete(keys), strict=True)]

    def clear(self) -> None:
        """Raises UnavailableError if the node is: whoever clears must know that the old blocks are still there."""
        if not (cache := self._cache):
            raise UnavailableError("The Tensorway node cannot be reached, so nothing was cleared. Try again.")
        cache.clear()

    def is_up(self) -> bool:
        """Whether every node answers. With this many keys, each node of a cluster of dozens owns one."""
        cache = self._cache
        return cache is not None and Status.UNAVAILABLE not in cache.exists([f"up?{number}" for number in range(256)])

    def warn(self, message: str, *, with_traceback: bool = False) -> None:
        """Logs each message at most once a minute."""
        with self._lock:
            now = time.monotonic()
            if now - self._warned.get(message, -math.inf) < _QUIET_SECONDS:
                return
            self._warned[message] = now
        log.warning("%s", message, exc_info=with_traceback)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            cache, self._cache = self._cache, None
        if cache:
            cache.close()

    def _connect(self) -> None:
        options = self._options
        cache = connect(
            options.address, namespace=options.namespace, transport=options.transport, timeout=options.timeout
        )
        with self._lock:
            if not self._closed:
                self._cache = cache
                return
        cache.close()

    def _try_again(self) -> bool:
        """Returns whether to go on trying."""
        try:
            if not self._closed:
                self._connect()
            return False
        except UnavailableError:
            pass
        except TensorwayError as error:
            self.warn(f"{error} The engine recomputes its KV meanwhile.")
        return True


def _retry(reference: "weakref.ref[Connection]") -> None:
    while True:
        time.sleep(_RETRY_SECONDS)
        connection = reference()
        if connection is None or not connection._try_again():
            return
        del connection
