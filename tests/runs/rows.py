"""Runs for the tests to write."""

import itertools
import random
from datetime import UTC, datetime, timedelta

from tensorway.runs import Run

IDS = ("--model", "llama", "--hardware", "a3", "--software", "jax")
KEYWORDS = {"model_id": "llama", "hardware_id": "a3", "software_id": "jax", "number_of_chips": 8}

_numbers = itertools.count()


def run(run_id=None, **fields):
    needed = {"model_id": "llama", "software_id": "jax", "hardware_id": "a3", "hardware_num_chips": 8}
    needed |= {"result_success": True, "update_person_ldap": "ci"}
    return Run(**{"run_id": f"made-{next(_numbers)}" if run_id is None else run_id, **needed, **fields})


def nightly(values, *, name="night", field="metrics_mfu", **fields):
    """One run a day from 1 January 2025, with the ids night-0, night-1, ..."""
    first = datetime(2025, 1, 1, tzinfo=UTC)
    return [
        run(
            f"{name}-{day}", start_time=first + timedelta(days=day), git_commit=f"{day:07x}", **{field: value}, **fields
        )
        for day, value in enumerate(values)
    ]


def noisy(levels, noise=0.003):
    chance = random.Random(0)
    return [level * chance.gauss(1, noise) for level in levels]


# Levels of MFU, and the days on which the first slow run may be.
SLOWDOWNS = {
    "three small steps": ([0.4 * 0.976 ** (day // 15) for day in range(60)], [15]),
    "a loss and a smaller gain": ([0.4] * 20 + [0.368] * 20 + [0.3754] * 20, [20]),
    "a drift": ([0.4 * (1 - day / 1000) for day in range(100)], range(5, 50)),
    "a dip long before": ([0.4] * 15 + [0.37] * 10 + [0.4] * 15 + [0.36] * 15, [40]),
    "the newest run": ([0.4] * 30 + [0.36], [30]),
}
