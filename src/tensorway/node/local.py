"""A private node for one program."""

import json
import operator
import os
import subprocess
import sys
from typing import Self

from tensorway import errors, forks
from tensorway.cache.sizing import check_limits
from tensorway.units import parse_size

# So that `local_node().address` keeps serving, though nothing else refers to the node.
_open: set["LocalNode"] = set()


def local_node(*, memory: int | str | None = None, max_keys: int | None = None) -> "LocalNode":
    """Starts a node on a free loopback port, and returns once it serves.

    It needs no /dev/shm and leaves no file behind, however this process ends. Any process that has the token can
    use its address. `memory` is a size such as "1GiB"; the default fits what the host has free.
    """
    memory_bytes = None if memory is None else parse_size(memory, name="memory")
    max_keys = None if max_keys is None else operator.index(max_keys)
    check_limits(memory_bytes, max_keys)
    return LocalNode(memory_bytes, max_keys)


class LocalNode:
    """Stops when it is closed, or when the process that started it ends."""

    def __init__(self, memory_bytes: int | None, max_keys: int | None, *, ucx: bool = False) -> None:
        options = json.dumps({"memory_bytes": memory_bytes, "max_keys": max_keys, "ucx": ucx})
        with forks.no_fork:
            far_end, self._lifeline = map(forks.Descriptor, os.pipe())
        # A process of its own, so that it shares no GIL with its clients; and a session of its own, so that Ctrl-C
        # leaves it serving while they clean up.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tensorway.node.embedded", options],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path for path in map(str, sys.path) if path)},
            stdin=far_end.fd,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        far_end.close()
        self._owner = os.getpid()
        _open.add(self)
        try:
            self.address = self._await_address()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        _open.discard(self)
        self._lifeline.close()
        if os.getpid() == self._owner:
            # It has nothing to save, and its memory goes with it; but a clean stop frees what clients still map.
            self._process.terminate()
            try:
                self._process.wait(10)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _await_address(self) -> str:
        assert self._process.stdout
        with self._process.stdout as lines:
            # Start-up hooks in the environment may print lines of their own.
            line = next((line for line in lines if line.startswith((b'{"address"', b'{"error"'))), None)
        if line is None:
            raise errors.NodeError(
                f"The local node ended with status {self._process.wait()} before it served. "
                "Its own message, if any, is above; 'tensorway doctor' checks this host."
            )
        report: dict[str, str] = json.loads(line)
        if "error" in report:
            raise getattr(errors, report["error"])(report["message"])
        return report["address"]
