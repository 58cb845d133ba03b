"""The commands that add or mark runs."""

import codecs
import contextlib
import dataclasses
import enum
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorway.cli.common import JsonOption, print_json
from tensorway.cli.runs.options import RunArgument, option
from tensorway.cli.runs.show import print_runs
from tensorway.errors import UsageError
from tensorway.runs import Ledger, Receipt, Run
from tensorway.runs.context import current_commit, new_run_id
from tensorway.runs.ingest.clean import clean, clean_value
from tensorway.runs.ingest.derive import Deriver
from tensorway.runs.ledger import queries_of, write_cleaned
from tensorway.runs.metrics import parse_share
from tensorway.runs.names import missing_flags
from tensorway.runs.results import SHOWN_NOTES
from tensorway.runs.schema import RUNS
from tensorway.runs.text import plain, state

SHOWN_RUNS = 20


class DateOrder(enum.StrEnum):
    DMY = "dmy"
    MDY = "mdy"


def record(
    ledger: Ledger,
    given: dict[str, Any],
    step_time: Annotated[float | None, option("SECONDS", "The median step.")] = None,
    mfu: Annotated[str | None, option("SHARE", "Such as 0.41 or 41%. Default: from --tflops.")] = None,
    tokens_per_second: Annotated[float | None, option("NUMBER", "Of all chips. Default: from the step time.")] = None,
    tflops: Annotated[float | None, option("NUMBER", "TFLOP/s of one chip.")] = None,
    e2e_time: Annotated[float | None, option("SECONDS", "The whole run.")] = None,
    steps: Annotated[int | None, option("COUNT", "How many steps it ran.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Store one run, and print its id. It needs --model, --hardware, --software and --chips."""
    if flags := missing_flags(given):
        raise UsageError(f"A run needs {', '.join(flags)}.")
    figures = {
        "metrics_step_time": step_time,
        "metrics_mfu": parse_share(mfu, name="--mfu") if mfu and "%" in mfu else mfu,
        "metrics_tokens_per_second": tokens_per_second,
        "metrics_tflops_per_second": tflops,
        "metrics_e2e_time": e2e_time,
        "metrics_num_steps": steps,
    }
    values = {"run_id": new_run_id(), "result_success": True, "git_commit": current_commit(), **given}
    notes: list[str] = []
    run = clean(RUNS.make(values | {name: value for name, value in figures.items() if value is not None}), notes)
    notes += Deriver(ledger.query).fill_in(run)
    _tell(write_cleaned(ledger, [run], notes), as_json)
    if not as_json:
        print(plain(run.run_id))


def import_files(
    ledger: Ledger,
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Plain or gzipped; - is standard input.")],
    given: dict[str, Any],
    warmup: Annotated[
        int | None, typer.Option(min=0, metavar="STEPS", help="Steps to drop. Default: 5, fewer in a short log.")
    ] = None,
    join: Annotated[
        bool | None,
        typer.Option("--join/--no-join", help="MaxText's files, or a table's rows of steps, are one run."),
    ] = None,
    decimal: Annotated[str | None, option(".|,", "A CSV's decimal mark, where its numbers leave doubt.")] = None,
    dates: Annotated[DateOrder | None, typer.Option(help="A CSV's order, where its dates leave doubt.")] = None,
    encoding: Annotated[str | None, option("NAME", "Such as cp1252. Default: UTF-8 or UTF-16.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Store the runs in logs, tables and tools' results: all of them, or none.

    It reads MaxText's and MLPerf's logs, CSV, JSON, pytest-benchmark, vllm bench and Hugging Face's trainer_state.json.
    """
    from tensorway.runs.ingest.importer import Importer
    from tensorway.runs.ingest.parsed import ReadOptions
    from tensorway.runs.ingest.source import Source

    if decimal not in (None, ".", ","):
        raise UsageError(f"--decimal is {decimal!r}. Pass . or ,")
    try:
        b" ".decode(codecs.lookup(encoding or "utf-8").name, "ignore")
    except LookupError:
        raise UsageError(f"--encoding is {encoding!r}, which is not one. Try cp1252 or shift_jis.") from None
    day_first = None if dates is None else dates is DateOrder.DMY
    options = ReadOptions(warmup=warmup, join=join, decimal_mark=decimal, day_first=day_first)
    importer = Importer(ledger.query, given, options)
    with contextlib.ExitStack() as stack:
        rows = importer.read([Source(_regular_file(path, stack), str(path), encoding) for path in files])
    receipt = write_cleaned(ledger, rows, importer.notes)
    if not as_json and (runs := [row for row in rows if isinstance(row, Run)]):
        print_runs(runs[-SHOWN_RUNS:])
    _tell(receipt, as_json)


def exclude(
    ledger: Ledger,
    run: RunArgument,
    reason: Annotated[str, option("TEXT", "Why; `show` and the report give it.")] = "excluded",
    undo: Annotated[bool, typer.Option("--undo", help="Compare with it again.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Leave a bad run out of comparisons. It stays in the ledger."""
    run_id = ledger.get(run).run_id
    ledger.exclude(run_id, reason=None if undo else reason)
    print(f"{plain(run_id)} {'counts again' if undo else 'is left out of comparisons'}.", file=sys.stderr)
    if as_json:
        print_json({"run_id": run_id, "excluded": ledger.get(run_id).excluded})


def accept(
    ledger: Ledger,
    run: RunArgument,
    reason: Annotated[str, option("TEXT", "Why; `show` and the report give it.")] = "accepted",
    undo: Annotated[bool, typer.Option("--undo", help="Compare with the runs before it again.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Make a slower run its series' new level. Later runs are not compared with those before it."""
    found = ledger.get(run)
    if state(found) and not undo:
        raise UsageError(f"The run {found.run_id!r} is {state(found)}, so it is no level. Accept a run that counts.")
    text = None if undo else clean_value("accepted", str, reason) or "accepted"
    queries_of(ledger).mark(found.run_id, "accepted", text)
    print(f"{plain(found.run_id)} is {'no longer' if undo else 'now'} where its series starts.", file=sys.stderr)
    if as_json:
        print_json({"run_id": found.run_id, "accepted": text})


def _regular_file(path: Path, stack: contextlib.ExitStack) -> Path:
    """Files are read twice, so a pipe is copied first."""
    if path.is_file() and str(path) != "-":
        return path
    if path.is_dir() and str(path) != "-":
        raise UsageError(f"{str(path)!r} is a folder. Name its files, as in {path / '*.log'}")
    if not path.exists() and str(path) != "-":
        raise UsageError(f"{str(path)!r} does not exist. Nothing was stored.")
    copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="tensorway-import-"))  # noqa: SIM115
    shutil.copyfileobj(sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb")), copy)
    copy.flush()
    return Path(copy.name)


def _tell(receipt: Receipt, as_json: bool) -> None:

    for note in receipt.notes[:SHOWN_NOTES]:
        print(f"note: {note}", file=sys.stderr)
    if len(receipt.notes) > SHOWN_NOTES:
        print(f"note: There are {len(receipt.notes) - SHOWN_NOTES:,} more notes, which --json gives.", file=sys.stderr)
    print(dataclasses.replace(receipt, notes=[]), file=sys.stderr)
    if as_json:
        print_json(dataclasses.asdict(receipt))
