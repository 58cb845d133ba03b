import random

import pytest
from runs.rows import SLOWDOWNS, nightly, noisy, run

from tensorway.runs.analysis.check import Criteria, check_run


@pytest.mark.parametrize("name", SLOWDOWNS)
def test_a_slowdown_fails_however_it_came(register, cli, name):
    levels, first = SLOWDOWNS[name]
    register().write(nightly(noisy(levels)))
    result = cli("check", "--json")
    [found] = result.json["metrics"]
    assert (result.code, int(found["first_slow"]["run_id"].removeprefix("night-")) in first) == (3, True), found


@pytest.mark.parametrize("noise", [0.003, 0.01, 0.03])
def test_a_long_level_series_seldom_fails(noise):
    alarms = 0
    for seed in range(60):
        chance = random.Random(seed)
        *earlier, newest = nightly([chance.gauss(0.4, 0.4 * noise) for _ in range(200)])
        alarms += check_run(newest, earlier, Criteria()).verdict != "ok"
    assert alarms <= 1


def test_a_series_that_wanders_seldom_fails():
    alarms = 0
    for seed in range(60):
        chance, offsets = random.Random(seed), [0.0]
        for _ in range(199):
            offsets.append(0.8 * offsets[-1] + chance.gauss(0, 0.01))
        *earlier, newest = nightly([0.4 * (1 + each) for each in offsets])
        alarms += check_run(newest, earlier, Criteria()).verdict != "ok"
    assert alarms <= 1


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ([0.21, 0.20, 0.21, 0.22] * 2 + [0.21, 0.20], "ok"),
        ([0.21] * 6 + [0.20] + [0.21] * 6 + [0.20] + [0.21] * 4 + [0.20], "ok"),
        ([0.44, 0.40] * 5, "ok"),
        ([0.4401, 0.4002, 0.4399, 0.4403, 0.3999, 0.4397, 0.4001, 0.4402, 0.4398, 0.4], "ok"),
        ([0.21, 0.20, 0.21, 0.22] * 2 + [0.21, 0.18], "regression"),
        ([0.21] * 9 + [0.20], "regression"),
        ([0.4, 0.4, 0.2, 0.4, 0.38], "regression"),
        ([0.4] * 5 + [0.2] + [0.4] * 5 + [0.25] + [0.4] * 3 + [0.38], "regression"),
    ],
)
def test_rounding_and_two_levels_are_noise_but_rare_spikes_are_not(values, verdict):
    *earlier, newest = nightly(values)
    assert check_run(newest, earlier, Criteria()).verdict == verdict


def test_a_series_that_keeps_gaining_does_not_pass_for_one_that_wanders():
    *earlier, newest = nightly(noisy([0.4 * 1.003**day for day in range(80)] + [0.4 * 1.003**79 * 0.93]))
    assert check_run(newest, earlier, Criteria()).verdict == "regression"


@pytest.mark.parametrize("name", ["three small steps", "a loss and a smaller gain", "a drift"])
def test_a_slow_loss_shows_through_noise_of_one_per_cent(name):
    found = 0
    for seed in range(40):
        chance = random.Random(seed)
        *earlier, newest = nightly([level * chance.gauss(1, 0.01) for level in SLOWDOWNS[name][0]])
        found += check_run(newest, earlier, Criteria()).verdict == "regression"
    assert found >= 36, found


def test_a_slowdown_passes_once_it_is_mended_or_accepted(ledger, cli):
    ledger.write(nightly(noisy([0.4] * 20 + [0.36] * 10 + [0.4, 0.36, 0.36, 0.33])))
    assert [cli("check", f"night-{day}").code for day in (29, 30, 31, 32)] == [3, 0, 3, 3]
    assert "tensorway runs accept night-31" in cli("check", "night-31").err
    assert cli("accept", "night-31", "--reason", "a larger vocabulary").code == 0
    assert [cli("check", f"night-{day}").code for day in (29, 31, 32, 33)] == [3, 0, 0, 3]
    cli("accept", "night-31", "--undo")
    assert cli("check", "night-32").code == 3


