"""Moves blocks between an engine's memory and the cache. A fault only loses blocks, and raises nothing."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorway import Cache, Status
from tensorway.pages import Blocks

# One block's memory, as `Cache.put` and `Cache.get_into` take it.
Pieces: TypeAlias = Any
Values: TypeAlias = Sequence[Pieces] | Blocks


def read_blocks(cache: Cache, keys: Sequence[str], blocks: Values) -> list[bool]:
    """Fills `blocks`, and says of each whether it holds its value."""
    results = cache.get_into(keys, blocks)
    # Such a key counts as stored, so no save would ever replace it.
    if misfits := [key for key, status in zip(keys, results, strict=True) if status == Status.SIZE_MISMATCH]:
        cache.delete(misfits)
    return [status == Status.OK for status in results]


def write_blocks(cache: Cache, keys: Sequence[str], blocks_at: Callable[[list[int]], Values]) -> dict[int, Status]:
    """Sends the blocks that the cache lacks. Returns, by position, the outcome for each that was not there."""
    outcomes: dict[int, Status] = {index: status for index, status in enumerate(cache.exists(keys)) if not status}
    if missing := [index for index, status in outcomes.items() if status == Status.MISS]:
        outcomes.update(zip(missing, cache.put([keys[index] for index in missing], blocks_at(missing)), strict=True))
    return outcomes


def leading(flags: Sequence[bool]) -> int:
    """How many are true before the first that is not."""
    return next((index for index, flag in enumerate(flags) if not flag), len(flags))


def load_blocks(cache: Cache, keys: Sequence[str], blocks: Sequence[Pieces]) -> int:
    """Fills a chain of `blocks`, and returns how many leading ones hold their value."""
    return leading(read_blocks(cache, keys, blocks))


def store_blocks(cache: Cache, keys: Sequence[str], pieces: Callable[[int], Pieces]) -> int:
    """Sends the blocks of a whole chain that the cache lacks, and returns how many of them it took."""
    outcomes = write_blocks(cache, keys, lambda indices: [pieces(index) for index in indices])
    if all(status == Status.UNAVAILABLE for status in outcomes.values()):
        return 0
    # This also counts as a use. Without it, the older blocks that the new ones need would be evicted first.
    found = cache.match_prefix(keys)
    if found == len(keys) or found in outcomes:
        return sum(status == Status.OK for status in outcomes.values())
    # The chain is larger than the cache, and its end has evicted its start. In one call, the start wins.
    results = cache.put(keys, [pieces(index) for index in range(len(keys))])
    return sum(results[index] == Status.OK for index in outcomes)
