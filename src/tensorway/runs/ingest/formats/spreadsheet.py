"""CSV, as people, spreadsheets and experiment trackers save it."""

import csv
import io
import itertools
import re
from dataclasses import dataclass

from tensorway.runs.ingest.cells import UNITS
from tensorway.runs.ingest.clean import MAX_TEXT_CHARACTERS
from tensorway.runs.ingest.source import Source
from tensorway.runs.ingest.table import ABSENT, UNITS_OF, Grid, field_of
from tensorway.runs.metrics import COLUMNS, direction
from tensorway.runs.names import column_called
from tensorway.runs.text import unescape_formulas

MAX_TITLE_LINES = 50
# No decoding gives this character. Read after the last line, it lands in a cell only if a quote is still open.
_END = "\ud800"
_SUMMARY = re.compile(r"(grand )?(totals?|sum|average|avg|mean|median):?", re.IGNORECASE)
_RULE = re.compile(r"```\w*|[-:= ]{3,}")  # Markdown's fence, or the line under a header.


@dataclass(frozen=True)
class Layout:
    delimiter: str
    title_lines: int
    is_certain: bool
    """The header names a metric, as a log's line that happens to hold "time" and a comma does not."""


def find_header(head: str) -> Layout | None:
    """The line near the top, and the delimiter, that give the most names of columns."""
    best, most = None, (0, 0)
    for number, line in enumerate(itertools.islice(io.StringIO(head), MAX_TITLE_LINES)):
        for delimiter in ",;\t|":
            names = next(csv.reader([line[:65536].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
            known = {field_of(name.strip())[0] for name in names} - {None}
            found = len(known), sum(bool(direction(name)) for name in names[:100] if len(name) < 64 and ":" not in name)
            if found > most and len(names) > 1:
                best, most = Layout(delimiter, number, not known.isdisjoint(COLUMNS.values())), found
        # One column, which its file's other lines or a wider header may yet show to be a title or a log's line.
        if best is None and field_of(line.strip().strip('"'))[0] in COLUMNS.values():
            best = Layout("\t", number, is_certain=False)
    return best


def read(source: Source, layout: Layout, notes: list[str]) -> Grid:
    source.check_size(layout.delimiter, has_rows=True)
    (header_line, header), *rows = _read_rows(source, layout) or [(1, [""])]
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
    return Grid(source, header_line, header, rows, may_have_decimal_commas=layout.delimiter == ";")


def _read_rows(source: Source, layout: Layout) -> list[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_TEXT_CHARACTERS))
    rows, line = [], layout.title_lines + 1
    lines = itertools.chain(itertools.islice(source.rows(), layout.title_lines, None), ["\n", _END])
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True)
    try:
        for row in reader:
            text = "".join(row)
            if text.endswith(_END) and row != [_END]:
                raise source.error(line, "A quote opens here and never closes.")
            row = [unescape_formulas(cell.strip()) for cell in row]
            is_remark = any(row) and (_RULE.fullmatch(text) or (row[0].startswith("#") and not any(row[1:])))
            if text.strip(f"{_END}\0\x1a") and any(row) and not is_remark:
                rows.append((line, row))
            line = layout.title_lines + reader.line_num + 1
    except csv.Error as error:
        raise source.error(line, f"It is not CSV ({error}).") from None
    return rows


def _holds_units(header: list[str], row: list[str]) -> bool:
    """A row under the header that has no figure, but has words where a metric's figures belong."""
    cells = (cell for name, cell in zip(header, row, strict=False) if field_of(name)[0] in COLUMNS.values())
    has_words = any(cell.lower() not in {*ABSENT, "nan"} for cell in cells)
    return not re.search(r"\d", "".join(row)) and (has_words or any(cell.strip("()[]") in UNITS for cell in row))


def _with_units(source: Source, header: list[str], line: int, units: list[str]) -> list[str]:
    header = header.copy()
    for index, (name, cell) in enumerate(zip(header, units, strict=False)):
        field, unit = field_of(name)[0], cell.strip("()[] ").lower()
        if field not in COLUMNS.values() or unit in ABSENT or column_called(unit) == field:
            continue
        if unit not in UNITS_OF.get(field or "", ()):
            raise source.error(line, f"{name!r} is {cell[:60]!r}, which is neither a number nor a unit of that column.")
        if not field_of(name)[1]:
            header[index] = f"{name} ({unit})"
    return header
