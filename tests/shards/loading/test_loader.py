import itertools
import json
import operator
import random
import tracemalloc

import psutil
import pytest
from shards.helpers import labels, pack, sample

from support import eventually
from tensorway import UsageError, VersionError
from tensorway.shards import Dataset, Loader, Writer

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
    workers = {"num_workers": chance.randint(1, 3), "transform": dict} if seed % 20 == 0 else {}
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


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_each_epoch_has_a_new_order_whatever_the_workers(data, options):
    loader, plain = Loader(data, 5, shuffle=True, transform=dict, **options), Loader(data, 5, shuffle=True)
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
    assert steps(ranks(Dataset(pack(tmp_path, 5)), 64, 3, transform=dict, num_workers=2)) == [[0, 1, 2, 3, 4]]


def test_it_can_be_driven_as_lightning_does(data):
    loader, reference = Loader(data, 8, shuffle=True, transform=dict, num_workers=1), Loader(data, 8, shuffle=True)
    reference.sampler.set_epoch(3)
    children = set(psutil.Process().children())
    _, iterator = iter(loader), iter(loader)
    assert set(psutil.Process().children()) <= children
    loader.sampler.set_epoch(3)
    assert labels(next(iterator) for _ in range(len(loader))) == labels(reference)
    assert (loader.state_dict()["epoch"], loader.state_dict()["offset"]) == (4, 0)
    eventually(lambda: set(psutil.Process().children()) <= children)
    assert next(iterator, None) is None


def test_a_state_fits_only_its_data_and_order(data, folder, tmp_path):
    loader = Loader(data, 8, shuffle=True)
    labels(itertools.islice(loader, 2))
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
        (data, {"version": 3}, VersionError, "version 3"),
    ]:
        with pytest.raises(error, match=message):
            Loader(other, 8, shuffle=True).load_state_dict({**state, **change})
    rest = labels(loader)
    moved = Loader(Dataset(folder.rename(tmp_path / "moved")), 8, shuffle=True)
    moved.load_state_dict(state)
    assert labels(moved) == rest


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"rank": 2, "world_size": 2},
        {"rank": 1},
        {"num_workers": -1},
        {"window": 0},
        {"window": "big"},
    ],
)
def test_bad_options_are_refused(data, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Loader(data, **{"batch_size": 2, **options})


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
