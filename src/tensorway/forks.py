"""Keeps a forked child from holding on to its parent's descriptors and connections."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class Forgetful(Protocol):
    def forget_parent(self) -> None: ...


# Held from opening a descriptor until it is tracked, so that no fork falls between the two.
no_fork = threading.RLock()
_tracked: weakref.WeakSet[Forgetful] = weakref.WeakSet()


def track(holder: Forgetful) -> None:
    with no_fork:
        _tracked.add(holder)


class Descriptor:
    """Owns a file descriptor, which is closed when this is dropped, and in every forked child."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        track(self)

    # `close_fd` is bound now, since this may run at exit, after the module's globals have been cleared.
    def close(self, close_fd: Callable[[int], None] = os.close) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            close_fd(fd)

    forget_parent = __del__ = close


def _in_child() -> None:
    no_fork.release()
    for holder in list(_tracked):
        holder.forget_parent()


os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_in_child)
