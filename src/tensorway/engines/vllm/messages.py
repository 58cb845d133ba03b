"""What the scheduler and its workers tell each other with each step."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata


@dataclass
class Load:
    request: str
    keys: list[str]
    blocks: list[int]
    whole: bool
    """Whether a part of it is useless, as where the blocks before a sliding window were left out."""


@dataclass
class Save:
    number: int
    keys: list[str]
    blocks: list[int]


@dataclass
class Plan(KVConnectorMetadata):  # type: ignore[misc]
    loads: list[Load]
    save: Save | None
    chains: list[list[str]]
    """The keys of finished requests that were saved in parts."""
    idle: bool
    """Whether the step computes nothing."""


@dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc]
    saved: list[int] = field(default_factory=list)
    """The number of each save that has ended, once for each worker."""
    layouts: list[tuple[str, str]] = field(default_factory=list)
    """Each worker's shard and the digest of its layout, in its first report."""

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.saved + other.saved, self.layouts + other.layouts)


def shard_key(key: str, shard: str) -> str:
    return f"{key}/{shard}"
