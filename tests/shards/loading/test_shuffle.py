import collections
import itertools

import numpy as np
import pytest
from shards.helpers import labels

from tensorway import UsageError
from tensorway.shards import Dataset, Loader, Mix, Sequences, Writer
from tensorway.shards.loading.shuffle import Shuffle

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
SAMPLES = 8000


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Samples of 4 KiB, which hold their numbers."""
    with Writer(folder := tmp_path_factory.mktemp("corpus"), max_samples=SAMPLES // 4) as out:
        for number in range(SAMPLES):
            out.write({"__key__": f"{number:05d}", "npy": np.full(992, number, np.uint32)})
    return folder


def numbers(batches):
    return [number for batch in batches for number in batch.get("npy", batch.get("input_ids"))[:, 0].tolist()]


@pytest.mark.parametrize(("kind", "workers"), [("samples", 0), ("samples", 2), ("mixed sequences", 0)])
def test_with_a_window_a_rank_reads_little_more_than_its_samples_in_few_requests(
    corpus, tmp_path, server, caplog, kind, workers
):
    (tmp_path / "corpus").symlink_to(corpus)

    def loader(root, **options):
        data = Dataset(f"{root}/corpus/")
        if kind != "samples":
            halves = (Dataset(f"{root}/corpus/shard-00000{{{numbers}}}.tar") for numbers in ("0..2", "3..3"))
            data = Mix(zip((Sequences(half, 1500) for half in halves), (0.7, 0.3), strict=True))
        return Loader(data, 8, shuffle=True, window="24MiB", rank=0, world_size=16, transform=dict, **options)

    expected, remote = numbers(loader(tmp_path)), loader(server.url, num_workers=workers)
    server.log.clear()
    assert numbers(remote) == expected
    assert len(server.shard_requests()) <= (0.02 if kind == "samples" else 0.05) * len(expected)
    assert sum(server.shard_requests()) <= 1.2 * 4096 * SAMPLES / 16
    assert not caplog.text


def test_a_window_mixes_many_runs_and_others_in_each_epoch(corpus):
    loader = Loader(Dataset(corpus), 64, shuffle=True, window="8MiB")
    epochs = [np.array(numbers(loader)) for _ in range(2)]
    for order in epochs:
        assert np.array_equal(np.sort(order), np.arange(SAMPLES))
        assert len(set(order[:64] // 100)) >= 16
        assert len(set(order[:1500] // 100)) <= 40
        assert np.mean(abs(order[64:] - order[:-64]) == 1) < 0.15
    assert len(set(epochs[0][:1500]) & set(epochs[1][:1500])) < 750


def test_a_remote_shuffle_without_a_window_says_once_what_it_costs(folder, server, caplog):
    data = Dataset(f"{server.url}/data/")
    labels(Loader(data, 8))
    assert not caplog.text
    for _ in range(2):
        labels(Loader(data, 8, shuffle=True))
    assert caplog.text.count("window=") == 1


def test_a_state_with_a_window_keeps_its_order_and_needs_its_global_batch_size(folder):
    def loader(size, window=40_000):
        return Loader(Dataset(folder), size, shuffle=True, seed=7, window=window)

    state = {**loader(4).state_dict(), "epoch": 2, "offset": 8}
    assert (state["version"], state["window"]) == (2, {"size_bytes": 40_000, "slots": 4, "steps": 4})
    (resumed := loader(4)).load_state_dict(state)
    assert labels(itertools.islice(resumed, 3)) == [44, 25, 4, 51, 45, 8, 19, 34, 17, 30, 32, 39]
    for other in (loader(8), loader(4, "1MiB"), loader(4, None)):
        with pytest.raises(UsageError, match=r"window=40000 and batch_size \* world_size = 4"):
            other.load_state_dict(state)
        other.load_state_dict({**state, "offset": 0})
    with pytest.raises(UsageError, match="no window"):
        loader(4).load_state_dict({**loader(4, None).state_dict(), "offset": 8})


def test_the_shuffle_is_even_and_stays_as_saved_states_know_it():
    orders = collections.Counter(tuple(Shuffle(4, 0, epoch)(np.arange(4))) for epoch in range(1200))
    assert len(orders) == 24
    assert 25 < min(orders.values()) <= max(orders.values()) < 80
    order = Shuffle(1_000_003, 7, 0)(np.arange(1_000_003))
    assert np.array_equal(np.sort(order), np.arange(1_000_003))
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01
    assert order[:4].tolist() == [890409, 35629, 926668, 112739]