def test_every_metric_is_judged_but_a_longer_run_is_no_slower(register, cli):
    def made(steps, latency):
        named = {"p99_ms": latency, "loss": 2 + 100 / steps}
        return run(metrics_mfu=0.4, metrics_e2e_time=2 * steps, metrics_num_steps=steps, named_metrics=named)

    ledger = register()
    ledger.write([*(made(100, 10) for _ in range(4)), made(1000, 10)])
    assert cli("check").code == 0
    ledger.write([made(10, 12)])
    result = cli("check", "--json")
    assert [each["metric"] for each in result.json["metrics"] if each["verdict"] == "regression"] == ["p99_ms"]


@pytest.mark.parametrize(("name", "code"), [("tok_s", 2), ("ops/ms", 3)])
def test_a_halved_throughput_never_passes(register, cli, name, code):
    register().write([run(named_metrics={name: value}) for value in (100, 100, 100, 50)])
    result = cli("check")
    assert (result.code, "--better" in result.err) == (code, code == 2)
    assert cli("check", "--better", "higher").code == 3


def test_all_judges_each_series_and_markdown_sums_them_up(register, cli):
    hostile = "`@team` | <b>"
    slower = nightly([0.4] * 5 + [0.3] * 2, named_metrics={f"{hostile} time": 1})
    register().write([*slower, *(run(hardware_num_chips=16, metrics_mfu=0.4) for _ in range(4))])
    assert (cli("check", "--markdown").code, cli("check", "--markdown").out.splitlines()[0]) == (0, "### No regression")
    result = cli("check", "--all", "--markdown")
    assert result.code == 3
    assert result.out.splitlines()[:8] == [
        "### Performance regressed",
        "",
        "`llama on a3 (jax, 8 chips)`, run `night-6` at `0000006`",
        "",
        "| Metric | This run | Baseline | Change | Verdict |",
        "|---|--:|--:|--:|---|",
        "| MFU | 30.00% | 40.00% | -25.0% | **worse** since `night-5` at `0000005` |",
        r"| `` `@team` \| <b> time `` | 1 | 1 | +0.0% | ok |",
    ]
    register().write([run(result_success=False, result_error="out of memory")])
    failed = cli("check", "--markdown")
    assert (failed.code, "A run failed" in failed.out, "out of memory" in failed.out) == (1, True, True)


def test_a_commit_that_is_no_hash_keeps_its_name(register, cli):
    runs = nightly([0.4] * 10 + [0.3] * 10)
    for day, each in enumerate(runs):
        each.git_commit = f"nightly-202607{day + 9:02}" if day else "abcdef01" * 5
    register().write(runs)
    assert all("nightly-20260719" in cli(command).out for command in ("changes", "list", "check"))
    assert " abcdef01 " in cli("list").out


@pytest.mark.parametrize(("batches", "code"), [([], 1), ([8], 1), ([8, 16], 0), ([8, 8], 0)])
def test_a_failed_run_that_lacks_its_batch_fails_until_the_sweep_has_come_round(register, cli, batches, code):
    before = [run(workload_gbs=batch, metrics_mfu=0.4) for batch in [8, 16] * 4]
    after = [run(workload_gbs=batch, metrics_mfu=0.4) for batch in batches]
    register().write([*before, run(result_success=False), *after])
    assert cli("check", "--all").code == code


def test_a_failed_run_of_a_known_series_is_not_made_good_by_another(register, cli):
    ledger = register()
    for failed in ([run(result_success=False, workload_gbs=16)], [run(metrics_mfu=0.4), run(result_success=False)]):
        ledger.write([*failed, *(run(workload_gbs=8, metrics_mfu=0.4) for _ in range(4))])
        assert f"{failed[-1].run_id} failed" in cli("check", "--all").out
