import re
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorway.bench.figure import Figure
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
    results = []
    with tempfile.TemporaryDirectory(prefix="tensorway-bench-", dir=folder) as scratch:
        for race in measure(Path(scratch), samples, rounds):
            print(f"timed {race[0].case}", file=sys.stderr)
            results.append(_describe(*race))
    if as_json:
        print_json(results)
    else:
        rows = [["case", "beside", "samples/s", "theirs", "times", "range"]]
        for each in results:
            theirs = ("{baseline_samples_per_second:,.0f}", "{ratio:.1f}", "{lowest_ratio:.1f}-{highest_ratio:.1f}")
            cells = (cell.format_map(each) if each["baseline"] else "-" for cell in theirs)
            rows.append([each["case"], each["baseline"] or "-", f"{each['samples_per_second']:,.0f}", *cells])
        print_table(rows, text_columns=2)
    if record:
        names = [re.sub(r"\W+", "_", each["case"].lower()) + "_samples_per_second" for each in results]
        metrics = {name: each["samples_per_second"] for name, each in zip(names, results, strict=True)}
        record_figures("shards", metrics, {"samples": samples})


def _describe(ours: Figure, baseline: Figure | None = None) -> dict[str, Any]:
    ratio = baseline and ours.over(baseline)
    return {
        "case": ours.case,
        "samples_per_second": ours.median,
        "baseline": baseline and baseline.subject,
        "baseline_samples_per_second": baseline and baseline.median,
        "ratio": ratio and ratio.median,
        "lowest_ratio": ratio and ratio.lowest,
        "highest_ratio": ratio and ratio.highest,
    }
