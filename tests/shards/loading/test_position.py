import itertools
import pickle

import pytest
from shards.helpers import labels

from tensorway import UsageError
from tensorway.shards import Dataset, Loader

AGAIN, ON = "starts again", "goes on"


def take(loader, batches):
    return labels(itertools.islice(loader, batches))


@pytest.mark.parametrize("loaded", [0, 16])
@pytest.mark.parametrize(
    ("options", "batches", "sets_epoch", "outcome"),
    [
        ({"shuffle": True}, 1, True, AGAIN),
        ({"shuffle": True}, 3, True, AGAIN),
        ({"rewind": False}, 3, True, AGAIN),
        ({"rewind": True}, 1, False, AGAIN),
        ({"rewind": True, "shuffle": True}, 3, False, AGAIN),
        ({"rewind": False}, 1, False, ON),
        ({"rewind": False}, 3, False, ON),
        ({}, 1, False, AGAIN),
        ({"shuffle": True}, 1, False, AGAIN),
        ({}, 3, False, AGAIN),
        ({"shuffle": True}, 3, False, ON),
    ],
)
def test_what_follows_an_unfinished_loop(folder, caplog, options, batches, sets_epoch, outcome, loaded):
    loader, unbroken = (Loader(Dataset(folder), 8, **options) for _ in range(2))
    epoch = labels(unbroken)
    if loaded:
        loader.load_state_dict({**loader.state_dict(), "offset": loaded})
    take(loader, batches)
    assert loader.state_dict()["offset"] == loaded + 8 * batches
    if sets_epoch:
        loader.sampler.set_epoch(0)
    assert labels(loader) == epoch[loaded + 8 * batches * (outcome == ON) :]
    assert labels(loader) == labels(unbroken)
    assert not caplog.text


def test_a_peek_between_capped_loops_costs_nothing(folder):
    loader = Loader(Dataset(folder), 8, shuffle=True)
    first, peek, rest = take(loader, 3), take(loader, 1), labels(loader)
    assert rest[:8] == peek
    assert first + rest == labels(Loader(Dataset(folder), 8, shuffle=True))


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize(("size", "offset"), [(8, 48), (53, 0)])
def test_a_peek_at_the_last_batch_of_an_epoch_costs_nothing(folder, size, offset, sets_epoch):
    loader = Loader(Dataset(folder), size, shuffle=True)
    loader.load_state_dict({**loader.state_dict(), "offset": offset})
    peek = take(loader, 1)
    if sets_epoch:
        loader.set_epoch(0)
    assert labels(loader) == peek
    assert sorted(labels(loader)) == list(range(53))


def test_the_tenth_peek_in_a_row_at_shuffled_data_raises(folder):
    loader = Loader(Dataset(folder), 8, shuffle=True)
    for _ in range(8):
        take(loader, 1)
    take(loader, 2)
    assert len({tuple(take(loader, 1)) for _ in range(9)}) == 1
    with pytest.raises(UsageError, match="rewind"):
        take(loader, 1)
    for options in ({}, {"shuffle": True, "rewind": True}):
        loader = Loader(Dataset(folder), 8, **options)
        assert len({tuple(take(loader, 1)) for _ in range(20)}) == 1


def test_setting_the_current_epoch_does_not_disturb_a_running_loop_but_another_loop_does(folder):
    loader = Loader(Dataset(folder), 8)
    assert labels(loader.set_epoch(0) or batch for batch in loader) == list(range(53))
    next(older := iter(loader))
    take(loader, 1)
    with pytest.raises(UsageError, match="moved during this loop"):
        next(older)


def test_a_copy_has_a_position_of_its_own(folder):
    loader = Loader(Dataset(folder), 8, shuffle=True)
    take(loader, 2)
    copy = pickle.loads(pickle.dumps(loader))
    assert type(copy) is Loader
    assert labels(copy) == labels(loader)
