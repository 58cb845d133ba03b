import dataclasses
import logging
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone

import numpy
import pytest
from runs.rows import IDS, KEYWORDS, run

import support
import tensorway
from tensorway.runs import InvalidRowError, Ledger, LedgerError, ModelInfo, Run, StorageInfo, UnknownIdError, write_run
from tensorway.runs.db.database import REVISION, VERSION_TABLE
from tensorway.runs.ledger import queries_of
from tensorway.runs.schema import RUNS, TABLES


def test_every_column_comes_back_as_it_was_written(ledger):
    examples = {int: 2**40, float: 0.123456789012345, bool: True, datetime: datetime(2025, 3, 1, 4, 5, 6, 7, UTC)}
    values = {
        name: examples.get(kind, f"{name} é 中 '; DROP TABLE run_summary; --") for name, kind in RUNS.columns.items()
    }
    values |= {"model_id": "llama", "hardware_id": "a3", "software_id": "jax", "storage_id": "gcs"}
    whole = Run(**values | {"named_metrics": {"loss": -1.5, 'a."b"': 2.0}})
    storage = StorageInfo("gcs", "GCS", None, {"buckets": [1, 2]}, "ci", examples[datetime])
    ledger.write([whole, storage])
    assert Ledger().query(Run) == [whole]
    assert ledger.query(StorageInfo, config={"buckets": [1, 2]}) == [storage]


