"""Turns what callers pass into what is stored, or says which fields cannot be right."""

import dataclasses
import decimal
import functools
import json
import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from configparser import ConfigParser
from datetime import UTC, date, datetime
from typing import Any, TypeVar

from tensorway.runs import metrics
from tensorway.runs.context import current_user
from tensorway.runs.errors import InvalidRowError
from tensorway.runs.names import KEYWORD_OF
from tensorway.runs.schema import RUNS, Row, Run, TableSchema, table_of
from tensorway.runs.secrets import names_a_credential
from tensorway.runs.text import plain
from tensorway.units import MIB, format_size

MAX_ID_CHARACTERS = 256
MAX_TEXT_CHARACTERS = 4 * MIB

R = TypeVar("R", bound=Row)

_IDS = frozenset(["run_id", "model_id", "hardware_id", "software_id", "storage_id", "experiment_id"])
_NEEDED_IN_A_RUN = ("run_id", "model_id", "hardware_id", "software_id", "hardware_num_chips", "result_success")
# What callers pass for "not measured", and no measurement can be.
_UNKNOWN = {"metrics_tokens_per_second": -1, "metrics_e2e_time": 0, "metrics_step_time": 0}
# How schedulers, experiment trackers and people say that a run ended.
_SUCCEEDED = "y ok done complete completed finished success successful succeeded pass passed"
_FAILED = "n error crashed fail failed failure aborted killed cancelled canceled timeout oom"
_FAILED += " preempted node_fail out_of_memory"
_OUTCOMES = dict.fromkeys(_SUCCEEDED.split(), True) | dict.fromkeys(_FAILED.split(), False)


class _BadValueError(Exception):
    """The rest of a sentence that starts with the field and its value."""


def clean(row: R, notes: list[str] | None = None) -> R:
    """Returns a copy with plain types, no secrets and the time of writing. One error names every bad field.

    What it takes out, it tells in `notes`.
    """
    table = table_of(type(row))
    cleaned: R = clean_row(table, table.values(row), [] if notes is None else notes)
    return cleaned


def clean_row(table: TableSchema, given: Mapping[str, Any], notes: list[str]) -> Any:
    """As `clean`, from some of a row's fields. An import has a few of them, and need not pay for the rest."""
    values, problems = dict(given), []
    if table is RUNS:
        _set_aside_divergence(values, notes)
    for name, value in values.items():
        if value is None:
            continue
        convert = _convert_short_text if type(value) is str and len(value) < 40 else _convert
        try:
            values[name], secrets = convert(name, table.columns[name], value)
        except _BadValueError as problem:
            # Errors end up in CI's logs.
            is_private = name == "configs_env" or (name == "named_metrics" and isinstance(value, Mapping))
            shown = f"a {type(value).__name__}" if is_private else reprlib.repr(value)
            problems.append(f"{_label(name)} is {shown}, {problem}")
        else:
            if secrets:
                notes.append(plain(f"Redacted {', '.join(secrets[:50])}{', ...' * (len(secrets) > 50)} in {name}."))
    for name in _NEEDED_IN_A_RUN if table is RUNS else (table.key,):
        if values.get(name) is None or (isinstance(values[name], str) and not values[name]):
            problems.append(f"{_label(name)} is missing.")
    if problems:
        raise InvalidRowError(" ".join(problems))
    values["update_timestamp"] = values.get("update_timestamp") or datetime.now(UTC)
    values["update_person_ldap"] = values.get("update_person_ldap") or current_user()
    cleaned = table.make(values)
    if isinstance(cleaned, Run):
        cleaned.named_metrics = _numbers_in(cleaned.metrics_other) | (cleaned.named_metrics or {}) or None
    return cleaned


def clean_value(name: str, kind: type, value: object) -> Any:
    """One field as it would be stored, so that a query finds what the same value wrote."""
    try:
        return None if value is None else _convert(name, kind, value)[0]
    except _BadValueError as problem:
        raise InvalidRowError(f"{name} is {reprlib.repr(value)}, {problem}") from None


