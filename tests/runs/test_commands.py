import contextlib
import json
import os
import random
import sqlite3

import pytest
from runs.rows import IDS, nightly, run

import support
from tensorway.runs import HardwareInfo, Ledger, Run
from tensorway.runs.benchmarks import record_benchmark
from tensorway.runs.ledger import queries_of

STEADY = [0.400, 0.402, 0.398, 0.401, 0.399]


def test_a_newcomer_registers_records_lists_shows_and_compares(url, cli):
    assert "There are no runs" in cli("list").err
    for arguments in (["model", "llama", "--billions", 8], ["hardware", "a3", "--chip", "h100"], ["software", "jax"]):
        assert cli("register", *arguments).code == 0
    flags = *IDS, "--chips", 8, "--batch", 16, "--seq-length", 1000, "--metric", "loss=2.5"
    old = cli(
        "record", *flags, "--step-time", 2, "--tflops", 494.5, "--set", 'configs_env={"A": 1, "B": 2}'
    ).out.strip()
    cli(
        "record", *flags, "--step-time", 2.5, "--mfu", "40%", "--set", 'configs_env={"A": 1, "B": 3}', "--run-id", "new"
    )

    listed = [line.split() for line in cli("list").out.splitlines()[1:]]
    assert [[line[0], *line[-4:]] for line in listed] == [
        ["new", "2.5", "s", "40.00%", "6,400"],
        [old, "2", "s", "50.00%", "8,000"],
    ]
    assert cli("show", old[:8], "--json").json["named_metrics"] == {"loss": 2.5}
    assert ["metric", "loss", "2.5"] in [line.split() for line in cli("show", "new").out.splitlines()]
    compared = cli("compare", old, "new", "--json").json
    assert compared["metrics"]["step_time"] == {"old": 2, "new": 2.5, "change": 0.25, "verdict": "worse"}
    assert compared["differences"] == {"configs_env.B": {"old": 2, "new": 3}}
    assert "-20.0% worse" in cli("compare", old, "new").out


def test_the_chips_are_built_in_and_registering_again_changes_only_what_is_given(cli):
    peaks = {"A100-80GB": 312, "NVIDIA H100 80GB HBM3": 989, "h100-pcie": 756, "h200": 989, "B200": 2250, "tpu-v4": 275}
    peaks |= {"v5litepod-16": 197, "TPU v5e": 197, "v5p-128": 459, "v6e": 918, "gb200": None, "a1000": None}
    for name in peaks:
        cli("register", "hardware", name)
    assert {each.hardware_id: each.bf_16_tflops for each in Ledger().query(HardwareInfo)} == peaks
    cli("register", "hardware", "h200", "--tflops", 900)
    cli("register", "hardware", "h200", "--chips-per-node", 8)
    [row] = Ledger().query(HardwareInfo, hardware_id="h200")
    assert (row.bf_16_tflops, row.chips_per_node, row.memory) == (900, 8, 141)
    assert "TPU v6e" in cli("register", "hardware").out


def test_list_filters_and_limits(ledger, cli):
    ledger.write(nightly(STEADY) + nightly(STEADY, name="tuned", experiment_id="x"))
    listed = cli("list", "--experiment", "x", "--since", "2025-01-02", "--limit", 9, "--json").json
    assert [each["run_id"] for each in listed] == ["tuned-4", "tuned-3", "tuned-2", "tuned-1"]
    assert "raise --limit" in cli("list", "--limit", 9).err
    assert "Did you mean 'llama'" in cli("list", "--model", "lama").err


def test_check_exits_with_its_verdict_and_explains_it(ledger, cli):
    assert cli("check").code == 4
    ledger.write(nightly([*STEADY, 0.392, 0.36]))
    results = [cli("check", *each) for each in (["night-2"], ["night-5"], [], ["--max-drop", "0.11"])]
    assert [each.code for each in results] == [4, 0, 3, 0]
    assert [each.out for each in results[:3]] == [
        "Too little history: night-2 has 2 earlier successful runs with MFU of llama on a3 (jax, 8 chips), "
        "and a verdict needs 3.\n",
        "OK: MFU of night-5 is 39.20%, 2.0% worse than 40.00%, the median of 5 earlier runs; 3% worse is allowed.\n",
        "Regression: MFU of night-6 is 36.00%, 9.9% worse than 39.95%, the median of 6 earlier runs; "
        "that is beyond both the allowed 3% and their noise of 1.7%.\n",
    ]


def test_check_compares_only_successful_included_runs_of_the_same_series(ledger, cli):
    others = {"hardware_num_chips": 16, "workload_precision": "fp8", "workload_gbs": 2, "workload_sequence_length": 2}
    for field, value in (others | {"result_success": False, "excluded": "bad"}).items():
        ledger.write(nightly([0.9] * 3, name=field, **{"workload_precision": "bf16", field: value}))
    ledger.write([*nightly(STEADY, workload_precision="BF16"), run("new", metrics_mfu=0.4, workload_precision="bf16")])
    [verdict] = cli("check", "--json").json["metrics"]
    assert (verdict["run_id"], verdict["history"], verdict["baseline"]) == ("new", 5, 0.4)
    cli("exclude", "night-1", "--reason", "bad node")
    assert cli("check", "--json").json["metrics"][0]["history"] == 4
    cli("exclude", "night-1", "--undo")
    assert cli("check", "--json").json["metrics"][0]["history"] == 5


