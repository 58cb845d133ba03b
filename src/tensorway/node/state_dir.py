"""The host-local folder with a node's memory file and socket. One node holds it at a time."""

import contextlib
import fcntl
import os
import socket
import stat
from pathlib import Path

from tensorway.cache.messages import SOCKET_NAME
from tensorway.errors import NodeError
from tensorway.net import sockets


class StateDir:
    def __init__(self, folder: Path, *, is_default: bool) -> None:
        """Makes and locks the folder."""
        self.folder, self.socket_file = folder, folder / SOCKET_NAME
        self._is_default = is_default
        self._is_temporary = is_default or not folder.exists()
        self._fd = self._lock(0o700)

    def bind(self, unix: socket.socket) -> None:
        if self.socket_file.is_socket():
            self.socket_file.unlink()
        with sockets.short_path(os.fsencode(self.socket_file)) as path:
            unix.bind(path)
        # The folder's mode decides who may knock, and the token who gets in.
        self.socket_file.chmod(0o666)

    def restore(self) -> None:
        """Makes the folder again if it has been removed. Raises if another node has taken its place."""
        if not self._is_held():
            earlier = os.fstat(self._fd)
            removed, self._fd = self._fd, self._lock(stat.S_IMODE(earlier.st_mode))
            os.close(removed)
            with contextlib.suppress(PermissionError):
                os.fchown(self._fd, -1, earlier.st_gid)
                os.fchmod(self._fd, stat.S_IMODE(earlier.st_mode))

    def close(self) -> None:
        """Removes the folder if it is empty, unless the user provided it."""
        with contextlib.suppress(OSError):
            if self._is_held() and self.socket_file.is_socket():
                self.socket_file.unlink()
            if self._is_held() and self._is_temporary:
                self.folder.rmdir()
        os.close(self._fd)

    def _is_held(self) -> bool:
        return self.folder.exists() and os.path.samestat(self.folder.stat(), os.fstat(self._fd))

    def _lock(self, mode: int) -> int:
        self.folder.mkdir(mode=mode, parents=True, exist_ok=True)
        # Anyone can make a folder under /dev/shm, and this one's name is easy to guess.
        if self._is_default and not is_ours(self.folder):
            raise NodeError(f"{self.folder} is a link, or belongs to another user. Remove it, or pass --state-dir.")
        fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            raise NodeError(
                f"The state directory {self.folder} is in use by another node. "
                "Stop that one, or pass another --state-dir."
            ) from None
        return fd


def is_ours(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
