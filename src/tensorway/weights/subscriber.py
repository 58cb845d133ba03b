"""Follows a name's versions, and brings tensors to one of them with as few bytes as it can."""

import math
import operator
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Self

import torch

from tensorway.errors import TensorwayError, UnavailableError, UsageError
from tensorway.units import check_seconds
from tensorway.weights.errors import WeightsError
from tensorway.weights.history import History, Snapshot
from tensorway.weights.loading import Loading, PartialChunks
from tensorway.weights.manifest import Manifest, Version
from tensorway.weights.repository import Repository
from tensorway.weights.tensors import Progress, batches, empty, no_progress, shards_of

# A publisher that is far faster than this subscriber can displace each version before it has been read.
_ATTEMPTS = 8
_POLL_SECONDS = (0.005, 0.1)
_SEARCH_SECONDS = 2.0


class Subscriber:
    """Reads the versions that are published under `name`."""

    def __init__(self, name: str, address: str | None = None) -> None:
        self._repository = Repository(name, address)
        self._lock = threading.Lock()
        self._history: History | None = None
        self._loaded: Manifest | None = None
        self._partial_chunks: PartialChunks = {}
        self._is_closed = False

    def load_into(
        self, tensors: Mapping[str, torch.Tensor], *, version: int | None = None, wait: float | None = None
    ) -> Version | None:
        """Makes the tensors equal to a version, by default the newest, in place and whatever they held.

        With `wait`, it waits that many seconds for a version newer than the last that it loaded, or for `version`,
        and returns None if none comes.
        """
        return self._load_into(tensors, version, wait)

    def tensors(self, *, version: int | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each name of one version, by default the newest, with a new tensor on the CPU."""
        return self._tensors(self._snapshot(version))

    def close(self) -> None:
        self._is_closed = True
        self._repository.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load_into(
        self,
        tensors: Mapping[str, torch.Tensor],
        version: int | None,
        wait: float | None,
        progress: Progress = no_progress,
    ) -> Version | None:
        shards = shards_of(tensors, writable=True)
        with self._lock:
            if not (history := self._find(version, wait)):
                return None
            loading = Loading(shards, self._partial_chunks, may_hold_anything=self._loaded is None, progress=progress)
            try:
                manifest = self._load(loading, history, version)
            except TensorwayError as error:
                if not loading.has_written:
                    raise
                raise (UnavailableError if isinstance(error, UnavailableError) else WeightsError)(
                    f"{error} The tensors were partly written and hold no whole version; the next load_into mends them."
                ) from None
            finally:
                # So that after any failure, a call with `wait` does not wait with tensors that hold no version.
                if loading.has_written:
                    self._loaded = None
            self._loaded = manifest
            return manifest.version(loading.fetched_bytes)

    def _files(self, snapshot: Snapshot) -> dict[str, bytes]:
        repository, files = self._repository, {}
        for name, ids in snapshot.manifest.files.items():
            if (content := repository.file(ids)) is None:
                raise WeightsError(
                    f"{name!r} of {repository.name!r} is on no node that is up. Publish the folder again."
                )
            files[name] = content
        return files

    def _snapshot(self, version: int | None = None, wait: float | None = None) -> Snapshot:
        with self._lock:
            if not (history := self._find(version, wait)):
                wanted = "a version" if version is None else f"version {version}"
                raise WeightsError(f"Nobody published {wanted} of {self._repository.name!r} within {wait:g} s.")
            return history.kept(history.newest.number if version is None else version)

    def _tensors(self, snapshot: Snapshot) -> Iterator[tuple[str, torch.Tensor]]:
        for specs in batches(snapshot.layout.specs, lambda spec: spec.nbytes):
            made = {spec.name: empty(spec) for spec in specs}
            loading = Loading(shards_of(made, writable=True), {}, is_new=True)
            with self._lock:
                history = self._history or self._find(None, None)
                assert history
                self._load(loading, history, snapshot.manifest.number, snapshot.manifest.digest)
            del loading
            while made:
                name = next(iter(made))
                yield name, made.pop(name)

    def _load(self, loading: Loading, history: History, version: int | None, digest: str | None = None) -> Manifest:
        for attempt in range(_ATTEMPTS):
            snapshot = history.kept(history.newest.number if version is None else version)
            if digest not in (None, snapshot.manifest.digest):
                raise WeightsError(f"Version {version} of {self._repository.name!r} was replaced. Read it again.")
            if loading.run(history, snapshot):
                return snapshot.manifest
            before, self._history = history.newest, None
            history = self._find(None, None) or history
            if attempt and history.newest == before:
                break
        raise WeightsError(
            f"Part of version {snapshot.manifest.number} of {self._repository.name!r} is on no node that is up. "
            "Start that node, or publish again."
        )

    def _find(self, version: int | None, wait: float | None) -> History | None:
        """Reads the newest manifest. Returns None if `wait` runs out first."""
        repository = self._repository
        if self._is_closed:
            raise UsageError("This subscriber is closed. Make another.")
        if version is not None and operator.index(version) < 1:
            raise UsageError(f"version is {version}. Versions are numbered from 1.")
        if wait is None:
            if not (newest := repository.newest()):
                raise WeightsError(
                    f"Nothing is published as {repository.name!r} at {repository.data.address}. "
                    "See 'tensorway weights ls', or wait for its first version."
                )
        elif not (newest := self._await(version, wait if wait in (0, math.inf) else check_seconds(wait, name="wait"))):
            return None
        if not self._history or newest != self._history.newest:
            self._history = History(repository, newest, self._history)
            self._history.forget_snapshots()
        return self._history

    def _await(self, version: int | None, seconds: float) -> Manifest | None:
        repository, last, began = self._repository, self._loaded, time.monotonic()
        number, search_at = 0, began
        while True:
            now = time.monotonic()
            is_over = now - began >= seconds
            try:
                # A search costs more than a look for the next number, which misses one that has come and gone.
                if is_over or now >= search_at or repository.has_manifests([number + 1])[0]:
                    number = repository.newest_number()
                    newest = repository.manifest(number) if number >= (version or 1) else None
                    if newest and (version or not last or _is_newer(newest, last)):
                        return newest
                    # A large model's manifest has megabytes.
                    search_at = now + max(_SEARCH_SECONDS, 100 * (time.monotonic() - now))
            except UnavailableError:
                if is_over:
                    raise
            if is_over:
                return None
            shortest, longest = _POLL_SECONDS
            time.sleep(min(max(shortest, (now - began) / 50), longest, began + seconds - now))


def _is_newer(manifest: Manifest, last: Manifest) -> bool:
    """Not by the number alone, which a new publisher may use again after the nodes have lost some versions."""
    if manifest.lineage == last.lineage and manifest.number < last.number:
        return manifest.published_at > last.published_at
    return manifest != last
