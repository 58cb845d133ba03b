"""Coverage-guided fuzzing of the ledger's importers and of eic's flag files.

Usage: python runs_fuzz_targets.py logs|tables|flags FOLDER [libFuzzer's flags, or the file of an input to replay]
"""

import dataclasses
import gc
import inspect
import io
import json
import os
import random
import re
import sys
import zlib
from pathlib import Path

import atheris

from tensorway import UsageError
from tensorway.compat.eic.flags import MAX_TIMEOUT_MS, read_flags
from tensorway.runs import HardwareInfo, InvalidRowError, ModelInfo, Run
from tensorway.runs.ingest.clean import clean
from tensorway.runs.ingest.importer import Importer
from tensorway.runs.ingest.parsed import ReadOptions
from tensorway.runs.ingest.source import Source
from tensorway.runs.report import export
from tensorway.runs.schema import RUNS

GIVEN = {"model_id": "m", "hardware_id": "h", "software_id": "s", "hardware_num_chips": 4}
ENCODINGS = [None] * 13 + ["cp1252", "utf-16", "shift_jis"]


def lines(form, rows):
    return "".join(form(*row) + "\n" for row in rows)


def event(key, time_ms, value=None, **metadata):
    return ":::MLLOG " + json.dumps({"time_ms": time_ms, "key": key, "value": value, "metadata": metadata}) + "\n"


CONSOLE = "completed step: {}, seconds: {}, TFLOP/s/device: 141.5, Tokens/s/device: 9098.1, total_weights: 196, loss: 3"
METRICS = '{{"step": {}, "perf/step_time_seconds": {}, "perf/per_device_tokens_per_sec": 90, "learning/loss": NaN}}'
STEPS = [(0, 44.9), (1, 0.3), (2, 5.6)]
MLPERF = event("global_batch_size", 1, 8) + event("max_sequence_length", 1, 64) + event("run_start", 2)
STOP = event("run_stop", 9000, status="success")
SEEDS = {
    "logs": [
        lines(CONSOLE.format, STEPS),
        lines(METRICS.format, STEPS),
        MLPERF + event("train_samples", 3, 80) + STOP,
        MLPERF + event("block_start", 3, samples_count=0) + event("block_stop", 90, samples_count=16) + STOP,
        MLPERF + event("tracked_stats", 3, {"train_step_time": 1.5}) + STOP,
    ],
    "tables": [
        'Model,Step time (ms),MFU (%),Date,loss,tag\nm,"5,668.5",41,2025-03-31 14:00,2.5,=a\n',
        "\ufeffTitle\n\nstep_time;mfu;date;time;success\ns;%;;;\n5,5;41%;31.03.2025;14:00;yes\nTotal;1\n",
        "| run | e2e_time | created |\n|---|---|---|\n| a | 1:02:03 | 3 Mar 2025 2:00 PM GMT+2 |\n",
        ",tflops\tbatch\tseq\tstep time\tmetric:x\tnamed_metrics\n400\t8\t64\t2\t1e3\t" + '{"a": 1}\n',
        '{"run_id": "a", "metrics_mfu": 0.4, "named_metrics": {"x": 1}, "start_time": "2025-03-31", "excluded": "b"}\n',
        '{"storage_id": "a", "storage_product": 1, "description": "", "config": {}, "update_person_ldap": "",'
        ' "update_timestamp": 1}\n',
        "epoch,step,step_time,loss\n0,0,9,3\n0,1,2,NaN\n1,2,2,1\n1,3,2,1\n",
        '[{"model": "m", "state": "running"}, {"step": 1, "metrics": {"mfu": 0.4}, "eval": {"loss": 2}}]',
        '{"machine_info": {}, "datetime": "2025-03-31", "benchmarks": [{"fullname": "a", "stats": {"median": 1}}]}',
        '{"date": "20250331-140000", "completed": 8, "duration": 2, "total_input_tokens": 80, "request_throughput": 4}',
        '{"global_step": 9, "log_history": [{"loss": 2}, {"train_runtime": 3, "train_steps_per_second": 3}]}',
    ],
    "flags": [
        "--eic_client_rpc_timeout_in_ms=250\n# a\n--tensorway_transport TCP # b\r\n--tensorway_namespace='a b'\n",
        "--flagfile=other, input\n\u2014tensorway_token_file=\u201c~/a\u201d\n--tensorway_x --y\n",
    ],
}
WORDS = ["-", "-5", "0", "1", "[1]", "NaN", "Infinity", "1e308", "1e-320", "e999", "9" * 20, "null"]
WORDS += ["[]", "{}", '""', "\\u0000", '"\\ud800"']
WORDS += [" UTC", "+99:00", "0001-01-01", "9999-12-31", "\u0663", "\xb2", "token=", "--flagfile=", "~", "\r"]