def _label(name: str) -> str:
    keyword = KEYWORD_OF.get(name, name)
    return name if keyword in name else f"{name} ({keyword})"


def _set_aside_divergence(values: dict[str, Any], notes: list[str]) -> None:
    """A failed run may have figures that are not finite, and a run whose loss is not finite has failed."""
    named = values.get("named_metrics")
    named = named if isinstance(named, Mapping) else {}
    in_columns: dict[str, Any] = {name: values.get(name) for name in metrics.COLUMNS.values()}
    # Elsewhere in that free text, NaN may only mean that something was not measured.
    other = _object_in(values.get("metrics_other"))
    losses = {name: other[name] for name in ("loss", "train_loss", "train/loss", "final_loss") if name in other}
    figures = {**losses, **in_columns, **named}
    odd = {name: float(value) for name, value in figures.items() if _is_not_finite(value)}
    if not odd:
        return
    if _outcome(values.get("result_success")) is not False and not any(map(metrics.is_loss, map(str, odd))):
        return
    cause = ", ".join(f"{name} is {value}" for name, value in odd.items())
    values |= {name: None for name in in_columns if name in odd}
    values["named_metrics"] = {name: value for name, value in named.items() if name not in odd}
    values["result_success"] = False
    if cause not in str(values.get("result_error")):  # An export says so already.
        values["result_error"] = "; ".join(map(str, filter(None, [values.get("result_error"), cause])))
    notes.append(plain(f"The run is stored as failed, with the error: {cause}."))


def _is_not_finite(value: Any) -> bool:
    try:
        return value is not None and not math.isfinite(float(value))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def _convert(name: str, kind: type, value: Any) -> tuple[Any, Sequence[str]]:
    """The value as it is stored, and the names of the secrets that it lost."""
    if getattr(value, "ndim", None) == 0:  # A scalar of NumPy, torch or JAX.
        value = value.item()
    if name in _IDS:
        return _identifier(value), ()
    if isinstance(value, str) and not value.strip():
        return _text(value) if kind is str else None, ()
    if name == "named_metrics":
        return _named_metrics(value)
    if kind in (str, dict):
        from tensorway.runs.ingest.redact import redact  # Its patterns take as long to compile as a query to run.

        text, secrets = redact(_text(value), environment=name == "configs_env")
        return text if kind is str else _json_object(text), secrets
    if kind in (int, float):
        return _quantity(name, kind, value), ()
    return _truth(value) if kind is bool else _timestamp(value), ()


# An import repeats the same few short texts in every row.
_convert_short_text = functools.lru_cache(maxsize=1024)(_convert)


