"""Publishers that die, stall or compete, and nodes that go away under a call."""

import concurrent.futures
import contextlib
import itertools
import os
import signal

import pytest
from weights.models import blank, clone, digest_of, model, nbytes, same, step, stored_bytes
from weights.victim import READS, WRITES, before_call, die, fork, was_killed

from support import eventually
from tensorway import UnavailableError
from tensorway.weights import Publisher, Subscriber, WeightsError, catalog, claim


def state_of(seed):
    """Any two differ by a delta in one tensor, and wholly in another."""
    return step(model(mib=1), seed) | {"layer.weight": model(seed, mib=0)["layer.weight"]}


def is_killed_in_publishing(address, state, number, name="policy"):
    def publish():
        with before_call(number, die):
            Publisher(name, address, keep=1).publish(state)

    return was_killed(fork(publish))


def test_a_publisher_killed_at_any_write_leaves_a_whole_version_and_its_space_comes_back(node, source):
    base, outcomes = model(mib=1), set()
    for number in itertools.count():
        with Publisher("policy", node.address, keep=1) as out:
            last = out.publish(base).number
        assert stored_bytes(node.address, ["whole", "proposal"]) == nbytes(base)
        if not is_killed_in_publishing(node.address, state_of(number + 1), number):
            break
        replica = blank(base)
        is_new = source.load_into(replica).number > last
        assert same(replica, state_of(number + 1) if is_new else base)
        outcomes.add(is_new)
    assert outcomes == {False, True}


def test_what_a_publisher_left_of_a_first_version_is_listed_and_removed(node, source):
    assert is_killed_in_publishing(node.address, state_of(1), 3)
    assert source.load_into(blank(model(mib=1)), wait=0) is None
    assert catalog.kept_versions(node.address) == {"policy": []}
    catalog.remove("policy", node.address)
    assert stored_bytes(node.address) == 0


def test_what_a_dead_publisher_left_makes_room_for_another_name(node, out, opened, source):
    with Publisher("dead", node.address) as first:
        first.publish(kept := model(mib=1))
    state = model(mib=34)
    for number in itertools.count(3):
        assert is_killed_in_publishing(node.address, state, number, "dead")
        if stored_bytes(node.address) > nbytes(state):
            break
    out.publish(state)
    assert same(dict(source.tensors()), state)
    assert same(dict(opened(Subscriber, "dead").tensors()), kept)


def test_a_second_publisher_is_refused_until_the_first_has_closed(node, out, opened, source):
    state, second = model(mib=1), opened(Publisher)
    out.publish(state)
    for refused in (lambda: second.publish(model(seed=1, mib=1)), lambda: catalog.remove("policy", node.address)):
        with pytest.raises(WeightsError, match="another publisher"):
            refused()
    assert opened(Publisher, "other").publish(state).number == 1
    out.close()
    version = second.publish(step(state, 1))
    assert (version.number, version.delta_bytes < 0.01 * nbytes(state)) == (2, True)
    assert same(dict(source.tensors()), state)


def test_of_publishers_that_start_together_one_wins(opened):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        attempts = [threads.submit(opened(Publisher).publish, model(seed, mib=1)) for seed in range(4)]
    assert sorted(type(each.exception()).__name__ for each in attempts) == ["NoneType"] + 3 * ["WeightsError"]


def test_a_stopped_publisher_loses_its_name_and_is_refused_when_it_wakes(node, out, source):
    def stall():
        first = Publisher("policy", node.address)
        first.publish(state_of(0))
        with (
            before_call(0, lambda: os.kill(os.getpid(), signal.SIGSTOP)),
            pytest.raises(WeightsError, match="another publisher"),
        ):
            first.publish(state_of(1))

    child = fork(stall)
    try:
        assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
        assert out.publish(state_of(2)).number == 2
    finally:
        os.kill(child, signal.SIGCONT)
    assert not was_killed(child)
    assert same(dict(source.tensors(version=1)), state_of(0))
    assert same(dict(source.tensors(version=2)), state_of(2))