class Registered:
    """All that an import asks of its ledger, without a database's cost for each input."""

    def query(self, row_type, **where):
        rows = ModelInfo("m", "", "", 8, ""), HardwareInfo("h", "", "H100", 989, 80, "", "", "")
        return [row for row in rows if isinstance(row, row_type)]


def read(data, encoding=None, *, given, **options):
    FILE.write_bytes(data)
    return Importer(Registered().query, given, ReadOptions(**options)).read([Source(FILE, "input", encoding)])


def imported(data):
    """An import is refused by the file's name, or gives rows that a write would take just as they are."""
    choice = zlib.crc32(data)
    options = {"warmup": [None, 0][choice >> 4 & 1], "decimal_mark": [None, None, ".", ","][choice >> 5 & 3]}
    try:
        rows = read(data, ENCODINGS[choice & 15], given=GIVEN, **options)
    except InvalidRowError as error:
        assert str(error).startswith("input") and str(error).isprintable(), str(error)  # noqa: PT017, PT018
        return []
    assert rows
    for row in rows:
        assert clean(row) == row, row
    return rows


def tables(data):
    """What was imported comes back from an export, too."""
    if runs := [row for row in imported(data) if isinstance(row, Run)]:
        text = io.StringIO()
        export.write_json_lines(text, RUNS, runs)
        assert read(text.getvalue().encode(), given={}) == runs


def flags(data):
    FILE.write_bytes(data)
    try:
        found = read_flags(FILE)
    except UsageError as error:
        assert "input" in str(error)  # noqa: PT017
        return
    assert 0 < found.timeout_seconds <= MAX_TIMEOUT_MS / 1000
    assert found.transport in ("auto", "shm", "tcp", "ucx")
    assert not {"\0", "\ufffd"} & set(str(dataclasses.replace(found, warnings=())))


def stays_in_the_folder(data):
    """A flag file may name any path, and the fuzzer is to open only its own."""
    return flags(data.replace(b"/", b"|"))


def mutate(data, max_size, seed):
    """Half the time swaps one whole value for an awkward one, which changes of single bytes seldom reach."""
    chance = random.Random(seed)
    values = list(re.finditer(rb'[\d.]+|"[^"]*"|\{[^{}]*\}', data))
    if not values or chance.random() < 0.5:
        return atheris.Mutate(data, max_size)
    start, end = chance.choice(values).span()
    return (data[:start] + chance.choice(WORDS).encode() + data[end:])[:max_size]


def instrument(*packages):
    """Not as they are imported, since an editable install's finder answers before Atheris's."""
    for each in filter(inspect.isfunction, gc.get_objects()):
        if (each.__module__ or "").startswith(packages):
            atheris.instrument_func(each)


if __name__ == "__main__":
    name, folder, *arguments = sys.argv[1:]
    instrument("tensorway.runs", "tensorway.compat.eic.flags")
    os.chdir(folder)
    FILE = Path("input")
    Path("other").write_text("--tensorway_namespace=other")
    Path("corpus").mkdir(exist_ok=True)
    for number, seed in enumerate(SEEDS[name]):
        Path(f"corpus/{number}").write_bytes(seed.encode())
    Path("words").write_text(lines('"{}"'.format, [["".join(f"\\x{b:02x}" for b in w.encode())] for w in WORDS]))
    inputs = [] if any(not each.startswith("-") for each in arguments) else ["corpus"]
    target = {"logs": imported, "tables": tables, "flags": stays_in_the_folder}[name]
    limits = ["-max_len=1024", "-timeout=20", "-rss_limit_mb=1024", "-dict=words"]
    atheris.Setup([sys.argv[0], *limits, *arguments, *inputs], target, custom_mutator=mutate)
    atheris.Fuzz()
