import gzip

import pytest
from shards.helpers import sample

from tensorway import UsageError
from tensorway.shards import Dataset

ALL = list(map(sample, range(53)))


def test_every_kind_of_source(folder):
    for source, expected in [
        (folder / "shard-000001.tar", ALL[10:20]),
        (f"{folder}/*", ALL),
        (f"{folder.parent}/**/shard-00000[12].tar", ALL[10:30]),
        (f"file://{folder}/shard-{{000000..000005}}.tar", ALL),
        (f"{folder}/shard-00000{{5,0}}.tar", ALL[50:] + ALL[:10]),
        ((folder / f"shard-00000{number}.tar" for number in (1, 0)), ALL[10:20] + ALL[:10]),
        (f"{folder}/shard-00000{{{{0..1}},3}}.tar", ALL[:20] + ALL[30:40]),
        (set(folder.glob("*.tar")), ALL),
    ]:
        assert list(Dataset(source)) == expected
    assert list(Dataset(folder.rename(folder.with_name("odd [1] {a,b} *")))) == ALL


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{0}/*.tgz", "No shard matches .*tgz"),
        ("{0}/shard-{{000004..000006}}.tar", "No shard matches .*shard-000006.tar"),
        ("{0}/..", "holds no .tar files"),
        ("{0}/shard-00000{{1,1}}.tar", "twice"),
        ("pipe:cat {0}/shard-000000.tar", "at random"),
        ("nonesuch://bucket/x.tar", "fsspec cannot open"),
        ("", "at random"),
        ("{0}/{{0..99999999999}}.tar", "limit"),
        ("{0}/shard-000000.tar::{0}/shard-000001.tar", "joins patterns.*as a list"),
        ("a::b", "joins patterns"),
        ("memory://a/{{0..1}}.tar::memory://b/*.tar", "joins patterns"),
    ],
)
def test_a_bad_source_is_named(folder, source, message):
    with pytest.raises(UsageError, match=message):
        Dataset(source.format(folder))


def test_a_source_with_weights_is_refused_with_the_way_to_mix(folder):
    with pytest.raises(UsageError, match=r"values would be ignored.*shards.Mix"):
        Dataset({str(folder): 0.9})


def test_rows_beside_tars_are_no_source_of_samples(folder):
    (folder / "metadata.jsonl").write_text('{"a": 1}')
    assert list(Dataset(folder)) == ALL


def test_a_folder_gives_compressed_json_but_no_plain_json(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1}')
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(b'{"id": 2}'))
    (tmp_path / "dataset_info.json").write_text('{"id": 3}')
    assert [row["id"] for row in Dataset(tmp_path)] == [1, 2]
