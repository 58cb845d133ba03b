"""Runs the sync benchmark beside rsync and rclone; or measures each end's memory."""

import argparse
import contextlib
import dataclasses
import os
import shutil
import tempfile
from pathlib import Path

import sync_delay
from sync_peers import PEERS

from tensorway.bench import sync as bench
from tensorway.cli.bench.record import record_figures
from tensorway.cli.bench.sync import print_figures, print_traffic
from tensorway.units import GIB, KIB, MIB, parse_size

_TREES = {
    "large": "--data in four files",
    "small": "--files of 4 KiB, then the same unchanged",
    "medium": "1,000 files of 256 KiB, then the same with 1%% of each edited",
    "folders": "5,000 folders with one small file each, then the same unchanged",
}
# Tensorway itself, without one of its parts. A "--" is enough to send a command line through Typer.
_VARIANTS = {"one_stream": ["--streams=1"], "typer": ["--"]}


def make(tree: str, folder: Path, arguments: argparse.Namespace) -> bench.Workload:
    if tree == "large":
        return bench.Workload(bench.make_large(folder, arguments.data), tree)
    if tree == "small":
        return bench.Workload(bench.make_small(folder, arguments.files), tree, unchanged="unchanged")
    if tree == "medium":
        return bench.Workload(bench.make_small(folder, 1000, size=256 * KIB), tree, edited="medium_edited")
    return bench.Workload(bench.make_small(folder, 5000, per_folder=1), tree, unchanged="folders_unchanged")


def speed(subjects: list[bench.Subject], top: Path, arguments: argparse.Namespace) -> None:
    figures = []
    for tree in arguments.trees:
        workload = make(tree, top / tree, arguments)
        figures += bench.measure(subjects, workload, top, rounds=arguments.rounds, slow_seconds=arguments.slow)
        shutil.rmtree(workload.source)
    print(f"Sync, with {f'a round trip of {arguments.delay:g} ms' if arguments.delay else 'no added delay'}:")
    print_figures(figures)
    if any(len(figure.rounds) < arguments.rounds for figure in figures):
        print("A row of one round was too slow to repeat (see --slow), and had no round to warm up.")
    if arguments.record:
        ours = {figure.case: figure.median for figure in figures if figure.subject == bench.Tensorway.name}
        metrics = {}
        for figure in figures:
            name = f"{figure.case}_{figure.subject}"
            metrics[f"{name}_seconds"] = figure.median
            metrics[f"{name}_cpu_seconds"] = figure.details["cpu_seconds"]
            metrics[f"{name}_peak_bytes"] = max(figure.details[f"{end}_peak_bytes"] for end in ("sender", "server"))
            if figure.subject != bench.Tensorway.name:
                metrics[f"{figure.case}_times_{figure.subject}"] = figure.median / ours[figure.case]
        shape = ("trees", "peers", "data", "files", "delay", "dir")
        record_figures("sync-peers", metrics, {name: getattr(arguments, name) for name in shape})


def traffic(tensorway: bench.Tensorway, top: Path, arguments: argparse.Namespace) -> None:
    large, small = (make(tree, top / tree, arguments).source for tree in ("large", "small"))
    target = top / "target"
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
    sender, node = bench.peak_bytes(tensorway, source, top / "target")
    print(f"The sender peaked at {sender / MIB:.0f} MiB, and the node's processes at {node / MIB:.0f} MiB together.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    trees = "; ".join(f"{name}: {meaning}" for name, meaning in _TREES.items())
    parser.add_argument("--trees", nargs="+", choices=_TREES, default=["large", "small"], help=trees)
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, *_VARIANTS], default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--slow", type=float, default=5, metavar="SECONDS", help="a copy that takes longer runs once")
    parser.add_argument("--data", type=parse_size, default=GIB, metavar="SIZE")
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--delay", type=float, default=0, metavar="MS", help="a round trip; needs root")
    parser.add_argument("--dir", default="/dev/shm", help="where the files go")
    parser.add_argument("--record", action="store_true", help="keep the times in the ledger")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--traffic", action="store_true", help="instead, count what an edit and a fan-out send")
    instead("--memory", action="store_true", help="instead, sync one file of 10 GiB")
    instead("--million", action="store_true", help="instead, sync a million empty files in one folder")
    return parser.parse_args()


def main() -> None:
    arguments, addresses = parse_arguments(), ("127.0.0.1", "127.0.0.1")
    with contextlib.ExitStack() as stack:
        if arguments.delay:
            sync_delay.enter_own_network()
            stack.enter_context(sync_delay.delayed_link(arguments.delay / 1000))
            addresses = sync_delay.NEAR, sync_delay.FAR
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorway-bench-", dir=arguments.dir))
        top = Path(scratch).resolve()
        tensorway = stack.enter_context(bench.private_node(top, *addresses))
        if arguments.traffic:
            traffic(tensorway, top, arguments)
        elif arguments.memory or arguments.million:
            memory(tensorway, top, million=arguments.million)
        else:
            peers = [
                stack.enter_context(PEERS[name](top, *addresses))
                if name in PEERS
                else dataclasses.replace(tensorway, name=name, flags=_VARIANTS[name])
                for name in arguments.peers
            ]
            speed([tensorway, *peers], top, arguments)


if __name__ == "__main__":
    main()
