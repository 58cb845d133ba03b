"""The ledger's queries, for one place. Rows arrive here already cleaned."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from tensorway.errors import UsageError
from tensorway.runs import metrics
from tensorway.runs.db import outbox
from tensorway.runs.db.database import Connection, Database, restored
from tensorway.runs.errors import InvalidRowError
from tensorway.runs.identity import differences, only_the_peak_moved
from tensorway.runs.schema import (
    REAL,
    REGISTRIES,
    RUNS,
    SERIES_FIELDS,
    TABLES,
    TEST,
    Place,
    Row,
    Run,
    TableSchema,
    series_of,
    table_of,
    time_of,
)
from tensorway.runs.unknown import unknown_ids

T = TypeVar("T")

BATCH_ROWS = 500
PAGE_ROWS = 2000
# All that lists, comparisons and charts need. A whole run may carry megabytes of environment.
BRIEF = (
    *("run_id", "result_success", "experiment_id", "git_commit", "named_metrics", "excluded", "accepted"),
    *("metrics_num_steps", "result_error"),
    *("start_time", "end_time", "update_timestamp", *SERIES_FIELDS, *metrics.COLUMNS.values()),
)
# Conditions in a `where` that are not a column's value.
_CONDITIONS = {"since": "ran_at >= ?", "same_benchmark": "coalesce(benchmark_type, '') = ?"}


def batches(items: Iterable[T], size: int = BATCH_ROWS) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


class Queries:
    """`addressed` says that the caller named the place, and did not get it by default."""

    def __init__(self, database: Database, place: Place, *, addressed: bool = False) -> None:
        self.database = database
        self.place = place
        self.addressed = addressed
        self.name = database.name + ("" if place == REAL else " (test runs)" if place == TEST else f" ({place})")

    def add(self, rows: Sequence[Row], *, for_bigquery: bool = True) -> int:
        """Stores all the rows or none, and returns how many were new or changed."""
        by_table: dict[TableSchema, list[Row]] = {table: [] for table in TABLES.values()}
        for row in rows:
            by_table[table_of(type(row))].append(row)
        added = 0
        with self.database.writing() as connection:
            for table, some in by_table.items():
                if table is RUNS:
                    self._check_ids(connection, some)
                for batch in batches(some):
                    ids = self._add(connection, table, batch)
                    added += len(ids)
                    if ids and for_bigquery:
                        outbox.queue(connection, self.place, table, ids, addressed=self.addressed)
        return added

    def get(self, table: TableSchema, ids: Collection[str]) -> dict[str, Any]:
        with self.database.reading() as connection:
            return self._get(connection, table, ids)

    def select(self, table: TableSchema, where: Mapping[str, object], columns: Sequence[str] = ()) -> Iterator[Any]:
        """Yields rows oldest first, a page at a time: a slow reader must not hold SQLite's lock against writers."""
        order = ("ran_at", "seq") if table is RUNS else ("seq",)
        names, keys = columns or list(table.columns), ", ".join(order)
        sql, parameters = self._select(table, (*names, *order), where)
        last: Sequence[object] = ()
        while True:
            after = f"AND ({keys}) > ({_marks(last)})" if last else ""
            with self.database.reading() as connection:
                found = connection.execute(f"{sql} {after} ORDER BY {keys} LIMIT {PAGE_ROWS}", [*parameters, *last])
            yield from (_row(table, names, cells) for cells in found)
            if len(found) < PAGE_ROWS:
                return
            last = found[-1][len(names) :]

    def newest(self, where: Mapping[str, object], limit: int, *, before: Sequence[object] = ()) -> list[Run]:
        sql, parameters = self._select(RUNS, BRIEF, where)
        sql += " AND (ran_at, seq) < (?, ?)" if before else ""
        with self.database.reading() as connection:
            found = connection.execute(f"{sql} ORDER BY ran_at DESC, seq DESC LIMIT ?", [*parameters, *before, limit])
        return [_row(RUNS, BRIEF, cells) for cells in found]

    def earlier(self, run: Run, limit: int) -> list[Run]:
        """The runs that `run` is compared with, oldest first."""
        with self.database.reading() as connection:
            [position] = connection.execute(*self._select(RUNS, ("ran_at", "seq"), {"run_id": run.run_id}))
        where = {"series": _series_key(series_of(run)), "same_benchmark": run.benchmark_type or ""}
        return self.newest({**where, "result_success": True, "excluded": None}, limit, before=position)[::-1]

    def find(self, run_id: str) -> Run:
        """The run with this id, or the only one whose id starts so."""
        if not (found := self.get(RUNS, [run_id])) and run_id:
            sql, parameters = self._select(RUNS, ["run_id"], {})
            sql += f" AND substr(run_id, 1, {len(run_id)}) = ? LIMIT 2"
            with self.database.reading() as connection:
                ids = [each for (each,) in connection.execute(sql, [*parameters, run_id])]
            if len(ids) > 1:
                raise UsageError(f"{run_id!r} starts both {ids[0]!r} and {ids[1]!r}. Give more of the id.")
            found = self.get(RUNS, ids)
        if not found:
            hint = "" if self.place == TEST else " Test runs need --test."
            raise UsageError(f"{self.database.name} has no run {run_id!r}. See: tensorway runs list.{hint}")
        run: Run = found.popitem()[1]
        return run

    def mark(self, run_id: str, column: Literal["excluded", "accepted"], reason: str | None) -> None:
        with self.database.writing() as connection:
            self._update(connection, RUNS, run_id, {column: reason})

    def _select(
        self, table: TableSchema, columns: Iterable[str], where: Mapping[str, object]
    ) -> tuple[str, list[object]]:
        """Names go into the statement, so they come from the schema and never from a user."""
        where = {**self.place._asdict(), **where}
        conditions = (
            f"{name} IS NULL" if value is None else _CONDITIONS.get(name, f"{name} = ?")
            for name, value in where.items()
        )
        sql = f"SELECT {', '.join(columns)} FROM {table.name} WHERE {' AND '.join(conditions)}"
        return sql, [value for value in where.values() if value is not None]

    def _get(self, connection: Connection, table: TableSchema, ids: Collection[str]) -> dict[str, Any]:
        # The place is tested here: in SQL it would tempt the planner to walk the whole place by another index.
        sql = f"SELECT project, dataset, {', '.join(table.columns)} FROM {table.name} WHERE {table.key}"
        found = (cells for some in batches(ids) for cells in connection.execute(f"{sql} IN ({_marks(some)})", some))
        return {cells[2]: _row(table, table.columns, cells[2:]) for cells in found if cells[:2] == self.place}

    def _add(self, connection: Connection, table: TableSchema, rows: Sequence[Row]) -> list[str]:
        known = self._get(connection, table, {table.id_of(row) for row in rows})
        new: dict[str, Row] = {}
        changed: dict[str, Row] = {}
        for row in rows:
            key = table.id_of(row)
            if key not in known:
                known[key] = new[key] = row
            elif fields := differences(table, known[key], row):
                if isinstance(row, Run) and only_the_peak_moved(row, fields):
                    if known[key].metrics_mfu is not None or row.metrics_mfu is None:
                        continue
                    row = dataclasses.replace(known[key], metrics_mfu=row.metrics_mfu, logs_other=row.logs_other)
                elif table is RUNS:
                    raise InvalidRowError(
                        f"The id {key!r} belongs to a run that differs in {', '.join(fields)}. Nothing was stored. "
                        "Give this run an id of its own."
                    )
                known[key] = changed[key] = row
        if new:
            self._insert(connection, table, list(new.values()))
        for key, row in changed.items():
            self._update(connection, table, key, table.values(row))
        return list(new | changed)

    def _insert(self, connection: Connection, table: TableSchema, rows: Sequence[Any]) -> None:
        """Leaves out the columns that no row fills, which are most."""
        columns = zip(table.columns, zip(*map(table.cells, rows), strict=True), strict=True)
        used: dict[str, Sequence[Any]] = {name: cells for name, cells in columns if cells.count(None) < len(rows)}
        used |= {name: [part] * len(rows) for name, part in self.place._asdict().items()}
        if table is RUNS:
            used |= {"series": [_series_key(series_of(run)) for run in rows], "ran_at": list(map(time_of, rows))}
        sql = f"INSERT INTO {table.name} ({', '.join(used)}) VALUES ({_marks(used)})"
        connection.execute_many(sql, zip(*used.values(), strict=True))

    def _update(self, connection: Connection, table: TableSchema, key: str, values: Mapping[str, object]) -> None:
        changes = ", ".join(f"{name} = ?" for name in values)
        sql = f"UPDATE {table.name} SET {changes} WHERE {table.key} = ? AND project = ? AND dataset = ?"
        connection.execute(sql, [*values.values(), key, *self.place])

    def _check_ids(self, connection: Connection, rows: Sequence[Row]) -> None:
        # Callers with a dataset of their own for runs still look their ids up in the real one.
        places = [self] if self.place in (REAL, TEST) else [self, Queries(self.database, REAL)]
        unknown = {}
        for table in REGISTRIES:
            if wanted := {getattr(row, table.key) for row in rows} - {None, ""}:
                queries = [each._select(table, [table.key], {}) for each in places]
                registered = {each for query in queries for (each,) in connection.execute(*query)}
                if missing := wanted - registered:
                    unknown[table] = sorted(missing), registered
        if unknown:
            raise unknown_ids(unknown, self.place, self.name)


def _marks(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))


def _row(table: TableSchema, names: Iterable[str], cells: Sequence[Any]) -> Any:
    pairs = zip(names, cells, strict=False)
    return table.make({name: cell if cell is None else restored(cell, table.columns[name]) for name, cell in pairs})


@functools.lru_cache(maxsize=1024)
def _series_key(series: tuple[object, ...]) -> str:
    """Ledgers hold these hashes, so the last field, `benchmark_type`, is compared beside them."""
    return hashlib.blake2b(json.dumps(series[:-1]).encode(), digest_size=8).hexdigest()