def _text(value: object) -> str:
    if type(value) is str and len(value) <= MAX_TEXT_CHARACTERS and value.isprintable():
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        value = {_decoded(key): _decoded(each) for key, each in value.items()}
    if isinstance(value, dict | list | tuple):
        try:
            value = json.dumps(value, default=str, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise _BadValueError(f"which JSON cannot hold ({error}).") from None
    text = str(_decoded(value))
    if len(text) > MAX_TEXT_CHARACTERS:
        raise _BadValueError(f"which is over {format_size(MAX_TEXT_CHARACTERS)}. Store a link to it instead.")
    # PostgreSQL holds no NUL, and UTF-8 none of the surrogates that os.environ has for stray bytes.
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\u0000")


def _decoded(value: object) -> object:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _identifier(value: object) -> str:
    text = _text(value).strip()
    if len(text) > MAX_ID_CHARACTERS:
        raise _BadValueError(f"which is over {MAX_ID_CHARACTERS} characters.")
    return text


def _number(value: Any) -> float:
    if type(value) is float and math.isfinite(value):
        return value
    try:
        if isinstance(value, bool) or not isinstance(value, numbers.Real | decimal.Decimal | str):
            raise ValueError
        number = float(value)
    except (ValueError, OverflowError):
        raise _BadValueError("which is not a number.") from None
    if not math.isfinite(number):
        raise _BadValueError("which is not a finite number. Leave it out, or mark the run as failed.")
    return number


def _quantity(name: str, kind: type, value: Any) -> float | None:
    number = _number(value)
    if number == _UNKNOWN.get(name):
        return None
    # Frameworks write -1 for "no limit".
    if number < 0 and not (number == -1 and name in ("max_steps", "max_epochs")):
        raise _BadValueError("but cannot be negative.")
    if name == "metrics_mfu" and number > 1:
        raise _BadValueError(f"but MFU is a fraction from 0 to 1. For {number:g}%, write {number / 100:g}.")
    if kind is float:
        return number
    if number >= 2**63:
        raise _BadValueError("which is too large.")
    if name == "hardware_num_nodes":
        return math.ceil(number)  # Callers divide chips by 8, and half a node still takes a node.
    if name == "bf_16_tflops":
        return round(number)  # Data sheets say 989.4.
    if not number.is_integer():
        raise _BadValueError("but must be a whole number.")
    return value if isinstance(value, int) else int(number)


def _outcome(value: Any) -> bool | None:
    word = str(value.item() if getattr(value, "ndim", None) == 0 else value).strip().lower()
    return ConfigParser.BOOLEAN_STATES.get(word, _OUTCOMES.get(word))


def _truth(value: object) -> bool:
    if (truth := _outcome(value)) is None:
        raise _BadValueError("which is neither true nor false. Write true or false.")
    return truth


def _timestamp(value: object) -> datetime:
    """As everywhere in Python, a datetime with no zone is local time. Text with no zone is UTC."""
    try:
        if isinstance(value, datetime):
            return value.astimezone(UTC)
        if isinstance(value, str | date):
            parsed = datetime.fromisoformat(str(value).strip().removesuffix(" UTC"))
            return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
        return datetime.fromtimestamp(_number(value), UTC)
    except (ValueError, OverflowError, OSError):
        raise _BadValueError("which is not a time. Write it like 2025-03-31T14:00:00Z.") from None


def _json_object(text: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise _BadValueError("which is not a dict that JSON can hold.")
    return parsed


def _named_metrics(value: object) -> tuple[dict[str, float], list[str]]:
    if not isinstance(value, Mapping):
        raise _BadValueError("which is not a dict of names and numbers.")
    named, secrets = dict[str, float](), dict[str, None]()
    for key, each in value.items():
        name, found = _metric_name(_identifier(key))
        secrets |= dict.fromkeys(found)
        if not found and names_a_credential(name):
            secrets[name] = None
            continue
        while found and name in named:  # Two tests may differ only in a secret.
            name = f"_{name}"
        if not name or name in metrics.COLUMNS:
            raise _BadValueError(f"but the name {name!r} is {'taken by a column' if name else 'empty'}.")
        try:
            if each is not None:
                named[name] = _number(each.item() if getattr(each, "ndim", None) == 0 else each)
        except _BadValueError as problem:
            raise _BadValueError(f"where {name!r} is {reprlib.repr(each)}, {problem}") from None
    return named, list(secrets)


@functools.lru_cache(maxsize=1024)
def _metric_name(name: str) -> tuple[str, list[str]]:
    from tensorway.runs.ingest.redact import redact_name

    return redact_name(name)


def _object_in(value: object) -> dict[str, Any]:
    """`metrics_other` is free text, but mostly a JSON object."""
    try:
        parsed = json.loads(_text(value)) if value else None
    except (_BadValueError, ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _numbers_in(text: str | None) -> dict[str, float]:
    return {
        _identifier(name): float(value)
        for name, value in _object_in(text).items()
        if type(value) in (int, float) and abs(value) < 1e300
        if 0 < len(_text(name).strip()) <= MAX_ID_CHARACTERS and name.strip() not in metrics.COLUMNS
    }
