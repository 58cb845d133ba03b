"""rsync and rclone, each with its own server, as subjects of the sync benchmark. Neither encrypts nor flushes."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tensorway.bench.sync import Subject


class _Peer:
    def __init__(self, name: str, server_pid: int, command: Callable[[Path, Path], list[str]]) -> None:
        self.name, self.server_pid, self._command = name, server_pid, command

    def start(self, source: Path, target: Path) -> subprocess.Popen[str]:
        return subprocess.Popen(self._command(source, target), stderr=subprocess.PIPE, text=True)


@contextlib.contextmanager
def rsync(top: Path, host: str, seen_as: str) -> Iterator[Subject]:
    def copy(source: Path, target: Path) -> list[str]:
        return ["rsync", "-rlpt", f"{source}/", f"rsync://{seen_as}:{port}/bench/{target.relative_to(top)}"]

    port, config = _free_port(host), top / "rsyncd.conf"
    # Left to itself, a daemon that root starts becomes nobody.
    user = "uid = 0\ngid = 0\n" if os.geteuid() == 0 else ""
    config.write_text(
        f"use chroot = no\nreverse lookup = no\nlog file = /dev/null\n{user}[bench]\npath = {top}\nread only = no\n"
    )
    command = ["rsync", "--daemon", "--no-detach", f"--config={config}", f"--address={host}", f"--port={port}"]
    with _serving(command, host, port) as pid:
        yield _Peer("rsync", pid, copy)


@contextlib.contextmanager
def rclone(top: Path, host: str, seen_as: str) -> Iterator[Subject]:
    """Over WebDAV, which took half the time of SFTP, with more transfers at once and no pause between requests."""

    def copy(source: Path, target: Path) -> list[str]:
        remote = f":webdav,url='http://{seen_as}:{port}',vendor=rclone,pacer_min_sleep=0:{target.relative_to(top)}"
        return [*program, "copy", "--transfers=32", "--checkers=32", str(source), remote]

    port, program = _free_port(host), ["rclone", "--quiet", "--config=/dev/null", f"--cache-dir={top}/rclone"]
    with _serving([*program, "serve", "webdav", str(top), f"--addr={host}:{port}"], host, port) as pid:
        yield _Peer("rclone", pid, copy)


PEERS = {"rsync": rsync, "rclone": rclone}


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def _serving(command: list[str], host: str, port: int) -> Iterator[int]:
    if not shutil.which(command[0]):
        raise SystemExit(f"This needs {command[0]}. Install it, or leave it out of --peers.")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError), socket.create_connection((host, port)):
                    break
                time.sleep(0.05)
            else:
                raise SystemExit(f"{command[0]}'s server did not start.")
            yield server.pid
        finally:
            server.terminate()
