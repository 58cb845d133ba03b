"""Runs each subject's client in a process of its own, with its servers as that process's children.

The peers' libraries clash in one process, and this way a subject's CPU time and memory are those of one process tree.
"""

import contextlib
import ctypes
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
from tensorway.bench.cache import Batch, Memcpy, Shape, Subject, Tensorway
from tensorway.units import KIB

# Beyond these, a round of the slowest peer takes many seconds. The batches are then spread over the buffers.
_MAX_BATCHES, _MAX_VALUES = 1024, 16384
_ANSWER_SECONDS = 300

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def _tensorway(site: Site, transport: str) -> Subject:
    node = site.at_end.enter_context(tensorway.local_node(memory=site.data_bytes * 5 // 4))
    return Tensorway(site.at_end.enter_context(tensorway.connect(node.address, transport=transport)))


SUBJECTS: dict[str, Callable[[Site], Subject]] = {
    "memcpy": lambda site: Memcpy(),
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
# These are not caches.
BOUNDS = ("memcpy", "round-trip", "stream-tcp")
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
        while True:
            orders.send(_run_round(subject, site, orders.recv()))
    # The peers' clients would wait for their servers at exit.
    os._exit(0)


def _run_round(subject: Subject, site: Site, shape: Shape) -> dict[str, Phase]:
    batches = _make_batches(site, shape)
    for batch in batches:
        ctypes.memset(batch.destination_address, 0, batch.size)
    phases = {"put": _time(subject.put, batches, site), "get": _time(subject.get, batches, site)}
    if any(_memcmp(batch.source_address, batch.destination_address, batch.size) for batch in batches):
        raise RuntimeError("It returned other bytes than were put.")
    subject.end_round(batches)
    return phases


def _make_batches(site: Site, shape: Shape) -> list[Batch]:
    room = site.data_bytes // shape.size
    count = max(min(room, _MAX_BATCHES, _MAX_VALUES // shape.values), 1)
    base, tag, batches = site.address, os.urandom(8).hex(), []
    for number in range(count):
        source = number * (room // count) * shape.size
        starts = source, source + site.data_bytes
        sources, destinations = (
            [site.buffers[at : at + shape.value_bytes] for at in range(start, start + shape.size, shape.value_bytes)]
            for start in starts
        )
        # New ones, since Mooncake keeps the old bytes of a key. openYuanrong allows no slash.
        keys = [f"bench-{tag}-{number}-{place}" for place in range(shape.values)]
        batches.append(Batch(keys, sources, destinations, base + starts[0], base + starts[1], shape.size))
    return batches


def _time(call: Callable[[Batch], None], batches: Sequence[Batch], site: Site) -> Phase:
    gc.collect()
    site.sweep_caches()
    tree = _tree(os.getpid())
    times, cpu_before = [], _cpu_seconds(tree)
    for batch in batches:
        started = time.perf_counter_ns()
        call(batch)
        times.append(time.perf_counter_ns() - started)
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
