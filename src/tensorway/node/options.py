"""What a node is started with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensorway.cache.server.sizing import Sizes
from tensorway.cluster.address import EtcdAddress
from tensorway.net.address import Address

DEFAULT_GRACE_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    listen: Address
    memory_bytes: int | None = None
    max_keys: int | None = None
    quotas: Mapping[str, int] = field(default_factory=dict)  # bytes, by namespace
    state_dir: Path | None = None
    keep_memory: bool = False
    allow_paths: Sequence[Path] = ()
    ucx: bool = False
    disk: tuple[Path, int] | None = None  # the folder, and its size
    cluster: EtcdAddress | None = None
    advertise: Address | None = None
    grace: float = DEFAULT_GRACE_SECONDS
    metrics_listen: Address | None = None
    # Nothing of it has a name in the file system, so nothing can be left behind.
    private: bool = False

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.memory_bytes, self.max_keys, self.disk[1] if self.disk else 0, self.quotas)
