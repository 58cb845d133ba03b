"""Stores one rank's part of a version: its deltas before the commit, and its whole chunks afterwards."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from tensorway import _native
from tensorway.cache.client import Status
from tensorway.units import KIB
from tensorway.weights.chunks import Bytes, Checksum, Chunk
from tensorway.weights.errors import InterruptedPublishError
from tensorway.weights.fetching import Fetcher, Target
from tensorway.weights.history import History
from tensorway.weights.manifest import Delta, Entry, Home, delta_id, whole_id
from tensorway.weights.repository import Kind, Repository
from tensorway.weights.tensors import Progress, Scratch, Shard, batches, in_parallel

# A home on another host is rewritten only when its deltas have grown this many, or to half of the chunk's size.
_MOST_VERSIONS_BEHIND = 128
# What the manifests of that many versions take of a large model's size.
_MANIFESTS_SHARE = 0.002
_SLACK_BYTES = 64 * KIB


def room_for_data(repository: Repository, chunks: Sequence[Chunk]) -> dict[str, int]:
    """By tag. Each node keeps room to replace a chunk, without which its deltas would pile up for good."""
    sizes = [chunk.nbytes for chunk in chunks]
    reserve = max(sizes, default=0) + int(_MANIFESTS_SHARE * sum(sizes)) + _SLACK_BYTES
    return {tag: max(0, nbytes - reserve) for tag, nbytes in repository.pinnable_bytes().items()}


@dataclass
class Carried:
    """What one rank carries from one version to the next."""

    copies: dict[Chunk, tuple[Checksum, Bytes]] = field(default_factory=dict)
    """Of the chunks that have no home on this host."""
    crowded: set[tuple[Chunk, str]] = field(default_factory=set)
    """Some of the homes that had no room for a refresh. They move, which makes room for the others."""
    once_crowded: set[str] = field(default_factory=set)
    """No home moves to these tags, or two nodes would pass chunks back and forth."""


@dataclass(eq=False)
class _Change:
    chunk: Chunk
    data: Bytes
    checksum: Checksum
    old: Entry | None
    homes: list[Home] = field(default_factory=list)
    delta: bytes | None = None


@dataclass(eq=False)
class _Upload:
    """A value that needs `count` tags, which are taken from `choices` until that many nodes have had room."""

    kind: Kind
    id: str
    data: Bytes | bytes
    count: int
    choices: Iterator[str]
    tags: list[str] = field(default_factory=list)


class Staging:
    def __init__(
        self,
        repository: Repository,
        history: History | None,
        number: int,
        parts: Sequence[tuple[Shard, Chunk]],
        *,
        replicas: int,
        room: dict[str, int],
        carried: Carried,
    ) -> None:
        self._repository = repository
        self._history = history
        self._number = number
        self._parts = parts
        self._copies, self._crowded, self._once_crowded = carried.copies, carried.crowded, carried.once_crowded
        self._local, self._remote = repository.nodes()
        self._wanted_replicas = replicas
        self._fetcher = Fetcher(history, history.newest.number, keeps_copies=False) if history else None
        self._scratch = Scratch()
        self._room: dict[str, float] = defaultdict(lambda: math.inf, room)
        self._full: set[str] = set()
        self._entries: dict[Chunk, Entry] = {}
        self._relied_on: list[str] = []
        olds = (history.entry(chunk, history.newest.number) for _, chunk in parts if history)
        self._is_new_here = not any(home.tag in self._local for old in olds if old for home in old.homes)

    @property
    def _replicas(self) -> int:
        return max(1, min(self._wanted_replicas, len(self._local) + len(self._remote)))

    def stage(self, progress: Progress) -> dict[Chunk, Entry]:
        """Stores all that the version needs, and takes nothing from the earlier ones."""
        for chunk in self._copies.keys() - {chunk for _, chunk in self._parts}:
            del self._copies[chunk]
        done, total = 0, sum(chunk.nbytes for _, chunk in self._parts)
        for batch in batches(self._parts, lambda part: part[1].nbytes):
            chunks, data = [chunk for _, chunk in batch], [shard.read(chunk) for shard, chunk in batch]
            olds = [self._history.entry(chunk, self._number - 1) if self._history else None for chunk in chunks]
            changes = list(map(_Change, chunks, data, in_parallel(Chunk.checksum, chunks, data), olds))
            self._find_homes(changes)
            # That may have shown that a node is gone.
            self._local, self._remote = self._repository.nodes()
            self._find_deltas([each for each in changes if each.old and each.old.checksum != each.checksum])
            self._store(changes)
            for change in changes:
                if any(home.tag in self._local for home in change.homes):
                    self._copies.pop(change.chunk, None)
                else:
                    self._keep_copy(change)
            progress(done := done + sum(chunk.nbytes for chunk in chunks), total)
        if not self._repository.data.exists(self._relied_on).ok:
            raise InterruptedPublishError(f"A node lost part of {self._repository.name!r} meanwhile. Publish again.")
        return self._entries

    def refresh_homes(self, may_delete: Callable[[], bool]) -> None:
        """After the commit, and a batch at a time, so that no node needs room for two whole versions."""
        cache, key = self._repository.data, self._repository.key
        stale = [
            (shard, chunk, home.tag, whole_id(chunk, base))
            for shard, chunk in self._parts
            for home in self._entries[chunk].homes
            if home.behind_bytes and self._is_due(chunk, home) and (base := self._base(chunk, home))
        ]
        self._crowded.clear()
        for batch in batches(stale, lambda each: each[1].nbytes):
            # Each old chunk that goes makes room for a new one.
            while batch:
                keys = [key("whole", whole_id(chunk, self._entries[chunk]), tag) for _, chunk, tag, _ in batch]
                results = cache.put(keys, [shard.read(chunk) for shard, chunk, _, _ in batch], pin=True)
                if Status.UNAVAILABLE in results or not may_delete():
                    return
                if not any(results) and not (self._history and self._history.free_spare_deltas()):
                    break
                cache.delete([key("whole", old, tag) for _, _, tag, old in itertools.compress(batch, results)])
                batch = [each for each, status in zip(batch, results, strict=True) if not status]
            full = {tag for _, _, tag, _ in batch} - {tag for _, tag in self._crowded}
            self._once_crowded |= full
            for tag in full:
                largest = sorted((chunk for _, chunk, at, _ in batch if at == tag), key=lambda chunk: -chunk.nbytes)
                self._crowded.update((chunk, tag) for chunk in largest[:2])

    def _is_due(self, chunk: Chunk, home: Home) -> bool:
        is_far_behind = 2 * home.behind_bytes > chunk.nbytes or self._number - home.base >= _MOST_VERSIONS_BEHIND
        return home.tag in self._local or is_far_behind

    def _base(self, chunk: Chunk, home: Home) -> Entry | None:
        return self._history.entry(chunk, home.base) if self._history else None

    def _find_homes(self, changes: list[_Change]) -> None:
        """Keeps those of the last version's homes that still have the chunk, and notes which state they have."""
        candidates = [
            (change, Home(home.tag, self._number - 1) if state is change.old else home, state)
            for change in changes
            if change.old
            for home in change.old.homes
            for state in (change.old, self._base(change.chunk, home) if home.behind_bytes else None)
            if state
        ]
        keys = [
            self._repository.key("whole", whole_id(each.chunk, state), home.tag) for each, home, state in candidates
        ]
        found = self._repository.data.exists(keys)
        for key, (change, home, _) in itertools.compress(zip(keys, candidates, strict=True), found):
            if all(home.tag != other.tag for other in change.homes):
                change.homes.append(home)
                self._relied_on.append(key)

    def _find_deltas(self, changes: list[_Change]) -> None:
        before: dict[_Change, Bytes] = {}
        targets: dict[Target, _Change] = {}
        self._scratch.reset()
        for change in changes:
            checksum, data = self._copies.get(change.chunk, (None, None))
            if change.old and data is not None and checksum == change.old.checksum:
                before[change] = data
            else:
                targets[Target(change.chunk, self._scratch.take(change.chunk.nbytes))] = change
        missing = self._fetcher.fill(list(targets)) if self._fetcher else targets
        before |= {change: target.data for target, change in targets.items() if target not in missing}
        for change, delta in zip(before, in_parallel(_find_delta, list(before), list(before.values())), strict=True):
            change.delta = delta

    def _store(self, changes: list[_Change]) -> None:
        entries = {change: self._entry(change) for change in changes}
        wholes = {change: self._whole(change, entry) for change, entry in entries.items()}
        self._put(list(wholes.values()))
        for change, whole in wholes.items():
            change.homes = self._homes(change, whole.tags)
        deltas = {change: self._delta(change, entry) for change, entry in entries.items() if entry.delta}
        self._put(list(deltas.values()))
        for change, entry in entries.items():
            placed = entry.delta and msgspec.structs.replace(entry.delta, tags=tuple(deltas[change].tags))
            self._entries[change.chunk] = Entry(entry.checksum, entry.since, tuple(change.homes), placed)

    def _entry(self, change: _Change) -> Entry:
        """Not yet placed."""
        old = change.old
        if old and old.checksum == change.checksum:
            return Entry(old.checksum, old.since, ())
        delta = Delta(old.checksum, len(change.delta), ()) if old and change.delta else None
        return Entry(change.checksum, self._number, (), delta)

    def _whole(self, change: _Change, entry: Entry) -> _Upload:
        """Begins with the homes that can stay, which in most versions are all that it needs."""
        if entry.since == self._number and not entry.delta:
            change.homes = []
        elif self._replicas > 1:
            # A node that left has handed its values on, perhaps to the other home.
            change.homes = [home for home in change.homes if home.tag in (*self._local, *self._remote)]
        held = [home.tag for home in change.homes]
        choices, count = self._nodes_for(change.chunk), self._replicas
        if any((change.chunk, tag) in self._crowded for tag in held):
            choices, count = [tag for tag in choices if tag not in self._once_crowded], count + 1
        elif self._is_new_here and len(held) >= count:
            # A publisher that has moved to another host takes the whole version along.
            choices, count = self._local[:1], len(held) + 1
        with_room = (tag for tag in choices if tag not in self._full)
        return _Upload("whole", whole_id(change.chunk, entry), change.data, count, with_room, held)

    def _homes(self, change: _Change, tags: list[str]) -> list[Home]:
        behind = {
            home.tag: Home(home.tag, home.base, home.behind_bytes + len(change.delta or b"")) for home in change.homes
        }
        best = sorted(tags, key=lambda tag: ((change.chunk, tag) in self._crowded, tag not in self._local))
        homes = (behind.get(tag) or Home(tag, self._number) for tag in best[: self._replicas])
        return [home if home.behind_bytes else Home(home.tag, self._number) for home in homes]

    def _delta(self, change: _Change, entry: Entry) -> _Upload:
        """With the homes that need it, so that they are lost together. Subscribers ask another host first."""
        tags = [home.tag for home in change.homes]
        others = [tag for tag in self._nodes_for(change.chunk) if tag not in tags]
        relay = [tag for tag in others if tag in self._remote][:1] if {*tags} <= {*self._local} else []
        choices = iter([*relay, *reversed(tags), *others])
        return _Upload("delta", delta_id(change.chunk, entry), change.delta or b"", len(relay + tags), choices)

    def _nodes_for(self, chunk: Chunk) -> list[str]:
        """This host's node, and then the others, starting with a different one for each chunk."""
        start = hash(chunk) % len(self._remote) if self._remote else 0
        return [*self._local[:1], *self._remote[start:], *self._remote[:start], *self._local[1:]]

    def _put(self, uploads: list[_Upload]) -> None:
        repository, left = self._repository, uploads
        while left := [each for each in left if len(each.tags) < each.count]:
            tags = {each: tag for each in left if (tag := self._take_room(each))}
            keys = [repository.key(each.kind, each.id, tag) for each, tag in tags.items()]
            results = repository.data.put(keys, [each.data for each in tags], pin=True)
            self._relied_on += itertools.compress(keys, repository.answered(results))
            for (upload, tag), status in zip(tags.items(), results, strict=True):
                if status:
                    upload.tags.append(tag)
                elif upload.kind == "whole":
                    self._full.add(tag)
            left = list(tags)
        if any(len(each.tags) < self._replicas for each in uploads):
            raise repository.no_space()

    def _take_room(self, upload: _Upload) -> str | None:
        for tag in upload.choices:
            if tag not in upload.tags and self._room[tag] >= len(upload.data):
                self._room[tag] -= len(upload.data)
                return tag
        return None

    def _keep_copy(self, change: _Change) -> None:
        checksum, data = self._copies.pop(change.chunk, None) or (None, np.empty_like(change.data))
        if checksum != change.checksum:
            data[:] = change.data
        self._copies[change.chunk] = change.checksum, data


def _find_delta(change: _Change, before: Bytes) -> bytes | None:
    """None if it would save less than half, which is not worth the time that it takes to apply."""
    return _native.find_delta(before, change.data, min(change.chunk.spec.itemsize, 4), change.chunk.nbytes // 2)
