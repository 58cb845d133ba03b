import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorway import host, settings
from tensorway.bench import sync as bench
from tensorway.bench.figure import Figure
from tensorway.cli.bench.record import RecordOption, record_figures
from tensorway.cli.common import JsonOption, RoundsOption, print_json, print_table
from tensorway.errors import UsageError
from tensorway.units import MIB, format_size, parse_size


def sync(
    data: Annotated[str, typer.Option(metavar="SIZE", help="The size of the four large files together.")] = "1GiB",
    files: Annotated[int, typer.Option(min=1, metavar="COUNT", help="How many files of 4KiB.")] = 20_000,
    rounds: RoundsOption = 5,
    folder: Annotated[
        Path,
        typer.Option("--dir", metavar="DIR", exists=True, file_okay=False, help="Where the files go, and are removed."),
    ] = settings.SHARED_MEMORY_DIR,
    record: RecordOption = False,
    as_json: JsonOption = False,
) -> None:
    """Time syncs through a private node, start-up included, and count what an edit and a fan-out send.

    \b
    Example:
      tensorway bench sync --data 256MiB --dir /data --record
    """
    size = parse_size(data, name="--data")
    if size < MIB:
        raise UsageError(f"--data is {format_size(size)}, too little to time. Pass at least 1MiB.")
    small_bytes = files * bench.SMALL_FILE_BYTES
    needed = size + small_bytes + max(bench.FAN_OUT * size, small_bytes)
    in_memory = folder.resolve().is_relative_to(settings.SHARED_MEMORY_DIR)
    if needed > host.free_space(folder) or (in_memory and needed > host.available_memory()):
        raise UsageError(
            f"The benchmark needs {format_size(needed)} in {folder}, more than is free. Lower --data, or pass --dir."
        )
    with tempfile.TemporaryDirectory(prefix="tensorway-bench-", dir=folder.resolve()) as scratch:
        top = Path(scratch)
        with bench.private_node(top) as tensorway:
            print("making the files ...", file=sys.stderr)
            large, small = bench.make_large(top / "large", size), bench.make_small(top / "small", files)
            print("timing ...", file=sys.stderr)
            workloads = bench.Workload(large, "large"), bench.Workload(small, "small", "unchanged")
            figures = [figure for each in workloads for figure in bench.measure([tensorway], each, top, rounds=rounds)]
            edit = bench.edit_share(tensorway, large, top / "target")
            copies = bench.fan_out_copies(tensorway, large, top / "target")
    traffic = {"edit_wire_share": edit, "fan_out_copies": copies}
    if as_json:
        print_json({"figures": [_describe(figure) for figure in figures], **traffic})
    else:
        print_figures(figures)
        print_traffic(edit, copies)
    if record:
        metrics = {f"{figure.case}_seconds": figure.median for figure in figures}
        record_figures("sync", metrics | traffic, {"data_bytes": size, "files": files, "dir": str(folder.resolve())})


def print_figures(figures: Sequence[Figure]) -> None:
    """The last column is Tensorway's speed as a multiple of that row's."""
    ours = {figure.case: figure.median for figure in figures if figure.subject == bench.Tensorway.name}
    rows = [
        ["workload", "files", "with", "rounds", "seconds", "range", "CPU s/GB", "sender MiB", "server MiB", "times"]
    ]
    rows += [
        [
            figure.case,
            f"{figure.details['files']:,} x {format_size(figure.details['data_bytes'] / figure.details['files'])}",
            figure.subject,
            str(len(figure.rounds)),
            f"{figure.median:.3f}",
            figure.range(".3f"),
            f"{figure.details['cpu_seconds'] / figure.details['data_bytes'] * 1e9:.2f}",
            f"{figure.details['sender_peak_bytes'] / MIB:.0f}",
            f"{figure.details['server_peak_bytes'] / MIB:.0f}",
            f"{figure.median / ours[figure.case]:.2f}",
        ]
        for figure in figures
    ]
    print_table(rows if len(figures) > len(ours) else [row[:-1] for row in rows], text_columns=3)


def print_traffic(edit: float, copies: float) -> None:
    print(f"\nA contiguous 1% edit puts {edit:.2%} of the file on the wire.")
    print(f"For {bench.FAN_OUT} targets the source sends {copies:.3f} copies.")


def _describe(figure: Figure) -> dict[str, Any]:
    seconds = {"seconds": figure.median, "fastest_seconds": figure.lowest, "slowest_seconds": figure.highest}
    return {
        "workload": figure.case,
        "subject": figure.subject,
        "rounds": len(figure.rounds),
        **seconds,
        **figure.details,
    }
