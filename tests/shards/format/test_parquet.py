import datetime
import decimal
import gzip
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shards.helpers import flip, pack, sample

from tensorway import UsageError
from tensorway.shards import Dataset, Loader, SampleError, ShardError
from tensorway.shards.format.parquet import Footer

ROWS = [
    {
        "id": number,
        "text": None if number == 3 else f"größe {number}",
        "text.len": 1.5,
        "ids": list(range(number % 4)),
        "meta": {"day": datetime.date(2020, 1, 1 + number % 28), "price": decimal.Decimal("1.10")},
        "blob": random.Random(number).randbytes(20_000),
    }
    for number in range(60)
]
SAMPLES = [{"__key__": f"web/{number}", **row} for number, row in enumerate(ROWS)]


def saved(path, rows=ROWS, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **{"row_group_size": 10, **options})
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zstd", "row_group_size": 7, "data_page_version": "2.0"},
        {"use_dictionary": False, "write_page_index": True, "row_group_size": 60},
    ],
)
def test_rows_come_as_pyarrow_gives_them_in_any_order(tmp_path, home, options):
    saved(tmp_path / "web.parquet", **options)
    order = random.Random(0).choices(range(60), k=99)
    for data in (Dataset(tmp_path), pickle.loads(pickle.dumps(Dataset(tmp_path)))):
        assert list(data) == SAMPLES
        assert data.__getitems__(order) == [SAMPLES[number] for number in order]
        data["web/5"]["ids"].append(9)
        assert data[5] == SAMPLES[5]
    assert not list(home.rglob("*.twcopy"))


def test_only_the_columns_asked_for_are_fetched_and_then_they_are_cached(tmp_path, server, cache):
    size = saved(tmp_path / "web.parquet").stat().st_size
    Dataset(tmp_path / "web.parquet")
    for most_bytes in (size / 50, 0):
        data = Dataset(f"{server.url}/web.parquet", columns=["text", "meta"], cache=cache)
        assert sum(server.shard_requests()) < 2048
        server.log.clear()
        assert list(data) == [{name: row[name] for name in ("__key__", "text", "meta")} for row in SAMPLES]
        assert sum(server.shard_requests()) <= most_bytes
        server.log.clear()
    with pytest.raises(UsageError, match="No sample has 'txt'"):
        Dataset(tmp_path, columns=["txt"])


def test_formats_mix_and_files_may_be_empty_or_differ_in_columns(tmp_path):
    saved(tmp_path / "a.parquet", [{"cls": 7}, {"cls": 8}])
    pq.write_table(pa.table({"cls": pa.array([], pa.int64())}), tmp_path / "b.parquet")
    saved(tmp_path / "c.parquet", [{"__key__": "mine", "other": 1}])
    (tmp_path / "d.jsonl").write_text('{"cls": 9}')
    data = Dataset([pack(tmp_path / "tars", 2), tmp_path])
    expected = [sample(0), sample(1), {"__key__": "a/0", "cls": 7}, {"__key__": "a/1", "cls": 8}]
    expected += [{"__key__": "mine", "other": 1}, {"__key__": "d/0", "cls": 9}]
    assert list(data) == [data[row["__key__"]] for row in expected] == expected
    assert Dataset(f"{tmp_path}/[ac].parquet", columns=["other"])[1] == {"__key__": "a/1"}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_each_row_once(tmp_path, workers):
    data = Dataset(saved(tmp_path / "web.parquet"), columns=["id"])
    assert data[0]["id"] == 0
    found = [number for batch in Loader(data, 7, shuffle=True, num_workers=workers) for number in batch["id"].tolist()]
    assert sorted(found) == list(range(60)) != found


def test_batches_of_one_read_keep_their_rows_and_pickle_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorway.shards.storage.parquet._TABLE_BYTES", 500_000)
    data, order = Dataset(saved(tmp_path / "web.parquet")), np.random.default_rng(0).permutation(60).reshape(-1, 4)
    for numbers, sent in zip(order, map(pickle.dumps, data._reader.read_many(list(order))), strict=True):
        assert data._samples(pickle.loads(sent)) == [SAMPLES[number] for number in numbers]
        assert len(sent) < 5 * 20_000


