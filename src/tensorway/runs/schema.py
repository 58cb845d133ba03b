"""The five tables, as dataclasses. Names, order and defaults are benchmark_db_writer's."""

import dataclasses
import operator
import re
import typing
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from tensorway.errors import UsageError


@dataclass(slots=True)
class Run:
    """One benchmark run. MFU is a fraction, times are seconds, and TFLOP/s are per chip."""

    run_id: str
    model_id: str
    software_id: str
    hardware_id: str
    hardware_num_chips: int
    result_success: bool
    update_person_ldap: str
    configs_framework: str | None = None
    configs_container_version: str | None = None
    logs_artifact_directory: str | None = None
    configs_env: str | None = None
    hardware_num_nodes: int | None = None
    storage_id: str | None = None
    run_source: str | None = "manual"
    is_run_externally_visible: bool | None = False
    run_type: str | None = "perf_optimization"
    run_release_status: str | None = "local"
    k8_jobset_yaml_file_path: str | None = None
    benchmark_type: str | None = None
    experiment_id: str | None = None
    workload_gbs: int | None = None
    workload_mbs: int | None = None
    workload_precision: str | None = None
    workload_optimizer: str | None = None
    workload_others: str | None = None
    workload_manager: str | None = None
    workload_type: str | None = "training"
    workload_sequence_length: int | None = None
    metrics_step_time: float | None = None
    metrics_mfu: float | None = None
    metrics_tokens_per_second: float | None = None
    metrics_e2e_time: float | None = None
    metrics_num_steps: int | None = None
    metrics_other: str | None = None
    metrics_tflops_per_second: float | None = None
    hardware_num_superblocks: str | None = None
    hardware_num_slices: str | None = None
    hardware_topology: str | None = None
    hardware_num_cores: int | None = None
    result_error: str | None = None
    hardware_nccl_driver_nickname: str | None = None
    configs_xla_flags: str | None = None
    configs_dataset: str | None = None
    configs_reviewer: str | None = None
    configs_other: str | None = None
    logs_profile: str | None = None
    logs_cloud_logs: str | None = None
    logs_comments: str | None = None
    logs_other: str | None = None
    checkpointing_async: bool | None = None
    checkpointing_interval_every_n_steps: int | None = None
    checkpointing_size_in_gibs: float | None = None
    checkpointing_individual_file_size: int | None = None
    checkpointing_file_format: str | None = None
    max_epochs: int | None = None
    max_steps: int | None = None
    training_dataset_samples: int | None = None
    data_loader_num_workers: int | None = None
    data_loader_prefetch_factor: int | None = None
    training_dataset_file_format: str | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    gcs_metrics_bucket: str | None = None
    gcsfuse_csi_driver: str | None = None
    cloud_region: str | None = None
    source_bucket: str | None = None
    cluster_name: str | None = None
    reviewer_ldap: str | None = ""
    update_timestamp: datetime | None = None
    _: dataclasses.KW_ONLY
    git_commit: str | None = None
    named_metrics: dict[str, float] | None = None
    excluded: str | None = None
    """Why comparisons leave this run out. It stays in the ledger and does not go to BigQuery."""
    accepted: str | None = None
    """Why this run is its series' new level, so that later ones are not compared with those before it."""


@dataclass(slots=True)
class ModelInfo:
    model_id: str
    name: str
    variant: str
    parameter_size_in_billions: float | None
    update_person_ldap: str
    description: str | None = ""
    details: str | None = ""
    update_timestamp: datetime | None = None


@dataclass(slots=True)
class HardwareInfo:
    """`bf_16_tflops` and `memory` (GB) are per chip."""

    hardware_id: str
    gcp_accelerator_name: str
    chip_name: str
    bf_16_tflops: int | None
    memory: float | None
    hardware_type: str
    provider_name: str
    update_person_ldap: str
    chips_per_node: int | None = None
    description: str | None = ""
    other: str | None = ""
    update_timestamp: datetime | None = None
    host_vcpus: int | None = None
    host_memory: int | None = None


@dataclass(slots=True)
class SoftwareInfo:
    software_id: str
    ml_framework: str
    os: str
    training_framework: str
    update_person_ldap: str
    compiler: str | None = None
    description: str | None = ""
    update_timestamp: datetime | None = None


