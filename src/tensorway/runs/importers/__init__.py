"""Turns logs and tables into rows. Nothing here writes: the caller stores all the rows of an import, or none."""

import collections
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorway.runs.clean import clean_row, clean_value
from tensorway.runs.context import current_user
from tensorway.runs.derive import Deriver
from tensorway.runs.importers import maxtext, mlperf, spreadsheet
from tensorway.runs.importers.files import Source
from tensorway.runs.importers.steps import LoggedRun
from tensorway.runs.ledger import Ledger
from tensorway.runs.metrics import metrics_of
from tensorway.runs.names import missing_flags
from tensorway.runs.schema import REGISTRIES, RUNS, Row, Run, Table
from tensorway.runs.text import plain


@dataclass(kw_only=True)
class Import:
    """`given` holds fields of a run. They replace what a log says, and fill in what a table leaves empty."""

    ledger: Ledger
    given: Mapping[str, Any]
    warmup: int | None = None
    join: bool | None = None
    """Whether MaxText's files are parts of one run. By default metrics files are, and console logs are not."""
    decimal_mark: str | None = None
    day_first: bool | None = None
    notes: dict[str, None] = field(default_factory=dict)
    """What the user should know, each sentence once."""

    def __post_init__(self) -> None:
        self._deriver = Deriver(self.ledger)
        self._user = current_user()

    def read(self, sources: Sequence[Source]) -> list[Row]:
        rows: list[Row] = []
        logs: dict[str, list[Source]] = {"console": [], "metrics": [], "mlperf": []}
        for source in sources:
            kind = _detect(source)
            if isinstance(kind, spreadsheet.Layout):
                notes: list[str] = []
                table = spreadsheet.read_csv(source, kind, notes, mark=self.decimal_mark, day_first=self.day_first)
                rows += self._from_table(source, table)
                self._note(source, notes)
            elif kind == "export":
                rows += self._from_table(source, _json_lines(source))
            else:
                logs[kind].append(source)
        return rows + [self._from_log(run) for run in self._logged_runs(logs)]

    def _logged_runs(self, logs: Mapping[str, list[Source]]) -> Iterator[LoggedRun]:
        for parts in _grouped(logs["console"], together=self.join is True):
            yield maxtext.read_console(parts).summary(self.warmup)
        for parts in _grouped(logs["metrics"], together=self.join is not False):
            yield from (steps.summary(self.warmup) for steps in maxtext.read_metrics(parts))
        for source in logs["mlperf"]:
            yield from mlperf.read_mlperf(source, self.warmup)

    def _from_log(self, logged: LoggedRun) -> Row:
        values = {"result_success": True, "run_source": "import", **logged.values, **self.given}
        values["named_metrics"] = logged.values.get("named_metrics", {}) | self.given.get("named_metrics", {})
        values.setdefault("run_id", _id_from(logged.fingerprint, self.given))
        run: Run = self._checked(logged.source, None, RUNS, values)
        notes = logged.notes
        if (shown := logged.values.get("hardware_num_chips")) not in (None, run.hardware_num_chips):
            notes.append(f"Its token counts suggest {shown} chips, not {run.hardware_num_chips}.")
        if logged.tokens_per_chip_second:
            run.metrics_tokens_per_second = logged.tokens_per_chip_second * run.hardware_num_chips
        elif (
            logged.tokens_per_step and run.metrics_step_time and not (run.workload_gbs and run.workload_sequence_length)
        ):
            run.metrics_tokens_per_second = logged.tokens_per_step / run.metrics_step_time
        with logged.source.blamed(None):
            notes += self._deriver.fill_in(run, estimate_flops=True)
            run.logs_other = clean_value("logs_other", str, " ".join(notes) or None)
        self._note(logged.source, notes)
        return run

    def _from_table(self, source: Source, lines: Iterator[tuple[int, dict[str, Any]]]) -> Iterator[Row]:
        seen: collections.Counter[str] = collections.Counter()
        for line, values in lines:
            if table := _registry_of(values):
                yield self._checked(source, line, table, values)
                continue
            named = values.get("named_metrics") or {}
            if isinstance(named, dict):
                named = self.given.get("named_metrics", {}) | named
            values = {"result_success": True, **self.given, **values, "named_metrics": named}
            is_new = "run_id" not in values
            if is_new:
                # Two equal rows are two runs, and stay the same two when the file is imported again.
                seen[content := _id_from(values)] += 1
                run_id = content if seen[content] == 1 else f"{content}-{seen[content]}"
                values = {"run_source": "import", **values, "run_id": run_id}
            run = self._checked(source, line, RUNS, values)
            if is_new and run.result_success and not metrics_of(run):
                raise source.error(line, "It holds no metric. Remove it if it is not a run, or mark it as failed.")
            # A row with an id may be an export, which must come back as it left.
            if is_new:
                with source.blamed(line):
                    self._note(source, self._deriver.fill_in(run))
            yield run

    def _note(self, source: Source, notes: list[str]) -> None:
        self.notes |= dict.fromkeys(f"{plain(source.name)}: {note}" for note in notes)

    def _checked(self, source: Source, line: int | None, table: Table, values: dict[str, Any]) -> Any:
        if table is RUNS and (flags := missing_flags(values)):
            what = ", ".join(flag[2:] for flag in flags)
            raise source.error(line, f"It does not give the {what}. Pass {', '.join(flags)}.")
        if unknown := [name for name in values if name not in table.columns]:
            raise source.error(line, f"{table.name} has no column {unknown[0]!r}.")
        with source.blamed(line):
            return clean_row(table, {"update_person_ldap": self._user, **values})


def _detect(source: Source) -> str | spreadsheet.Layout:
    """By content, since logs have any name. A table may quote a log's line in a cell, so tables are tried first."""
    first = next((line.strip() for _, line in source.lines() if line.strip()), "")
    has_an_id = any(f'"{table.key}":' in first for table in (RUNS, *REGISTRIES))
    if first.startswith("{") and has_an_id and f'"{maxtext.STEP_TIME_KEY}":' not in first:
        return "export"
    layout = None if first.startswith("{") else spreadsheet.find_header(source)
    if layout and layout.is_certain:
        return layout
    marks = {"console": maxtext.CONSOLE_MARK, "mlperf": mlperf.MARK, "metrics": f'"{maxtext.STEP_TIME_KEY}"'}
    for _, block in source.blocks():
        # MaxText can print MLPerf's lines too; its own steps say more.
        if kind := next((kind for kind, mark in marks.items() if mark in block), None):
            return kind
    if layout:
        return layout
    raise source.error(
        None,
        f"It has no steps and no runs: no line holds '{maxtext.CONSOLE_MARK}', {maxtext.STEP_TIME_KEY} or "
        f"{mlperf.MARK}, and none is a CSV header with names such as model and step_time.",
    )


def _registry_of(values: Mapping[str, Any]) -> Table | None:
    """The table that an exported row came from, unless it is a run."""
    return next((table for table in REGISTRIES if values.keys() == table.columns.keys()), None)


def _grouped(sources: list[Source], *, together: bool) -> list[list[Source]]:
    return [sources] if together and sources else [[source] for source in sources]


def _json_lines(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(source.rows(), 1):
        if line.strip():
            try:
                yield number, dict(json.loads(line).items())
            except (ValueError, AttributeError, RecursionError):
                raise source.error(number, "It is not a JSON object, as each line of an export is.") from None


def _id_from(*content: object) -> str:
    """An id that depends only on what the run is, so that a repeated import adds nothing."""
    return "run-" + hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]
