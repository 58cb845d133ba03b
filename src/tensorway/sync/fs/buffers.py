"""Memory for pieces of files."""

import mmap

PIECE_BYTES = 1 << 20
_HEAP_BYTES = 64 << 10

# On AMD's Zen 3, the kernel copies three times slower to an address that lies 1 to 31 bytes further into its page than
# the source does. A large bytearray starts 16 bytes into a page, and a file's bytes at its start.
_OFFSET = mmap.PAGESIZE // 2


def new_buffer(size: int = PIECE_BYTES) -> memoryview:
    if size <= _HEAP_BYTES:
        return memoryview(bytearray(size))
    return memoryview(mmap.mmap(-1, _OFFSET + size, mmap.MAP_PRIVATE))[_OFFSET:]
