"""The commands that take runs elsewhere: to a page, a file or BigQuery."""

import contextlib
import dataclasses
import enum
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from tensorway.cli.common import JsonOption, print_json
from tensorway.cli.runs.check import check_each
from tensorway.cli.runs.options import MinChangeOption, option
from tensorway.cli.runs.show import no_runs
from tensorway.errors import UsageError
from tensorway.runs import Ledger
from tensorway.runs.ledger import queries_of
from tensorway.runs.metrics import parse_share
from tensorway.runs.report.export import write_csv, write_json_lines
from tensorway.runs.schema import RUNS, table_named
from tensorway.runs.text import count

TimeoutOption = Annotated[float, typer.Option(metavar="SECONDS", help="How long to retry a passing fault.")]


class Format(enum.StrEnum):
    CSV = "csv"
    JSONL = "jsonl"


def report(
    ledger: Ledger,
    where: dict[str, Any],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "runs.html"
    ),
    title: Annotated[str, typer.Option(metavar="TEXT", help="The page's heading.")] = "Benchmark runs",
    min_change: MinChangeOption = "1%",
) -> None:
    """Write one HTML file of charts and runs. It needs no network."""
    from tensorway.runs.analysis import series
    from tensorway.runs.analysis.check import Criteria
    from tensorway.runs.report import page

    smallest = parse_share(min_change, name="--min-change")
    runs = list(map(page.shortened, queries_of(ledger).select(RUNS, where, page.COLUMNS)))
    checks = check_each(ledger, series.newest(runs), Criteria())
    with _writing(output, ledger) as file:
        file.write(page.render(runs, checks, title=title, min_change=smallest, is_filtered=bool(where)))
    if not runs:
        print(f"note: {no_runs(ledger, where)}", file=sys.stderr)
    print(f"Wrote {count(len(runs), 'run')} to {output}.", file=sys.stderr)


def export(
    ledger: Ledger,
    where: dict[str, Any],
    output: Annotated[Path, option("FILE", "Default: standard output.", "--output", "-o")] = Path("-"),
    form: Annotated[Format | None, typer.Option("--format", help="Default: by the file's suffix, else csv.")] = None,
    table: Annotated[str, typer.Option(metavar="NAME", help="Or model_info, hardware_info, ...")] = "run_summary",
) -> None:
    """Write runs as CSV or JSON lines. They come oldest first, with every column."""
    queries, chosen = queries_of(ledger), table_named(table)
    if where and chosen is not RUNS:
        raise UsageError(f"The filters choose runs. Leave them out to export {chosen.name}.")
    if form is None:
        form = Format.JSONL if output.suffix in (".jsonl", ".json", ".ndjson") else Format.CSV
        if output.suffix not in ("", ".csv", ".jsonl", ".ndjson"):
            print(f"note: Writing {form.name}, whatever the suffix. Choose with --format.", file=sys.stderr)
    with _writing(output, ledger) as file:
        if form is Format.JSONL:
            write_json_lines(file, chosen, queries.select(chosen, where))
        else:
            runs = queries.select(RUNS, where, ["named_metrics"]) if chosen is RUNS else ()
            named = sorted({name for run in runs for name in run.named_metrics or ()})
            write_csv(file, chosen, queries.select(chosen, where), named)


def push(ledger: Ledger, timeout: TimeoutOption = 120, as_json: JsonOption = False) -> None:
    """Send waiting rows to PostgreSQL and BigQuery. Exits 1 if one is refused or cannot be sent."""
    done = ledger.push(timeout=timeout)
    for kind, sentences in (("note", done.notes), ("error", done.problems)):
        for sentence in sentences:
            print(f"{kind}: {sentence}", file=sys.stderr)
    if as_json:
        print_json(dataclasses.asdict(done))
    else:
        told = [
            done.recovered and f"Stored {count(done.recovered, 'row')} that waited for PostgreSQL.",
            done.sent and f"Sent {count(done.sent, 'row')} to {', '.join(done.destinations)}.",
            done.already_there and f"BigQuery already had {count(done.already_there, 'row')}.",
            done.waiting and f"The outbox still holds {count(done.waiting, 'row')}.",
        ]
        print(" ".join(each for each in told if each) or "Nothing was sent.")
    raise typer.Exit(1 if done.problems else 0)


def pull(ledger: Ledger, timeout: TimeoutOption = 120, as_json: JsonOption = False) -> None:
    """Bring the team's registered ids from BigQuery."""
    pulled = ledger.pull(timeout=timeout)
    if as_json:
        print_json({"pulled": pulled})
    else:
        print(f"Pulled {count(pulled, 'new or changed id')}.")


@contextlib.contextmanager
def _writing(path: Path, ledger: Ledger) -> Iterator[TextIO]:
    """A file that exists stays whole until the new one is complete."""
    if str(path) == "-":
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield sys.stdout
        return
    if path.exists() and not path.is_file():
        with path.open("w", encoding="utf-8", newline="") as device:
            yield device
        return
    target = path.resolve()
    if (own := queries_of(ledger).database.file) and own.resolve() == target:
        raise UsageError(f"{path} is the ledger itself. Give --output another name.")
    if not target.parent.is_dir():
        raise UsageError(f"The folder {path.parent} does not exist. Make it, or give --output another.")
    partial = target.with_name(f".tensorway-{os.urandom(4).hex()}.part")
    try:
        # Without the mark, Excel reads CSV in the local code page.
        with partial.open("w", encoding="utf-8-sig" if path.suffix == ".csv" else "utf-8", newline="") as file:
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
