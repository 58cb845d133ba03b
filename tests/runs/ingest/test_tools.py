"""The samples have the keys that pytest-benchmark 5.3, vLLM 0.36 and Transformers 5.27 write, with made-up figures."""

import json

import pytest
from runs.rows import IDS

from tensorway.runs import Run


def pytest_session(day, seconds):
    def benchmark(name, median):
        stats = {"min": median / 2, "max": 9 * median, "mean": 2 * median, "median": median, "rounds": 5, "ops": 1}
        return {"group": None, "name": name, "fullname": f"test_io.py::{name}", "params": None, "stats": stats}

    return {
        "machine_info": {"node": "ci", "python_version": "3.11.7"},
        "commit_info": {"id": f"{day:040x}", "dirty": False, "branch": "main"},
        "benchmarks": [benchmark("test_throughput[4]", seconds), benchmark(f"test_long[{'x' * 300}]", 4e-7)],
        "datetime": f"2026-07-{day:02}T03:50:44.228234+00:00",
        "version": "5.3.1",
    }


def served(day, *, rate="inf", ttft=50.0, failed=0):
    return {
        "date": f"202607{day:02}-120000",
        "backend": "vllm",
        "label": None,
        "model_id": "llama",
        "num_prompts": 200,
        "request_rate": rate,
        "burstiness": 1.0,
        "max_concurrency": None,
        "duration": 20.0,
        "failed": failed,
        "completed": 200 - failed,
        "total_input_tokens": 204_600,
        "total_output_tokens": 25_000 + day,
        "request_throughput": 10.0,
        "request_goodput": None,
        "output_throughput": 1250.0,
        "rtfx": 0.0,
        "total_token_throughput": 11_480.0,
        "max_output_tokens_per_s": 1900.0,
        "latencies": [1.0, 2.0],
        "mean_ttft_ms": ttft,
        "median_ttft_ms": 40.0,
        "std_ttft_ms": 9.0 * day,
        "p99_ttft_ms": 90.0,
    }


@pytest.fixture
def load(register, cli, tmp_path):
    ledger = register()

    def load(*documents, indent=None, flags=IDS):
        (tmp_path / "result.json").write_text("\n".join(json.dumps(each, indent=indent) for each in documents))
        result = cli("import", tmp_path / "result.json", *flags, "--chips", 1)
        result.runs = ledger.query(Run)
        return result

    return load


def regressions(result):
    return [each["metric"] for each in result.json["metrics"] if each["verdict"] == "regression"]


def test_a_pytest_benchmark_session_is_a_run_whose_slower_test_fails(load, cli):
    for day, seconds in enumerate([0.002, 0.002, 0.002, 0.003], 1):
        last = load(pytest_session(day, seconds), indent=4).runs[-1]
    name = "test_io.py::test_throughput[4] median_seconds"
    assert (last.named_metrics[name], last.git_commit[-2:], last.start_time.day) == (0.003, "04", 4)
    assert (len(last.named_metrics), regressions(cli("check", "--json"))) == (2, [name])
    assert "Nothing new" in load(pytest_session(4, 0.003)).err


def test_vllm_serve_results_are_compared_only_under_the_same_load(load, cli):
    first = load(*map(served, (1, 2, 3)), served(4, rate=4.0, ttft=500.0), flags=IDS[2:]).runs[0]
    assert (first.model_id, first.metrics_tokens_per_second, first.metrics_e2e_time) == ("llama", 11_480, 20)
    assert first.benchmark_type == "vllm serve: 200 requests, about 1024 tokens in, 128 out"
    assert (first.metrics_mfu, first.named_metrics["p99_ttft_ms"], cli("check").code) == (None, 90, 4)
    assert "2 of 200 requests failed" in load(served(5, ttft=60.0, failed=2)).err
    assert regressions(cli("check", "--json")) == ["mean_ttft_ms", "request_errors"]
    assert not load(served(6, failed=200)).runs[-1].result_success


