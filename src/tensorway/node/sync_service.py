"""Sync inside a node. Sessions run in other processes, so that they share neither a GIL nor a fate with the cache."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tensorway import memfd
from tensorway.errors import UsageError
from tensorway.net.acceptor import PendingClient
from tensorway.node.sync_counters import SyncCounters

# The cache's clients name no service.
_GREETING = msgspec.msgpack.encode({"service": "sync"})


def is_for_sync(client: PendingClient) -> bool:
    return client.greeting == _GREETING


def check_folders(folders: Sequence[Path]) -> list[str]:
    for folder in folders:
        if not os.path.isdir(folder):  # noqa: PTH112, since Path.is_dir raises where a parent is closed
            raise UsageError(f"--allow-path {folder} is not a folder. Make it first, or correct the path.")
    return [os.path.realpath(folder) for folder in folders]


class SyncService:
    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders
        self._counters = SyncCounters(memfd.create("tensorway-sync"))
        self._host: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        if folders:
            self._start_host()

    def admit(self, client: PendingClient) -> None:
        if not self._host:
            client.refuse("it serves no files. Start it with --allow-path DIR.")
            return
        try:
            if self._host[0].poll() is not None:
                self._start_host()
            client.welcome(b"")
            socket.send_fds(self._host[1], [b"."], [client.socket.fileno()])
        except OSError:
            pass  # The client sees the connection close.
        client.socket.close()

    def traffic(self) -> tuple[int, int, int]:
        """Sessions that have ended, and the bytes that they received and sent."""
        return self._counters.read()

    def stop(self) -> None:
        if self._host:
            process, line = self._host
            line.close()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _start_host(self) -> None:
        self.stop()
        line, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with far_end:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tensorway.node.sync_host", str(self._counters.fd), *self._folders],
                pass_fds=[self._counters.fd],
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                process_group=0,
            )
        line.setblocking(False)
        self._host = process, line
