"""Frees what a publisher that died or stalled has left, and what can be spared when room is short."""

import contextlib
from collections import defaultdict

import numpy as np

from tensorway.errors import TensorwayError
from tensorway.weights.chunks import Chunk
from tensorway.weights.claim import Claim
from tensorway.weights.errors import NoRoomError
from tensorway.weights.fetching import Fetcher, Target
from tensorway.weights.history import History
from tensorway.weights.manifest import Entry, Manifest, decode, delta_id, whole_id
from tensorway.weights.repository import PINNED, Key, Repository


def sweep(repository: Repository, claim: Claim, keys: set[Key]) -> History | None:
    """Deletes those of the name's keys that its newest version does not lead to. Returns the history that is left."""
    # Before the look for the newest, since a publisher deletes its proposal once it has committed.
    proposals = repository.records.get([key.text for key in keys if key.kind == "proposal"])
    newest = _newest(repository, keys)
    for stored in filter(None, proposals):
        # Its publisher may wake at any time and commit it, so no other version may take its number or its data.
        if _can_follow(proposed := decode(stored, Manifest, repository.name), newest, repository, keys):
            claim.check()
            with contextlib.suppress(NoRoomError):
                repository.put_records([repository.key("manifest", proposed.number)], [stored])
                newest = proposed
            break
    history = History(repository, newest) if newest else None
    leftovers = _leftovers(history, keys)
    claim.check()
    repository.delete(leftovers)
    if newest:
        repository.put_signposts(newest.number)
    return history


def make_room(repository: Repository) -> bool:
    """Frees every name's spare deltas, and the leftovers of names that have no publisher. Says if there were any."""
    by_name = defaultdict[str, set[Key]](set)
    for key in repository.keys_of_every_name():
        by_name[key.name].add(key)
    has_freed = False
    for name, keys in by_name.items():
        other = repository.renamed(name)
        with contextlib.suppress(TensorwayError):
            history = History(other, newest) if (newest := other.newest()) else None
            has_freed |= bool(history and history.free_spare_deltas())
            if name != repository.name and _leftovers(history, keys):
                with contextlib.closing(Claim(other)) as claim:
                    sweep(other, claim, claim.acquire())
                has_freed = True
    return has_freed


def catch_up(history: History, claim: Claim) -> bool:
    """Brings the homes that are behind to the newest version, and frees the deltas from there. Says if it freed any."""
    repository, newest = history.repository, history.newest
    snapshot, has_freed = history.snapshot(newest.number), False
    for chunk, entry in snapshot.entries.items() if snapshot else ():
        behind = [(home.tag, history.entry(chunk, home.base)) for home in entry.homes if home.behind_bytes]
        if not _store_whole(history, chunk, entry, [tag for tag, _ in behind]):
            continue
        keys = [repository.key("whole", whole_id(chunk, base), tag) for tag, base in behind if base]
        for number, earlier, _ in history.earlier(chunk, newest.number):
            if earlier.delta and number <= newest.oldest_kept:
                keys += [repository.key("delta", delta_id(chunk, earlier), tag) for tag in earlier.delta.tags]
        # A successor that comes after this finds the new chunk, and does not rely on the old one.
        claim.check()
        has_freed |= any(repository.data.delete(keys))
    return has_freed


def _store_whole(history: History, chunk: Chunk, entry: Entry, tags: list[str]) -> bool:
    """Returns whether those homes have the newest version's chunk now."""
    cache, keys = history.repository.data, [history.repository.key("whole", whole_id(chunk, entry), at) for at in tags]
    if not (keys := [key for key, status in zip(keys, cache.exists(keys), strict=True) if not status]):
        return True
    target = Target(chunk, np.empty(chunk.nbytes, np.uint8))
    if Fetcher(history, history.newest.number, keeps_copies=False).fill([target]):
        return False
    return cache.put(keys, [target.data] * len(keys), pin=True).ok


def _newest(repository: Repository, keys: set[Key]) -> Manifest | None:
    """Also one that the search misses, because the nodes have lost an old manifest on its way."""
    newest = repository.newest()
    numbers = (int(key.id) for key in keys if key.kind == "manifest" and key.id.isdecimal())
    for number in sorted((each for each in numbers if not newest or each > newest.number), reverse=True):
        found = repository.manifest(number)
        if found and (not newest or found.lineage == newest.lineage) and History(repository, found).snapshot(number):
            return found
    return newest


def _leftovers(history: History | None, keys: set[Key]) -> set[str]:
    return {key.text for key in keys if key.kind in PINNED} - (history.needed_keys() if history else set())


def _can_follow(proposed: Manifest, newest: Manifest | None, repository: Repository, keys: set[Key]) -> bool:
    """Whether it is the next version, and all that it added is still there."""
    # One that needs no earlier version may pass over numbers that were lost.
    passed_over = proposed.number - (newest.number + 1 if newest else 1)
    is_next = passed_over == 0 or (passed_over > 0 and proposed.oldest_known == proposed.number)
    if not is_next or (newest and proposed.lineage != newest.lineage):
        return False
    if not (snapshot := History(repository, proposed).snapshot(proposed.number)):
        return False
    stored = {(key.kind, key.id) for key in keys}
    return all(
        (("delta", delta_id(chunk, entry)) if entry.delta else ("whole", whole_id(chunk, entry))) in stored
        for chunk, entry in snapshot.entries.items()
        if entry.since == proposed.number
    )
