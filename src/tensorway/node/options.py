"""What a node is started with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorway.cluster.address import EtcdAddress
from tensorway.net.address import Address

DEFAULT_GRACE_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    listen: Address
    memory_bytes: int | None = None
    max_keys: int | None = None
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
