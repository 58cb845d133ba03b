"""Keeps a node and its clients under a paced load, and fails unless their memory, descriptors and threads stay flat."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil  # type: ignore[import-untyped]

import tensorway
from tensorway.cli.common import print_table
from tensorway.sync import sync_dir
from tensorway.units import KIB, MIB, format_size

TRANSPORTS = ("shm", "tcp", "ucx")
# The first period warms every process up. The second is the base for the last.
PERIODS = 6
# What a process may gain between those two. A leak of one for each visit or kill would be hundreds.
ALLOWED = {"private KiB": 1024, "mappings": 8, "descriptors": 2, "threads": 1}
NOISE = random.Random(0).randbytes(2 * MIB)
# This process has no threads and opens no client until the end, so a fork is safe, and far cheaper than a new Python.
FORK = multiprocessing.get_context("fork")
VISITS, SYNCS = FORK.Value("q", 0, lock=False), FORK.Value("q", 0, lock=False)


class Site(NamedTuple):
    address: str
    metrics_url: str
    folder: Path


def value_of(key: str) -> memoryview:
    draw = random.Random(key)
    start = draw.randrange(MIB)
    return memoryview(NOISE)[start : start + int(2 ** draw.uniform(6, 18))]


def use(cache: tensorway.Cache) -> None:
    """One of each call. The keys move on with the clock, so that new ones never stop coming."""
    newest = int(time.monotonic() * 20)
    keys, wanted = ([f"page/{newest - random.randrange(6000)}" for _ in range(8)] for _ in range(2))
    assert cache.put(keys, list(map(value_of, keys)), ttl=random.choice([None, None, 5.0])).ok
    buffers = [bytearray(len(value_of(key))) for key in wanted]
    for key, buffer, status in zip(wanted, buffers, cache.get_into(wanted, buffers), strict=True):
        assert buffer == bytes(value_of(key)) if status else status is tensorway.Status.MISS, (key, status)
    cache.match_prefix(keys, lease=1)
    cache.get(keys[:2])
    cache.exists(wanted)
    cache.delete(wanted[:1])


def age(site: Site) -> None:
    """Turns both tiers over about a hundred times. Until then the map of free space still grows."""
    keys = [f"aged/{number}" for number in range(6000)]
    values = dict(zip(keys, map(value_of, keys), strict=True))
    with tensorway.connect(site.address, timeout=60) as cache:
        for _ in range(5000):
            some = random.choices(keys, k=64)
            assert cache.put(some, [values[key] for key in some]).ok
            cache.get(random.choices(keys, k=32))


def stay(site: Site, transport: str) -> None:
    with tensorway.connect(site.address, transport=transport, timeout=60) as cache:
        while True:
            use(cache)
            time.sleep(0.1)


def come_and_go(site: Site) -> None:
    for transport in itertools.cycle(TRANSPORTS):
        with tensorway.connect(site.address, transport=transport, timeout=60) as cache:
            use(cache)
            cache.stats()
        VISITS.value += 1
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(site.metrics_url) as page:
            page.read()
        time.sleep(0.5)


def sync_once(site: Site, name: str) -> None:
    source = site.folder / name
    source.mkdir(exist_ok=True)
    (source / f"part-{random.randrange(8)}").write_bytes(memoryview(NOISE)[random.randrange(len(NOISE)) :])
    sync_dir(source, f"tw://{site.address}{site.folder}/served/{name}", delete=True, fsync=False, timeout=60)


def keep_syncing(site: Site) -> None:
    while True:
        sync_once(site, "steady")
        SYNCS.value += 1
        time.sleep(2)


def kill_one_at_work(site: Site, kind: str) -> None:
    at_work, says = FORK.Pipe(duplex=False)

    def work() -> None:
        cache = None if kind == "sync" else tensorway.connect(site.address, transport=kind, timeout=60)
        says.send(None)
        while True:
            use(cache) if cache else sync_once(site, "killed")

    with at_work, says, running(work) as victim:
        assert at_work.poll(60), f"a {kind} client could not start"
        time.sleep(random.uniform(0.005, 0.05))
        assert victim.is_alive(), f"a {kind} client failed"


@contextlib.contextmanager
def running(job: Callable[..., None], *arguments: object) -> Iterator[multiprocessing.process.BaseProcess]:
    process = FORK.Process(target=job, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def node_in(folder: Path) -> Iterator[tuple[psutil.Process, Site]]:
    (folder / "served").mkdir()
    command = [sys.executable, "-m", "tensorway", "serve", "--listen", "127.0.0.1:0", "--memory", "32MiB", "--ucx"]
    command += ["--disk", f"{folder}/disk", "--disk-size", "64MiB", "--allow-path", f"{folder}/served"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        metrics = f"127.0.0.1:{free.getsockname()[1]}"
    command += ["--metrics-listen", metrics]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            address = process.stdout.readline().split()[-1]
            yield psutil.Process(process.pid), Site(address, f"http://{metrics}/metrics", folder)
        finally:
            process.terminate()


def sample(process: psutil.Process) -> tuple[int, ...]:
    """In the order of ALLOWED. Private memory leaves out the memory file, whose size is fixed."""
    assert process.status() != psutil.STATUS_ZOMBIE, f"process {process.pid} has ended; its error is above"
    memory = process.memory_info()
    mappings = Path(f"/proc/{process.pid}/maps").read_bytes().count(b"\n")
    return (memory.rss - memory.shared) // KIB, mappings, process.num_fds(), process.num_threads()


def soak(site: Site, watched: dict[str, psutil.Process], seconds: float) -> tuple[dict[str, list[list[int]]], int]:
    """For each process and period, the least of each figure: visitors add to it only briefly, and a leak for good."""
    floors: dict[str, list[list[int]]] = {name: [] for name in watched}
    kinds, kills = itertools.cycle([*TRANSPORTS, "sync"]), 0
    for period in range(PERIODS):
        samples, end = [], time.monotonic() + seconds / PERIODS
        while time.monotonic() < end:
            kill_one_at_work(site, next(kinds))
            kills += 1
            for _ in range(3):
                time.sleep(random.uniform(0.3, 0.7))
                samples.append([sample(process) for process in watched.values()])
        for name, of_process in zip(watched, zip(*samples, strict=True), strict=True):
            floors[name].append([min(column) for column in zip(*of_process, strict=True)])
        print(f"period {period + 1} of {PERIODS}:", {name: each[-1] for name, each in floors.items()}, file=sys.stderr)
    return floors, kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds = parser.parse_args().minutes * 60
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorway-soak-")))
        os.environ.update(TENSORWAY_HOME=str(folder / "home"), UCX_TLS="tcp", UCX_NET_DEVICES="lo")
        node, site = stack.enter_context(node_in(folder))
        with running(age, site) as ageing:
            ageing.join()
            assert ageing.exitcode == 0
        with contextlib.ExitStack() as clients:
            jobs = {f"{transport} client": running(stay, site, transport) for transport in TRANSPORTS}
            jobs |= {"reconnecting client": running(come_and_go, site), "sync client": running(keep_syncing, site)}
            watched = {"node": node, "node's sync host": node.children()[0]}
            watched |= {name: psutil.Process(clients.enter_context(job).pid) for name, job in jobs.items()}
            floors, kills = soak(site, watched, seconds)
        time.sleep(2)
        with tensorway.connect(site.address, transport="tcp", timeout=60) as cache:
            stats = cache.stats()

    rows, faults = [["process", "figure", *(f"period {number + 1}" for number in range(PERIODS))]], []
    for name, periods in floors.items():
        for (figure, allowed), series in zip(ALLOWED.items(), zip(*periods, strict=True), strict=True):
            rows.append([name, figure, *map(str, series)])
            if series[-1] - series[1] > allowed:
                faults.append(f"{name}: {figure} went from {series[1]} to {series[-1]}")
    faults += [f"{field} is {stats[field]}" for field in ("reserved_bytes", "checksum_failures") if stats[field]]
    print_table(rows, text_columns=2)
    print(
        f"{stats['puts']:,} puts ({format_size(stats['written_bytes'])}), {stats['hits']:,} hits, "
        f"{stats['disk_hits']:,} of them from disk, {stats['evictions']:,} evictions, "
        f"{VISITS.value:,} visits and scrapes, {SYNCS.value:,} syncs, {kills:,} kills"
    )
    sys.exit("\n".join(f"not flat: {fault}" for fault in faults) or None)


if __name__ == "__main__":
    main()
