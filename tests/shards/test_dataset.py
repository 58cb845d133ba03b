import pickle

import pytest
from shards.helpers import pack, sample

from tensorway import UsageError
from tensorway.shards import Dataset

ALL = list(map(sample, range(53)))


def test_samples_come_by_number_and_by_key(folder):
    data = Dataset(folder)
    assert (len(data), list(data)) == (53, ALL)
    assert [data[0], data[17], data[-1], data["00031"]] == [ALL[0], ALL[17], ALL[52], ALL[31]]
    assert ("00031" in data, "31" in data) == (True, False)
    assert pickle.loads(pickle.dumps(data))["00007"] == ALL[7]
    assert Dataset(folder, decode=False)[3] == {**ALL[3], "cls": b"3"}
    with pytest.raises(IndexError):
        data[53]
    with pytest.raises(KeyError):
        data["missing"]


def test_a_key_in_two_shards_is_no_address(tmp_path):
    data = Dataset([pack(tmp_path / "a", 2), pack(tmp_path / "b", 2)])
    assert list(data) == ALL[:2] * 2
    with pytest.raises(UsageError, match="samples 1 and 3"):
        data["00001"]


def test_columns_choose_among_a_tars_suffixes(folder):
    assert Dataset(folder, columns=["cls"])[3] == {"__key__": "00003", "cls": 3}
    with pytest.raises(UsageError, match=r"No sample has 'label'.*'bin', 'cls'"):
        Dataset(folder, columns=["label"])
