"""Marks a run as its series' new level, and a row of the outbox as addressed to its place by the writer."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("run_summary", sa.Column("accepted", sa.Text()))
    op.add_column("bigquery_outbox", sa.Column("addressed", sa.Boolean(), nullable=False, server_default=sa.false()))
