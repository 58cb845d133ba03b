"""Files that appear whole, and locks that leave nothing behind."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from tensorway import forks
from tensorway.units import MIB


@contextlib.contextmanager
def replacing(path: Path, *, mtime_ns: int | None = None) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` if the block ends well.

    Where the file system allows, it has no name until then, so a process that is killed leaves nothing.
    """
    temporary = path.with_name(f".tensorway-{os.urandom(8).hex()}.tmp")
    try:
        unnamed = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError:
        unnamed = None
    try:
        with temporary.open("xb", buffering=MIB) if unnamed is None else os.fdopen(unnamed, "wb", MIB) as file:
            yield file
            if unnamed is not None:
                file.flush()
                # Only with some dir_fd does Python call linkat, which can follow the link in /proc.
                os.link(f"/proc/self/fd/{unnamed}", temporary, src_dir_fd=unnamed)
        if mtime_ns is not None:
            os.utime(temporary, ns=(mtime_ns, mtime_ns))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[None]:
    """Holds the lock file at `path`, or raises BlockingIOError if another does and `wait` is false."""
    while True:
        with forks.no_fork:
            descriptor = forks.Descriptor(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666))
        with contextlib.closing(descriptor):
            try:
                fcntl.flock(descriptor.fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                # Lustre and some FUSE mounts have no locks. Work may then be done twice, but files stay whole.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            # The last holder removed the file that this one waited on.
            if not _is_at(descriptor.fd, path):
                continue
            try:
                yield
            finally:
                if descriptor.fd >= 0:
                    path.unlink(missing_ok=True)
            return


class Flusher:
    """Flushes files on a thread, so that the disk works while the caller does."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "tensorway-flush")
        self._pending: list[Future[None]] = []

    def start(self, path: Path, *, only_if_idle: bool = False) -> None:
        if not only_if_idle or not self._pending or self._pending[-1].done():
            self._pending.append(self._pool.submit(flush, path))

    def wait(self) -> None:
        """Raises what any flush met: the kernel reports a failed write only once."""
        for future in self._pending:
            future.result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False
