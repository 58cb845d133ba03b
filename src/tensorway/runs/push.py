"""Drains the outbox into BigQuery, and brings registered ids back.

BigQuery forgets an insertId after about a minute, so it cannot keep a repeated push from adding a row twice. Instead
one push runs at a time, and it asks which ids are already there before each attempt to send them.
"""

import contextlib
import functools
import hashlib
import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from tensorway.runs.bigquery import OWN_COLUMNS, Dataset, TryAgainError, UnreachableError, as_json
from tensorway.runs.bigquery_settings import BigQuery
from tensorway.runs.clean import clean
from tensorway.runs.database import Database
from tensorway.runs.errors import BigQueryError, InvalidRowError
from tensorway.runs.results import PushReport
from tensorway.runs.schema import REGISTRIES, RUNS, TABLES, Place, Row, Table
from tensorway.runs.store import BATCH_ROWS, Store
from tensorway.runs.tables import outbox, runs

# The service takes 10 MB a request. This leaves room for what the client puts around each row.
MAX_REQUEST_BYTES = 9_000_000
# Enough to tell another team's run of the same id from our own, without paying to scan the wide columns.
_RUN_IDENTITY = ("model_id", "hardware_id", "software_id", "metrics_step_time", "metrics_mfu")
# A run that BigQuery will never take must not fail every push, so excluding it sets it aside.
_IS_DUE = outbox.c.refusal.is_(None) | ~sa.exists().where(
    outbox.c.table_name == RUNS.name,
    runs.c.run_id == outbox.c.row_id,
    runs.c.project == outbox.c.project,
    runs.c.dataset == outbox.c.dataset,
    runs.c.excluded.is_not(None),
)


def waiting(database: Database) -> int:
    with database.reading() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(outbox).where(_IS_DUE)) or 0


def push(database: Database, config: BigQuery, report: PushReport, patience_seconds: float, *, brief: bool) -> None:
    """Newest rows go first. A `brief` push, as after a write, skips rows refused before and stops when time is up."""
    with database.pushing(patience_seconds) as alone:
        if not alone:
            report.problems.append("Another push of this ledger is still running.")
            return
        deadline = time.monotonic() + patience_seconds if brief else math.inf
        wanted = outbox.c.refusal.is_(None) if brief else _IS_DUE
        with database.reading() as connection:
            query = sa.select(outbox.c.project, outbox.c.dataset, outbox.c.table_name).where(wanted).distinct()
            groups = sorted(connection.execute(query), key=lambda group: list(TABLES).index(group[2]))
        for project, dataset, name in groups:
            store = Store(database, Place(project, dataset))
            try:
                with contextlib.closing(Dataset(config, config.destination(store.place), patience_seconds)) as remote:
                    _Sender(store, TABLES[name], remote, report).drain(wanted, deadline)
            except BigQueryError as error:
                report.problems.append(str(error))
                if isinstance(error, UnreachableError):
                    return


