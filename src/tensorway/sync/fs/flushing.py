"""Gets many files or folders onto the disk with few waits."""

import contextlib
import functools
import os
import re
from collections.abc import Collection

from tensorway.sync.fs import folders, kernel, mounts
from tensorway.sync.fs.folders import closing

_THREADS = 16
# Fewer are flushed one by one, so as not to wait for all that other programs have written.
_MANY = 32
# Where syncfs is known to do what an fsync of each file does. Through FUSE, for one, it does nothing.
_FLUSHED_WHOLE = (b"ext4", b"xfs", b"tmpfs")


def flush_files(folder: int, names: Collection[bytes]) -> None:
    if len(names) >= _MANY and _flushes_whole(folder):
        kernel.flush_file_system(folder)
    elif len(names) == 1:
        _flush_file(folder, *names)
    elif names:
        from concurrent.futures import ThreadPoolExecutor

        # Flushes that wait together share one commit of the journal.
        with ThreadPoolExecutor(_THREADS, "tensorway-sync-flush") as pool:
            list(pool.map(functools.partial(_flush_file, folder), names))


def flush_folders(root: int, paths: Collection[bytes]) -> None:
    flushed_device = None
    if len(paths) >= _MANY and _flushes_whole(root):
        kernel.flush_file_system(root)
        flushed_device = os.fstat(root).st_dev
    for path in paths:
        # A folder may have got a mode that shuts its new owner out.
        with contextlib.suppress(PermissionError), closing(folders.open_below(root, path, folders.STEP)) as fd:
            if os.fstat(fd).st_dev != flushed_device:
                folders.flush_folder(fd)


def _flush_file(folder: int, name: bytes) -> None:
    try:
        fd = os.open(name, folders.READ, dir_fd=folder)
    except PermissionError:  # Its mode shuts its new owner out.
        kernel.flush_file_system(folder)
        return
    with closing(fd):
        os.fsync(fd)


def _flushes_whole(fd: int) -> bool:
    # Before Linux 5.8, syncfs kept quiet about a write that failed.
    release = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
    return release >= [5, 8] and mounts.kind(os.fstat(fd).st_dev) in _FLUSHED_WHOLE
