"""Reads runs from CSV, as people and spreadsheets save it."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from tensorway.runs.clean import MAX_TEXT_CHARACTERS
from tensorway.runs.export import FORMULA, METRIC_PREFIX
from tensorway.runs.importers import cells
from tensorway.runs.importers.files import Source
from tensorway.runs.metrics import COLUMNS
from tensorway.runs.names import column_called
from tensorway.runs.schema import RUNS

MAX_TITLE_LINES = 50
_ABSENT = frozenset(["", "-", "--", "\u2013", "\u2014", "n/a", "#n/a", "na", "null", "none"])
_UNIT_IN_HEADER = re.compile(rf"(.*?)(?:[\s_]+|\s*[(\[]|(?=%))({'|'.join(cells.UNITS)})[)\]]?", re.IGNORECASE)
_UNITS_OF = {
    "metrics_mfu": cells.SHARE_UNITS,
    "metrics_step_time": cells.TIME_UNITS,
    "metrics_e2e_time": cells.TIME_UNITS,
}
# No decoding gives this character. Read after the last line, it lands in a cell only if a quote is still open.
_END = "\ud800"
_SUMMARY = re.compile(r"(grand )?(totals?|sum|average|avg|mean|median):?", re.IGNORECASE)
_RULE = re.compile(r"```\w*|[-:= ]{3,}")  # Markdown's fence, or the line under a header.
_CLOCK = re.compile(r"\d{1,2}:\d\d.*|")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    title_lines: int
    is_certain: bool
    """The header names a metric, as a log's line that happens to hold "time" and a comma does not."""


@dataclass
class _Column:
    index: int
    header: str
    field: str | None
    kind: type
    unit: str | None = None
    mark: str | None = None
    day_first: bool | None = None


