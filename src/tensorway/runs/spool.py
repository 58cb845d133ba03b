"""Writes that wait on this host while PostgreSQL is down: one file for each, in a folder for that ledger."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from tensorway import settings
from tensorway.errors import VersionError
from tensorway.runs.clean import clean
from tensorway.runs.errors import InvalidRowError
from tensorway.runs.schema import TABLES, Place, Row, table_of

VERSION = 1


def _folder(ledger_name: str) -> Path:
    return settings.data_dir() / "unsent-runs" / hashlib.sha256(ledger_name.encode()).hexdigest()[:16]


def keep(ledger_name: str, place: Place, rows: Sequence[Row]) -> Path:
    folder = _folder(ledger_name)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{time.time_ns()}-{os.urandom(4).hex()}.json"
    entries = [[(table := table_of(type(row))).name, table.values(row)] for row in rows]
    with path.with_suffix(".part").open("w") as file:
        json.dump({"version": VERSION, "ledger": ledger_name, "place": place, "rows": entries}, file, default=str)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".part").rename(path)
    for each in (folder, folder.parent, folder.parent.parent):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return path


def waiting(ledger_name: str) -> list[Path]:
    """Oldest first, so that an id is registered before the run that names it."""
    return sorted(_folder(ledger_name).glob("*.json"))


def read(path: Path) -> tuple[Place, list[Row]]:
    try:
        content = json.loads(path.read_text())
        if content["version"] != VERSION:
            raise VersionError(f"It has version {content['version']!r}, not {VERSION}. Upgrade Tensorway.")
        return Place(*content["place"]), [clean(TABLES[name].make(values)) for name, values in content["rows"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidRowError(f"It is damaged ({error}). Mend or remove it.") from None
