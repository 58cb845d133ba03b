"""Reads runs' fields from a table of text: what each header means, and how its cells are spelt."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from tensorway.runs.identity import LABELS
from tensorway.runs.ingest import cells
from tensorway.runs.ingest.parsed import ReadOptions
from tensorway.runs.ingest.source import MAX_ROWS, MAX_VALUES, Source
from tensorway.runs.metrics import COLUMNS
from tensorway.runs.names import METRIC_PREFIX, column_called
from tensorway.runs.schema import RUNS
from tensorway.runs.secrets import names_a_credential

ABSENT = frozenset(["", "-", "--", "\u2013", "\u2014", "n/a", "#n/a", "na", "null", "none"])
UNITS_OF = {
    "metrics_mfu": cells.SHARE_UNITS,
    "metrics_step_time": cells.TIME_UNITS,
    "metrics_e2e_time": cells.TIME_UNITS,
}
_NOT_FINITE = re.compile(r"[-+]?(nan|inf(inity)?)", re.IGNORECASE)
_UNFINISHED = frozenset(["running", "pending", "queued", "scheduled", "preempting"])
_UNIT_IN_HEADER = re.compile(rf"(.*?)(?:[\s_]+|\s*[(\[]|(?=%))({'|'.join(cells.UNITS)})[)\]]?", re.IGNORECASE)
_CLOCK = re.compile(r"\d{1,2}:\d\d.*|")
# A Unix time from 2014 to 2039, in seconds or a finer unit; or a date with no separators.
_STAMP = re.compile(r"(1[4-9]|2[01])\d{8}(\d{3}){0,3}([.,]\d*)?|20[1-3]\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?")

Record = tuple[int, dict[str, Any]]
"""A row's line, and its fields."""


@dataclass
class Grid:
    source: Source
    header_line: int
    header: list[str]
    rows: list[tuple[int, list[str]]]
    may_have_decimal_commas: bool = False
    is_json: bool = False

    def __post_init__(self) -> None:
        check_size(self.source, len(self.rows), len(self.header))
        for _, row in self.rows:
            row += [""] * (len(self.header) - len(row))

    @classmethod
    def of_records(cls, source: Source, records: Sequence[Record]) -> "Grid":
        header = list(dict.fromkeys(name for _, record in records for name in record))
        check_size(source, len(records), len(header))
        rows = [(line, [_as_cell(record.get(name)) for name in header]) for line, record in records]
        return cls(source, rows[0][0], header, rows, is_json=True)

    @property
    def is_a_trackers(self) -> bool:
        """Whether it has the columns of Weights & Biases' table of runs."""
        return "Name" in self.header and ("Tags" in self.header or "Created" in self.header)


@dataclass
class _Column:
    index: int
    header: str
    field: str | None
    kind: type
    unit: str | None = None
    mark: str | None = None
    day_first: bool | None = None
    day_counts: bool = False


def field_of(header: str) -> tuple[str | None, str | None]:
    """The run's field that a header names, and the unit that it gives."""
    if header.startswith(METRIC_PREFIX):
        return None, None
    match = _UNIT_IN_HEADER.fullmatch(header[:200])
    if match and (unit := match[2].lower()) in UNITS_OF.get(field := column_called(match[1]) or "", ()):
        return field, unit
    return column_called(header), None


def read_records(grid: Grid, options: ReadOptions, notes: list[str]) -> Iterator[Record]:
    """Other columns become named metrics if they are numeric, and else go into workload_others.

    A named metric may still be NaN, since in a table of steps that can show that the run diverged.
    """
    _leave_out_unfinished(grid, notes)
    _join_date_and_time(grid)
    columns = _columns(grid)
    _settle_spellings(columns, grid, options)
    for line, row in grid.rows:
        values: dict[str, Any] = {}
        named, others = {}, {}
        for column in columns:
            cell = row[column.index]
            if column.kind is not str and _NOT_FINITE.fullmatch(cell):
                notes.append(f"{column.header!r} is {cell} on line {line}, and is left empty.")
                if not column.field:
                    named[column.header.removeprefix(METRIC_PREFIX)] = float(cell)
                continue
            try:
                value = _read_cell(column, cell)
            except cells.CellError as problem:
                raise grid.source.error(line, f"{column.header!r} is {cell[:60]!r}, {problem}") from None
            if value is None:
                continue
            if column.field:
                values[column.field] = value
            elif column.kind is float:
                named[column.header.removeprefix(METRIC_PREFIX)] = value
            else:
                others[column.header] = value
        if named:
            values["named_metrics"] = values.get("named_metrics", {}) | named
        if others:
            own = {"workload_others": values["workload_others"]} if "workload_others" in values else {}
            values["workload_others"] = json.dumps(own | others, sort_keys=True, ensure_ascii=False)
        yield line, values


def check_size(source: Source, rows: int, columns: int) -> None:
    """Short rows are filled up, so a small file can make a large table."""
    if rows > MAX_ROWS or rows * columns > MAX_VALUES:
        limits = f"{MAX_ROWS:,} rows and {MAX_VALUES:,} values"
        raise source.error(None, f"It has {rows:,} rows of {columns:,}, and a table may have {limits}. Split it.")


