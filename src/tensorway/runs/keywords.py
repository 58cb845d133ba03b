"""`write_run`, with the keywords that callers of benchmark_db_writer use."""

from collections.abc import Mapping

from tensorway.runs.context import current_commit, new_run_id
from tensorway.runs.ledger import Ledger
from tensorway.runs.names import KEYWORDS
from tensorway.runs.schema import RUNS


def write_run(
    model_id: str,
    hardware_id: str,
    software_id: str,
    number_of_nodes: float | None = None,
    number_of_chips: int | None = None,
    container_image_name: str | None = None,
    global_batch_size: int | None = None,
    precision: str | None = None,
    optimizer: str | None = None,
    seq_length: int | None = None,
    median_step_time: float | None = None,
    e2e_time: float | None = None,
    number_of_steps: int | None = None,
    mfu: float | None = None,
    tokens_per_second: float | None = None,
    writer_path: str | None = None,
    *,
    run_success: bool = True,
    run_type: str | None = "perf_regression",
    run_release_status: str | None = "local",
    other_metrics_in_json: str | Mapping[str, object] | None = "",
    nccl_driver_nickname: str | None = None,
    env_variables: str | Mapping[str, str] | None = "",
    framework_config_in_json: str | Mapping[str, object] | None = "",
    xla_flags: str | None = "",
    topology: str | None = "",
    dataset: str | None = "",
    num_of_superblock: int | str | None = None,
    update_person_ldap: str | None = None,
    comment: str | None = "",
    is_test: bool = False,
    logs_profile: str | None = "",
    gcs_metrics_bucket: str | None = "",
    workload_others: str | None = "",
    experiment_id: str | None = "",
    run_id: str | None = None,
    commit: str | None = None,
    metrics: Mapping[str, float] | None = None,
) -> str:
    """Stores one run in the ledger that TENSORWAY_RUNS names, says where, and returns the run's id.

    The three ids and `number_of_chips` are needed; `writer_path` is ignored. To retry safely, pass your own `run_id`:
    the same run is then stored once. `commit` defaults to CI's or the working directory's, and `metrics` holds any
    further numbers by name. Raises a ValueError that names every unknown id or bad field, and then stores nothing.
    """
    given = locals()
    values = {column: given[keyword] for keyword, column in KEYWORDS.items()}
    values |= {
        "run_id": new_run_id() if run_id is None else run_id,
        "git_commit": current_commit() if commit is None else commit,
        "run_source": "automation",
        "logs_artifact_directory": "",
    }
    receipt = Ledger(is_test=is_test).write([RUNS.make(values)])
    receipt.announce()
    return receipt.ids[0]
