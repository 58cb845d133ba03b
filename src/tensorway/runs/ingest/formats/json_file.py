"""JSON as one object, an array of them, or one after another; and those that no tool's reader knows, as a table."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tensorway.runs.ingest.source import Source
from tensorway.runs.ingest.table import field_of

_ENVIRONMENT = ("env", "environ", "environment", "env_vars")
_SPACE = re.compile(r"\s*")
_STARTS = re.compile(r"""\s*(\[\s*(\]\s*\Z|\{)|\{\s*["}])""")


def starts(head: str) -> bool:
    """A log's line may start with a bracket too."""
    return bool(_STARTS.match(head))


def objects(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with the line that it starts on."""
    source.check_size(",[{", has_rows=False)
    with source.open(exact=True) as file:
        text = file.read()
    decoder, line, counted, at = json.JSONDecoder(), 1, 0, 0

    def next_mark() -> str:
        nonlocal at
        at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        return text[at : at + 1]

    in_array = False
    while mark := next_mark():
        if mark in (",]" if in_array else "["):
            in_array, at = mark != "]", at + 1
            continue
        line, counted = line + text.count("\n", counted, at), at
        try:
            found, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise source.error(error.lineno, f"It is not JSON ({error.msg}).") from None
        except (ValueError, RecursionError):
            raise source.error(line, "It nests too deeply, or holds an endless number.") from None
        if not isinstance(found, dict):
            raise source.error(line, "It is not a JSON object, as each run must be.")
        yield line, found
    if in_array:
        raise source.error(line, "It ends before its array does.")


def flattened(record: Mapping[str, Any]) -> dict[str, Any]:
    """Objects in it become columns of their own, such as eval.loss. Those under `metrics` keep their bare names."""
    columns: dict[str, Any] = {}
    for name, value in record.items():
        field = field_of(name)[0]
        if isinstance(value, dict) and (field == "named_metrics" or name in ("summary", "results")):
            columns |= flattened(value)
        elif isinstance(value, dict) and name in _ENVIRONMENT and "configs_env" not in (*record, *columns):
            columns["configs_env"] = value
        elif isinstance(value, dict) and not field and name not in ("config", "params", "settings", "args", "env"):
            columns |= flattened({f"{name}.{key}": each for key, each in value.items()})
        else:
            columns[name] = value
    return columns
