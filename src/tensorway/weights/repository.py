"""One name's keys in the cache, and how its newest version is found."""

import copy
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from tensorway._native import Batch
from tensorway.buffers import Value
from tensorway.cache.client import Cache, Results, Status
from tensorway.cache.client.admin import list_entries
from tensorway.cache.client.routing import reach
from tensorway.cache.client.write_once import WriteOnceRouter
from tensorway.cache.messages import MAX_REPLICAS
from tensorway.errors import UnavailableError, UsageError
from tensorway.weights.errors import NoRoomError
from tensorway.weights.manifest import Manifest, decode

NAMESPACE = "weights"

# Publishers pin the first six. The others expire.
Kind = Literal["manifest", "proposal", "layout", "file", "whole", "delta", "claim", "copy", "fetching", "holder"]
PINNED = ("manifest", "proposal", "layout", "file", "whole", "delta")

_NAME = re.compile(r"[\w./-]{1,128}", re.ASCII)
_KEY = re.compile(rf"\{{[^}}]+\}}({_NAME.pattern}):(\w+):(.+)", re.ASCII)
_TIMEOUT_SECONDS = 10.0
# The small records have at least this many copies, and enough that most outlast the loss of all but one replica.
_RECORD_REPLICAS = 3
_NUMBER_BITS = 32


class Key(NamedTuple):
    text: str
    name: str
    kind: str
    id: str


class Nodes(NamedTuple):
    """For each node that is up, a tag that puts a key there."""

    local: list[str]
    remote: list[str]


class Repository:
    def __init__(self, name: str, address: str | None, *, replicas: int = 1) -> None:
        if not isinstance(name, str):
            raise TypeError(f"Weights are named by a str, not {type(name).__name__}.")
        if not _NAME.fullmatch(name):
            raise UsageError(f"{name!r} cannot name weights. Use 1 to 128 letters, digits and the marks . _ - /")
        self.name = name
        # Publishers choose each copy's node themselves, to keep one on their own host.
        self._router = _reach(address, 1)
        # A stray copy of a chunk does no harm, and a delete for every node of a large cluster would outweigh a delta.
        self._router.deletes_everywhere = False
        self.data = Cache(self._router, NAMESPACE)
        try:
            self._records_router = _reach(address, min(max(2 * replicas - 1, _RECORD_REPLICAS), MAX_REPLICAS))
            self.records = Cache(self._records_router, NAMESPACE)
        except BaseException:
            self.data.close()
            raise

    @property
    def is_writable(self) -> bool:
        return not (self._router.scope and self._router.scope.read_only)

    def close(self) -> None:
        self.data.close()
        self.records.close()

    def renamed(self, name: str) -> "Repository":
        """On the same connections."""
        other = copy.copy(self)
        other.name = name
        return other

    def key(self, kind: Kind, id: str | int, tag: str | None = None) -> str:
        """With no tag it lies with the name's other records."""
        return f"{{{tag or self.name}}}{self.name}:{kind}:{id}"

    def is_record(self, key: str) -> bool:
        return not key.partition("}")[2].startswith((f"{self.name}:whole:", f"{self.name}:delta:"))

    def nodes(self) -> Nodes:
        tags = self._router.tags()
        return Nodes([tag for tag, is_local in tags if is_local], [tag for tag, is_local in tags if not is_local])

    def keys(self) -> set[Key]:
        """Asks every node for all its keys, which takes long where there are millions."""
        return {key for key in self.keys_of_every_name() if key.name == self.name}

    def keys_of_every_name(self) -> Iterator[Key]:
        for entry in list_entries(self._router, NAMESPACE.encode()):
            if match := _KEY.fullmatch(entry.key.decode(errors="replace")):
                yield Key(match[0], *match.groups())

    def put_records(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        if Status.NO_SPACE in self.answered(self.records.put(keys, values, pin=True)):
            raise self.no_space()

    def delete(self, keys: Iterable[str]) -> bool:
        """From every node. Returns whether each was reached."""
        return Status.UNAVAILABLE not in self.records.delete(list(keys))

    def manifest(self, number: int) -> Manifest | None:
        [stored] = self.records.get([self.key("manifest", number)])
        return decode(stored, Manifest, self.name) if stored else None

    def put_signposts(self, number: int) -> None:
        """Stores an empty manifest for each that the search for this one lacks."""
        # From the far end, so that no search stops at one of them.
        numbers = sorted(signposts(number) - {number}, reverse=True)
        for each, is_there in zip(numbers, self.has_manifests(numbers), strict=True):
            if not is_there:
                self.put_records([self.key("manifest", each)], [b""])

    def file(self, ids: Sequence[str]) -> bytes | None:
        pieces = self.records.get([self.key("file", id, id) for id in ids])
        return None if None in pieces else b"".join(filter(None, pieces))

    def has_manifests(self, numbers: Sequence[int]) -> list[bool]:
        return list(map(bool, self.answered(self.records.exists([self.key("manifest", each) for each in numbers]))))

    def newest(self) -> Manifest | None:
        tried = 0
        while (number := self.newest_number()) and number != tried:
            # Unless newer versions have displaced it meanwhile.
            if manifest := self.manifest(tried := number):
                return manifest
        return None

    def newest_number(self) -> int:
        """A write-once key cannot point at the newest version, so this searches for it, one binary digit at a time."""
        number = 0
        while True:
            higher = [(number >> bit | 1) << bit for bit in range(_NUMBER_BITS) if not number >> bit & 1]
            if not (found := list(itertools.compress(higher, self.has_manifests(higher)))):
                break
            number = max(found)
        # The few that are left may have been away while the last versions were published.
        if self._records_router.are_most_down(self.key("manifest", 1)):
            raise UnavailableError(
                f"Most of the nodes that record the versions of {self.name!r} are down, so its newest is not known. "
                "Start them, or remove them from the cluster. 'tensorway status' names them."
            )
        return number

    def pinnable_bytes(self) -> dict[str, int]:
        """By the tag of each node that is up."""
        stats: Any = self.data.stats()
        by_address = {member["address"]: member["stats"] for member in stats.get("members", [])}
        known, found = self._router.members.map, {}
        for tag, _ in self._router.tags():
            assert known.placement
            [part] = Batch(b"", [f"{{{tag}}}"]).along_order(known.placement, [], 0, 1)
            if node := by_address.get(known.member_list.members[part.member].address) if by_address else stats:
                found[tag] = node.get("namespaces", {}).get(NAMESPACE, node)["pinnable_bytes"]
        return found

    def answered(self, results: Results) -> Results:
        if Status.UNAVAILABLE in results:
            raise UnavailableError(f"{self.data.address} does not answer. Check it with 'tensorway doctor'.")
        return results

    def no_space(self) -> NoRoomError:
        return NoRoomError(
            f"{self.data.address} has no room to pin this version of {self.name!r}, so nothing was published. "
            f"Raise the nodes' --memory, of which pins may fill half, or give them --quota {NAMESPACE}=SIZE; "
            "or lower keep or replicas, or free another name with 'tensorway weights rm'."
        )


def _reach(address: str | None, replicas: int) -> WriteOnceRouter:
    router = reach(address, timeout=_TIMEOUT_SECONDS, write_once=True, replicas=replicas)
    assert isinstance(router, WriteOnceRouter)
    return router


def signposts(number: int) -> set[int]:
    """The manifests that the search passes on its way to this one."""
    return {number >> bit << bit for bit in range(number.bit_length())}
