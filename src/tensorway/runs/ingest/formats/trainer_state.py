"""The trainer_state.json of Hugging Face's Trainer."""

import math
from typing import Any

from tensorway.runs import metrics
from tensorway.runs.ingest.parsed import ParsedRun
from tensorway.runs.ingest.source import Source

_COLUMNS = {"train_runtime": "metrics_e2e_time", "train_tokens_per_second": "metrics_tokens_per_second"}
_NOT_RESULTS = ("epoch", "step", "learning_rate", "grad_norm", "total_flos", "num_input_tokens_seen")


def recognises(document: dict[str, Any]) -> bool:
    return "log_history" in document and "global_step" in document


def read(source: Source, state: dict[str, Any]) -> ParsedRun:
    last = {name: value for entry in state["log_history"] for name, value in entry.items()}
    # Setting up a model takes milliseconds, which scatter too much to be judged.
    figures = {
        name: value
        for name, value in last.items()
        if type(value) in (int, float) and name not in _NOT_RESULTS and not name.endswith("_preparation_time")
        if name not in metrics.COLUMNS
    }
    if not figures:
        raise source.error(None, "Its log_history holds no figures.")
    # Trainer logs a loss that is not finite as 0.
    if last.get("loss") == 0 and not math.isfinite(last.get("grad_norm") or 0):
        figures["loss"] = math.nan
    columns = {column: figures.pop(name, None) for name, column in _COLUMNS.items()}
    # train_batch_size is that of one process, before accumulation, so it is not the global batch.
    settings = {name: state.get(name) for name in ("train_batch_size", "epoch", "total_flos", "num_input_tokens_seen")}
    values = {
        **columns,
        "metrics_num_steps": state["global_step"],
        "max_steps": state.get("max_steps"),
        "named_metrics": figures,
        "configs_other": settings,
    }
    if "train_steps_per_second" not in figures:
        values["metrics_e2e_time"] = None
        note = "It was saved before training ended, so it lacks the run's times. Import what save_state() writes."
    elif _was_resumed(last, state["global_step"]):
        values["metrics_e2e_time"] = None
        note = "It has no total time, since it was resumed, and Trainer timed only the steps after that."
    else:
        note = "It has no step time, since Trainer times only the whole run, with its evaluations and checkpoints."
    return ParsedRun(source, values, [note])


def _was_resumed(last: dict[str, Any], steps: int) -> bool:
    rate: float = last["train_steps_per_second"] + 0.001  # It is rounded to three places.
    return bool(rate * last.get("train_runtime", math.inf) < 0.99 * steps)
