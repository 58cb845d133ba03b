"""Brings chunks into memory, so that little crosses between hosts and no one host sends it all.

A host that has a node keeps a copy there of what it fetches, and one of its processes fetches for all. Such a copy is
also the base for the next version's deltas, and other hosts read it in place of the publisher's.
"""

import contextlib
import itertools
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tensorway import _native
from tensorway.errors import UnavailableError
from tensorway.weights.chunks import Bytes, Chunk
from tensorway.weights.history import History, Route, Source, Step
from tensorway.weights.manifest import content_id, delta_id, whole_id
from tensorway.weights.repository import Kind, Repository
from tensorway.weights.tensors import in_parallel

_COPY_SECONDS = 86400
# How long others wait for a process that has said that it is fetching, and may have died.
_FETCH_SECONDS = 10
_POLL_SECONDS = 0.005
_TURN_SECONDS = 1
_OLDEST_COPY_VERSIONS = 16


@dataclass(eq=False)
class Target:
    """Memory for a chunk."""

    chunk: Chunk
    data: Bytes


@dataclass(eq=False)
class _Want:
    """A value that is wanted in `data`."""

    id: str
    data: Bytes


_Item = TypeVar("_Item", Target, _Want)
# Fills what it can, and returns the rest.
_Stage = Callable[[list[_Want]], list[_Want]]


