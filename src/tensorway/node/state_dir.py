"""The host-local folder with a node's memory file and socket. One node holds it at a time."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from tensorway.errors import NodeError


@contextlib.contextmanager
def hold(folder: Path, *, is_default: bool) -> Iterator[None]:
    """Makes and locks the folder. At the end it is removed if it is empty, unless the user provided it."""
    made = not folder.exists()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Anyone can make a folder under /dev/shm, and this one's name is easy to guess.
    if is_default and not _is_ours(folder):
        raise NodeError(f"{folder} is a link, or belongs to another user. Remove it, or pass --state-dir.")
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _try_lock(fd):
            raise NodeError(
                f"The state directory {folder} is in use by another node. Stop that one, or pass another --state-dir."
            )
        try:
            yield
        finally:
            if made or is_default:
                with contextlib.suppress(OSError):
                    folder.rmdir()
    finally:
        os.close(fd)


def _is_ours(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
