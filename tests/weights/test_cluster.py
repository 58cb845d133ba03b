"""Several nodes, on this host."""

import pytest
import torch
from weights.models import blank, clone, model, same, step

import tensorway
from etcd_server import Etcd
from support import MIB, alone, eventually, run
from tensorway import UnavailableError
from tensorway.weights import Publisher, Subscriber, WeightsError
from tensorway.weights.repository import Nodes


@pytest.fixture
def node(start_node):
    return start_node(memory="48MiB")


@pytest.fixture
def nodes(node, start_node):
    return [node, *(start_node(memory="48MiB") for _ in range(2))]


@pytest.fixture
def address(nodes):
    return ",".join(node.address for node in nodes)


def test_one_tensor_may_be_larger_than_a_node(is_remote, opened, address, start_node):
    address += "," + start_node(memory="48MiB").address
    state = model(mib=52)
    out, source, replica = opened(Publisher, address=address), opened(Subscriber, address=address), blank(state)
    for number in range(1, 7):
        published = out.publish(step(state, number))
        assert source.load_into(replica).digest == published.digest
        assert same(replica, state)
    assert published.delta_bytes < 0.003 * published.nbytes
    # The nodes that the first version filled have made room to keep up.
    assert is_remote or {home.base for entry in out._history.newest.entries for home in entry.homes} <= {5, 6}
    with pytest.raises(WeightsError, match="no room"):
        out.publish({"larger": torch.zeros(100 * MIB, dtype=torch.uint8)})
    assert same(dict(source.tensors()), state)


@pytest.mark.parametrize("is_remote", ["on another host"], indirect=True)
def test_deltas_never_fill_the_nodes_for_good(is_remote, start_node):
    address = ",".join(start_node("--quota", "weights=2MiB", memory="8MiB").address for _ in range(2))
    state = {str(number): part.clone() for number, part in enumerate(model(mib=3)["embed"].chunk(16))}
    with Publisher("policy", address) as out, Subscriber("policy", address) as source:
        for number in range(1, 16):
            before = clone(state)
            assert out.publish(step(state, number, share=0.05)).number == number
        assert same(dict(source.tensors()), state)
        assert same(dict(source.tensors(version=14)), before)


def test_two_replicas_outlast_any_node_and_the_next_version_makes_up_for_it(is_remote, opened, nodes, address):
    out, source = opened(Publisher, address=address, replicas=2), opened(Subscriber, address=address)
    state = model(mib=6)
    out.publish(state)
    for number, node in enumerate(nodes, 2):
        before = clone(state)
        out.publish(step(state, number))
        node.kill()
        assert same(dict(source.tensors()), state)
        assert same(dict(source.tensors(version=number - 1)), before)
        node.memory_file.unlink()
        node.start()
        for end in (out, source):
            eventually(lambda end=end: sum(map(len, end._repository.nodes())) == 3 and end._repository.data.stats())
            eventually(lambda end=end: len(end._repository._records_router.tags()) == 3)


def test_a_node_that_missed_versions_does_not_alone_say_which_is_newest(opened, nodes, address):
    out, source = opened(Publisher, address=address, replicas=2), opened(Subscriber, address=address)
    out.publish(state := model(mib=1))
    behind, *others = nodes
    behind.kill()
    assert out.publish(step(state, 1)).number == 2
    for node in others:
        node.kill()
    behind.start()
    for end in (out, source):
        eventually(lambda end=end: end._repository.records.exists([end._repository.key("manifest", 1)]).ok)
    for call in (lambda: source.load_into(blank(state)), lambda: out.publish(state)):
        with pytest.raises(UnavailableError, match="newest is not known"):
            call()
    for node in others:
        node.start()
    assert opened(Subscriber, address=address).load_into(replica := blank(state)).number == 2
    assert same(replica, state)


def test_with_one_replica_a_lost_node_is_an_error_until_the_next_version(opened, nodes, address):
    out = opened(Publisher, address=address)
    out.publish(state := model(mib=6))
    max(nodes, key=used_bytes).kill()
    source = opened(Subscriber, address=address)
    with pytest.raises(WeightsError, match="on no node that is up"):
        source.load_into(replica := blank(state))
    assert out.publish(step(state, 1)).number == source.load_into(replica).number == 2
    assert same(replica, state)


def test_versions_stay_when_a_node_joins(opened, nodes, address, start_node):
    out = opened(Publisher, address=address)
    out.publish(state := model(mib=6))
    larger = ",".join([address, *(start_node(memory="48MiB").address for _ in range(2))])
    source = opened(Subscriber, address=larger)
    assert same(dict(source.tensors()), state)
    assert out.publish(step(state, 1)).delta_bytes < 0.003 * 6 * MIB
    assert same(dict(source.tensors()), state)


def test_replicas_outlast_a_drain_and_then_a_crash(opened, nodes, address):
    out = opened(Publisher, address=address, replicas=2)
    out.publish(state := model(mib=6))
    first, second, third = sorted(nodes, key=used_bytes, reverse=True)
    assert run("drain", "--address", first.address).returncode == 0
    first.kill()
    tensorway.connect(address := f"{second.address},{third.address}").close()
    out.publish(step(state, 1))
    second.kill()
    assert same(dict(opened(Subscriber, address=address).tensors()), state)


def test_a_read_only_token_follows_versions_that_lie_on_another_host(opened, address, monkeypatch):
    out, state = opened(Publisher, address=address), model(mib=1)
    out.publish(state)
    monkeypatch.setenv("TENSORWAY_TOKEN", run("token", "create", "weights", "--read-only").stdout.strip())
    source, replica = opened(Subscriber, address=address), blank(state)
    source._repository.nodes = lambda: Nodes(local=["elsewhere"], remote=[])
    for number in (1, 2):
        assert source.load_into(replica).number == number
        assert same(replica, state)
        out.publish(step(state, number))


@pytest.mark.services
def test_versions_cross_a_cluster_in_etcd(opened, start_node, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        for _ in range(2):
            start_node("--cluster", etcd.address)
        out, state = opened(Publisher, address=etcd.address), model(mib=6)
        out.publish(state)
        start_node("--cluster", etcd.address)
        out.publish(step(state, 1))
        assert same(dict(opened(Subscriber, address=etcd.address).tensors()), state)


def used_bytes(node):
    with alone(node) as cache:
        return cache.stats()["used_bytes"]
