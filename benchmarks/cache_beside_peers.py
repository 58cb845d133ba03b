"""Tensorway beside Mooncake, openYuanrong and Valkey: the same cold batches, in turns, with every byte checked.

It installs the peers into build/, which needs micromamba, and runs everything in a network with only loopback.
"""

import argparse
import contextlib
import functools
import mmap
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from cache_peers import chart, figures, subjects
from cache_peers.install import install
from cache_peers.site import SWEEP_BYTES

from tensorway import memfd
from tensorway.bench.cache import PAGED_SHAPES, WHOLE_SHAPES, Shape
from tensorway.bench.figure import Figure
from tensorway.bench.timing import fill_with_noise, take_turns
from tensorway.cli.bench.record import record_figures
from tensorway.units import KIB, MIB, parse_size

SHAPES = (*PAGED_SHAPES, *WHOLE_SHAPES, Shape(4, 32 * MIB), Shape(1, 4 * KIB))
CHARTED = (*PAGED_SHAPES, *WHOLE_SHAPES[:2], Shape(1, 4 * KIB))
KEPT = Path(__file__).resolve().parents[1] / "build" / "cache-beside-peers.json"


def measure(names: Sequence[str], shapes: Sequence[Shape], data_bytes: int, rounds: int) -> Iterator[list[Figure]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        buffers = stack.enter_context(make_buffers(data_bytes))
        runners = {name: stack.enter_context(subjects.running(name, buffers, folder / name)) for name in names}
        # Every server touches its pages. Tensorway's nodes, which are never emptied, fill up and start to evict.
        for name, run_round in runners.items():
            for _ in range(2 if name.startswith("tensorway") else 1):
                run_round(Shape(16, MIB))
        for shape in shapes:
            print(f"timing {shape} ...", file=sys.stderr)
            timed = take_turns({name: functools.partial(run, shape) for name, run in runners.items()}, rounds)
            yield [
                figures.of_phases(shape, name, call, [each[call] for each in timed[name]])
                for call in ("get", "put")
                for name in names
            ]


@contextlib.contextmanager
def make_buffers(data_bytes: int) -> Iterator[Path]:
    """The sources, the destinations and some zeros, which the subjects' processes share."""
    with os.fdopen(memfd.create("buffers"), "r+b") as file:
        os.posix_fallocate(file.fileno(), 0, 2 * data_bytes + SWEEP_BYTES)
        with mmap.mmap(file.fileno(), 2 * data_bytes) as memory:
            fill_with_noise(memory)
        yield Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


def measure_in_own_network() -> list[Figure]:
    """Mooncake listens on every address. With process ids of its own too, no server outlives the run."""
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", *["--map-root-user"] * bool(os.geteuid())]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "figures.json")
        if status := subprocess.call([*unshare, sys.executable, *sys.argv, "--inside", str(result)]):
            raise SystemExit(status)
        return figures.load(result)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=Shape.parse, nargs="+", default=SHAPES, metavar="COUNTxSIZE")
    parser.add_argument("--subject", nargs="+", choices=list(subjects.SUBJECTS), default=subjects.DEFAULT)
    parser.add_argument("--data", type=lambda text: parse_size(text, name="--data"), default="512MiB", metavar="SIZE")
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one to warm up")
    parser.add_argument("--record", action="store_true", help="keep the figures in the ledger")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the latest figures of each batch as SVG")
    parser.add_argument("--kept", action="store_true", help="measure nothing, and show the latest figures")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1 or (options.kept and options.record):
        parser.error("There must be a round to time or record: raise --rounds, or leave out --kept.")
    if options.data % (2 * MIB) or options.data < max(128 * MIB, *(shape.size for shape in options.batch)):
        parser.error("--data must be a multiple of 2MiB, at least 128MiB, and no smaller than a batch.")
    options.subject = list(dict.fromkeys(options.subject))
    return options


def main() -> None:
    options = parse_arguments()
    if options.inside:
        # As the first process of its namespace, it would ignore the signal.
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        for found in measure(options.subject, options.batch, options.data, options.rounds):
            figures.save(found, options.inside)
        return

    if options.kept:
        figures.show(figures.load(KEPT))
    else:
        install()
        figures.show(found := measure_in_own_network())
        figures.save(found, KEPT)
    if options.record:
        metrics = {f"{each.case} {each.subject} {each.operation} GB/s": each.median for each in found}
        record_figures("peers", metrics, {"batches": options.batch, "data": options.data})
    if options.chart:
        options.chart.write_text(chart.draw(figures.load(KEPT), [str(shape) for shape in CHARTED]), encoding="utf-8")


if __name__ == "__main__":
    main()
