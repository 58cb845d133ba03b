"""The commands that say whether something got slower."""

import enum
import shlex
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorway.cli.common import JsonOption, print_json, print_table
from tensorway.cli.runs.options import MinChangeOption, option
from tensorway.cli.runs.show import no_runs
from tensorway.errors import TensorwayError, UsageError
from tensorway.runs import Ledger, Run, metrics
from tensorway.runs.db.queries import BRIEF
from tensorway.runs.ledger import queries_of
from tensorway.runs.schema import RUNS, SERIES_FIELDS, time_of
from tensorway.runs.text import count, describe_series, plain, short_commit
from tensorway.runs.unknown import did_you_mean

if TYPE_CHECKING:
    from tensorway.runs.analysis.check import Criteria, MetricCheck, RunCheck

# Of several runs, the first of these that one has is the verdict.
EXIT_CODES = {"regression": 3, "failed": 1, "ok": 0, "too_little_history": 4, "not_judged": 2}

MetricOption = Annotated[
    list[str] | None,
    option("NAME", "Repeatable: mfu, step_time, tokens_per_second, tflops_per_second, e2e_time or one of your own."),
]


class Better(enum.StrEnum):
    HIGHER = "higher"
    LOWER = "lower"


def check(
    ledger: Ledger,
    where: dict[str, Any],
    run: Annotated[str | None, typer.Argument(metavar="RUN", help="Default: the newest that is not excluded.")] = None,
    metric: MetricOption = None,
    max_drop: Annotated[
        str | None, option("SHARE", "How much worse the run may be. Default: 3%, or the series' noise if that is more.")
    ] = None,
    min_history: Annotated[int, typer.Option(min=1, max=200, metavar="RUNS", help="Earlier runs needed.")] = 3,
    better: Annotated[Better | None, typer.Option(help="For a metric whose name does not tell.")] = None,
    every_series: Annotated[bool, typer.Option("--all", help="Judge the newest run of each series.")] = False,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print a summary for a pull request.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Judge a run against the earlier ones of its series. Exits 3 for a regression, and 4 for too little history."""
    from tensorway.runs.analysis import series
    from tensorway.runs.analysis.check import Criteria
    from tensorway.runs.report import markdown

    if run is not None and (where or every_series):
        raise UsageError("The filters and --all choose the newest runs to check. Pass them or a run's id, not both.")
    if as_markdown and as_json:
        raise UsageError("Pass --markdown or --json, not both.")
    allowed = None if max_drop is None else metrics.parse_share(max_drop, name="--max-drop")
    direction: Any = better and better.value
    criteria = Criteria(names=metric or (), max_drop=allowed, min_history=min_history, better=direction)
    queries, included = queries_of(ledger), where | {"excluded": None}
    if every_series:
        subjects = series.newest(queries.select(RUNS, included, BRIEF))
        subjects = [each for each in subjects if _has_all(each, criteria.names)] or subjects
    else:
        subjects = queries.newest(included, 1) if run is None else [ledger.get(run)]
    if where and not subjects:
        raise TensorwayError(no_runs(ledger, where))

    checks = check_each(ledger, subjects, criteria)
    verdict = next((word for word in EXIT_CODES if any(each.verdict == word for each in checks)), "too_little_history")
    advice = [sentence for each in checks for sentence in each.advice] if checks else [no_runs(ledger, where)]
    if as_markdown:
        print(markdown.summary(checks, verdict))
    elif verdict in ("failed", "not_judged") and not every_series:
        raise (TensorwayError if verdict == "failed" else UsageError)(" ".join(advice))
    elif as_json:
        found = [_as_dict(one) for each in checks for one in each.metrics]
        print_json({"verdict": verdict, "metrics": found, "notes": advice})
    else:
        lines = [one.explanation for each in checks for one in each.metrics]
        print("\n".join([*lines, *advice] if checks else [f"Too little history. {advice[0]}"]))
    for each in checks:
        if each.verdict == "regression":
            command = f"tensorway runs accept {shlex.quote(each.run.run_id)}"
            print(f"note: If that is meant to stay, make it the new level: {plain(command)}", file=sys.stderr)
    raise typer.Exit(EXIT_CODES[verdict])


def check_each(ledger: Ledger, runs: Iterable[Run], criteria: "Criteria") -> list["RunCheck"]:
    """The report calls this too, so the two cannot disagree."""
    from tensorway.runs.analysis.check import SEARCH_RUNS, check_run

    return [check_run(run, queries_of(ledger).earlier(run, SEARCH_RUNS), criteria) for run in runs]


def _has_all(run: Run, names: Iterable[str]) -> bool:

    measured = metrics.metrics_of(run)
    return not run.result_success or measured.keys() >= set(metrics.named(names, measured))


def _as_dict(found: "MetricCheck") -> dict[str, object]:
    values, slow = dict(vars(found)), found.first_slow
    return values | {"first_slow": slow and {"run_id": slow.run_id, "git_commit": slow.git_commit}}


def changes(
    ledger: Ledger,
    where: dict[str, Any],
    metric: MetricOption = None,
    min_change: MinChangeOption = "1%",
    as_json: JsonOption = False,
) -> None:
    """List where each series moved to another level."""
    from tensorway.runs.analysis import series
    from tensorway.runs.analysis.changes import MIN_LEVEL_POINTS

    smallest = metrics.parse_share(min_change, name="--min-change")
    groups = series.group(queries_of(ledger).select(RUNS, where, BRIEF))
    known = {name for runs in groups for run in runs for name in metrics.metrics_of(run)}
    wanted = metrics.named(metric, known)
    for name in set(wanted) - known if groups else ():
        raise UsageError(f"No run has the metric {name!r}.{did_you_mean(name, known)}")
    tracks = [series.tracks(runs, min_change=smallest, only=wanted) for runs in groups]
    found = [
        (track, track.runs[change.index], change)
        for some in tracks
        for together in ([[each] for each in some] if wanted else [some])
        for track, change in series.distinct_changes(together)
    ]
    if as_json:
        print_json(
            [
                {name: getattr(run, name) for name in (*SERIES_FIELDS, "run_id", "git_commit")}
                | {"time": time_of(run).isoformat(), "previous_commit": track.runs[change.index - 1].git_commit}
                | {"metric": track.metric, "before": change.before, "after": change.after, "change": change.size}
                | {"verdict": metrics.better_or_worse(track.metric, change.size)}
                for track, run, change in found
            ]
        )
        return
    tables: dict[str, list[list[str]]] = {}
    for track, run, change in found:
        tables.setdefault(f"{describe_series(track.runs[0])}: {plain(metrics.label(track.metric))}", []).append(
            [
                *(f"  {plain(run.run_id)}", f"{time_of(run):%Y-%m-%d %H:%M}"),
                plain(short_commit(run.git_commit) or "-"),
                metrics.better_or_worse(track.metric, change.size) or "",
                *(metrics.show(track.metric, level) for level in (change.before, change.after)),
                f"{change.size:+.1%}",
            ]
        )
    for title, rows in tables.items():
        print(title)
        print_table([["  first run", "time (UTC)", "commit", "", "before", "after", "change"], *rows], text_columns=4)
    short = sum(all(len(track.values) < 2 * MIN_LEVEL_POINTS for track in some) for some in tracks if some)
    summary = f"{count(len(found), 'change')} of {100 * smallest:g}% or more in {len(groups):,} series."
    summary += f" Too little history in {short:,}: it takes {2 * MIN_LEVEL_POINTS} runs." if short else ""
    print(summary if groups else no_runs(ledger, where), file=sys.stderr)
