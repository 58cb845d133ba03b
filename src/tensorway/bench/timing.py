"""How every benchmark takes its times, and the bytes that it takes them on."""

import mmap
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

Name = TypeVar("Name")
Item = TypeVar("Item")

# A prime, so that no two values of a working set are alike.
_NOISE_BYTES = 4_194_301


def take_turns(subjects: Mapping[Name, Callable[[], Item]], rounds: int) -> dict[Name, list[Item]]:
    """Runs each subject once a round, so that the machine's drift falls on all alike. One more round warms up."""
    _, *timed = [{name: run() for name, run in subjects.items()} for _ in range(rounds + 1)]
    return {name: [each[name] for each in timed] for name in subjects}


def time_each(call: Callable[[Item], object], items: Iterable[Item]) -> list[int]:
    """The nanoseconds that the call takes on each item."""
    times = []
    for item in items:
        started = time.perf_counter_ns()
        call(item)
        times.append(time.perf_counter_ns() - started)
    return times


def fill_with_noise(memory: mmap.mmap | memoryview) -> None:
    noise = memoryview(os.urandom(min(len(memory), _NOISE_BYTES)))
    for start in range(0, len(memory), len(noise)):
        memory[start : start + len(noise)] = noise[: len(memory) - start]
