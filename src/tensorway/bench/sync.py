"""Times whole `tensorway sync` commands through a private node, and counts what they send."""

import contextlib
import functools
import io
import itertools
import json
import math
import os
import resource
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any, NamedTuple, Protocol

from tensorway.bench.figure import Figure
from tensorway.bench.timing import take_turns
from tensorway.errors import TensorwayError
from tensorway.units import KIB, MIB

LARGE_FILES = 4
SMALL_FILE_BYTES = 4 * KIB
FAN_OUT = 4
_COMMAND = [sys.executable, "-m", "tensorway"]
# A server may remember a folder that was removed behind its back, so no name is used twice.
_TARGET_NAMES = (f"copy-{number}" for number in itertools.count())


class Subject(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def server_pid(self) -> int: ...
    def start(self, source: Path, target: Path, /) -> subprocess.Popen[str]: ...


class Workload(NamedTuple):
    """A first copy of `source`. Those that are named follow it: a sync with no change, and one after small edits."""

    source: Path
    first: str
    unchanged: str | None = None
    edited: str | None = None


@dataclass
class _Time:
    seconds: float = 0
    cpu_seconds: float = 0


@dataclass(frozen=True)
class Tensorway:
    server_pid: int
    address: str
    environment: dict[str, str]
    name: str = "tensorway"
    flags: Sequence[str] = ()

    def start(self, source: Path, *targets: Path) -> subprocess.Popen[str]:
        locations = [f"tw://{self.address}{target}" for target in targets]
        command = [*_COMMAND, "sync", "--no-fsync", "--json", *self.flags, str(source), *locations]
        return subprocess.Popen(command, env=self.environment, stdout=PIPE, stderr=PIPE, text=True)

    def copy(self, source: Path, *targets: Path) -> Any:
        return json.loads(_finish(self.start(source, *targets)))


@contextlib.contextmanager
def private_node(folder: Path, host: str = "127.0.0.1", seen_as: str = "127.0.0.1") -> Iterator[Tensorway]:
    """A node that serves `folder`, under a token of its own."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TENSORWAY_")}
    environment["TENSORWAY_TOKEN"] = os.urandom(16).hex()
    flags = [f"--listen={host}:0", "--memory=1MiB", f"--state-dir={folder}/state", f"--allow-path={folder}"]
    with subprocess.Popen([*_COMMAND, "serve", *flags], env=environment, stdout=PIPE, stderr=PIPE, text=True) as node:
        assert node.stdout
        assert node.stderr
        try:
            if not (line := node.stdout.readline()):
                raise TensorwayError(f"The benchmark's node did not start: {node.stderr.read().strip()}")
            yield Tensorway(node.pid, f"{seen_as}:{line.strip().rpartition(':')[2]}", environment)
        finally:
            node.terminate()
            # After Ctrl-C, Popen would not wait, and the folder would be removed under the node.
            node.wait()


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


def make_small(folder: Path, files: int, *, size: int = SMALL_FILE_BYTES, per_folder: int = 200) -> Path:
    for number in range(files):
        below = folder / f"part-{number // per_folder}"
        if number % per_folder == 0:
            below.mkdir(parents=True)
        (below / f"sample-{number}.bin").write_bytes(os.urandom(size))
    return folder


def measure(
    subjects: Sequence[Subject], workload: Workload, top: Path, *, rounds: int, slow_seconds: float = math.inf
) -> list[Figure]:
    """Seconds, with the CPU time of both ends together, and the peak memory of each end's processes.

    The subjects take turns in each round. One more comes first, in which their memory is watched.
    That one counts only for a subject that took over `slow_seconds` in it, and which then sits out the others.
    Every copy is compared with the source.
    """
    source, steps = workload.source, [name for name in workload[1:] if isinstance(name, str)]
    peaks: dict[tuple[str, str], tuple[int, int]] = {}
    slow: dict[str, dict[str, _Time]] = {}

    def run(subject: Subject) -> dict[str, _Time] | None:
        if subject.name in slow:
            return None
        target, taken = top / next(_TARGET_NAMES), dict[str, _Time]()
        is_first = (workload.first, subject.name) not in peaks
        for step in steps:
            if step == workload.edited:
                for name in _files(source):
                    _edit(source / name)
            with _timed(subject) as taken[step]:
                if is_first:
                    peaks[step, subject.name] = peak_bytes(subject, source, target)
                else:
                    _finish(subject.start(source, target))
        if is_first and taken[workload.first].seconds > slow_seconds:
            slow[subject.name] = taken
        _check_copy(source, target)
        shutil.rmtree(target)
        return taken

    times = take_turns({subject.name: functools.partial(run, subject) for subject in subjects}, rounds)
    sizes, figures = _sizes(source), []
    for step, name in itertools.product(steps, times):
        key, counted = (step, name), [taken for taken in times[name] if taken] or [slow[name]]
        seconds, cpu_seconds = zip(*(astuple(taken[step]) for taken in counted), strict=True)
        details = {"files": len(sizes), "data_bytes": sum(sizes), "cpu_seconds": statistics.mean(cpu_seconds)}
        details["sender_peak_bytes"], details["server_peak_bytes"] = peaks[key]
        figures.append(Figure(*key, seconds, details=details))
    return figures


def peak_bytes(subject: Subject, source: Path, target: Path) -> tuple[int, int]:
    """The most resident memory of the command's processes, and of the server's."""

    def watch() -> tuple[int, int]:
        started, sender, server = time.monotonic(), 0, 0
        # The kernel keeps each process's peak, so a long sync can be looked at seldom, and is not slowed.
        while not ended.wait(max((time.monotonic() - started) / 50, 0.005)):
            sender = max(sender, sum(map(_peak_bytes, _family(command.pid))))
            server = max(server, sum(map(_peak_bytes, _family(subject.server_pid))))
        return sender, server

    command, ended = subject.start(source, target), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            peaks = pool.submit(watch)
            _finish(command)
        finally:
            ended.set()
    return peaks.result()


def edit_share(tensorway: Tensorway, large: Path, target: Path) -> float:
    """Bytes on the wire, both ways, after a contiguous 1% of a file is rewritten, as a share of the file."""
    file = min(large.iterdir())
    tensorway.copy(file, target)
    _edit(file)
    wire_bytes: int = tensorway.copy(file, target)["wire_bytes"]
    _check_file(str(file), str(target / file.name))
    shutil.rmtree(target)
    return wire_bytes / file.stat().st_size


def fan_out_copies(tensorway: Tensorway, source: Path, target: Path) -> float:
    """Bytes on the source's wire for four targets, as a multiple of the data."""
    targets = [target / letter for letter in "abcd"[:FAN_OUT]]
    wire_bytes: int = tensorway.copy(source, *targets)["wire_bytes"]
    for copy in targets:
        _check_copy(source, copy)
    shutil.rmtree(target)
    return wire_bytes / sum(_sizes(source))


def _edit(file: Path) -> None:
    before = file.stat()
    with file.open("r+b") as edited:
        edited.seek(before.st_size // 3)
        edited.write(os.urandom(before.st_size // 100))
    # Some programs compare whole seconds.
    os.utime(file, (before.st_atime, before.st_mtime - 10))


@contextlib.contextmanager
def _timed(subject: Subject) -> Iterator[_Time]:
    def cpu_seconds() -> float:
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        return ended.ru_utime + ended.ru_stime + sum(map(_cpu_seconds, _family(subject.server_pid)))

    taken, cpu_before, started = _Time(), cpu_seconds(), time.perf_counter()
    yield taken
    taken.seconds = time.perf_counter() - started
    time.sleep(0.05)  # The server's process for this sync may still be ending.
    taken.cpu_seconds = cpu_seconds() - cpu_before


def _finish(command: subprocess.Popen[str]) -> str:
    output, complaint = command.communicate()
    if command.returncode:
        raise TensorwayError(f"The benchmark's sync failed: {complaint.strip().removeprefix('error: ')}")
    return output


def _files(source: Path) -> Iterator[str]:
    """As strings, since making a Path takes longer than syncing a small file."""
    for folder, _, names in os.walk(source):
        yield from (f".{folder.removeprefix(str(source))}/{name}" for name in names)


def _sizes(source: Path) -> list[int]:
    return [os.lstat(f"{source}/{name}").st_size for name in _files(source)]


def _check_copy(source: Path, target: Path) -> None:
    for name in _files(source):
        _check_file(f"{source}/{name}", f"{target}/{name}")


def _check_file(file: str, copy: str) -> None:
    with io.FileIO(file) as one, io.FileIO(copy) as other:
        while (piece := one.read(64 * KIB)) == other.read(64 * KIB):
            if not piece:
                return
    raise TensorwayError(f"{copy} differs from {file}. Suspect this host's memory or disk.")


def _family(pid: int) -> list[int]:
    return [pid, *(each for child in _about(pid, f"task/{pid}/children").split() for each in _family(int(child)))]


def _cpu_seconds(pid: int) -> float:
    """Its own, and that of its children that have ended."""
    return sum(map(int, _about(pid, "stat").rpartition(")")[2].split()[11:15])) / os.sysconf("SC_CLK_TCK")


def _peak_bytes(pid: int) -> int:
    return sum(map(int, _about(pid, "status").partition("VmHWM:")[2].split()[:1])) * KIB


def _about(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""
