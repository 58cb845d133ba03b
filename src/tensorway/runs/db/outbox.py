"""The rows that have yet to reach BigQuery."""

from collections.abc import Mapping, Sequence

from tensorway.runs.db.database import Connection, Database
from tensorway.runs.schema import REAL, RUNS, TEST, Place, TableSchema

_OF_TABLE = "project = ? AND dataset = ? AND table_name = ?"
# A run that BigQuery will never take must not fail every push, so excluding it sets it aside.
_NOT_SET_ASIDE = f"""(refusal IS NULL OR NOT EXISTS (
    SELECT 1 FROM run_summary AS run WHERE table_name = '{RUNS.name}' AND run.run_id = row_id
    AND run.project = bigquery_outbox.project AND run.dataset = bigquery_outbox.dataset AND run.excluded IS NOT NULL
))"""
# The default places bear the names of Google's own datasets, though their writers need not have meant those.
_ADDRESSED = f"(addressed OR project || '.' || dataset NOT IN ('{REAL}', '{TEST}'))"


def queue(connection: Connection, place: Place, table: TableSchema, ids: Sequence[str], *, addressed: bool) -> None:
    """A row that changed gets a new entry, so that a push of its old contents does not settle it."""
    entries = [(*place, table.name, each) for each in ids]
    connection.execute_many(f"DELETE FROM bigquery_outbox WHERE {_OF_TABLE} AND row_id = ?", entries)
    connection.execute_many(
        "INSERT INTO bigquery_outbox (project, dataset, table_name, row_id, addressed) VALUES (?, ?, ?, ?, ?)",
        [(*entry, addressed) for entry in entries],
    )


class Outbox:
    """The entries that a push may send. Without a redirect, those are `only_addressed` ones."""

    def __init__(self, database: Database, *, only_addressed: bool, retry_refused: bool) -> None:
        self.database = database
        self._only_addressed = only_addressed
        self._waiting = f"{_NOT_SET_ASIDE} AND {_ADDRESSED}" if only_addressed else _NOT_SET_ASIDE
        self._due = self._waiting if retry_refused else f"refusal IS NULL AND {self._waiting}"

    def waiting(self) -> int:
        return self._count(self._waiting)

    def runs_with_no_address(self) -> int:
        return self._count(f"table_name = '{RUNS.name}' AND NOT {_ADDRESSED}") if self._only_addressed else 0

    def tables(self) -> list[tuple[Place, str]]:
        with self.database.reading() as connection:
            sql = f"SELECT DISTINCT project, dataset, table_name FROM bigquery_outbox WHERE {self._due}"
            return [(Place(project, dataset), name) for project, dataset, name in connection.execute(sql)]

    def page(self, place: Place, table: TableSchema, *, before: int, limit: int) -> dict[str, int]:
        """Each row's id and its entry's number, newest first."""
        sql = f"SELECT row_id, seq FROM bigquery_outbox WHERE {_OF_TABLE} AND {self._due} AND seq < ?"
        with self.database.reading() as connection:
            return dict(connection.execute(f"{sql} ORDER BY seq DESC LIMIT ?", [*place, table.name, before, limit]))

    def settle(self, place: Place, table: TableSchema, entries: Mapping[tuple[str, int], str | None]) -> None:
        """Keeps each entry that has a reason for its refusal, and removes the others."""
        # SQLite may have given an entry's number to another row since, which has not been sent.
        same = f"{_OF_TABLE} AND row_id = ? AND seq = ?"
        with self.database.writing() as connection:
            connection.execute_many(
                f"UPDATE bigquery_outbox SET refusal = ? WHERE {same}",
                [(reason, *place, table.name, *entry) for entry, reason in entries.items() if reason is not None],
            )
            connection.execute_many(
                f"DELETE FROM bigquery_outbox WHERE {same}",
                [(*place, table.name, *entry) for entry, reason in entries.items() if reason is None],
            )

    def _count(self, condition: str) -> int:
        with self.database.reading() as connection:
            return int(connection.execute(f"SELECT count(*) FROM bigquery_outbox WHERE {condition}")[0][0])
