"""The system calls that Python's `os` lacks."""

import ctypes
import errno
import os

_RENAME_EXCHANGE = 2
_SYNC_FILE_RANGE_WRITE = 2

_libc = ctypes.CDLL(None, use_errno=True)


def exchange(folder: int, name: bytes, other_folder: int, other_name: bytes) -> None:
    if not hasattr(_libc, "renameat2"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    _check(_libc.renameat2(folder, name, other_folder, other_name, _RENAME_EXCHANGE))


def flush_file_system(fd: int) -> None:
    _check(_libc.syncfs(fd))


def start_writing(fd: int) -> None:
    """Sets the disk to work on a file without waiting for it. A failure shows in the fsync that follows."""
    _libc.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
