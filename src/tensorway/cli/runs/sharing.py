"""The commands that take runs elsewhere: to a page, a file or BigQuery."""

import contextlib
import dataclasses
import enum
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from tensorway.cli.common import JsonOption, print_json
from tensorway.cli.runs.judging import MinChangeOption
from tensorway.cli.runs.options import option
from tensorway.cli.runs.reading import no_runs
from tensorway.errors import TensorwayError, UsageError

if TYPE_CHECKING:
    from tensorway.runs import Ledger

TimeoutOption = Annotated[float, typer.Option(metavar="SECONDS", help="How long to retry a passing fault.")]


class Format(enum.StrEnum):
    CSV = "csv"
    JSONL = "jsonl"


def report(
    ledger: "Ledger",
    where: dict[str, Any],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "runs.html"
    ),
    title: Annotated[str, typer.Option(metavar="TEXT", help="The page's heading.")] = "Benchmark runs",
    min_change: MinChangeOption = "1%",
) -> None:
    """Write one HTML file of charts and runs. It needs no network."""
    from tensorway.runs.ledger import store_of
    from tensorway.runs.metrics import parse_share
    from tensorway.runs.report import render
    from tensorway.runs.schema import RUNS
    from tensorway.runs.store import BRIEF
    from tensorway.runs.text import count

    smallest = parse_share(min_change, name="--min-change")
    runs = list(store_of(ledger).select(RUNS, where, BRIEF))
    if not runs:
        raise TensorwayError(no_runs(ledger, where))
    with _writing(output, ledger) as file:
        file.write(render(runs, title=title, min_change=smallest))
    print(f"Wrote {count(len(runs), 'run')} to {output}.", file=sys.stderr)


def export(
    ledger: "Ledger",
    where: dict[str, Any],
    output: Annotated[Path, option("FILE", "Default: standard output.", "--output", "-o")] = Path("-"),
    form: Annotated[Format | None, typer.Option("--format", help="Default: by the file's suffix, else csv.")] = None,
    table: Annotated[str, typer.Option(metavar="NAME", help="Or model_info, hardware_info, ...")] = "run_summary",
) -> None:
    """Write runs as CSV or JSON lines. They come oldest first, with every column."""
    from tensorway.runs.export import write_csv, write_json_lines
    from tensorway.runs.ledger import store_of
    from tensorway.runs.schema import RUNS, table_named

    store, chosen = store_of(ledger), table_named(table)
    if where and chosen is not RUNS:
        raise UsageError(f"The filters choose runs. Leave them out to export {chosen.name}.")
    with _writing(output, ledger) as file:
        if form is Format.JSONL or (form is None and output.suffix in (".jsonl", ".json", ".ndjson")):
            write_json_lines(file, chosen, store.select(chosen, where))
        else:
            runs = store.select(RUNS, where, ["named_metrics"]) if chosen is RUNS else ()
            named = sorted({name for run in runs for name in run.named_metrics or ()})
            write_csv(file, chosen, store.select(chosen, where), named)


def push(ledger: "Ledger", timeout: TimeoutOption = 120, as_json: JsonOption = False) -> None:
    """Send waiting rows to PostgreSQL and BigQuery. Exits 1 if one is refused or cannot be sent."""
    from tensorway.runs.text import count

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


def pull(ledger: "Ledger", timeout: TimeoutOption = 120, as_json: JsonOption = False) -> None:
    """Bring the team's registered ids from BigQuery."""
    from tensorway.runs.text import count

    pulled = ledger.pull(timeout=timeout)
    if as_json:
        print_json({"pulled": pulled})
    else:
        print(f"Pulled {count(pulled, 'new or changed id')}.")


@contextlib.contextmanager
def _writing(path: Path, ledger: "Ledger") -> Iterator[TextIO]:
    """A file that exists stays whole until the new one is complete."""
    from tensorway.runs.ledger import store_of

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
    if (own := store_of(ledger).database.file) and own.resolve() == target:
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
