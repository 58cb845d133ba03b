"""The real client against a small server that has the service's limits and faults."""

import concurrent.futures
import sqlite3
import sys

import pytest
from runs.fake_bigquery import FakeBigQuery
from runs.rows import KEYWORDS, run

from tensorway import MissingExtraError, UsageError
from tensorway.runs import BigQuery, Ledger, ModelInfo, Run, UnknownIdError, write_run
from tensorway.runs.bigquery.client import Dataset
from tensorway.runs.schema import REAL


@pytest.fixture
def service():
    with FakeBigQuery() as service:
        yield service


@pytest.fixture
def configure(service, home, monkeypatch):
    monkeypatch.setenv("TENSORWAY_BIGQUERY_ENDPOINT", service.endpoint)
    return lambda value="team.bench": monkeypatch.setenv("TENSORWAY_BIGQUERY", value)


@pytest.fixture
def pusher(ledger, service):
    """The same ledger with BigQuery configured, once its ids have gone there."""
    pusher = Ledger(bigquery=BigQuery(redirect="team.bench", endpoint=service.endpoint))
    assert pusher.push().sent == 3
    service.inserts.clear()
    return pusher


def test_nothing_is_sent_until_bigquery_is_configured_and_then_a_write_pushes(ledger, service, configure, caplog):
    write_run(**KEYWORDS, run_id="before")
    assert service.requests == 0
    configure()
    with caplog.at_level("INFO"):
        write_run(**KEYWORDS, run_id="after")
    assert "Sent 5 rows to BigQuery, team.bench." in caplog.text
    write_run(**KEYWORDS, run_id="after")
    assert service.ids() == ["after", "before"]


def test_places_stay_apart_under_a_redirect(register, service, configure):
    configure()
    places = ["team.bench", "team.bench_test", "team.bench_data"]
    for place, options in zip(places, [{}, {"is_test": True}, {"place": "my.data"}], strict=True):
        register(**options).write([run(place)])
    assert [service.ids(f"{place}.run_summary") for place in places] == [[place] for place in places]


def test_without_a_redirect_only_rows_that_were_addressed_are_sent(register, service, configure, cli):
    configure("on")
    told = str(register().write([run("ours")]))
    register(is_test=True).write([run("trial")])
    with pytest.raises(UnknownIdError):
        Ledger().write([run(model_id="unknown")])
    assert ("Set TENSORWAY_BIGQUERY to your PROJECT.DATASET" in told, cli("push").code) == (True, 1)
    assert (cli("pull").code, service.requests) == (2, 0)

    for place in (str(REAL), "my.data"):
        Ledger(place=place).write([run(place)])
        assert service.ids(f"{place}.run_summary") == [place]
    configure()
    assert (cli("push").code, service.ids(), service.ids("team.bench_test.run_summary")) == (0, ["ours"], ["trial"])


