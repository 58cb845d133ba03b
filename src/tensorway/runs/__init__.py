"""A ledger of benchmark results: SQLite with no set-up, PostgreSQL by URL, and BigQuery from an outbox."""

from tensorway.runs.bigquery.settings import BigQuery
from tensorway.runs.errors import BigQueryError, InvalidRowError, LedgerError, UnknownIdError
from tensorway.runs.keywords import write_run
from tensorway.runs.ledger import Ledger
from tensorway.runs.results import PushReport, Receipt
from tensorway.runs.schema import HardwareInfo, ModelInfo, Run, SoftwareInfo, StorageInfo

__all__ = [
    "BigQuery",
    "BigQueryError",
    "HardwareInfo",
    "InvalidRowError",
    "Ledger",
    "LedgerError",
    "ModelInfo",
    "PushReport",
    "Receipt",
    "Run",
    "SoftwareInfo",
    "StorageInfo",
    "UnknownIdError",
    "write_run",
]
