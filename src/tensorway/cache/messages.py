"""What a client and the cache service say outside the data path, whose frames are in native/wire."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec

from tensorway.cluster.member_list import MemberList

SOCKET_NAME = "node.sock"
MAX_STREAMS = 8
MAX_REPLICAS = 8
# A read of a write-once key asks this many nodes beyond its replicas, so that as many joins cannot hide it.
LOOK_AHEAD = 3
# This many of the longest keys fit one message.
KEYS_PER_REQUEST = 200

# What each end can do beyond the first release. The protocol grows only by these, and by fields that an older peer may
# ignore, so any two releases work together: an end sends nothing that the other has not named.
VIEWS = "views"  # ViewRequest, AdoptRequest and TallyRequest
WRITE_ONCE = "write-once"  # those keys; CopyRequest, DescribeRequest and DrainRequest
PINS = "pins"
CLEAR_ALL = "clear-all"  # a ClearRequest with no namespace
READ_COUNTS = "read-counts"  # a third descriptor over the Unix socket: see native/store/read_counts.h
STREAMS = "streams"  # StreamsRequest, and a Greeting's stream
CAPABILITIES = frozenset({VIEWS, WRITE_ONCE, PINS, CLEAR_ALL, READ_COUNTS, STREAMS})

_Keys = Annotated[list[Annotated[bytes, msgspec.Meta(max_length=4096)]], msgspec.Meta(max_length=KEYS_PER_REQUEST)]


class Greeting(msgspec.Struct):
    client: bytes
    # Rises each time the client gives up on its connections. The node then fences off the older ones.
    epoch: int
    capabilities: frozenset[str] = frozenset()
    # With an id here, the connection makes no requests, and waits to be named in another's StreamsRequest.
    stream: bytes = b""


class Offer(msgspec.Struct):
    """Over the Unix socket, this comes with the memory file and the descriptor that holds the writer's lock."""

    instance: bytes
    socket_path: bytes
    max_value_bytes: int
    capacity_bytes: int  # of both tiers
    ucx: bool = False
    capabilities: frozenset[str] = frozenset()


class Window(msgspec.Struct):
    """Memory that the other end may read over UCX."""

    worker: bytes
    rkey: bytes


class UcxRequest(msgspec.Struct, tag="ucx"):
    window: Window


class UcxAnswer(msgspec.Struct):
    window: Window | None
    refusal: str = ""
    lanes: list[str] = []


class StreamsRequest(msgspec.Struct, tag="streams"):
    """Has large transfers use these streams of the same client too. Answered with whether they all were there."""

    ids: Annotated[list[bytes], msgspec.Meta(max_length=MAX_STREAMS - 1)]


class StatsRequest(msgspec.Struct, tag="stats"):
    pass


class ListRequest(msgspec.Struct, tag="list"):
    cursor: int
    namespace: bytes | None
    plain: bool = True
    write_once: bool = False


class DescribeRequest(msgspec.Struct, tag="describe"):
    """Answered with the Listed of each of these write-once keys that is there."""

    namespace: Annotated[bytes, msgspec.Meta(max_length=1024)]
    keys: _Keys


class DrainRequest(msgspec.Struct, tag="drain"):
    """Starts a drain, unless one is running. The statistics show its progress."""


class ClearRequest(msgspec.Struct, tag="clear"):
    cursor: int
    namespace: bytes | None
    revision: int
    plain: bool = True
    write_once: bool = False


class MemberListRequest(msgspec.Struct, tag="roster"):
    """Answered with the node's member list once that is this one or a later one, or else with None."""

    cluster: int
    number: int
    max_wait: float = msgspec.field(name="patience")
    until_served: bool = False


class ViewRequest(msgspec.Struct, tag="view"):
    """The answer has no history if the node serves this revision."""

    revision: int = 0


class View(msgspec.Struct):
    """A node's place in its cluster."""

    node_id: int = 0
    revision: int = 0  # under which its values were stored
    is_served: bool = False
    history: Sequence[MemberList] = ()  # the latest list first
    is_drained: bool = False
    # If it has just adopted a list that moves keys, the seconds until every running client will have heard of that.
    settling: float = 0.0
    # If it stands alone because it restarted empty while no other member answered: its last list, and its id there.
    noted: tuple[MemberList, int] | None = None


