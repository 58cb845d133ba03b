"""What a format's reader is given, and what it gives back."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from tensorway.runs.ingest.source import Source


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    warmup: int | None = None
    join: bool | None = None
    """Whether files, or a table's rows, are parts of one run. By default each format decides."""
    decimal_mark: str | None = None
    day_first: bool | None = None


@dataclass(slots=True)
class ParsedRun:
    """What a tool's output says of one run. The user's flags replace it."""

    source: Source
    values: dict[str, Any]
    """By the names of a `Run`'s fields. A metric's name tells its unit and its direction."""
    notes: list[str] = field(default_factory=list)
    fingerprint: str | None = None
    """The same for the same run, however its file was saved. By default it is made of the values."""
    tokens_per_chip_second: float | None = None
    tokens_per_step: float | None = None


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