def test_vllm_throughput_and_latency_results(load, cli):
    for seconds in (10.0, 10.1, 9.9, 20.0):
        result = {"elapsed_time": seconds, "num_requests": 100, "total_num_tokens": 25_600}
        load(result | {"requests_per_second": 100 / seconds, "tokens_per_second": 25_600 / seconds}, indent=4)
    assert regressions(cli("check", "--json")) == ["tokens_per_second", "e2e_time", "requests_per_second"]
    last = load({"avg_latency": 1.5, "latencies": [1.5], "percentiles": {"50": 1.4}}).runs[-1]
    assert last.named_metrics == {"avg_latency_seconds": 1.5, "p50_latency_seconds": 1.4}


def test_a_trainers_state_gives_its_last_figures_and_no_guess(load):
    history = [
        {"epoch": 0.5, "grad_norm": 1.2, "learning_rate": 5e-5, "loss": 3.0, "step": 50},
        {"epoch": 1.0, "eval_loss": 2.6, "eval_runtime": 4.0, "eval_model_preparation_time": 0.002, "step": 100},
    ]
    end = {"step": 100, "total_flos": 1e15, "train_loss": 2.8, "train_runtime": 250.0, "train_steps_per_second": 0.4}
    state = {"global_step": 100, "max_steps": 100, "train_batch_size": 8, "log_history": [*history, end]}
    [run] = load(state, indent=2).runs
    assert (run.metrics_e2e_time, run.metrics_num_steps, run.metrics_step_time, run.workload_gbs) == (
        250,
        100,
        None,
        None,
    )
    assert run.named_metrics == {
        "loss": 3,
        "eval_loss": 2.6,
        "eval_runtime": 4,
        "train_loss": 2.8,
        "train_steps_per_second": 0.4,
    }
    assert "before training ended" in load(state | {"log_history": history}).err
    diverged = load(state | {"log_history": [end | {"train_loss": float("nan")}]}).runs[-1]
    assert (diverged.result_success, diverged.result_error) == (False, "train_loss is nan")
    undefined = load(state | {"log_history": [end | {"eval_f1": float("nan")}]})
    assert (undefined.runs[-1].result_success, "'eval_f1' is nan, and is left empty" in undefined.err) == (True, True)


def test_a_trainer_that_logs_nan_as_zero_has_failed_and_a_resumed_one_has_no_total_time(load):
    end = {"step": 40, "train_runtime": 2.0, "train_steps_per_second": 20.0}
    state = {"global_step": 40, "log_history": [{"loss": 0.0, "grad_norm": float("nan")}, end]}
    assert load(state).runs[-1].result_error == "loss is nan"
    resumed = load(state | {"log_history": [{"loss": 2, "grad_norm": float("inf")}, end | {"train_runtime": 0.2}]})
    assert (resumed.runs[-1].result_success, resumed.runs[-1].metrics_e2e_time) == (True, None)


def test_prompts_of_nearly_twice_the_length_are_another_load(load):
    runs = load(*(served(1) | {"total_input_tokens": 200 * tokens} for tokens in (750, 1000, 1024, 1400))).runs
    assert len({each.benchmark_type for each in runs}) == 3


def test_a_result_that_lacks_a_part_is_named(load):
    result = load(served(1), {key: value for key, value in served(2).items() if key != "duration"})
    assert ("line 2: It is not as its tool writes it: it lacks 'duration'" in result.err, result.runs) == (True, [])


def test_a_result_with_no_completed_request_fails_until_its_load_has_run_again(load, cli, tmp_path):
    load(*map(served, (1, 2, 3)), served(4, failed=200), served(5, rate=4.0))
    assert cli("check", "--all").code == 1
    load(served(6))
    assert cli("check", "--all").code == 0
    cli("report", "-o", tmp_path / "runs.html")
    assert '"verdict":"failed"' not in (tmp_path / "runs.html").read_text()
