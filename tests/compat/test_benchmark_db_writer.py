# ruff: noqa: F811 (the ledger's fixtures are imported)
import dataclasses
import importlib
import logging
import socket

import pytest
from runs.conftest import cli, ledger, postgres, register, url  # noqa: F401
from runs.fake_bigquery import FakeBigQuery
from runs.rows import run

from tensorway.compat import WRITER_PATH
from tensorway.runs import HardwareInfo, ModelInfo, Run, SoftwareInfo, StorageInfo

SCHEMAS = "schema.workload_benchmark_v2"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(WRITER_PATH)
    return lambda name="bq_writer_utils": importlib.import_module(f"benchmark_db_writer.{name}")


def test_the_schemas_are_where_callers_import_them(load):
    assert load(f"{SCHEMAS}.workload_benchmark_v2_schema").WorkloadBenchmarkV2Schema is Run
    for each in (ModelInfo, HardwareInfo, SoftwareInfo, StorageInfo):
        module = load(f"{SCHEMAS}.{each.__name__.removesuffix('Info').lower()}_info_schema")
        assert getattr(module, each.__name__) is each


def test_a_writer_writes_and_queries(ledger, load):
    writer = load().get_db_client("run_summary", Run)
    rows = [run("a", experiment_id="x", hardware_num_superblocks=1, hardware_num_nodes=16 / 8), run("b")]
    assert writer.write(rows) == writer.write(rows) == ["a", "b"]
    [found] = writer.query(where={"experiment_id": "x", "hardware_num_superblocks": 1})
    assert (found.run_id, found.hardware_num_nodes, found.git_commit) == ("a", 2, "c0ffee")
    assert [each.run_id for each in writer.query(where={"experiment_id": None})] == ["b"]
    assert writer.query_column("run_id") == ["a", "b"]
    assert load().get_db_client("run_summary", Run, is_test=True).query() == []
    for call in (lambda: writer.query(where={"colour": 1}), lambda: writer.query_column("colour")):
        with pytest.raises(KeyError, match="colour"):
            call()


def test_one_token_a_second_means_that_it_was_not_measured(ledger, load):
    load().get_db_client("run_summary", Run).write([run("a", metrics_tokens_per_second=1)])
    assert ledger.get("a").metrics_tokens_per_second is None


def test_a_refused_row_raises(ledger, load):
    writer = load().get_db_client("run_summary", Run)
    with pytest.raises(ValueError, match="metrics_mfu is nan"):
        writer.write([run(), run(metrics_mfu=float("nan"))])
    with pytest.raises(ValueError, match=r"(?s)model_id 'x'.*software_id 'y'"):
        writer.write([run(model_id="x", software_id="y")])
    assert writer.query() == []


def test_validation_names_the_near_match(ledger, load, caplog):
    checks = load("run_summary_writer.sample_run_summary_writer")
    assert [checks.validate_hardware_id("a3"), checks.validate_software_id("jax", True)] == [True, False]
    assert not load().validate_id(logging.getLogger(), "lama", "model_info", "model_id", ModelInfo)
    assert "Did you mean 'llama'? To register it: tensorway runs register model lama" in caplog.text


def test_validation_lets_a_run_through_to_be_kept_while_the_server_is_down(load, home, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TENSORWAY_RUNS", f"postgresql://team@127.0.0.1:{closed.getsockname()[1]}/runs")
        monkeypatch.setenv("TENSORWAY_RUNS_SPOOL", str(home / "lasting"))
        assert load("run_summary_writer.sample_run_summary_writer").validate_model_id("llama")
        assert load().get_db_client("run_summary", Run).write([run("a")]) == ["a"]
    assert len(list((home / "lasting").rglob("*.json"))) == 1


def test_a_dataset_of_ones_own_uses_the_real_ids(ledger, load, cli):
    load().create_bq_writer_object("my-project", "mine", "run_summary", Run).write([run("a")])
    assert [each["run_id"] for each in cli("list", "--place", "my-project.mine", "--json").json] == ["a"]
    assert ledger.query(Run) == []


def test_a_callers_own_dataclass_works_if_the_table_has_its_fields(load):
    Model = dataclasses.make_dataclass("Model", ["model_id", "name"])
    writer = load().get_db_client("model_info", Model)
    writer.write([Model("m", "M")])
    assert writer.query() == [Model("m", "M")]
    with pytest.raises(ValueError, match="no column colour"):
        load().get_db_client("model_info", dataclasses.make_dataclass("Model", ["model_id", "colour"]))
    with pytest.raises(ValueError, match="no table 'other'"):
        load().get_db_client("other", Model)


def test_a_user_with_no_name_can_write(register, load, monkeypatch):
    ledger = register()
    monkeypatch.setattr("getpass.getuser", lambda: {}["getpwuid(): uid not found"])
    load().get_db_client("run_summary", Run).write([run("a", update_person_ldap=None)])
    assert ledger.get("a").update_person_ldap.startswith("uid-")


def test_a_write_is_pushed_once_bigquery_is_configured(register, load, monkeypatch):
    register()
    with FakeBigQuery() as service:
        monkeypatch.setenv("TENSORWAY_BIGQUERY", "team.bench")
        monkeypatch.setenv("TENSORWAY_BIGQUERY_ENDPOINT", service.endpoint)
        load().get_db_client("run_summary", Run).write([run("a")])
        monkeypatch.setenv("TENSORWAY_BIGQUERY", "on")
        load().get_db_client("run_summary", Run).write([run("b")])
    assert (service.ids(), service.ids("ml-workload-benchmarks.benchmark_dataset_v2.run_summary")) == (["a"], ["b"])
