"""A node in a child process, for local_node() and ray_nodes().

The child reads its options from its standard input, prints one line with its address or its error, and stops when its
standard input closes.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from typing import Self

from tensorway import forks
from tensorway.errors import NodeError, TensorwayError
from tensorway.node.options import NodeOptions

# Start-up hooks in the environment may print lines of their own.
_MARK = "tensorway-node "

# So that `local_node().address` keeps serving, though nothing else refers to the node.
_open: set["ChildNode"] = set()


class ChildNode:
    """Stops when it is closed, or when the process that started it ends."""

    address: str

    def __init__(self, options: NodeOptions, *, stop_seconds: float) -> None:
        with forks.no_fork:
            far_end, self._lifeline = map(forks.Descriptor, os.pipe())
        # A process of its own, so that it shares no GIL with its clients; and a session of its own, so that Ctrl-C
        # leaves it serving while they clean up.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path for path in map(str, sys.path) if path)},
            stdin=far_end.fd,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        far_end.close()
        self._owner, self._stop_seconds = os.getpid(), stop_seconds
        _open.add(self)
        try:
            with contextlib.suppress(BrokenPipeError), open(self._lifeline.fd, "wb", closefd=False) as line:
                pickle.dump(options, line)
            self.address = self._await_address()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        _open.discard(self)
        self._lifeline.close()
        if os.getpid() == self._owner:
            # A clean stop frees the memory that clients still map.
            self._process.terminate()
            try:
                self._process.wait(self._stop_seconds)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()

    def kill(self) -> None:
        self._process.kill()
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _await_address(self) -> str:
        assert self._process.stdout
        with self._process.stdout as lines:
            line = next((line for line in lines if line.startswith(_MARK.encode())), None)
        if line is None:
            raise NodeError(
                f"The node ended with status {self._process.wait()} before it served. "
                "Its own message, if any, is on its standard error; 'tensorway doctor' checks its host."
            )
        outcome: str | TensorwayError = pickle.loads(bytes.fromhex(line.decode().removeprefix(_MARK)))
        if isinstance(outcome, TensorwayError):
            raise outcome
        return outcome


def main() -> None:
    from tensorway.node.server import run_node

    has_served = False

    def report(outcome: str | TensorwayError) -> None:
        nonlocal has_served
        has_served = True
        print(_MARK + pickle.dumps(outcome).hex(), flush=True)

    try:
        run_node(pickle.load(sys.stdin.buffer), lambda address: report(str(address)), stop_fds=[sys.stdin.fileno()])
    except TensorwayError as error:
        if has_served:
            sys.exit(f"error: {error}")
        report(error)


if __name__ == "__main__":
    main()
