import contextlib
import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tensorway import host
from tensorway.bench import churn, trace
from tensorway.bench.cache import (
    DEFAULT_SHAPES,
    SPEED_COLUMNS,
    Memcpy,
    MemcpyOnAllCores,
    Shape,
    Subject,
    Tensorway,
    Workspace,
    cells,
    describe,
    measure,
)
from tensorway.bench.figure import Figure
from tensorway.cache.chains import chain_keys
from tensorway.cache.client import connect
from tensorway.cache.messages import MAX_REPLICAS
from tensorway.cache.server.sizing import MIN_MEMORY_BYTES
from tensorway.cli.bench.record import RecordOption, record_figures
from tensorway.cli.common import JsonOption, RoundsOption, print_json, print_table
from tensorway.errors import UsageError
from tensorway.node.local import LocalNode
from tensorway.units import MIB, format_size, parse_size


def cache(
    batch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COUNTxSIZE",
            help="Repeatable. 32x64x4KiB is 32 scattered blocks of 64 pieces. Default: seven shapes, paged and whole.",
        ),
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
            help="The cache's capacity for --trace. Repeatable. Default: 1000, 10000 and 50000; with --nodes, 50000.",
        ),
    ] = None,
    nodes: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=64,
            metavar="COUNT",
            help="Replay on this many nodes, which share --blocks, with write-once keys.",
        ),
    ] = None,
    event: Annotated[
        churn.Event | None,
        typer.Option(help=f"With --nodes: print the hits lost in the {churn.REQUESTS_AFTER} requests after this."),
    ] = None,
    replicas: Annotated[int, typer.Option(min=1, max=MAX_REPLICAS, metavar="COUNT", help="With --nodes.")] = 1,
    record: RecordOption = False,
    as_json: JsonOption = False,
) -> None:
    """Time puts and gets beside memcpy, or replay a serving trace.

    \b
    Examples:
      tensorway bench cache --batch 16x72KiB --transport shm
      tensorway bench cache --trace trace.jsonl --blocks 10000
      tensorway bench cache --trace trace.jsonl --nodes 8 --event crash
    """
    if (event or replicas > 1) and not nodes:
        raise UsageError("--event and --replicas are about a cluster. Pass --trace FILE and --nodes COUNT too.")
    if trace_file is None:
        if blocks or nodes:
            raise UsageError("--blocks and --nodes set the cache for a trace. Pass --trace FILE too.")
        shapes = [Shape.parse(text) for text in batch] if batch else DEFAULT_SHAPES
        size = parse_size(data, name="--data")
        figures = _time_batches(shapes, size, rounds, transport, address)
        print_json([describe(figure) for figure in figures]) if as_json else print_figures(figures)
        if record:
            speeds = {f"{each.case} {each.subject} {each.operation} GB/s": each.median for each in figures}
            record_figures("cache", speeds, {"batches": shapes, "data": size, "address": address})
    elif address or batch:
        raise UsageError("--trace starts its own nodes, sized by --blocks. Leave out --address and --batch.")
    elif nodes:
        clusters = [
            churn.Cluster(nodes=nodes, replicas=replicas, capacity_blocks=capacity, transport=transport or "auto")
            for capacity in blocks or [50_000]
        ]
        _replay_on_clusters(trace_file, clusters, event, record, as_json)
    else:
        replays = _replay(trace_file, blocks or [1000, 10_000, 50_000], transport or "auto")
        print_json([dataclasses.asdict(replay) for replay in replays]) if as_json else _print_replays(replays)
        if record:
            rates = {f"{each.capacity_blocks} blocks hit rate": each.hit_rate for each in replays}
            record_figures("trace", rates, {"requests": replays[0].requests, "blocks": replays[0].blocks})


def print_figures(figures: Sequence[Figure], baselines: Sequence[str] = ("memcpy", "memcpy-all")) -> None:
    found = {(figure.case, figure.subject, figure.operation): figure for figure in figures}
    rows = [["batch", "over", "call", *SPEED_COLUMNS, *(f"x {name}" for name in baselines)]]
    for (case, subject, operation), figure in found.items():
        ratios = (f"{figure.over(found[case, name, operation]).median:.2f}" for name in baselines)
        rows.append([case, subject, operation, *cells(figure), *ratios])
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
        subjects: list[Subject] = [Memcpy(), MemcpyOnAllCores()]
        for name in [transport] if transport else ["auto", "tcp"]:
            client = stack.enter_context(connect(address, namespace=f"bench-{os.urandom(4).hex()}", transport=name))
            if (capacity := client.stats()["max_value_bytes"]) < size:
                raise UsageError(f"The node holds {format_size(capacity)}, less than --data. Lower --data.")
            stack.callback(client.clear)
            if client.transport != subjects[-1].name:
                subjects.append(Tensorway(client))
        workspace = Workspace.of_size(size)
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


def _replay_on_clusters(
    path: Path, clusters: Sequence[churn.Cluster], event: churn.Event | None, record: bool, as_json: bool
) -> None:
    least = clusters[0].nodes * MIN_MEMORY_BYTES // trace.BLOCK_BYTES
    if any(cluster.capacity_blocks < least for cluster in clusters):
        raise UsageError(f"{clusters[0].nodes} nodes hold at least {least:,} blocks. Raise --blocks.")
    requests = [chain_keys(blocks) for blocks in trace.read_trace(path)]
    print(f"replaying on {clusters[0].nodes} nodes ...", file=sys.stderr)
    results = [churn.loss(each, requests, event) if event else churn.steady(each, requests) for each in clusters]
    rows = [
        ("capacity", "prefix hit rate", *(["hits lost", "at worst"] if event else ["nodes a prompt", "largest share"]))
    ]
    for each in results:
        if isinstance(each, churn.Loss):
            last = f"{each.lost:.1%}", f"{each.most_lost:.1%}"
        else:
            last = f"{each.nodes_per_prompt:.2f}", f"{each.largest_share:.2f}"
        rows.append((f"{each.capacity_blocks:,}", f"{each.hit_rate:.2%}", *last))
    print_json([dataclasses.asdict(each) for each in results]) if as_json else print_table(rows, text_columns=0)
    if record:
        rates = {
            f"{each.capacity_blocks} blocks hit rate": each.hit_rate * (1 - getattr(each, "lost", 0))
            for each in results
        }
        record_figures("trace", rates, {"nodes": clusters[0].nodes, "replicas": clusters[0].replicas, "event": event})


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
