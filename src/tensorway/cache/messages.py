"""What a client and the cache service say outside the data path, whose frames are in native/wire."""

from typing import Annotated, Any, NotRequired, TypedDict

import msgspec

SOCKET_NAME = "node.sock"


class Greeting(msgspec.Struct):
    client: bytes
    # Rises each time the client gives up on its connections. The node then fences off the older ones.
    epoch: int


class Offer(msgspec.Struct):
    """Over the Unix socket, this comes with the memory file and the descriptor that holds the writer's lock."""

    instance: bytes
    socket_path: bytes
    max_value_bytes: int
    capacity_bytes: int  # of both tiers
    ucx: bool = False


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


class StatsRequest(msgspec.Struct, tag="stats"):
    pass


class ListRequest(msgspec.Struct, tag="list"):
    cursor: int
    namespace: bytes | None


class ClearRequest(msgspec.Struct, tag="clear"):
    cursor: int
    namespace: bytes
    revision: int


class RosterRequest(msgspec.Struct, tag="roster"):
    """Answered with the node's roster once that is this one or a later one, or else with None."""

    cluster: int
    number: int
    patience: float
    until_served: bool = False


class WeightsRequest(msgspec.Struct, tag="weights"):
    """Tells a node of a static list the weights of its fellows, by address, and asks for the others that it knows."""

    known: dict[str, Annotated[int, msgspec.Meta(gt=0)]]
    wanted: list[str]


class Listed(msgspec.Struct, array_like=True):
    namespace: bytes
    key: bytes
    size: int
    ttl: float | None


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
    disk: NotRequired[DiskStats]
    revision: NotRequired[int]
    members: NotRequired[list[MemberStats]]
