"""Tells each file's format, and turns what its reader finds into rows. The caller stores all of them, or none."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from tensorway.runs.context import current_user
from tensorway.runs.errors import InvalidRowError, LedgerDownError
from tensorway.runs.identity import differences, only_the_peak_moved, without_labels
from tensorway.runs.ingest import step_table
from tensorway.runs.ingest.clean import clean_row, clean_value
from tensorway.runs.ingest.derive import Deriver, Query
from tensorway.runs.ingest.formats import json_file, maxtext, mlperf, pytest_benchmark, spreadsheet, trainer_state, vllm
from tensorway.runs.ingest.parsed import ParsedRun, ReadOptions, digest
from tensorway.runs.ingest.source import Source
from tensorway.runs.ingest.table import Grid, Record, check_size, read_records
from tensorway.runs.metrics import is_loss, metrics_of
from tensorway.runs.names import missing_flags
from tensorway.runs.schema import REGISTRIES, RUNS, Row, Run, TableSchema
from tensorway.runs.text import plain

MAX_RUNS = 250_000


class JsonFormat(Protocol):
    """A tool that writes a JSON object for each run."""

    def recognises(self, document: dict[str, Any], /) -> bool: ...
    def read(self, source: Source, document: dict[str, Any], /) -> ParsedRun: ...


JSON_FORMATS: tuple[JsonFormat, ...] = (pytest_benchmark, vllm, trainer_state)
# Each kind of log, by a text that only its lines hold. MaxText can print MLPerf's lines too; its own steps say more.
LOG_FORMATS = {
    maxtext.CONSOLE_MARK: maxtext.read_console,
    mlperf.MARK: mlperf.read,
    f'"{maxtext.STEP_TIME_KEY}":': maxtext.read_metrics,
}


class Importer:
    """`given` holds fields of a run. They replace what a tool's output says, and fill in what a table leaves empty."""

    def __init__(self, query: Query, given: Mapping[str, Any], options: ReadOptions) -> None:
        self.notes: dict[str, None] = {}
        """What the user should know, each sentence once."""
        self._query = query
        self._given, self._options, self._deriver, self._user = given, options, Deriver(query), current_user()

    def read(self, sources: Sequence[Source]) -> list[Row]:
        rows: list[Row] = []
        logs = collections.defaultdict(list)
        for source in sources:
            notes: list[str] = []
            head = source.head()
            is_json = json_file.starts(head)
            layout = None if is_json else spreadsheet.find_header(head)
            if mark := _log_mark(source, head, is_json=is_json, layout=layout):
                logs[mark].append(source)
            elif is_json:
                rows += self._from_json(source, notes)
            elif layout:
                rows += self._from_grid(spreadsheet.read(source, layout, notes), self._options, notes)
            elif not head and len(sources) > 1 and any(f"{table.name}." in source.name for table in REGISTRIES):
                notes.append("It is empty, as the export of a table with no rows is.")
            else:
                raise source.error(
                    None,
                    f"It has no steps and no runs: it is not JSON, no line holds {' or '.join(LOG_FORMATS)}, "
                    "and none is a CSV header with names such as model and step_time.",
                )
            self._note(source, notes)
        for mark, some in logs.items():
            parsed = list(itertools.islice(LOG_FORMATS[mark](some, self._options), MAX_RUNS + 1))
            _check_count(some[0], len(parsed))
            rows += map(self._from_tool, parsed)
        return rows

    def _from_json(self, source: Source, notes: list[str]) -> list[Row]:
        rows: list[Row] = []
        exported, others = [], []
        for number, (line, document) in enumerate(json_file.objects(source), 1):
            if tool := next((each for each in JSON_FORMATS if each.recognises(document)), None):
                _check_count(source, number)
                rows.append(self._from_tool(_read_document(tool, source, line, document)))
            elif table := next((each for each in REGISTRIES if document.keys() == each.columns.keys()), None):
                rows.append(self._checked(source, line, table, document, notes))
            elif "run_id" in document and document.keys() <= RUNS.columns.keys():
                exported.append((line, document))
            else:
                others.append((line, document))
            check_size(source, len(others), 1)
        rows += self._from_records(source, exported, notes)
        if others:
            try:
                grid = Grid.of_records(source, [(line, json_file.flattened(each)) for line, each in others])
            except RecursionError:
                raise source.error(None, "It nests too deeply.") from None
            options = dataclasses.replace(self._options, decimal_mark=".")
            rows += self._from_grid(grid, options, notes)
        if not rows:
            raise source.error(None, "It holds no runs.")
        return rows

    def _from_grid(self, grid: Grid, options: ReadOptions, notes: list[str]) -> list[Row]:
        records = list(read_records(grid, options, notes))
        with grid.source.blamed(None):
            records = step_table.summed_up(records, options, notes)
        if not (rows := list(self._from_records(grid.source, records, notes, has_labels=grid.is_a_trackers))):
            raise grid.source.error(None, " ".join(["It holds no metric.", *notes[:3]]))
        return rows

    def _from_records(
        self, source: Source, records: list[Record], notes: list[str], *, has_labels: bool = False
    ) -> Iterator[Row]:
        _check_count(source, len(records))
        stored = _StoredRuns(self._query)
        seen: collections.Counter[str] = collections.Counter()
        for line, values in records:
            named = values.get("named_metrics") or {}
            if isinstance(named, dict):
                named = self._given.get("named_metrics", {}) | named
            values = {"result_success": True, **self._given, **values, "named_metrics": named}
            is_new = "run_id" not in values
            if is_new:
                # Two equal rows are two runs, and stay the same two when the file is imported again.
                seen[content := _id_from(without_labels(values) if has_labels else values)] += 1
                run_id = content if seen[content] == 1 else f"{content}-{seen[content]}"
                values = {"run_source": "import", **values, "run_id": run_id}
            run = self._checked(source, line, RUNS, values, notes)
            if is_new and run.result_success and not metrics_of(run):
                notes.append(f"Line {line} holds no metric, and is left out.")
                continue
            # An export must come back as it left.
            if is_new or "update_timestamp" not in values:
                with source.blamed(line):
                    notes += self._deriver.fill_in(run)
            if is_new and has_labels:
                run.run_id = stored.take(run) or run.run_id
            yield run

    def _from_tool(self, parsed: ParsedRun) -> Row:
        found = {name: value for name, value in parsed.values.items() if value is not None}
        values = {"result_success": True, "run_source": "import", **found, **self._given}
        values["named_metrics"] = found.get("named_metrics", {}) | self._given.get("named_metrics", {})
        values.setdefault("run_id", _id_from(parsed.fingerprint or digest(found), self._given))
        notes = parsed.notes
        for name, value in found.get("named_metrics", {}).items():
            if isinstance(value, float) and not math.isfinite(value) and not is_loss(name):
                notes.append(f"{name!r} is {values['named_metrics'].pop(name)}, and is left empty.")
        run: Run = self._checked(parsed.source, None, RUNS, values, notes)
        if (shown := found.get("hardware_num_chips")) not in (None, run.hardware_num_chips):
            notes.append(f"Its token counts suggest {shown} chips, not {run.hardware_num_chips}.")
        if parsed.tokens_per_chip_second:
            run.metrics_tokens_per_second = parsed.tokens_per_chip_second * run.hardware_num_chips
        elif (
            parsed.tokens_per_step and run.metrics_step_time and not (run.workload_gbs and run.workload_sequence_length)
        ):
            run.metrics_tokens_per_second = parsed.tokens_per_step / run.metrics_step_time
        with parsed.source.blamed(None):
            # The count of 6 FLOPs a parameter is that of a training step.
            notes += self._deriver.fill_in(run, estimate_flops=run.metrics_step_time is not None)
            run.logs_other = clean_value("logs_other", str, " ".join(notes) or None)
        self._note(parsed.source, notes)
        return run

    def _note(self, source: Source, notes: Iterable[str]) -> None:
        self.notes |= dict.fromkeys(plain(f"{source.name}: {note}") for note in notes)

    def _checked(
        self, source: Source, line: int | None, table: TableSchema, values: dict[str, Any], notes: list[str]
    ) -> Any:
        if table is RUNS and (flags := missing_flags(values)):
            what = ", ".join(flag[2:] for flag in flags)
            raise source.error(line, f"It does not give the {what}. Pass {', '.join(flags)}.")
        with source.blamed(line):
            return clean_row(table, {"update_person_ldap": self._user, **values}, notes)


