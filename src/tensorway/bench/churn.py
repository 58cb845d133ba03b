"""Replays a trace on a cluster of real nodes with write-once keys, to see what a change of the cluster costs."""

import contextlib
import dataclasses
import enum
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorway import _native, settings
from tensorway.bench.trace import BLOCK_BYTES, Replay, replay, values_of
from tensorway.cache.client import Cache, connect
from tensorway.errors import TensorwayError
from tensorway.net.address import Address, parse_address
from tensorway.node.child import ChildNode
from tensorway.node.options import NodeOptions

REQUESTS_AFTER = 500
_TIMEOUT_SECONDS = 30


class Event(enum.StrEnum):
    CRASH = "crash"
    JOIN = "join"
    DRAIN = "drain"
    UPGRADE = "upgrade"


@dataclass(frozen=True)
class Spread(Replay):
    nodes_per_prompt: float
    # The most that any node is given of the trace's blocks, over an equal share.
    largest_share: float


@dataclass(frozen=True)
class Loss:
    event: str
    capacity_blocks: int
    # In the same requests with no event.
    hit_rate: float
    # Shares of those hits: the mean over the choice of node, and the worst choice.
    lost: float
    most_lost: float


@dataclass(frozen=True, kw_only=True)
class Cluster:
    nodes: int
    replicas: int
    capacity_blocks: int  # of all the nodes together
    transport: str


class _Nodes(contextlib.ExitStack):
    """A static list. The nodes end by a kill, so that they spend no time on handing their values on."""

    def __init__(self, cluster: Cluster, *, lasting: bool = False) -> None:
        super().__init__()
        self.cluster, self.running = cluster, list[ChildNode]()
        self._options: list[NodeOptions] = []
        self._folder = (
            self.enter_context(tempfile.TemporaryDirectory(dir=settings.SHARED_MEMORY_DIR)) if lasting else ""
        )

    def add(self) -> None:
        folder = Path(self._folder, str(len(self.running))) if self._folder else None
        options = NodeOptions(
            listen=Address("127.0.0.1", 0),
            memory_bytes=self.cluster.capacity_blocks // self.cluster.nodes * BLOCK_BYTES,
            ucx=self.cluster.transport == "ucx",
            state_dir=folder,
            keep_memory=bool(folder),
            private=not folder,
        )
        self.running.append(self._start(options))
        self._options.append(dataclasses.replace(options, listen=parse_address(self.running[-1].address)))

    def restart(self, number: int) -> None:
        self.running[number] = self._start(self._options[number])

    def connect(self) -> Cache:
        while len(self.running) < self.cluster.nodes:
            self.add()
        address, cluster = ",".join(node.address for node in self.running), self.cluster
        return self.enter_context(
            connect(
                address,
                transport=cluster.transport,
                timeout=_TIMEOUT_SECONDS,
                write_once=True,
                replicas=cluster.replicas,
            )
        )

    def _start(self, options: NodeOptions) -> ChildNode:
        node = ChildNode(options, stop_seconds=_TIMEOUT_SECONDS)
        self.callback(node.kill)
        return node


def steady(cluster: Cluster, requests: Sequence[list[str]]) -> Spread:
    with _Nodes(cluster) as nodes:
        cache = nodes.connect()
        whole = replay(cache, requests, cluster.capacity_blocks)
    placement = _native.Placement([(number + 1, 1) for number in range(cluster.nodes)])

    def shares(keys: list[str]) -> Counter[int]:
        return Counter({part.member: len(part) for part in _native.Batch(b"", keys).along_order(placement, [], 0, 1)})

    blocks = shares(list({key for keys in requests for key in keys}))
    return Spread(
        **dataclasses.asdict(whole),
        nodes_per_prompt=statistics.fmean(len(shares(keys)) for keys in requests if keys),
        largest_share=max(blocks.values()) * cluster.nodes / blocks.total(),
    )


def loss(cluster: Cluster, requests: Sequence[list[str]], event: Event) -> Loss:
    """The event comes half-way through the trace. Each choice of node gets a new cluster."""
    middle = len(requests) // 2
    before, after = requests[:middle], requests[middle : middle + REQUESTS_AFTER]
    hits = _hits_after(cluster, before, after, None, 0)
    if not hits:
        raise TensorwayError("Those requests have no hits to lose. Use a longer trace, or raise --blocks.")
    # An upgrade goes through every node, so it needs no choice.
    choices = range(1 if event is Event.UPGRADE else cluster.nodes)
    lost = [1 - _hits_after(cluster, before, after, event, number) / hits for number in choices]
    return Loss(event, cluster.capacity_blocks, hits / sum(map(len, after)), statistics.fmean(lost), max(lost))


def _hits_after(
    cluster: Cluster, before: Sequence[list[str]], after: Sequence[list[str]], event: Event | None, number: int
) -> int:
    def hits(requests: Sequence[list[str]]) -> int:
        return replay(cache, requests, cluster.capacity_blocks).hit_blocks if any(requests) else 0

    with _Nodes(cluster, lasting=event is Event.UPGRADE) as nodes:
        cache = nodes.connect()
        # A request ends by storing all of its blocks, so its reads change nothing that lasts.
        for keys in before:
            cache.put(keys, values_of(keys))
        if event is Event.CRASH:
            nodes.running[number].kill()
        elif event is Event.DRAIN:
            nodes.running[number].close()
        elif event is Event.JOIN:
            nodes.add()
            cache = nodes.connect()
        if event is not Event.UPGRADE:
            return hits(after)
        total = 0
        for turn, node in enumerate(list(nodes.running)):
            node.close()
            total += hits(after[len(after) * turn // cluster.nodes : len(after) * (turn + 1) // cluster.nodes])
            nodes.restart(turn)
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while any(each["error"] for each in cache.stats().get("members", ())) and time.monotonic() < deadline:
                time.sleep(0.05)
        return total
