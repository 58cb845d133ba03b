"""A name's recent versions, and the ways from one state of a chunk to another."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorway.weights.chunks import Checksum, Chunk, Spec
from tensorway.weights.errors import WeightsError
from tensorway.weights.manifest import Entry, Layout, Manifest, decode, delta_id, whole_id
from tensorway.weights.repository import Repository, signposts


@dataclass(frozen=True)
class Snapshot:
    """A manifest with its layout."""

    manifest: Manifest
    layout: Layout

    @functools.cached_property
    def entries(self) -> dict[Chunk, Entry]:
        return dict(zip(self.layout.chunks, self.manifest.entries, strict=True))

    @functools.cached_property
    def checksums(self) -> dict[Spec, Checksum]:
        return self.layout.checksums(self.entries)

    @functools.cached_property
    def deltas(self) -> list[tuple[str, str]]:
        """The id and the tag of each copy."""
        changed = ((chunk, entry, entry.delta.tags) for chunk, entry in self.entries.items() if entry.delta)
        return [(delta_id(chunk, entry), tag) for chunk, entry, tags in changed for tag in tags]


class Step(NamedTuple):
    entry: Entry  # which has a delta
    undo: bool


Route = tuple[Step, ...]


class Source(NamedTuple):
    """Where a chunk may lie whole, and the deltas from there to the state that is wanted."""

    tag: str
    entry: Entry
    route: Route


class History:
    """As of one newest version. The older manifests are read when they are first needed."""

    def __init__(self, repository: Repository, newest: Manifest, known: "History | None" = None) -> None:
        self.repository = repository
        self.newest = newest
        self._snapshots: dict[int, Snapshot | None] = {}
        self._layouts: dict[str, Layout] = {}
        if known and known.newest.lineage == newest.lineage:
            recent = range(newest.oldest_known, newest.number)
            self._snapshots = {number: each for number, each in known._snapshots.items() if each and number in recent}
        if known and newest.layout in known._layouts:
            self._layouts[newest.layout] = known._layouts[newest.layout]

    def forget_snapshots(self) -> None:
        self._snapshots.clear()

    def snapshot(self, number: int) -> Snapshot | None:
        if not self.newest.oldest_known <= number <= self.newest.number:
            return None
        if number not in self._snapshots:
            manifest = self.newest if number == self.newest.number else self.repository.manifest(number)
            layout = manifest and manifest.lineage == self.newest.lineage and self._layout(manifest.layout)
            self._snapshots[number] = Snapshot(manifest, layout) if manifest and layout else None
        return self._snapshots[number]

    def kept(self, number: int) -> Snapshot:
        newest = self.newest
        if number < newest.oldest_kept or not (snapshot := self.snapshot(number)):
            raise WeightsError(
                f"{self.repository.name!r} has no version {number}. It keeps {newest.oldest_kept} to {newest.number}."
            )
        return snapshot

    def entry(self, chunk: Chunk, number: int) -> Entry | None:
        snapshot = self.snapshot(number)
        return snapshot.entries.get(chunk) if snapshot else None

    def has_seen(self, chunk: Chunk, checksum: Checksum) -> bool:
        entries = (self.entry(chunk, each) for each in range(self.newest.number, self.newest.oldest_known - 1, -1))
        return any(entry and entry.checksum == checksum for entry in entries)

    def route(self, chunk: Chunk, held: Checksum, number: int) -> Route | None:
        """The deltas from the bytes that are held to those of version `number`, if they are smaller than the chunk."""
        for walk in (self.earlier, self._later):
            for _, entry, route in walk(chunk, number):
                if _size(route) >= chunk.nbytes:
                    break
                if entry.checksum == held:
                    return route
                # This spares the commonest case the manifest before.
                if walk == self.earlier and entry.delta and entry.delta.before == held:
                    return (Step(entry, False), *route)
        return None

    def sources(self, chunk: Chunk, number: int, local: list[str]) -> Iterator[Source]:
        """The best first."""
        *_, (last, entry, back) = self._later(chunk, number)
        for home in sorted(entry.homes, key=lambda home: home.tag not in local):
            yield Source(home.tag, entry, back)
            if home.base < last:
                walk = self.earlier if home.base <= number else self._later
                if found := next((each for each in walk(chunk, number) if each[0] == home.base), None):
                    yield Source(home.tag, *found[1:])
                    # The publisher may have replaced the one with the other between the two reads.
                    yield Source(home.tag, entry, back)

    def earlier(self, chunk: Chunk, number: int) -> Iterator[tuple[int, Entry, Route]]:
        """Version `number` and those before it, each with its route there, as far back as there are deltas."""
        route: Route = ()
        while entry := self.entry(chunk, number):
            yield number, entry, route
            if not self._follows(chunk, number):
                return
            if entry.delta:
                route = (Step(entry, False), *route)
            number -= 1

    def oldest_needed(self, oldest_kept: int, entries: Iterable[Entry] = ()) -> int:
        """As far back as the versions from `oldest_kept` on reach, with their homes and those of `entries`."""
        kept = filter(None, map(self.snapshot, range(oldest_kept, self.newest.number + 1)))
        every = [*entries, *(entry for snapshot in kept for entry in snapshot.manifest.entries)]
        return min([oldest_kept, *(home.base for entry in every for home in entry.homes)])

    def free_spare_deltas(self) -> bool:
        """Deletes those that only help subscribers who are behind. Returns whether there were any."""
        numbers = range(self.newest.oldest_known + 1, self.oldest_needed(self.newest.oldest_kept) + 1)
        deltas = (each for snapshot in filter(None, map(self.snapshot, numbers)) for each in snapshot.deltas)
        return any(self.repository.data.delete([self.repository.key("delta", *each) for each in deltas]))

    def needed_keys(self) -> set[str]:
        """Every pinned key that a reader of this history may ask for."""
        key, newest = self.repository.key, self.newest
        known = range(newest.oldest_known, newest.number + 1)
        keys = {key("manifest", number) for number in (*known, *signposts(newest.number))}
        for number in known:
            if not (snapshot := self.snapshot(number)):
                continue
            keys.add(key("layout", snapshot.manifest.layout))
            if number > newest.oldest_known:
                keys.update(key("delta", *each) for each in snapshot.deltas)
            if number < newest.oldest_kept:
                continue
            keys.update(key("file", id, id) for ids in snapshot.manifest.files.values() for id in ids)
            for chunk, entry in snapshot.entries.items():
                if not self._follows(chunk, number + 1):
                    states = ((home, each) for home in entry.homes for each in (entry, self.entry(chunk, home.base)))
                    keys.update(key("whole", whole_id(chunk, state), home.tag) for home, state in states if state)
        return keys

    def _later(self, chunk: Chunk, number: int) -> Iterator[tuple[int, Entry, Route]]:
        route: Route = ()
        entry = self.entry(chunk, number)
        while entry:
            yield number, entry, route
            number += 1
            if (entry := self._follows(chunk, number)) and entry.delta:
                route = (Step(entry, True), *route)

    def _follows(self, chunk: Chunk, number: int) -> Entry | None:
        """The chunk's entry in that version, unless it was sent whole there."""
        entry, before = self.entry(chunk, number), self.entry(chunk, number - 1)
        # By the checksums, so that no route is wrong even if two publishers have given one number to two versions.
        is_linked = entry and before and before.checksum == (entry.delta.before if entry.delta else entry.checksum)
        return entry if entry and is_linked and (entry.delta or entry.since < number) else None

    def _layout(self, id: str) -> Layout | None:
        if id not in self._layouts:
            [stored] = self.repository.records.get([self.repository.key("layout", id)])
            if stored is None:
                return None
            self._layouts[id] = decode(stored, Layout, self.repository.name)
        return self._layouts[id]


def _size(route: Route) -> int:
    return sum(step.entry.delta.nbytes for step in route if step.entry.delta)
