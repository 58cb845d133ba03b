import gzip
import json

import pytest
from runs.rows import IDS

import support
from tensorway.runs import Run

# Four chips of 6,000 tokens a step. As in real logs, the first two steps are far off, in both directions.
SECONDS = [40.0, 0.25, 2.1, 1.9, 2.0, 2.0, 2.0, 9.0, 2.0, 2.0]


def console(seconds=SECONDS, first=0):
    return "".join(
        f"completed step: {step}, seconds: {each}, TFLOP/s/device: {791.2 / each:.3f}, "
        f"Tokens/s/device: {6000 / each:.3f}, total_weights: 24000, loss: {12 - step / 4}\n"
        for step, each in enumerate(seconds, first)
    )


def metrics_file(steps, seconds, **more):
    row = {"perf/step_time_seconds": seconds, "perf/per_device_tflops_per_sec": 400, "learning/loss": 3.0, **more}
    return "".join(
        json.dumps(row | {"step": float(step), "perf/per_device_tokens_per_sec": 100}) + "\n" for step in steps
    )


def mllog(*events):
    lines = (
        {"time_ms": 1_700_000_000_000 + 1000 * second, "key": key, "value": value, "metadata": metadata}
        for second, key, value, metadata in events
    )
    return "".join(f" 0: :::MLLOG {json.dumps(line)}\nother output\n" for line in lines)


SETTINGS = [
    (0, "global_batch_size", 32, {}),
    (0, "max_sequence_length", 4096, {}),
    (0, "opt_name", "adamw", {}),
    (0, "train_samples", 3200, {}),
    (10, "run_start", None, {}),
]


