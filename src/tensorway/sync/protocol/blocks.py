"""How both ends cut and hash a file, to find what they have in common. The seed is the sender's, and random."""

import os
from collections.abc import Callable, Iterator

import xxhash

from tensorway.sync.fs import folders
from tensorway.sync.fs.buffers import PIECE_BYTES, new_buffer
from tensorway.sync.protocol.messages import SMALL_BYTES

_SAMPLE_BYTES = 4096


def block_bytes(size: int) -> int:
    """Small enough that the two blocks at the edges of an edit add under 0.4% of the file."""
    return min(max(1 << (size // 1024).bit_length(), 4096), PIECE_BYTES)


def block_digests(data: memoryview, size: int, seed: int) -> list[bytes]:
    step = block_bytes(size)
    return [xxhash.xxh3_128_digest(data[start : start + step], seed) for start in range(0, len(data), step)]


def samples(fd: int, size: int) -> Iterator[bytes]:
    """Hashes of a few pages, spread over `size`. None is at the start, where unlike checkpoints share a header."""
    count = 0 if size <= SMALL_BYTES else min(max(size >> 18, 4), 64)
    for number in range(count):
        offset = (2 * number + 1) * size // (2 * count) // _SAMPLE_BYTES * _SAMPLE_BYTES
        yield xxhash.xxh3_64_digest(os.pread(fd, _SAMPLE_BYTES, offset))


def file_digest(fd: int, size: int, on_piece: Callable[[], None] = lambda: None) -> bytes:
    digest, buffer = xxhash.xxh3_128(), new_buffer(min(size, PIECE_BYTES))
    for offset in range(0, size, PIECE_BYTES):
        if offset:
            on_piece()
        digest.update(folders.read_into(fd, buffer[: size - offset], offset))
    return digest.digest()
