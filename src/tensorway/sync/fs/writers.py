"""Whether a process on this host has a file open for writing."""

# ruff: noqa: PTH115, PTH116, since pathlib takes no bytes

import contextlib
import fcntl
import functools
import os
import signal
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from tensorway.sync.fs import mounts, places


class Writers:
    def __init__(self) -> None:
        self._scanned_ns = -1
        self._open: dict[bytes, list[tuple[bytes, bytes]]] = {}  # by name: each link in /proc, and its path
        self._kind = functools.cache(mounts.kind)

    def any(self, fd: int, since_ns: int) -> bool:
        """The answer holds for some moment after `since_ns`, by the monotonic clock."""
        try:
            # Should a writer come in this instant, the signal is one that is ignored. The default ends the process.
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
            # The kernel refuses a read lease on a file that is open for writing.
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return False
        except BlockingIOError:
            # NFS gives the same answer when it holds no delegation, which says nothing about writers.
            if not self._kind(os.fstat(fd).st_dev).startswith((b"nfs", b"cifs", b"smb")):
                return True
        except OSError:
            pass  # Only the file's owner may ask, and some file systems have no leases.
        return bool(self._flags(fd, since_ns))

    def all_append(self, fd: int, since_ns: int) -> bool:
        flags = self._flags(fd, since_ns)
        return bool(flags) and all(each & os.O_APPEND for each in flags)

    def overwritten_in(self, roots: places.Roots) -> Iterator[bytes]:
        """The paths in a tree of the files that have a writer who does not only append."""
        for link, real in _open_for_writing():
            for path in places.paths_in(roots, real):
                with contextlib.suppress(OSError):
                    if stat.S_ISREG(os.lstat(real).st_mode) and not _flags(link) & os.O_APPEND:
                        yield path

    def _flags(self, fd: int, since_ns: int) -> list[int]:
        """How each writer that this user can see has opened the file."""
        if self._scanned_ns < since_ns:
            self._scan()
        found: list[int] = []
        with contextlib.suppress(OSError):
            # Only those of its name are looked at: a stat of any other could hang on someone else's dead mount.
            for link, _ in self._open.get(os.readlink(b"/proc/self/fd/%d" % fd).rpartition(b"/")[2], ()):
                with contextlib.suppress(OSError):
                    if os.path.samestat(os.stat(link), os.fstat(fd)):
                        found.append(_flags(link))
        return found

    def _scan(self) -> None:
        self._scanned_ns, self._open = time.monotonic_ns(), {}
        for link, path in _open_for_writing():
            self._open.setdefault(path.rpartition(b"/")[2], []).append((link, path))


def _open_for_writing() -> Iterator[tuple[bytes, bytes]]:
    """Each link in /proc, and its file's path. One at a time, since a busy host has very many descriptors."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError), os.scandir(bytes(process / "fd")) as links:
            for link in links:
                with contextlib.suppress(OSError):
                    # The link's own mode tells how the file was opened. Sockets and pipes have no path.
                    is_writable = link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                    if is_writable and (path := os.readlink(link)).startswith(b"/"):
                        yield link.path, path


def _flags(link: bytes) -> int:
    info = Path(os.fsdecode(link.replace(b"/fd/", b"/fdinfo/"))).read_bytes()
    return int(info.partition(b"flags:")[2].split()[0], 8)
