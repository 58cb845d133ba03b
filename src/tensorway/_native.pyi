"""The C++ core. Calls that move bytes or wait release the GIL; a failed system call raises OSError."""

import builtins
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

_Entry = TypeVar("_Entry")
# Namespace, key, size, expiry in nanoseconds, pin, and whether it is write-once.
_Row: TypeAlias = tuple[bytes, bytes, int, int, int, bool]

DISK_HEADER_BYTES: int
FILE_MAGIC: int
FILE_VERSION: int
HOST: int  # in place of a CUDA device's number
MAX_INDEX_KEYS: int
MAX_NAMESPACE_BYTES: int
MAX_WRITERS: int
NODE_ID_OFFSET: int
READ_COUNTS_BYTES: int
STAGING_BYTES: int
STARTED_OFFSET: int

def set_copy_threads(threads: int) -> None: ...
def kernels() -> list[str]:
    """The copy-and-checksum kernels that this CPU can run. The first is in use."""

def run_kernel(kernel: int, mode: int, crc: int, to: int, source: int, size: int) -> int:
    """Runs one kernel on raw addresses. Mode 0 only sums, 1 copies, and 2 copies past the CPU's caches."""

def memcpy_on_threads(to: int, source: int, size: int, threads: int) -> None: ...
def view_address(address: int, size: int) -> memoryview: ...
def crc32c(data: bytes) -> int: ...
def crc32c_at(address: int, size: int) -> int: ...
def tensor_checksum(data: NDArray[np.uint8], positions: NDArray[np.uint64]) -> list[int]:
    """Two 64-bit sums. `data` is equal runs of a tensor's bytes, which begin at those positions."""

def find_delta(before: NDArray[np.uint8], after: NDArray[np.uint8], width: int, most_bytes: int) -> bytes | None: ...
def apply_delta(data: NDArray[np.uint8], delta: NDArray[np.uint8], undo: bool) -> bool: ...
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

def read_fields(fds: object, offsets: object, sizes: object, checksums: object, advise: bool) -> list[bytes]:
    """Reads ranges of files, given as arrays. The list ends before the first that fails or has a wrong checksum."""

def pack_tokens(
    stored: list[bytes],
    cuts: object,
    width: int,
    is_signed: bool,
    eos: int,
    has_stored_eos: bool,
    tokens: object,
    positions: object,
) -> None:
    """Fills `tokens` and `positions`. A cut is a start, in tokens before the end, and a count: one over adds eos."""

class MappedShards:
    """Reads records through mappings. The arguments are the arrays of a `RecordTable`."""

    def __init__(self, first: object, base: object, distance: object, size: object, checksum: object) -> None: ...
    def add(self, fd: int, size: int, records: int) -> None:
        """Maps the next shard. The descriptor is not kept."""

    def read(self, records: object, most_bytes: int) -> list[bytes] | None:
        """Their fields. None if those are larger, cannot be read, or have wrong checksums. There is no SIGBUS."""

def pickle_excess(data: bytes, start: int) -> str:
    """What the pickle at `start` does that is past a limit, or is no pickle's doing. Empty if nothing."""

class Moved(Exception):
    """The node does not serve the revision that placed these keys. Nothing more took effect."""

class Placement:
    def __init__(self, members: Sequence[tuple[int, int]]) -> None:
        """Each member is an id and a weight."""

class Counting(enum.Enum):
    """What a node's counters take from a read."""

    ALL = 0
    HITS_ONLY = 1
    NOTHING = 2

class Keys:
    """What a reader or a connection works on."""

    revision: int
    """Of the member list that placed the keys. A node that serves another raises Moved; zero is not checked."""
    counting: Counting
    pin: int
    """For a put: zero, or the number of copies that are to be kept."""
    def __len__(self) -> int: ...
    def is_damaged(self) -> bool: ...
    @property
    def namespace(self) -> bytes:
        """Only of a batch that has keys."""

    def keys(self, only_found: bool = False) -> list[bytes]: ...
    def total_bytes(self) -> int: ...

class Part(Keys):
    """One member's share of a batch, which must outlive it. See native/client/part.h."""

    @property
    def member(self) -> int: ...
    def merge(self) -> None: ...
    def merge_misses(self) -> None: ...
    def found(self, end: int) -> Part: ...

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
    def by_owner(
        self, placement: Placement, is_put: bool = False, begin: int = 0, end: int | None = None
    ) -> list[Part]: ...
    def along_order(
        self, placement: Placement, down: list[int], first: int, last: int, begin: int = 0, end: int | None = None
    ) -> list[Part]: ...
    def among(self, members: list[int], begin: int = 0, end: int | None = None) -> list[Part]: ...
    def forget(self, begin: int = 0, end: int | None = None) -> None: ...
    def mark_write_once(self) -> None: ...
    @property
    def allocates(self) -> bool: ...
    def expect_bytes(self, writable: bool = False) -> None:
        """Makes a get allocate its own bytes or bytearrays, which values() returns."""

    def add_blocks(self, runs: bytes, ids: list[int], owner: object) -> None:
        """Gives each key one block as its value. A run is four int64: address, size, stride and device."""

    @property
    def uses_gpu(self) -> bool: ...
    def gpu_pieces(self) -> bytes:
        """Four int64 for each piece in a GPU's memory: its key's position, address, size and device."""

    def stage(self, addresses: bytes, owner: object) -> None:
        """Has the cache use this host memory in place of each of those pieces."""

    def spans(self) -> list[tuple[int, int]]:
        """The address and size of each piece that is not empty."""

    def statuses(self) -> bytes: ...
    def sizes(self) -> bytes: ...
    def values(self) -> list[Any]: ...