def _as_cell(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _leave_out_unfinished(grid: Grid, notes: list[str]) -> None:
    for index in [at for at, name in enumerate(grid.header) if field_of(name)[0] == "result_success"]:
        left = {line: row[index].lower() for line, row in grid.rows if row[index].lower() in _UNFINISHED}
        notes += [f"The run on line {line} is still {state}, and is left out." for line, state in left.items()]
        grid.rows = [(line, row) for line, row in grid.rows if row[index].lower() not in _UNFINISHED]
    if not grid.rows:
        raise grid.source.error(None, "None of its runs has ended yet.")


def _join_date_and_time(grid: Grid) -> None:
    names = [name.lower() for name in grid.header]
    if {"date", "time"}.issubset(names):
        date, clock = names.index("date"), names.index("time")
        if all(_CLOCK.fullmatch(row[clock]) for _, row in grid.rows):
            for _, row in grid.rows:
                row[date], row[clock] = f"{row[date]} {row[clock]}".strip(), ""


def _columns(grid: Grid) -> list[_Column]:
    columns: dict[str, _Column] = {}
    for index, name in enumerate(grid.header):
        if not any(row[index] for _, row in grid.rows):
            continue
        field, unit = field_of(name)
        if re.fullmatch(r"(?i)[\W_]*time[\W_]*", name) and _holds_durations(grid, index):
            field = None
        if field:
            kind = RUNS.columns[field]
        elif name in LABELS and grid.is_a_trackers:
            kind = str
        elif names_a_credential(name):
            # Either kind is redacted later. An error about a stray cell would show it.
            kind = float if all(re.fullmatch(r"[0-9]{0,30}", row[index]) for _, row in grid.rows) else str
        else:
            filled = (row[index] for _, row in grid.rows if row[index].lower() not in ABSENT)
            numeric = [cells.is_number(cell) or bool(_NOT_FINITE.fullmatch(cell)) for cell in filled]
            # One stray cell in a column of numbers is an error, not a reason to keep them all as text.
            kind = float if name.startswith(METRIC_PREFIX) or 2 * sum(numeric) > len(numeric) else str
            unit = match[2].lower() if (match := _UNIT_IN_HEADER.fullmatch(name[:200])) else None
        if other := columns.get(field or name):
            meaning = f"both mean {field}" if field else "have one name"
            problem = f"The columns {other.header!r} and {name!r} {meaning}. Rename or remove one."
            raise grid.source.error(grid.header_line, problem)
        columns[field or name] = _Column(index, name, field, kind, unit)
    if not any(
        each.field in (*COLUMNS.values(), "named_metrics", "run_id") or each.kind is float for each in columns.values()
    ):
        problem = "No column holds a metric. Name one step_time, mfu or tokens_per_second."
        raise grid.source.error(grid.header_line, problem)
    return list(columns.values())


def _holds_durations(grid: Grid, index: int) -> bool:
    """A column called `time` may say when a run was, or how long it took."""
    filled = [row[index] for _, row in grid.rows if row[index].lower() not in ABSENT]
    numbers = [cell for cell in filled if cells.is_number(cell) and not _STAMP.fullmatch(cell)]
    if grid.is_json or not numbers or not all(map(cells.DAY_COUNT.fullmatch, numbers)):
        return bool(numbers)
    if numbers == filled:
        problem = f"{grid.header[index]!r} could be durations or a spreadsheet's dates. Rename it duration or date."
        raise grid.source.error(grid.header_line, problem)
    return False


def _settle_spellings(columns: list[_Column], grid: Grid, options: ReadOptions) -> None:
    """An option decides; failing that the column's other cells, and then the whole file's."""
    rows = [row for _, row in grid.rows]
    numeric = [column for column in columns if column.kind in (int, float)]
    shown = [cells.decimal_marks({row[column.index] for row in rows}) for column in numeric]
    in_file = set().union(*shown)
    for column, in_column in zip(numeric, shown, strict=True):
        marks = in_column or in_file
        # Between commas or tabs, with no decimal comma in sight, 5.668 is what any program means by it.
        if not marks and not grid.may_have_decimal_commas and not any("," in row[column.index] for row in rows):
            marks = {"."} if column.kind is float else set()
        column.mark = options.decimal_mark or (min(marks) if len(marks) == 1 else None)
    times, day_first = [column for column in columns if column.kind is datetime], options.day_first
    if day_first is None:
        day_first = cells.day_comes_first(row[column.index] for column in times for row in rows)
    for column in times:
        column.day_first, column.day_counts = day_first, not grid.is_json


def _read_cell(column: _Column, cell: str) -> Any:
    if column.kind is str:
        return cell or None
    if cell.lower() in ABSENT:
        return None
    if column.kind is datetime:
        return cells.read_time(cell, column.day_first, day_counts=column.day_counts)
    if column.kind is dict:
        try:
            return dict(json.loads(cell))
        except (ValueError, TypeError, RecursionError):
            raise cells.CellError("which is not a JSON object.") from None
    if column.kind is bool:
        return cell
    number, unit = cells.read_number(cell, column.mark, whole=column.kind is int)
    if unit := unit or column.unit:
        if column.field and unit not in UNITS_OF.get(column.field, ()):
            raise cells.CellError(f"but that column cannot be in {unit}.")
        number *= Decimal(cells.UNITS[unit])
    # A named metric stays in the unit that its name gives.
    if column.unit and not column.field:
        number /= Decimal(cells.UNITS[column.unit])
    return int(number) if column.kind is int and number == number.to_integral_value() else float(number)
