"""One host's part in ray_nodes(): an actor, and the node's process, which stops when its standard input closes."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorway import errors, settings
from tensorway.cache.disk import MANIFEST_NAME
from tensorway.net.token import find_token, token_file, token_source
from tensorway.node.embedded import report
from tensorway.node.server import NodeOptions, run_node

# A clean stop saves to the disk first.
STOP_SECONDS = 35.0


class Host:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, options: NodeOptions, token: str) -> str | errors.TensorwayError:
        """The node's address. An error is returned, so that Ray neither wraps nor logs it."""
        try:
            _share(token)
        except errors.TensorwayError as error:
            return error
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path for path in map(str, sys.path) if path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(pickle.dumps(options))
        with process.stdout as lines:
            # Start-up hooks in the environment may print lines of their own.
            line = next((line for line in lines if line.startswith((b'{"address"', b'{"error"'))), None)
        if line is None:
            return errors.NodeError(
                f"The node ended with status {process.wait()} before it served. "
                "Its own message, if any, is in Ray's logs; 'tensorway doctor' checks that host."
            )
        answer: dict[str, str] = json.loads(line)
        if "error" not in answer:
            return answer["address"]
        # A MissingExtraError cannot be made from its text.
        kind = errors.NodeError if answer["error"] == "MissingExtraError" else getattr(errors, answer["error"])
        return kind(answer["message"])

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()


def _share(token: str) -> None:
    """Leaves the token where the node and this host's workers look for it, unless they have one."""
    path = token_file()
    if not settings.variable("TOKEN") and not os.path.lexists(path):
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".token.") as draft:
                draft.write(os.fsencode(token) + b"\n")
                draft.flush()
                with contextlib.suppress(FileExistsError):  # Hosts may share a home folder.
                    path.hardlink_to(Path(draft.name))
        except OSError as error:
            raise errors.AuthenticationError(
                f"Cannot keep the token in {path}: {error.strerror}. "
                "Start Ray there with TENSORWAY_TOKEN_FILE at a place that it can write to."
            ) from None
    if find_token() != token:
        raise errors.AuthenticationError(
            f"{token_source()} holds another token than the driver's, so this host's workers would be refused. "
            "Give both the same one, or remove this host's."
        )


def main() -> None:
    options: NodeOptions = pickle.load(sys.stdin.buffer)
    if options.disk and not options.cluster:
        # The next list has other owners, so a value that it adopted could be one that another node has replaced.
        with contextlib.suppress(OSError):
            (options.disk[0] / MANIFEST_NAME).unlink()
    has_served = False

    def announce(address: object) -> None:
        nonlocal has_served
        has_served = True
        report(address=str(address))

    try:
        run_node(options, announce, stop_fds=[sys.stdin.fileno()])
    except errors.TensorwayError as error:
        if has_served:
            sys.exit(f"error: {error}")
        report(error=type(error).__name__, message=str(error))


if __name__ == "__main__":
    main()
