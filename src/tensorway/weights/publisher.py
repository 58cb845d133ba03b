"""Publishes versions: stage the data, commit the manifest, then free what no version needs any more."""

import contextlib
import logging
import math
import operator
import secrets
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Self

import torch

from tensorway.cache.messages import MAX_REPLICAS
from tensorway.errors import TensorwayError, UnavailableError, UsageError
from tensorway.weights.chunks import CHUNK_BYTES, Chunk, digest
from tensorway.weights.claim import Claim
from tensorway.weights.config import CONFIG, main_dtype, with_dtype
from tensorway.weights.errors import InterruptedPublishError, NoRoomError
from tensorway.weights.history import History
from tensorway.weights.manifest import Entry, Layout, Manifest, Version, content_id, encode
from tensorway.weights.ranks import Ranks
from tensorway.weights.repository import Key, Repository
from tensorway.weights.staging import Carried, Staging, room_for_data
from tensorway.weights.sweeping import catch_up, make_room, sweep
from tensorway.weights.tensors import Progress, Shard, no_progress, shards_of

MAX_KEEP = 1024
# Deltas outlast their versions, for subscribers that have fallen behind: this many, up to this share of the model.
# Any publisher that lacks room deletes them.
_CATCH_UP_VERSIONS = 16
_CATCH_UP_SHARE = 0.25

log = logging.getLogger("tensorway.weights")