@pytest.mark.parametrize("successor_has_published", [False, True])
def test_a_publisher_that_wakes_at_any_write_changes_no_version_of_its_successor(
    is_remote, node, opened, monkeypatch, successor_has_published
):
    # The refusal need not wait for a heartbeat. The test above has the real one.
    monkeypatch.setattr(claim.Claim, "_outlast_rivals", refusing_at_once)
    states = {digest_of(state): state for state in map(state_of, range(4))}
    base, late, *later = states.values()
    for number in itertools.count():
        first, second = (opened(Publisher, f"policy{number}", keep=4) for _ in range(2))
        source, told = opened(Subscriber, f"policy{number}"), [first.publish(base)]

        def take_over(first=first, second=second, told=told):
            first._claims[0].close()  # As if its heartbeats had expired.
            if successor_has_published:
                told.append(second.publish(later[0]))
            else:
                second._begin(first._history.snapshot(1).layout)

        with before_call(number, take_over, WRITES) as happened, contextlib.suppress(WeightsError):
            told.append(first.publish(late))
        if not happened:
            break
        told.append(second.publish(later[1]))
        versions = [source.load_into(replica := blank(base), version=1)]
        for version in range(2, told[-1].number + 1):
            versions.append(source.load_into(replica, version=version))
            assert same(replica, states[versions[-1].digest])
            assert same(dict(source.tensors(version=version)), replica)
        assert [versions[each.number - 1].digest for each in told] == [each.digest for each in told]
        for each in (first, second):
            each.close()
        catalog.remove(f"policy{number}", node.address)
    assert number > 3


def refusing_at_once(self):
    keys = self._repository.keys()
    if any(key.kind == "claim" and not key.id.startswith(self._nonce) for key in keys):
        raise WeightsError("It has another publisher.")
    return keys


def test_a_publisher_that_stalled_alone_goes_on(out, source, monkeypatch):
    out.publish(state := model(mib=1))
    now = claim._now
    with before_call(0, lambda: monkeypatch.setattr(claim, "_now", lambda: now() + 60)):
        assert out.publish(step(state, 1)).number == 2
    assert same(dict(source.tensors()), state)


def test_a_forked_child_leaves_its_parents_name_alone(node, out, opened):
    out.publish(model(mib=1))
    if not (child := os.fork()):
        out.close()
        os._exit(0)
    os.waitpid(child, 0)
    with pytest.raises(WeightsError, match="another publisher"):
        opened(Publisher).publish(model(mib=1))


def test_a_load_that_loses_its_node_says_whether_it_wrote_and_the_next_mends_it(node, out, source):
    state = model(mib=36)
    out.publish(state)
    old, outcomes = clone(state), set()
    out.publish(step(state, 1))
    for calls, number in ((READS, 0), (["get_into"], 1)):
        replica = clone(old)
        with before_call(number, node.kill, calls), pytest.raises(UnavailableError) as failure:
            source.load_into(replica)
        outcomes.add(is_partial := "partly written" in str(failure.value))
        assert same(replica, old) != is_partial
        node.start()
        assert eventually(lambda replica=replica: source.load_into(replica)).number == 2
        assert same(replica, state)
    assert outcomes == {False, True}


def test_after_an_interrupted_load_the_next_does_not_wait_for_a_newer_version(out, source):
    def interrupt():
        raise KeyboardInterrupt

    for seed in (1, 2):
        out.publish(state := state_of(seed))
    source.load_into(replica := blank(state))
    with before_call(1, interrupt, ["get_into"]), pytest.raises(KeyboardInterrupt):
        source.load_into(replica, version=1)
    assert not same(replica, state)
    assert source.load_into(replica, wait=0).number == 2
    assert same(replica, state)


def test_a_load_that_its_version_is_taken_from_goes_on_to_the_newest(opened, source):
    out, states = opened(Publisher, keep=1), [model(seed, mib=1) for seed in range(2)]
    out.publish(states[0])
    replica = blank(states[0])
    with before_call(0, lambda: out.publish(states[1]), ["get_into"]):
        assert source.load_into(replica).number == 2
    assert same(replica, states[1])


def test_a_version_whose_node_lost_its_start_is_stored_again_before_it_is_committed(node, out, source):
    def lose_everything():
        node.kill()
        node.memory_file.unlink()
        node.start()

    out.publish(model(mib=1))
    with before_call(1, lose_everything) as happened:
        out.publish(state := model(mib=36))
    assert happened
    assert same(dict(source.tensors()), state)


def test_both_go_on_after_the_node_has_lost_everything(node, out, source):
    out.publish(state := model(mib=1))
    source.load_into(replica := blank(state))
    node.kill()
    node.memory_file.unlink()
    node.start()
    number = eventually(lambda: out.publish(step(state, 1))).number
    assert source.load_into(replica, wait=40).number == number > 1
    assert same(replica, state)
