"""The C++ core. Calls that move bytes or wait release the GIL; a failed system call raises OSError."""

import builtins
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

_Entry = TypeVar("_Entry")

DISK_HEADER_BYTES: int
FILE_MAGIC: int
FILE_VERSION: int
MAX_INDEX_KEYS: int
MAX_NAMESPACE_BYTES: int
MAX_WRITERS: int
STAGING_BYTES: int

def set_copy_threads(threads: int) -> None: ...
def kernels() -> list[str]:
    """The copy-and-checksum kernels that this CPU can run. The first is in use."""

def run_kernel(kernel: int, mode: int, crc: int, to: int, source: int, size: int) -> int:
    """Runs one kernel on raw addresses. Mode 0 only sums, 1 copies, and 2 copies past the CPU's caches."""

def view_address(address: int, size: int) -> memoryview: ...
def crc32c(data: bytes) -> int: ...
def crc32c_at(address: int, size: int) -> int: ...
def file_bytes(arena_bytes: int, max_keys: int) -> int: ...
def make_huge_pages(fd: int, file_bytes: int) -> None: ...
def register_tensor_type(tensor_type: type) -> None: ...
def list_folder(
    folder: int, most: int, make_entry: Callable[[bytes, int, int, int], _Entry]
) -> tuple[list[_Entry], list[int], list[tuple[bytes, bool]]]:
    """Up to `most` more names from the descriptor's position; fewer than half of that only at the end.

    Gives `make_entry(name, mode, size, mtime_ns)` for the regular files, and their ctimes; then each other name, or one
    that could not be examined, with whether it is a folder.
    """

def differing(folder: int, entries: list[_Entry]) -> list[int]:
    """The indexes of all entries but the regular files that the folder has with that mode, size and mtime."""

def parse_integers(column: list[bytes], out: object) -> bool:
    """Fills an array of int64. False unless each member is bare digits that fit, with a minus sign at most."""

class MappedShards:
    """Reads samples through mappings. The arguments are the arrays of a `shards.table.Table`."""

    def __init__(self, first: object, base: object, distance: object, size: object) -> None: ...
    def add(self, fd: int, size: int, samples: int) -> None:
        """Maps the next shard. The descriptor is not kept."""

    def read(self, samples: object, most_bytes: int) -> list[bytes] | None:
        """Their fields. None if those are larger, lie outside a shard, or cannot be read: there is no SIGBUS."""

class Moved(Exception):
    """The node does not serve the revision that placed these keys. Nothing more took effect."""

class Placement:
    def __init__(self, members: Sequence[tuple[int, int]]) -> None:
        """Each member is an id and a weight."""

class Keys:
    """What a reader or a connection works on."""

    def __len__(self) -> int: ...
    def is_damaged(self) -> bool: ...
    def total_bytes(self) -> int: ...

class Part(Keys):
    """One member's share of a batch, which must outlive it."""

    @property
    def owner(self) -> int: ...
    def merge(self) -> None:
        """Gives its answers to the batch."""

class Batch(Keys):
    """One call's keys, buffers and results. `adapt(piece, writable)` gets what has no plain buffer."""

    def __init__(
        self,
        namespace: bytes,
        keys: Iterable[str | bytes],
        values: Iterable[object] | None = None,
        writable: bool = False,
        adapt: Callable[[object, bool], object] | None = None,
    ) -> None: ...
    def split(
        self, placement: Placement, revision: int, is_put: bool, begin: int = 0, end: int | None = None
    ) -> list[Part]:
        """The keys of this range that have no answer yet, by owner."""

    @property
    def allocates(self) -> bool: ...
    def expect_bytes(self) -> None:
        """Makes a get allocate its own buffers, which values() returns."""

    def spans(self) -> list[tuple[int, int]]:
        """The address and size of each piece that is not empty."""

    def statuses(self) -> bytes: ...
    def sizes(self) -> bytes: ...
    def values(self) -> list[bytes | None]: ...