class Publisher:
    """Stores versions of a model's tensors under `name`, of which the last `keep` are never evicted.

    `replicas` is the number of nodes that hold each version. A name has one publisher at a time.
    """

    def __init__(self, name: str, address: str | None = None, *, keep: int = 2, replicas: int = 1) -> None:
        self._keep, self._replicas = operator.index(keep), operator.index(replicas)
        if not 1 <= self._keep <= MAX_KEEP:
            raise UsageError(f"keep is {keep}. Pass a number of versions from 1 to {MAX_KEEP}.")
        if not 1 <= self._replicas <= MAX_REPLICAS:
            raise UsageError(f"replicas is {replicas}. Pass a number from 1 to {MAX_REPLICAS}.")
        self._repository = Repository(name, address, replicas=self._replicas)
        self._lock = threading.Lock()
        self._history: History | None = None
        self._highest_number = 0
        self._carried = Carried()
        self._claims: list[Claim] = []  # at most one, where the finalizer can reach it
        self._may_have_leaked = False
        self._finalizer = weakref.finalize(self, _close, self._claims, self._repository)

    def publish(self, tensors: Mapping[str, torch.Tensor]) -> Version:
        """Stores the tensors as the next version. Leave them unchanged until it returns.

        With DTensors, every rank of their mesh calls this, and stores its own shards.
        """
        return self._publish(tensors)

    def close(self) -> None:
        """Lets another publisher have the name. The versions stay."""
        with self._lock:
            self._finalizer()
            self._carried.copies.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _publish(
        self,
        tensors: Mapping[str, torch.Tensor],
        files: Mapping[str, bytes] | None = None,
        progress: Progress = no_progress,
    ) -> Version:
        with self._lock:
            if not self._finalizer.alive:
                raise UsageError("This publisher is closed. Make another.")
            ranks = Ranks(tensors.values() if isinstance(tensors, Mapping) else ())
            shards: dict[str, Shard] = {}
            layout, boxes = ranks.lay_out(lambda: shards.update(shards_of(tensors)) or shards)
            if not layout.specs:
                raise UsageError("There are no tensors to publish. Pass a model's state_dict().")
            parts = [(shards[box.spec.name], chunk) for box in layout.shards if box in boxes for chunk in box.split()]
            was_interrupted, remedies = False, iter([lambda: make_room(self._repository), self._catch_up])
            while True:
                try:
                    return self._attempt(ranks, layout, parts, files, progress)
                except InterruptedPublishError:
                    if was_interrupted:
                        raise
                    was_interrupted = True
                    # A node that lost data has lost the heartbeats too, which the claim may not have noticed yet.
                    for claim in self._claims:
                        claim.close()
                except NoRoomError:
                    if not any(map(ranks.on_leader, remedies)):
                        raise

    def _attempt(
        self,
        ranks: Ranks,
        layout: Layout,
        parts: list[tuple[Shard, Chunk]],
        files: Mapping[str, bytes] | None,
        progress: Progress,
    ) -> Version:
        newest, number, room = ranks.on_leader(lambda: self._begin(layout))
        self._adopt(newest)
        stagings: list[Staging] = []

        def stage() -> dict[Chunk, Entry]:
            base = self._history_before(number)
            stagings.append(
                Staging(
                    self._repository, base, number, parts, replicas=self._replicas, room=room, carried=self._carried
                )
            )
            return stagings[0].stage(progress)

        try:
            entries = {chunk: entry for each in ranks.on_each(stage).values() for chunk, entry in each.items()}
            manifest, proposal = ranks.on_leader(lambda: self._commit(number, layout, entries, files))
        except BaseException as error:
            # With a node away, the manifest may yet turn up, and then it needs its data.
            if ranks.is_leader and not isinstance(error, UnavailableError):
                with contextlib.suppress(TensorwayError):
                    self._sweep(self._repository.keys())
            raise
        self._highest_number = number

        def tidy() -> None:
            # The version is published, whatever happens here. The next one makes up for it.
            with contextlib.suppress(UnavailableError):
                if ranks.is_leader:
                    self._delete_displaced(manifest)
                # A successor deletes the proposal before it relies on any chunk.
                stagings[0].refresh_homes(lambda: self._repository.records.exists([proposal]).ok)

        ranks.on_each(tidy)
        if ranks.is_leader:
            self._repository.delete([proposal])
        self._may_have_leaked = False
        return manifest.version()

    def _begin(self, layout: Layout) -> tuple[Manifest | None, int, dict[str, int]]:
        """Takes the name and frees what a failure has left. Returns the newest manifest, next number and room."""
        if not (self._claims and self._claims[0].holds()):
            while self._claims:
                self._claims.pop().close()
            keys = (claim := Claim(self._repository)).acquire()
            self._claims.append(claim)
            self._sweep(keys)
        elif self._may_have_leaked or self._repository.newest() != (self._history and self._history.newest):
            self._sweep(self._repository.keys())
        newest = self._history.newest if self._history else None
        self._highest_number = max(self._highest_number, newest.number if newest else 0)
        number, room = self._highest_number + 1, room_for_data(self._repository, layout.chunks)
        self._check_room(layout, self._history_before(number), room)
        self._may_have_leaked = True
        return newest, number, room

    def _history_before(self, number: int) -> History | None:
        """None also if the nodes have lost the version before. This one then starts afresh, under its own number."""
        return self._history if self._history and self._history.newest.number == number - 1 else None

    def _adopt(self, newest: Manifest | None) -> None:
        if not self._history or newest != self._history.newest:
            self._history = History(self._repository, newest, self._history) if newest else None

    def _check_room(self, layout: Layout, base: History | None, room: dict[str, int]) -> None:
        """Before a version that cannot fit has evicted other namespaces' values."""
        last = base.snapshot(base.newest.number) if base else None
        new_bytes = sum(chunk.nbytes for chunk in layout.chunks if not last or chunk not in last.entries)
        if new_bytes * min(self._replicas, len(room)) > sum(room.values()):
            raise self._repository.no_space()

    def _catch_up(self) -> bool:
        return bool(self._history and self._claims and catch_up(self._history, self._claims[0]))

    def _commit(
        self, number: int, layout: Layout, entries: dict[Chunk, Entry], files: Mapping[str, bytes] | None
    ) -> tuple[Manifest, str]:
        """Returns the manifest, and the key of its proposal."""
        repository, last = self._repository, self._history.newest if self._history else None
        base, stored_layout = self._history_before(number), encode(layout)
        oldest_kept = max(number - self._keep + 1, base.newest.oldest_kept) if base else number
        nbytes = sum(chunk.nbytes for chunk in entries)
        manifest = Manifest(
            number=number,
            lineage=last.lineage if last else secrets.token_hex(8),
            digest=digest(layout.checksums(entries)),
            nbytes=sum(spec.nbytes for spec in layout.specs),
            delta_bytes=sum(
                entry.delta.nbytes if entry.delta else chunk.nbytes
                for chunk, entry in entries.items()
                if entry.since == number
            ),
            published_at=time.time(),
            oldest_kept=oldest_kept,
            oldest_known=_oldest_known(base, oldest_kept, entries.values(), nbytes) if base else number,
            layout=content_id(stored_layout),
            entries=[entries[chunk] for chunk in layout.chunks],
            files=self._inherited_files(layout) if files is None else self._store_files(files),
        )
        layout_key = repository.key("layout", manifest.layout)
        if not repository.records.exists([layout_key]).ok:
            repository.put_records([layout_key], [stored_layout])
        # The files, or several ranks between them, may have taken the room that staging leaves to replace a chunk.
        stored, largest = encode(manifest), max((chunk.nbytes for chunk in entries), default=0)
        if max(repository.pinnable_bytes().values(), default=math.inf) < largest + 2 * len(stored):
            raise repository.no_space()
        # This process may stall after its last check, and commit once another has the name. That one finds the proposal
        # and commits the same bytes, so the late put changes nothing.
        proposal = repository.key("proposal", content_id(stored))
        for key in (proposal, repository.key("manifest", number)):
            self._claims[0].check()
            repository.put_records([key], [stored])
        if not base:
            repository.put_signposts(number)
        return manifest, proposal

    def _store_files(self, files: Mapping[str, bytes]) -> dict[str, list[str]]:
        ids = {}
        for name, content in files.items():
            pieces = [content[start : start + CHUNK_BYTES] for start in range(0, len(content), CHUNK_BYTES)]
            ids[name] = list(map(content_id, pieces))
            self._repository.put_records([self._repository.key("file", id, id) for id in ids[name]], pieces)
        return ids

    def _inherited_files(self, layout: Layout) -> dict[str, list[str]]:
        """A folder's configuration still describes the model that a trainer has made of it."""
        last = self._history.snapshot(self._history.newest.number) if self._history else None
        shapes = {(spec.name, spec.shape) for spec in layout.specs}
        if not last or not last.manifest.files:
            return {}
        other = next((each.name for each in last.layout.specs if (each.name, each.shape) not in shapes), None)
        # Transformers renames and fuses some models' tensors as it loads them.
        if other and layout.elements != last.layout.elements:
            log.warning(
                "This version of %r lacks %s, or has it in another shape, so it drops the configuration. "
                "To bring one back, publish a folder.",
                self._repository.name,
                other,
            )
            return {}
        files, dtype = last.manifest.files, main_dtype(layout)
        if dtype and dtype != main_dtype(last.layout) and (config := self._repository.file(files.get(CONFIG, []))):
            return files | self._store_files({CONFIG: with_dtype(config, dtype)})
        return files

    def _delete_displaced(self, manifest: Manifest) -> None:
        before = self._history.needed_keys() if self._history else set()
        self._adopt(manifest)
        assert self._history
        if self._claims[0].holds():
            # A node that is down keeps its share until a publisher next takes the name.
            displaced = before - self._history.needed_keys()
            records = {key for key in displaced if self._repository.is_record(key)}
            self._repository.delete(records)
            self._repository.data.delete(list(displaced - records))

    def _sweep(self, keys: set[Key]) -> None:
        self._history = sweep(self._repository, self._claims[0], keys)
        self._may_have_leaked = False


def _oldest_known(history: History, oldest_kept: int, entries: Iterable[Entry], nbytes: int) -> int:
    """As far back as a kept version's homes reach, or as is worth keeping for subscribers."""
    newest = history.newest.number
    oldest, spare = newest, _CATCH_UP_SHARE * nbytes
    while oldest > newest + 1 - _CATCH_UP_VERSIONS and (snapshot := history.snapshot(oldest)):
        if (spare := spare - snapshot.manifest.delta_bytes) < 0:
            break
        oldest -= 1
    return max(min(oldest, history.oldest_needed(oldest_kept, entries)), history.newest.oldest_known)


def _close(claims: list[Claim], repository: Repository) -> None:
    while claims:
        claims.pop().close()
    repository.close()
