"""The commands that show runs."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from tensorway.cli.common import JsonOption, print_json, print_table
from tensorway.cli.runs.options import RunArgument
from tensorway.runs import Ledger, Run, metrics
from tensorway.runs.analysis.comparison import differing_settings
from tensorway.runs.ledger import queries_of
from tensorway.runs.schema import REGISTRIES, RUNS, series_of, time_of
from tensorway.runs.text import plain, short_commit, state
from tensorway.runs.unknown import did_you_mean

_SHOWN_CHARACTERS = 60


def list_runs(
    ledger: Ledger,
    where: dict[str, Any],
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="COUNT", help="Stop after this many.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """List runs, newest first."""
    queries = queries_of(ledger)
    runs = queries.newest(where, limit + 1)
    if as_json:
        whole = queries.get(RUNS, [run.run_id for run in runs[:limit]])
        print_json([RUNS.as_dict(whole[run.run_id]) for run in runs[:limit]])
    elif runs:
        print_runs(runs[:limit])
        if len(runs) > limit:
            print("There are older runs; raise --limit to see them.", file=sys.stderr)
    else:
        print(no_runs(ledger, where), file=sys.stderr)


def show(ledger: Ledger, run: RunArgument, as_json: JsonOption = False) -> None:
    """Print all that is stored of a run."""
    values = RUNS.as_dict(ledger.get(run))
    if as_json:
        print_json(values)
        return
    named = values.pop("named_metrics") or {}
    values |= {f"metric {name}": value for name, value in named.items()}
    print_table(
        [(plain(name), plain(value)) for name, value in values.items() if value not in (None, "")], text_columns=2
    )


def compare(
    ledger: Ledger,
    old: Annotated[str, typer.Argument(metavar="OLD", help="A run's id, or the start of one.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The run to set beside it.")],
    as_json: JsonOption = False,
) -> None:
    """Show what differs between two runs."""
    runs = ledger.get(old), ledger.get(new)
    before, after = map(metrics.metrics_of, runs)
    figures: dict[str, dict[str, Any]] = {}
    for name in before | after:
        change = metrics.relative_change(before[name], after[name]) if name in before and name in after else None
        verdict = metrics.better_or_worse(name, change or 0)
        figures[name] = {"old": before.get(name), "new": after.get(name), "change": change, "verdict": verdict}
    settings = differing_settings(*runs)
    comparable = series_of(runs[0]) == series_of(runs[1])
    if as_json:
        differences = {name: {"old": one, "new": other} for name, (one, other) in settings.items()}
        ids = {"old": runs[0].run_id, "new": runs[1].run_id}
        print_json(ids | {"comparable": comparable, "metrics": figures, "differences": differences})
        return

    rows = [["", *(plain(run.run_id) for run in runs), ""]]
    for name, each in figures.items():
        change_text = "" if each["change"] is None else f"{each['change']:+.1%} {each['verdict'] or ''}"
        rows.append(
            [plain(metrics.label(name)), *(metrics.show(name, each[key]) for key in ("old", "new")), change_text]
        )
    rows += [["", "", "", ""]] * bool(settings)
    rows += [[plain(name), *_excerpts(*pair), ""] for name, pair in settings.items()]
    print_table(rows, text_columns=4)
    if not comparable:
        print("note: These runs are of different series, so `check` would not compare them.", file=sys.stderr)


def print_runs(runs: Sequence[Run]) -> None:

    measured = [metrics.metrics_of(run) for run in runs]
    # A run with none of the usual metrics, such as a benchmark's, shows its first.
    usual = [name for name in ("step_time", "mfu", "tokens_per_second") if any(name in each for each in measured)]
    texts = {
        "run": [run.run_id for run in runs],
        "time (UTC)": [f"{time_of(run):%Y-%m-%d %H:%M}" for run in runs],
        "model": [run.model_id for run in runs],
        "hardware": [f"{run.hardware_num_chips} x {run.hardware_id}" for run in runs],
        "software": [run.software_id for run in runs],
        "commit": [short_commit(run.git_commit) for run in runs],
        "state": [state(run) for run in runs],
        "metric": [
            next((f"{metrics.label(name)} {metrics.show(name, value)}" for name, value in each.items()), "")
            if each.keys().isdisjoint(usual)
            else ""
            for each in measured
        ],
    }
    texts = {name: [plain(cell) for cell in cells] for name, cells in texts.items() if any(cells)}
    numbers = {metrics.label(name): [metrics.show(name, each.get(name)) for each in measured] for name in usual}
    columns = texts | numbers
    print_table([list(columns), *zip(*columns.values(), strict=True)], text_columns=len(texts))


def no_runs(ledger: Ledger, where: dict[str, Any]) -> str:

    queries = queries_of(ledger)
    for table in REGISTRIES:
        if table.key in where and where[table.key] not in (ids := list(map(table.id_of, queries.select(table, {})))):
            return f"The {table.noun} {where[table.key]!r} is not registered.{did_you_mean(where[table.key], ids)}"
    if where:
        return f"No run in {queries.name} matches."
    return f"There are no runs in {queries.name}. Add some with: tensorway runs record, or tensorway runs import"


def _excerpts(old: object, new: object) -> list[str]:
    """Long values are cut to the part where they begin to differ."""
    texts = ["-" if value is None else str(value) for value in (old, new)]
    alike = next(
        (at for at, (one, other) in enumerate(zip(*texts, strict=False)) if one != other), min(map(len, texts))
    )
    start = max(alike - 15, 0) if max(map(len, texts)) > _SHOWN_CHARACTERS else 0
    end = start + _SHOWN_CHARACTERS
    return ["..." * bool(start) + plain(text[start:end]) + "..." * (len(text) > end) for text in texts]
