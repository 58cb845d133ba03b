"""Tells whether two rows are the same one, written twice."""

import json
from collections.abc import Mapping
from datetime import datetime, time
from typing import Any

from tensorway.runs.schema import RUNS, Row, Run, TableSchema
from tensorway.runs.secrets import names_a_credential

LABELS = ("Name", "Tags", "Group", "Description", "Updated")
"""Beside the notes, the columns of Weights & Biases that can change after a run has ended."""

# A retry from another process, or of a run that has been excluded since, is still the same run.
_MAY_DIFFER = {"update_timestamp", "update_person_ldap"}
_MAY_DIFFER_IN_A_RUN = {*_MAY_DIFFER, "configs_env", "git_commit", "excluded", "accepted"}


def differences(table: TableSchema, old: Row, new: Row) -> list[str]:
    ignored = _MAY_DIFFER_IN_A_RUN if table is RUNS else _MAY_DIFFER
    one, other = _compared(table, old), _compared(table, new)
    return [name for name in table.columns if name not in ignored and _essence(one[name]) != _essence(other[name])]


def only_the_peak_moved(run: Run, fields: list[str]) -> bool:
    """An import works MFU out from what is registered at the time. Repeating it later may fill in a missing one."""
    is_derived = run.run_source == "import" and bool(run.metrics_tflops_per_second or run.logs_other)
    return is_derived and {"metrics_mfu", "logs_other"}.issuperset(fields)


def without_labels(values: Mapping[str, Any]) -> dict[str, Any]:
    """A run's name stays unless the moment at which it started tells it from the others."""
    try:
        others = {**json.loads(values.get("workload_others") or "{}")}
    except (ValueError, TypeError, RecursionError):
        return {**values, "logs_comments": None}
    is_timed = isinstance(start := values.get("start_time"), datetime) and start.time() != time.min
    kept = {name: each for name, each in others.items() if name not in LABELS or (name == "Name" and not is_timed)}
    return {**values, "logs_comments": None, "workload_others": kept}


def _compared(table: TableSchema, row: Row) -> dict[str, Any]:
    values = table.values(row)
    if not isinstance(row, Run):
        return values
    # The first release stored such numbers.
    named = row.named_metrics or {}
    values["named_metrics"] = {name: each for name, each in named.items() if not names_a_credential(name)}
    return without_labels(values) if row.run_source == "import" else values


def _essence(value: object) -> object:
    """CSV keeps neither the difference between empty and absent, nor the spaces around a value."""
    return value.strip() or None if isinstance(value, str) else value
