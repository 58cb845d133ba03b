"""MaxText's console logs and metrics files. Fields come and go between its versions, so each is found by name."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tensorway.runs.ingest.parsed import ParsedRun, ReadOptions
from tensorway.runs.ingest.source import Source
from tensorway.runs.ingest.steps import Step, Steps

CONSOLE_MARK = "completed step:"
STEP_TIME_KEY = "perf/step_time_seconds"
MAX_RUN_NAMES = 10_000

# Up to the next field, a quote or a colour code, so that "5,668" is refused and not read as 5.
_VALUE = r"""[ \t]*+([^\s,"'\\\x1b]*+(?:,\d++)?)"""
_STEP = re.compile(rf"{CONSOLE_MARK}[ \t]*+(\d{{1,18}}+)\b.{{0,4096}}?[ ,]seconds:{_VALUE}.*+")
_LOSS, *_RATES = (
    re.compile(f"{name}:{_VALUE}") for name in ("[ ,]loss", "TFLOP/s(?:/device)?", "Tokens/s/device", "total_weights")
)
_RATE_KEYS = ("perf/per_device_tflops_per_sec", "perf/per_device_tokens_per_sec", "learning/total_weights")


def read_console(sources: Sequence[Source], options: ReadOptions) -> Iterator[ParsedRun]:
    for parts in [sources] if options.join else [[each] for each in sources]:
        yield _console_steps(parts).summary(options.warmup)


def read_metrics(sources: Sequence[Source], options: ReadOptions) -> Iterator[ParsedRun]:
    for parts in [[each] for each in sources] if options.join is False else [sources]:
        yield from (steps.summary(options.warmup) for steps in _metrics_steps(parts))


def _console_steps(sources: Sequence[Source]) -> Steps:
    steps, last = Steps(sources[0]), ""
    for source in sources:
        for first_line, block in source.blocks():
            line, counted = first_line, 0
            for found in _STEP.finditer(block):
                try:
                    seconds = float(found[2])
                except ValueError:
                    seconds = None
                # Only a bad step needs its line's number.
                if seconds is None or not 0 < seconds < math.inf:
                    line, counted = line + block.count("\n", counted, found.start()), found.start()
                if seconds is None:
                    if found.end() == len(block):
                        continue  # The job died in mid-line.
                    raise source.error(line, f"seconds is {found[2][:40]!r}, which is not a number.")
                last, step = found[0], int(found[1])
                if steps.wants(step, seconds, source, line):
                    steps.keep(step, Step(seconds, *[_number(each.search(last)) for each in _RATES]))
    steps.loss = _number(_LOSS.search(last))
    return steps


def _metrics_steps(sources: Sequence[Source]) -> list[Steps]:
    """The files are parts of one run, unless their rows have different names in `run_name`."""
    runs: dict[str, Steps] = {}
    # A shell lists step_10 before step_2, but of a repeated step the later one must win.
    for source in sorted(sources, key=_first_step):
        for number, row in _rows(source):
            if row is None:
                next(reversed(runs.values())).notes.append("A last line that was cut short is left out.")
                continue
            name = str(row.get("run_name"))
            steps = runs.get(name) or runs.setdefault(name, Steps(source))
            if len(runs) > MAX_RUN_NAMES:
                raise source.error(number, f"It has over {MAX_RUN_NAMES:,} names in run_name. Split it.")
            step, seconds = _step_of(source, number, row)
            if steps.wants(step, seconds, source, number):
                steps.keep(step, Step(seconds, *(_json_number(row.get(key)) for key in _RATE_KEYS)))
            steps.loss = _json_number(row.get("learning/loss"))
    return list(runs.values())


def _first_step(source: Source) -> int:
    for number, row in _rows(source):
        if row is not None:
            return _step_of(source, number, row)[0]
    raise source.error(None, f"It has no training steps: no row has {STEP_TIME_KEY}.")


def _rows(source: Source) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """The training rows, and None for a last line that a dying job left unfinished."""
    for number, line in source.lines():
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict):
            if row.get(STEP_TIME_KEY) is not None:
                yield number, row
        elif line.endswith("\n"):
            raise source.error(number, "It is not a JSON object, as each line of a metrics file must be.")
        else:
            yield number, None


def _step_of(source: Source, number: int, row: dict[str, Any]) -> tuple[int, float]:
    step, seconds = _json_number(row.get("step")), _json_number(row[STEP_TIME_KEY])
    if step is None or not math.isfinite(step) or step < 0:
        raise source.error(number, f"step is {row.get('step')!r}, which is not a step's number.")
    if seconds is None:
        raise source.error(number, f"{STEP_TIME_KEY} is {row[STEP_TIME_KEY]!r}, which is not a number.")
    return int(step), seconds


def _number(found: re.Match[str] | None) -> float | None:
    return _json_number(found[1]) if found else None


def _json_number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
