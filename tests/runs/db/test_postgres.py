"""Servers that are not set up as the tests' own is, and URLs as people mistype them."""

import concurrent.futures
from datetime import UTC, datetime

import pytest
from runs.rows import run

from tensorway.runs import Ledger, LedgerError, ModelInfo, Run
from tensorway.runs.db import spool
from tensorway.runs.ingest.clean import clean
from tensorway.runs.ledger import queries_of
from tensorway.runs.schema import REAL


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://team:my@hunter2@127.0.0.1/runs",
        "postgresql://team:my@hunter2/x@127.0.0.1/runs",
        "postgresql:/team:hunter2@127.0.0.1/runs",
        "postgresql//team:hunter2@127.0.0.1/runs",
        "team:hunter2@127.0.0.1/runs",
        "host=127.0.0.1 password=hunter2",
    ],
)
def test_a_mistyped_url_is_no_file_and_its_password_is_not_shown(url):
    with pytest.raises(ValueError, match="postgresql://USER") as error:
        Ledger(url)
    assert "hunter2" not in str(error.value)


def test_urls_and_paths_that_only_look_odd_are_taken():
    for url in (
        "postgresql://me@corp:my%40word@127.0.0.1/runs",
        "postgresql://team:word@127.0.0.1/runs?application_name=me@ci",
        "postgresql/runs.sqlite",
        "results/host=a/12:00@ci.sqlite",
    ):
        Ledger(url)


@pytest.mark.services
@pytest.mark.parametrize(
    "setting", ["datestyle = 'SQL, DMY'", "extra_float_digits = 0", "timezone = 'America/Los_Angeles'"]
)
def test_a_run_comes_back_whole_however_the_server_prints_values(postgres, register, setting):
    url = postgres.new_database()
    postgres.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")
    ledger = register(url=url)
    # Go's zero time.
    written = clean(run(metrics_mfu=0.1 + 0.2, start_time=datetime(1, 1, 1, tzinfo=UTC)))
    assert [ledger.write([written]).added, ledger.write([written]).added] == [1, 0]
    assert ledger.query(Run) == [written]


@pytest.mark.services
def test_a_database_that_is_not_in_utf8_works_or_says_why_not(postgres, register):
    for encoding in ("sql_ascii", "latin1"):
        postgres.execute(f"CREATE DATABASE {encoding} ENCODING '{encoding}' TEMPLATE template0")
    written = clean(run(logs_comments="中", named_metrics={"中": 1}))
    ledger = register(url=postgres.url("sql_ascii"))
    ledger.write([written])
    assert ledger.query(Run) == [written]
    with pytest.raises(LedgerError, match="LATIN1"):
        register(url=postgres.url("latin1")).write([written])


@pytest.mark.services
def test_writers_take_turns_where_transactions_are_serializable_by_default(postgres, register):
    url = postgres.new_database()
    postgres.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_isolation = 'serializable'")
    ledger = register(url=url)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda number: ledger.write([run(f"job-{number // 4}")]).added, range(24))) == 6


@pytest.mark.services
def test_a_write_that_waited_does_not_undo_a_later_one(postgres, register):
    ledger = register(url=postgres.new_database())
    waited = [clean(ModelInfo(name, "during the outage", "", 8, "ci")) for name in ("llama", "gemma")]
    spool.keep(queries_of(ledger).database.name, REAL, waited)
    ledger.write([ModelInfo("llama", "after it", "", 8, "ci")])
    assert ledger.push().recovered == 1
    assert [each.name for each in ledger.query(ModelInfo)] == ["after it", "during the outage"]
