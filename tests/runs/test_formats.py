"""The files in kept/ were written by the first release. Later ones must read them, so never write them again."""

import gzip
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from runs.fake_bigquery import FakeBigQuery
from runs.rows import IDS

from tensorway.runs import BigQuery, Ledger, Run, StorageInfo, spool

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
    run = kept.get("night-2")
    assert (run.metrics_mfu, run.named_metrics, run.logs_comments) == (0.1, {"loss": 2.5}, "café")
    assert (run.start_time, run.excluded) == (datetime(2025, 1, 3, tzinfo=UTC), "a slow host")
    assert [each.config for each in kept.query(StorageInfo)] == [{"tier": "zonal"}]
    assert [each.run_id for each in Ledger(is_test=True).query(Run)] == ["trial"]
    assert push().sent == 14


def test_a_kept_ledgers_series_go_on_and_its_imports_are_known(kept, cli):
    assert "Nothing new" in cli("import", KEPT / "train.log", KEPT / "table.csv", *IDS, "--chips", 8).err
    cli("record", *IDS, "--chips", 8, "--mfu", 0.3, "--time", "2025-01-05", "--run-id", "new")
    [verdict] = cli("check", "new", "--json").json["metrics"]
    assert (verdict["verdict"], verdict["history"], verdict["baseline"]) == ("regression", 3, 0.4)


def test_a_kept_write_that_waited_is_found_and_stored(kept, home):
    folder = home / "unsent-runs" / "46ee9ea5169045fa"
    folder.mkdir(parents=True)
    shutil.copy(KEPT / "unsent-1.json", folder)
    assert spool.waiting("postgresql://team@127.0.0.1/runs") == [folder / "unsent-1.json"]

    folder = folder.rename(spool._folder(str(home / "runs.sqlite")))
    (folder / "newer.json").write_text(json.dumps({"version": 2}))
    report = push()
    assert (report.recovered, [each.name for each in folder.iterdir()]) == (2, ["newer.json"])
    assert "Upgrade Tensorway" in report.problems[0]
    run = kept.get("waited")
    assert (run.model_id, run.metrics_mfu, run.named_metrics) == ("gemma", 0.41, {"loss": 2.5})
    assert run.start_time == datetime(2025, 3, 1, 12, tzinfo=UTC)