class Reader:
    def get(self, batch: Keys, begin: int = 0, end: int | None = None) -> bool:
        """True if it left values that are on disk, for a Connection to get."""

    def exists(self, batch: Keys) -> None: ...
    def match_prefix(self, batch: Keys, lease: float) -> None: ...

class LocalReader(Reader):
    def __init__(self, memory_fd: int, socket_fd: int, timeout: float) -> None: ...
    def try_get(self, batch: Keys, /) -> bool:
        """A whole get, if nothing is in its way. If it returns False, get() goes on from where it stopped."""

class Connection(Reader):
    def __init__(self, fd: int, local: LocalReader | None, max_value_bytes: int, timeout: float) -> None: ...
    def use_ucx(self, node: object) -> None: ...
    def put(self, batch: Keys, ttl: float, begin: int = 0, end: int | None = None) -> None: ...
    def delete(self, batch: Keys) -> None: ...
    def report_damage(self, batch: Keys) -> None: ...
    def control(self, message: bytes) -> bytes: ...

class Call(enum.Enum):
    GET = 0
    PUT = 1
    EXISTS = 2
    MATCH = 3
    DELETE = 4

def call_together(call: Call, readers: Sequence[Reader], parts: Sequence[Part], seconds: float) -> list[int]:
    """Makes the call for each part, all on this thread. Not for UCX, nor for a get that allocates.

    For each part: 0 if it is done, an errno, or -1 if it has keys left that the usual path must see to.
    """

class Store:
    membership: tuple[int, int]
    """The node's id, and the revision in which it owns every key that it holds."""

    def __init__(
        self,
        fd: int,
        disk_fd: int = -1,
        disk_bytes: int = 0,
        spill_room: int = 0,
        disk_id: int = 0,
        fresh_disk_id: int = 0,
    ) -> None: ...
    @property
    def max_value_bytes(self) -> int: ...
    def open_writer(self, lock_fd: int) -> int: ...
    def close_writer(self, writer: int) -> None: ...
    def fence(self, writer: int) -> None: ...
    def usage(self) -> tuple[dict[str, int], dict[str, int]]:
        """The store's figures, and the disk tier's."""

    @property
    def arena(self) -> tuple[int, int]:
        """The address and size of the memory that holds the values."""

    def traffic(self, transport: int) -> dict[str, int]:
        """For shared memory (0), TCP (1) or UCX (2)."""
    def list(self, cursor: int, namespace: bytes | None) -> tuple[int, builtins.list[tuple[bytes, bytes, int, int]]]:
        """The next cursor (0 at the end), and rows of namespace, key, size and expiry in nanoseconds."""

    def clear(self, writer: int, cursor: int, namespace: bytes, revision: int) -> tuple[int, int]:
        """The next cursor (0 at the end), and how many keys were removed."""

    def latency(self, transport: int, of_puts: bool) -> tuple[builtins.list[int], float]:
        """Counts, of which number n is for under 2**n * 1,024 ns and the last for the rest; and the total seconds."""

    def start_pulse(self) -> None:
        """Until this thread ends or calls stop_pulse(), local readers take the node for alive."""

    def stop_pulse(self) -> None: ...
    def serve_revision(self, revision: int) -> None: ...
    def keep_owned(self, placement: Placement | None) -> int:
        """Drops the keys that the first member does not own, or all. Returns how many."""

    @property
    def disk_id(self) -> int: ...
    @property
    def has_served(self) -> bool:
        """Whether any node has started its pulse in this file."""

    def spill(self) -> int | None:
        """Writes evicted values to disk. Returns an errno to report, or None once it is stopped."""

    def stop_spilling(self) -> None: ...
    def save(self, manifest_fd: int, folder_bytes: int, patience: float, keeps_memory: bool) -> int: ...
    def load(self, manifest_fd: int) -> bool: ...

class Session:
    def __init__(self, store: Store, fd: int, writer: int, shared: bool, timeout: float) -> None: ...
    def serve(self) -> bytes | None:
        """Answers requests until a control message, which it returns, or until the client closes."""

    def use_ucx(self, client: object) -> None: ...
    def reply_control(self, message: bytes) -> None: ...
