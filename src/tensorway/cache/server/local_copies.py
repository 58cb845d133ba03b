"""Which write-once values this node's host reads so often that it gets its own copies, and which of those make way."""

import time
from collections import Counter
from collections.abc import Iterable

from tensorway.cache.messages import Listed

_READS_FOR_A_COPY = 3
# Reads count for this long, and a copy keeps its place for as long before another may take it.
_WINDOW_SECONDS = 60.0
_MAX_KEYS = 1 << 16


class LocalCopies:
    """Copies get an eighth of the memory, so that no prompt can crowd out what the node holds for the cluster."""

    def __init__(self, memory_bytes: int) -> None:
        self.used_bytes = 0
        self._budget = memory_bytes // 8
        self._reads = Counter[int]()  # by a hash of the name, since keys may be long
        self._window_ends = 0.0
        self._copies: dict[tuple[bytes, bytes], tuple[Listed, float]] = {}  # oldest first

    def __contains__(self, entry: Listed) -> bool:
        return (entry.namespace, entry.key) in self._copies

    def count_reads(self, namespace: bytes, keys: Iterable[bytes]) -> list[bytes]:
        """Returns the keys that have now been read often."""
        if time.monotonic() > self._window_ends or len(self._reads) > _MAX_KEYS:
            self._reads.clear()
            self._window_ends = time.monotonic() + _WINDOW_SECONDS
        hot = []
        for key in keys:
            self._reads[name := hash((namespace, key))] += 1
            if self._reads[name] >= _READS_FOR_A_COPY:
                del self._reads[name]
                hot.append(key)
        return hot

    def make_room(self, entries: Iterable[Listed]) -> tuple[list[Listed], list[Listed]]:
        """Returns the leading ones that fit, and the old copies that must go for them."""
        admitted, displaced, wanted_bytes = list[Listed](), list[Listed](), 0
        for entry in entries:
            self.forget(entry)  # It was evicted, or it would not be read from afar.
            wanted_bytes += entry.size
            if wanted_bytes > self._budget:
                break
            while self.used_bytes + wanted_bytes > self._budget or len(self._copies) >= _MAX_KEYS:
                oldest, made_at = next(iter(self._copies.values()))
                if time.monotonic() < made_at + _WINDOW_SECONDS:
                    return admitted, displaced
                self.forget(oldest)
                displaced.append(oldest)
            admitted.append(entry)
        return admitted, displaced

    def add(self, entry: Listed) -> None:
        self.forget(entry)
        self._copies[entry.namespace, entry.key] = (entry, time.monotonic())
        self.used_bytes += entry.size

    def forget(self, entry: Listed) -> None:
        if known := self._copies.pop((entry.namespace, entry.key), None):
            self.used_bytes -= known[0].size
