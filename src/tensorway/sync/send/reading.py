"""Reads a file that someone may be writing, and tells whether what was read is one whole version of it."""

import os
import stat
import time
from collections.abc import Iterator

from tensorway.sync.fs import folders
from tensorway.sync.fs.writers import Writers
from tensorway.sync.protocol import blocks
from tensorway.sync.protocol.messages import Begin

# File times move in ticks of up to 10 ms, so a write within the tick of the last one would not show.
_TICK_NS = 20_000_000
_COARSEST_TICK_NS = 2_000_000_000  # that of FAT
# A writer that still has the file open may only be between two writes.
RECENT_NS = 500_000_000
_POLL_SECONDS = 0.02
_SNIFF_BYTES = 8192


def version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def new_seed() -> int:
    return int.from_bytes(os.urandom(7))


class OpenFile:
    """One attempt at a file. The descriptor stays its opener's."""

    def __init__(self, fd: int, index: int) -> None:
        self.fd = fd
        self._status = os.fstat(fd)
        self._digest: bytes | None = None
        self.is_log = False  # whether all its writers only append
        self._may_grow = False
        size = self._status.st_size
        mode = stat.S_IMODE(self._status.st_mode)
        self.begin = Begin(index, mode, size, self._status.st_mtime_ns, new_seed(), list(blocks.samples(fd, size)))

    def settle(self, writers: Writers, seen: tuple[tuple[int, int, int], int] | None = None) -> bool:
        """Waits until a further change would show. False if the file changed meanwhile.

        `seen` is an earlier version and its monotonic time, which shortens the wait where the file's clock is ahead.
        """
        started = seen[1] if seen and seen[0] == version(self._status) else time.monotonic_ns()
        while True:
            has_writer = self.begin.has_writer = writers.any(self.fd, started)
            self.is_log = has_writer and writers.all_append(self.fd, started)
            # The log of `train > log` or of tee is not opened for appending, so it must show that it only grows.
            self._may_grow = self.is_log or (has_writer and self._is_text())
            if self._may_grow:
                self._take_digest()
            quiet_ns = max(time.time_ns() - self._status.st_ctime_ns, time.monotonic_ns() - started)
            if self.is_log or quiet_ns >= (RECENT_NS if has_writer else _TICK_NS):
                break
            time.sleep(_POLL_SECONDS)
            if not self._looks_steady():
                return False
        if has_writer:
            self._take_digest()
            if not self._may_grow:
                # Further writes through a mapping may move no time, so the copy must not look up to date.
                self.begin.mtime_ns -= _COARSEST_TICK_NS
        return True

    def extents(self) -> Iterator[tuple[int, int]]:
        if self._status.st_blocks * 512 < self.begin.size:
            yield from folders.extents(self.fd, 0, self.begin.size)
        elif self.begin.size:
            yield 0, self.begin.size

    def is_steady(self) -> bool:
        return (
            not self._digest or self._digest == blocks.file_digest(self.fd, self.begin.size)
        ) and self._looks_steady()

    def _looks_steady(self) -> bool:
        now = os.fstat(self.fd)
        # A log is whole at every length.
        return version(now) == version(self._status) or (self._may_grow and now.st_size > self.begin.size)

    def _take_digest(self) -> None:
        """Writes through a mapping, or within one long call, move no time."""
        self._digest = self._digest or blocks.file_digest(self.fd, self.begin.size)

    def _is_text(self) -> bool:
        start = os.pread(self.fd, min(self.begin.size, _SNIFF_BYTES), 0)
        return b"\0" not in start and (b"\n" in start or b"\r" in start)