def test_check_knows_which_way_is_better(register, cli):
    before = {"metrics_step_time": 2, "named_metrics": {"p99_ms": 10, "get GB/s": 10, "score": 10}}
    after = {"metrics_step_time": 3, "named_metrics": {"p99_ms": 5, "get GB/s": 5, "score": 5}}
    register().write([*(run(**before) for _ in range(3)), run(**after)])
    codes = {name: cli("check", "--metric", name).code for name in ("Step-Time", "p99_ms", "get GB/s", "score", "mfu")}
    assert codes == {"Step-Time": 3, "p99_ms": 0, "get GB/s": 3, "score": 2, "mfu": 2}
    assert [cli("check", "--metric", "score", "--better", way).code for way in ("higher", "lower")] == [3, 0]


@pytest.mark.parametrize(
    ("values", "code", "words"),
    [
        ([0.40, 0.44, 0.36, 0.42, 0.38, 0.43, 0.38], 0, "within their noise"),
        ([*STEADY, 0.1, *STEADY, 0.38], 3, "Regression"),
        (STEADY * 4 + [0.45] * 6 + [0.40], 3, "6 earlier runs since the level last changed"),
        (STEADY * 4 + [0.35] * 7, 3, "The first slow run was night-20, at commit 0000014."),
        (STEADY * 4 + [0.35] * 3, 3, "Regression"),
        ([0.5, 0.5, 0.5, 0.485], 0, "3.0% worse"),
    ],
    ids=["noisy", "after a spike", "a gain lost", "a settled level", "a lasting drop", "exactly allowed"],
)
def test_check_is_not_fooled(register, cli, values, code, words):
    register().write(nightly(values))
    result = cli("check")
    assert (result.code, words in result.out) == (code, True), result.out


def test_a_limit_that_is_given_holds_in_a_noisy_series(register, cli):
    register().write(nightly([0.40, 0.44, 0.36, 0.38]))
    lenient, strict = cli("check"), cli("check", "--max-drop", "3%")
    assert (lenient.code, strict.code, cli("check", "--max-drop", "6%").code) == (0, 3, 0)
    assert "would fail check --max-drop 3%" in lenient.out
    assert "beyond the allowed 3%, though within their noise" in strict.out


def test_a_metric_is_found_by_the_name_that_stored_it(register, cli):
    ledger = register()
    assert "For 41%, write 0.41" in cli("record", *IDS, "--chips", 8, "--metric", "MFU=41").err
    ledger.write([run(named_metrics={"MFU": value}) for value in (41, 41, 41, 30)])
    assert cli("check", "--metric", "MFU").code == 3


def test_a_verdict_survives_an_ascii_terminal(register):
    register().write(nightly([0.4, 0.4, 0.4, 0.3], name="café"))
    result = support.run("runs", "check", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, "caf\\xe9-3" in result.stdout) == (3, True), result.stderr


def test_a_chip_has_the_memory_that_its_name_gives(cli):
    cli("register", "hardware", "a100-40gb")
    cli("register", "hardware", "dgx", "--chip", "DGX A100 640GB")
    assert [each.memory for each in Ledger().query(HardwareInfo)] == [40, 80]


def test_changes_gives_the_commits_and_the_levels(ledger, cli):
    chance = random.Random(0)
    ledger.write(nightly([chance.gauss(0.4 if day < 20 else 0.37, 0.002) for day in range(40)]))
    [change] = cli("changes", "--json").json
    assert (change["run_id"], change["previous_commit"], change["git_commit"]) == ("night-20", "0000013", "0000014")
    assert (change["before"], change["after"]) == pytest.approx((0.4, 0.37), abs=0.002)
    assert "night-20   2025-01-21 00:00  0000014  worse" in cli("changes").out
    assert cli("changes", "--min-change", "10%").err == "0 changes of 10% or more in 1 series.\n"
    assert "Too little history in 1" in cli("changes", "--since", "2025-02-05").err


def test_list_and_check_read_no_more_of_a_large_ledger(register, cli, monkeypatch):
    """Counts SQLite's own instructions, which a busy machine does not change."""
    ledger, work, connect = register(), [], sqlite3.connect

    def counting(**options):
        connection = connect(**options)
        connection.set_progress_handler(lambda: work.append(1), 100)
        return connection

    def cost():
        work.clear()
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            for command in (["list"], ["list", "--json", "--model", "llama"], ["check"], ["check", "night-249"]):
                assert cli(*command).code == 0
        return len(work)

    ledger.write(nightly([0.4] * 250))
    small = cost()
    ledger.write(nightly([0.4] * 3000, name="more"))
    assert 0 < cost() < 1.2 * small


