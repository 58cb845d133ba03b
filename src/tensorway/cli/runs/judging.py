"""The commands that say whether something got slower."""

import dataclasses
import enum
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorway.cli.common import JsonOption, print_json, print_table
from tensorway.cli.runs.options import option
from tensorway.cli.runs.reading import no_runs
from tensorway.errors import TensorwayError, UsageError

if TYPE_CHECKING:
    from tensorway.runs import Ledger

EXIT_CODES = {"regression": 3, "too_little_history": 4, "ok": 0}

MetricOption = Annotated[
    list[str] | None,
    option("NAME", "Repeatable: mfu, step_time, tokens_per_second, tflops_per_second, e2e_time or one of your own."),
]
MinChangeOption = Annotated[str, typer.Option(metavar="SHARE", help="The smallest change of level to report.")]


class Better(enum.StrEnum):
    HIGHER = "higher"
    LOWER = "lower"


def check(
    ledger: "Ledger",
    where: dict[str, Any],
    run: Annotated[str | None, typer.Argument(metavar="RUN", help="Default: the newest that is not excluded.")] = None,
    metric: MetricOption = None,
    max_drop: Annotated[
        str | None, option("SHARE", "How much worse the run may be. Default: 3%, or the series' noise if that is more.")
    ] = None,
    min_history: Annotated[int, typer.Option(min=1, max=200, metavar="RUNS", help="Earlier runs needed.")] = 3,
    better: Annotated[Better | None, typer.Option(help="For a metric whose name does not tell.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Judge a run against the earlier ones of its series. Exits 3 for a regression, and 4 for too little history."""
    from tensorway.runs import metrics, verdict
    from tensorway.runs.ledger import store_of
    from tensorway.runs.text import plain

    allowed = None if max_drop is None else metrics.parse_share(max_drop, name="--max-drop")
    store = store_of(ledger)
    if run is not None and where:
        raise UsageError("The filters choose the newest run to check. Pass them or a run's id, not both.")
    found = store.newest(where | {"excluded": None}, 1) if run is None else [ledger.get(run)]
    if not found:
        raise TensorwayError(no_runs(ledger, where)) if where else _no_history(no_runs(ledger, where), as_json)
    [subject] = found
    if not subject.result_success:
        raise TensorwayError(f"The run {plain(subject.run_id)} failed, so its figures are not judged.")

    earlier = store.earlier(subject, verdict.SEARCH_RUNS)
    direction: Any = better and better.value
    verdicts = [
        verdict.check(subject, earlier, name, max_drop=allowed, min_history=min_history, better=direction)
        for name in metrics.named(metric, metrics.metrics_of(subject)) or metrics.main_metrics(subject) or ["mfu"]
    ]
    overall = next(word for word in EXIT_CODES if any(each.verdict == word for each in verdicts))
    if as_json:
        print_json({"verdict": overall, "metrics": [dataclasses.asdict(each) for each in verdicts]})
    else:
        print("\n".join(each.explanation for each in verdicts))
    raise typer.Exit(EXIT_CODES[overall])


def _no_history(reason: str, as_json: bool) -> typer.Exit:
    print_json({"verdict": "too_little_history", "metrics": []}) if as_json else print(f"Too little history. {reason}")
    return typer.Exit(EXIT_CODES["too_little_history"])


def changes(
    ledger: "Ledger",
    where: dict[str, Any],
    metric: MetricOption = None,
    min_change: MinChangeOption = "1%",
    as_json: JsonOption = False,
) -> None:
    """List where each series moved to another level."""
    from tensorway.runs import metrics, series
    from tensorway.runs.changes import MIN_LEVEL_POINTS
    from tensorway.runs.ledger import store_of
    from tensorway.runs.schema import RUNS, SERIES_FIELDS, time_of
    from tensorway.runs.store import BRIEF
    from tensorway.runs.text import count, describe_series, plain
    from tensorway.runs.unknown import did_you_mean

    smallest = metrics.parse_share(min_change, name="--min-change")
    groups = series.group(store_of(ledger).select(RUNS, where, BRIEF))
    known = {name for runs in groups for run in runs for name in metrics.metrics_of(run)}
    wanted = metrics.named(metric, known)
    for name in set(wanted) - known if groups else ():
        raise UsageError(f"No run has the metric {name!r}.{did_you_mean(name, known)}")
    tracks = [
        track
        for runs in groups
        for track in series.tracks(runs, min_change=smallest, only=wanted or series.main_metrics(runs))
    ]
    found = [(track, track.runs[change.index], change) for track in tracks for change in track.changes]
    if as_json:
        print_json(
            [
                {name: getattr(run, name) for name in (*SERIES_FIELDS, "run_id", "git_commit")}
                | {"time": time_of(run).isoformat(), "previous_commit": track.runs[change.index - 1].git_commit}
                | {"metric": track.metric, "before": change.before, "after": change.after, "change": change.size}
                | {"verdict": metrics.judge(track.metric, change.size)}
                for track, run, change in found
            ]
        )
        return
    for track in tracks:
        if track.changes:
            print(f"{describe_series(track.runs[0])}: {plain(metrics.label(track.metric))}")
            rows = [["  first run", "time (UTC)", "commit", "", "before", "after", "change"]]
            for change in track.changes:
                run = track.runs[change.index]
                rows.append(
                    [
                        *(f"  {plain(run.run_id)}", f"{time_of(run):%Y-%m-%d %H:%M}", plain(run.git_commit or "-")[:8]),
                        metrics.judge(track.metric, change.size) or "",
                        *(metrics.show(track.metric, level) for level in (change.before, change.after)),
                        f"{change.size:+.1%}",
                    ]
                )
            print_table(rows, text_columns=4)
    short = sum(len(track.values) < 2 * MIN_LEVEL_POINTS for track in tracks)
    summary = f"{count(len(found), 'change')} of {100 * smallest:g}% or more in {len(groups):,} series."
    summary += f" Too little history in {short:,}: it takes {2 * MIN_LEVEL_POINTS} runs." if short else ""
    print(summary if groups else no_runs(ledger, where), file=sys.stderr)
