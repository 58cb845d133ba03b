"""The calls to BigQuery, through Google's client."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

from tensorway.errors import MissingExtraError
from tensorway.runs.bigquery.settings import BigQuery
from tensorway.runs.errors import BigQueryError
from tensorway.runs.schema import RUNS, Place, Row, TableSchema
from tensorway.runs.text import plain

try:
    import requests
    from google.api_core import exceptions, retry
    from google.auth import exceptions as auth_exceptions
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import bigquery
except ImportError as error:
    raise MissingExtraError("BigQuery", "bigquery") from error

T = TypeVar("T")

# Tensorway's additions to the schema, which a table made by benchmark_db_writer lacks.
OWN_COLUMNS = ("git_commit", "named_metrics")

_MAX_TIMEOUT_SECONDS = 1e6  # A socket's timeout overflows on much more.
_TYPES = {str: "STRING", int: "INTEGER", float: "FLOAT", bool: "BOOLEAN", datetime: "TIMESTAMP", dict: "JSON"}
_TRANSIENT_REASONS = {"backendError", "internalError", "rateLimitExceeded", "timeout", "stopped", "badGateway"}
_TRANSIENT = (
    exceptions.ServerError,
    exceptions.TooManyRequests,
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
    auth_exceptions.TransportError,
    TimeoutError,
)
_FAULTS = (exceptions.GoogleAPIError, auth_exceptions.GoogleAuthError, requests.RequestException, TimeoutError)
# The client's own retries would resend a batch whose reply was lost, without looking whether it had arrived.
_NO_RETRY: Any = None


class UnreachableError(BigQueryError):
    """A fault that other tables would meet too."""


class TryAgainError(Exception):
    """Some rows of a request met a passing fault."""


def columns_of(table: TableSchema) -> dict[str, type]:
    return {name: kind for name, kind in table.columns.items() if name not in ("excluded", "accepted")}


def as_json(table: TableSchema, row: Row, left_out: Sequence[str]) -> dict[str, Any]:
    values = {name: getattr(row, name) for name in columns_of(table) if name not in left_out}
    return {
        name: value.isoformat()
        if isinstance(value, datetime)
        else json.dumps(value)
        if isinstance(value, dict)
        else value
        for name, value in values.items()
        if value is not None
    }


class Dataset:
    """One dataset. A call waits at most `timeout_seconds` for an answer, and `retrying` tries again for as long."""

    def __init__(self, config: BigQuery, place: Place, timeout_seconds: float) -> None:
        self.place = place
        self._timeout = min(timeout_seconds, _MAX_TIMEOUT_SECONDS)
        self._created: set[TableSchema] = set()
        credentials = config.credentials
        if credentials is None and (config.endpoint or "").startswith("http://"):
            credentials = AnonymousCredentials()  # type: ignore[no-untyped-call]
        try:
            options = {"api_endpoint": config.endpoint}
            self._client = bigquery.Client(project=place.project, credentials=credentials, client_options=options)
        except auth_exceptions.GoogleAuthError as error:
            raise UnreachableError(
                f"BigQuery needs credentials ({_cause(error)}). "
                "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
            ) from error

    def close(self) -> None:
        self._client.close()  # type: ignore[no-untyped-call]

    def retrying(self, table: TableSchema, call: Callable[[], T]) -> T:
        def is_passing(error: Exception) -> bool:
            reasons = {each.get("reason") for each in getattr(error, "errors", ()) if isinstance(each, dict)}
            # Streaming learns of a new table some time after it is made.
            is_new = isinstance(error, exceptions.NotFound) and table in self._created
            return is_new or bool(reasons & _TRANSIENT_REASONS) or isinstance(error, (TryAgainError, *_TRANSIENT))

        try:
            return retry.Retry(is_passing, initial=0.1, maximum=8, timeout=self._timeout)(call)()
        except exceptions.RetryError as error:
            message = f"BigQuery did not answer for {self._name(table)} in {self._timeout:g} s"
            raise UnreachableError(f"{message}: {_cause(error.cause)}.") from error
        except _FAULTS as error:
            raise BigQueryError(f"BigQuery refused {self._name(table)}: {_cause(error)}.") from error

    def prepare(self, table: TableSchema) -> list[str]:
        """Creates the table if it is missing, and returns its columns. One that exists is never altered."""
        options: dict[str, Any] = {"retry": _NO_RETRY, "timeout": self._timeout}
        try:
            found = self._client.get_table(self._name(table), **options)
        except exceptions.NotFound:
            try:
                self._client.get_dataset(bigquery.DatasetReference(*self.place), **options)
            except exceptions.NotFound:
                self._client.create_dataset(bigquery.DatasetReference(*self.place), exists_ok=True, **options)
            schema = [
                bigquery.SchemaField(name, _TYPES[kind], mode="REQUIRED" if name == table.key else "NULLABLE")
                for name, kind in columns_of(table).items()
            ]
            found = self._client.create_table(bigquery.Table(self._name(table), schema), exists_ok=True, **options)
            self._created.add(table)
        return [field.name for field in found.schema]

    def lookup(self, table: TableSchema, ids: Sequence[str], columns: Sequence[str]) -> dict[str, dict[str, Any]]:
        names = ", ".join(f"`{name}`" for name in (table.key, *columns))
        sql = f"SELECT {names} FROM `{self._name(table)}` WHERE `{table.key}` IN UNNEST(@ids)"
        rows = self._query(sql, [bigquery.ArrayQueryParameter("ids", "STRING", list(ids))])
        return {row[table.key]: row for row in rows}

    def registered(self, table: TableSchema) -> list[dict[str, Any]]:
        assert table is not RUNS
        try:
            return self._query(f"SELECT * FROM `{self._name(table)}`", [])
        except exceptions.NotFound:
            return []

    def insert(
        self, table: TableSchema, rows: Mapping[str, dict[str, Any]], insert_ids: Sequence[str]
    ) -> dict[str, str | None]:
        """Returns the ids that were not accepted: each with the reason, or with None if it is worth another try."""
        failures = self._client.insert_rows_json(
            self._name(table),
            list(rows.values()),
            row_ids=insert_ids,
            skip_invalid_rows=True,
            retry=_NO_RETRY,
            timeout=self._timeout,
        )
        ids, refused = list(rows), {}
        for failure in failures:
            lasting = [each for each in failure["errors"] if each.get("reason") not in _TRANSIENT_REASONS]
            reasons = (
                ": ".join(filter(None, [each.get("location"), each.get("message") or each.get("reason")]))
                for each in lasting
            )
            refused[ids[failure["index"]]] = plain("; ".join(reasons)) if lasting else None
        return refused

    def _query(self, sql: str, parameters: list[Any]) -> list[dict[str, Any]]:
        config = bigquery.QueryJobConfig(query_parameters=parameters, use_query_cache=False)
        rows = self._client.query_and_wait(
            sql,
            job_config=config,
            api_timeout=self._timeout,
            wait_timeout=self._timeout,
            retry=_NO_RETRY,
            job_retry=_NO_RETRY,
        )
        return [dict(row.items()) for row in rows]

    def _name(self, table: TableSchema) -> str:
        return f"{self.place}.{table.name}"


def _cause(error: BaseException) -> str:
    while isinstance(error, requests.ConnectionError) and error.__context__:
        # The reason lies under three layers of wrappers.
        while error.__context__:
            error = error.__context__
    return plain(str(getattr(error, "message", None) or error).split("\n")[0][:400].rstrip("."))
