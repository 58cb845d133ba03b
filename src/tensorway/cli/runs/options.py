"""Groups of options that several commands share.

A command asks for a group by naming a parameter after it (`ledger`, `where`, `given`), and receives what the group's
function makes of the options. Typer has no such thing, so `with_options` rewrites the signature that it reads.
"""

import atexit
import contextlib
import functools
import gc
import inspect
import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tensorway.errors import UsageError
from tensorway.runs import Ledger, metrics
from tensorway.runs.ingest.clean import clean_value
from tensorway.runs.ledger import queries_of
from tensorway.runs.names import column_called
from tensorway.runs.schema import RUNS
from tensorway.runs.unknown import did_you_mean

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or the start of one.")]
MinChangeOption = Annotated[str, typer.Option(metavar="SHARE", help="The smallest change of level to report.")]


def option(metavar: str, text: str | None = None, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def example(arguments: str) -> str:
    """The end of a command's help. The mark keeps its line from being wrapped."""
    return f"\b\nExample:\n  tensorway runs {arguments}"


def ledger(
    url: Annotated[
        str | None, option("URL", "A file, or postgresql://... Default: TENSORWAY_RUNS.", "--ledger")
    ] = None,
    test: Annotated[bool, typer.Option("--test", help="Use the test runs and their ids, which stay apart.")] = False,
    place: Annotated[str | None, option("PROJECT.DATASET", "Use the rows that were written for this dataset.")] = None,
) -> Ledger:

    return Ledger(url, is_test=test, place=place)


def where(
    model: Annotated[str | None, option("ID", "Only runs of this model.")] = None,
    hardware: Annotated[str | None, option("ID", "Only runs on this hardware.")] = None,
    software: Annotated[str | None, option("ID", "Only runs with this software.")] = None,
    experiment: Annotated[str | None, option("ID", "Only runs of this experiment.")] = None,
    since: Annotated[str | None, option("TIME", "Only runs from this date or time on (UTC).")] = None,
) -> dict[str, Any]:

    ids = {"model_id": model, "hardware_id": hardware, "software_id": software, "experiment_id": experiment}
    wanted = {name: clean_value(name, str, value) for name, value in ids.items() if value is not None}
    return wanted if since is None else wanted | {"since": _time(since, "--since")}


def given(
    model: Annotated[str | None, option("ID", "A registered model.")] = None,
    hardware: Annotated[str | None, option("ID", "Registered hardware.")] = None,
    software: Annotated[str | None, option("ID", "Registered software.")] = None,
    chips: Annotated[int | None, option("COUNT", "In all.")] = None,
    nodes: Annotated[float | None, option("COUNT", "Hosts. A fraction is rounded up.")] = None,
    precision: Annotated[str | None, option("NAME", "Such as bf16 or fp8.")] = None,
    batch: Annotated[int | None, option("COUNT", "The global batch size.")] = None,
    seq_length: Annotated[int | None, option("COUNT", "Tokens in a sequence.")] = None,
    metric: Annotated[list[str] | None, option("NAME=NUMBER", "A further metric. Repeatable.")] = None,
    commit: Annotated[str | None, option("SHA", "The commit that was run.")] = None,
    time: Annotated[str | None, option("TIME", "When it started (UTC). Default: now.")] = None,
    experiment: Annotated[str | None, option("ID", "Groups runs, for --experiment of other commands.")] = None,
    comment: Annotated[str | None, option("TEXT", "A note for people.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="The run failed, and is compared with nothing.")] = False,
    run_id: Annotated[str | None, option("ID", "Your own id. The same run with the same id is stored once.")] = None,
    field: Annotated[list[str] | None, option("COLUMN=VALUE", "Any other column. Repeatable.", "--set")] = None,
) -> dict[str, Any]:

    typed = pairs(metric, "--metric")
    named = dict(zip(metrics.named(typed), typed.values(), strict=True))
    values = {
        "model_id": model,
        "hardware_id": hardware,
        "software_id": software,
        "hardware_num_chips": chips,
        "hardware_num_nodes": nodes,
        "workload_precision": precision,
        "workload_gbs": batch,
        "workload_sequence_length": seq_length,
        "git_commit": commit,
        "start_time": None if time is None else _time(time, "--time"),
        "experiment_id": experiment,
        "logs_comments": comment,
        "result_success": False if failed else None,
        "run_id": run_id,
        **{column: named.pop(name, None) for name, column in metrics.COLUMNS.items()},
        "named_metrics": named or None,
    }
    for name, value in pairs(field, "--set").items():
        if (column := column_called(name)) in (None, "named_metrics"):
            raise UsageError(
                f"--set cannot set {name!r}.{did_you_mean(name, RUNS.columns)} For a number, use --metric."
            )
        values[str(column)] = value
    return {name: value for name, value in values.items() if value is not None}


def pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise UsageError(f"{flag} is {text!r}. Write it as NAME=VALUE.")
    return {name.strip(): value for name, value in (text.split("=", 1) for text in texts or ())}


def _time(text: str, flag: str) -> object:
    from tensorway.runs.ingest.cells import CellError, read_time

    try:
        return read_time(text.strip(), None, day_counts=False)
    except CellError:
        raise UsageError(f"{flag} is {text!r}. Write it like 2025-03-31 or 2025-03-31T14:00:00Z.") from None


_GROUPS: dict[str, Callable[..., Any]] = {"given": given, "where": where, "ledger": ledger}


def with_options(command: Callable[..., None], *, may_start_a_ledger: bool = True) -> Callable[..., None]:
    own = inspect.signature(command).parameters
    groups = {name: inspect.signature(_GROUPS[name]).parameters for name in own if name in _GROUPS}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        # Searching all that was imported for cycles, as Python exits, would add a sixth to a short command.
        atexit.register(gc.freeze)
        # In an ASCII locale, an accent in an id must not cost CI its exit code.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        made = {name: _GROUPS[name](**{key: arguments.pop(key) for key in keys}) for name, keys in groups.items()}
        database = queries_of(made["ledger"]).database
        with contextlib.nullcontext() if may_start_a_ledger else database.without_creating():
            command(**made, **arguments)

    parameters = [each for name in own if name != "ledger" for each in groups.get(name, {name: own[name]}).values()]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*parameters, *groups["ledger"].values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    del run.__wrapped__
    return run
