"""However a static list changes, a read gives the newest value or a miss."""

import concurrent.futures
import random
import shutil

import pytest

import tensorway
from support import alone, eventually, held_by, listed, lose_list_notes, run
from tensorway import Status

KEYS = [f"k{number}" for number in range(300)]


@pytest.fixture
def transport():
    """The harder case, since a client then reads without asking the node."""
    return "shm"


@pytest.fixture
def nodes(start_node):
    return [start_node("--keep-memory", memory="4MiB") for _ in range(3)]


def put_all(cache, text):
    eventually(lambda: cache.put(KEYS, [text] * len(KEYS)).ok)


def seen(cache):
    """Key by key, so that no answer depends on another node's."""
    return {eventually(lambda key=key: cache.get([key]))[0] for key in KEYS}


@pytest.mark.parametrize(("size", "transport"), [(2, "shm"), (3, "tcp")])
def test_a_dead_node_is_dropped_and_listed_again(nodes, connect, size):
    *staying, dead = nodes = nodes[:size]
    running = connect(listed(nodes))
    put_all(running, b"old")
    theirs = held_by(dead, KEYS)
    dead.kill()
    shorter = connect(listed(staying))
    assert shorter.get(KEYS) == [None if key in theirs else b"old" for key in KEYS]
    put_all(shorter, b"new")
    dead.start()
    assert connect(listed(nodes)).get(KEYS) == [None if key in theirs else b"new" for key in KEYS]
    put_all(running, b"newest")
    assert (seen(shorter), held_by(dead, KEYS)) == ({b"newest"}, theirs)


def test_a_frozen_node_that_is_dropped_is_not_read_by_those_who_still_list_it(nodes, connect):
    running = connect(listed(nodes))
    put_all(running, b"old")
    theirs = held_by(nodes[2], KEYS)
    nodes[2].pause()
    put_all(connect(listed(nodes[:2]), timeout=2), b"new")
    buffer = bytearray(3)
    assert running.get_into(theirs[:1], [buffer]) == [Status.UNAVAILABLE] or buffer == b"new"
    nodes[2].resume()
    assert seen(running) <= {b"new", None}


def test_a_frozen_node_is_not_read_for_the_keys_that_a_new_one_has_taken(nodes, connect):
    running = connect(listed(nodes[:2]), timeout=4)
    put_all(running, b"old")
    theirs = held_by(nodes[0], KEYS)
    nodes[0].pause()
    results = connect(listed(nodes), timeout=2).put(theirs, [b"new"] * len(theirs))
    moved = [key for key, status in zip(theirs, results, strict=True) if status]
    buffer = bytearray(3)
    assert running.get_into(moved[:1], [buffer]) == [Status.UNAVAILABLE] or buffer == b"new"


def test_two_nodes_that_each_went_on_without_the_other_revive_nothing(nodes, connect):
    pair = nodes[:2]
    connect(listed(pair)).close()
    # Neither can know which of them had the last word.
    for node, other in (pair, pair[::-1]):
        other.pause()
        node.resume()
        with connect(node, timeout=2) as cache:
            put_all(cache, node.address.encode())
    pair[0].resume()
    assert seen(connect(listed(pair))) == {None}


def test_nodes_that_have_all_restarted_still_know_whose_values_are_old(nodes, connect):
    with connect(listed(nodes)) as cache:
        put_all(cache, b"old")
    for node in nodes:
        node.stop()
        node.start()
    with connect(listed(nodes).replace("127.0.0.1", "localhost")) as cache:
        assert seen(cache) == {b"old"}
    nodes[2].stop()
    with connect(listed(nodes[:2])) as cache:
        put_all(cache, b"new")
    for node in nodes[:2]:
        node.stop()
    for node in nodes:
        node.start()
    assert seen(connect(listed(nodes))) <= {b"new", None}


