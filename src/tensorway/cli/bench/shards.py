import dataclasses
import re
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tensorway.cli.bench.record import RecordOption, record_figures
from tensorway.cli.common import JsonOption, RoundsOption, print_json, print_table


def shards(
    samples: Annotated[
        int, typer.Option(min=1, max=1_000_000, metavar="COUNT", help="Of 1 KiB. The other kinds have fewer.")
    ] = 20_000,
    rounds: RoundsOption = 3,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", exists=True, file_okay=False, metavar="DIR", help="Default: the temporary folder."),
    ] = None,
    record: RecordOption = False,
    as_json: JsonOption = False,
) -> None:
    """Time packing and shuffled loading, beside webdataset if it is installed.

    \b
    Example:
      tensorway bench shards --samples 5000 --dir /data
    """
    from tensorway.bench.shards import has_webdataset, measure
    from tensorway.shards.errors import import_extra

    import_extra("torch", "tensorway bench shards", "torch")
    if not has_webdataset():
        print("note: to compare with webdataset, install the 'webdataset' extra", file=sys.stderr)
    figures = []
    with tempfile.TemporaryDirectory(prefix="tensorway-bench-", dir=folder) as scratch:
        for figure in measure(Path(scratch), samples, rounds):
            print(f"timed {figure.case}", file=sys.stderr)
            figures.append(figure)
    if as_json:
        print_json([dataclasses.asdict(figure) for figure in figures])
    else:
        rows = [["case", "beside", "samples/s", "theirs", "times", "range"]]
        for each in figures:
            theirs = ["-"] * 3
            if each.baseline:
                spread = f"{each.lowest_ratio:.1f}-{each.highest_ratio:.1f}"
                theirs = [f"{each.baseline_samples_per_second:,.0f}", f"{each.ratio:.1f}", spread]
            rows.append([each.case, each.baseline or "-", f"{each.samples_per_second:,.0f}", *theirs])
        print_table(rows, text_columns=2)
    if record:
        names = [re.sub(r"\W+", "_", figure.case.lower()) + "_samples_per_second" for figure in figures]
        metrics = {name: figure.samples_per_second for name, figure in zip(names, figures, strict=True)}
        record_figures("shards", metrics, {"samples": samples})
