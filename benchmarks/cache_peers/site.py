"""What an adapter is given, and how it runs its servers."""

import contextlib
import ctypes
import mmap
import os
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensorway.units import MIB

SWEEP_BYTES = 131 * MIB
_START_SECONDS = 60


@dataclass
class Site:
    data_bytes: int  # that the cache must hold
    buffers: memoryview  # the sources, and then the destinations. An adapter may put its own in their place.
    zeros: mmap.mmap
    folder: Path  # for its servers' files
    at_end: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @classmethod
    def sharing(cls, buffers: Path, folder: Path) -> "Site":
        with buffers.open("r+b") as file:
            size, flags = buffers.stat().st_size - SWEEP_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE
            memory = mmap.mmap(file.fileno(), size, flags)
            zeros = mmap.mmap(file.fileno(), SWEEP_BYTES, flags, mmap.PROT_READ, offset=size)
        return cls(size // 2, memoryview(memory), zeros, folder)

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.buffers))

    def sweep_caches(self) -> None:
        """Reads enough else to push a round's bytes out of the CPU's caches."""
        self.zeros.find(b"\1", 0)

    def serve(
        self, command: Sequence[object], ready: Callable[[], bool], environment: Mapping[str, str] | None = None
    ) -> None:
        server = subprocess.Popen(list(map(str, command)), cwd=self.folder, env={**os.environ, **(environment or {})})
        self.at_end.enter_context(server)
        self.at_end.callback(server.kill)
        deadline = time.monotonic() + _START_SECONDS
        while not ready():
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start.")
            time.sleep(0.05)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return int(unused.getsockname()[1])


def listens(port: int) -> Callable[[], bool]:
    def connects() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    return connects