def find_header(source: Source) -> Layout | None:
    """The line near the top, and the delimiter, that give the most names of columns."""
    best, most = None, 0
    for number, line in itertools.islice(source.lines(), MAX_TITLE_LINES):
        for delimiter in ",;\t|":
            names = next(csv.reader([line[:65536].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
            known = {_field_of(name.strip())[0] for name in names} - {None}
            if len(known) > most and len(names) > 1:
                best, most = Layout(delimiter, number - 1, not known.isdisjoint(COLUMNS.values())), len(known)
        # One column, which its file's other lines or a wider header may yet show to be a title or a log's line.
        if best is None and _field_of(line.strip().strip('"'))[0] in COLUMNS.values():
            best = Layout("\t", number - 1, is_certain=False)
    return best


def read_csv(
    source: Source, layout: Layout, notes: list[str], *, mark: str | None, day_first: bool | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row's line and fields. Other columns become named metrics if numeric, and else workload_others."""
    (header_line, header), *rows = _read_rows(source, layout)
    names = [name.lower() for name in header]
    rows = [(line, row) for line, row in rows if [cell.lower() for cell in row] != names]
    if not header[0] and rows and all(row[0].isdecimal() for _, row in rows):  # pandas and R number their rows.
        for _, row in rows:
            row[0] = ""
    if len(rows) > 1 and _holds_units(header, rows[0][1]):
        header = _with_units(source, header, *rows.pop(0))
    while rows and _SUMMARY.fullmatch(next(filter(None, rows[-1][1]), "")):
        notes.append(f"Line {rows.pop()[0]} sums up the others, and is left out.")
    if not rows:
        raise source.error(header_line, "There are no runs under the header.")
    for line, row in rows:
        if extra := [cell for index, cell in enumerate(row) if cell and not "".join(header[index : index + 1])]:
            problem = (
                f"{extra[0][:40]!r} has no header. Give its column one, or quote cells that hold {layout.delimiter!r}."
            )
            raise source.error(line, problem)
        row += [""] * (len(header) - len(row))

    if {"date", "time"}.issubset(names):
        date, clock = names.index("date"), names.index("time")
        if all(_CLOCK.fullmatch(row[clock]) for _, row in rows):
            for _, row in rows:
                row[date], row[clock] = f"{row[date]} {row[clock]}".strip(), ""
    columns = _columns(source, header_line, header, [row for _, row in rows])
    _settle_spellings(columns, [row for _, row in rows], layout, mark, day_first)
    for line, row in rows:
        values: dict[str, Any] = {}
        named, others = {}, {}
        for column in columns:
            try:
                value = _read_cell(column, row[column.index])
            except cells.CellError as problem:
                raise source.error(line, f"{column.header!r} is {row[column.index][:60]!r}, {problem}") from None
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


def _read_rows(source: Source, layout: Layout) -> list[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_TEXT_CHARACTERS))
    rows, line = [], layout.title_lines + 1
    with contextlib.closing(source.rows()) as file:
        lines = itertools.chain(itertools.islice(file, layout.title_lines, None), ["\n", _END])
        reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True)
        try:
            for row in reader:
                text = "".join(row)
                if text.endswith(_END) and row != [_END]:
                    raise source.error(line, "A quote opens here and never closes.")
                if _STRAY_BYTE.search(text):
                    raise source.error(line, "It is not UTF-8. Name its encoding, as in --encoding cp1252.")
                row = [cell.strip().lstrip("\ufeff") for cell in row]
                is_remark = any(row) and (_RULE.fullmatch(text) or (row[0].startswith("#") and not any(row[1:])))
                if text.strip(f"{_END}\0\x1a") and any(row) and not is_remark:
                    rows.append((line, row))
                line = layout.title_lines + reader.line_num + 1
        except csv.Error as error:
            raise source.error(line, f"It is not CSV ({error}).") from None
    return rows


def _field_of(header: str) -> tuple[str | None, str | None]:
    """The run's field that a header names, and the unit that it gives."""
    if header.startswith(METRIC_PREFIX):
        return None, None
    match = _UNIT_IN_HEADER.fullmatch(header[:200])
    if match and match[2].lower() in _UNITS_OF.get(field := column_called(match[1]) or "", ()):
        return field, match[2].lower()
    return column_called(header), None


def _holds_units(header: list[str], row: list[str]) -> bool:
    """A row under the header that has no figure, but has words where a metric's figures belong."""
    metrics = (cell for name, cell in zip(header, row, strict=False) if _field_of(name)[0] in COLUMNS.values())
    return not re.search(r"\d", "".join(row)) and any(cell.lower() not in _ABSENT for cell in metrics)


def _with_units(source: Source, header: list[str], line: int, units: list[str]) -> list[str]:
    header = header.copy()
    for index, (name, cell) in enumerate(zip(header, units, strict=False)):
        field, unit = _field_of(name)[0], cell.strip("()[] ").lower()
        if field not in COLUMNS.values() or unit in _ABSENT or column_called(unit) == field:
            continue
        if unit not in _UNITS_OF.get(field or "", ()):
            raise source.error(line, f"{name!r} is {cell[:60]!r}, which is neither a number nor a unit of that column.")
        if not _field_of(name)[1]:
            header[index] = f"{name} ({unit})"
    return header


def _columns(source: Source, line: int, header: list[str], rows: list[list[str]]) -> list[_Column]:
    columns: dict[str, _Column] = {}
    for index, name in enumerate(header):
        if not any(row[index] for row in rows):
            continue
        field, unit = _field_of(name)
        if field:
            kind = RUNS.columns[field]
        else:
            filled = (row[index] for row in rows if row[index].lower() not in _ABSENT)
            numeric = [cells.is_number(cell) for cell in filled]
            # One stray cell in a column of numbers is an error, not a reason to keep them all as text.
            kind = float if name.startswith(METRIC_PREFIX) or 2 * sum(numeric) > len(numeric) else str
        if other := columns.get(field or name):
            meaning = f"both mean {field}" if field else "have one name"
            raise source.error(line, f"The columns {other.header!r} and {name!r} {meaning}. Rename or remove one.")
        columns[field or name] = _Column(index, name, field, kind, unit)
    if not any(
        each.field in (*COLUMNS.values(), "named_metrics", "run_id") or each.kind is float for each in columns.values()
    ):
        raise source.error(line, "No column holds a metric. Name one step_time, mfu or tokens_per_second.")
    return list(columns.values())


def _settle_spellings(
    columns: list[_Column], rows: list[list[str]], layout: Layout, mark: str | None, day_first: bool | None
) -> None:
    """An option decides; failing that the column's other cells, and then the whole file's."""
    numeric = [column for column in columns if column.kind in (int, float)]
    shown = [cells.decimal_marks({row[column.index] for row in rows}) for column in numeric]
    in_file = set().union(*shown)
    for column, in_column in zip(numeric, shown, strict=True):
        marks = in_column or in_file
        # Between commas or tabs, with no decimal comma in sight, 5.668 is what any program means by it.
        if not marks and layout.delimiter != ";" and not any("," in row[column.index] for row in rows):
            marks = {"."} if column.kind is float else set()
        column.mark = mark or (min(marks) if len(marks) == 1 else None)
    times = [column for column in columns if column.kind is datetime]
    if day_first is None:
        day_first = cells.day_comes_first(row[column.index] for column in times for row in rows)
    for column in times:
        column.day_first = day_first


def _read_cell(column: _Column, cell: str) -> Any:
    if column.kind is str:
        return (cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell) or None
    if cell.lower() in _ABSENT:
        return None
    if column.kind is datetime:
        return cells.read_time(cell, column.day_first)
    if column.kind is dict:
        try:
            return dict(json.loads(cell))
        except (ValueError, TypeError, RecursionError):
            raise cells.CellError("which is not a JSON object.") from None
    if column.kind is bool:
        return cell
    number, unit = cells.read_number(cell, column.mark, whole=column.kind is int)
    if unit := unit or column.unit:
        if column.field and unit not in _UNITS_OF.get(column.field, ()):
            raise cells.CellError(f"but that column cannot be in {unit}.")
        number *= Decimal(cells.UNITS[unit])
    return int(number) if column.kind is int and number == number.to_integral_value() else float(number)
