"""Real s3fs, against moto."""

import os
import pickle

import pytest
import s3fs
from shards.helpers import labels, pack, sample

from tensorway import UsageError
from tensorway.shards import Dataset, Loader, ShardError, Writer

ALL = list(map(sample, range(53)))


def visible(s3):
    return [path for path in s3.client.find(s3.bucket) if "/." not in path]


@pytest.mark.parametrize(
    "source", ["s3://{}/data", "s3://{}/data/*", "simplecache::s3://{}/data/*.tar", "simplecache::s3://{}/data/"]
)
def test_what_is_packed_to_s3_is_what_is_packed_to_a_folder(s3, folder, source):
    pack(f"s3://{s3.bucket}/data", 53, max_samples=10)
    uploaded = {path.rpartition("/")[2]: s3.client.cat(path) for path in s3.client.find(s3.bucket)}
    assert uploaded == {path.name: path.read_bytes() for path in folder.iterdir()}
    assert list(Dataset(source.format(s3.bucket))) == ALL


def test_workers_and_other_processes_read_it(s3):
    data = Dataset(pack(f"s3://{s3.bucket}", 20, max_samples=10))
    assert list(data) == list(pickle.loads(pickle.dumps(data))) == ALL[:20]
    assert labels(Loader(data, 5, num_workers=2, timeout=120)) == list(range(20))


def test_a_new_dataset_sees_a_shard_that_was_added(s3, folder):
    for number in range(2):
        s3.client.put_file(folder / f"shard-00000{number}.tar", f"{s3.bucket}/data/{number}.tar")
        for source in (f"s3://{s3.bucket}/data", f"s3://{s3.bucket}/data/*.tar"):
            assert len(Dataset(source)) == 10 * (number + 1)


def test_a_versioned_bucket_is_indexed_once_however_it_is_spelt(s3, folder, monkeypatch):
    s3.client.make_bucket_versioned(s3.bucket)
    s3.client.put_file(folder / "shard-000000.tar", f"{s3.bucket}/data/x.tar")
    Dataset(f"s3://{s3.bucket}/data/x.tar")
    monkeypatch.delattr("tensorway.shards.format.scan.scan")
    for spelling in ("data", "data/", "*/*.tar", "data/x.tar"):
        assert len(Dataset(f"s3://{s3.bucket}/{spelling}")) == 10


def test_a_pattern_finds_in_a_bucket_what_it_finds_on_a_disk(s3, tmp_path):
    for name, samples in {"": 1, "v2": 2, "v[2]": 4, ".trash": 5}.items():
        pack(tmp_path / "data" / name, samples)
    for path in (tmp_path / "data").rglob("*.tar"):
        s3.client.put_file(path, f"{s3.bucket}/{path.relative_to(tmp_path)}")
    # As the S3 console marks a folder.
    s3.client.call_s3("put_object", Bucket=s3.bucket, Key="data/v2/")
    for pattern, count in {"*": 7, "*/*.tar": 6, "**/*.tar": 7, ".trash/*": 5, "v[2]": 4, "v[12]": 2}.items():
        assert len(found := list(Dataset(f"s3://{s3.bucket}/data/{pattern}"))) == count, pattern
        assert found == list(Dataset(f"{tmp_path}/data/{pattern}"))


def test_brackets_in_a_destination_are_no_pattern(s3):
    assert list(Dataset(pack(f"s3://{s3.bucket}/run[2]", 3))) == ALL[:3]


def test_a_shard_that_shrinks_in_use_is_an_error_with_its_remedy(s3, monkeypatch):
    monkeypatch.setattr("tensorway.shards.storage.filesystem.FIRST_DELAY_SECONDS", 0.001)
    data = Dataset(url := pack(f"s3://{s3.bucket}/data", 9))
    pack(url, 1)
    with pytest.raises(ShardError, match=r"replaced.*open the dataset again"):
        data[8]


def test_a_local_cache_never_gives_a_replaced_shard(s3, tmp_path):
    copies = tmp_path / "copies"
    for texts in (["old"], ["new"], ["new", "more"]):
        with Writer(tmp_path / "data") as out:
            for text in texts:
                out.write({"__key__": str(len(text)), "txt": text})
        s3.client.put(f"{tmp_path}/data/*", f"{s3.bucket}/data/")
        for cache in ("simplecache", "filecache", "blockcache"):
            data = Dataset(f"{cache}::s3://{s3.bucket}/data", storage_options={cache: {"cache_storage": str(copies)}})
            assert [each["txt"] for each in data] == texts
    assert sum(path.is_file() for path in copies.rglob("*")) == 3


def test_nothing_shows_until_a_writer_closes_and_a_failure_changes_nothing(s3):
    url = pack(f"s3://{s3.bucket}/data", 5, max_samples=2)
    before = s3.client.find(s3.bucket)
    with pytest.raises(ZeroDivisionError), Writer(url, max_samples=1) as out:  # noqa: PT012
        for each in ALL[10:14]:
            out.write(each)
        assert visible(s3) == before
        assert list(Dataset(url)) == list(Dataset(f"{url}/**")) == ALL[:5]
        raise ZeroDivisionError
    assert s3.client.find(s3.bucket) == before
    assert list(Dataset(pack(url, 1))) == ALL[:1]
    assert len(s3.client.find(s3.bucket)) == 2


def test_a_writer_that_another_has_overtaken_publishes_nothing(s3):
    first = Writer(url := f"s3://{s3.bucket}/data")
    first.write(ALL[9])
    pack(url, 2)
    with pytest.raises(ShardError, match="Another writer"):
        first.close()
    assert list(Dataset(url)) == ALL[:2]


def test_a_set_that_was_half_replaced_is_refused(s3, monkeypatch):
    url = pack(f"s3://{s3.bucket}/data", 4, max_samples=2)
    with monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "mv", lambda *_: os.stat("/nonexistent"))  # noqa: PTH116
        with pytest.raises(ShardError, match="Cannot pack into"):
            pack(url, 3, max_samples=1)
    with pytest.raises(ShardError, match="may be missing"):
        Dataset(url)
    assert list(Dataset(pack(url, 3))) == ALL[:3]


def test_a_destination_that_cannot_work_is_refused_before_any_sample(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ShardError, match=r"Cannot pack into s3://absent/data.*bucket"):
        Writer("s3://absent/data")
    with pytest.raises(UsageError, match="lost a slash"):
        Writer(type(tmp_path)(f"s3://{s3.bucket}/data"))
