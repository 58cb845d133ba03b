import csv
import gzip
import json
from datetime import UTC, datetime

import pytest
from runs.rows import IDS, run

from tensorway.runs import Ledger, Run

HEADER = "model,hardware,software,chips,date,step_time,mfu,tokens_per_second,comment\n"
CLEAN = HEADER + "llama,a3,jax,1024,2025-03-04,5.668,0.41,185000.5,café\nllama,a3,jax,8,2025-03-14,12.5,0.4,900,\n"
FIGURES = [
    (1024, datetime(2025, 3, 4, tzinfo=UTC), 5.668, 0.41, 185000.5, "café"),
    (8, datetime(2025, 3, 14, tzinfo=UTC), 12.5, 0.4, 900, None),
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def dated(first, second):
    return CLEAN.replace("2025-03-04", first).replace("2025-03-14", second)


VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "grouped": GERMAN.replace("185000", "185.000").replace("1024", "1.024"),
    "grouped with spaces": GERMAN.replace("185000", "185\u202f000"),
    "grouped in quotes": CLEAN.replace("185000.5", '"185,000.5"').replace("1024", '"1,024"'),
    "title and empty rows": "sep=;\nModel runs, March;;\n;;\n\n" + GERMAN.replace("\n", "\n;;;\n"),
    "other names": "Model,HARDWARE_ID,Software,GPUs,Run Date,Step time (s),MFU,Tokens/s,Notes\n" + CLEAN[len(HEADER) :],
    "per cent": CLEAN.replace("0.41", "41%").replace("0.4,", "40.0 %,"),
    "units in the header": CLEAN.replace("mfu", "MFU (%)").replace("0.41", "41").replace("0.4,", "40,"),
    "milliseconds": CLEAN.replace("step_time", "step_time_ms").replace("5.668", "5668").replace("12.5", "12500"),
    "a row of units": CLEAN.replace(HEADER, HEADER + ",,,,,[ms],%,tokens/s,\n")
    .replace("5.668,0.41", "5668,41")
    .replace("12.5,0.4", "12500,40"),
    "pandas": "".join(f"{row - 1 if row else ''},{line}\n" for row, line in enumerate(CLEAN.splitlines())),
    "markdown": "```\n|"
    + CLEAN.replace("comment\n", "comment\n---,:--\n").replace(",", " | ").replace("\n", "|\n|")[:-1]
    + "```",
    "durations": CLEAN.replace("5.668", "0:00:05.668").replace("12.5", "12500000 us"),
    "nanoseconds": CLEAN.replace("step_time", "Step time (ns)").replace("5.668", "5668e6").replace("12.5", "125e8"),
    "units in cells": CLEAN.replace("5.668", "5668000000 ns").replace("12.5", "12500000 \xb5s"),
    "epoch in nanoseconds": dated("1741046400000000000", "1741910400000000"),
    "padding": CLEAN.replace(",", " , ").replace("\n", ",,\n"),
    "header again": CLEAN.replace("café\n", "café\n" + HEADER),
    "a total": CLEAN + "Average,,,516,,9.08,0.405,,\n",
    "date and time": dated("2025-03-04,0:00", "2025-03-14,00:00:00").replace("date", "Date,Time"),
    "day first": dated("04/03/2025", "14/03/2025"),
    "month first": dated("3/4/25 12:00 AM", "3/14/25 12:00 AM"),
    "dotted": dated("04.03.2025", "14.03.2025"),
    "month names": dated('"March 4, 2025"', "14-Mar-2025"),
    "zones": dated("2025-03-04T09:00:00+09:00", "2025/03/14 02:00 GMT+2"),
    "serial days": dated("45720", "45730.0"),
    "epoch": dated("1741046400", "1741910400000"),
}


