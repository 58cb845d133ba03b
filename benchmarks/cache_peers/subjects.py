"""Runs each subject's client in a process of its own, with its servers as that process's children.

The peers' libraries clash in one process, and this way a subject's CPU time and memory are those of one process tree.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil  # type: ignore[import-untyped]

import tensorway
from cache_peers.bounds import RoundTrip, Stream
from cache_peers.mooncake import Mooncake
from cache_peers.site import SWEEP_BYTES, Site
from cache_peers.valkey import BareValkey, Valkey
from cache_peers.yuanrong import Yuanrong
from tensorway.bench.cache import Batch, Memcpy, MemcpyOnAllCores, Shape, Subject, Tensorway, Workspace, check, wipe
from tensorway.bench.timing import time_each
from tensorway.units import KIB

# Small batches stop at these, and are spread over the buffers.
_MAX_BATCHES, _MAX_VALUES = 1024, 16384
# A slow subject gets as many batches as it can put and get in about this time.
_ROUND_SECONDS = 0.5
_ANSWER_SECONDS = 300


def _tensorway(site: Site, transport: str) -> Subject:
    node = site.at_end.enter_context(tensorway.local_node(memory=site.data_bytes * 5 // 4))
    return Tensorway(site.at_end.enter_context(tensorway.connect(node.address, transport=transport)))


SUBJECTS: dict[str, Callable[[Site], Subject]] = {
    "memcpy": lambda site: Memcpy(),
    "memcpy-all": lambda site: MemcpyOnAllCores(),
    "round-trip": RoundTrip,
    "tensorway-shm": lambda site: _tensorway(site, "shm"),
    "mooncake-shm": lambda site: Mooncake(site, shared_memory=True),
    "yuanrong-shm": Yuanrong,
    "tensorway-tcp": lambda site: _tensorway(site, "tcp"),
    "mooncake-tcp": lambda site: Mooncake(site, shared_memory=False),
    "valkey-tcp": lambda site: Valkey(site, warm=False),
    "valkey-warm-tcp": lambda site: Valkey(site, warm=True),
    "valkey-bare-tcp": BareValkey,
    "stream-tcp": Stream,
}
# To keep a run short: one is slower than its warm self, and the other only explains the time of a single put.
DEFAULT = [name for name in SUBJECTS if name not in ("valkey-tcp", "round-trip")]
# These are not caches.
BOUNDS = ("memcpy", "memcpy-all", "round-trip", "stream-tcp")
# At rest it takes a tenth of a core, at a high priority, which the other subjects would pay for.
_STOPPED_BETWEEN_TURNS = "yuanrong-shm"


class Phase(NamedTuple):
    """A round's puts, or its gets."""

    nanoseconds: list[int]  # of each batch
    cpu_seconds: float
    memory_bytes: int


Round = Callable[[Shape], dict[str, Phase]]


@contextlib.contextmanager
def running(name: str, buffers: Path, folder: Path) -> Iterator[Round]:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    folder.mkdir()
    process = context.Process(target=_be_client, args=(name, buffers, folder, far))
    with far:
        process.start()

    def send_signal(number: int) -> None:
        if name == _STOPPED_BETWEEN_TURNS and process.is_alive():
            for pid in _tree(process.pid):
                os.kill(pid, number)

    def run_round(shape: Shape) -> dict[str, Phase]:
        with contextlib.suppress(EOFError, OSError):
            send_signal(signal.SIGCONT)
            near.send(shape)
            if near.poll(_ANSWER_SECONDS):
                phases: dict[str, Phase] = near.recv()
                send_signal(signal.SIGSTOP)
                return phases
        raise SystemExit(f"{name} failed on {shape}:\n{(folder / 'log').read_text(errors='replace')[-3000:]}")

    try:
        with near:
            yield run_round
    finally:
        send_signal(signal.SIGCONT)
        process.join(10)
        process.kill()


def _be_client(name: str, buffers: Path, folder: Path, orders: Connection) -> None:
    with (folder / "log").open("a") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    site = Site.sharing(buffers, folder)
    with site.at_end, contextlib.suppress(EOFError):
        subject = SUBJECTS[name](site)
        count_for = functools.cache(lambda shape: _count_batches(subject, site, shape))
        while True:
            shape = orders.recv()
            orders.send(_run_round(subject, site, Workspace(site.buffers).batches(shape, most=count_for(shape))))
    # The peers' clients would wait for their servers at exit.
    os._exit(0)


def _count_batches(subject: Subject, site: Site, shape: Shape) -> int:
    trial = Workspace(site.buffers).batches(shape, most=2)
    nanoseconds = min(time_each(subject.put, trial)) + min(time_each(subject.get, trial))
    subject.end_round(trial)
    return max(min(_MAX_BATCHES, _MAX_VALUES // shape.values, int(_ROUND_SECONDS * 1e9 / nanoseconds)), 1)


def _run_round(subject: Subject, site: Site, batches: Sequence[Batch]) -> dict[str, Phase]:
    wipe(batches)
    phases = {"put": _time(subject.put, batches, site), "get": _time(subject.get, batches, site)}
    check(subject, batches)
    subject.end_round(batches)
    return phases


def _time(call: Callable[[Batch], None], batches: Sequence[Batch], site: Site) -> Phase:
    gc.collect()
    site.sweep_caches()
    tree = _tree(os.getpid())
    cpu_before = _cpu_seconds(tree)
    times = time_each(call, batches)
    return Phase(times, _cpu_seconds(tree) - cpu_before, sum(_memory_bytes(pid, len(site.buffers)) for pid in tree))


def _tree(pid: int | None) -> list[int]:
    root = psutil.Process(pid)
    return [process.pid for process in (root, *root.children(recursive=True))]


def _cpu_seconds(pids: Sequence[int]) -> float:
    # What clock_getcpuclockid gives. /proc counts only in hundredths of a second.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _memory_bytes(pid: int, buffer_bytes: int) -> int:
    """Its share of resident pages, without the benchmark's buffers, which are known by their sizes."""
    mappings = re.findall(r"(?ms)^Size: +(\d+).*?^Pss: +(\d+)", Path(f"/proc/{pid}/smaps").read_text())
    return sum(int(share) * KIB for size, share in mappings if int(size) * KIB not in (buffer_bytes, SWEEP_BYTES))