class AdoptRequest(msgspec.Struct, tag="adopt"):
    """Has a node of a static list serve the first of these lists, unless it knows a later one. Answered with a View."""

    node_id: int
    history: Annotated[Sequence[MemberList], msgspec.Meta(min_length=1)]
    # Changes nothing, and is answered with whether the client's token would allow it.
    is_trial: bool = False


_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]


class TallyRequest(msgspec.Struct, tag="tally"):
    """What a client's calls to several nodes came to, which no one of them can know."""

    namespace: bytes
    misses: _Count = 0
    prefix_keys: _Count = 0
    prefix_hits: _Count = 0
    further_hits: _Count = 0


class CopyRequest(msgspec.Struct, tag="copy"):
    """Tells a node of reads of write-once keys, so that it copies the values to where they are wanted.

    With a `source`, this node's host read them from the member with that id, and gets its own copy if that happens
    often. Without one, they were found here and not on the first `replicas` nodes of their order.
    """

    namespace: Annotated[bytes, msgspec.Meta(max_length=1024)]
    keys: _Keys
    source: int = 0
    replicas: Annotated[int, msgspec.Meta(ge=1, le=MAX_REPLICAS)] = 1


class WeightsRequest(msgspec.Struct, tag="weights"):
    """Tells a node of a static list the weights of its fellows, by address, and asks for the others that it knows."""

    known: dict[str, Annotated[int, msgspec.Meta(gt=0)]]
    wanted: list[str]


class Listed(msgspec.Struct, array_like=True):
    namespace: bytes
    key: bytes
    size: int
    ttl: float | None
    pin: int = 0  # zero if it may be evicted, else the number of copies that its writer wants
    write_once: bool = False

    @classmethod
    def of_row(cls, row: tuple[bytes, bytes, int, int, int, bool]) -> "Listed":
        namespace, key, size, expires_ns, pin, write_once = row
        return cls(
            namespace, key, size, max(expires_ns - time.time_ns(), 0) / 1e9 if expires_ns else None, pin, write_once
        )


class Page(msgspec.Struct):
    cursor: int  # 0: there is no more
    listed: list[Listed] = []
    removed: int = 0
    moved: bool = False


class Traffic(TypedDict):
    hits: int
    misses: int
    read_bytes: int
    disk_hits: int
    disk_read_bytes: int
    puts: int
    written_bytes: int
    prefix_keys: int
    prefix_hits: int
    further_hits: NotRequired[int]


class DiskStats(TypedDict):
    capacity_bytes: int
    used_bytes: int
    keys: int
    pending_bytes: int
    spills: int
    spills_dropped: int
    writes: int
    written_bytes: int
    errors: int
    stalls: NotRequired[int]
    stalled: NotRequired[int]  # how many disks are, just now


class NamespaceStats(TypedDict):
    keys: int
    bytes: int  # in memory
    disk_bytes: int
    quota_bytes: int  # zero if it has none
    pinned_bytes: int
    pinnable_bytes: int  # how much more it may pin
    hits: int
    misses: int
    evictions: int


class CopyStats(TypedDict):
    """Of write-once values that this node has copied."""

    forwarded: int  # to nodes before it in their order, after a read or for a pin
    handed_off: int  # in a drain
    fetched: int  # for readers on its own host
    fetched_bytes: int  # of those that it still keeps track of
    dropped_requests: int
    draining: int  # how many nodes are, just now
    drained: int  # how many have begun a drain since they started
    left_behind: int  # by the last drain, since no other node would take them


class MemberStats(TypedDict):
    address: str
    weight: int
    error: str | None
    stats: dict[str, Any] | None


class Stats(Traffic):
    """A node's figures, or a cluster's, over every namespace. Counts start at zero with the node's process."""

    version: str
    uptime_seconds: float
    clients: int
    capacity_bytes: int
    used_bytes: int
    reserved_bytes: int
    max_value_bytes: int
    keys: int
    max_keys: int
    evictions: int
    expirations: int
    checksum_failures: int
    transports: dict[str, Traffic]
    namespaces: NotRequired[dict[str, NamespaceStats]]
    pinned_keys: NotRequired[int]
    pinned_bytes: NotRequired[int]
    pinnable_bytes: NotRequired[int]  # by the namespaces without a quota
    disk: NotRequired[DiskStats]
    copies: NotRequired[CopyStats]
    revision: NotRequired[int]
    members: NotRequired[list[MemberStats]]