@pytest.fixture
def load(register, cli, tmp_path):
    ledger = register()

    def load(*contents, flags=()):
        paths = [tmp_path / f"log-{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        result = cli("import", *paths, *IDS, *flags)
        result.runs = ledger.query(Run)
        return result

    return load


def test_a_console_log_gives_the_steady_figures(load):
    [run] = load(console()).runs
    assert (run.metrics_step_time, run.hardware_num_chips, run.metrics_tokens_per_second) == (2.0, 4, 12_000)
    assert (run.metrics_mfu, run.metrics_num_steps, run.named_metrics) == (pytest.approx(0.4), 10, {"loss": 9.75})


def test_a_log_is_the_same_run_however_it_was_saved(load):
    text = console()
    for content in (
        text,
        gzip.compress(text.encode()),
        text.encode("utf-16"),
        text.replace("\n", "\r\n").rstrip(),
        text.replace("\n", "\r"),
        text.replace("TFLOP/s/device", "TFLOP/s"),
        b"step, time, model\n\xff\xfe stray bytes\n" + text.encode(),
        text.replace("completed", "I0612 10:00:01.5 train.py:12] \x1b[32mcompleted").replace("\n", "\x1b[0m\n"),
        "".join(json.dumps({"textPayload": line}) + "\n" for line in text.splitlines()),
        "".join(line * 3 for line in text.splitlines(keepends=True)),
        text + "completed step: 10, seco",
    ):
        result = load(content)
        assert (result.code, len(result.runs)) == (0, 1), content
    assert "Nothing new" in result.err


def test_fields_are_found_by_name(load):
    text = "".join(f"completed step: {step}, loss: nan, lr: 0.1, seconds: 4.0\n" for step in range(6))
    assert "Pass --chips" in load(text).err
    result = load(text, flags=["--chips", 8, "--batch", 16, "--seq-length", 1000])
    [run] = result.runs
    assert (run.metrics_step_time, run.metrics_tokens_per_second, "as failed" in result.err) == (4.0, 4000, True)
    assert (run.result_success, run.result_error) == (False, "loss is nan")


def test_warm_up_is_dropped_even_from_a_short_log(load):
    assert load(console([40.0, 0.25, 2.0])).runs[-1].metrics_step_time == 2.0
    assert load(console([30.0] * 20 + [3.0] * 5), flags=["--warmup", 20]).runs[-1].metrics_step_time == 3.0


def test_mfu_follows_the_chip_and_the_precision(load, cli):
    assert load(console(), flags=["--precision", "FP8"]).runs[-1].metrics_mfu == pytest.approx(0.2)
    for chip, words in {"home-made": "peak of 'home-made' is unknown", "tpu-v5e": "201%, above 1"}.items():
        cli("register", "hardware", chip)
        result = load(console(), flags=["--hardware", chip])
        assert (result.runs[-1].metrics_mfu, words in result.err, words in result.runs[-1].logs_other) == (
            None,
            True,
            True,
        )


def test_a_repeated_import_fills_in_the_mfu_once_the_peak_is_known(load, cli):
    found = []
    for flags in ([], ["--tflops", 791], ["--tflops", 500]):
        cli("register", "hardware", "new", *flags)
        result = load(console(), flags=["--hardware", "new"])
        found += [(result.code, run.metrics_mfu) for run in result.runs]
    assert found == [(0, None), (0, 395.6 / 791), (0, 395.6 / 791)]


def test_a_long_log_is_sampled_evenly(load, monkeypatch):
    monkeypatch.setattr("tensorway.runs.ingest.steps.MAX_KEPT_STEPS", 200)
    # Every fourth step saves a checkpoint, and the run slows steadily from 1 s to 2 s.
    [run] = load(console([round(50 if step % 4 == 0 else 1 + step / 5000, 4) for step in range(5000)])).runs
    assert (run.metrics_step_time, run.metrics_num_steps) == (pytest.approx(1 + 2 / 3, rel=0.03), 5000)


def test_metrics_files_are_one_run_in_which_the_resumed_steps_count(load):
    evaluation = '{"step": 5, "eval/avg_loss": NaN}\n'
    first, resumed = evaluation + metrics_file(range(20), 9.0), metrics_file(range(8, 20), 2.0) + '{"step": 2'
    load(first, resumed, flags=["--chips", 8])
    [run] = load(resumed, first, flags=["--chips", 8]).runs
    assert (run.metrics_step_time, run.metrics_num_steps, run.metrics_tokens_per_second) == (2.0, 20, 800)


def test_files_are_joined_or_kept_apart(load):
    named = [metrics_file(range(9), seconds, run_name=f"job-{seconds}") for seconds in (1.0, 2.0)]
    assert [run.metrics_step_time for run in load(*named, flags=["--chips", 8]).runs] == [1.0, 2.0]
    parts = console(), console([2.0] * 10, first=10)
    assert [run.metrics_num_steps for run in load(*parts).runs[2:]] == [10, 10]
    assert [run.metrics_num_steps for run in load(*parts, flags=["--join"]).runs[4:]] == [20]


def test_an_mlperf_log_is_timed_by_its_blocks_without_the_first(load):
    blocks = [
        event
        for number, (start, stop) in enumerate([(10, 100), (130, 150), (180, 200)])
        for event in (
            (start, "block_start", None, {"samples_count": 320 * number}),
            (stop, "block_stop", None, {"samples_count": 320 * (number + 1)}),
        )
    ]
    [run] = load(mllog(*SETTINGS, *blocks, (210, "run_stop", None, {"status": "success"})), flags=["--chips", 8]).runs
    assert (run.metrics_step_time, run.metrics_e2e_time, run.metrics_num_steps) == (2.0, 200, 30)
    assert (run.workload_optimizer, run.metrics_tokens_per_second, run.result_success) == ("adamw", 65536, True)
    assert run.metrics_mfu == pytest.approx(6 * 8e9 * 65536 / (8 * 989e12))
    assert run.start_time.isoformat() == "2023-11-14T22:13:30+00:00"


def test_mlperf_runs_without_blocks_get_no_step_time(load):
    text = mllog(*SETTINGS, (410, "run_stop", None, {"status": "success"}))
    text += mllog(
        (500, "run_start", None, {}), (600, "run_stop", None, {"status": "aborted"}), (700, "run_start", 0, {})
    )
    result = load(text, flags=["--chips", 8])
    assert [(run.result_success, run.metrics_step_time) for run in result.runs] == [(True, None), *[(False, None)] * 2]
    assert all(words in result.err for words in ("no step time", "'aborted' at run_stop", "no run_stop"))


def test_an_mlperf_log_that_counts_tokens_is_timed_by_them(load):
    tokens = 32 * 4096 * 12
    evaluations = [(100 + 240 * number, "eval_accuracy", 2.7, {"epoch_num": tokens * number}) for number in range(1, 5)]
    end = (1060, "run_stop", None, {"status": "success"}), (1060, "train_samples", 4 * tokens, {})
    text = mllog((0, "submission_benchmark", "gpt3", {}), *SETTINGS[:3], SETTINGS[4], *evaluations, *end)
    [run] = load(text, flags=["--chips", 8]).runs
    assert (run.metrics_step_time, run.metrics_num_steps, run.training_dataset_samples) == (pytest.approx(20), 48, None)


@pytest.mark.parametrize(("stride", "rate", "seconds"), [(1, 64, 0.5), (1, 640, None), (3200, 64, None)])
def test_an_mlperf_log_is_timed_by_its_epochs_only_if_they_are_whole(load, stride, rate, seconds):
    epochs = [
        event
        for number in range(1, 5)
        for event in (
            (60 * number, "epoch_start", None, {"epoch_num": stride * number}),
            (60 * number + 50, "epoch_stop", None, {"epoch_num": stride * number}),
            (60 * number + 50, "tracked_stats", {"throughput": rate}, {}),
        )
    ]
    [run] = load(mllog(*SETTINGS, *epochs, (300, "run_stop", None, {"status": "success"})), flags=["--chips", 8]).runs
    assert (run.metrics_step_time, run.metrics_num_steps) == (seconds, seconds and 400)


def test_a_relaunch_is_not_part_of_the_attempt_that_died(load):
    again = [(7200 + second, *rest) for second, *rest in [*SETTINGS, (12, "run_start", None, {})]]
    text = mllog(*SETTINGS, *again, (7810, "run_stop", None, {"status": "success"}))
    runs = load(text, flags=["--chips", 8]).runs
    assert [(run.result_success, run.metrics_e2e_time) for run in runs] == [(False, None), (True, 600)]
    result = load(console([9.0] * 50) + console())
    assert (result.runs[-1].metrics_step_time, result.runs[-1].metrics_num_steps) == (2, 10)
    assert "only its last attempt" in result.err


@pytest.mark.parametrize(
    "seconds", [[40, 0.25, 2, 0.002], [40, 2, 0.002], [0.002, 4] * 10, [40, 9, 0.01, 0.01], [0.002] * 4]
)
def test_steps_that_disagree_give_no_speed(load, seconds):
    result = load(console(seconds), flags=["--chips", 4, "--warmup", 2])
    [run] = result.runs
    assert (run.metrics_step_time, run.metrics_tflops_per_second, run.metrics_tokens_per_second) == (None, None, None)
    assert "It gives no speed" in result.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "log-1: It has no steps"),
        ("starting\nout of memory\n", "log-1: It has no steps"),
        (console([40.0, 0.25]), "none after the 2 of warm-up"),
        (console().replace("seconds: 9.0", "seconds: nan"), "line 8: Step 7 took nan"),
        (console().replace("seconds: 9.0", "seconds: -9"), "line 8: Step 7 took -9"),
        (console().replace("seconds: 9.0", "seconds: 9,5"), "line 8: seconds is '9,5'"),
        pytest.param("noise\n" * 200_000 + console([1.0] * 8 + [-1]), "line 200009: Step 8 took -1", id="far down"),
        (metrics_file(range(9), 1.0) + "oops\n", "line 10: It is not a JSON object"),
        (metrics_file(range(9), float("nan")), "line 9: Step 8 took nan"),
        ('{"step": 1, "perf/step_time_seconds": null}\n', "no training steps"),
        (mllog(*SETTINGS[:3]), "no run_start"),
        (mllog((0, "global_batch_size", -1, {})), "line 1: global_batch_size is -1"),
        (mllog(*SETTINGS) + ":::MLLOG {broken\n", "line 11: :::MLLOG is not followed"),
        (gzip.compress(console().encode(), mtime=0)[:-20], "damaged gzip"),
        (console().replace("Tokens/s/device: ", "Tokens/s/device: -"), "log-1: metrics_tokens_per_second is -12000"),
        (console([2.0] * 3).replace("3000.000", "1e308"), "log-1: metrics_tokens_per_second is inf"),
        (mllog((0, "global_batch_size", 1e-320, {})), "line 1: global_batch_size is 1e-320"),
        ('{"run_id": "a", "named_metrics": 1}', "line 1: named_metrics is 1, which is not a dict"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_bad_log_is_named_and_nothing_is_stored(load, content, message):
    result = load(console(), content, flags=["--chips", 4])
    assert (result.code, message in result.err, result.runs) == (2, True, []), result.err


def test_a_rate_that_would_take_endless_chips_gives_no_count(load):
    assert "Pass --chips" in load(console([2.0] * 3).replace("3000.000", "1e-320")).err


def test_a_file_that_is_not_in_the_encoding_given_is_named(load):
    assert "log-0: It is not utf-16" in load(console(), flags=["--encoding", "utf-16"]).err


def test_a_log_can_come_through_a_pipe(register):
    register()
    assert "2 s  40.00%" in support.run("runs", "import", "-", *IDS, input=console()).stdout
