"""Host memory that callers hold by address alone."""

import ctypes
import mmap

from tensorway.errors import UsageError

# Owned by the process, not by a client: dropping a client must not unmap an address that is still in use.
_mappings: dict[int, mmap.mmap] = {}


def allocate(size: int) -> int:
    """Returns the address of `size` zeroed bytes, aligned to a page."""
    if size <= 0:
        raise UsageError(f"size is {size}. Ask for at least one byte.")
    try:
        # Faulting the pages in now spares the first copy into them.
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    except (OSError, OverflowError) as error:
        raise UsageError(f"the system refused {size} bytes ({error}). Ask for less.") from error
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    _mappings[address] = mapping
    return address


def free(address: int) -> None:
    mapping = _mappings.pop(address, None)
    if mapping is None:
        raise UsageError(
            f"{address:#x} is not a managed buffer, or is free already. "
            "Pass each address from allocate_managed_buffer once."
        )
    mapping.close()
