import sys
from typing import Annotated

import typer

from tensorway.cli.bench.record import RecordOption, record_figures
from tensorway.cli.common import JsonOption, RoundsOption, print_json, print_table
from tensorway.errors import UsageError
from tensorway.net.address import parse_address
from tensorway.units import check_seconds, format_size, parse_size


def ucx(
    batch: Annotated[
        list[str] | None,
        typer.Option(metavar="COUNTxSIZE", help="The pieces of one write. Repeatable. Default: 16x72KiB and 32x1MiB."),
    ] = None,
    data: Annotated[str, typer.Option(metavar="SIZE", help="The working set at each end.")] = "256MiB",
    rounds: RoundsOption = 5,
    seconds: Annotated[float, typer.Option("--seconds", metavar="SECONDS", help="The length of a round.")] = 0.5,
    depth: Annotated[int, typer.Option(min=1, max=4096, metavar="COUNT", help="Writes in flight.")] = 8,
    workers: Annotated[int, typer.Option(min=1, max=64, metavar="COUNT", help="Workers at each end.")] = 1,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Be the target of one run from another host.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Write to a host that runs --listen. Default: a process on this one."),
    ] = None,
    record: RecordOption = False,
    as_json: JsonOption = False,
) -> None:
    """Time the UCX pool's one-sided writes.

    \b
    Examples:
      tensorway bench ucx --batch 32x1MiB
      tensorway bench ucx --listen 10.0.0.1:7412
      tensorway bench ucx --target 10.0.0.1:7412
    """
    from tensorway.bench import ucx as bench
    from tensorway.bench.cache import SPEED_COLUMNS, Shape, cells, describe

    if listen is not None:
        if target is not None:
            raise UsageError("--listen and --target are the two ends of a run. Give each host one of them.")
        address = parse_address(listen, name="--listen", any_port=True)
        bench.listen(address, lambda bound: print(f"tensorway bench target ready on {bound}", flush=True))
        return
    shapes, size = [Shape.parse(text) for text in batch or ("16x72KiB", "32x1MiB")], parse_size(data, name="--data")
    if any(shape.pieces > 1 for shape in shapes):
        raise UsageError("A write has one list of pieces. Write --batch as COUNTxSIZE, like 16x72KiB.")
    check_seconds(seconds, name="--seconds")
    if (largest := max(shapes, key=lambda shape: shape.size)).size > size:
        raise UsageError(f"A batch of {largest} is larger than --data, {format_size(size)}. Raise --data.")

    figures = []
    with bench.local_target() if target is None else bench.remote_target(parse_address(target, name="--target")) as far:
        writer = bench.Writer(far, size, workers)
        with writer.pool:
            for shape in shapes:
                print(f"timing {shape} ...", file=sys.stderr)
                figures.append(bench.measure(writer, shape, rounds=rounds, seconds=seconds, depth=depth))

    if as_json:
        print_json([describe(figure) for figure in figures])
    else:
        rows = [(figure.case, ", ".join(figure.details["lanes"]), *cells(figure)) for figure in figures]
        print_table([("batch", "lanes", *SPEED_COLUMNS), *rows], text_columns=2)
    if record:
        metrics = {f"{figure.case.replace(' ', '')}_gb_per_second": figure.median for figure in figures}
        lanes = figures[0].details["lanes"]
        settings = {"data": size, "depth": depth, "workers": workers, "lanes": lanes, "remote": bool(target)}
        record_figures("ucx", metrics, settings)