def test_a_member_that_restarts_empty_still_stands_for_its_cluster(start_node, connect):
    nodes = [start_node(memory="4MiB") for _ in range(3)]
    connect(listed(nodes)).close()
    for restarted in (nodes[:1], nodes):
        with connect(nodes[1]) as cache:
            put_all(cache, b"old")
        for node in restarted:
            node.stop()
            node.start()
        with connect(nodes[0]) as cache:
            put_all(cache, b"new")
        with connect(nodes[1]) as cache:
            assert seen(cache) == {b"new"}
    # Nothing is left of that cluster once all have stopped.
    for node in nodes:
        node.stop()
    nodes[0].start()
    assert run("status", "--address", nodes[0].address).returncode == 0


def restart_first_empty_and_alone(nodes):
    for node in nodes:
        node.stop()
    shutil.rmtree(nodes[0].state_dir)
    nodes[0].start()


@pytest.mark.parametrize("restarts_again", [False, True])
def test_what_is_written_to_a_member_that_is_back_empty_and_alone_is_not_undone(nodes, connect, restarts_again):
    with connect(listed(nodes)) as cache:
        put_all(cache, b"old")
    restart_first_empty_and_alone(nodes)
    with connect(nodes[0]) as cache:
        put_all(cache, b"new")
    if restarts_again:
        nodes[0].stop()
        nodes[0].start()
    for node in nodes[1:]:
        node.start()
    assert seen(connect(listed(nodes))) == {b"new", None}


def test_a_member_that_was_back_first_and_empty_finds_the_others_later(nodes, connect):
    with connect(listed(nodes)) as cache:
        put_all(cache, b"old")
    lost = held_by(nodes[0], KEYS)
    restart_first_empty_and_alone(nodes)
    assert run("status", "--address", nodes[0].address).returncode == 0
    for node in nodes[1:]:
        node.start()
    cache = connect(nodes[0])
    assert cache.get(KEYS) == [None if key in lost else b"old" for key in KEYS]
    put_all(cache, b"new")
    assert seen(connect(nodes[1])) == {b"new"}


def test_a_removed_member_that_is_used_alone_costs_its_old_list_no_key(nodes, connect):
    removed, *staying = nodes
    connect(listed(nodes)).close()
    removed.stop()
    with connect(listed(staying)) as cache:
        put_all(cache, b"theirs")
    shutil.rmtree(removed.state_dir)
    removed.start()
    with connect(removed) as cache:
        put_all(cache, b"its own")
        assert (seen(cache), seen(connect(listed(staying)))) == ({b"its own"}, {b"theirs"})
    assert seen(connect(listed(nodes))) == {b"theirs", None}


def test_a_node_whose_list_has_gone_keeps_what_it_was_given_alone(nodes, connect):
    connect(listed(nodes)).close()
    restart_first_empty_and_alone(nodes)
    with alone(nodes[0]) as cache:
        put_all(cache, b"kept")
    assert seen(connect(nodes[0])) == {b"kept"}


@pytest.mark.parametrize("count", [1, 3])
def test_a_look_at_one_restarted_member_costs_no_key(nodes, connect, count):
    with connect(listed(nodes)) as cache:
        put_all(cache, b"kept")
    for node in nodes[:count]:
        node.stop()
    for node in nodes[:count]:
        node.start()
    assert "3 of 3 nodes up" in run("status", "--address", nodes[0].address).stdout
    assert seen(connect(nodes[0])) == {b"kept"}


def test_a_client_of_one_member_does_not_remove_another_that_is_restarting(nodes, connect):
    with connect(listed(nodes)) as cache:
        put_all(cache, b"kept")
    nodes[0].stop()
    cache = connect(nodes[1])
    nodes[0].start()
    assert seen(cache) == {b"kept"}


def test_a_list_is_not_guessed_at_when_its_nodes_have_lost_their_notes_and_one_is_down(nodes, connect, home):
    with connect(listed(nodes)) as cache:
        put_all(cache, b"kept")
    for node in nodes:
        node.stop()
    lose_list_notes(home)
    for node in nodes[:2]:
        node.start()
    with pytest.raises(tensorway.UnavailableError, match=f"{nodes[2].address}.*not known"):
        connect(listed(nodes))
    nodes[2].start()
    assert seen(connect(listed(nodes))) == {b"kept"}


