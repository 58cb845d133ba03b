"""Writes that wait on this host while PostgreSQL is down: one file for each, in a folder for that ledger."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from tensorway import settings
from tensorway.errors import VersionError
from tensorway.runs.errors import InvalidRowError
from tensorway.runs.schema import TABLES, Place, Row, table_of

VERSION = 2


def lasting_folder() -> Path | None:
    """Only the user knows which folder outlives the job: in a container, the default one does not."""
    return settings.path_variable("RUNS_SPOOL")


def _folders(ledger_name: str) -> list[Path]:
    """Where rows are kept now, and then where else they may wait."""
    roots = filter(None, [lasting_folder(), settings.data_dir() / "unsent-runs"])
    return list(dict.fromkeys(root / hashlib.sha256(ledger_name.encode()).hexdigest()[:16] for root in roots))


def keep(ledger_name: str, place: Place, rows: Sequence[Row], *, addressed: bool = False) -> Path:
    folder = _folders(ledger_name)[0]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{time.time_ns()}-{os.urandom(4).hex()}.json"
    entries = [[(table := table_of(type(row))).name, table.values(row)] for row in rows]
    with path.with_suffix(".part").open("w") as file:
        content = {"version": VERSION, "ledger": ledger_name, "place": place, "addressed": addressed, "rows": entries}
        json.dump(content, file, default=str)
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


def waiting(ledger_name: str, former_name: str | None = None) -> list[Path]:
    """Oldest first, so that an id is registered before the run that names it.

    What the first release kept is under `former_name`. Later files there are those of the ledger that has it now.
    """
    paths = _files(ledger_name)
    if former_name and former_name != ledger_name:
        paths += filter(_may_be_of_first_release, _files(former_name))
    return sorted(paths, key=lambda path: path.name)


def _files(ledger_name: str) -> list[Path]:
    return [path for folder in _folders(ledger_name) for path in folder.glob("*.json")]


def _may_be_of_first_release(path: Path) -> bool:
    try:
        return bool(json.loads(path.read_text())["version"] == 1)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return True  # `read` will say what is wrong with it.


def read(path: Path) -> tuple[Place, list[Row], bool]:
    """The place, the rows, which have yet to be cleaned, and whether their writer named the place."""
    try:
        content = json.loads(path.read_text())
        if content["version"] not in range(1, VERSION + 1):
            raise VersionError(f"It has version {content['version']!r}, past {VERSION}. Upgrade Tensorway.")
        rows = [TABLES[name].make(values) for name, values in content["rows"]]
        return Place(*content["place"]), rows, content.get("addressed") is True
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidRowError(f"It is damaged ({error}). Mend or remove it.") from None
