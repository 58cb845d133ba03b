"""How `--memory`, `--max-keys`, `--disk-size` and `--quota` become the shape of a memory file."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorway import _native
from tensorway.errors import UsageError
from tensorway.units import GIB, KIB, MIB, format_size

MIN_MEMORY_BYTES = 64 * KIB
MAX_MEMORY_BYTES = 4096 * GIB
MAX_DEFAULT_MEMORY_BYTES = 4 * GIB
# An index entry, its share of a bucket and its hint in the file, and the node's own record of it.
BYTES_PER_KEY = 168
# What the default index, the keys and the room to manoeuvre may take beyond `--memory`. In a large cache, the
# rest of what they need comes out of it.
OVERHEAD_BYTES = 48 * MIB
MIN_DISK_BYTES = 1 * MIB
MAX_DISK_BYTES = 1024 * 1024 * GIB
# What stays in memory of a value on disk: a name of up to 128 bytes, and where it lies.
STUB_BYTES = 192
MAX_QUOTAS = 4096


class Sizes(NamedTuple):
    """What the user asks for. None is the default."""

    memory_bytes: int | None
    max_keys: int | None
    disk_bytes: int
    quotas: Mapping[str, int]


class Shape(NamedTuple):
    memory_bytes: int
    arena_bytes: int
    max_keys: int

    @property
    def file_bytes(self) -> int:
        return _native.file_bytes(self.arena_bytes, self.max_keys)


def check_limits(memory_bytes: int | None, max_keys: int | None) -> None:
    if memory_bytes is not None and not MIN_MEMORY_BYTES <= memory_bytes <= MAX_MEMORY_BYTES:
        raise UsageError(
            f"The memory size is {format_size(memory_bytes)}. Choose one from {format_size(MIN_MEMORY_BYTES)} to "
            f"{format_size(MAX_MEMORY_BYTES)}, with its unit, like 4GiB."
        )
    if max_keys is not None and not 1 <= max_keys <= _native.MAX_INDEX_KEYS:
        raise UsageError(f"The key limit is {max_keys}. Choose one from 1 to {_native.MAX_INDEX_KEYS}.")


def check_disk_size(disk_bytes: int) -> None:
    if not MIN_DISK_BYTES <= disk_bytes <= MAX_DISK_BYTES:
        raise UsageError(
            f"--disk-size is {format_size(disk_bytes)}. Choose one from {format_size(MIN_DISK_BYTES)} to "
            f"{format_size(MAX_DISK_BYTES)}, with its unit, like 500GiB."
        )


def check_quotas(quotas: Mapping[str, int], memory_bytes: int) -> None:
    if len(quotas) > MAX_QUOTAS:
        raise UsageError(f"There are {len(quotas):,} quotas, and the limit is {MAX_QUOTAS:,}.")
    if (total := sum(quotas.values())) > memory_bytes:
        raise UsageError(
            f"The quotas add up to {format_size(total)}, but the memory is {format_size(memory_bytes)}, so the node "
            "could not keep them all. Lower a --quota, or raise --memory."
        )


def spill_room(memory_bytes: int) -> int:
    """Where evicted values wait for the disk. It bounds a burst of puts that loses none, and a spilled value."""
    return min(max(memory_bytes // 8, 64 * MIB), GIB)


def default_memory(available_memory: float, free_space: float) -> int:
    """Leaves most of the host to the jobs that the cache serves."""
    size = int(min(available_memory / 4, free_space / 2, MAX_DEFAULT_MEMORY_BYTES))
    return max(size // MIB * MIB, MIB)


def plan(memory_bytes: int, max_keys: int | None, disk_bytes: int = 0) -> Shape:
    # Enough to fill any cache with 4 KiB values, and a small one with much smaller ones.
    default_keys = max(memory_bytes // (4 * KIB), min(memory_bytes // 512, 1 << 17), 4096)
    headroom = min(memory_bytes // 8 + 256 * KIB, OVERHEAD_BYTES - default_keys * BYTES_PER_KEY)
    if disk_bytes:
        disk_keys = max(disk_bytes // (64 * KIB), min(disk_bytes // (2 * KIB), 1 << 17))
        max_keys = max_keys or min(default_keys + disk_keys, _native.MAX_INDEX_KEYS)
        headroom += spill_room(memory_bytes) + max(max_keys - default_keys, min(max_keys, disk_keys)) * STUB_BYTES
    return Shape(memory_bytes, (memory_bytes + headroom) // 64 * 64, max_keys or default_keys)
