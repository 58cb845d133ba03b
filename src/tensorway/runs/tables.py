"""The ledger's SQL tables. A change here needs a migration, and its revision in REVISION."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from tensorway.runs.schema import RUNS, TABLES, Table

REVISION = "1"
VERSION_TABLE = "tensorway_runs_version"  # Not Alembic's default, which another application in the database may use.


class UtcTime(sa.TypeDecorator[datetime]):
    """SQLite keeps no zone, and PostgreSQL answers in the session's."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


_TYPES: dict[type, sa.types.TypeEngine[Any]] = {
    str: sa.Text(),
    int: sa.BigInteger(),
    float: sa.Double(),
    bool: sa.Boolean(),
    datetime: UtcTime(),
    dict: sa.JSON(none_as_null=True),
}

metadata = sa.MetaData()


def _common_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
    ]


def _define(table: Table) -> sa.Table:
    columns = [sa.Column(name, _TYPES[kind], nullable=name != table.key) for name, kind in table.columns.items()]
    unique = sa.Index(f"{table.name}_id", table.key, "project", "dataset", unique=True)
    return sa.Table(table.name, metadata, *_common_columns(), *columns, unique)


SQL = {table: _define(table) for table in TABLES.values()}

runs = SQL[RUNS]
runs.append_column(sa.Column("series", sa.Text(), nullable=False))
runs.append_column(sa.Column("ran_at", UtcTime(), nullable=False))
# Each way to ask for the newest runs has an index in their order, so that its cost does not grow with the ledger.
sa.Index("run_summary_by_time", runs.c.project, runs.c.dataset, runs.c.ran_at, runs.c.seq)
for _name in ("series", "model_id", "hardware_id", "software_id", "experiment_id"):
    sa.Index(f"run_summary_by_{_name}", runs.c[_name], runs.c.project, runs.c.dataset, runs.c.ran_at, runs.c.seq)

outbox = sa.Table(
    "bigquery_outbox",
    metadata,
    *_common_columns(),
    sa.Column("table_name", sa.Text(), nullable=False),
    sa.Column("row_id", sa.Text(), nullable=False),
    sa.Column("refusal", sa.Text()),
    sa.Index("bigquery_outbox_row", "row_id", "table_name", "project", "dataset", unique=True),
)
