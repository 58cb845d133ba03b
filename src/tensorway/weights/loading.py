"""Brings tensors to one version: finds out what each chunk of them holds, and takes its deltas or fetches it whole."""

import random
from dataclasses import dataclass

import numpy as np

from tensorway.errors import UsageError
from tensorway.weights.chunks import Bytes, Checksum, Chunk, Spec
from tensorway.weights.errors import WeightsError
from tensorway.weights.fetching import Fetcher, Target
from tensorway.weights.history import History, Snapshot
from tensorway.weights.tensors import Progress, Scratch, Shard, batches, checksums, in_parallel, no_progress

_SAMPLES = 8

# A subscriber that is sharded unlike the publisher holds only part of some chunks, whose checksums it cannot compute.
# So for each such part, by its own checksum, it remembers that of the chunk which it came from.
PartialChunks = dict[Chunk, tuple[Checksum, Checksum]]


@dataclass(eq=False)
class _Part:
    """What a shard has of a published chunk."""

    shard: Shard
    chunk: Chunk
    box: Chunk

    @property
    def is_whole(self) -> bool:
        return self.box.shape == self.chunk.shape


class Loading:
    def __init__(
        self,
        shards: dict[str, Shard],
        partial_chunks: PartialChunks,
        *,
        may_hold_anything: bool = False,
        is_new: bool = False,
        progress: Progress = no_progress,
    ) -> None:
        """`is_new` is for tensors that were just made, and that may be only some of the version's."""
        self.has_written = False
        self.fetched_bytes = 0
        self._shards = shards
        self._partial_chunks = partial_chunks
        self._may_hold_anything = may_hold_anything
        self._is_new = is_new
        self._progress = progress
        self._scratch = Scratch()

    def run(self, history: History, snapshot: Snapshot) -> bool:
        """Returns False if some chunk was nowhere to be found. It may then be run again, for any version."""
        shards = self._distinct_shards(snapshot)
        parts = [
            _Part(shard, chunk, box)
            for shard in shards
            for chunk in snapshot.layout.chunks_by_name[shard.spec.name]
            if (box := shard.box.overlap(chunk)).nbytes
        ]
        entangled = _entangled(shards)
        groups = list(batches([part for part in parts if part.shard not in entangled], lambda part: part.chunk.nbytes))
        # Hosts that start together then fetch different chunks first, and get the others from each other.
        start = random.SystemRandom().randrange(len(groups) or 1)
        # One at a time, or a delta would be added twice to the memory that two of them share.
        groups = groups[start:] + groups[:start] + [[part] for part in parts if part.shard in entangled]
        is_unknown = self._is_new or (self._may_hold_anything and len(groups) > 2 and _is_unknown(parts, history))
        fetcher = Fetcher(history, snapshot.manifest.number)
        done, total = 0, sum(part.box.nbytes for part in parts)
        try:
            for group in groups:
                if not self._load(group, history, snapshot, fetcher, is_unknown):
                    return False
                self._progress(done := done + sum(part.box.nbytes for part in group), total)
        finally:
            self.fetched_bytes += fetcher.fetched_bytes
        shared = [part for part in parts if part.shard in entangled]
        for part, held in zip(shared, self._held(shared), strict=True):
            if held != snapshot.entries[part.chunk].checksum:
                raise WeightsError(
                    f"{part.shard.spec.name} shares memory with a tensor that was published apart from it."
                )
        return True

    def _distinct_shards(self, snapshot: Snapshot) -> list[Shard]:
        """Without those that are tied to another. Raises unless they can hold the version."""
        published = {spec.name: spec for spec in snapshot.layout.specs}
        ours = {name: shard.spec for name, shard in self._shards.items()}
        if not self._is_new and ours != published:
            known = {shard.identity for name, shard in self._shards.items() if name in published and shard.spec.nbytes}
            tied = [name for name, shard in self._shards.items() if name not in published and shard.identity in known]
            remedy = f" Leave out {', '.join(tied)}, which a tied tensor will fill." if tied else ""
            raise UsageError(_mismatch(ours, published, snapshot.manifest.number) + remedy)
        distinct: dict[object, Shard] = {}
        for name, shard in self._shards.items():
            first = distinct.setdefault(shard.identity, shard)
            if (
                first is not shard
                and shard.box.nbytes
                and snapshot.checksums[first.spec] != snapshot.checksums[shard.spec]
            ):
                raise UsageError(
                    f"{first.spec.name} and {name} are one tensor here, but differ in version "
                    f"{snapshot.manifest.number}. Untie them."
                )
        return [shard for shard in distinct.values() if shard.box.nbytes]

    def _held(self, parts: list[_Part]) -> list[Checksum | None]:
        """The checksum of the chunk that each part is from, if that is known."""
        found = checksums([(part.shard, part.box) for part in parts])
        return [self._of_chunk(part, own) for part, own in zip(parts, found, strict=True)]

    def _of_chunk(self, part: _Part, own: Checksum) -> Checksum | None:
        if part.is_whole:
            return own
        remembered, whole = self._partial_chunks.get(part.box, (None, None))
        return whole if remembered == own else None

    def _load(
        self, parts: list[_Part], history: History, snapshot: Snapshot, fetcher: Fetcher, is_unknown: bool
    ) -> bool:
        data = {} if is_unknown else {part: part.shard.read(part.box) for part in parts}
        own = dict(
            zip(data, in_parallel(Chunk.checksum, [part.box for part in data], list(data.values())), strict=True)
        )
        targets, routes, staged = {}, {}, set()
        self._scratch.reset()
        for part in parts:
            held = self._of_chunk(part, own[part]) if part in own else None
            if held == snapshot.entries[part.chunk].checksum:
                continue
            route = history.route(part.chunk, held, snapshot.manifest.number) if held else None
            memory = part.shard.memory(part.box) if part.is_whole else None
            if memory is None:
                memory = self._scratch.take(part.chunk.nbytes)
                staged.add(part)
                if route:
                    _view(memory, part)[...] = data[part].reshape(*part.box.shape, -1)
            target = targets[part] = Target(part.chunk, memory)
            if route:
                routes[target] = route
            self.has_written = True
            part.shard.mark_changed()
        whole = [target for target in targets.values() if target not in routes]
        if fetcher.fill(whole + fetcher.advance(routes)):
            return False
        for part in staged:
            content = np.ascontiguousarray(_view(targets[part].data, part)).reshape(-1)
            part.shard.write(part.box, content)
            if not part.is_whole:
                self._partial_chunks[part.box] = part.box.checksum(content), snapshot.entries[part.chunk].checksum
        return True


