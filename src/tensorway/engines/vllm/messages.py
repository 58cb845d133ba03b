"""What the scheduler and its workers tell each other with each step."""

from dataclasses import dataclass, field

from tensorway.engines.vllm.compat import KVConnectorMetadata, KVConnectorWorkerMetadata

Blocks = dict[int, dict[str, int]]
"""For each group of KV, the number of the block that goes with each key."""


@dataclass
class Plan(KVConnectorMetadata):  # type: ignore[misc]
    loads: dict[str, Blocks] = field(default_factory=dict)
    """By request."""
    keeps_start: bool = False
    """Whether the blocks before a load's first gap are of use, as they are where all the KV is one full group."""
    saves: dict[int, Blocks] = field(default_factory=dict)
    """By number."""
    finished: list[dict[int, list[str]]] = field(default_factory=list)
    """The keys of each finished request that was saved in parts, by group."""
    survey: int | None = None
    """Asks every worker for a `Survey` of this number."""
    woken: bool = False
    """Whether the engine had no request before this step."""
    idle: bool = False
    """Whether the step computes nothing."""


@dataclass
class Survey:
    """What one worker holds."""

    number: int
    rank: int
    layouts: dict[tuple[int, str], str]
    """The digest of the layout of each group's each part."""
    weights: str
    complete: bool
    """Whether `weights` covers all that the worker's KV depends on."""
    origin: str | None
    """Names the checkpoint that the weights were loaded from, for as long as they are unchanged."""


@dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc]
    saved: list[tuple[int, bool]] = field(default_factory=list)
    """The number of each save that has ended and whether it stored everything, once for each worker."""
    surveys: list[Survey] = field(default_factory=list)
    weights_changed: bool = False
    adapters: list[tuple[int, str, str | None]] = field(default_factory=list)
    """The number and name of each adapter that was loaded, and its path if what was loaded is what lies there."""

    def aggregate(self, other: "Report") -> "Report":
        changed = self.weights_changed or other.weights_changed
        return Report(self.saved + other.saved, self.surveys + other.surveys, changed, self.adapters + other.adapters)


def part_keys(keys: "list[str] | dict[str, int]", parts: list[str]) -> list[str]:
    """A block is stored in parts, each with some of its layers and heads."""
    return [f"{key}.{part}" for key in keys for part in parts]