def test_spelling_order_and_omissions_do_not_matter(nodes, connect):
    respelt = listed(nodes[::-1]).replace("127.0.0.1", "localhost")
    clients = [connect(address) for address in (listed(nodes), respelt, listed(nodes[1:]), nodes[0].address)]
    for number, writer in enumerate(clients):
        assert writer.put(KEYS, [b"%d" % number] * len(KEYS)).ok
        assert [set(reader.get(KEYS)) for reader in clients] == [{b"%d" % number}] * len(clients)


def test_a_longer_list_adds_its_node_for_every_client(nodes, connect):
    first, shorter = connect(nodes[0]), connect(listed(nodes[:2]))
    put_all(shorter, b"old")
    longer = connect(listed(nodes))
    assert longer.get(KEYS).count(b"old") == pytest.approx(200, rel=0.2)
    assert longer.put(KEYS, [b"new"] * len(KEYS)).ok
    assert seen(first) == seen(shorter) == {b"new"}


def test_a_client_outlives_the_addresses_that_it_was_given(nodes, connect):
    connect(listed(nodes)).close()
    running = connect(nodes[0])
    nodes[0].kill()
    put_all(connect(listed(nodes[1:])), b"new")
    assert seen(running) == {b"new"}


def test_a_node_that_is_down_at_the_start_joins_when_it_is_up(nodes, connect):
    nodes[2].stop()
    cache = connect(listed(nodes))
    assert cache.put(KEYS, [b"v"] * len(KEYS)).ok
    nodes[2].start()
    eventually(lambda: cache.put(KEYS, [b"v"] * len(KEYS)).ok and held_by(nodes[2], KEYS))


def test_a_node_changes_its_size_and_changes_back(start_node, connect):
    nodes = [start_node(memory="4MiB") for _ in range(3)]
    cache = connect(listed(nodes))
    put_all(cache, b"4MiB")
    for size in ("16MiB", "4MiB"):
        nodes[0].stop()
        nodes[0].flags += ["--memory", size]
        nodes[0].start()
        assert size.encode() not in seen(connect(listed(nodes)))
        put_all(cache, size.encode())


def test_values_that_a_node_has_run_without_do_not_return(nodes, connect, tmp_path):
    node, cache = nodes[0], connect(listed(nodes))
    put_all(cache, b"old")
    theirs = held_by(node, KEYS)
    node.stop()
    node.state_dir.rename(tmp_path / "aside")
    node.start()
    put_all(cache, b"new")
    node.stop()
    shutil.rmtree(node.state_dir)
    (tmp_path / "aside").rename(node.state_dir)
    node.start()
    assert eventually(lambda: cache.get(KEYS)) == [None if key in theirs else b"new" for key in KEYS]


def test_rm_does_not_call_a_key_absent_while_its_holder_is_down(nodes, connect):
    with connect(listed(nodes), write_once=True) as cache:
        put_all(cache, b"kept")
    theirs = held_by(nodes[2], KEYS, write_once=True)
    with connect(listed(nodes)) as cache:
        put_all(cache, b"plain")
        # One whose plain twin has an owner that stays up, and is gone.
        key = min(set(theirs) - set(held_by(nodes[2], KEYS)))
        assert cache.delete([key]).ok
    nodes[2].stop()
    assert "some keys may remain" in run("cache", "rm", key, "--address", listed(nodes)).stderr


def test_a_command_removes_no_member(nodes, connect):
    cache = connect(listed(nodes))
    put_all(cache, b"kept")
    nodes[2].stop()
    assert "2 of 3 nodes up" in run("status", "--address", nodes[0].address).stdout
    nodes[2].start()
    assert seen(cache) == {b"kept"}


def test_many_clients_that_start_at_once_lose_nothing(nodes, start_node):
    with tensorway.connect(listed(nodes), timeout=20) as cache:
        put_all(cache, b"kept")
    nodes.append(start_node(memory="4MiB"))

    def read(seed):
        with tensorway.connect(listed(random.Random(seed).sample(nodes, 4)), timeout=20) as cache:
            return cache.get(KEYS)

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        [found] = {tuple(values) for values in pool.map(read, range(12))}
    assert found.count(b"kept") == pytest.approx(225, rel=0.15)
