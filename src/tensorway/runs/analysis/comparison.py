"""What differs between two runs, apart from their figures."""

import json

from tensorway.runs.metrics import COLUMNS
from tensorway.runs.schema import RUNS, Run

_NOT_SETTINGS = {"run_id", "named_metrics", "metrics_other", "update_timestamp", *COLUMNS.values()}


def differing_settings(old: Run, new: Run) -> dict[str, tuple[object, object]]:
    """A column that holds a JSON object in both runs, as a configuration or environment does, is compared by key."""
    found: dict[str, tuple[object, object]] = {}
    before, after = RUNS.as_dict(old), RUNS.as_dict(new)
    for name in RUNS.columns:
        one, other = (None if values[name] == "" else values[name] for values in (before, after))
        if name in _NOT_SETTINGS or one == other:
            continue
        left, right = _as_object(one), _as_object(other)
        if left is None or right is None:
            found[name] = one, other
        else:
            keys = (key for key in left | right if left.get(key) != right.get(key))
            found |= {f"{name}.{key}": (left.get(key), right.get(key)) for key in keys}
    return found


def _as_object(value: object) -> dict[str, object] | None:
    try:
        parsed = json.loads(value) if isinstance(value, str) else None
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
