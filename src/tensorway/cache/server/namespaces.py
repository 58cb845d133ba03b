"""The figures of each namespace, as far as they fit a message."""

from collections.abc import Container

from tensorway import _native
from tensorway.cache.messages import NamespaceStats
from tensorway.units import KIB

_MAX_BYTES = 960 * KIB
_BYTES_BESIDE_NAME = 144


def namespace_stats(store: _native.CacheStore, only: Container[str] | None) -> dict[str, NamespaceStats]:
    """Those with a quota come first, and then the largest."""
    listed, size = {}, 0
    by_size = sorted(store.namespaces().items(), key=lambda pair: (not pair[1]["quota_bytes"], -pair[1]["bytes"]))
    for encoded, figures in by_size:
        # A name that is not UTF-8 comes from no client of ours, and must not break everyone's statistics.
        name = encoded.decode(errors="backslashreplace")
        if only is None or name in only:
            if (size := size + len(name.encode()) + _BYTES_BESIDE_NAME) > _MAX_BYTES:
                break
            listed[name] = figures
    return listed
