"""The real client against an emulator that runs the SQL and checks the types."""

import json
import uuid
from datetime import UTC, datetime

import pytest
from google.auth.credentials import AnonymousCredentials
from google.cloud import bigquery
from runs.rows import run
from runs.servers import Emulator

from tensorway.runs import HardwareInfo, Ledger, StorageInfo
from tensorway.runs.schema import RUNS

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    with Emulator(tmp_path_factory.mktemp("emulator")) as emulator:
        yield emulator


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_rows_are_pushed_read_back_and_pulled(ledger, emulator, cli, monkeypatch, tmp_path):
    noon = datetime(2025, 3, 1, 12, 0, 0, 5, UTC)
    storage = StorageInfo("gcs", "GCS", "", {"buckets": [1, 2]}, "ci", noon)
    fields = {"metrics_mfu": 0.41, "start_time": noon, "logs_comments": "é '; --", "storage_id": "gcs"}
    ledger.write([storage, run("it's", **fields, git_commit="abc", named_metrics={"loss": 2.5}), run("b")])
    dataset = f"team.bench_{uuid.uuid4().hex}"
    monkeypatch.setenv("TENSORWAY_BIGQUERY", dataset)
    monkeypatch.setenv("TENSORWAY_BIGQUERY_ENDPOINT", emulator.endpoint)
    assert cli("pull").out == "Pulled 0 new or changed ids.\n"
    assert [cli("push").out, cli("push").out] == [f"Sent 6 rows to {dataset}.\n", "Nothing was sent.\n"]

    # A teammate with an empty ledger pulls the ids, imports the same runs, and adds one.
    cli("export", "-o", tmp_path / "runs.jsonl")
    monkeypatch.setenv("TENSORWAY_RUNS", str(tmp_path / "teammate"))
    assert cli("pull").out == "Pulled 4 new or changed ids.\n"
    assert [Ledger().query(each) for each in (HardwareInfo, StorageInfo)] == [ledger.query(HardwareInfo), [storage]]
    assert cli("import", tmp_path / "runs.jsonl", "--json").json["push"]["already_there"] == 2
    assert Ledger().write([run("c")]).push.sent == 1

    client = bigquery.Client("team", AnonymousCredentials(), client_options={"api_endpoint": emulator.endpoint})
    rows = [dict(row) for row in client.query_and_wait(f"SELECT * FROM `{dataset}.run_summary` ORDER BY run_id")]
    assert [row["run_id"] for row in rows] == ["b", "c", "it's"]
    assert json.dumps(rows[2]["named_metrics"]) == '{"loss": 2.5}'
    assert rows[2] | {"excluded": None, "accepted": None} == RUNS.values(ledger.get("it's"))
