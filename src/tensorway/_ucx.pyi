"""The C++ side of the UCX pool. Import it through tensorway.ucx.library, which loads UCX first.

It trusts every address, size and key. A failure of UCX, or a closed pool, raises RuntimeError.
"""

from collections.abc import Sequence

CANCELED: int
REFUSED: int
TIMED_OUT: int

def configuration() -> str:
    """What the environment and UCX's configuration files ask for, as lines of NAME=VALUE."""

def status_text(status: int) -> str: ...

class Region:
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def key(self) -> bytes: ...

class Receiver:
    """Where one peer may connect, for as long as this is held."""

    @property
    def address(self) -> bytes: ...

class Pool:
    def __init__(self, settings: dict[str, str], workers: int, timeout: float) -> None: ...
    def describe(self) -> str: ...
    def has_cuda(self) -> bool: ...
    def receiver(self, worker: int) -> Receiver: ...
    def add_region(self, address: int, size: int, cuda: bool, writable: bool) -> Region: ...
    def remove_region(self, region: Region) -> None: ...
    def staging_region(self, size: int) -> Region: ...
    def write(
        self,
        ticket: int,
        peer: bytes,
        worker: bytes,
        key: bytes,
        remote_address: int,
        spans: Sequence[tuple[int, int]],
        on_gpu: Sequence[int],
    ) -> None:
        """`spans` are addresses and sizes. `on_gpu` holds those of the addresses that are CUDA's, sorted."""

    def take_completions(self) -> list[tuple[int, int]]:
        """Waits for tickets and their statuses, of which 0 is success. Empty once the pool is closed."""

    def open_remote(
        self, peer: bytes, worker: bytes, key: bytes, address: int, size: int, local: Region, receiver: Receiver
    ) -> object:
        """A capsule for use_ucx() in tensorway._native. It holds `receiver`."""

    def remove_peer(self, peer: bytes) -> None: ...
    def stats(self, worker: int) -> tuple[int, int, int]:
        """Transfers so far, and the endpoints and rkeys that it holds."""

    def lanes(self, worker: int, peer: bytes) -> list[str]: ...
    def close(self) -> bool:
        """False if a worker is stuck, and may still touch memory."""
