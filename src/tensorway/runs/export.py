"""Writes rows as CSV or JSON lines, which `import` reads back."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, TextIO

from tensorway.runs.schema import Row, Table

METRIC_PREFIX = "metric:"
# A spreadsheet would run such a cell. Leading apostrophes count, so that taking one off always restores the text.
FORMULA = re.compile(r"'*(?:\s*[=+@-]|[\t\r])")


def as_dict(table: Table, row: Row) -> dict[str, Any]:
    values = table.values(row)
    return {name: value.isoformat() if isinstance(value, datetime) else value for name, value in values.items()}


def write_json_lines(file: TextIO, table: Table, rows: Iterable[Row]) -> None:
    for row in rows:
        print(json.dumps(as_dict(table, row)), file=file)


def write_csv(file: TextIO, table: Table, rows: Iterable[Row], named_metrics: Sequence[str]) -> None:
    """Each of the `named_metrics` gets a column."""
    columns = [name for name in table.columns if name != "named_metrics"]
    writer = csv.writer(file)
    writer.writerow([*columns, *(METRIC_PREFIX + name for name in named_metrics)])
    for row in rows:
        values = as_dict(table, row)
        named = values.get("named_metrics") or {}
        writer.writerow([*(_cell(values[name]) for name in columns), *map(named.get, named_metrics)])


def _cell(value: object) -> object:
    if isinstance(value, dict):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value
