"""The ledger's queries, for one place. Rows arrive here already cleaned."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

import sqlalchemy as sa

from tensorway.errors import UsageError
from tensorway.runs import metrics
from tensorway.runs.database import Database
from tensorway.runs.errors import InvalidRowError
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
    Table,
    series_of,
    table_of,
    time_of,
)
from tensorway.runs.tables import SQL, outbox, runs
from tensorway.runs.unknown import unknown_ids

T = TypeVar("T")

BATCH_ROWS = 500
# All that lists, comparisons and charts need. A whole run may carry megabytes of environment.
BRIEF = (
    *("run_id", "result_success", "experiment_id", "git_commit", "named_metrics", "excluded"),
    *("start_time", "end_time", "update_timestamp", *SERIES_FIELDS, *metrics.COLUMNS.values()),
)
# A retry from another process, or of a run that has been excluded since, is still the same run.
_MAY_DIFFER = {"update_timestamp", "update_person_ldap"}
_MAY_DIFFER_IN_A_RUN = {*_MAY_DIFFER, "configs_env", "git_commit", "excluded"}


def batches(items: Iterable[T], size: int = BATCH_ROWS) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


class Store:
    def __init__(self, database: Database, place: Place) -> None:
        self.database = database
        self.place = place
        self.name = database.name + ("" if place == REAL else " (test runs)" if place == TEST else f" ({place})")

    def add(self, rows: Sequence[Row], *, for_bigquery: bool = True) -> int:
        """Stores all the rows or none, and returns how many were new or changed."""
        by_table: dict[Table, list[Row]] = {table: [] for table in TABLES.values()}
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
                        self._queue(connection, table, ids)
        return added

    def get(self, table: Table, ids: Collection[str]) -> dict[str, Any]:
        with self.database.reading() as connection:
            return self._get(connection, table, ids)

    def select(self, table: Table, where: Mapping[str, object], columns: Sequence[str] = ()) -> Iterator[Any]:
        """Yields rows oldest first, a page at a time: a slow reader must not hold SQLite's lock against writers."""
        sql = SQL[table]
        order = (sql.c.ran_at, sql.c.seq) if table is RUNS else (sql.c.seq,)
        names = columns or list(table.columns)
        query = self._query(table, names, where).add_columns(*order).order_by(*order).limit(4 * BATCH_ROWS)
        page = query
        while True:
            with self.database.reading() as connection:
                found = connection.execute(page).all()
            yield from (table.make(dict(zip(names, row, strict=False))) for row in found)
            if len(found) < 4 * BATCH_ROWS:
                return
            page = query.where(sa.tuple_(*order) > tuple(found[-1][len(names) :]))

    def newest(self, where: Mapping[str, object], limit: int, *conditions: sa.ColumnElement[bool]) -> list[Run]:
        query = self._query(RUNS, BRIEF, where).where(*conditions).order_by(runs.c.ran_at.desc(), runs.c.seq.desc())
        with self.database.reading() as connection:
            return [RUNS.make(row._asdict()) for row in connection.execute(query.limit(limit))]

    def earlier(self, run: Run, limit: int) -> list[Run]:
        """The runs that `run` is compared with, oldest first."""
        with self.database.reading() as connection:
            position = connection.execute(self._query(RUNS, ("ran_at", "seq"), {"run_id": run.run_id})).one()
        where = {"series": _series_key(series_of(run)), "result_success": True, "excluded": None}
        return self.newest(where, limit, sa.tuple_(runs.c.ran_at, runs.c.seq) < tuple(position))[::-1]

    def find(self, run_id: str) -> Run:
        """The run with this id, or the only one whose id starts so."""
        if not (found := self.get(RUNS, [run_id])) and run_id:
            starts = sa.func.substr(runs.c.run_id, 1, len(run_id)) == run_id
            with self.database.reading() as connection:
                ids = connection.scalars(self._query(RUNS, ["run_id"], {}).where(starts).limit(2)).all()
            if len(ids) > 1:
                raise UsageError(f"{run_id!r} starts both {ids[0]!r} and {ids[1]!r}. Give more of the id.")
            found = self.get(RUNS, ids)
        if not found:
            hint = "" if self.place == TEST else " Test runs need --test."
            raise UsageError(f"{self.database.name} has no run {run_id!r}. See: tensorway runs list.{hint}")
        run: Run = found.popitem()[1]
        return run

    def exclude(self, run_id: str, reason: str | None) -> None:
        with self.database.writing() as connection:
            connection.execute(runs.update().where(self._here(runs), runs.c.run_id == run_id).values(excluded=reason))

    def _here(self, sql: sa.Table) -> sa.ColumnElement[bool]:
        return (sql.c.project == self.place.project) & (sql.c.dataset == self.place.dataset)

    def _query(self, table: Table, columns: Iterable[str], where: Mapping[str, object]) -> sa.Select[Any]:
        sql = SQL[table]
        query = sa.select(*(sql.c[name] for name in columns)).where(self._here(sql))
        for name, value in where.items():
            query = query.where(sql.c.ran_at >= value if name == "since" else sql.c[name] == value)
        return query

    def _get(self, connection: sa.Connection, table: Table, ids: Collection[str]) -> dict[str, Any]:
        sql = SQL[table]
        # The place is tested here: in SQL it would tempt the planner to walk the whole place by another index.
        query = sa.select(sql.c.project, sql.c.dataset, *(sql.c[name] for name in table.columns))
        rows = (row for some in batches(ids) for row in connection.execute(query.where(sql.c[table.key].in_(some))))
        return {
            row[2]: table.make(dict(zip(table.columns, row[2:], strict=True))) for row in rows if row[:2] == self.place
        }

    def _add(self, connection: sa.Connection, table: Table, rows: Sequence[Row]) -> list[str]:
        sql = SQL[table]
        known = self._get(connection, table, {table.id_of(row) for row in rows})
        new: dict[str, Row] = {}
        changed: dict[str, Row] = {}
        for row in rows:
            key = table.id_of(row)
            if key not in known:
                known[key] = new[key] = row
            elif fields := _differences(table, known[key], row):
                if isinstance(row, Run) and _only_the_peak_moved(row, fields):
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
            connection.execute(sql.insert(), self._values(table, list(new.values())))
        for key, row in changed.items():
            connection.execute(sql.update().where(self._here(sql), sql.c[table.key] == key).values(table.values(row)))
        return list(new | changed)

    def _values(self, table: Table, rows: Sequence[Any]) -> list[dict[str, Any]]:
        """Leaves out the columns that no row fills, which are most: SQLAlchemy spends time on each cell."""
        columns = zip(table.columns, zip(*map(table.cells, rows), strict=True), strict=True)
        used: dict[str, Sequence[Any]] = {name: cells for name, cells in columns if cells.count(None) < len(rows)}
        used |= {name: [part] * len(rows) for name, part in self.place._asdict().items()}
        if table is RUNS:
            used |= {"series": [_series_key(series_of(run)) for run in rows], "ran_at": list(map(time_of, rows))}
        return [dict(zip(used, cells, strict=True)) for cells in zip(*used.values(), strict=True)]

    def _queue(self, connection: sa.Connection, table: Table, ids: list[str]) -> None:
        same = (outbox.c.table_name == table.name) & outbox.c.row_id.in_(ids)
        connection.execute(outbox.delete().where(self._here(outbox), same))
        entry = {"table_name": table.name, **self.place._asdict()}
        connection.execute(outbox.insert(), [{"row_id": each, **entry} for each in ids])

    def _check_ids(self, connection: sa.Connection, rows: Sequence[Row]) -> None:
        # Callers with a dataset of their own for runs still look their ids up in the real one.
        stores = [self] if self.place in (REAL, TEST) else [self, Store(self.database, REAL)]
        unknown = {}
        for table in REGISTRIES:
            if wanted := {getattr(row, table.key) for row in rows} - {None, ""}:
                queries = [store._query(table, [table.key], {}) for store in stores]
                registered = {each for query in queries for each in connection.scalars(query)}
                if missing := wanted - registered:
                    unknown[table] = sorted(missing), registered
        if unknown:
            raise unknown_ids(unknown, self.place, self.name)


def _differences(table: Table, old: Row, new: Row) -> list[str]:
    ignored = _MAY_DIFFER_IN_A_RUN if table is RUNS else _MAY_DIFFER
    names = (name for name in table.columns if name not in ignored)
    return [name for name in names if _essence(getattr(old, name)) != _essence(getattr(new, name))]


def _only_the_peak_moved(run: Run, fields: list[str]) -> bool:
    """An import works MFU out from what is registered at the time. Repeating it later may fill in a missing one."""
    is_derived = run.run_source == "import" and bool(run.metrics_tflops_per_second or run.logs_other)
    return is_derived and {"metrics_mfu", "logs_other"}.issuperset(fields)


def _essence(value: str | float | datetime | None) -> object:
    """CSV keeps neither the difference between empty and absent, nor the spaces around a value."""
    return value.strip() or None if isinstance(value, str) else value


@functools.lru_cache(maxsize=1024)
def _series_key(series: tuple[object, ...]) -> str:
    return hashlib.blake2b(json.dumps(series).encode(), digest_size=8).hexdigest()
