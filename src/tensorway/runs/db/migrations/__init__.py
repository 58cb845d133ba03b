"""Alembic's migrations. Revisions are numbered 1, 2, ..., so that a release can tell when a ledger is newer."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

_alembic_globals = threading.Lock()


def upgrade(dialect: str, connect: Callable[[], Any], begin: Sequence[str], version_table: str) -> None:
    """Runs in one transaction, which the statements in `begin` open, so a killed upgrade changes nothing."""
    engine = sa.create_engine(f"{dialect}://", creator=connect, poolclass=sa.NullPool)
    try:
        with _alembic_globals, engine.begin() as connection:
            for statement in begin:
                connection.exec_driver_sql(statement)
            config = Config(attributes={"connection": connection, "version_table": version_table})
            config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
            command.upgrade(config, "head")
    except sa.exc.DBAPIError as error:
        raise error.orig or error from None
