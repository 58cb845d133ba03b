"""Opens SQLite or PostgreSQL, brings its tables up to date, and gives transactions and locks that behave alike.

Queries are plain SQL that both understand. SQLAlchemy takes longer to import than a command takes to run, so it
serves only the migrations and PostgreSQL's URLs.
"""

import contextlib
import fcntl
import importlib
import json
import os
import re
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tensorway import settings
from tensorway.errors import MissingExtraError, UsageError, VersionError
from tensorway.runs.errors import LedgerDownError, LedgerError

REVISION = "2"
"""That of the newest migration."""
VERSION_TABLE = "tensorway_runs_version"  # Not Alembic's default, which another application in the database may use.
CONNECT_SECONDS = 10
LOCK_SECONDS = 120

_WRITE_LOCK, _PUSH_LOCK = 0x7477_7275_6E73_0001, 0x7477_7275_6E73_0002
_BEGIN_IN_SQLITE = (
    "PRAGMA synchronous = EXTRA",
    # Up to 64 MiB. Once a large import outgrows the cache, it goes to disk and locks readers out.
    "PRAGMA cache_size = -65536",
    "BEGIN IMMEDIATE",
)
_BEGIN_IN_POSTGRES = (
    # At a stricter level, a writer would not see what was stored while it waited for the lock.
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
    f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'",
    # A stalled client must not hold up the whole team.
    f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_SECONDS // 2}s'",
    f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})",
)
# A server may be set to round floats, or to print times in a way that psycopg cannot read.
_EXACT_VALUES = "SET LOCAL timezone = 'UTC'; SET LOCAL datestyle = 'ISO'; SET LOCAL extra_float_digits = 3"
# libpq gives no code for a failed connection. With these words the server is up, and waiting would not help.
_LASTING = re.compile(r"authentication failed|does not exist|pg_hba\.conf|no password|permission denied|invalid ")
# The URL is not repeated, since it may hold a password.
_BAD_URL = (
    "The ledger's URL (--ledger or TENSORWAY_RUNS) is not one that works. "
    "Give a file's path, sqlite:///PATH, or postgresql://USER:PASSWORD@HOST/DATABASE."
)
# Taken for a path, these would make a file that is named after the password.
_MEANT_FOR_POSTGRES = re.compile(r"\Apostgres(ql)?(:|//)|\A[^/:@]+:[^/]*@|(\A|\s)(password|dbname)=")
# The rest of such a password would pass for the host, which messages name.
_AT_IN_PASSWORD = re.compile(r"[^:]*://[^:/]*:[^@]*@([^/=]*@|[^=]*@[^/]*/)")
# What tells libpq where the tables are, and the variable that it reads where the URL is silent. The user is among
# them, since the default database and the first schema are named after it.
_WHEREABOUTS = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "port": "PGPORT",
    "dbname": "PGDATABASE",
    "user": "PGUSER",
    "options": "PGOPTIONS",
    "service": "PGSERVICE",
    "servicefile": "PGSERVICEFILE",
}
# Any other option may choose the tables: search_path and role do, and proxies route by words of their own.
_HARMLESS_OPTION = re.compile(
    r"(\A|\s+)(-c\s*|--)([\w-]+[_-](timeout|mem|messages)|application[_-]name|timezone|datestyle|jit)=(\\.|\S)*",
    re.IGNORECASE,
)


class Connection:
    """Takes statements with `?` for each parameter. SQLite before 3.32 binds at most 999 in one."""

    def __init__(self, raw: Any, *, is_sqlite: bool) -> None:
        self._raw, self._is_sqlite = raw, is_sqlite

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        cursor = self._raw.execute(self._spelt(sql), self._bound(parameters))
        return list(cursor) if cursor.description else []

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self._raw.cursor().executemany(self._spelt(sql), map(self._bound, rows))

    def commit(self) -> None:
        self._raw.commit()

    def _spelt(self, sql: str) -> str:
        return sql if self._is_sqlite else sql.replace("?", "%s")

    def _bound(self, parameters: Sequence[object]) -> list[object]:
        return [self._stored(each) if isinstance(each, dict | datetime) else each for each in parameters]

    def _stored(self, value: dict[str, Any] | datetime) -> object:
        if isinstance(value, dict):
            return json.dumps(value)
        # SQLite compares times as text, so all have one zone and one length.
        return value.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "microseconds") if self._is_sqlite else value


