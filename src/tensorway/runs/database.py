"""Opens SQLite or PostgreSQL, brings its tables up to date, and gives transactions and locks that behave alike."""

import contextlib
import fcntl
import importlib.util
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import sqlalchemy as sa

from tensorway import settings
from tensorway.errors import MissingExtraError, UsageError, VersionError
from tensorway.runs.errors import LedgerDownError, LedgerError
from tensorway.runs.tables import REVISION, VERSION_TABLE

CONNECT_SECONDS = 10
LOCK_SECONDS = 120
_WRITE_LOCK, _PUSH_LOCK = 0x7477_7275_6E73_0001, 0x7477_7275_6E73_0002
# libpq gives no code for a failed connection. With these words the server is up, and waiting would not help.
_LASTING = re.compile(r"authentication failed|does not exist|pg_hba\.conf|no password|permission denied|invalid ")


def parse_url(url: str | os.PathLike[str] | None) -> sa.URL:
    text = os.fspath(url or settings.variable("RUNS") or settings.data_dir() / "runs.sqlite").strip()
    try:
        parsed = sa.make_url(text) if "://" in text else sa.URL.create("sqlite", database=text)
    except (sa.exc.ArgumentError, ValueError):
        parsed = sa.URL.create("unknown")
    if parsed.get_backend_name() in ("postgres", "postgresql"):
        if importlib.util.find_spec("psycopg") is None:
            raise MissingExtraError("A ledger in PostgreSQL", "postgres")
        return parsed.set(drivername="postgresql+psycopg")
    if parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:") and not parsed.host:
        return sa.URL.create("sqlite", database=str(settings.typed_path(parsed.database or "").absolute()))
    # The URL is not repeated, since it may hold a password.
    raise UsageError(
        "The ledger's URL (--ledger or TENSORWAY_RUNS) is not one that works. "
        "Give a file's path, sqlite:///PATH, or postgresql://USER:PASSWORD@HOST/DATABASE."
    )


class Database:
    """Holds no connection between calls, so it is safe across threads, forks and restarts of the server."""

    def __init__(self, url: str | os.PathLike[str] | None) -> None:
        parsed = parse_url(url)
        self.file = Path(parsed.database or "") if parsed.drivername == "sqlite" else None
        if self.file:
            self.name = str(self.file)
            # The rollback journal stays: WAL needs shared memory, which a home folder on NFS does not give.
            options: dict[str, object] = {"timeout": LOCK_SECONDS, "isolation_level": None}
        else:
            query = {key: parsed.query[key] for key in ("host", "port", "options") if key in parsed.query}
            self.name = str(
                sa.URL.create("postgresql", parsed.username, None, parsed.host, parsed.port, parsed.database, query)
            )
            defaults = {"connect_timeout": CONNECT_SECONDS, "tcp_user_timeout": 30_000, "keepalives_idle": 30}
            options = {key: value for key, value in defaults.items() if key not in parsed.query}
            # A plan that was prepared while a table was small would scan it whole all through a large import.
            options["prepare_threshold"] = None
        self._engine = sa.create_engine(parsed, poolclass=sa.NullPool, connect_args=options, hide_parameters=True)
        self._up_to_date = False

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._explained():
            self._prepare()
            with self._engine.connect() as connection:
                yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """One transaction, with no other writer beside it, that is on disk when the block ends."""
        with self._explained():
            self._prepare()
            with self._exclusive() as connection:
                yield connection

    @contextlib.contextmanager
    def pushing(self, wait_seconds: float) -> Iterator[bool]:
        """Takes the lock that lets one push run at a time, and tells whether it did. It ends with its holder."""
        if self.file:
            with self.reading(), Path(f"{self.file}.push-lock").open("a") as file:
                yield _poll(lambda: _try_flock(file.fileno()), wait_seconds)
        else:
            with self.reading() as connection:
                attempt = sa.select(sa.func.pg_try_advisory_xact_lock(_PUSH_LOCK))
                yield _poll(lambda: bool(connection.scalar(attempt)), wait_seconds)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[sa.Connection]:
        with self._engine.begin() as connection:
            if self.file:
                connection.exec_driver_sql("PRAGMA synchronous = EXTRA")
                # Up to 64 MiB. Once a large import outgrows the cache, it goes to disk and locks readers out.
                connection.exec_driver_sql("PRAGMA cache_size = -65536")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                # The second setting keeps a stalled client from holding up the whole team.
                connection.exec_driver_sql(
                    f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s';"
                    f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_SECONDS // 2}s';"
                    f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})"
                )
            yield connection

    def _prepare(self) -> None:
        if self._up_to_date:
            return
        if self.file:
            self.file.parent.mkdir(parents=True, exist_ok=True)
        with self._engine.connect() as connection:
            revision = self._revision(connection)
        if revision != REVISION:
            from tensorway.runs.migrations import upgrade  # Alembic takes longer to import than most commands run.

            with self._exclusive() as connection:
                self._revision(connection)
                upgrade(connection)
        self._up_to_date = True

    def _revision(self, connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table(VERSION_TABLE):
            return None
        revision: str | None = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
        if revision and not (revision.isdigit() and int(revision) <= int(REVISION)):
            raise VersionError(
                f"The ledger {self.name} has version {revision!r}, and this release knows up to {REVISION}. "
                "Upgrade Tensorway."
            )
        return revision

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).strip().split("\n")[0].rstrip(".")
            state = getattr(error.orig, "sqlstate", None) or "08"
            lost = isinstance(error, sa.exc.OperationalError) and state.startswith(("08", "57P", "53300"))
            if not self.file and lost and not _LASTING.search(cause):
                raise LedgerDownError(f"PostgreSQL at {self.name} cannot be reached ({cause}).") from error
            raise LedgerError(
                f"The ledger {self.name} cannot be used: {cause}. Mend that, or name another in TENSORWAY_RUNS."
            ) from error


def _try_flock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _poll(attempt: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not attempt():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
