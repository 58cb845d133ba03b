"""Writes rows as CSV or JSON lines, which `import` reads back."""

import csv
import json
from collections.abc import Iterable, Sequence
from typing import TextIO

from tensorway.runs.names import METRIC_PREFIX
from tensorway.runs.schema import Row, TableSchema
from tensorway.runs.text import escape_formulas


def write_json_lines(file: TextIO, table: TableSchema, rows: Iterable[Row]) -> None:
    for row in rows:
        print(json.dumps(table.as_dict(row)), file=file)


def write_csv(file: TextIO, table: TableSchema, rows: Iterable[Row], named_metrics: Sequence[str]) -> None:
    """Each of the `named_metrics` gets a column."""
    columns = [name for name in table.columns if name != "named_metrics"]
    writer = csv.writer(file)
    writer.writerow([*columns, *(escape_formulas(METRIC_PREFIX + name) for name in named_metrics)])
    for row in rows:
        values = table.as_dict(row)
        named = values.get("named_metrics") or {}
        writer.writerow([*(_cell(values[name]) for name in columns), *map(named.get, named_metrics)])


def _cell(value: object) -> object:
    value = json.dumps(value) if isinstance(value, dict) else value
    return escape_formulas(value) if isinstance(value, str) else value
