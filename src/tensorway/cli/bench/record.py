"""`--record`, which keeps a benchmark's figures in the ledger of runs."""

import sys
from collections.abc import Mapping
from typing import Annotated

import typer

RecordOption = Annotated[bool, typer.Option("--record", help="Keep the figures in the ledger; see `tensorway runs`.")]


def record_figures(benchmark: str, metrics: Mapping[str, float], settings: Mapping[str, object]) -> None:
    """Stores one run, and says where on stderr.

    Runs are compared only if their benchmark, host and `settings` are equal, so `settings` holds what shapes the
    figures (sizes, counts) and nothing that changes from run to run (ports, temporary paths). A metric's name tells
    its direction: one that ends in `_per_second` should rise, and one that ends in `seconds` should fall.
    """
    from tensorway.runs.benchmarks import record_benchmark

    print(record_benchmark(benchmark, metrics, settings), file=sys.stderr)