class _StoredRuns:
    """The first release made a run's id of its labels too, so a tracker's run is looked for by what it holds."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self._of_model = functools.cache(self._read)

    def take(self, run: Run) -> str | None:
        """The id of a stored run that is this one. Each is given once, since two equal rows are two runs."""
        alike = self._of_model(run.model_id).get(self._key(run), [])
        for each in alike:
            fields = [name for name in differences(RUNS, each, run) if name != "run_id"]
            if not fields or only_the_peak_moved(run, fields):
                alike.remove(each)
                return each.run_id
        return None

    def _read(self, model_id: str) -> dict[str, list[Run]]:
        found: dict[str, list[Run]] = {}
        with contextlib.suppress(LedgerDownError):  # The runs are still worth keeping for later.
            for run in self._query(Run, model_id=model_id, run_source="import"):
                found.setdefault(self._key(run), []).append(run)
        return found

    @staticmethod
    def _key(run: Run) -> str:
        return digest([run.start_time, run.git_commit, without_labels(RUNS.values(run))["workload_others"]])


def _log_mark(source: Source, head: str, *, is_json: bool, layout: spreadsheet.Layout | None) -> str | None:
    """By content, since logs have any name. A table or an export may quote a log's line, so those are ruled out."""
    first = head.lstrip().partition("\n")[0]
    is_export = is_json and any(f'"{table.key}":' in first for table in (RUNS, *REGISTRIES))
    if (layout and layout.is_certain) or (is_export and maxtext.STEP_TIME_KEY not in first):
        return None
    return next((mark for _, block in source.blocks() for mark in LOG_FORMATS if mark in block), None)


def _read_document(tool: JsonFormat, source: Source, line: int, document: dict[str, Any]) -> ParsedRun:
    try:
        return tool.read(source, document)
    except InvalidRowError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise source.error(line, plain(f"It is not as its tool writes it: {cause}.")) from None


def _check_count(source: Source, runs: int) -> None:
    if runs > MAX_RUNS:
        raise source.error(None, f"It holds over {MAX_RUNS:,} runs. Split it, and import the parts.")


def _id_from(*content: object) -> str:
    """An id that depends only on what the run is, so that a repeated import adds nothing."""
    return f"run-{digest(content)[:16]}"
