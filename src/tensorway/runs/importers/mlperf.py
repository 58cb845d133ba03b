"""MLPerf's logs. They time blocks of samples rather than steps, and each submitter logs a little differently."""

import hashlib
import json
import math
import statistics
from collections import deque
from collections.abc import Iterator
from typing import Any

from tensorway.runs.importers.files import Source
from tensorway.runs.importers.steps import MAX_KEPT_STEPS, LoggedRun

MARK = ":::MLLOG"

_SETTINGS = {
    "global_batch_size": "workload_gbs",
    "max_sequence_length": "workload_sequence_length",
    "opt_name": "workload_optimizer",
    "train_samples": "training_dataset_samples",
}


def read_mlperf(source: Source, warmup: int | None) -> list[LoggedRun]:
    """A log may hold several runs, one after another, and each rank may repeat an event."""
    runs, run = [], _Run(source)
    for number, event in _events(source):
        if run.stop_ms is not None and event["key"] in ("cache_clear", "init_start", "run_start"):
            runs.append(run.summary(warmup))
            run = _Run(source, run.values)
        run.add(number, event)
    if run.start_ms is not None or not runs:
        runs.append(run.summary(warmup))
    return runs


def _events(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    decoder = json.JSONDecoder()
    for number, line in source.lines():
        # Ranks that share an output may put two events on a line.
        for text in line.split(MARK)[1:]:
            try:
                event = decoder.raw_decode(text.lstrip())[0]
                if not (isinstance(event["key"], str) and _is_number(event["time_ms"])):
                    raise ValueError
            except (ValueError, TypeError, KeyError, RecursionError):
                if line.endswith("\n"):
                    raise source.error(number, f"{MARK} is not followed by JSON with key and time_ms.") from None
            else:
                yield number, event


class _Run:
    def __init__(self, source: Source, earlier: dict[str, Any] | None = None) -> None:
        self.source = source
        self.values = dict(earlier or {})
        self.start_ms: float | None = None
        self.stop_ms: float | None = None
        self.status: object = None
        self.samples_done = 0.0
        self.has_blocks = False
        self.block: tuple[float, float] | None = None
        self.seconds_a_sample: deque[float] = deque(maxlen=MAX_KEPT_STEPS)
        self.seconds_a_step: deque[float] = deque(maxlen=MAX_KEPT_STEPS)

    def add(self, number: int, event: dict[str, Any]) -> None:
        key, value, now = event["key"], event.get("value"), event["time_ms"]
        metadata = event["metadata"] if isinstance(event.get("metadata"), dict) else {}
        samples = metadata["samples_count"] if _is_number(metadata.get("samples_count")) else None
        self.samples_done = max(self.samples_done, samples or 0)
        if key in _SETTINGS and value is not None:
            if key != "opt_name" and not (_is_number(value) and value >= 1):
                raise self.source.error(number, f"{key} is {value!r}, which is not a count.")
            self.values[_SETTINGS[key]] = value
            # Before the run it is the size of the data set; during it, as BERT logs it, the samples trained on.
            if key == "train_samples" and self.start_ms is not None:
                self.samples_done = max(self.samples_done, value)
        elif key == "run_start" and self.start_ms is None:
            self.start_ms = now
        elif key == "run_stop":
            if self.start_ms is not None and now < self.start_ms:
                raise self.source.error(number, "run_stop is earlier than run_start.")
            self.stop_ms, self.status = now, metadata.get("status")
        elif key == "block_start":
            self.has_blocks = True
            self.block = None if samples is None else (now, samples)
        elif key == "block_stop" and self.block and samples and samples > self.block[1] and now > self.block[0]:
            self.seconds_a_sample.append((now - self.block[0]) / 1000 / (samples - self.block[1]))
            self.block = None
        elif key == "tracked_stats" and isinstance(value, dict) and _is_number(value.get("train_step_time")):
            self.seconds_a_step.append(value["train_step_time"])

    def summary(self, warmup: int | None) -> LoggedRun:
        if self.start_ms is None:
            raise self.source.error(None, "It has no run_start, so no run and no steps.")
        values = self.values | {"start_time": self.start_ms / 1000, "result_success": self.status == "success"}
        notes = []
        if self.stop_ms is not None:
            values |= {"end_time": self.stop_ms / 1000, "metrics_e2e_time": (self.stop_ms - self.start_ms) / 1000}
        if self.status != "success":
            values["result_error"] = "no run_stop" if self.stop_ms is None else f"status {self.status!r} at run_stop"
            notes.append(f"It is stored as a failed run: {values['result_error']}.")

        batch, samples = values.get("workload_gbs"), self.samples_done
        timings = list(self.seconds_a_step) or [each * batch for each in self.seconds_a_sample if batch]
        if not timings and not samples and not self.has_blocks and self.status == "success":
            samples = values.get("training_dataset_samples", 0)
        if batch and samples:
            values["metrics_num_steps"] = math.ceil(samples / batch)
        if timings:
            steady = timings[1 if warmup is None else warmup :] or timings[-1:]
            values["metrics_step_time"] = statistics.median(steady)
        elif batch and samples and values.get("metrics_e2e_time"):
            values["metrics_step_time"] = values["metrics_e2e_time"] * batch / samples
            basis = "samples" if self.samples_done else "samples, taking train_samples as the number trained on"
            notes.append(f"It times no blocks, so the step time is the whole run's mean over {samples:,.0f} {basis}.")
        else:
            notes.append("It counts no samples or steps, so it gives no step time.")
        fingerprint = hashlib.sha256(repr(sorted(values.items())).encode()).hexdigest()
        return LoggedRun(self.source, fingerprint, values, notes=notes)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63
