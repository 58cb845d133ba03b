"""Runs the sync benchmark with the rsync daemon as one more subject; or measures each end's memory."""

import argparse
import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tensorway.bench import sync as bench
from tensorway.cli.bench.sync import print_figures, print_traffic
from tensorway.units import GIB, MIB

FILES = 20_000


class Rsync:
    name = "rsync"

    def __init__(self, top: Path, port: int) -> None:
        self._top, self._port = top, port

    def copy(self, source: Path, target: Path) -> None:
        url = f"rsync://127.0.0.1:{self._port}/bench/{target.relative_to(self._top)}"
        subprocess.run(["rsync", "-rlpt", f"{source}/", url], check=True)


@contextlib.contextmanager
def rsync_daemon(top: Path) -> Iterator[Rsync]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Left to itself, a daemon that root starts becomes nobody.
    user = "uid = 0\ngid = 0\n" if os.geteuid() == 0 else ""
    config = top / "rsyncd.conf"
    config.write_text(
        f"use chroot = no\nreverse lookup = no\nlog file = /dev/null\n{user}[bench]\npath = {top}\nread only = no\n"
    )
    command = ["rsync", "--daemon", "--no-detach", f"--config={config}", "--address=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as daemon:
        try:
            while daemon.poll() is None:
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield Rsync(top, port)
        finally:
            daemon.terminate()


def speed(tensorway: bench.Tensorway, top: Path, rounds: int) -> None:
    large, small, target = bench.make_large(top / "large", GIB), bench.make_small(top / "small", FILES), top / "target"
    with rsync_daemon(top) as rsync:
        print_figures(bench.measure([tensorway, rsync], large, small, target, rounds=rounds), GIB, FILES, ["rsync"])
    print_traffic(bench.edit_share(tensorway, large, target), bench.fan_out_copies(tensorway, large, target))
    print(f"With the small files it sends {bench.fan_out_copies(tensorway, small, target):.3f}.")


def memory(tensorway: bench.Tensorway, top: Path, *, million: bool) -> None:
    source = top / "source"
    if million:
        source.mkdir()
        for number in range(1_000_000):
            os.mknod(f"{source}/sample-{number}")
    else:
        bench.make_large(source, 10 * GIB, files=1)
    sender, receiver = tensorway.peak_bytes(source, top / "target")
    print(f"The sender peaked at {sender / MIB:.0f} MiB, and the receiver at {receiver / MIB:.0f} MiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true", help="instead, sync one file of 10 GiB")
    parser.add_argument("--million", action="store_true", help="instead, sync a million empty files in one folder")
    parser.add_argument("--dir", default="/dev/shm", help="where the files go")
    arguments = parser.parse_args()
    times = not (arguments.memory or arguments.million)
    if times and not shutil.which("rsync"):
        raise SystemExit("This needs rsync. Install it, or run 'tensorway bench sync'.")
    with tempfile.TemporaryDirectory(prefix="tensorway-bench-", dir=arguments.dir) as scratch:
        top = Path(scratch).resolve()
        with bench.private_node(top) as tensorway:
            speed(tensorway, top, arguments.rounds) if times else memory(tensorway, top, million=arguments.million)


if __name__ == "__main__":
    main()