class _Sender:
    """Moves one table of one place."""

    def __init__(self, store: Store, table: Table, remote: Dataset, report: PushReport) -> None:
        self.store, self.table, self.remote, self.report = store, table, remote, report
        self.name = f"{remote.place}.{table.name}"
        present = remote.retrying(table, functools.partial(remote.prepare, table))
        self.left_out = [name for name in OWN_COLUMNS if name in table.columns and name not in present]
        if self.left_out:
            report.notes.append(f"{self.name} has no column {' or '.join(self.left_out)}, so those stay in the ledger.")
        plain = [name for name, kind in table.columns.items() if kind in (str, int, float) and name != table.key]
        self.identity = [
            name for name in (_RUN_IDENTITY if table is RUNS else plain) if name in present and "ldap" not in name
        ]
        project, dataset = store.place
        self.mine = (outbox.c.project == project) & (outbox.c.dataset == dataset) & (outbox.c.table_name == table.name)

    def drain(self, wanted: sa.ColumnElement[bool], deadline: float) -> None:
        query = sa.select(outbox.c.row_id, outbox.c.seq).where(self.mine, wanted).order_by(outbox.c.seq.desc())
        page = query
        while True:
            with self.store.database.reading() as connection:
                self.entries: dict[str, int] = {
                    each.row_id: each.seq for each in connection.execute(page.limit(BATCH_ROWS))
                }
            rows = self.store.get(self.table, self.entries)
            # Someone has deleted these from the ledger by hand.
            self._settle([key for key in self.entries if key not in rows], {})
            for request in self._requests({key: as_json(self.table, row, self.left_out) for key, row in rows.items()}):
                self.remote.retrying(self.table, functools.partial(self._attempt, request, set()))
            if len(self.entries) < BATCH_ROWS or time.monotonic() > deadline:
                return
            page = query.where(outbox.c.seq < min(self.entries.values()))

    def _requests(self, rows: Mapping[str, dict[str, Any]]) -> Iterator[dict[str, dict[str, Any]]]:
        request: dict[str, dict[str, Any]] = {}
        request_bytes = 0
        for key, row in rows.items():
            row_bytes = len(json.dumps(row))
            if row_bytes > MAX_REQUEST_BYTES:
                self._settle([], {key: f"it takes {row_bytes:,} bytes, and a request holds {MAX_REQUEST_BYTES:,}"})
                continue
            if request_bytes + row_bytes > MAX_REQUEST_BYTES:
                yield request
                request, request_bytes = {}, 0
            request[key] = row
            request_bytes += row_bytes
        if request:
            yield request

    def _attempt(self, rows: dict[str, dict[str, Any]], tried: set[str]) -> None:
        """Takes each row that it settles out of `rows`, so that the next attempt has only the rest."""
        for_good, clashes = [], {}
        for key, theirs in self.remote.lookup(self.table, list(rows), self.identity).items():
            ours = rows.pop(key)
            differing = ", ".join(name for name in self.identity if (theirs[name] or None) != (ours.get(name) or None))
            # A repeated import may have filled in an MFU since the run was sent.
            if differing and self.table is RUNS and (differing, theirs.get("metrics_mfu")) != ("metrics_mfu", None):
                clashes[key] = f"it holds another run of that id, which differs in {differing}"
                continue
            if differing:
                self.report.notes.append(f"{self.name} keeps its own {key!r}, which differs in {differing}.")
            for_good.append(key)
        self._settle(for_good, clashes)
        self._count_sent(len(tried.intersection(for_good)))
        self.report.already_there += len(set(for_good) - tried)
        if not rows:
            return

        tried.update(rows)
        insert_ids = [hashlib.sha256(f"{self.name}/{key}".encode()).hexdigest()[:32] for key in rows]
        failed = self.remote.insert(self.table, rows, insert_ids)
        accepted = [key for key in rows if key not in failed]
        refused = {key: reason for key, reason in failed.items() if reason is not None}
        self._settle(accepted, refused)
        self._count_sent(len(accepted))
        for key in (*accepted, *refused):
            del rows[key]
        if rows:
            raise TryAgainError("the service keeps failing some rows")

    def _count_sent(self, rows: int) -> None:
        self.report.sent += rows
        if rows and str(self.remote.place) not in self.report.destinations:
            self.report.destinations.append(str(self.remote.place))

    def _settle(self, accepted: Sequence[str], refused: Mapping[str, str]) -> None:
        if not accepted and not refused:
            return
        with self.store.database.writing() as connection:
            for key, reason in refused.items():
                connection.execute(outbox.update().where(outbox.c.seq == self.entries[key]).values(refusal=reason))
                self.report.problems.append(f"{self.name} refused {key!r}: {reason.rstrip('.')}.")
            # SQLite may have given an entry's number to another row since, which has not been sent.
            done = outbox.c.seq.in_([self.entries[key] for key in accepted]) & outbox.c.row_id.in_(accepted)
            connection.execute(outbox.delete().where(self.mine, done))


def pull(store: Store, config: BigQuery, patience_seconds: float) -> tuple[int, list[str]]:
    """Returns how many ids were new or changed, and a sentence for each row that cannot be stored."""
    rows: list[Row] = []
    problems = []
    with contextlib.closing(Dataset(config, config.destination(store.place), patience_seconds)) as remote:
        for table in REGISTRIES:
            latest: dict[str, Row] = {}
            for values in remote.retrying(table, functools.partial(remote.registered, table)):
                try:
                    # A row with no time must not look newer than a local change.
                    values["update_timestamp"] = values.get("update_timestamp") or datetime.fromtimestamp(0, UTC)
                    row = clean(table.make({name: values[name] for name in table.columns if name in values}))
                except InvalidRowError as error:
                    problems.append(f"{remote.place}.{table.name} has a bad row, {values.get(table.key)!r}: {error}")
                    continue
                if _is_newer(row, latest.get(table.id_of(row))):
                    latest[table.id_of(row)] = row
            local = store.get(table, latest)
            rows += [row for key, row in latest.items() if _is_newer(row, local.get(key))]
    return store.add(rows, for_bigquery=False), problems


def _is_newer(row: Any, other: Any) -> bool:
    return other is None or bool(row.update_timestamp > other.update_timestamp)
