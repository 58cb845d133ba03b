"""Keeps the figures of `tensorway bench` as runs."""

import dataclasses
import hashlib
import json
import math
import platform
import re
from collections.abc import Mapping
from pathlib import Path

from tensorway import host
from tensorway.runs import metrics
from tensorway.runs.context import new_run_id
from tensorway.runs.ledger import Ledger
from tensorway.runs.results import Receipt
from tensorway.runs.schema import HARDWARE, MODELS, RUNS, SOFTWARE
from tensorway.settings import VERSION, variable


def record_benchmark(benchmark: str, figures: Mapping[str, float], settings: Mapping[str, object]) -> Receipt:
    """The benchmark with its settings is the model, and the kind of host the hardware; both register themselves."""
    described = json.dumps(settings, sort_keys=True, default=str)
    model_id = f"bench-{benchmark}-{_digest(described)}"
    # Not the host's name, which changes with each CI container.
    processor, cores = _processor(), host.cpu_allowance()
    hardware_id = f"{platform.machine()}-{_digest(processor)}"
    finite = {name: value for name, value in figures.items() if math.isfinite(value)}
    run = {
        "run_id": new_run_id(),
        "model_id": model_id,
        "hardware_id": hardware_id,
        "software_id": "tensorway",
        "hardware_num_chips": cores,
        "result_success": True,
        "run_source": "tensorway bench",
        "workload_type": benchmark,
        "workload_others": described,
        "configs_container_version": f"tensorway {VERSION}",
        # The working directory's commit would say nothing about Tensorway's speed.
        "git_commit": variable("COMMIT"),
        "named_metrics": {name: value for name, value in finite.items() if name not in metrics.COLUMNS},
        **{column: finite.get(name) for name, column in metrics.COLUMNS.items()},
    }
    rows = [
        RUNS.make(run),
        MODELS.make({"model_id": model_id, "name": f"tensorway bench {benchmark}", "details": described}),
        HARDWARE.make({"hardware_id": hardware_id, "chip_name": processor, "hardware_type": "CPU"}),
        SOFTWARE.make({"software_id": "tensorway", "os": "Linux"}),
    ]
    receipt = Ledger().write(rows)
    return dataclasses.replace(receipt, ids=receipt.ids[:1], added=1)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]


def _processor() -> str:
    found = re.search(r"(?m)^(?:model name|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()
