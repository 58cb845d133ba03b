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

from tensorway.runs import metrics
from tensorway.runs.bigquery.client import OWN_COLUMNS, Dataset, TryAgainError, UnreachableError, as_json
from tensorway.runs.bigquery.settings import BigQuery
from tensorway.runs.db.database import Database
from tensorway.runs.db.outbox import Outbox
from tensorway.runs.db.queries import BATCH_ROWS, Queries
from tensorway.runs.errors import BigQueryError, InvalidRowError
from tensorway.runs.ingest.clean import clean
from tensorway.runs.results import PushReport
from tensorway.runs.schema import REGISTRIES, RUNS, TABLES, Place, Row, TableSchema
from tensorway.runs.text import count

# The service takes 10 MB a request. This leaves room for what the client puts around each row.
MAX_REQUEST_BYTES = 9_000_000
# Enough to tell another team's run of the same id from our own, without paying to scan the wide columns.
_RUN_IDENTITY = (
    *("model_id", "hardware_id", "software_id", "hardware_num_chips", "result_success"),
    *(*metrics.COLUMNS.values(), "named_metrics"),
)


def push(database: Database, config: BigQuery, report: PushReport, timeout_seconds: float, *, brief: bool) -> None:
    """Newest rows go first. A `brief` push, as after a write, skips rows refused before and stops when time is up."""
    outbox = Outbox(database, only_addressed=config.redirect is None, retry_refused=not brief)
    with database.pushing(timeout_seconds) as alone:
        if alone:
            _drain(outbox, config, report, timeout_seconds, time.monotonic() + timeout_seconds if brief else math.inf)
        else:
            report.problems.append("Another push of this ledger is still running.")
    report.waiting = outbox.waiting()
    if held := outbox.runs_with_no_address():
        report.problems.append(
            f"BigQuery did not get {count(held, 'run')} that no program addressed to a dataset. "
            "Set TENSORWAY_BIGQUERY to your PROJECT.DATASET."
        )


def _drain(outbox: Outbox, config: BigQuery, report: PushReport, timeout_seconds: float, deadline: float) -> None:
    for place, name in sorted(outbox.tables(), key=lambda each: list(TABLES).index(each[1])):
        try:
            with contextlib.closing(Dataset(config, config.destination(place), timeout_seconds)) as remote:
                _Sender(outbox, place, TABLES[name], remote, report).drain(deadline)
        except BigQueryError as error:
            report.problems.append(str(error))
            if isinstance(error, UnreachableError):
                return


class _Sender:
    """Moves one table of one place."""

    def __init__(self, outbox: Outbox, place: Place, table: TableSchema, remote: Dataset, report: PushReport) -> None:
        self.outbox, self.place, self.table, self.remote, self.report = outbox, place, table, remote, report
        self.name = f"{remote.place}.{table.name}"
        present = remote.retrying(table, functools.partial(remote.prepare, table))
        self.left_out = [name for name in OWN_COLUMNS if name in table.columns and name not in present]
        if self.left_out:
            report.notes.append(f"{self.name} has no column {' or '.join(self.left_out)}, so those stay in the ledger.")
        plain = [name for name, kind in table.columns.items() if kind in (str, int, float) and name != table.key]
        self.identity = [
            name for name in (_RUN_IDENTITY if table is RUNS else plain) if name in present and "ldap" not in name
        ]

    def drain(self, deadline: float) -> None:
        before = 2**63 - 1
        while True:
            self.entries = self.outbox.page(self.place, self.table, before=before, limit=BATCH_ROWS)
            rows = Queries(self.outbox.database, self.place).get(self.table, self.entries)
            # Someone has deleted these from the ledger by hand.
            self._settle([key for key in self.entries if key not in rows], {})
            for request in self._requests({key: as_json(self.table, row, self.left_out) for key, row in rows.items()}):
                self.remote.retrying(self.table, functools.partial(self._attempt, request, set()))
            if len(self.entries) < BATCH_ROWS or time.monotonic() > deadline:
                return
            before = min(self.entries.values())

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
            differing = ", ".join(name for name in self.identity if _differs(name, ours.get(name), theirs[name]))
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
        if outcomes := {**dict.fromkeys(accepted), **refused}:
            self.outbox.settle(self.place, self.table, {(key, self.entries[key]): why for key, why in outcomes.items()})
        self.report.problems += [f"{self.name} refused {key!r}: {why.rstrip('.')}." for key, why in refused.items()]


def _differs(name: str, ours: Any, theirs: Any) -> bool:
    if name != "named_metrics":
        return (ours or None) != (theirs or None)
    # The column may have been added after the row went. Old clients give JSON as text.
    theirs = json.loads(theirs) if isinstance(theirs, str) else theirs
    return bool(theirs) and theirs != json.loads(ours or "{}")


def pull(queries: Queries, config: BigQuery, timeout_seconds: float) -> tuple[int, list[str]]:
    """Returns how many ids were new or changed, and a sentence for each row that cannot be stored."""
    rows: list[Row] = []
    problems = []
    with contextlib.closing(Dataset(config, config.destination(queries.place), timeout_seconds)) as remote:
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
            local = queries.get(table, latest)
            rows += [row for key, row in latest.items() if _is_newer(row, local.get(key))]
    return queries.add(rows, for_bigquery=False), problems


def _is_newer(row: Any, other: Any) -> bool:
    return other is None or bool(row.update_timestamp > other.update_timestamp)
