import collections
import itertools
import json
import operator
import os
import random
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from shards.helpers import labels, pack, sample

from support import eventually
from tensorway import UsageError, VersionError
from tensorway.shards import Dataset, Loader, SampleError, Writer
from tensorway.shards.order import Shuffle

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:drop_last leaves")


@pytest.fixture
def data(folder):
    return Dataset(folder)


def ranks(data, batch_size, world_size, **options):
    return [Loader(data, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def steps(loaders, count=None):
    """The labels of each global batch, once it is clear that the ranks keep step."""
    taken = [[batch["cls"].tolist() for batch in itertools.islice(loader, count)] for loader in loaders]
    assert all(0 < len(batch) <= loaders[0].batch_size for batches in taken for batch in batches)
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    return [list(itertools.chain(*step)) for step in zip(*taken, strict=True)]


def can_be_shared(count, batch_size, world_size):
    return any(steps * world_size <= count <= steps * world_size * batch_size for steps in range(count + 1))


@pytest.mark.parametrize("seed", range(120))
def test_the_promises_hold_for_any_samples_shards_ranks_workers_and_resume_point(tmp_path, seed):
    chance = random.Random(seed)
    count, drop_last = chance.choice([chance.randint(1, 12), chance.randint(1, 150)]), chance.random() < 0.2
    data = Dataset(pack(tmp_path, count, max_samples=chance.randint(count // 6 + 1, count)))
    size, world, new_size, new_world = (chance.randint(1, most) for most in (6, 5, 6, 5))
    order = {"shuffle": chance.random() < 0.8, "seed": seed, "drop_last": drop_last}
    workers = {"num_workers": chance.randint(1, 3) if seed % 12 == 0 else 0}
    if not drop_last and not can_be_shared(count, size, world):
        with pytest.raises(UsageError, match="drop_last"):
            ranks(data, size, world, **order)
        return

    loaders = ranks(data, size, world, **order)
    epoch = steps(loaders)
    seen = list(itertools.chain(*epoch))
    assert len(epoch) == len(loaders[0])
    assert len(seen) == len(set(seen)) == (count - count % (size * world) if drop_last else count)
    assert epoch[:-2] == steps(ranks(data, size * world, 1, **order))[:-2]
    assert loaders[0].sampler.epoch == 1
    if not epoch:
        return

    loaders, stop = ranks(data, size, world, **order, **workers), chance.randrange(len(epoch))
    assert steps(loaders, stop) == epoch[:stop]
    state = json.loads(json.dumps(loaders[0].state_dict()))
    for loader in (resumed := ranks(data, size, world, **order)):
        loader.load_state_dict(state)
    assert steps(resumed) == epoch[stop:]

    before = list(itertools.chain(*epoch[:stop]))
    left = count - len(before)
    if not drop_last and not (can_be_shared(count, new_size, new_world) and can_be_shared(left, new_size, new_world)):
        with pytest.raises(UsageError, match="drop_last"):
            ranks(data, new_size, new_world, **order)[0].load_state_dict(state)
        return
    for loader in (resumed := ranks(data, new_size, new_world, **order, **workers)):
        loader.load_state_dict(state)
        loader.sampler.set_epoch(0)
    both = before + list(itertools.chain(*steps(resumed)))
    assert len(both) == len(set(both)) == (count - left % (new_size * new_world) if drop_last else count)
    assert len(steps(resumed)) == len(resumed[0])


def test_a_long_epoch_holds_each_sample_once(tmp_path):
    data = Dataset(pack(tmp_path, 20_011, max_samples=7000))
    assert sorted(itertools.chain(*steps(ranks(data, 100, 2, shuffle=True)))) == list(range(20_011))


def test_the_shuffle_is_even_and_stays_as_saved_states_know_it():
    orders = collections.Counter(tuple(Shuffle(4, 0, epoch)(np.arange(4))) for epoch in range(1200))
    assert len(orders) == 24
    assert 25 < min(orders.values()) <= max(orders.values()) < 80
    order = Shuffle(1_000_003, 7, 0)(np.arange(1_000_003))
    assert np.array_equal(np.sort(order), np.arange(1_000_003))
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01
    assert order[:4].tolist() == [890409, 35629, 926668, 112739]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_each_epoch_has_a_new_order_whatever_the_workers(data, options):
    loader, plain = Loader(data, 5, shuffle=True, **options), Loader(data, 5, shuffle=True)
    epochs = [labels(loader), labels(itertools.islice(loader, 3)) + labels(loader)]
    assert epochs[0] != epochs[1]
    for epoch in (1, 0):
        plain.sampler.set_epoch(epoch)
        assert labels(plain) == epochs[epoch]
    loader.sampler.set_epoch(0)
    assert labels(loader) == epochs[0] != labels(Loader(data, 5, shuffle=True, seed=1))


def test_the_order_does_not_depend_on_the_shards(data, tmp_path):
    assert labels(Loader(data, 5, shuffle=True)) == labels(Loader(Dataset(pack(tmp_path / "one", 53)), 5, shuffle=True))


def test_more_ranks_and_workers_than_shards_and_no_padding(tmp_path):
    assert steps(ranks(Dataset(pack(tmp_path, 5)), 64, 3, num_workers=2)) == [[0, 1, 2, 3, 4]]


def test_it_can_be_driven_as_lightning_does(data):
    loader, reference = Loader(data, 8, shuffle=True, num_workers=1), Loader(data, 8, shuffle=True)
    reference.sampler.set_epoch(3)
    children = set(psutil.Process().children())
    _, iterator = iter(loader), iter(loader)
    assert set(psutil.Process().children()) <= children
    loader.sampler.set_epoch(3)
    assert labels(next(iterator) for _ in range(len(loader))) == labels(reference)
    assert (loader.state_dict()["epoch"], loader.state_dict()["offset"]) == (4, 0)
    eventually(lambda: set(psutil.Process().children()) <= children)
    assert next(iterator, None) is None


@pytest.mark.parametrize(("rewind", "start", "warnings"), [(None, 8, 1), (False, 8, 0), (True, 0, 0)])
def test_a_new_loop_goes_on_unless_it_rewinds_and_a_loaded_state_always_holds(data, caplog, rewind, start, warnings):
    loader = Loader(data, 8, rewind=rewind)
    next(older := iter(loader))
    state = loader.state_dict()
    assert labels(loader) == list(range(start, 53))
    with pytest.raises(UsageError, match="moved during this loop"):
        next(older)
    (resumed := Loader(data, 8, rewind=rewind)).load_state_dict(state)
    assert labels(resumed) == list(range(8, 53))
    assert caplog.text.count("rewind=True") == warnings


def test_a_state_fits_only_its_data_and_order(data, folder, tmp_path):
    loader = Loader(data, 8, shuffle=True)
    next(iter(loader))
    state = loader.state_dict()
    with Writer(tmp_path / "relabelled", max_samples=10) as out:
        for number in range(53):
            out.write({**sample(number), "cls": number ^ (number == 40)})
    for other, change, error, message in [
        (Dataset(tmp_path / "relabelled"), {}, UsageError, "other data"),
        (Dataset(sorted(folder.glob("*.tar"), reverse=True)), {}, UsageError, "other data"),
        (data, {"seed": 1}, UsageError, "seed=1"),
        (data, {"offset": 53}, UsageError, "damaged"),
        (data, {"epoch": "0"}, UsageError, "not a loader's state"),
        (data, {"version": 2}, VersionError, "version 2"),
    ]:
        with pytest.raises(error, match=message):
            Loader(other, 8, shuffle=True).load_state_dict({**state, **change})
    rest = labels(loader)
    moved = Loader(Dataset(folder.rename(tmp_path / "moved")), 8, shuffle=True)
    moved.load_state_dict(state)
    assert labels(moved) == rest


def test_the_rank_comes_lazily_from_torch_then_rank_then_slurm(data, monkeypatch, tmp_path):
    loader = Loader(data, 53)
    monkeypatch.setenv("SLURM_PROCID", "2")
    monkeypatch.setenv("SLURM_NTASKS", "3")
    assert labels(loader) == list(range(53))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    assert labels(loader) == list(range(36, 53))
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(UsageError, match="WORLD_SIZE"):
        len(loader)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert labels(loader) == list(range(27, 53))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", (tmp_path / "meeting").as_uri(), rank=0, world_size=1)
    try:
        assert labels(loader) == list(range(53))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"rank": 2, "world_size": 2}, {"rank": 1}, {"num_workers": -1}])
def test_bad_options_are_refused(data, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Loader(data, **{"batch_size": 2, **options})


def fail_on_17(sample):
    return sample if sample["cls"] != 17 else next(iter(()))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failure_names_the_shard_and_key_and_delivers_nothing(data, workers):
    loader = Loader(data, 4, transform=fail_on_17, num_workers=workers)
    with pytest.raises(SampleError, match=r"sample '00017' of .*shard-000001.tar: StopIteration"):
        list(loader)
    assert loader.state_dict()["offset"] == 16


def test_a_worker_that_dies_is_placed(data):
    loader = Loader(data, 20, transform=lambda each: os._exit(3) if each["cls"] == 17 else each, num_workers=1)
    with pytest.raises(SampleError, match=r"sample '00017' of .*shard-000001.tar"):
        list(loader)


def test_a_batch_that_cannot_be_handed_over_is_an_error_and_no_hang(data):
    with pytest.raises(SampleError, match="cannot hand over the batch with the sample '00000'"):
        list(Loader(data, 20, collate_fn=lambda samples: lambda: samples, num_workers=1))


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


@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"num_workers": 1}])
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


def test_workers_hand_over_many_small_tensors_without_shared_files(data):
    def transform(sample):
        return [torch.tensor(sample["cls"]), torch.arange(6)[::2], torch.empty(0, 2), np.arange(2)]

    [batch] = Loader(data, 53, transform=transform, collate_fn=list, num_workers=1)
    torch.testing.assert_close(batch, [transform(each) for each in data])
    assert not any(each[0].is_shared() for each in batch)


def test_a_shuffle_holds_a_few_samples_however_large_they_are(tmp_path):
    with Writer(tmp_path) as out:
        for number in range(64):
            out.write({"__key__": str(number), "bin": bytes(1 << 20)})
    loader = Loader(Dataset(tmp_path), 2, shuffle=True, transform=operator.itemgetter("bin"))
    tracemalloc.start()
    try:
        assert sum(map(len, loader)) == 64
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
