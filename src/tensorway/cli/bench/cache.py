import contextlib
import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tensorway import host
from tensorway.bench import trace
from tensorway.bench.cache import (
    DEFAULT_SHAPES,
    Figure,
    Memcpy,
    Shape,
    Subject,
    Tensorway,
    Workspace,
    measure,
)
from tensorway.cache.client import connect
from tensorway.cache.sizing import MIN_MEMORY_BYTES
from tensorway.cli.bench.record import RecordOption, record_figures
from tensorway.cli.common import JsonOption, RoundsOption, print_json, print_table
from tensorway.errors import UsageError
from tensorway.node.local import LocalNode
from tensorway.units import MIB, format_size, parse_size


def cache(
    batch: Annotated[
        list[str] | None,
        typer.Option(metavar="COUNTxSIZE", help="Repeatable. Default: 16x72KiB, 32x1MiB, 256x4KiB and 1x4KiB."),
    ] = None,
    data: Annotated[
        str,
        typer.Option(metavar="SIZE", help="The working set. It is cold if it far exceeds the CPU's caches."),
    ] = "512MiB",
    rounds: RoundsOption = 5,
    transport: Annotated[
        str | None, typer.Option(metavar="shm|tcp|ucx", help="Default: shm where it works, and tcp.")
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Time this node, which evicts its values. Default: a private one."),
    ] = None,
    trace_file: Annotated[
        Path | None,
        typer.Option("--trace", metavar="FILE", help="Instead, replay this trace and print the prefix hit rate."),
    ] = None,
    blocks: Annotated[
        list[int] | None,
        typer.Option(
            min=MIN_MEMORY_BYTES // trace.BLOCK_BYTES,
            metavar="COUNT",
            help="The cache's capacity for --trace. Repeatable. Default: 1000, 10000 and 50000.",
        ),
    ] = None,
    record: RecordOption = False,
    as_json: JsonOption = False,
) -> None:
    """Time puts and gets beside memcpy, or replay a serving trace.

    \b
    Examples:
      tensorway bench cache --batch 16x72KiB --transport shm
      tensorway bench cache --trace trace.jsonl --blocks 10000
    """
    if trace_file is None:
        if blocks:
            raise UsageError("--blocks sets the capacity for a trace. Pass --trace FILE too.")
        shapes = [Shape.parse(text) for text in batch] if batch else DEFAULT_SHAPES
        size = parse_size(data, name="--data")
        figures = _time_batches(shapes, size, rounds, transport, address)
        print_json([dataclasses.asdict(figure) for figure in figures]) if as_json else print_figures(figures)
        if record:
            speeds = {f"{each.batch} {each.subject} {each.operation} GB/s": each.gb_per_second for each in figures}
            record_figures("cache", speeds, {"batches": shapes, "data": size, "address": address})
    elif address or batch:
        raise UsageError("--trace starts its own nodes, sized by --blocks. Leave out --address and --batch.")
    else:
        replays = _replay(trace_file, blocks or [1000, 10_000, 50_000], transport or "auto")
        print_json([dataclasses.asdict(replay) for replay in replays]) if as_json else _print_replays(replays)
        if record:
            rates = {f"{each.capacity_blocks} blocks hit rate": each.hit_rate for each in replays}
            record_figures("trace", rates, {"requests": replays[0].requests, "blocks": replays[0].blocks})


def print_figures(figures: Sequence[Figure], baselines: Sequence[str] = ("memcpy",)) -> None:
    speeds = {(figure.batch, figure.subject, figure.operation): figure.gb_per_second for figure in figures}
    rows = [["batch", "over", "call", "GB/s", "range", "p50 us", "p99 us", *(f"x {name}" for name in baselines)]]
    rows += [
        [
            figure.batch,
            figure.subject,
            figure.operation,
            f"{figure.gb_per_second:.2f}",
            f"{figure.slowest_gb_per_second:.2f}-{figure.fastest_gb_per_second:.2f}",
            f"{figure.p50_microseconds:,.1f}",
            f"{figure.p99_microseconds:,.1f}",
            *(f"{figure.gb_per_second / speeds[figure.batch, name, figure.operation]:.2f}" for name in baselines),
        ]
        for figure in figures
    ]
    print_table(rows, text_columns=3)


def _time_batches(
    shapes: Sequence[Shape], size: int, rounds: int, transport: str | None, address: str | None
) -> list[Figure]:
    largest = max(shapes, key=lambda shape: shape.size)
    if largest.size > size:
        raise UsageError(f"A batch of {largest} is larger than --data, {format_size(size)}. Raise --data.")
    memory = max(size * 5 // 4, MIB)
    if (needed := 2 * size + (0 if address else memory)) > host.available_memory():
        raise UsageError(f"The benchmark needs {format_size(needed)} of memory, more than is free. Lower --data.")
    with contextlib.ExitStack() as stack:
        if address is None:
            keys = max(size // shape.value_bytes for shape in shapes)
            address = stack.enter_context(LocalNode(memory, min(2 * keys, 1 << 24), ucx=transport == "ucx")).address
        subjects: list[Subject] = [Memcpy()]
        for name in [transport] if transport else ["auto", "tcp"]:
            client = stack.enter_context(connect(address, namespace=f"bench-{os.urandom(4).hex()}", transport=name))
            if (capacity := client.stats()["max_value_bytes"]) < size:
                raise UsageError(f"The node holds {format_size(capacity)}, less than --data. Lower --data.")
            stack.callback(client.clear)
            if client.transport != subjects[-1].name:
                subjects.append(Tensorway(client))
        workspace = Workspace(size)
        figures: list[Figure] = []
        for shape in shapes:
            print(f"timing {shape} ...", file=sys.stderr)
            figures += measure(subjects, shape, workspace, rounds=rounds)
        return figures


def _replay(path: Path, capacities: Sequence[int], transport: str) -> list[trace.Replay]:
    requests = trace.read_trace(path)
    replays = []
    for capacity in capacities:
        print(f"replaying {len(requests):,} requests with room for {capacity:,} blocks ...", file=sys.stderr)
        with (
            LocalNode(capacity * trace.BLOCK_BYTES, None, ucx=transport == "ucx") as node,
            connect(node.address, transport=transport) as client,
        ):
            replays.append(trace.replay(client, requests, capacity))
    return replays


def _print_replays(replays: Sequence[trace.Replay]) -> None:
    rows = [("capacity", "requests", "blocks", "hits", "prefix hit rate")]
    rows += [
        (
            f"{each.capacity_blocks:,}",
            f"{each.requests:,}",
            f"{each.blocks:,}",
            f"{each.hit_blocks:,}",
            f"{each.hit_rate:.2%}",
        )
        for each in replays
    ]
    print_table(rows, text_columns=0)
