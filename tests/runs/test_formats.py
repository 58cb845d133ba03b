"""The files in kept/ were written by the first release. Later ones must read them, so never write them again."""

import gzip
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from runs.fake_bigquery import FakeBigQuery
from runs.rows import IDS, run

from tensorway.runs import BigQuery, Ledger, Run, StorageInfo
from tensorway.runs.db import spool
from tensorway.runs.ledger import queries_of

KEPT = Path(__file__).parent / "kept"


@pytest.fixture
def kept(home):
    home.mkdir()
    (home / "runs.sqlite").write_bytes(gzip.decompress((KEPT / "ledger-1.sqlite.gz").read_bytes()))
    return Ledger()


def push():
    with FakeBigQuery() as service:
        return Ledger(bigquery=BigQuery(redirect="team.bench", endpoint=service.endpoint)).push()


def test_a_kept_ledger_has_its_rows_and_its_outbox(kept):
    stored = kept.get("night-2")
    assert (stored.metrics_mfu, stored.named_metrics, stored.logs_comments) == (0.1, {"loss": 2.5}, "café")
    assert (stored.start_time, stored.excluded) == (datetime(2025, 1, 3, tzinfo=UTC), "a slow host")
    assert [each.config for each in kept.query(StorageInfo)] == [{"tier": "zonal"}]
    assert [each.run_id for each in Ledger(is_test=True).query(Run)] == ["trial"]
    assert push().sent == 14


def test_a_kept_ledgers_series_go_on_and_its_imports_are_known(kept, cli):
    assert "Nothing new" in cli("import", KEPT / "train.log", KEPT / "table.csv", *IDS, "--chips", 8).err
    cli("record", *IDS, "--chips", 8, "--mfu", 0.3, "--time", "2025-01-05", "--run-id", "new")
    [verdict] = cli("check", "new", "--json").json["metrics"]
    assert (verdict["verdict"], verdict["history"], verdict["baseline"]) == ("regression", 3, 0.4)


def test_a_kept_ledgers_outbox_goes_to_no_dataset_that_nobody_named(kept):
    with FakeBigQuery() as service:
        report = Ledger(bigquery=BigQuery(endpoint=service.endpoint)).push()
    assert not [name for name in service.rows if name.startswith(("ml-workload", "supercomputer"))]
    assert "no program addressed" in report.problems[0]


@pytest.mark.parametrize("url", [pytest.param("postgres", marks=pytest.mark.services)], indirect=True)
def test_the_first_tables_in_postgres_are_migrated_with_their_rows(ledger):
    ledger.write([run("old", metrics_mfu=0.4)])
    with queries_of(ledger).database.writing() as connection:
        connection.execute("ALTER TABLE run_summary DROP COLUMN accepted")
        connection.execute("ALTER TABLE bigquery_outbox DROP COLUMN addressed")
        connection.execute("UPDATE tensorway_runs_version SET version_num = '1'")
    assert (Ledger().get("old").metrics_mfu, push().sent) == (0.4, 4)


def test_a_kept_write_that_waited_is_found_and_stored(kept, home):
    folder = home / "unsent-runs" / "46ee9ea5169045fa"
    folder.mkdir(parents=True)
    shutil.copy(KEPT / "unsent-1.json", folder)
    assert spool.waiting("postgresql://team@127.0.0.1/runs") == [folder / "unsent-1.json"]

    folder = folder.rename(spool._folders(str(home / "runs.sqlite"))[0])
    (folder / "newer.json").write_text(json.dumps({"version": 99}))
    report = push()
    assert (report.recovered, [each.name for each in folder.iterdir()]) == (2, ["newer.json"])
    assert "Upgrade Tensorway" in report.problems[0]
    stored = kept.get("waited")
    assert (stored.model_id, stored.metrics_mfu, stored.named_metrics) == ("gemma", 0.41, {"loss": 2.5})
    assert stored.start_time == datetime(2025, 3, 1, 12, tzinfo=UTC)
