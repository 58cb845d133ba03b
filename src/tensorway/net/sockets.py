"""Socket options and Unix socket paths, as both ends need them."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator


def tune(sock: socket.socket) -> None:
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A peer whose host has vanished is noticed within a minute, even on an idle connection.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)


@contextlib.contextmanager
def short_path(path: bytes) -> Iterator[bytes]:
    """A name for a Unix socket that fits the kernel's 107 bytes, however deep its folder is."""
    if len(path) <= 107:
        yield path
        return
    folder, name = os.path.split(path)
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield b"/proc/self/fd/%d/%s" % (fd, name)
    finally:
        os.close(fd)


def is_listening(path: bytes) -> bool:
    with socket.socket(socket.AF_UNIX) as sock, short_path(path) as name:
        sock.setblocking(False)
        return sock.connect_ex(name) in (0, errno.EAGAIN)