def test_users_text_cannot_steer_the_terminal(register, cli):
    hostile = "\x1b]0;x\x07\x9b2J\u202e"
    ledger = register()
    cli("register", "model", hostile, "--description", hostile)
    fields = {"model_id": hostile, "logs_comments": hostile, "named_metrics": {f"{hostile} time": 1}}
    ledger.write([*nightly([0.4] * 10 + [0.3] * 10, name=hostile, **fields), run("other")])
    name = f"{hostile}-19"
    for command in (
        *(["list"], ["show", name], ["compare", name, "other"], ["check", name], ["changes"], ["register", "model"]),
        *(["exclude", name], ["check", name, "--metric", "x"], ["record", *IDS, "--chips", 1, "--software", hostile]),
    ):
        result = cli(*command)
        shown = result.out + result.err
        assert (shown.replace("\n", "").isprintable(), "\\x1b" in shown) == (True, True), command


def test_wrong_usage_is_explained(register, cli, home):
    register().write([*nightly(STEADY), run("dead", result_success=False)])
    for arguments, code, words in [
        (["record", "--model", "llama"], 2, "needs --hardware, --software, --chips"),
        (["record", *IDS, "--chips", 8, "--mfu", 41], 2, "write 0.41"),
        (["record", *IDS, "--chips", 8, "--step-time", "nan"], 2, "step_time (median_step_time) is nan"),
        (["record", *IDS, "--chips", 8, "--metric", "loss"], 2, "NAME=VALUE"),
        (["record", *IDS, "--chips", 8, "--set", "cloud_regoin=x"], 2, "Did you mean 'cloud_region'"),
        (["check", "--max-drop", 3], 2, "like 3%"),
        (["check"], 1, "dead failed"),
        (["show", "night"], 2, "Give more of the id"),
        (["show", "%"], 2, "no run '%'"),
        (["show", ""], 2, "no run ''"),
        (["list", "--since", "yesterday"], 2, "like 2025-03-31"),
        (["changes", "--metric", "mfuu"], 2, "Did you mean 'mfu'"),
        (["import", home], 2, "is a folder"),
        (["import", home / "absent"], 2, "does not exist"),
        (["export", "-o", home / "runs.sqlite"], 2, "the ledger itself"),
        (["report", "-o", home / "absent" / "x.html"], 2, "does not exist"),
    ]:
        result = cli(*arguments)
        assert (result.code, words in result.err) == (code, True), (arguments, result.err)
    assert len(Ledger().query(Run)) == 6


def test_benchmarks_are_compared_only_with_their_like(cli):
    for speed, size in [(10, 1), (10, 1), (10, 1), (5, 2)]:
        record_benchmark("copy", {"gb_per_second": speed, "seconds": 1, "ratio": float("nan")}, {"size": size})
    assert cli("check").code == 4
    record_benchmark("copy", {"gb_per_second": 5, "seconds": 1}, {"size": 1})
    assert [each["verdict"] for each in cli("check", "--json").json["metrics"]] == ["regression", "ok"]


def test_bench_records_what_it_prints():
    result = support.run("bench", "cache", "--data", "1MiB", "--batch", "4x8KiB", "--rounds", 1, "--json", "--record")
    [stored] = queries_of(Ledger()).newest({}, 9)
    assert f"Stored {stored.run_id}" in result.stderr
    assert list(stored.named_metrics.values()) == [each["gb_per_second"] for each in json.loads(result.stdout)]


@pytest.mark.parametrize("by_variable", [False, True])
def test_only_a_write_starts_a_ledger_that_was_named(cli, tmp_path, monkeypatch, by_variable):
    path, page = tmp_path / "typo" / "runs.sqlite", tmp_path / "runs.html"
    flags = [] if by_variable else ["--ledger", path]
    if by_variable:
        monkeypatch.setenv("TENSORWAY_RUNS", f"sqlite:///{path}")
    codes = {"list": 0, "check": 4, "check --all": 4, "changes": 0, f"report -o {page}": 0, "export": 0}
    codes |= {"register model": 0, "show a": 2, "compare a b": 2, "exclude a": 2, "accept a": 2}
    assert {command: cli(*command.split(), *flags).code for command in codes} == codes
    assert f"There are no runs in {path}" in cli("list", *flags).err
    assert (path.parent.exists(), page.exists()) == (False, True)
    assert (cli("register", "model", "llama", *flags).code, path.exists()) == (0, True)


def test_reading_adds_no_tables_to_another_programs_database(cli, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as connection:
        connection.execute("CREATE TABLE experiments (name TEXT)")
    before = (tmp_path / "mlflow.db").read_bytes()
    result = cli("list", "--ledger", tmp_path / "mlflow.db")
    assert (result.code, "no ledger at" in result.err, (tmp_path / "mlflow.db").read_bytes()) == (1, True, before)
