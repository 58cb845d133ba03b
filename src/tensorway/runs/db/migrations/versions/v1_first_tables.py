"""The five tables and the outbox."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

TYPES: dict[str, sa.types.TypeEngine[Any]] = {
    "text": sa.Text(),
    "int": sa.BigInteger(),
    "float": sa.Double(),
    "bool": sa.Boolean(),
    "time": sa.DateTime(timezone=True),
    "json": sa.JSON(),
}
# Spelled out, so that later changes to the dataclasses leave this revision as it is. A column is text unless it has
# a type, and may be null unless it ends in "!".
TABLES = {
    "model_info": """
        model_id! name variant parameter_size_in_billions:float update_person_ldap description details
        update_timestamp:time
    """,
    "hardware_info": """
        hardware_id! gcp_accelerator_name chip_name bf_16_tflops:int memory:float hardware_type provider_name
        update_person_ldap chips_per_node:int description other update_timestamp:time host_vcpus:int host_memory:int
    """,
    "software_info": """
        software_id! ml_framework os training_framework update_person_ldap compiler description update_timestamp:time
    """,
    "storage_info": """
        storage_id! storage_product description config:json update_person_ldap update_timestamp:time
    """,
    "run_summary": """
        run_id! model_id software_id hardware_id hardware_num_chips:int result_success:bool update_person_ldap
        configs_framework configs_container_version logs_artifact_directory configs_env hardware_num_nodes:int
        storage_id run_source is_run_externally_visible:bool run_type run_release_status k8_jobset_yaml_file_path
        benchmark_type experiment_id workload_gbs:int workload_mbs:int workload_precision workload_optimizer
        workload_others workload_manager workload_type workload_sequence_length:int metrics_step_time:float
        metrics_mfu:float metrics_tokens_per_second:float metrics_e2e_time:float metrics_num_steps:int metrics_other
        metrics_tflops_per_second:float hardware_num_superblocks hardware_num_slices hardware_topology
        hardware_num_cores:int result_error hardware_nccl_driver_nickname configs_xla_flags configs_dataset
        configs_reviewer configs_other logs_profile logs_cloud_logs logs_comments logs_other checkpointing_async:bool
        checkpointing_interval_every_n_steps:int checkpointing_size_in_gibs:float
        checkpointing_individual_file_size:int checkpointing_file_format max_epochs:int max_steps:int
        training_dataset_samples:int data_loader_num_workers:int data_loader_prefetch_factor:int
        training_dataset_file_format start_time:time end_time:time gcs_metrics_bucket gcsfuse_csi_driver cloud_region
        source_bucket cluster_name reviewer_ldap update_timestamp:time git_commit named_metrics:json excluded series!
        ran_at:time!
    """,
    "bigquery_outbox": "table_name! row_id! refusal",
}


def upgrade() -> None:
    for table, columns in TABLES.items():
        seq = sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True)
        op.create_table(table, seq, *map(_column, ["project!", "dataset!", *columns.split()]))
        if table != "bigquery_outbox":
            op.create_index(f"{table}_id", table, [f"{table.split('_')[0]}_id", "project", "dataset"], unique=True)
    in_order = ["project", "dataset", "ran_at", "seq"]
    op.create_index("run_summary_by_time", "run_summary", in_order)
    for name in ("series", "model_id", "hardware_id", "software_id", "experiment_id"):
        op.create_index(f"run_summary_by_{name}", "run_summary", [name, *in_order])
    row = ["row_id", "table_name", "project", "dataset"]
    op.create_index("bigquery_outbox_row", "bigquery_outbox", row, unique=True)


def _column(text: str) -> sa.Column[Any]:
    name, _, kind = text.removesuffix("!").partition(":")
    return sa.Column(name, TYPES[kind or "text"], nullable=not text.endswith("!"))
