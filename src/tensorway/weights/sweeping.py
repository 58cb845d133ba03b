"""Frees what a publisher that died or stalled has left."""

import contextlib
from collections import defaultdict

from tensorway.errors import TensorwayError
from tensorway.weights.claim import Claim
from tensorway.weights.errors import NoRoomError
from tensorway.weights.history import History
from tensorway.weights.manifest import Manifest, decode, delta_id, whole_id
from tensorway.weights.repository import PINNED, Key, Repository


def sweep(repository: Repository, claim: Claim, keys: set[Key]) -> History | None:
    """Deletes those of the name's keys that its newest version does not lead to. Returns the history that is left."""
    # Before the look for the newest, since a publisher deletes its proposal once it has committed.
    proposals = repository.records.get([key.text for key in keys if key.kind == "proposal"])
    newest = repository.newest()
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


def _leftovers(history: History | None, keys: set[Key]) -> set[str]:
    return {key.text for key in keys if key.kind in PINNED} - (history.needed_keys() if history else set())


def _can_follow(proposed: Manifest, newest: Manifest | None, repository: Repository, keys: set[Key]) -> bool:
    """Whether it is the next version, and all that it added is still there."""
    if proposed.number != (newest.number + 1 if newest else 1) or (newest and proposed.lineage != newest.lineage):
        return False
    if not (snapshot := History(repository, proposed).snapshot(proposed.number)):
        return False
    stored = {(key.kind, key.id) for key in keys}
    return all(
        (("delta", delta_id(chunk, entry)) if entry.delta else ("whole", whole_id(chunk, entry))) in stored
        for chunk, entry in snapshot.entries.items()
        if entry.since == proposed.number
    )
