"""The other names that a run's columns go by: `write_run`'s keywords, and what people put at the top of a CSV."""

import re
from collections.abc import Mapping

from tensorway.runs.schema import RUNS

METRIC_PREFIX = "metric:"
"""Starts the header of a named metric in an export."""

KEYWORDS = {
    "model_id": "model_id",
    "hardware_id": "hardware_id",
    "software_id": "software_id",
    "number_of_nodes": "hardware_num_nodes",
    "number_of_chips": "hardware_num_chips",
    "container_image_name": "configs_container_version",
    "global_batch_size": "workload_gbs",
    "precision": "workload_precision",
    "optimizer": "workload_optimizer",
    "seq_length": "workload_sequence_length",
    "median_step_time": "metrics_step_time",
    "e2e_time": "metrics_e2e_time",
    "number_of_steps": "metrics_num_steps",
    "mfu": "metrics_mfu",
    "tokens_per_second": "metrics_tokens_per_second",
    "run_success": "result_success",
    "run_type": "run_type",
    "run_release_status": "run_release_status",
    "other_metrics_in_json": "metrics_other",
    "nccl_driver_nickname": "hardware_nccl_driver_nickname",
    "env_variables": "configs_env",
    "framework_config_in_json": "configs_framework",
    "xla_flags": "configs_xla_flags",
    "topology": "hardware_topology",
    "dataset": "configs_dataset",
    "num_of_superblock": "hardware_num_superblocks",
    "update_person_ldap": "update_person_ldap",
    "comment": "logs_comments",
    "logs_profile": "logs_profile",
    "gcs_metrics_bucket": "gcs_metrics_bucket",
    "workload_others": "workload_others",
    "experiment_id": "experiment_id",
    "metrics": "named_metrics",
}
KEYWORD_OF = {column: keyword for keyword, column in KEYWORDS.items()}

_EVERYDAY = {
    "run_id": "run",
    "model_id": "model, model name",
    "hardware_id": "hardware",
    "software_id": "software",
    "storage_id": "storage",
    "experiment_id": "experiment",
    "hardware_num_chips": "chips, gpus, devices, num chips, num gpus",
    "hardware_num_nodes": "nodes, num nodes",
    "workload_gbs": "batch, batch size, global batch, gbs",
    "workload_sequence_length": "seq, seq len, sequence length",
    "metrics_step_time": "step time, step time s, step time seconds, step seconds",
    "metrics_tokens_per_second": "tokens/s, tokens/sec, tokens/second, tokens per sec, tokens per s",
    "metrics_tflops_per_second": "tflops, tflops per second, tflop/s/device, tflop/s/chip",
    "metrics_num_steps": "steps, num steps",
    "result_success": "success, status, state, result",
    "start_time": "date, time, timestamp, datetime, started, run date, created, created at",
    "git_commit": "commit, sha, revision",
    "update_person_ldap": "user",
    "logs_comments": "comments, note, notes",
}


def _squeeze(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


_COLUMNS = {
    **{_squeeze(name): column for column, names in _EVERYDAY.items() for name in names.split(",")},
    **{_squeeze(keyword): column for keyword, column in KEYWORDS.items()},
    **{_squeeze(column): column for column in RUNS.columns},
}


def column_called(name: str) -> str | None:
    """Letter case, spaces and punctuation do not matter, except where they make "gbs" or "steps" of a unit."""
    return None if re.fullmatch(r"(?i)\W*(gb|step)[\W_]+s\W*", name) else _COLUMNS.get(_squeeze(name))


def missing_flags(values: Mapping[str, object]) -> list[str]:
    """The flags for what every run needs and these values lack."""
    needed = ("model_id", "hardware_id", "software_id", "hardware_num_chips")
    return [f"--{_EVERYDAY[name].split(',')[0]}" for name in needed if values.get(name) is None]
