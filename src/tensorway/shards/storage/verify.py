"""Reads a shard whole, and holds it against the checksums in its index."""

from dataclasses import dataclass, field

import numpy as np

from tensorway.shards.errors import ShardError, describe
from tensorway.shards.format import index, scan
from tensorway.shards.storage.catalog import ACCEPT_CHANGE, Catalog
from tensorway.shards.storage.files import File

MAX_NAMED_MEMBERS = 20


@dataclass
class CheckResult:
    shard: str
    samples: int = 0
    # Without an index there are no checksums, and only the file's own structure can be checked.
    has_index: bool = False
    problems: list[str] = field(default_factory=list)


def verify(file: File, catalog: Catalog) -> CheckResult:
    """Changes nothing: an index rebuilt now would vouch for the damage."""
    result = CheckResult(file.name)
    try:
        size = file.stamp().size
        with file.open(size, catalog.folder) as stream:
            found = scan.scan(file.name, stream, size)
        stored = list(catalog.stored(file))
        result.samples, result.has_index = found.header.samples, bool(stored)
        if stored and all(each.header.digest != found.header.digest for each in stored):
            result.problems = [f"{file.name}: {problem}. {ACCEPT_CHANGE}" for problem in _differences(stored[0], found)]
    except (ShardError, OSError) as error:
        result.problems = [str(error) if isinstance(error, ShardError) else f"{file.name}: {describe(error)}"]
    return result


def _differences(stored: index.Index, found: index.Index) -> list[str]:
    *places, checksums = found.columns()
    *stored_places, stored_checksums = stored.columns()
    if stored.layouts != found.layouts or not all(map(np.array_equal, places, stored_places)):
        return [f"it has {found.header.samples:,} samples, and its index {stored.header.samples:,}, laid out otherwise"]
    layout, base, distance, _ = places
    layouts, keys = found.layouts, found.keys()
    counts = index.field_counts(layouts)[layout]
    firsts = counts.cumsum() - counts
    rows = np.flatnonzero(checksums != stored_checksums)
    problems = []
    for row in rows[:MAX_NAMED_MEMBERS]:
        sample = firsts.searchsorted(row, "right") - 1
        suffix = layouts[layout[sample]][row - firsts[sample]]
        name = repr(keys[sample] if row == firsts[sample] else f"{keys[sample]}.{suffix}")
        name = {"jsonl": f"row {sample:,}", "parquet": "the chunk"}.get(found.header.format, name)
        problems.append(f"{name} at offset {base[sample] + distance[row]} does not match its checksum")
    if len(rows) > MAX_NAMED_MEMBERS:
        problems.append(f"{len(rows) - MAX_NAMED_MEMBERS:,} more do not match their checksums")
    return problems or ["its keys are not those in its index"]
