"""Runs the sync benchmark with the rsync daemon as one more subject; with --memory, measures each end's memory."""

import argparse
import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tensorway.bench import sync as bench
from tensorway.cli.bench.sync import print_figures, print_traffic
from tensorway.cli.common import print_table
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


def memory(tensorway: bench.Tensorway, top: Path) -> None:
    def one_folder(folder: Path) -> None:
        folder.mkdir()
        for number in range(1_000_000):
            os.mknod(f"{folder}/sample-{number}")

    rows, source, target = [["workload", "sender MiB", "receiver MiB"]], top / "source", top / "target"
    workloads: dict[str, Callable[[], object]] = {
        "1 GiB in 4 files": lambda: bench.make_large(source, GIB),
        "20,000 files of 4 KiB": lambda: bench.make_small(source, FILES),
        "one file of 10 GiB": lambda: bench.make_large(source, 10 * GIB, files=1),
        "1,000,000 empty files in one folder": lambda: one_folder(source),
    }
    for title, make in workloads.items():
        make()
        rows.append([title, *(f"{peak / MIB:.0f}" for peak in tensorway.peak_bytes(source, target))])
        shutil.rmtree(source)
        shutil.rmtree(target)
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--memory", action="store_true", help="needs 20 GiB and two million inodes in --dir")
    parser.add_argument("--dir", help="default: /dev/shm, or with --memory the folder for temporary files")
    arguments = parser.parse_args()
    if not arguments.memory and not shutil.which("rsync"):
        raise SystemExit("This needs rsync. Install it, or run 'tensorway bench sync'.")
    folder = arguments.dir or (None if arguments.memory else "/dev/shm")
    with tempfile.TemporaryDirectory(prefix="tensorway-bench-", dir=folder) as scratch:
        top = Path(scratch).resolve()
        with bench.private_node(top) as tensorway:
            memory(tensorway, top) if arguments.memory else speed(tensorway, top, arguments.rounds)


if __name__ == "__main__":
    main()