def _view(data: Bytes, part: _Part) -> Bytes:
    """The part's place among its chunk's bytes."""
    return data.reshape(*part.chunk.shape, -1)[part.box.within(part.chunk)]


def _is_unknown(parts: list[_Part], history: History) -> bool:
    """Whether a sample shows no trace of a recent version, so that reading the rest would only cost time."""
    whole = [part for part in parts if part.is_whole]
    # By bytes, or the sample could fall on one small tensor of each layer.
    weights = [part.chunk.nbytes for part in whole]
    samples = random.Random(0).choices(whole, weights, k=_SAMPLES) if whole else []
    found = checksums([(part.shard, part.box) for part in samples])
    return bool(samples) and not any(map(history.has_seen, [part.chunk for part in samples], found))


def _entangled(shards: list[Shard]) -> set[Shard]:
    """Those that may share some memory with another, as a view of a fused tensor does."""
    found, reach = set(), None
    for shard in sorted(shards, key=lambda shard: shard.extent):
        device, start, end = shard.extent
        if reach and reach.extent[0] == device and start < reach.extent[2]:
            found |= {reach, shard}
        if not reach or (device, end) > reach.extent[::2]:
            reach = shard
    return found


def _mismatch(ours: dict[str, Spec], published: dict[str, Spec], number: int) -> str:
    def describe(spec: Spec | None) -> str:
        return f"{spec.dtype}{list(spec.shape)}" if spec else "missing"

    names = [name for name in published | ours if ours.get(name) != published.get(name)]
    shown = (
        f"{name} is {describe(ours.get(name))} here and {describe(published.get(name))} there" for name in names[:3]
    )
    more = f"; and {len(names) - 3} more differ" if len(names) > 3 else ""
    return f"These tensors are not those of version {number}: {'; '.join(shown)}{more}. Nothing was changed."