class Fetcher:
    """Reads one version. Its methods return the targets that they could not fill, whose bytes are then unspecified."""

    def __init__(self, history: History, number: int, *, keeps_copies: bool = True) -> None:
        self.fetched_bytes = 0
        self._history = history
        self._number = number
        self._repository: Repository = history.repository
        self._cache = history.repository.data
        self._local = self._repository.nodes().local
        self._own = self._local[0] if self._local and keeps_copies and self._repository.is_writable else None

    def fill(self, targets: Sequence[Target]) -> list[Target]:
        """Whatever they held."""
        far = {}
        for target in targets if self._own else ():
            entry = self._history.entry(target.chunk, self._number)
            if entry and not any(home.tag in self._local for home in entry.homes):
                far[_Want(whole_id(target.chunk, entry), target.data)] = target

        def stage(fill: Callable[[list[Target]], list[Target]]) -> _Stage:
            return lambda wants: _among(wants, fill([far[want] for want in wants]), far)

        def from_homes_if_first(wants: list[_Want]) -> list[_Want]:
            first = self._volunteer(wants)
            return _without(wants, first) + stage(self._from_homes)(first)

        stages = stage(self._from_older_copies), from_homes_if_first, self._from_holders, stage(self._from_homes)
        missing = self._from_homes(_without(list(targets), list(far.values())))
        return missing + [far[want] for want in self._once_for_this_host(list(far), stages)]

    def advance(self, routes: dict[Target, Route]) -> list[Target]:
        """Applies each one's deltas, a step at a time."""
        failed: list[Target] = []
        for depth in range(max(map(len, routes.values()), default=0)):
            steps = {
                target: route[depth] for target, route in routes.items() if depth < len(route) and target not in failed
            }
            deltas = self._deltas(steps)
            columns = [each.data for each in deltas], list(deltas.values()), [steps[each].undo for each in deltas]
            applied = in_parallel(_native.apply_delta, *columns)
            failed += _without(list(steps), list(itertools.compress(deltas, applied)))
        return failed

    def _deltas(self, steps: dict[Target, Step]) -> dict[Target, Bytes]:
        wants, tags = {}, {}
        for target, (entry, _) in steps.items():
            assert entry.delta
            want = wants[target] = _Want(delta_id(target.chunk, entry), np.empty(entry.delta.nbytes, np.uint8))
            tags[want] = sorted(entry.delta.tags, key=lambda tag: tag not in self._local)

        def from_tags(left: list[_Want]) -> list[_Want]:
            for choice in range(max((len(tags[want]) for want in left), default=0)):
                keys = [self._repository.key("delta", want.id, tags[want][choice % len(tags[want])]) for want in left]
                left = self._get(keys, left)
            return left

        far = [want for want in tags if self._own and tags[want][0] not in self._local]
        missing = from_tags(_without(list(tags), far)) + self._once_for_this_host(far, [from_tags])
        return {target: want.data for target, want in wants.items() if want not in missing}

    def _from_homes(self, targets: list[Target]) -> list[Target]:
        sources = {target: self._history.sources(target.chunk, self._number, self._local) for target in targets}
        return self._from(sources, lambda id, tag: self._repository.key("whole", id, tag))

    def _from_older_copies(self, targets: list[Target]) -> list[Target]:
        def copies(chunk: Chunk) -> Iterator[Source]:
            assert self._own
            earlier = itertools.islice(self._history.earlier(chunk, self._number), 1, 1 + _OLDEST_COPY_VERSIONS)
            return (Source(self._own, entry, route) for _, entry, route in earlier if route)

        sources = {target: copies(target.chunk) for target in targets}
        return self._from(sources, lambda id, tag: self._repository.key("copy", id, tag), replaces=True)

    def _from(
        self, sources: dict[Target, Iterator[Source]], key: Callable[[str, str], str], *, replaces: bool = False
    ) -> list[Target]:
        """Tries each target's sources in turn."""
        left, missing = list(sources), []
        while left:
            tried = {target: source for target in left if (source := next(sources[target], None))}
            missing += _without(left, list(tried))
            keys = {target: key(whole_id(target.chunk, source.entry), source.tag) for target, source in tried.items()}
            left = self._get(list(keys.values()), list(tried))
            found = _without(list(tried), left)
            left += self.advance({target: tried[target].route for target in found})
            if replaces and found:
                self._cache.delete([keys[target] for target in found])
        return missing

    def _once_for_this_host(self, wants: list[_Want], stages: Sequence[_Stage]) -> list[_Want]:
        """Reads this host's copies, waits for those that another process is fetching, and fetches the rest."""
        missing: list[_Want] = []
        deadline = time.monotonic() + 2 * _FETCH_SECONDS
        while wants := self._get_copies(wants):
            mine = wants
            if time.monotonic() < deadline:
                with _turn_on_this_host(self._repository.name):
                    absent = self._put_absent(self._own_keys("fetching", wants), b"", _FETCH_SECONDS)
                mine = list(itertools.compress(wants, absent))
            if not mine:
                time.sleep(_POLL_SECONDS)
                continue
            wants = _without(wants, mine)
            try:
                # The last one to fetch them may have finished since the look above.
                left = self._get_copies(mine)
                for stage in stages:
                    before, left = left, stage(left) if left else []
                    if filled := _without(before, left):
                        copies = self._own_keys("copy", filled)
                        self._cache.put(copies, [want.data for want in filled], ttl=_COPY_SECONDS)
                missing += left
            finally:
                self._cache.delete(self._own_keys("fetching", mine))
        return missing

    def _volunteer(self, wants: list[_Want]) -> list[_Want]:
        """Returns those that no other host has said it will hold, and says that this one will."""
        assert self._own
        keys, own, began = self._holder_keys(wants), self._own.encode(), time.monotonic()
        if any(self._put_absent(keys, own, _COPY_SECONDS)):
            # Of hosts that race, the last to put wins. One that is slower than this only costs a second fetch.
            time.sleep(time.monotonic() - began)
        return [want for want, holder in zip(wants, self._read(keys), strict=True) if holder in (b"", own)]

    def _from_holders(self, wants: list[_Want]) -> list[_Want]:
        tags = dict(zip(wants, self._read(self._holder_keys(wants)), strict=True))
        left = [want for want in wants if tags[want] and tags[want] != (self._own or "").encode()]
        missing = _without(wants, left)
        while left:
            flags = [self._repository.key("fetching", want.id, tags[want].decode()) for want in left]
            coming = list(itertools.compress(left, self._cache.exists(flags)))
            left = self._get([self._repository.key("copy", want.id, tags[want].decode()) for want in left], left)
            missing += _without(left, coming)
            if left := _without(left, missing):
                time.sleep(4 * _POLL_SECONDS)
        return missing

    def _put_absent(self, keys: list[str], value: bytes, ttl: float) -> list[bool]:
        """Says of each key whether it was absent."""
        absent = [not status for status in self._cache.exists(keys)]
        if any(absent):
            self._cache.put(list(itertools.compress(keys, absent)), [value] * sum(absent), ttl=ttl)
        return absent

    def _read(self, keys: list[str]) -> list[bytes]:
        """Hints, which may as well be missing."""
        try:
            return [found or b"" for found in self._cache.get(keys)]
        except UnavailableError:
            return [b""] * len(keys)

    def _get_copies(self, wants: list[_Want]) -> list[_Want]:
        return self._get(self._own_keys("copy", wants), wants)

    def _get(self, keys: list[str], items: list[_Item]) -> list[_Item]:
        """Returns those that were not there."""
        if not items:
            return []
        results = self._cache.get_into(keys, [item.data for item in items])
        self.fetched_bytes += sum(len(item.data) for item in itertools.compress(items, results))
        return [item for item, status in zip(items, results, strict=True) if not status]

    def _own_keys(self, kind: Kind, wants: list[_Want]) -> list[str]:
        return [self._repository.key(kind, want.id, self._own) for want in wants]

    def _holder_keys(self, wants: list[_Want]) -> list[str]:
        return [self._repository.key("holder", want.id) for want in wants]


@contextlib.contextmanager
def _turn_on_this_host(name: str) -> Iterator[None]:
    """A lock that ends with its process. Going on without it, as behind a stopped one, risks only a second fetch."""
    deadline = time.monotonic() + _TURN_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:
            try:
                lock.bind(f"\0tensorway-weights-{content_id(name.encode())}")
                break
            except OSError:
                time.sleep(_POLL_SECONDS / 10)
        yield


def _without(items: list[_Item], others: list[_Item]) -> list[_Item]:
    gone = set(others)
    return [item for item in items if item not in gone]


def _among(wants: list[_Want], targets: list[Target], targets_of: dict[_Want, Target]) -> list[_Want]:
    return [want for want in wants if targets_of[want] in targets]
