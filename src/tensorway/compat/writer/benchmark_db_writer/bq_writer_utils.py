import logging
from typing import TypeVar

from tensorway.runs.errors import LedgerDownError
from tensorway.runs.schema import REAL, TEST, table_named
from tensorway.runs.unknown import describe_unknown

from .dataclass_bigquery_writer import BigqueryWriterConfig, DataclassBigQueryWriter

T = TypeVar("T")


def create_bq_writer_object(
    project: str, dataset: str, table: str, dataclass_type: type[T]
) -> DataclassBigQueryWriter[T]:
    return DataclassBigQueryWriter(dataclass_type, BigqueryWriterConfig(project, dataset, table))


def get_db_client(table: str, dataclass_type: type[T], is_test: bool = False) -> DataclassBigQueryWriter[T]:
    return create_bq_writer_object(*(TEST if is_test else REAL), table, dataclass_type)


def validate_id(
    logger: logging.Logger,
    id_value: str,
    table_name: str,
    id_field: str,
    dataclass_type: type[T],
    is_test: bool = False,
) -> bool:
    """Tells whether the id is registered. If not, logs its near matches and the command that registers it."""
    client = get_db_client(table_name, dataclass_type, is_test)
    try:
        if client.query(where={id_field: id_value}):
            return True
    except LedgerDownError:
        return True  # So the caller goes on to its write, which is kept; `push` checks its ids.
    table = table_named(table_name)
    problem = describe_unknown(table, str(id_value), client.query_column(table.key), TEST if is_test else REAL)
    logger.warning("Not registered: %s", problem)
    return False
