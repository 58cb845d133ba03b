import os
import types

import numpy as np
import psutil
import pytest
import torch
from shards.helpers import labels

from tensorway.shards import Dataset, Loader, SampleError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def data(folder):
    return Dataset(folder)


def fail_on_17(sample):
    return sample if sample["cls"] != 17 else next(iter(()))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failure_names_the_shard_and_key_and_delivers_nothing(data, workers):
    loader = Loader(data, 4, transform=fail_on_17, num_workers=workers)
    children = set(psutil.Process().children())
    with pytest.raises(SampleError, match=r"sample '00017' of .*shard-000001.tar: StopIteration") as held:
        list(loader)
    assert set(psutil.Process().children()) <= children, held
    assert loader.state_dict()["offset"] == 16


def test_a_worker_that_dies_is_placed(data):
    loader = Loader(data, 20, transform=lambda each: os._exit(3) if each["cls"] == 17 else each, num_workers=1)
    with pytest.raises(SampleError, match=r"sample '00017' of .*shard-000001.tar"):
        list(loader)


def test_a_batch_that_cannot_be_handed_over_is_an_error_and_no_hang(data):
    with pytest.raises(SampleError, match="cannot hand over the batch with the sample '00000'"):
        list(Loader(data, 20, collate_fn=lambda samples: lambda: samples, num_workers=1))


def test_workers_hand_over_many_small_tensors_without_shared_files(data):
    def transform(sample):
        return [torch.tensor(sample["cls"]), torch.arange(6)[::2], torch.empty(0, 2), np.arange(2)]

    [batch] = Loader(data, 53, transform=transform, collate_fn=list, num_workers=1)
    torch.testing.assert_close(batch, [transform(each) for each in data])
    assert not any(each[0].is_shared() for each in batch)


def test_workers_start_only_once_batches_cost_more_than_receiving_them_would(folder, monkeypatch):
    def decode(data):
        clock.now += int(data) >= 16
        return os.getpid()

    clock = types.SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("tensorway.shards.loading.workers.time", clock)
    batches = list(Loader(Dataset(folder, decode={"cls": decode}), 8, num_workers=2))
    assert [int(key) for batch in batches for key in batch["__key__"]] == list(range(53))
    assert [process == os.getpid() for process in labels(batches)] == [True] * 40 + [False] * 13
