"""The JSON of pytest-benchmark's --benchmark-json and --benchmark-save. A session is a run, and a test a metric."""

from typing import Any

from tensorway.runs.ingest.clean import MAX_ID_CHARACTERS
from tensorway.runs.ingest.parsed import ParsedRun, digest
from tensorway.runs.ingest.source import Source

_SUFFIX = " median_seconds"


def recognises(document: dict[str, Any]) -> bool:
    return "benchmarks" in document and "machine_info" in document


def read(source: Source, document: dict[str, Any]) -> ParsedRun:
    medians = {_metric(each["fullname"]): each["stats"]["median"] for each in document["benchmarks"]}
    if not medians:
        raise source.error(None, "It holds no benchmarks.")
    commit = (document.get("commit_info") or {}).get("id")
    values = {
        "workload_type": "microbenchmark",
        "start_time": document["datetime"],
        "git_commit": None if commit in ("unversioned", "unknown") else commit,
        "configs_other": {name: document.get(name) for name in ("machine_info", "commit_info")},
        "named_metrics": medians,
    }
    return ParsedRun(source, values)


def _metric(test: str) -> str:
    """A test's parameters may make its name longer than a metric's can be."""
    room = MAX_ID_CHARACTERS - len(_SUFFIX)
    return (test if len(test) <= room else f"{test[: room - 9]}~{digest(test)[:8]}") + _SUFFIX
