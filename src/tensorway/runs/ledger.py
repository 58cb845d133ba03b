"""The ledger as programs see it."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tensorway.errors import MissingExtraError, UsageError, VersionError
from tensorway.runs.bigquery import settings as bigquery_settings
from tensorway.runs.bigquery.settings import BigQuery
from tensorway.runs.db import spool
from tensorway.runs.db.database import Database
from tensorway.runs.db.queries import Queries
from tensorway.runs.errors import BigQueryError, LedgerDownError, UnknownIdError
from tensorway.runs.ingest.clean import clean, clean_value
from tensorway.runs.results import PushReport, Receipt, logger
from tensorway.runs.schema import REAL, RUNS, TEST, Place, Row, Run, table_of
from tensorway.units import check_seconds

R = TypeVar("R", bound=Row)

# How long a write waits on BigQuery. Its rows are safe in the outbox by then.
WRITE_TIMEOUT_SECONDS = 15.0


class Ledger:
    """Runs, and the models, hardware, software and storage that they name.

    `url` is a file's path, sqlite:///PATH or postgresql://...; the default is TENSORWAY_RUNS, then a file in the
    user's data folder. A ledger sees one place: the real one, the one for tests, or the PROJECT.DATASET in `place`.
    `bigquery` defaults to what TENSORWAY_BIGQUERY says. Nothing is opened until it is needed, or stays open after.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        is_test: bool = False,
        place: str | None = None,
        bigquery: BigQuery | None = None,
    ) -> None:
        if is_test and place:
            raise UsageError("Test runs have a place of their own. Ask for them or for a place, not for both.")
        where = Place.parse(place, name="The place") if place else TEST if is_test else REAL
        self._queries = Queries(Database(url), where, addressed=bool(place))
        self._bigquery = bigquery or bigquery_settings.from_environment()

    def __repr__(self) -> str:
        return f"<Ledger {self._queries.name}>"

    def write(self, rows: Iterable[Row]) -> Receipt:
        """Stores all the rows or none. If it returns they are on disk, and the receipt says where.

        A run whose id is there is not stored again, and raises if it differs. Any other row replaces the one with its
        id. While PostgreSQL is down, rows are kept on this host for `push`, and that raises unless they are in a folder
        that TENSORWAY_RUNS_SPOOL names. If BigQuery is configured, they are pushed too; a fault there is in the
        receipt, and leaves them in the outbox.
        """
        notes: list[str] = []
        return self._write([clean(row, notes) for row in rows], notes)

    def query(self, row_type: type[R], /, **where: object) -> list[R]:
        """The rows of that type whose fields equal `where`, oldest first. An unknown field is a KeyError."""
        table = table_of(row_type)
        if unknown := [name for name in where if name not in table.columns]:
            raise KeyError(f"{table.name} has no field {', '.join(map(repr, unknown))}")
        wanted = {name: clean_value(name, table.columns[name], value) for name, value in where.items()}
        # PostgreSQL cannot compare JSON.
        in_sql = {name: value for name, value in wanted.items() if table.columns[name] is not dict}
        rows = list(self._queries.select(table, in_sql))
        if not rows and table is not RUNS and self._try_to_pull(self._queries):
            rows = list(self._queries.select(table, in_sql))
        return [row for row in rows if all(getattr(row, name) == wanted[name] for name in wanted.keys() - in_sql)]

    def get(self, run_id: str) -> Run:
        """The run with this id, or the only one whose id starts so."""
        return self._queries.find(clean_value("run_id", str, run_id))

    def exclude(self, run_id: str, *, reason: str | None = "excluded") -> None:
        """Leaves a run out of comparisons. A `reason` of None takes it back in."""
        text = None if reason is None else clean_value("excluded", str, reason) or "excluded"
        self._queries.mark(self.get(run_id).run_id, "excluded", text)

    def push(self, *, timeout: float = 120.0) -> PushReport:
        """Stores the writes that waited for PostgreSQL, then sends the outbox, of every place, to BigQuery.

        A passing fault is retried for `timeout` seconds. What is not accepted stays, and is in the report's `problems`.
        """
        timeout = check_seconds(timeout, name="timeout")
        if self._queries.database.file:
            self._need_bigquery()
        report = PushReport()
        self._recover(report)
        if self._bigquery:
            self._push(self._bigquery, report, timeout, brief=False)
        else:
            report.notes.append("BigQuery is not configured, so nothing went there.")
        return report

    def pull(self, *, timeout: float = 120.0) -> int:
        """Brings the registered ids from BigQuery, and returns how many were new or newer. Bad rows are logged."""
        config = self._need_bigquery()
        if not (config.redirect or self._queries.addressed):
            raise UsageError("No dataset is named to pull from. Set TENSORWAY_BIGQUERY to your PROJECT.DATASET.")
        return self._pull(self._queries, config, check_seconds(timeout, name="timeout"))

    def _write(self, cleaned: Sequence[Row], notes: Iterable[str]) -> Receipt:
        queries, notes = self._queries, list(dict.fromkeys(notes))
        ids = [table_of(type(row)).id_of(row) for row in cleaned]
        try:
            added = self._add(queries, cleaned)
        except LedgerDownError as error:
            path = spool.keep(queries.database.name, queries.place, cleaned, addressed=queries.addressed)
            receipt = Receipt(ids=ids, added=len(ids), where=str(path), outage=str(error), notes=notes)
            if spool.lasting_folder():
                return receipt
            raise LedgerDownError(
                f"{receipt}\nThat folder may end with this job. For such a write to succeed, name a folder that "
                "lasts in TENSORWAY_RUNS_SPOOL."
            ) from error
        report = None
        if self._bigquery:
            report = PushReport()
            try:
                self._push(self._bigquery, report, WRITE_TIMEOUT_SECONDS, brief=True)
            except Exception as error:  # The rows are stored, and raising would tell the caller otherwise.
                report.problems.append(f"The push failed: {error}")
                report.waiting = max(report.waiting, added)
        return Receipt(ids=ids, added=added, where=queries.name, push=report, notes=notes)

    def _need_bigquery(self) -> BigQuery:
        if self._bigquery is None:
            raise UsageError("BigQuery is not configured. Set TENSORWAY_BIGQUERY to your PROJECT.DATASET.")
        return self._bigquery

    def _add(self, queries: Queries, rows: Sequence[Row]) -> int:
        try:
            return queries.add(rows)
        except UnknownIdError:
            # A place of its own may name the real ids too.
            real = [] if queries.place in (REAL, TEST) else [Queries(queries.database, REAL)]
            if not sum(map(self._try_to_pull, [queries, *real])):
                raise
        return queries.add(rows)

    def _try_to_pull(self, queries: Queries) -> bool:
        """A job in a fresh container has an empty ledger, while its team's ids are in BigQuery."""
        if not (self._bigquery and (self._bigquery.redirect or queries.addressed)):
            return False
        try:
            return bool(self._pull(queries, self._bigquery, WRITE_TIMEOUT_SECONDS))
        except (BigQueryError, MissingExtraError) as error:
            logger.warning("The ids in BigQuery could not be looked up. %s", error)
            return False

    def _pull(self, queries: Queries, config: BigQuery, timeout: float) -> int:
        from tensorway.runs.bigquery.push import pull

        pulled, problems = pull(queries, config, timeout)
        for problem in problems:
            logger.warning("%s", problem)
        return pulled

    def _push(self, config: BigQuery, report: PushReport, timeout: float, *, brief: bool) -> None:
        from tensorway.runs.bigquery.push import push

        push(self._queries.database, config, report, timeout, brief=brief)

    def _recover(self, report: PushReport) -> None:
        database = self._queries.database
        for path in spool.waiting(database.name, database.former_name):
            try:
                place, rows, addressed = spool.read(path)
                queries = Queries(database, place, addressed=addressed)
                current = [row for row in map(clean, rows) if not _was_replaced(queries, row)]
                report.recovered += self._add(queries, current)
            except FileNotFoundError:
                continue  # Another push has just taken it.
            except (UsageError, VersionError) as error:
                report.problems.append(f"{path} stays where it is. {error}")
            else:
                path.unlink(missing_ok=True)


def _was_replaced(queries: Queries, row: Any) -> bool:
    """Whether someone has registered the id of a row that waited anew, since it was written."""
    table = table_of(type(row))
    stored = {} if table is RUNS else queries.get(table, [table.id_of(row)])
    return any(each.update_timestamp > row.update_timestamp for each in stored.values())


def queries_of(ledger: Ledger) -> Queries:
    """For Tensorway's own commands, which ask more of the tables than the public methods offer."""
    return ledger._queries


def write_cleaned(ledger: Ledger, rows: Sequence[Row], notes: Iterable[str]) -> Receipt:
    """For an import, which has cleaned each row already in order to name a bad one's line."""
    return ledger._write(rows, notes)
