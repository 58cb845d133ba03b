"""Reads a file that someone may be writing, and tells whether what was read is one whole version of it."""

import contextlib
import fcntl
import os
import signal
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from tensorway.sync import blocks, folders, mounts
from tensorway.sync.messages import Begin

# File times move in ticks of up to 10 ms, so a write within the tick of the last one would not show.
_TICK_NS = 20_000_000
# A writer that still has the file open may only be between two writes.
RECENT_NS = 500_000_000
_POLL_SECONDS = 0.02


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
        self._grows = False
        size = self._status.st_size
        mode = stat.S_IMODE(self._status.st_mode)
        self.begin = Begin(index, mode, size, self._status.st_mtime_ns, new_seed(), list(blocks.samples(fd, size)))

    def settle(self, seen: tuple[tuple[int, int, int], int] | None = None) -> bool:
        """Waits until a further change would show. False if the file changed meanwhile.

        `seen` is an earlier version and its monotonic time, which shortens the wait where the file's clock is ahead.
        """
        started = seen[1] if seen and seen[0] == version(self._status) else time.monotonic_ns()
        while True:
            has_writer = _has_writer(self.fd)
            quiet_ns = max(time.time_ns() - self._status.st_ctime_ns, time.monotonic_ns() - started)
            if quiet_ns >= (RECENT_NS if has_writer else _TICK_NS):
                break
            if has_writer and _is_only_appended_to(self._status):
                self._grows = True
                break
            time.sleep(_POLL_SECONDS)
            if not self.is_steady():
                return False
        if has_writer:
            # Writes through a mapping, or within one long call, move no time.
            self._digest = blocks.file_digest(self.fd, self.begin.size)
        return True

    def extents(self) -> Iterator[tuple[int, int]]:
        if self._status.st_blocks * 512 < self.begin.size:
            yield from folders.extents(self.fd, 0, self.begin.size)
        elif self.begin.size:
            yield 0, self.begin.size

    def is_steady(self) -> bool:
        if self._digest is not None and self._digest != blocks.file_digest(self.fd, self.begin.size):
            return False
        now = os.fstat(self.fd)
        # A log is whole at every length.
        return version(now) == version(self._status) or (self._grows and now.st_size > self.begin.size)


def _has_writer(fd: int) -> bool:
    """The kernel refuses a read lease on a file that is open for writing. Only its owner or root may ask."""
    try:
        # Should a writer come in this instant, the signal is one that is ignored; the default would end the process.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        # NFS gives the same answer when it holds no delegation, which says nothing about writers.
        device = os.fstat(fd).st_dev
        return os.major(device) != 0 or not mounts.kind(device).startswith((b"nfs", b"cifs", b"smb"))
    except OSError:
        pass
    return False


def _is_only_appended_to(status: os.stat_result) -> bool:
    """Whether the file's writers, as far as this user can see them, all opened it for appending."""
    writers = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for descriptor in (process / "fdinfo").iterdir():
                with contextlib.suppress(OSError), descriptor.open() as info:
                    fields = dict(line.split()[:2] for line in info.readlines()[:4] if ":\t" in line)
                    flags = int(fields.get("flags:", "0"), 8)
                    if flags & os.O_ACCMODE and fields.get("ino:") == str(status.st_ino):
                        writers.append(flags)
    return bool(writers) and all(flags & os.O_APPEND for flags in writers)
