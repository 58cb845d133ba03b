"""What is stored about a version, and the keys of its parts.

A chunk lies whole at each of its homes, as some recent version had it. Deltas lead from there to the other versions,
forward or back. So a publisher can commit a version with its deltas alone, and bring the homes up to date afterwards.
"""

import functools
import math
import zlib
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import xxhash

from tensorway.errors import VersionError
from tensorway.weights.chunks import Checksum, Chunk, Spec, add_up
from tensorway.weights.errors import WeightsError

FORMAT = 1

_Record = TypeVar("_Record")


@dataclass(frozen=True, kw_only=True)
class Version:
    """One state of a model's tensors."""

    number: int
    digest: str
    """Depends on the names, dtypes, shapes and bytes alone."""
    nbytes: int
    delta_bytes: int
    """What a subscriber that holds the version before must fetch."""
    fetched_bytes: int = 0
    """What `load_into` did fetch."""


class Layout(msgspec.Struct, frozen=True, dict=True):
    """The tensors and how they were sharded, which most versions have in common."""

    specs: list[Spec]
    shards: list[Chunk]
    ties: dict[str, str]
    """The tensors that have no shards, since they are another's."""

    @functools.cached_property
    def chunks(self) -> list[Chunk]:
        return [chunk for shard in self.shards for chunk in shard.split()]

    @functools.cached_property
    def chunks_by_name(self) -> dict[str, list[Chunk]]:
        found: dict[str, list[Chunk]] = {spec.name: [] for spec in self.specs}
        for chunk in self.chunks:
            found[chunk.spec.name].append(chunk)
        return found | {name: found[other] for name, other in self.ties.items()}

    @property
    def elements(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.specs if spec.name not in self.ties)

    def checksums(self, entries: "dict[Chunk, Entry]") -> dict[Spec, Checksum]:
        chunks = self.chunks_by_name
        return {spec: add_up(entries[chunk].checksum for chunk in chunks[spec.name]) for spec in self.specs}


class Home(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A node that has a chunk whole: as version `base` had it, or by now as the entry's own version has it."""

    tag: str
    base: int
    behind_bytes: int = 0
    """The size of the deltas since then."""


class Delta(msgspec.Struct, frozen=True, array_like=True, gc=False):
    before: Checksum
    nbytes: int
    tags: tuple[str, ...]


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A chunk in one version."""

    checksum: Checksum
    since: int
    """The version that gave it these bytes."""
    homes: tuple[Home, ...]
    delta: Delta | None = None
    """From the version before. A chunk that changed and has none was sent whole."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """Storing this commits a version."""

    number: int
    lineage: str
    """Differs after the name has been removed, when the numbers start again."""
    digest: str
    nbytes: int
    delta_bytes: int
    published_at: float
    oldest_kept: int
    oldest_known: int
    """The oldest version whose manifest, and whose delta to the next, are still there."""
    layout: str
    entries: list[Entry]
    """One for each of the layout's chunks."""
    files: dict[str, list[str]]
    """A folder's other files, such as its configuration, as the ids of their pieces."""

    def version(self, fetched_bytes: int = 0) -> Version:
        shown = {name: getattr(self, name) for name in ("number", "digest", "nbytes", "delta_bytes")}
        return Version(**shown, fetched_bytes=fetched_bytes)


def encode(record: Manifest | Layout) -> bytes:
    return bytes([FORMAT]) + zlib.compress(msgspec.msgpack.encode(record), 1)


def decode(stored: bytes, kind: type[_Record], name: str) -> _Record:
    if stored[:1] > bytes([FORMAT]):
        raise VersionError(f"A newer release of Tensorway published {name!r}. Upgrade this one.")
    try:
        return msgspec.msgpack.decode(zlib.decompress(stored[1:]), type=kind)
    except (zlib.error, msgspec.MsgspecError) as error:
        raise WeightsError(f"A record of {name!r} is not valid: {error}. Run 'tensorway weights rm {name}'.") from None


# A publisher that has lost its name may still put what it was about to, and a write-once key gives any value that was
# put. So an id always covers the content.


def content_id(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def whole_id(chunk: Chunk, entry: Entry) -> str:
    return content_id(msgspec.msgpack.encode((chunk, entry.since, entry.checksum)))


def delta_id(chunk: Chunk, entry: Entry) -> str:
    assert entry.delta
    return content_id(msgspec.msgpack.encode((chunk, entry.since, entry.checksum, entry.delta.before)))
