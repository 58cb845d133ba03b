import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from tensorway.runs import InvalidRowError, Ledger
from tensorway.runs.context import current_commit
from tensorway.runs.schema import RUNS, table_named

T = TypeVar("T")


@dataclasses.dataclass
class BigqueryWriterConfig:
    project: str
    dataset: str
    table: str


class DataclassBigQueryWriter(Generic[T]):
    """One table of the ledger. The dataclass may be the caller's own, if the table has each of its fields."""

    def __init__(self, dataclass_type: type[T], config: BigqueryWriterConfig) -> None:
        self.dataclass_type = dataclass_type
        self.table_id = f"{config.project}.{config.dataset}.{config.table}"
        self._table = table_named(config.table)
        self._ledger = Ledger(place=f"{config.project}.{config.dataset}")
        self._fields = [field.name for field in dataclasses.fields(dataclass_type)]  # type: ignore[arg-type]
        if unknown := [name for name in self._fields if name not in self._table.columns]:
            raise InvalidRowError(
                f"{config.table} has no column {', '.join(unknown)}, as {dataclass_type.__name__} has."
            )

    def write(self, rows: Iterable[T]) -> list[str]:
        """Stores all the rows and returns their ids, or raises and stores none."""
        made = [self._table.make({name: getattr(row, name) for name in self._fields}) for row in rows]
        if self._table is RUNS:
            commit = current_commit()
            for run in made:
                run.git_commit = run.git_commit or commit
                if run.metrics_tokens_per_second in (1, "1"):  # The original's callers pass that for "not measured".
                    run.metrics_tokens_per_second = None
        receipt = self._ledger.write(made)
        receipt.announce()
        return receipt.ids

    def query(self, where: Mapping[str, Any] | None = None) -> list[T]:
        rows = self._ledger.query(self._table.row_type, **(where or {}))
        return [self.dataclass_type(**{name: getattr(row, name) for name in self._fields}) for row in rows]

    def query_column(self, column_name: str) -> list[Any]:
        if column_name not in self._table.columns:
            raise KeyError(f"{self._table.name} has no field {column_name!r}")
        return [getattr(row, column_name) for row in self._ledger.query(self._table.row_type)]