class Reader:
    def get(self, batch: Keys, begin: int = 0, end: int | None = None) -> bool:
        """True if it left values that are on disk, for a Connection to get."""

    def exists(self, batch: Keys) -> None: ...
    def match_prefix(self, batch: Keys, lease: float) -> None: ...

class LocalReader(Reader):
    def __init__(self, memory_fd: int, read_counts_fd: int, socket_fd: int, timeout: float) -> None: ...
    def try_get(self, batch: Keys, revision: int, /) -> bool:
        """A whole get, if nothing is in its way. If it returns False, get() goes on from where it stopped."""

class Connection(Reader):
    def put(self, batch: Keys, ttl: float, begin: int = 0, end: int | None = None) -> None: ...
    def check_alive(self) -> None: ...
    def delete(self, batch: Keys) -> None: ...
    def report_damage(self, batch: Keys) -> None: ...
    def control(self, message: bytes) -> bytes: ...

class ShmConnection(Connection):
    def __init__(self, fd: int, max_value_bytes: int, timeout: float, local: LocalReader, /) -> None: ...

class TcpConnection(Connection):
    def could_use_streams(self, batch: Keys) -> bool: ...
    def add_streams(self, fds: list[int]) -> None: ...
    def __init__(self, fd: int, max_value_bytes: int, timeout: float, /) -> None: ...

class UcxConnection(Connection):
    def __init__(self, fd: int, max_value_bytes: int, timeout: float, node: object, /) -> None: ...

class Call(enum.Enum):
    GET = 1
    EXISTS = 2
    MATCH = 3
    DELETE = 4
    PUT = 6

def scatter(call: Call, readers: Sequence[Reader], parts: Sequence[Part], seconds: float) -> list[int]:
    """Makes the call for each part, all on this thread. For each: 0 if it is done, an errno, or -1 if keys are left."""

class CacheStore:
    membership: tuple[int, int]
    """The node's id, and the revision in which it owns every key that it holds."""

    def __init__(
        self,
        fd: int,
        quotas: Sequence[tuple[str, int]],
        read_counts_fd: int,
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

    def namespaces(self) -> dict[bytes, Any]: ...
    def keep_only_pinned(self) -> None:
        """Drops every other value, and gives its memory back to the system."""

    @property
    def arena(self) -> tuple[int, int]:
        """The address and size of the memory that holds the values."""

    def traffic(self, transport: int) -> dict[str, int]:
        """For shared memory (0), TCP (1) or UCX (2)."""
    def list(
        self, cursor: int, namespace: bytes | None, plain: bool, write_once: bool, only_pinned: bool = False
    ) -> tuple[int, builtins.list[_Row]]:
        """The next cursor (0 at the end), and the entries of those kinds."""

    def describe(self, keys: Keys) -> builtins.list[_Row]:
        """The entries of those that are there."""

    def clear(
        self, writer: int, cursor: int, namespace: bytes | None, revision: int, plain: bool, write_once: bool
    ) -> tuple[int, int]:
        """The next cursor (0 at the end), and how many keys were removed."""

    def latency(self, transport: int, of_puts: bool) -> tuple[builtins.list[int], float]:
        """Counts, of which number n is for under 2**n * 1,024 ns and the last for the rest; and the total seconds."""

    def mark_alive(self) -> None:
        """Until the process ends or calls mark_stopped(), local readers take the node for alive."""

    def mark_stopped(self) -> None: ...
    def serve_revision(self, revision: int) -> None: ...
    def keep_owned(self, placement: Placement | None) -> int:
        """Drops the keys that the first member does not own, or all. Returns how many."""

    @property
    def disk_id(self) -> int: ...
    @property
    def has_served(self) -> bool:
        """Whether any node has served from this file."""

    def spill(self) -> None:
        """Writes evicted values to disk, and erases freed ones, until it is stopped."""

    def await_disk_fault(self) -> int | None:
        """An errno to report, which is ETIMEDOUT for a stall; or None once spilling is stopped."""

    def stop_spilling(self) -> None: ...
    def save(self, manifest_fd: int, folder_bytes: int, seconds: float, keeps_memory: bool) -> tuple[int, int]:
        """How many keys it has saved, and how many of those are pinned."""

    def load(self, manifest_fd: int) -> tuple[bool, int]: ...

class Session:
    def __init__(self, store: CacheStore, fd: int, writer: int, shared: bool, timeout: float) -> None: ...
    def serve(self) -> bytes | None:
        """Answers requests until a control message, which it returns, or until the client closes."""

    def confine(self, namespaces: Sequence[str], read_only: bool) -> None:
        """From now on, a request outside this scope fails with EACCES."""

    def use_ucx(self, client: object) -> None: ...
    def tally(self, namespace: bytes, misses: int, prefix_keys: int, prefix_hits: int, further_hits: int) -> None: ...
    def add_streams(self, fds: list[int]) -> None: ...
    def reply_control(self, message: bytes) -> None: ...
