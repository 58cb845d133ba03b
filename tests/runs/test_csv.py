import csv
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
        (CLEAN.encode("cp1252"), "line 2: It is not UTF-8", ["--encoding", "cp1252"]),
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
        ("0.4,", "NaN,", "line 3: 'mfu' is 'NaN'"),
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
        ("12.5,0.4,900", ",,", "line 3: It holds no metric"),
        ("comment", "Step Time", "both mean metrics_step_time"),
        ("llama,a3,jax,8", "lama,a3,jax,8", "Did you mean 'llama'"),
        (CLEAN, HEADER, "no runs under the header"),
    ]:
        result = load(CLEAN.replace(old, new))
        assert (result.code, message in result.err, result.runs) == (2, True, []), result.err


def test_a_rate_worked_out_from_a_row_is_checked_too(load):
    result = load("step_time,batch,seq\n1e-320,8,8\n", *IDS, "--chips", 8)
    assert ("line 2: metrics_tokens_per_second is inf" in result.err, result.runs) == (True, [])


@pytest.mark.parametrize("start", ["step_time,comment\n1,", '\n{"run_id": "'], ids=["csv", "jsonl"])
def test_an_endless_row_is_refused(load, start):
    assert "line 2: It is over 64 MiB" in load(start + "a" * (65 << 20)).err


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
    fields = {"named_metrics": {"=delta": -1.5, "MFU": 1.234}, "metrics_step_time": 5.668, "reviewer_ldap": "me"}
    ledger.write([run(f"={number}", logs_comments=text, **fields) for number, text in enumerate(texts)])
    ledger.exclude("=0", reason="bad node")
    path = tmp_path / f"runs.{suffix}"
    assert cli("export", "-o", path).code == 0
    if suffix == "csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            cells = {cell for row in csv.reader(file) for cell in row}
        assert {cell for cell in cells if cell.startswith(("=", "+", "-", "@"))} == {"-1.5"}
    else:
        assert json.loads(path.read_text().splitlines()[0])["logs_comments"] == texts[0]
    assert "Nothing new" in cli("import", path).err

    tables = [tmp_path / name for name in ("model_info", "hardware_info", "software_info")]
    for table in tables:
        cli("export", "--table", table.name, "--format", "jsonl", "-o", table)
    assert cli("import", path, *tables, "--ledger", tmp_path / "copy").code == 0
    assert Ledger(tmp_path / "copy").query(Run) == ledger.query(Run)