@dataclass(slots=True)
class StorageInfo:
    storage_id: str
    storage_product: str | None
    description: str | None
    config: dict[str, Any] | None
    update_person_ldap: str | None
    update_timestamp: datetime | None


Row = Run | ModelInfo | HardwareInfo | SoftwareInfo | StorageInfo


class TableSchema:
    def __init__(self, name: str, noun: str, row_type: type[Row]) -> None:
        self.name = name
        self.noun = noun
        self.row_type = row_type
        self.key = f"{noun}_id"
        fields = dataclasses.fields(row_type)
        self.columns = {field.name: _plain_type(field.type) for field in fields}
        self.cells = operator.attrgetter(*self.columns)
        self._required = dict.fromkeys(field.name for field in fields if field.default is dataclasses.MISSING)

    def make(self, values: typing.Mapping[str, Any]) -> Any:
        """A row of these values, with None for each required field that they lack."""
        return self.row_type(**{**self._required, **values})

    def values(self, row: Row) -> dict[str, Any]:
        return dict(zip(self.columns, self.cells(row), strict=True))

    def as_dict(self, row: Row) -> dict[str, Any]:
        """As JSON can hold it."""
        return {
            name: each.isoformat() if isinstance(each, datetime) else each for name, each in self.values(row).items()
        }

    def id_of(self, row: Row) -> str:
        return typing.cast(str, getattr(row, self.key))


def _plain_type(annotation: Any) -> type:
    first = (typing.get_args(annotation) or (annotation,))[0]
    return typing.cast(type, typing.get_origin(first) or first)


RUNS = TableSchema("run_summary", "run", Run)
MODELS = TableSchema("model_info", "model", ModelInfo)
HARDWARE = TableSchema("hardware_info", "hardware", HardwareInfo)
SOFTWARE = TableSchema("software_info", "software", SoftwareInfo)
STORAGE = TableSchema("storage_info", "storage", StorageInfo)
REGISTRIES = (MODELS, HARDWARE, SOFTWARE, STORAGE)
TABLES = {table.name: table for table in (*REGISTRIES, RUNS)}

# Runs that agree in these are comparable, and make one series.
SERIES_FIELDS = (
    "model_id",
    "hardware_id",
    "software_id",
    "hardware_num_chips",
    "workload_precision",
    "workload_gbs",
    "workload_sequence_length",
    "benchmark_type",
)


def table_of(row_type: type) -> TableSchema:
    for table in TABLES.values():
        if issubclass(row_type, table.row_type):
            return table
    raise TypeError(f"A row is a Run, ModelInfo, HardwareInfo, SoftwareInfo or StorageInfo, not {row_type.__name__}.")


def table_named(name: str) -> TableSchema:
    if name not in TABLES:
        raise UsageError(f"The ledger has no table {name!r}. Its tables are {', '.join(TABLES)}.")
    return TABLES[name]


def series_of(run: Run) -> tuple[Any, ...]:
    values = {name: getattr(run, name) for name in SERIES_FIELDS}
    values["workload_precision"] = (run.workload_precision or "").strip().lower()
    values["benchmark_type"] = run.benchmark_type or ""
    return tuple(values.values())


def time_of(run: Run) -> datetime:
    """What orders a stored run among the others."""
    return typing.cast(datetime, run.start_time or run.end_time or run.update_timestamp)


class Place(NamedTuple):
    """The BigQuery project and dataset that a row is meant for. Rows of different places never mix."""

    project: str
    dataset: str

    def __str__(self) -> str:
        return f"{self.project}.{self.dataset}"

    @classmethod
    def parse(cls, text: str, *, name: str) -> "Place":
        # Both go into BigQuery's SQL, which has no parameters for names.
        match = re.fullmatch(r"([a-z0-9][\w.:-]{0,127})[.:](\w{1,256})", text.strip(), re.ASCII | re.IGNORECASE)
        if not match:
            raise UsageError(f"{name} is {text!r}. Write it as PROJECT.DATASET, such as my-project.benchmarks.")
        return cls(*match.groups())


REAL = Place("ml-workload-benchmarks", "benchmark_dataset_v2")
TEST = Place("supercomputer-testing", "mantaray_v2")