def test_a_push_fits_the_999_variables_of_an_old_sqlite(register, service, configure, monkeypatch):
    connect = sqlite3.connect

    def limited(**options):
        connection = connect(**options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    monkeypatch.setattr(sqlite3, "connect", limited)
    register().write([run() for _ in range(1100)])
    configure()
    report = Ledger().push()
    assert (report.sent, report.waiting) == (1103, 0)


def test_a_write_during_a_push_stays_in_the_outbox(ledger, pusher, service, monkeypatch):
    insert = Dataset.insert

    def insert_after_a_write(*arguments):
        monkeypatch.setattr(Dataset, "insert", insert)
        ledger.write([ModelInfo("second", "", "", 1, "ci"), ModelInfo("first", "changed", "", 1, "ci")])
        return insert(*arguments)

    ledger.write([ModelInfo("first", "", "", 1, "ci")])
    monkeypatch.setattr(Dataset, "insert", insert_after_a_write)
    pusher.push()
    pusher.push()
    assert "second" in [row["model_id"] for row in service.rows["team.bench.model_info"]]


def test_requests_stay_within_the_limits(ledger, pusher, service):
    ledger.write([run(logs_other="é" * 700_000) for _ in range(3)] + [run() for _ in range(600)])
    ledger.write([run("huge", logs_other="é" * 2_000_000)])
    report = pusher.push()
    assert (report.sent, report.waiting, len(set(service.ids()))) == (603, 1, 603)
    assert "refused 'huge': it takes 12,000," in report.problems[0]
    assert max(rows for rows, _ in service.inserts) <= 500
    assert 5e6 < max(size for _, size in service.inserts) <= 10e6


def test_each_refused_row_is_reported_and_stays_until_it_is_accepted(ledger, service, configure, cli):
    ledger.write([run("good"), run("bad-1"), run("bad-2")])
    service.refuse = lambda row: "invalid" if row.get("run_id", "").startswith("bad") else None
    configure()
    result = cli("push")
    assert (result.code, result.out) == (1, "Sent 4 rows to team.bench. The outbox still holds 2 rows.\n")
    assert sorted(result.err.splitlines()) == [
        f"error: team.bench.run_summary refused 'bad-{number}': it is invalid." for number in (1, 2)
    ]
    service.refuse = lambda row: None
    assert [cli("push", "--json").json["sent"], cli("push", "--json").json["sent"]] == [2, 0]
    assert service.ids() == ["bad-1", "bad-2", "good"]


def test_excluding_a_refused_run_sets_it_aside_until_that_is_undone(ledger, pusher, service):
    ledger.write([run("bad"), run("slow")])
    ledger.exclude("slow")
    service.refuse = lambda row: "invalid" if row["run_id"] == "bad" else None
    assert (pusher.push().waiting, service.ids()) == (1, ["slow"])
    ledger.exclude("bad")
    report = pusher.push()
    assert (report.waiting, report.problems) == (0, [])
    service.refuse = lambda row: None
    ledger.exclude("bad", reason=None)
    assert (pusher.push().sent, service.ids()) == (1, ["bad", "slow"])


def test_an_mfu_that_is_filled_in_after_the_push_is_no_clash(pusher, service):
    imported = {"run_source": "import", "metrics_tflops_per_second": 400}
    pusher.write([run("a", **imported)])
    report = pusher.write([run("a", metrics_mfu=0.4, **imported)]).push
    assert (report.waiting, report.problems, service.ids()) == (0, [], ["a"])
    assert "keeps its own 'a', which differs in metrics_mfu" in report.notes[0]


@pytest.mark.parametrize("fault", [(503, "backendError"), (403, "rateLimitExceeded"), (404, "notFound"), "lost reply"])
def test_a_passing_fault_is_retried_without_a_duplicate(ledger, pusher, service, fault):
    ledger.write([run("a"), run("b")])
    service.faults = [fault]
    report = pusher.push()
    assert (report.sent, report.waiting, report.problems, service.ids()) == (2, 0, [], ["a", "b"])


def test_only_the_rows_that_met_a_passing_fault_are_sent_again(ledger, pusher, service):
    ledger.write([run("a"), run("b")])
    reasons = ["backendError"]
    service.refuse = lambda row: reasons.pop() if reasons else None
    assert (pusher.push().sent, service.ids(), [rows for rows, _ in service.inserts]) == (2, ["a", "b"], [2, 1])


def test_a_push_that_died_before_it_cleared_the_outbox_adds_no_duplicate(ledger, pusher, service, monkeypatch):
    ledger.write([run("a", metrics_mfu=0.41)])

    def die(sender, accepted, refused):
        if accepted:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("tensorway.runs.bigquery.push._Sender._settle", die)
        with pytest.raises(KeyboardInterrupt):
            pusher.push()
    report = pusher.push()
    assert (report.sent, report.already_there, report.waiting, service.ids()) == (0, 1, 0, ["a"])


def test_pushes_at_once_add_no_duplicate(ledger, pusher, service):
    ledger.write([run(f"run-{number:02}") for number in range(20)])
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert sum(pool.map(lambda _: pusher.push().sent, range(4))) == 20
    assert service.ids() == [f"run-{number:02}" for number in range(20)]


def test_a_write_survives_an_outage_or_a_refusal_and_says_so(pusher, service, monkeypatch):
    service.down = (403, "accessDenied")
    assert "BigQuery refused team.bench.run_summary" in str(pusher.write([run("a")]))
    service.down = (503, "backendError")
    with monkeypatch.context() as patch:
        patch.setattr("tensorway.runs.ledger.WRITE_TIMEOUT_SECONDS", 0.2)
        told = str(pusher.write([run("b")]))
    assert all(words in told for words in ("Stored b", "did not answer", "holds 2 rows; run: tensorway runs push"))
    service.down = None
    assert (pusher.push().sent, service.ids()) == (2, ["a", "b"])


@pytest.mark.parametrize(
    ("field", "ours", "theirs"),
    [
        ("metrics_mfu", 0.3, 0.4),
        ("metrics_tokens_per_second", 900, 1000),
        ("hardware_num_chips", 8, 16),
        ("result_success", True, False),
        ("named_metrics", {"p99_ms": 9}, {"p99_ms": 1.5}),
    ],
)
def test_another_teams_run_of_the_same_id_is_not_taken_for_ours(
    pusher, register, service, tmp_path, field, ours, theirs
):
    pusher.write([run("nightly", **{field: theirs}), run("shared", **{field: theirs})])
    other = register(url=tmp_path / "other", bigquery=BigQuery(redirect="team.bench", endpoint=service.endpoint))
    report = other.write([run("nightly", **{field: ours}), run("shared", **{field: theirs})]).push
    assert (report.waiting, report.already_there, service.ids()) == (1, 1, ["nightly", "shared"])
    assert f"another run of that id, which differs in {field}" in report.problems[0]


def test_a_run_that_went_before_its_table_had_named_metrics_is_no_clash(pusher, register, service, tmp_path):
    pusher.write([run("a", named_metrics={"loss": 1})])
    del service.rows["team.bench.run_summary"][0]["named_metrics"]
    other = register(url=tmp_path / "other", bigquery=BigQuery(redirect="team.bench", endpoint=service.endpoint))
    assert other.write([run("a", named_metrics={"loss": 1})]).push.problems == []


def test_a_timeout_may_be_as_good_as_endless(ledger, pusher):
    ledger.write([run()])
    assert pusher.push(timeout=1e12).sent == 1


def test_a_table_without_our_two_columns_still_takes_runs(pusher, service):
    pusher.write([run("a")])
    del service.schemas["team.bench.run_summary"]["schema"]["fields"][-2:]
    report = pusher.write([run("b", git_commit="abc", named_metrics={"loss": 1})]).push
    assert (service.ids(), "no column git_commit or named_metrics" in report.notes[0]) == (["a", "b"], True)


def test_a_fresh_ledger_finds_its_teams_ids_by_itself(pusher, service, configure, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWAY_RUNS", str(tmp_path / "fresh"))
    configure()
    write_run(**KEYWORDS, run_id="from-a-container")
    assert (service.ids(), len(service.rows["team.bench.model_info"])) == (["from-a-container"], 1)


def test_a_fresh_ledger_finds_the_real_ids_for_a_place_of_its_own(pusher, service, configure, tmp_path):
    configure()
    Ledger(tmp_path / "fresh", place="my.data").write([run("a")])
    assert service.ids("team.bench_data.run_summary") == ["a"]


def test_pull_keeps_a_newer_local_change_and_names_a_bad_row(ledger, pusher, service, caplog):
    ledger.write([ModelInfo("llama", "Changed here", "8B", 8.0, "ci")])
    service.rows["team.bench.model_info"] += [
        {"model_id": "gemma"},
        {"model_id": "x", "parameter_size_in_billions": -1},
    ]
    assert [pusher.pull(), pusher.pull()] == [1, 0]
    assert {each.model_id: each.name for each in ledger.query(ModelInfo)} == {"llama": "Changed here", "gemma": None}
    assert "bad row, 'x'" in caplog.text


def test_a_setting_that_cannot_work_is_refused(configure, cli):
    assert "TENSORWAY_BIGQUERY" in cli("push").err
    configure("team.bench` --")
    with pytest.raises(UsageError, match=r"PROJECT\.DATASET"):
        Ledger()


def test_without_the_extra_a_write_is_kept_and_a_push_names_it(register, configure, monkeypatch):
    register()
    configure()
    for name in ("tensorway.runs.bigquery.push", "tensorway.runs.bigquery.client"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "google.api_core", None)
    assert "'bigquery' extra" in str(Ledger().write([run()]))
    with pytest.raises(MissingExtraError):
        Ledger().push()
    assert len(Ledger().query(Run)) == 1
