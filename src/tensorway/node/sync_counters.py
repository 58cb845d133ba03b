"""Counts the traffic of sync sessions, which run in many processes, in a file in memory that they share."""

import fcntl
import os
import socket
import struct

_COUNTS = struct.Struct("<QQQ")
# tcpi_bytes_acked and tcpi_bytes_received, in Linux's struct tcp_info.
_TCP_INFO = struct.Struct("=120xQQ")


class SyncCounters:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def read(self) -> tuple[int, int, int]:
        """Sessions, bytes received and bytes sent."""
        return _COUNTS.unpack(os.pread(self.fd, _COUNTS.size, 0).ljust(_COUNTS.size, b"\0"))

    def add(self, sockets: list[socket.socket]) -> None:
        """Those of one session."""
        infos = (sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size) for sock in sockets)
        sent, received = map(sum, zip(*map(_TCP_INFO.unpack, infos), strict=True))
        fcntl.lockf(self.fd, fcntl.LOCK_EX)
        sessions, all_received, all_sent = self.read()
        os.pwrite(self.fd, _COUNTS.pack(sessions + 1, all_received + received, all_sent + sent), 0)
        fcntl.lockf(self.fd, fcntl.LOCK_UN)