def test_the_default_ledger_needs_no_set_up(register, home, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tensorway.runs"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("tensorway.runs"), "handlers", [])
    ledger = register()
    run_id = write_run(**KEYWORDS, mfu=0.4, metrics={"loss": 2}, other_metrics_in_json='{"p99": 7, "note": "x"}')
    assert capsys.readouterr().err == f"Stored {run_id} in {home}/runs.sqlite.\n"
    stored = ledger.get(run_id)
    assert (stored.git_commit, stored.named_metrics) == ("c0ffee", {"p99": 7, "loss": 2})


def test_the_commit_is_the_working_directorys(register, tmp_path, monkeypatch):
    ledger = register()
    for name in [name for name in os.environ if name.endswith(("COMMIT", "SHA", "SHA1")) or name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    commit = "git -c user.name=ci -c user.email=ci@localhost commit -q --allow-empty -m x"
    head = subprocess.check_output(f"git init -q && {commit} && git rev-parse HEAD", shell=True, text=True).strip()
    assert ledger.get(write_run(**KEYWORDS)).git_commit == head


def test_a_retry_stores_one_row_and_another_run_cannot_take_its_id(ledger):
    assert write_run(**KEYWORDS, mfu=0.4, run_id="job-7", env_variables="PID=1") == "job-7"
    assert write_run(**KEYWORDS, mfu=0.4, run_id="job-7", env_variables="PID=2") == "job-7"
    with pytest.raises(InvalidRowError, match=r"'job-7' .* differs in metrics_mfu"):
        write_run(**KEYWORDS, mfu=0.5, run_id="job-7")
    assert [(each.run_id, each.metrics_mfu) for each in ledger.query(Run)] == [("job-7", 0.4)]


def test_test_runs_and_their_ids_stay_apart(ledger, register):
    with pytest.raises(UnknownIdError, match="register model --test llama"):
        write_run(**KEYWORDS, is_test=True)
    trials = register(is_test=True)
    write_run(**KEYWORDS, is_test=True, run_id="same", mfu=0.1)
    write_run(**KEYWORDS, run_id="same", mfu=0.2)
    assert [[each.metrics_mfu for each in one.query(Run)] for one in (trials, ledger)] == [[0.1], [0.2]]


def test_one_error_names_every_unknown_id_and_nothing_is_stored(ledger):
    with pytest.raises(ValueError, match="not registered") as error:
        ledger.write([run(), run(model_id="Lama", hardware_id="my box"), run(software_id="-x", storage_id="nfs")])
    assert str(error.value).splitlines()[1:] == [
        "  model_id 'Lama'. Did you mean 'llama'? To register it: tensorway runs register model Lama",
        "  hardware_id 'my box'. To register it: tensorway runs register hardware 'my box'",
        "  software_id '-x'. To register it: tensorway runs register software -- -x",
        "  storage_id 'nfs'. To register it: tensorway runs register storage nfs",
    ]
    assert ledger.query(Run) == []


def test_what_real_callers_pass_is_accepted(ledger):
    cases = [
        ("number_of_nodes", 4 / 8, "hardware_num_nodes", 1),
        ("number_of_nodes", 16 / 8, "hardware_num_nodes", 2),
        ("tokens_per_second", 1, "metrics_tokens_per_second", 1),
        ("tokens_per_second", -1, "metrics_tokens_per_second", None),
        ("e2e_time", 0, "metrics_e2e_time", None),
        ("num_of_superblock", 0, "hardware_num_superblocks", "0"),
        ("run_type", "anything at all", "run_type", "anything at all"),
        ("mfu", None, "metrics_mfu", None),
        ("mfu", numpy.float32(0.5), "metrics_mfu", 0.5),
        ("global_batch_size", numpy.int64(64), "workload_gbs", 64),
        ("seq_length", "8192", "workload_sequence_length", 8192),
        ("run_success", numpy.False_, "result_success", False),
        ("comment", None, "logs_comments", None),
        ("comment", "nul \0 stray \udcff", "logs_comments", "nul \\u0000 stray \\udcff"),
        ("env_variables", {"A": "1", "HF_TOKEN": "x"}, "configs_env", '{"A": "1", "HF_TOKEN": "[redacted]"}'),
    ]
    for keyword, passed, column, stored in cases:
        assert getattr(ledger.get(write_run(**KEYWORDS, **{keyword: passed})), column) == stored, keyword


def test_each_bad_field_is_named_and_nothing_is_stored(ledger):
    cases = [
        ({"mfu": 41}, "metrics_mfu is 41, .* write 0.41"),
        ({"mfu": float("nan"), "number_of_steps": -3}, r"mfu is nan.* \(number_of_steps\) is -3"),
        ({"median_step_time": float("inf")}, "median_step_time"),
        ({"tokens_per_second": -2}, "tokens_per_second is -2"),
        ({"global_batch_size": 1.5}, "whole number"),
        ({"seq_length": 2**70}, "too large"),
        ({"number_of_chips": None}, r"\(number_of_chips\) is missing"),
        ({"number_of_chips": True}, "not a number"),
        ({"run_success": "maybe"}, "neither true nor false"),
        ({"metrics": {"p99": float("nan")}}, "'p99' is nan.* mark the run as failed"),
        ({"metrics": {"mfu": 0.4}}, "taken by a column"),
        ({"run_id": " "}, "run_id is missing"),
        ({"run_id": "x" * 257}, "over 256 characters"),
        ({"comment": "x" * (5 << 20)}, "over 4 MiB"),
    ]
    for keywords, message in cases:
        with pytest.raises(InvalidRowError, match=message):
            write_run(**KEYWORDS | keywords)
    assert ledger.query(Run) == []


def test_times_are_kept_in_utc_and_stamped_at_each_write(ledger):
    before = datetime.now(UTC)
    ledger.write([run("a", start_time=datetime(2025, 1, 1, 9, tzinfo=timezone(timedelta(hours=9))))])
    stored = ledger.get("a")
    assert stored.start_time.isoformat() == "2025-01-01T00:00:00+00:00"
    assert before <= stored.update_timestamp <= datetime.now(UTC)


def test_registering_again_replaces_the_row(ledger):
    [model] = ledger.query(ModelInfo)
    assert ledger.write([model]).added == 0
    assert ledger.write([dataclasses.replace(model, variant="70B")]).added == 1
    assert [each.variant for each in ledger.query(ModelInfo, model_id="llama")] == ["70B"]


def test_reading_pages_through_runs_of_one_time_without_loss(ledger):
    rows = [run(start_time=datetime(2025, 1, 1, tzinfo=UTC)) for _ in range(2100)]
    ledger.write(rows)
    assert [each.run_id for each in ledger.query(Run)] == [each.run_id for each in rows]


def test_the_migrations_give_the_tables_that_the_code_expects(ledger):
    with queries_of(ledger).database.reading() as connection:
        for table in TABLES.values():
            connection.execute(f"SELECT {', '.join(table.columns)} FROM {table.name}")
        assert connection.execute(f"SELECT * FROM {VERSION_TABLE}") == [(REVISION,)]


def test_a_newer_ledger_is_refused(ledger):
    with queries_of(ledger).database.writing() as connection:
        connection.execute(f"UPDATE {VERSION_TABLE} SET version_num = '99'")
    with pytest.raises(tensorway.VersionError, match=r"version '99'.* Upgrade"):
        Ledger().write([run()])


def test_a_file_that_is_no_ledger_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("dear diary " * 100)
    with pytest.raises(LedgerError, match="not a database"):
        Ledger(tmp_path / "notes").query(Run)
    assert (tmp_path / "notes").read_text() == "dear diary " * 100


@pytest.mark.parametrize("bad", ["mysql://me:hunter2@db/runs", "sqlite://", "://hunter2", "postgresql://db:hunter2/x"])
def test_a_url_that_cannot_work_is_refused_without_repeating_it(bad):
    with pytest.raises(tensorway.UsageError, match="postgresql://USER") as error:
        Ledger(bad)
    assert "hunter2" not in str(error.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(tensorway.MissingExtraError, match="'postgres' extra"):
        Ledger("postgresql://127.0.0.1/runs")


def test_listing_runs_imports_nothing_heavy(register):
    register().write([run()])
    result = support.run("runs", "list", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tensorway.runs.db.queries" in imported
    assert not imported & {"sqlalchemy", "alembic", "numpy", "dateutil", "tensorway.runs.ingest.redact"}


def test_a_diverged_run_is_recorded_as_failed(ledger, cli):
    nan = float("nan")
    diverged = ledger.get(write_run(**KEYWORDS, mfu=0.4, metrics={"train/loss": numpy.float32(nan), "p99": 1}))
    assert (diverged.result_success, diverged.result_error) == (False, "train/loss is nan")
    assert (diverged.metrics_mfu, diverged.named_metrics) == (0.4, {"p99": 1})
    crashed = ledger.get(write_run(**KEYWORDS, run_success=False, mfu=nan, metrics={"grad_norm": float("inf")}))
    assert (crashed.metrics_mfu, crashed.result_error) == (None, "metrics_mfu is nan, grad_norm is inf")
    for other, success in [('{"loss": NaN}', False), ('{"loss": 2, "eval_loss": NaN}', True)]:
        assert ledger.get(write_run(**KEYWORDS, other_metrics_in_json=other)).result_success is success
    for flags in ([], ["--failed"]):
        result = cli("record", *IDS, "--chips", 8, "--metric", "loss=nan", *flags)
        assert (result.code, "stored as failed" in result.err) == (0, True)
        assert ledger.get(result.out.strip()).result_error == "loss is nan"


def test_a_value_that_nests_too_deeply_is_named(register):
    nested = []
    for _ in range(100_000):
        nested = [nested]
    with pytest.raises(InvalidRowError, match=r"configs_framework .* JSON cannot hold"):
        register().write([run(configs_framework=nested)])


def test_a_credential_is_left_out_of_the_metrics_and_a_measurement_of_one_stays(register, cli):
    ledger = register()
    kept = {"password_hash_ms": 3, "test_secret median_seconds": 1, "secret_recall": 0.9, "first_token": 2, "pass": 1}
    receipt = ledger.write([run("a", named_metrics=kept | {"db_password": 918273})])
    assert (ledger.get("a").named_metrics, receipt.notes) == (kept, ["Redacted db_password in named_metrics."])
    refused = cli("record", *IDS, "--chips", 8, "--metric", "api_key=918273", "--metric", "p99=slow")
    assert (refused.code, "918273" in refused.err) == (2, False)


def test_a_run_that_was_stored_with_a_credential_among_its_metrics_can_be_retried(register):
    ledger = register()
    old = run("a", named_metrics={"db_password": 918273}, update_timestamp=datetime.now(UTC))
    queries_of(ledger).add([old])
    assert ledger.write([old]).added == 0
