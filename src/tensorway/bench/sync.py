"""Times whole `tensorway sync` commands through a private node, and counts what they send."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any, Protocol

from tensorway.errors import TensorwayError
from tensorway.units import KIB, MIB

LARGE_FILES = 4
SMALL_FILE_BYTES = 4 * KIB
FAN_OUT = 4
_FILES_PER_FOLDER = 200
_COMMAND = [sys.executable, "-m", "tensorway"]


class Subject(Protocol):
    name: str

    def copy(self, source: Path, target: Path) -> object: ...


@dataclass(frozen=True)
class Figure:
    workload: str
    subject: str
    seconds: float  # the median
    fastest_seconds: float
    slowest_seconds: float


class Tensorway:
    name = "tensorway"

    def __init__(self, node: subprocess.Popen[str], address: str, environment: dict[str, str]) -> None:
        self._node, self._address, self._environment = node, address, environment

    def copy(self, source: Path, *targets: Path) -> Any:
        return self._finish(self._start(source, targets))

    def peak_bytes(self, source: Path, target: Path) -> tuple[int, int]:
        """The most resident memory of the command, and of the node's process for this sync."""
        command, peaks = self._start(source, [target]), [0, 0]
        while command.poll() is None:
            sessions = [pid for host in _children(self._node.pid) for pid in _children(host)]
            peaks = [max(peaks[0], _peak_bytes(command.pid)), max([peaks[1], *map(_peak_bytes, sessions)])]
            time.sleep(0.005)
        self._finish(command)
        return peaks[0], peaks[1]

    def _start(self, source: Path, targets: Sequence[Path]) -> subprocess.Popen[str]:
        locations = [f"tw://{self._address}{target}" for target in targets]
        command = [*_COMMAND, "sync", "--no-fsync", "--json", str(source), *locations]
        return subprocess.Popen(command, env=self._environment, stdout=PIPE, stderr=PIPE, text=True)

    @staticmethod
    def _finish(command: subprocess.Popen[str]) -> Any:
        report, complaint = command.communicate()
        if command.returncode:
            raise TensorwayError(f"The benchmark's sync failed: {complaint.strip().removeprefix('error: ')}")
        return json.loads(report)


@contextlib.contextmanager
def private_node(folder: Path) -> Iterator[Tensorway]:
    """A node that serves `folder`, under a token of its own."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TENSORWAY_")}
    environment["TENSORWAY_TOKEN"] = os.urandom(16).hex()
    flags = [
        "--listen",
        "127.0.0.1:0",
        "--memory",
        "1MiB",
        "--state-dir",
        f"{folder}/state",
        "--allow-path",
        str(folder),
    ]
    with subprocess.Popen([*_COMMAND, "serve", *flags], env=environment, stdout=PIPE, stderr=PIPE, text=True) as node:
        assert node.stdout
        assert node.stderr
        try:
            if not (line := node.stdout.readline()):
                raise TensorwayError(f"The benchmark's node did not start: {node.stderr.read().strip()}")
            yield Tensorway(node, line.split()[-1], environment)
        finally:
            node.terminate()


def make_large(folder: Path, total_bytes: int, files: int = LARGE_FILES) -> Path:
    folder.mkdir()
    noise, size = os.urandom(2 * MIB), total_bytes // files
    for number in range(files):
        with (folder / f"shard-{number}.bin").open("wb") as file:
            for offset in range(0, size, MIB):
                # Random bytes from a random start: no two blocks are alike, at a fraction of the cost.
                start = int.from_bytes(os.urandom(4)) % MIB
                file.write(noise[start : start + min(MIB, size - offset)])
    return folder


def make_small(folder: Path, files: int) -> Path:
    for number in range(files):
        below = folder / f"part-{number // _FILES_PER_FOLDER}"
        if number % _FILES_PER_FOLDER == 0:
            below.mkdir(parents=True)
        (below / f"sample-{number}.bin").write_bytes(os.urandom(SMALL_FILE_BYTES))
    return folder


def measure(subjects: Sequence[Subject], large: Path, small: Path, target: Path, *, rounds: int) -> list[Figure]:
    """The subjects take turns in each round, and the first round only warms up. Its copies are compared."""
    times: dict[tuple[str, str], list[float]] = {}
    for workloads, source in ((["large"], large), (["small", "unchanged"], small)):
        for number in range(rounds + 1):
            for subject in subjects:
                for workload in workloads:
                    started = time.perf_counter()
                    subject.copy(source, target)
                    times.setdefault((workload, subject.name), []).append(time.perf_counter() - started)
                if number == 0:
                    check_copy(source, target)
                shutil.rmtree(target)
    return [
        Figure(workload, name, statistics.median(seconds[1:]), min(seconds[1:]), max(seconds[1:]))
        for (workload, name), seconds in times.items()
    ]


def edit_share(tensorway: Tensorway, large: Path, target: Path) -> float:
    """Bytes on the wire, both ways, after a contiguous 1% of a file is rewritten, as a share of the file."""
    file = min(large.iterdir())
    size = file.stat().st_size
    tensorway.copy(file, target)
    with file.open("r+b") as edited:
        edited.seek(size // 3)
        edited.write(os.urandom(size // 100))
    wire_bytes: int = tensorway.copy(file, target)["wire_bytes"]
    _check_file(file, target / file.name)
    shutil.rmtree(target)
    return wire_bytes / size


def fan_out_copies(tensorway: Tensorway, source: Path, target: Path) -> float:
    """Bytes on the source's wire for four targets, as a multiple of the data."""
    targets = [target / letter for letter in "abcd"[:FAN_OUT]]
    wire_bytes: int = tensorway.copy(source, *targets)["wire_bytes"]
    for copy in targets:
        check_copy(source, copy)
    shutil.rmtree(target)
    return wire_bytes / sum(file.stat().st_size for file in source.rglob("*.bin"))


def check_copy(source: Path, target: Path) -> None:
    for file in source.rglob("*.bin"):
        _check_file(file, target / file.relative_to(source))


def _check_file(file: Path, copy: Path) -> None:
    with file.open("rb") as one, copy.open("rb") as other:
        while (piece := one.read(MIB)) == other.read(MIB):
            if not piece:
                return
    raise TensorwayError(f"{copy} differs from {file}. Suspect this host's memory or disk.")


def _children(pid: int) -> list[int]:
    try:
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except OSError:
        return []


def _peak_bytes(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * KIB
    except (OSError, IndexError):
        return 0
