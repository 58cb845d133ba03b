import bz2
import gzip
import json
import math
import pickle

import pytest
from shards.helpers import flip, pack, sample

from tensorway import UsageError
from tensorway.shards import Dataset, Loader, ShardError, Writer
from tensorway.shards.format.stream import zstd

ROWS = [{"text": f"größe\u2028 {number}\n", "id": number, "tags": [number, None]} for number in range(30)]
LINES = [json.dumps(row, ensure_ascii=False).encode() for row in ROWS]
CLEAN = b"\n".join([*LINES, b""])
SAMPLES = [{"__key__": f"web/{number}", **row} for number, row in enumerate(ROWS)]
BOM = b"\xef\xbb\xbf"


def saved(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("web.jsonl", CLEAN),
        ("web.JSONL", CLEAN[:-1]),
        ("web.ndjson", BOM + b"\r\n".join(LINES) + b"\r\n\r\n"),
        ("web.jsonl", b"\n \t\n" + b" \n\n\t".join(LINES)),
        ("web.jsonl", b"".join(BOM + line + b"\n" for line in LINES)),
        ("web.jsonl.gz", gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:])),
        ("web.json.gz", gzip.compress(CLEAN)),
        ("web.jsonl.bz2", bz2.compress(CLEAN)),
        ("web.jsonl.zst", b"P*M\x18\1\0\0\0?" + zstd.compress(CLEAN[:99]) + zstd.compress(CLEAN[99:])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, data):
    path = saved(tmp_path / name, data)
    for found in (Dataset(path), Dataset(path), pickle.loads(pickle.dumps(Dataset(path)))):
        assert list(found) == SAMPLES
        assert (found[-1], found["web/7"], "web/30" in found) == (SAMPLES[-1], SAMPLES[7], False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": 1', "not JSON .*column 8"),
        (b'{"a": 1} {"a": 2}', "not JSON .*Extra data"),
        (b"1", "holds a single value"),
        (b"[", "starts an array.*jq"),
        (b'{"a": "\xf6"}', "not UTF-8.*Save the file as UTF-8"),
        (b'{"a": ' * 100_000, "not JSON .*depth"),
        (b" " * (3 << 20), "longer than 2 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_file_and_line_before_training(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr("tensorway.shards.format.jsonl.MAX_LINE_BYTES", 2 << 20)
    with pytest.raises(ShardError, match=f"web.jsonl cannot be read at line 32: .*{message}"):
        Dataset(saved(tmp_path / "web.jsonl", CLEAN + b"\n" + line + b"\n" + CLEAN))


def test_a_cut_compressed_file_is_not_taken_for_a_shorter_one(tmp_path):
    with pytest.raises(ShardError, match="cut or damaged"):
        Dataset(saved(tmp_path / "web.jsonl.zst", zstd.compress(CLEAN) + zstd.compress(CLEAN)[:-9]))


def test_a_small_file_of_endless_lines_is_refused(tmp_path):
    with pytest.raises(ShardError, match=r"10 lines for each byte.*unpack it yourself"):
        Dataset(saved(tmp_path / "web.jsonl.bz2", bz2.compress(b"\n" * (1 << 20)) * 3000))


def test_long_lines_and_what_python_writes_for_nan_are_read(tmp_path):
    rows = [{"text": "x" * (3 << 20)}, {"text": math.inf}]
    data = Dataset(saved(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)).encode()))
    assert [row["text"] for row in data] == [row["text"] for row in rows]


@pytest.mark.parametrize("keep_time", [True, False])
def test_a_flipped_bit_that_leaves_good_json_is_never_delivered(tmp_path, keep_time):
    Dataset(path := saved(tmp_path / "web.jsonl", CLEAN * 3))
    flip(path, len(CLEAN) + 10, keep_time=keep_time)
    with pytest.raises(ShardError, match=r"web.jsonl .*damaged"):
        list(Dataset(path))


def test_rows_that_were_added_are_indexed(tmp_path):
    assert len(Dataset(saved(tmp_path / "web.jsonl", CLEAN))) == 30
    assert len(Dataset(saved(tmp_path / "web.jsonl", CLEAN * 2))) == 60


def test_keys_tell_files_of_one_name_apart_and_can_be_packed(tmp_path):
    for name in ("2023/part.jsonl", "2024/part.jsonl"):
        saved(tmp_path / name, LINES[0])
    saved(tmp_path / "2024/empty.jsonl", b"")
    saved(tmp_path / "2024/own.jsonl", b'{"__key__": "mine", "text": "x"}')
    data = Dataset(f"{tmp_path}/*/*.jsonl", columns=["text"])
    assert [row["__key__"] for row in data] == ["2023/part/0", "mine", "2024/part/0"]
    assert data["mine"] == {"__key__": "mine", "text": "x"}
    with Writer(tmp_path / "out") as out:
        for row in data:
            out.write(row)
    assert list(Dataset(tmp_path / "out")) == list(data)


def test_a_folder_with_one_file_in_two_forms_is_refused(tmp_path):
    saved(tmp_path / "web.jsonl", CLEAN)
    saved(tmp_path / "notes.json", b"[]")
    assert list(Dataset(tmp_path)) == SAMPLES
    saved(tmp_path / "web.jsonl.gz", gzip.compress(CLEAN))
    with pytest.raises(UsageError, match="web is there in 2 forms"):
        Dataset(tmp_path)


def test_rows_are_batched_and_decoded_as_asked(tmp_path):
    data = Dataset(saved(tmp_path / "web.jsonl", CLEAN), columns=["id", "tags"], decode={"tags": len})
    batches = list(Loader(data, 8, shuffle=True))
    assert sorted(number for batch in batches for number in batch["id"].tolist()) == list(range(30))
    assert (list(batches[0]), batches[0]["tags"].tolist()) == (["__key__", "id", "tags"], [2] * 8)


def test_rows_mix_with_tars_and_are_read_remotely(tmp_path, server, cache):
    saved(tmp_path / "web.jsonl", CLEAN)
    data = Dataset([f"{server.url}/web.jsonl", pack(tmp_path / "tars", 2)], cache=cache)
    for _ in range(2):
        server.log.clear()
        assert [{**row, "__key__": ""} for row in data] == [
            {**row, "__key__": ""} for row in [*ROWS, sample(0), sample(1)]
        ]
    assert not server.log


def test_a_decode_that_names_nothing_warns(tmp_path):
    with pytest.warns(UserWarning, match=r"decode names \['tag'\], which no sample has. Choose among .*'tags'"):
        Dataset(saved(tmp_path / "web.jsonl", CLEAN), decode={"tag": len})
