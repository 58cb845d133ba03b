"""MLPerf's logs. They time blocks of samples rather than steps, and each submitter logs a little differently."""

import hashlib
import json
import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from tensorway.runs.ingest.parsed import ParsedRun, ReadOptions
from tensorway.runs.ingest.source import Source
from tensorway.runs.ingest.steps import MAX_KEPT_STEPS

MARK = ":::MLLOG"
# Each rank may log the start of a run, and their clocks differ.
RANK_SKEW_MS = 30_000

_SETTINGS = {
    "global_batch_size": "workload_gbs",
    "max_sequence_length": "workload_sequence_length",
    "opt_name": "workload_optimizer",
}


def read(sources: Sequence[Source], options: ReadOptions) -> Iterator[ParsedRun]:
    """A log may hold several runs, one after another, and an attempt that died has no run_stop."""
    for source in sources:
        run, is_first = _Run(source), True
        for number, event in _events(source):
            if event["key"] in ("cache_clear", "init_start", "run_start") and run.is_over_by(event["time_ms"]):
                yield run.summary(options.warmup)
                run, is_first = _Run(source, run), False
            run.add(number, event)
        if run.start_ms is not None or is_first:
            yield run.summary(options.warmup)


def _events(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    decoder = json.JSONDecoder()
    for number, line in source.lines(holding=MARK):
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
    def __init__(self, source: Source, earlier: "_Run | None" = None) -> None:
        self.source = source
        self.values: dict[str, Any] = dict(earlier.values) if earlier else {}
        self.benchmark: object = earlier.benchmark if earlier else None
        self.start_ms: float | None = None
        self.stop_ms: float | None = None
        self.trained_until_ms: float | None = None
        self.status: object = None
        self.samples_done = 0.0
        self.block: tuple[float, float] | None = None
        self.epoch: tuple[float, float] | None = None
        self.epochs_done: float | None = None
        self.epochs_count_up = True
        self.seconds_a_step: deque[float] = deque(maxlen=MAX_KEPT_STEPS)
        self.seconds_a_sample: deque[float] = deque(maxlen=MAX_KEPT_STEPS)
        self.seconds_an_epoch: deque[float] = deque(maxlen=MAX_KEPT_STEPS)
        self.samples_a_second: float | None = None

    def is_over_by(self, now: float) -> bool:
        """Whether an event that starts a run belongs to the next one, and is not another rank's copy."""
        if self.stop_ms is not None or self.start_ms is None:
            return self.stop_ms is not None
        return now > min(self.start_ms + RANK_SKEW_MS, self.trained_until_ms or math.inf)

    def add(self, number: int, event: dict[str, Any]) -> None:
        key, value, now = event["key"], event.get("value"), event["time_ms"]
        metadata = event["metadata"] if isinstance(event.get("metadata"), dict) else {}
        metadata = {name: each for name, each in metadata.items() if name == "status" or _is_number(each)}
        if key in ("block_stop", "epoch_stop", "tracked_stats", "eval_accuracy") and self.start_ms is not None:
            self.trained_until_ms = now
        self.samples_done = max(self.samples_done, metadata.get("samples_count", 0))
        if key in (*_SETTINGS, "train_samples") and value is not None:
            if key != "opt_name" and not (_is_number(value) and value >= 1):
                raise self.source.error(number, f"{key} is {value!r}, which is not a count.")
            # Once training is under way, train_samples counts what was trained on, in a unit that varies.
            if key in _SETTINGS or not (self.trained_until_ms or self.stop_ms):
                self.values[_SETTINGS.get(key, "training_dataset_samples")] = value
        elif key == "submission_benchmark":
            self.benchmark = value
        elif key == "run_start" and self.start_ms is None:
            self.start_ms = now
        elif key == "run_stop":
            if self.start_ms is not None and now < self.start_ms:
                raise self.source.error(number, "run_stop is earlier than run_start.")
            self.stop_ms, self.status = now, metadata.get("status")
        elif key == "tracked_stats" and isinstance(value, dict):
            if _is_number(value.get("train_step_time")):
                self.seconds_a_step.append(value["train_step_time"])
            if _is_number(value.get("throughput")):
                self.samples_a_second = value["throughput"]
        elif self.benchmark == "gpt3" and "samples_count" not in metadata:
            # It gives its progress in tokens, as if they were epochs. A block is timed from one evaluation to the next.
            if key == "eval_accuracy" and "epoch_num" in metadata and "workload_sequence_length" in self.values:
                self._end_block(now, samples := metadata["epoch_num"] / self.values["workload_sequence_length"])
                self.block, self.samples_done = (now, samples), samples
        elif key == "block_start":
            self.block = (now, metadata["samples_count"]) if "samples_count" in metadata else None
        elif key == "block_stop":
            self._end_block(now, metadata.get("samples_count", 0))
        elif key == "epoch_start" and "epoch_num" in metadata:
            self.epoch = now, metadata["epoch_num"]
        elif key == "epoch_stop" and self.epoch and self.epoch[1] == metadata.get("epoch_num"):
            # Some benchmarks put a count of samples there.
            self.epochs_count_up &= self.epochs_done in (None, self.epoch[1] - 1, self.epoch[1])
            if self.epochs_done != self.epoch[1]:
                self.seconds_an_epoch.append((now - self.epoch[0]) / 1000)
            self.epochs_done, self.epoch = self.epoch[1], None

    def _end_block(self, now: float, samples: float) -> None:
        if self.block and samples > self.block[1] and now > self.block[0]:
            self.seconds_a_sample.append((now - self.block[0]) / 1000 / (samples - self.block[1]))
            self.block = None

    def _steps_an_epoch(self) -> float | None:
        """Only where epochs are whole passes over a data set of known size, as the log's own rate must bear out."""
        size, batch = self.values.get("training_dataset_samples"), self.values.get("workload_gbs")
        if not (size and batch and self.epochs_count_up and len(self.seconds_an_epoch) > 1):
            return None
        seconds = statistics.median(self.seconds_an_epoch)
        is_borne_out = not self.samples_a_second or abs(self.samples_a_second * seconds / size - 1) < 0.1
        return size / batch if is_borne_out else None

    def summary(self, warmup: int | None) -> ParsedRun:
        if self.start_ms is None:
            raise self.source.error(None, "It has no run_start, so no run and no steps.")
        values = self.values | {"start_time": self.start_ms / 1000, "result_success": self.status == "success"}
        notes = []
        if self.stop_ms is not None:
            values |= {"end_time": self.stop_ms / 1000, "metrics_e2e_time": (self.stop_ms - self.start_ms) / 1000}
        if self.status != "success":
            values["result_error"] = "no run_stop" if self.stop_ms is None else f"status {self.status!r} at run_stop"
            notes.append(f"It is stored as a failed run: {values['result_error']}.")

        batch = values.get("workload_gbs")
        timings = list(self.seconds_a_step) or [each * batch for each in self.seconds_a_sample if batch]
        if batch and self.samples_done:
            values["metrics_num_steps"] = math.ceil(self.samples_done / batch)
        elif steps := self._steps_an_epoch():
            values["metrics_num_steps"] = math.ceil(steps * len(self.seconds_an_epoch))
            timings = timings or [each / steps for each in self.seconds_an_epoch]
        if timings:
            steady = timings[1 if warmup is None else warmup :] or timings[-1:]
            values["metrics_step_time"] = statistics.median(steady)
        else:
            notes.append("It gives no step time, since it times no steps, and no blocks or epochs of a known size.")
        fingerprint = hashlib.sha256(repr(sorted(values.items())).encode()).hexdigest()
        return ParsedRun(self.source, values, notes, fingerprint)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63
