"""Which ledger a write that waited belongs to."""

import json
import os
import shutil
from pathlib import Path

import pytest
from runs.rows import run

from tensorway.runs import Ledger, Run
from tensorway.runs.db import spool
from tensorway.runs.db.database import Database


@pytest.fixture(autouse=True)
def no_libpq_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)


@pytest.fixture
def name_of(monkeypatch):
    def name_of(url, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return Database(url).name

    return name_of


@pytest.mark.parametrize(
    ("key", "variable", "values"),
    [
        ("host", "PGHOST", ["/run/a", "/run/b"]),
        ("hostaddr", "PGHOSTADDR", ["127.0.0.1", "127.0.0.2"]),
        ("port", "PGPORT", ["5433", "5434"]),
        ("dbname", "PGDATABASE", ["a", "b"]),
        ("user", "PGUSER", ["a", "b"]),
        ("service", "PGSERVICE", ["a", "b"]),
        ("options", "PGOPTIONS", ["-csearch_path=a", "-csearch_path=b"]),
        ("options", "PGOPTIONS", ["-c lock_timeout=1 -c role=a", "-c lock_timeout=1 -c role=b"]),
        ("options", "PGOPTIONS", ["endpoint=a", "endpoint=b"]),
    ],
)
def test_ledgers_in_different_places_share_no_unsent_rows(name_of, key, variable, values):
    in_query = [name_of(f"postgresql://?{key}={value}") for value in values]
    assert in_query[0] != in_query[1]
    assert [name_of("postgresql://", **{variable: value}) for value in values] == in_query


def test_a_service_is_known_by_its_file_too(name_of):
    assert name_of("postgresql://?service=a", PGSERVICEFILE="a.conf") != name_of("postgresql://?service=a")


def test_passwords_and_harmless_settings_leave_the_unsent_rows_in_reach(name_of):
    url, with_password = "postgresql://team@127.0.0.1/runs", "postgresql://team:hunter2@127.0.0.1/runs"
    queries = [
        "password=hunter2&sslpassword=hunter2&passfile=x",
        "sslmode=require&connect_timeout=3&application_name=ci",
        "options=-c statement_timeout=5s -cTimeZone=UTC --lock-timeout=1",
    ]
    assert {name_of(with_password), *(name_of(f"{url}?{query}") for query in queries)} == {url}
    overridden = {"PGHOST": "/run/a", "PGUSER": "a", "PGDATABASE": "a", "PGSERVICEFILE": "a.conf"}
    assert name_of(url, **overridden, PGPORT="5432", PGPASSWORD="hunter2", PGOPTIONS="-c lock_timeout=1") == url


@pytest.mark.services
@pytest.mark.parametrize("way", ["query", "environment"])
def test_writes_that_waited_reach_only_their_own_database(postgres, register, monkeypatch, home, way):
    def ledger(database):
        if way == "environment":
            monkeypatch.setenv("PGDATABASE", database)
            return Ledger(postgres.url(""))
        return Ledger(postgres.url(ours) + (f"?dbname={database}" if database != ours else ""))

    monkeypatch.setenv("TENSORWAY_RUNS_SPOOL", str(home / "lasting"))
    ours, *others = databases = [postgres.new_database().rpartition("/")[2] for _ in range(3)]
    for database in databases:
        register(url=postgres.url(database))
    postgres.stop()
    try:
        for database in databases:
            ledger(database).write([run(database)])
    finally:
        postgres.start()
    for database in [*others, ours]:
        assert ledger(database).push().recovered == 1
        assert [each.run_id for each in ledger(database).query(Run)] == [database]


@pytest.mark.services
def test_a_write_that_the_first_release_kept_under_a_shorter_name_is_stored(postgres, register):
    ledger = register(url=postgres.url("postgres?dbname=") + postgres.new_database().rpartition("/")[2])
    [folder] = spool._folders(f"postgresql://team@127.0.0.1:{postgres.port}/postgres")
    folder.mkdir(parents=True)
    shutil.copy(Path(__file__).parent.parent / "kept" / "unsent-1.json", folder)
    (folder / "other.json").write_text(json.dumps({"version": 2}))
    (folder / "cut.json").write_text('{"version": 1, ')
    report = ledger.push()
    assert (report.recovered, ledger.get("waited").model_id) == (2, "gemma")
    assert ["cut.json" in problem for problem in report.problems] == [True]
    assert sorted(each.name for each in folder.iterdir()) == ["cut.json", "other.json"]
