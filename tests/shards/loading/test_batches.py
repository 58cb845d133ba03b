import collections
import datetime
import operator

import numpy as np
import pytest
import torch
from shards.helpers import sample

from tensorway.shards import Dataset, Loader, SampleError, Writer


@pytest.mark.parametrize(
    ("odd", "message"), [({"npy": np.ones(3)}, r"shape \(3,\)"), ({"npy": np.ones(2), "cls": 1}, "'cls'")]
)
def test_samples_that_differ_are_named_or_come_as_a_list(tmp_path, odd, message):
    with Writer(tmp_path) as out:
        out.write({"__key__": "a", "npy": np.ones(2)})
        out.write({"__key__": "b", **odd})
    with pytest.raises(SampleError, match=rf"sample 'b' of .*{message}.*collate_fn"):
        list(Loader(Dataset(tmp_path), 2))
    [batch] = Loader(Dataset(tmp_path), 2, collate_fn=list)
    np.testing.assert_equal(batch[1], {"__key__": "b", **odd})


@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"transform": operator.itemgetter("json")}])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"a": 1}, {"a": 1, "extra": 2}),
        ({"m": {"a": 1}}, {"m": {"a": 1, "extra": 2}}),
        ([{"a": 1}], [{"a": 1, "extra": 2}]),
        ({"m": {}}, {"m": {"extra": 2}}),
    ],
)
def test_a_field_that_the_first_sample_lacks_is_never_dropped(tmp_path, first, second, options):
    with Writer(tmp_path) as out:
        out.write({"__key__": "a", "json": first})
        out.write({"__key__": "b", "json": second})
    with pytest.raises(SampleError, match=r"sample 'b' of .*'extra'.*collate_fn"):
        list(Loader(Dataset(tmp_path), 2, **options))


@pytest.mark.parametrize("options", [{}, {"transform": dict}])
@pytest.mark.parametrize("order", [1, -1])
def test_a_column_does_not_depend_on_which_sample_comes_first(tmp_path, order, options):
    day = datetime.date(2026, 1, 1)
    columns = {"time": [1_700_000_001, 0.5], "title": [None, "a"], "score": [1, None], "day": [day, day]}
    rows = [{name: column[number] for name, column in columns.items()} for number in (0, 1)][::order]
    with Writer(tmp_path) as out:
        for number, row in enumerate(rows):
            out.write({"__key__": str(number), "pyd": {**row, "list": [row["time"]]}})
    [batch] = (each["pyd"] for each in Loader(Dataset(tmp_path), 2, **options))
    assert batch.pop("time").tolist() == batch.pop("list")[0].tolist() == columns.pop("time")[::order]
    assert batch == {name: column[::order] for name, column in columns.items()}


def test_a_transforms_containers_keep_their_types(folder):
    def transform(each):
        return pair(collections.UserDict(label=each["cls"]), (each["__key__"], np.float32(1)))

    pair = collections.namedtuple("pair", ["inputs", "rest"])
    ours = next(iter(Loader(Dataset(folder), 2, transform=transform)))
    assert repr(ours) == repr(torch.utils.data.default_collate([transform(Dataset(folder)[n]) for n in (0, 1)]))


@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"num_workers": 1, "timeout": 100}])
def test_batches_are_what_torch_would_collate(tmp_path, options):
    with Writer(tmp_path) as out:
        for number in range(3):
            arrays = {"npy": np.full((2, 3), number, np.float32).T, "big.npy": np.full(50_000, number)}
            nested = {"a": number / 2, "b": [number, True], "t": torch.ones(2, dtype=torch.bfloat16) * number}
            out.write({**sample(number), **arrays, "pyd": nested, "raw": bytes([number]) * 200_000})
    [batch] = Loader(Dataset(tmp_path), 3, **options)
    [expected] = torch.utils.data.DataLoader(Dataset(tmp_path), 3)
    for name in ("__key__", "bin", "raw"):
        assert batch.pop(name) == expected.pop(name)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)
