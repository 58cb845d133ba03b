"""Lists and removes names."""

import contextlib

from tensorway.errors import UnavailableError
from tensorway.weights.claim import Claim
from tensorway.weights.errors import WeightsError
from tensorway.weights.manifest import Manifest
from tensorway.weights.repository import PINNED, Repository


def kept_versions(address: str | None) -> dict[str, list[Manifest]]:
    """By name. One that has none is still on its first version, or its publisher died there."""
    with contextlib.closing(Repository("any", address)) as repository:
        found: dict[str, list[Manifest]] = {}
        for name in sorted({key.name for key in repository.keys_of_every_name() if key.kind in PINNED}):
            named = repository.renamed(name)
            numbers = range(newest.oldest_kept, newest.number + 1) if (newest := named.newest()) else ()
            found[name] = [manifest for number in numbers if (manifest := named.manifest(number))]
        return found


def remove(name: str, address: str | None) -> None:
    with (
        contextlib.closing(Repository(name, address)) as repository,
        contextlib.closing(Claim(repository)) as claim,
    ):
        if not (keys := {key for key in claim.acquire() if key.kind != "claim"}):
            raise WeightsError(f"Nothing is published as {name!r}. See 'tensorway weights ls'.")
        # The manifests go first, and from the oldest, so that no search ends at a version that has lost its data.
        manifests = sorted((key for key in keys if key.kind == "manifest"), key=lambda key: key.id.zfill(20))
        reached = [repository.delete(key.text for key in step) for step in (manifests, keys.difference(manifests))]
        if not all(reached):
            raise UnavailableError(f"A node is down, and may still hold part of {name!r}. Remove it again later.")
