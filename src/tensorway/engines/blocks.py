"""Moves a chain of blocks between an engine's memory and the cache. A fault only shortens the chain."""

from collections.abc import Callable, Sequence

import torch

from tensorway.cache.client import Cache
from tensorway.cache.results import Status

Pieces = list[torch.Tensor]


def load_blocks(cache: Cache, keys: Sequence[str], blocks: Sequence[Pieces]) -> int:
    """Fills `blocks`, and returns how many leading ones hold their value."""
    results = cache.get_into(keys, blocks)
    # Such a key counts as stored, so no save would ever replace it.
    if misfits := [key for key, status in zip(keys, results, strict=True) if status == Status.SIZE_MISMATCH]:
        cache.delete(misfits)
    return next((index for index, status in enumerate(results) if status != Status.OK), len(keys))


def store_blocks(cache: Cache, keys: Sequence[str], pieces: Callable[[int], Pieces]) -> int:
    """Sends the blocks that the cache lacks, and returns how many of them it took."""
    missing = [index for index, status in enumerate(cache.exists(keys)) if status == Status.MISS]
    if not missing:
        return 0
    results = cache.put([keys[index] for index in missing], [pieces(index) for index in missing])
    # This also counts as a use. Without it, the older blocks that the new ones need would be evicted first.
    found = cache.match_prefix(keys)
    if found == len(keys) or found in missing:
        return sum(status == Status.OK for status in results)
    # The chain is larger than the cache, and its end has evicted its start. In one call, the start wins.
    results = cache.put(keys, [pieces(index) for index in range(len(keys))])
    return sum(results[index] == Status.OK for index in missing)
