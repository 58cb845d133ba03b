"""Alembic's migrations. Revisions are numbered 1, 2, ..., so that a release can tell when a ledger is newer."""

import threading
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

_alembic_globals = threading.Lock()


def upgrade(connection: sa.Connection) -> None:
    """Runs in the caller's transaction, so a killed upgrade leaves the tables as they were."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _alembic_globals:
        command.upgrade(config, "head")