def restored(value: Any, kind: type) -> Any:
    """A cell of that kind as Python has it. SQLite gives text and numbers, and PostgreSQL the session's zone."""
    if kind is datetime:
        return datetime.fromisoformat(value).replace(tzinfo=UTC) if isinstance(value, str) else value.astimezone(UTC)
    if kind is dict and isinstance(value, str):
        return json.loads(value)
    return bool(value) if kind is bool else value


class Database:
    """Holds no connection between calls, so it is safe across threads, forks and restarts of the server."""

    def __init__(self, url: str | os.PathLike[str] | None) -> None:
        text = os.fspath(url or settings.variable("RUNS") or settings.data_dir() / "runs.sqlite").strip()
        self.file: Path | None = None
        self._options: dict[str, Any]
        if re.match(r"postgres(ql)?(\+\w+)?://", text):
            try:
                self._driver = importlib.import_module("psycopg")
            except ImportError as error:
                raise MissingExtraError("A ledger in PostgreSQL", "postgres") from error
            self.name, self.former_name, self._options = _postgres_options(text)
        else:
            self._driver = importlib.import_module("sqlite3")
            self.file = _sqlite_file(text)
            self.name = self.former_name = str(self.file)
            # The rollback journal stays: WAL needs shared memory, which a home folder on NFS does not give.
            self._options = {"database": self.file, "timeout": LOCK_SECONDS, "isolation_level": None}
        self._begin = _BEGIN_IN_SQLITE if self.file else _BEGIN_IN_POSTGRES
        self._up_to_date = False

    @contextlib.contextmanager
    def without_creating(self) -> Iterator[None]:
        """For a command that adds no rows. A missing file reads as empty, and a mistyped path is left as it was."""
        if self.file and not self.file.exists():
            with tempfile.TemporaryDirectory() as folder:
                self._options["database"] = Path(folder, "empty.sqlite")
                try:
                    yield
                finally:
                    self._options["database"], self._up_to_date = self.file, False
            return
        if self.file:
            with self._explained(), contextlib.closing(self._connect()) as raw:
                names = [name for (name,) in raw.execute("SELECT name FROM sqlite_master")]
            if names and VERSION_TABLE not in names:
                raise LedgerError(
                    f"There is no ledger at {self.file}: that database is another program's. "
                    "Check the path in --ledger or TENSORWAY_RUNS."
                )
        yield

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._explained():
            if self.file and not self._up_to_date:
                self._options["database"].parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(self._connect()) as raw:
                connection = Connection(raw, is_sqlite=bool(self.file))
                self._bring_up_to_date(connection)
                if not self.file:
                    connection.execute(_EXACT_VALUES)
                yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction, with no other writer beside it, that is on disk when the block ends."""
        with self.reading() as connection:
            for statement in self._begin:
                connection.execute(statement)
            yield connection
            connection.commit()

    @contextlib.contextmanager
    def pushing(self, wait_seconds: float) -> Iterator[bool]:
        """Takes the lock that lets one push run at a time, and tells whether it did. It ends with its holder."""
        with self.reading() as connection:
            if self.file:
                with Path(f"{self.file}.push-lock").open("a") as file:
                    yield _poll(lambda: _try_flock(file.fileno()), wait_seconds)
            else:
                attempt = f"SELECT pg_try_advisory_xact_lock({_PUSH_LOCK})"
                yield _poll(lambda: connection.execute(attempt)[0][0], wait_seconds)

    def _connect(self) -> Any:
        return self._driver.connect(**self._options)

    def _bring_up_to_date(self, connection: Connection) -> None:
        if self._up_to_date:
            return
        exists = "SELECT 1 FROM sqlite_master WHERE name = ?" if self.file else "SELECT 1 WHERE to_regclass(?) > 0"
        found = connection.execute(exists, [VERSION_TABLE]) and connection.execute(f"SELECT * FROM {VERSION_TABLE}")
        connection.commit()
        revision = found[0][0] if found else "0"
        if not (revision.isdigit() and int(revision) <= int(REVISION)):
            raise VersionError(
                f"The ledger {self.name} has version {revision!r}, and this release knows up to {REVISION}. "
                "Upgrade Tensorway."
            )
        if revision != REVISION:
            from tensorway.runs.db.migrations import upgrade

            upgrade("sqlite" if self.file else "postgresql+psycopg", self._connect, self._begin, VERSION_TABLE)
        self._up_to_date = True

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._driver.Error as error:
            cause = str(error).strip().split("\n")[0].rstrip(".")
            state = getattr(error, "sqlstate", None) or "08"
            lost = isinstance(error, self._driver.OperationalError) and state.startswith(("08", "57P", "53300"))
            if not self.file and lost and not _LASTING.search(cause):
                raise LedgerDownError(f"PostgreSQL at {self.name} cannot be reached ({cause}).") from error
            raise LedgerError(
                f"The ledger {self.name} cannot be used: {cause}. Mend that, or name another in TENSORWAY_RUNS."
            ) from error


def _sqlite_file(text: str) -> Path:
    if "://" in text:
        url = re.fullmatch(r"sqlite(?:\+\w+)?:///([^?]*).*", text)
        text = urllib.parse.unquote(url[1]) if url else ""
    elif _MEANT_FOR_POSTGRES.search(text):
        text = ""
    if text in ("", ":memory:"):
        raise UsageError(_BAD_URL)
    return settings.typed_path(text).absolute()


def _postgres_options(text: str) -> tuple[str, str, dict[str, Any]]:
    """The ledger's name, its name in the first release, and psycopg's arguments.

    A name holds no password, and names the ledger's folder of unsent rows.
    """
    import sqlalchemy as sa

    if _AT_IN_PASSWORD.match(text):
        raise UsageError(f"{_BAD_URL} Write an @ in the password as %40.")
    try:
        url = sa.make_url(text).set(drivername="postgresql+psycopg")
        _, given = url.get_dialect()().create_connect_args(url)
    except (sa.exc.ArgumentError, ValueError):
        raise UsageError(_BAD_URL) from None
    bare = sa.URL.create("postgresql", url.username, None, url.host, url.port, url.database)
    name = bare.set(query=_whereabouts(url.query, given))
    former_name = bare.set(query={key: url.query[key] for key in ("host", "port", "options") if key in url.query})
    defaults = {"connect_timeout": CONNECT_SECONDS, "tcp_user_timeout": 30_000, "keepalives_idle": 30}
    # A plan that was prepared while a table was small would scan it whole all through a large import.
    return str(name), str(former_name), {**defaults, **given, "client_encoding": "utf8", "prepare_threshold": None}


def _whereabouts(query: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What a URL's query and the environment add to its user, host, port and database to say which ledger it is."""
    found = {key: os.environ.get(variable) for key, variable in _WHEREABOUTS.items() if key not in given}
    if found.get("port") == "5432":
        del found["port"]
    found |= {key: query[key] for key in _WHEREABOUTS if key in query}
    if not found.get("service"):
        found["servicefile"] = None
    if isinstance(options := found.get("options"), str):
        found["options"] = _HARMLESS_OPTION.sub("", options).strip()
    return {key: value for key, value in found.items() if value}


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
