import gzip
import json

import pytest

import tensorway
from support import KIB, run
from tensorway.bench.cache import Memcpy, Shape, Workspace, measure
from tensorway.bench.trace import read_trace

TRACE = '{"timestamp": 0, "hash_ids": [0, 1, 2]}\n{"hash_ids": [0, 1, "x"]}\n'
REQUESTS = [["0", "1", "2"], ["0", "1", "x"]]


def test_bench_reports_each_transport_beside_memcpy():
    result = run(
        "bench", "cache", "--data", "1MiB", "--batch", "4x8KiB", "--batch", "4x3x1KiB", "--rounds", 2, "--json"
    )
    figures = json.loads(result.stdout)
    assert [(each["batch"], each["subject"], each["operation"]) for each in figures] == [
        (batch, subject, operation)
        for batch in ("4 x 8 KiB", "4 x 3 x 1 KiB")
        for subject in ("memcpy", "memcpy-all", "shm", "tcp")
        for operation in ("put", "get")
    ]
    assert all(0 < each["p50_microseconds"] <= each["p99_microseconds"] for each in figures)


def test_bench_on_a_given_node_removes_its_own_keys_and_no_others(node):
    with tensorway.connect(node.address) as cache:
        cache.put(["mine"], [b"v"])
        result = run("bench", "cache", "--address", node.address, "--data", "1MiB", "--batch", "4x8KiB", "--rounds", 1)
        assert result.stdout.splitlines()[0].split()[-6:] == ["p99", "us", "x", "memcpy", "x", "memcpy-all"]
        assert "less than --data" in run("bench", "cache", "--address", node.address, "--data", "100MiB").stderr
        assert (cache.stats()["keys"], cache.get(["mine"])) == (1, [b"v"])


@pytest.mark.parametrize("pieces", [1, 4])
def test_a_subject_that_moves_no_bytes_gets_no_figure(pieces):
    class Idle(Memcpy):
        def get(self, batch):
            pass

    with pytest.raises(tensorway.TensorwayError, match="other bytes"):
        list(measure([Idle()], Shape(2, KIB, pieces), Workspace.of_size(64 * KIB), rounds=1))


def test_a_replay_scores_the_prefixes_that_the_capacity_keeps(tmp_path):
    requests = [range(10), range(100, 110), range(12), [0, 1, 999, 3]]
    (tmp_path / "trace").write_text("".join(json.dumps({"hash_ids": list(ids)}) + "\n" for ids in requests))
    result = run("bench", "cache", "--trace", tmp_path / "trace", "--blocks", 16, "--blocks", 100, "--json")
    assert [(each["blocks"], each["hit_blocks"]) for each in json.loads(result.stdout)] == [(36, 6 + 2), (36, 10 + 2)]


@pytest.mark.parametrize(
    "data",
    [
        TRACE.encode("utf-8-sig"),
        TRACE.replace("\n", "\r\n\r\n").encode(),
        TRACE.replace("\n", "\r").rstrip().encode(),
        gzip.compress(TRACE.encode(), mtime=0),
        TRACE.replace('"timestamp": 0', '"timestamp": NaN').replace("1,", "1.0,").encode(),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "trace").write_bytes(data)
    assert read_trace(tmp_path / "trace") == REQUESTS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TRACE + '{"ids": []}', "Line 3 .*hash_ids"),
        (TRACE + '{"hash_ids": [1', "Line 3"),
        ("\n", "no blocks"),
        (TRACE.encode("utf-16"), "not UTF-8 .* Save it as UTF-8"),
        (None, "No such file"),
    ],
)
def test_a_bad_trace_is_named(tmp_path, text, cause):
    if text:
        (tmp_path / "trace").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(tensorway.TensorwayError, match=cause):
        read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    "flags",
    [["--batch", "16"], ["--batch", "0x4KiB"], ["--batch", "1x0x4KiB"], ["--batch", "2x1GiB"], ["--blocks", 99]],
)
def test_bad_flags_are_wrong_usage(flags):
    result = run("bench", "cache", *flags)
    assert (result.returncode, result.stderr[:7]) == (2, "error: ")
