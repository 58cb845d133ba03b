"""Version numbers, when nodes lose the records of some versions."""

import itertools

import pytest
import torch
from weights.models import blank, model, same, step
from weights.victim import before_call, die, fork, was_killed

from tensorway.weights import Publisher, Subscriber, WeightsError, catalog


@pytest.fixture
def node(start_node):
    return start_node(memory="16MiB")


def lose(end, numbers):
    """Leaves what a node has that was away for these versions, once the others are gone."""
    assert end._repository.delete(end._repository.key("manifest", number) for number in numbers)


def publish(out, count):
    state = model(mib=1)
    for seed in range(count):
        out.publish(step(state, seed))
    return state


@pytest.mark.parametrize("lost", [range(4, 7), range(1, 7)])
def test_a_publisher_counts_on_after_its_last_versions_were_lost(out, source, lost):
    state = publish(out, 6)
    source.load_into(replica := blank(state))
    lose(out, lost)
    for number in (7, 8, 9):
        published = out.publish(step(state, number))
        assert published.number == source.load_into(replica, wait=0).number == number
        assert same(replica, state)
    assert published.delta_bytes < 0.003 * published.nbytes


@pytest.mark.parametrize("is_same_publisher", [True, False])
def test_the_last_versions_outlast_the_records_of_much_older_ones(out, opened, source, is_same_publisher):
    state = publish(out, 7)
    lose(out, range(1, 5))
    if not is_same_publisher:
        out.close()
        out = opened(Publisher)
    assert out.publish(changed := step(model(mib=1), 9)).number == 8
    assert same(dict(source.tensors(version=7)), state)
    assert same(dict(source.tensors()), changed)


def test_a_subscriber_takes_new_weights_under_a_number_that_it_has_had_but_no_older_ones(out, opened):
    state = publish(out, 5)
    followers = {number: (opened(Subscriber), blank(state)) for number in (4, 5)}
    for source, replica in followers.values():
        source.load_into(replica)
    out.close()
    lose(source, [4, 5])
    assert source.load_into(replica, wait=0) is None
    out = opened(Publisher)
    for number, (source, replica) in followers.items():
        state = model(seed=number, mib=1)
        assert out.publish(state).number == number
        assert source.load_into(replica, wait=0).number == number
        assert same(replica, state)
        assert source.load_into(replica, wait=0) is None


def test_a_reader_does_not_go_on_in_another_version_of_the_same_number(node, out, opened, source):
    out.publish({"a": torch.ones(2)})
    reading = source.tensors()
    out.close()
    catalog.remove("policy", node.address)
    opened(Publisher).publish(other := {"b": torch.ones(3)})
    source.load_into(blank(other))
    with pytest.raises(WeightsError, match="Read it again"):
        next(reading)


def test_a_publisher_killed_while_it_counts_on_leaves_a_whole_version_or_none(node, opened):
    outcomes = set()
    for call in itertools.count():

        def count_on(call=call):
            out = Publisher(f"policy{call}", node.address)
            out._highest_number = 6  # As after six versions that were lost.
            with before_call(call, die, ["put"]):
                out.publish({"a": torch.tensor(7)})

        is_killed = was_killed(fork(count_on))
        source, replica = opened(Subscriber, f"policy{call}"), {"a": torch.tensor(0)}
        seen = source.load_into(replica, wait=0)
        assert replica["a"] == (7 if seen else 0)
        with Publisher(f"policy{call}", node.address) as successor:
            outcomes.add(number := successor.publish({"a": torch.tensor(-1)}).number)
        assert source.load_into(replica, wait=0).number == number
        assert number == 8 or not seen
        if not is_killed:
            break
    assert outcomes == {1, 8}
