"""A file on its way in. It is put together in the work folder, from pieces that come and blocks that were here."""

import collections
import contextlib
import itertools
import operator
import os
import re
import stat

import xxhash

from tensorway.sync.fs import folders, kernel
from tensorway.sync.fs.buffers import PIECE_BYTES
from tensorway.sync.protocol import blocks, messages
from tensorway.sync.protocol.connection import Connection
from tensorway.sync.protocol.messages import Begin, Outcome
from tensorway.sync.receive.target import PARTIAL_SUFFIX

_RUN = re.compile(b"\1+")
_MAX_GAPS = 8192
_WRITE_BACK_BYTES = 16 << 20


def partial_name(path: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(path).encode() + PARTIAL_SUFFIX


def open_partial(work: int, name: bytes, *, resume: bool) -> int:
    if found := folders.look(work, name):
        # With another name too, it is a finished file, which may be in its place already.
        if resume and stat.S_ISREG(found.st_mode) and found.st_nlink == 1:
            with contextlib.suppress(PermissionError):
                return os.open(name, os.O_RDWR | os.O_NOFOLLOW, dir_fd=work)
        folders.remove(work, name)
    return os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=work)


class Partial:
    """Accepts each byte of the stated size exactly once, and nothing else. The descriptors stay the caller's."""

    def __init__(self, fd: int, basis: int | None, begin: Begin, connection: Connection, outcome: Outcome) -> None:
        self.fd, self._basis, self.begin = fd, basis, begin
        self._connection, self._outcome = connection, outcome
        self._earlier = os.fstat(fd).st_size  # what an interrupted attempt left
        self._position = self._written_back = 0
        self._gaps: collections.deque[tuple[int, int]] = collections.deque()

    @property
    def comparable_bytes(self) -> int:
        return max(self._earlier, 0 if self._basis is None else os.fstat(self._basis).st_size)

    @property
    def ready_bytes(self) -> int:
        """So many leading bytes are final."""
        return self._gaps[0][0] if self._gaps else self._position

    def take(self, message: messages.Piece | messages.Compare | messages.Hole, scratch: memoryview) -> None:
        if isinstance(message, messages.Piece):
            self._take_piece(message.offset, self._connection.payload)
        elif isinstance(message, messages.Compare):
            self._compare(message, scratch)
        else:
            self._skip_hole(message.end)

    def write_back(self) -> None:
        """Keeps the disk at work, so that the flush at the end is short."""
        if self._position - self._written_back >= _WRITE_BACK_BYTES:
            kernel.start_writing(self.fd)
            self._written_back = self._position

    def complete(self) -> None:
        if self._gaps or self._position != self.begin.size:
            raise self._connection.violation("less of a file than it had announced")
        os.ftruncate(self.fd, self.begin.size)

    def starts_with(self, fd: int) -> bool:
        size, check = os.fstat(fd).st_size, self._connection.check_alive
        return size <= self.begin.size and blocks.file_digest(fd, size, check) == blocks.file_digest(
            self.fd, size, check
        )

    def _advance(self, length: int) -> int:
        start = self._position
        if not 0 < length <= self.begin.size - start:
            raise self._connection.violation("more of a file than it had announced")
        self._position += length
        return start

    def _take_piece(self, offset: int, data: memoryview) -> None:
        if self._gaps and self._gaps[0] == (offset, len(data)):
            self._gaps.popleft()
        elif offset != self._advance(len(data)):
            raise self._connection.violation("a piece of a file out of turn")
        folders.write_all(self.fd, data, offset)
        self._outcome.bytes_sent += len(data)

    def _skip_hole(self, end: int) -> None:
        start = self._advance(end - self._position)
        for first, last in folders.extents(self.fd, start, min(end, self._earlier)):
            for offset in range(first, last, PIECE_BYTES):
                folders.write_all(self.fd, bytes(min(last - offset, PIECE_BYTES)), offset)

    def _compare(self, compare: messages.Compare, scratch: memoryview) -> None:
        start, step = self._advance(compare.length), blocks.block_bytes(self.begin.size)
        if len(compare.digests) != -(-compare.length // step) or len(self._gaps) > _MAX_GAPS:
            raise self._connection.violation("hashes that do not fit the file")
        missing = [True] * len(compare.digests)
        for fd in (self.fd if start < self._earlier else None, self._basis):
            if fd is None or not any(missing):
                continue
            data = folders.read_into(fd, scratch[: compare.length], start)
            digests = blocks.block_digests(data, self.begin.size, self.begin.seed)
            alike = itertools.starmap(operator.eq, itertools.zip_longest(digests, compare.digests))
            found = list(map(operator.and_, missing, alike))
            missing = list(map(operator.xor, missing, found))
            if fd == self._basis:
                # From the buffer that was hashed, since the basis may change at any time.
                for offset, length in _ranges(found, step, compare.length):
                    folders.write_all(self.fd, data[offset : offset + length], start + offset)
        gaps = [(start + offset, length) for offset, length in _ranges(missing, step, compare.length)]
        self._gaps += gaps
        self._outcome.bytes_reused += compare.length - sum(length for _, length in gaps)
        self._connection.post(messages.Missing(gaps))


def _ranges(chosen: list[bool], step: int, length: int) -> list[tuple[int, int]]:
    """The offset and length of each run of chosen blocks."""
    runs = (run.span() for run in _RUN.finditer(bytes(chosen)))
    return [(first * step, min(end * step, length) - first * step) for first, end in runs]