@pytest.fixture
def load(register, cli, tmp_path):
    ledger = register()

    def load(content, *flags):
        (tmp_path / "runs.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        result = cli("import", tmp_path / "runs.csv", *flags)
        result.runs = ledger.query(Run)
        return result

    return load


def figures(runs):
    names = "hardware_num_chips start_time metrics_step_time metrics_mfu metrics_tokens_per_second logs_comments"
    return [tuple(getattr(each, name) for name in names.split()) for each in runs]


def test_a_csv_is_the_same_runs_however_it_was_saved(load):
    assert figures(load(CLEAN).runs) == FIGURES
    for name, content in VARIANTS.items():
        result = load(content)
        assert (figures(result.runs), "Nothing new" in result.err) == (FIGURES, True), (name, result.err)


@pytest.mark.parametrize(
    ("content", "message", "flags"),
    [
        (dated("04/03/2025", "2025-03-14"), "line 2: 'date' is '04/03/2025', which could have", ["--dates", "dmy"]),
        (CLEAN.encode("cp1252"), "runs.csv: It is not UTF-8", ["--encoding", "cp1252"]),
    ],
    ids=["dates", "encoding"],
)
def test_doubt_is_named_and_an_option_settles_it(load, content, message, flags):
    refused = load(content)
    assert (message in refused.err, flags[0] in refused.err, refused.runs) == (True, True, []), refused.err
    assert figures(load(content, *flags).runs) == FIGURES


def test_a_number_that_reads_two_ways_is_not_guessed(load):
    assert "could be 5.668 or 5668" in load("chips;step_time\n8;5,668\n", *IDS).err
    assert load("chips;step_time\n8;5,668\n", *IDS, "--decimal", ",").runs[0].metrics_step_time == 5.668


def test_one_column_will_do_and_a_crashed_run_is_failed(load):
    load("Step time\n5,5\n6\n", *IDS, "--chips", 8)
    runs = load("State,Created,step_time\ncrashed,2025-03-04,9\n", *IDS, "--chips", 8).runs
    assert [(each.metrics_step_time, each.result_success) for each in runs] == [(9, False), (5.5, True), (6, True)]


def test_a_bad_row_is_named_and_nothing_is_stored(load):
    for old, new, message in [
        ("0.4,", "41,", "line 3: metrics_mfu is 41.0"),
        ("comment\n", "comment\n,,,,,days,,,\n", "line 2: 'step_time' is 'days', which is neither"),
        ("2025-03-14", "12345", "not a whole date"),
        ("2025-03-14", "2025-03-14 14:" + "4" * 40, "not a whole date"),
        (",8,", f",{'8' * 5000},", "line 3: 'chips' is '888"),
        ("12.5", "12%", "cannot be in %"),
        (",8,", ",-8,", "line 3: hardware_num_chips"),
        (",8,", ",,", "line 3: It does not give the chips. Pass --chips"),
        ("2025-03-14", "March", "not a whole date"),
        ("2025-03-14", "2025-03-14 10:00 XYZT", "known zone"),
        ("12.5", "12,5,0", "line 3: '900' has no header"),
        ("café", '"café', "line 2: A quote opens here and never closes"),
        ("comment", "Step Time", "both mean metrics_step_time"),
        ("llama,a3,jax,8", "lama,a3,jax,8", "Did you mean 'llama'"),
        (CLEAN, HEADER, "no runs under the header"),
    ]:
        result = load(CLEAN.replace(old, new))
        assert (result.code, message in result.err, result.runs) == (2, True, []), result.err


def test_a_rate_worked_out_from_a_row_is_checked_too(load):
    result = load("step_time,batch,seq\n1e-320,8,8\n", *IDS, "--chips", 8)
    assert ("line 2: metrics_tokens_per_second is inf" in result.err, result.runs) == (True, [])


@pytest.mark.parametrize(
    ("start", "piece", "times", "message"),
    [
        ("step_time,comment\n1,", "a", 65, "line 2: It is over 64 MiB"),
        ("step_time,comment\n", "1,a\n", 2500, "over 1,048,576 lines"),
        ("step_time,comment\n", "\n", 2500, "over 1,048,576 lines"),
        ("step_time,comment\n1", ",", 2500, "over 30,000,000 values"),
        ("step_time" + ",a" * 20_000 + "\n", "1" * 500 + "\n", 1, "a table may have"),
        ("[", "{},", 100, "over 30,000,000 values"),
        ("a log\n", "a", 2500, "more than 200 times its size"),
    ],
    ids=["a row", "rows", "blank rows", "cells", "short rows", "json", "a log"],
)
def test_a_small_file_that_unpacks_to_a_huge_table_is_refused(load, start, piece, times, message):
    result = load(gzip.compress(start.encode()) + gzip.compress(piece.encode() * (2**20 // len(piece))) * times)
    assert (result.code, message in result.err) == (2, True), result.err


def test_a_named_metric_stays_in_the_unit_of_its_name(load):
    runs = load("step_time,latency_ms,wait\n1,5 ms,2 ms\n1,6,3 ns\n1,7000000 ns,4\n", *IDS, "--chips", 8).runs
    assert [tuple(each.named_metrics.values()) for each in runs] == [(5, 0.002), (6, 3e-9), (7, 4)]


def test_a_weights_and_biases_table_imports_what_has_ended_and_says_what_it_left(load):
    text = """"Name","State","Notes","User","Tags","Created","Runtime","Sweep","epoch","_step","train/loss","tokens/s"
"calm-sun-4","running","-","ci","","2026-07-04T10:00:00.000Z","60","","1","100","3.1","900"
"wild-sea-3","finished","-","ci","a, b","2026-07-03T10:00:00.000Z","600","","3","3000","NaN","1000"
"deep-sky-2","crashed","-","ci","","2026-07-02T10:00:00.000Z","6","","2","2000","",""
"cold-fog-1","finished","-","ci","","2026-07-01T10:00:00.000Z","610","","1","1000","2.5","Infinity"
"""
    result = load(text, *IDS, "--chips", 8)
    found = [
        (each.result_success, each.named_metrics.get("train/loss"), each.metrics_tokens_per_second)
        for each in result.runs
    ]
    assert found == [(True, 2.5, None), (False, None, None), (True, None, 1000)]
    for words in ("line 2 is still running", "'train/loss' is NaN on line 3", "'tokens/s' is Infinity on line 5"):
        assert words in result.err


STEPS = [(step // 4, step, seconds, 9 - step / 2) for step, seconds in enumerate([40, 0.2, 2, 2, 2, 2.1, 2, 1.9, 9, 2])]


def table(header, rows):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        table("epoch,step,step_time,loss", STEPS),
        table("Epoch,Iteration,Step time (s),loss", [(epoch, step % 4, *rest) for epoch, step, *rest in STEPS]),
        table("timestamp,epoch,global_step,step_time,loss", [(1741046400 + row[1], *row) for row in STEPS]),
        table("epoch,batch,step_time,loss", [(epoch, step % 4, *rest) for epoch, step, *rest in STEPS]),
        table("steps,step_time,loss", [row[1:] for row in STEPS]),
        table("train_step,step_time,loss", [row[1:] for row in STEPS]),
        table("rank,epoch,step,step_time,loss", [(rank, *row) for row in STEPS for rank in range(8)]),
        "".join(json.dumps({"step": row[1], "step_time": row[2], "loss": row[3]}) + "\n" for row in STEPS),
    ],
    ids=["plain", "steps of an epoch", "with times", "batches", "steps", "train_step", "each rank's", "json lines"],
)
def test_a_table_of_steps_is_one_run(load, text):
    result = load(text, *IDS, "--chips", 8)
    [stored] = result.runs
    assert (stored.metrics_step_time, stored.metrics_num_steps, stored.named_metrics) == (2, 10, {"loss": 4.5})
    assert "--no-join" in result.err


def test_only_the_last_attempt_in_a_table_of_steps_counts(load):
    rows = [*((step, 5) for step in range(40)), *((step, 2) for step in range(12))]
    result = load(table("step,step_time", rows), *IDS, "--chips", 8)
    assert [(each.metrics_step_time, each.metrics_num_steps) for each in result.runs] == [(2, 12)]
    assert "last attempt" in result.err


def test_steps_that_end_in_a_nan_loss_are_a_failed_run(load):
    flags, header = (*IDS, "--chips", 8), "step,step_time,loss,eval_loss"
    [good] = load(table(header, [(step, 2, 3, "NaN" if step % 4 else 4) for step in range(10)]), *flags).runs
    assert (good.result_success, good.named_metrics) == (True, {"loss": 3, "eval_loss": 4})
    bad = load(table(header, [(step, 2, 3 if step < 7 else "NaN", "") for step in range(10)]), *flags).runs[1]
    assert (bad.result_success, bad.result_error, bad.named_metrics) == (False, "loss is nan", None)


@pytest.mark.parametrize(
    ("losses", "has_failed"),
    [
        ("3 2 - nan nan -", True),
        ("3 nan 2 2 nan nan", True),
        ("nan nan nan nan nan nan", True),
        ("3 2 2 2 2 inf", True),
        ("3 - inf nan 2 -", False),
        ("nan nan 3 nan nan 2 nan", False),
    ],
)
def test_a_nan_loss_is_told_from_an_empty_cell(load, losses, has_failed):
    rows = [(step, 2, loss.strip("-")) for step, loss in enumerate(losses.split())]
    [stored] = load(table("step,step_time,train_loss", rows), *IDS, "--chips", 8).runs
    assert stored.result_success is not has_failed


def test_steps_that_come_under_two_labels_are_refused_unless_those_name_runs(load):
    rows = [(epoch, phase, seconds) for epoch in range(12) for phase, seconds in [("train", 1.0), ("val", 0.3)]]
    result = load(table("epoch,phase,step_time", rows), *IDS, "--chips", 8)
    assert ("with 'phase' as 'train' and as 'val'" in result.err, result.runs) == (True, [])
    runs = load(table("epoch,name,step_time", rows), *IDS, "--chips", 8).runs
    assert sorted(each.metrics_step_time for each in runs) == [0.3, 1.0]


def test_ranks_may_have_labels_of_their_own(load):
    rows = [(step, rank, f"rack-{rank}", 0.5) for step in range(12) for rank in range(2)]
    [stored] = load(table("step,rank,place,step_time", rows), *IDS, "--chips", 8).runs
    assert stored.metrics_step_time == 0.5


def test_an_error_a_peak_and_a_time_so_far_are_as_they_were_last(load):
    rows = [(epoch, error, peak, 10 * epoch) for epoch, error, peak in zip(range(1, 6), "54321", "11114", strict=True)]
    [stored] = load(table("epoch,val_error,peak_memory,elapsed_seconds", rows), *IDS, "--chips", 8).runs
    assert stored.named_metrics == {"val_error": 1, "peak_memory": 4, "elapsed_seconds": 50}


@pytest.mark.parametrize("name", ["GB/s", "step/s", "Step (s)", "perf/step_time_seconds"])
def test_a_metric_that_looks_like_another_name_stays_a_metric(load, name):
    [stored] = load(f'"Date","{name}"\n2025-03-04,410.5\n', *IDS, "--chips", 8).runs
    assert stored.named_metrics == {name: 410.5}


def test_a_row_with_an_id_of_its_own_gets_its_rate(load):
    [stored] = load("run,batch,seq,step_time\nmine,4,100,2\n", *IDS, "--chips", 8).runs
    assert stored.metrics_tokens_per_second == 200


def test_the_empty_export_of_a_table_is_passed_over_beside_others(load, tmp_path):
    (tmp_path / "storage_info.jsonl").touch()
    result = load(CLEAN, tmp_path / "storage_info.jsonl")
    assert (len(result.runs), "storage_info.jsonl: It is empty" in result.err) == (2, True)


def test_a_column_of_seconds_called_time_is_no_date(load):
    runs = load("time,mfu\n12.5,0.4\n45720,0.4\n", *IDS, "--chips", 8).runs
    assert [(each.start_time, each.named_metrics["time"]) for each in runs] == [(None, 12.5), (None, 45720)]


def test_a_date_that_contradicts_the_order_given_is_refused(load):
    result = load(dated("04/03/2025", "03/14/2025"), "--dates", "dmy")
    assert ("line 3: 'date' is '03/14/2025'" in result.err, result.runs) == (True, [])


def test_steps_of_several_runs_stay_apart_and_a_column_of_last_steps_joins_nothing(load):
    flags = *IDS, "--chips", 8
    rows = [(name, step, seconds) for step in range(8) for name, seconds in (("a", 2), ("b", 3))]
    assert [each.metrics_step_time for each in load(table("run,step,step_time", rows), *flags).runs] == [2, 3]
    assert len(load(table("step,step_time", [(1000, 4), (1000, 5), (1000, 6)]), *flags).runs) == 5
    assert len(load(table("commit,step,step_time", [("a", 1, 4), ("b", 2, 5)]), *flags).runs) == 7
    assert len(load(table("step,step_time", [(1, 4), (2, 5)]), *flags, "--no-join").runs) == 9
    assert len(load(table("batch,step_time", [(size, size) for size in range(1, 9)]), *flags).runs) == 17
    assert len(load(table("steps,step_time", [(step, 7) for step in range(1, 9)]), *flags).runs) == 18


def test_json_lines_and_arrays_read_like_the_csv(load):
    rows = [{key: value for key, value in row.items() if value} for row in csv.DictReader(CLEAN.splitlines())]
    rows[0] |= {"chips": 1024, "step_time": 5.668, "mfu": 0.41}
    load(CLEAN)
    for content in ("\n".join(map(json.dumps, rows)), json.dumps(rows, indent=2), json.dumps(rows).encode("utf-16")):
        result = load(content)
        assert (figures(result.runs), "Nothing new" in result.err) == (FIGURES, True), result.err
    nested = {"config": {"lr": 0.1}, "metrics": {"step_time": 2, "loss": 3}, "eval": {"loss": 4}, "success": False}
    stored = load(json.dumps(nested, indent=1), *IDS, "--chips", 8).runs[-1]
    assert (stored.metrics_step_time, stored.named_metrics) == (2, {"loss": 3, "eval.loss": 4})
    assert (stored.result_success, "lr" in stored.workload_others) == (False, True)
    for content, message in [
        ('[{"mfu": 0.4},\n3]', "line 2: It is not a JSON object"),
        ('[{"mfu": 0.4},', "ends before"),
    ]:
        assert message in load(content, *IDS, "--chips", 8).err


def test_equal_rows_are_separate_runs_and_a_grown_file_adds_only_its_new_ones(load):
    text = "step_time,loss,owner\n2,3.5,infra\n2,3.5,infra\n"
    flags = *IDS, "--chips", 8, "--batch", 4, "--seq-length", 100
    assert [len(load(each, *flags).runs) for each in (text, text, text + "2,3.5,infra\n")] == [2, 2, 3]
    first = load(text, *flags).runs[0]
    assert (first.named_metrics, first.workload_others) == ({"loss": 3.5}, '{"owner": "infra"}')
    assert first.metrics_tokens_per_second == 200


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_an_export_is_safe_in_a_spreadsheet_and_comes_back_whole(ledger, cli, tmp_path, suffix):
    texts = ["=HYPERLINK(1)", "+1", "-1", "@x", "'=x", "'x", 'a,"b"\r\nc', "中", "completed step: 3, seconds: 1", "NA"]
    texts += ["a;=1+1;b", 'a; "@x', "a\n=1\t-2", "a;'=1"]
    fields = {"named_metrics": {"=delta": -1.5, "MFU": 1.234}, "metrics_step_time": 5.668, "reviewer_ldap": "me"}
    ledger.write([run(f"={number}", logs_comments=text, **fields) for number, text in enumerate(texts)])
    ledger.exclude("=0", reason="bad node")
    path = tmp_path / f"runs.{suffix}"
    assert cli("export", "-o", path).code == 0
    if suffix == "csv":
        lines = path.read_text("utf-8-sig").splitlines()
        cells = {
            cell.strip(' "') for delimiter in ",;\t" for row in csv.reader(lines, delimiter=delimiter) for cell in row
        }
        assert {cell for cell in cells if cell.startswith(("=", "+", "-", "@"))} == {"-1.5"}
    else:
        assert json.loads(path.read_text().splitlines()[0])["logs_comments"] == texts[0]
    assert "Nothing new" in cli("import", path).err

    tables = [tmp_path / name for name in ("model_info", "hardware_info", "software_info")]
    for table in tables:
        cli("export", "--table", table.name, "--format", "jsonl", "-o", table)
    assert cli("import", path, *tables, "--ledger", tmp_path / "copy").code == 0
    assert Ledger(tmp_path / "copy").query(Run) == ledger.query(Run)


@pytest.mark.parametrize("number", [45000, 45000.5, 101112, 450_000_000, 4_500_000_000])
def test_a_json_number_called_time_is_a_metric(load, number):
    [stored] = load(json.dumps({"time": number}), *IDS, "--chips", 8).runs
    assert (stored.start_time, stored.named_metrics) == (None, {"time": number})


def test_a_number_is_a_date_only_where_it_can_be_nothing_else(load):
    flags = *IDS, "--chips", 8
    for content, message in [
        ('{"timestamp": 45000, "mfu": 0.4}', "not a whole date"),
        ("date,mfu\n250304,0.4\n", "not a whole date"),
        ("Time,mfu\n45000,0.4\n45720,0.4\n", "could be durations or a spreadsheet's dates. Rename"),
    ]:
        result = load(content, *flags)
        assert (message in result.err, result.runs) == (True, []), content
    for number in (1741046400, 1741046400000, 20250304):
        assert load(json.dumps({"time": number, "mfu": 0.4}), *flags).runs[-1].start_time == FIGURES[0][1]


@pytest.mark.parametrize(
    "content",
    [
        "step_time,db_password\n2,918273\n",
        "step_time,metric:API_KEY\n2,918273\n",
        "step_time,db_password\n2,918273\n2,918273\n2,918273x\n",
        '{"step_time": 2, "db": {"password": 918273}}',
        '{"step_time": 2, "metrics": {"hf_token": 918273}}',
    ],
)
def test_a_number_under_a_credentials_name_is_no_metric(load, home, content):
    result = load(content, *IDS, "--chips", 8)
    assert {(each.metrics_step_time, each.named_metrics) for each in result.runs} == {(2, None)}
    assert ("Redacted" in result.err, "918273" in result.out + result.err) == (True, False)
    assert b"918273" not in (home / "runs.sqlite").read_bytes()


def test_an_environment_in_a_json_row_is_stored_as_one(load):
    [stored] = load('{"mfu": 0.4, "env": {"ACME_KEY": "leak", "RANK": 0}}', *IDS, "--chips", 8).runs
    assert (stored.configs_env, stored.workload_others) == ('{"ACME_KEY": "[redacted]", "RANK": 0}', None)


TRACKED = """"Name","State","Notes","User","Tags","Created","Runtime","Sweep","lr","tokens/s"
"wild-sea-2","finished","-","ci","","2026-07-01T10:00:00.000Z","600","","0.1","1000"
"cold-fog-1","finished","-","ci","a","2026-07-01T10:00:00.000Z","610","","0.2","900"
"""
RELABELLED = TRACKED.replace('"ci","a"', '"ci","a, best"').replace(
    '"wild-sea-2","finished","-"', '"base","finished","ok"'
)


def test_a_run_that_was_tagged_renamed_or_annotated_in_its_tracker_is_the_same_run(load, register, cli, tmp_path):
    flags = *IDS, "--chips", 8
    first = load(TRACKED, *flags).runs
    again = load(RELABELLED, *flags)
    assert (len(first), again.runs, "Nothing new" in again.err) == (2, first, True)
    elsewhere = register(url=tmp_path / "other")
    cli("import", tmp_path / "runs.csv", *flags, "--ledger", tmp_path / "other")
    assert [each.run_id for each in elsewhere.query(Run)] == [each.run_id for each in first]
    assert len(load(RELABELLED.replace("07-01", "07-02"), *flags).runs) == 4


def test_a_trackers_run_is_known_under_the_id_that_the_first_release_gave_it(load):
    fields = {"run_source": "import", "start_time": datetime(2026, 7, 1, 10, tzinfo=UTC), "logs_comments": "-"}
    fields |= {"metrics_tokens_per_second": 900, "named_metrics": {"Runtime": 610, "lr": 0.2}}
    Ledger().write([run("run-0123456789abcdef", workload_others='{"Name": "cold-fog-1", "Tags": "a"}', **fields)])
    runs = load(RELABELLED, *IDS, "--chips", 8).runs
    assert [each.metrics_tokens_per_second for each in runs] == [900, 1000]


def test_without_a_time_a_trackers_runs_are_told_apart_by_name(load):
    rows = ["a,,2", "a,best,2", "b,,2"]
    assert [len(load(f"Name,Tags,step_time\n{row}\n", *IDS, "--chips", 8).runs) for row in rows] == [1, 1, 2]