@pytest.mark.parametrize("kind", [pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_every_type_of_text_is_read(tmp_path, kind):
    texts = [str(number) for number in range(300)]
    with pq.ParquetWriter(tmp_path / "web.parquet", pa.schema({"text": kind})) as out:
        for start in range(0, 300, 100):
            out.write_table(pa.table({"text": pa.array(texts[start : start + 100], kind)}))
    assert [row["text"] for row in Dataset(tmp_path).__getitems__(range(299, -1, -1))] == texts[::-1]


def test_a_rank_with_a_window_fetches_little_more_than_its_share_and_keeps_no_copy(tmp_path, home, server):
    rows = [{"blob": random.Random(number).randbytes(4096)} for number in range(8192)]
    path = saved(tmp_path / "web.parquet", rows, row_group_size=128)
    Dataset(path)
    loader = Loader(Dataset(f"{server.url}/web.parquet"), 16, shuffle=True, window="32MiB", rank=0, world_size=2)
    server.log.clear()
    assert sum(len(batch["blob"]) for batch in loader) == 4096
    assert sum(server.shard_requests()) < 1.25 * path.stat().st_size / 2
    assert not list(home.rglob("*.twcopy"))


def test_a_shuffle_of_more_than_memory_holds_decodes_each_group_a_few_times(tmp_path, home, monkeypatch):
    monkeypatch.setattr("tensorway.shards.storage.parquet.MAX_DECODED_BYTES", 1)
    data, decodes, real = Dataset(saved(tmp_path / "web.parquet", row_group_size=20)), [], Footer.file
    monkeypatch.setattr(Footer, "file", lambda *arguments: decodes.append(1) or real(*arguments))
    order = [group * 20 + row for row in range(20) for group in range(3)]
    assert [data[number] for number in order] == [SAMPLES[number] for number in order]
    assert len(decodes) == 5
    copies = list(home.rglob("*.twcopy"))
    flip(copies[0], 50_000)
    assert list(Dataset(tmp_path)) == SAMPLES
    assert (len(copies), len(decodes)) == (2, 7)


@pytest.mark.parametrize("keep_time", [True, False])
def test_a_flipped_bit_is_never_delivered(tmp_path, keep_time):
    Dataset(path := saved(tmp_path / "web.parquet"))
    flip(path, path.read_bytes().index(ROWS[25]["blob"][:16]) + 5000, keep_time=keep_time)
    with pytest.raises(ShardError, match=r"web.parquet .*damaged"):
        list(Dataset(path))


def test_a_bad_file_is_named_before_training(tmp_path):
    whole = saved(tmp_path / "whole.parquet", compression="none", write_statistics=False).read_bytes()
    for number, (data, message) in enumerate(
        [
            (b"", "its footer: it is cut short"),
            (whole[:-100], "its footer: it is cut short"),
            (whole[:-2000] + bytes(1992) + whole[-8:], "its footer"),
            (whole.replace("größe 25".encode(), b"gr\xff\xff\xff\xffe 25"), r"row group 2 \(rows 20 to 29\).*UTF"),
        ]
    ):
        (path := tmp_path / f"{number}.parquet").write_bytes(data)
        with pytest.raises(ShardError, match=f"{number}.parquet cannot be read at {message}"):
            Dataset(path)


def test_views_are_read_inside_maps_and_lists_of_a_fixed_size(tmp_path):
    text = pa.string_view()
    columns = {"pair": pa.array([["a", "b"]], pa.list_(text, 2)), "tags": pa.array([[("k", "v")]], pa.map_(text, text))}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert Dataset(tmp_path)[0] == {"__key__": "a/0", "pair": ["a", "b"], "tags": [("k", "v")]}


def test_a_column_that_python_cannot_hold_is_named(tmp_path):
    pq.write_table(pa.table({"id": [1], "day": pa.array([10**8], pa.date32())}), tmp_path / "a.parquet")
    for data in (Dataset(tmp_path), Loader(Dataset(tmp_path), 1)):
        with pytest.raises(SampleError, match=r"column 'day'.*Leave it out with columns="):
            list(data)
    assert Dataset(tmp_path, columns=["id"])[0]["id"] == 1


def test_compressed_json_beside_parquet_is_metadata(tmp_path):
    saved(tmp_path / "web.parquet")
    (tmp_path / "metadata.json.gz").write_bytes(gzip.compress(b'{"rows": 60}'))
    assert len(Dataset(tmp_path)) == 60


def test_a_hash_of_64_bits_is_batched_exactly(tmp_path):
    pq.write_table(pa.table({"hash": pa.array([1, 2**64 - 1], pa.uint64())}), tmp_path / "a.parquet")
    [batch] = Loader(Dataset(tmp_path), 2, shuffle=False)
    assert batch["hash"] == [1, 2**64 - 1]


@pytest.mark.parametrize("scheme", ["", "file://", "simplecache::file://"])
def test_a_wildcard_passes_over_a_writers_own_folders(tmp_path, scheme):
    for number, folder in enumerate(["lang=en", "_temporary/0", "_delta_log"]):
        (tmp_path / folder).mkdir(parents=True)
        saved(tmp_path / folder / "a.parquet", [{"id": number}])
    for pattern, ids in [("**", [0]), ("_temporary/*", [1])]:
        assert [row["id"] for row in Dataset(f"{scheme}{tmp_path}/{pattern}/*.parquet")] == ids
