"""Scoped tokens. The tests that send raw requests stand for a client that does not look at its own scope."""

import contextlib
import json
import os
import socket
import struct
import time
import typing

import msgspec
import pytest

import eic
import tensorway
from etcd_server import Etcd
from support import KIB, MIB, alone, eventually, fill, held_by, listed, lose_list_notes, run, value
from tensorway import AuthenticationError, _native
from tensorway.cache import messages
from tensorway.cache.server import service
from tensorway.cluster.static_list import Witness, next_history
from tensorway.net.dial import Endpoint, dial
from tensorway.net.scope import Scope, claim_of, derive
from tensorway.net.token import find_token

GET, EXISTS, MATCH, DELETE, VERIFY, PUT, RESERVE, COMMIT, CONTROL, FETCH = range(1, 11)
HEADER_BYTES = 96


def scoped(*namespaces, read_only=False):
    return derive(find_token(), Scope(namespaces, read_only).claim)


@contextlib.contextmanager
def holding(token):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORWAY_TOKEN", token)
        yield


def raw(node, token, endpoint=None):
    greeting = msgspec.msgpack.encode(messages.Greeting(os.urandom(16), 1))
    endpoint = endpoint or Endpoint(socket.AF_INET, node.endpoint)
    dialed = dial(endpoint, peer="node", token=token, greeting=greeting, deadline=time.monotonic() + 20)
    sock = socket.socket(fileno=os.dup(dialed.socket.fd))
    sock.settimeout(20)
    return sock


def frame(op, body, keys=0):
    rest = struct.pack("<IIBB2x10Q", len(body), keys, op, 1, *(0, 0, keys, 0, 10**12, 0, 0, 0, 4096, 0)) + body
    return struct.pack("<I", _native.crc32c(rest)) + rest


def about(op, *namespaces):
    """A request for the key "key" of each. A put's value is empty."""
    names = [struct.pack("<HH", len(space), 3) + space + b"key" for space in namespaces]
    sums = b"".join(struct.pack("<I", _native.crc32c(name)) for name in names)
    return frame(op, bytes(16 * len(names)) + b"".join(names), len(names)) + sums * (op == PUT)


def answer_to(node, token, request):
    heard = b""
    with raw(node, token) as sock, contextlib.suppress(ConnectionError):
        sock.sendall(request)
        sock.shutdown(socket.SHUT_WR)
        while chunk := sock.recv(MIB):
            heard += chunk
    return heard


def control_messages(namespace):
    """One of each kind that a node takes."""
    [other_list] = next_history([], [Witness(number, f"a:{number}", 1, 1, 0) for number in (1, 2)], [])
    fields = {
        "namespace": namespace,
        "cursor": 0,
        "revision": 0,
        "keys": [b"key"],
        "window": messages.Window(b"", b""),
        "cluster": 0,
        "number": 0,
        "max_wait": 0.0,
        "known": {"a:1": 5},
        "wanted": [],
        "ids": [],
        "node_id": other_list.members[0].id,
        "history": [other_list],
    }
    for kind in typing.get_args(service._Request):
        yield kind(**{name: fields[name] for name in kind.__struct_fields__ if name in fields})


@pytest.fixture
def theirs(start_node):
    """A client with the main token, of a namespace that the scoped tokens do not open."""
    node = start_node("--ucx", memory="4MiB")
    with tensorway.connect(node.address, namespace="their-name", timeout=20) as cache:
        assert cache.put(["key", "their-key"], [b"their-value"] * 2).ok
        cache.node = node
        yield cache


def state_of(cache):
    stats = cache.stats()
    recalled = cache._router.members.map.standalone.ask(messages.WeightsRequest({}, ["a:1"]), dict)
    figures = {name: stats[name] for name in ("keys", "puts", "reserved_bytes", "used_bytes", "checksum_failures")}
    return figures, "revision" in stats, recalled, cache.get(["key", "their-key"])


def test_no_request_with_another_namespaces_token_gives_or_changes_anything(theirs):
    before, token = state_of(theirs), scoped("mine")
    assert b"their-value" in answer_to(theirs.node, scoped("their-name"), about(GET, b"their-name"))
    for op in set(range(13)) - {CONTROL}:
        for namespaces in ([b"their-name"], [b"mine", b"their-name"], [b""]):
            assert answer_to(theirs.node, token, about(op, *namespaces)) == b""
    for op in (RESERVE, COMMIT):
        assert answer_to(theirs.node, token, about(op)) == b""
    for request in [*control_messages(b"their-name"), *control_messages(None)]:
        assert b"their-" not in answer_to(theirs.node, token, frame(CONTROL, msgspec.msgpack.encode(request)))
    assert state_of(theirs) == before


def test_no_request_with_a_read_only_token_changes_anything(theirs):
    before, token = state_of(theirs), scoped("their-name", read_only=True)
    answered = {op for op in set(range(13)) - {CONTROL} if answer_to(theirs.node, token, about(op, b"their-name"))}
    assert answered == {GET, EXISTS, MATCH, VERIFY, FETCH}
    for request in control_messages(b"their-name"):
        answer_to(theirs.node, token, frame(CONTROL, msgspec.msgpack.encode(request)))
    assert state_of(theirs) == before
    # Its match asked for a lease.
    fill(theirs, "flood", 128, 64 * KIB)
    assert theirs.get(["key"]) == [None]


def test_a_slow_reader_gets_none_of_the_bytes_that_take_its_values_place(start_node):
    node = start_node(memory="32MiB")
    with (
        tensorway.connect(node.address, namespace="mine", timeout=20) as mine,
        tensorway.connect(node.address, timeout=20) as other,
        raw(node, scoped("mine")) as sock,
    ):
        assert mine.put(["key"], [b"m" * 30 * MIB]).ok
        sock.sendall(about(GET, b"mine"))
        heard = sock.recv(HEADER_BYTES + 17, socket.MSG_WAITALL)
        assert other.put(["theirs"], [b"T" * 31 * MIB]).ok
        sock.shutdown(socket.SHUT_WR)
        heard += b"".join(iter(lambda: sock.recv(MIB), b""))
    assert (len(heard) > 30 * MIB, bytes(MIB) in heard, b"TTTT" in heard) == (True, True, False)


def test_a_claim_cannot_be_widened_or_left_out(theirs):
    token = scoped("mine")
    wider = token.replace(claim_of(token), Scope(("mine", "their-name"), False).claim)
    for forged in (wider, token.rpartition(".")[2], token[:-1], derive(token, claim_of(wider)), token[:24]):
        with holding(forged), pytest.raises(AuthenticationError):
            tensorway.connect(theirs.address, namespace="mine", timeout=20)


def test_a_scoped_token_works_in_its_namespaces_and_names_its_scope_elsewhere(theirs, tmp_path):
    token, address = run("token", "create", "mine", "eic//").stdout.strip(), theirs.address
    with holding(token):
        with tensorway.connect(address, namespace="mine", timeout=20) as cache:
            assert cache.put(["a", "empty"], [value(0, MIB), b""], pin=True).ok
            assert (cache.get(["a", "empty"]), cache.transport) == ([value(0, MIB), b""], "tcp")
            assert list(cache.stats()["namespaces"]) == ["mine"]
        for options in ({"namespace": "their-name"}, {"transport": "shm"}, {"transport": "ucx"}):
            with pytest.raises(AuthenticationError, match="scope is the namespaces 'eic//', 'mine'"):
                tensorway.connect(address, **{"namespace": "mine", "timeout": 20, **options})
        with pytest.raises(AuthenticationError, match="shared memory"):
            raw(theirs.node, token, Endpoint(socket.AF_UNIX, bytes(theirs.node.state_dir / "node.sock")))

        client, option, elsewhere = eic.Client(), eic.InitOption(), eic.ExistOption()
        option.transport_type, elsewhere.ns = eic.TransportType.TRANSPORT_GDR, "other"
        assert client.init(None, address, option) == 0
        assert [client.mexist(["k"], each)[0].name for each in (None, elsewhere)] == ["SUCCESS", "FAILED"]

        for command in (["status"], ["cache", "ls"], ["doctor"]):
            shown = run(*command, "--address", address)
            assert (shown.returncode, "mine" in shown.stdout, "their-" in shown.stdout) == (0, True, False)
        for command in (["sync", tmp_path, f"tw://{address}{tmp_path}/copy"], ["token", "create", "x"]):
            refused = run(*command)
            assert (refused.returncode, "scope is" in refused.stderr) == (1, True)
        assert "running a node" in run("serve", "--listen", "127.0.0.1:0", "--state-dir", tmp_path / "s").stderr
        assert json.loads(run("cache", "clear", "--all", "--json", "--address", address).stdout) == {"removed": 2}

    with holding(scoped("their-name", read_only=True)), tensorway.connect(address, namespace="their-name") as cache:
        for change in (lambda: cache.put(["key"], [b""]), lambda: cache.delete(["key"]), cache.clear):
            with pytest.raises(AuthenticationError, match="read-only"):
                change()
        assert cache.get(["key"]) == [b"their-value"]


def test_weights_and_engines_work_with_scoped_tokens(start_node):
    import torch

    from tensorway import weights
    from tensorway.engines.connection import Connection
    from tensorway.engines.options import read_options

    address = listed([start_node(memory="8MiB") for _ in range(2)])
    model, replica = {"w": torch.arange(1000.0)}, {"w": torch.zeros(1000)}
    with holding(scoped("weights")), weights.Publisher("policy", address, replicas=2) as out:
        out.publish(model)
    with holding(scoped("weights", read_only=True)), weights.Subscriber("policy", address) as source:
        source.load_into(replica)
    assert torch.equal(replica["w"], model["w"])
    options = read_options({"address": address}, engine="engine", where="the config", shared=False)
    with holding(scoped("engine")):
        with contextlib.closing(Connection(options)) as engine:
            assert eventually(lambda: engine.write(["a"], lambda _: [b"kv"]) == {0: True})
            assert engine.match_prefix(["a", "b"], lease=1) == 1
        with pytest.raises(AuthenticationError, match="scope is the namespace 'engine'"):
            weights.Subscriber("policy", address)


def test_a_node_accepts_a_second_main_token_and_the_tokens_made_from_it(start_node, monkeypatch):
    monkeypatch.setenv("TENSORWAY_SECOND_TOKEN", "the next one")
    node = start_node(memory="1MiB")
    for token in (find_token(), "the next one", derive("the next one", Scope(("",), False).claim)):
        with holding(token), tensorway.connect(node.address, timeout=20) as cache:
            assert cache.put(["k"], [b"v"]).ok
    monkeypatch.delenv("TENSORWAY_SECOND_TOKEN")
    node.stop()
    node.start()
    with holding(token), pytest.raises(AuthenticationError, match="another main token"):
        tensorway.connect(node.address, timeout=20)


def test_a_scoped_token_uses_a_static_list_but_cannot_move_other_namespaces_keys(start_node, home):
    nodes, token = [start_node("--keep-memory", memory="1MiB") for _ in range(3)], scoped("mine")
    with holding(token), tensorway.connect(listed(nodes[:2]), namespace="mine", timeout=20) as mine:
        keys = fill(mine, "k", 50, 8)
    with tensorway.connect(listed(nodes[:2]), timeout=20) as other:
        fill(other, "k", 50, 8)
    lose_list_notes(home)  # or the nodes would know their list, and the third would merely be passed over
    for node in nodes[:2]:
        node.stop()
        node.start()
    with holding(token):
        with pytest.raises(AuthenticationError, match=r"scope is the namespace 'mine'.*with the main token"):
            tensorway.connect(listed(nodes), namespace="mine", timeout=20)
        with tensorway.connect(listed(nodes[:2]), namespace="mine", timeout=20) as mine:
            assert mine.exists(keys).ok
        nodes[1].stop()
        with tensorway.connect(nodes[0].address, namespace="mine", timeout=20) as mine:
            assert set(mine.exists(keys)) == {tensorway.Status.OK, tensorway.Status.UNAVAILABLE}
    nodes[1].start()
    with tensorway.connect(listed(nodes[:2]), timeout=20) as other:
        assert other.exists(keys).ok
    with tensorway.connect(nodes[2].address, timeout=20) as third:
        assert "members" not in third.stats()


@pytest.mark.parametrize("read_only", [False, True], ids=["writes", "read-only"])
def test_a_scoped_token_adds_no_member_by_way_of_one_that_is_empty(start_node, read_only, caplog):
    nodes, token = [start_node(memory="1MiB") for _ in range(3)], scoped("mine", read_only=read_only)
    with tensorway.connect(listed(nodes[:2]), timeout=20) as other:
        keys = held_by(nodes[0], fill(other, "k", 50, 8))
    nodes[1].kill()
    nodes[1].start()
    with holding(token), tensorway.connect(listed(nodes), namespace="mine", timeout=20) as mine:
        assert [member["error"] for member in mine.stats()["members"]] == [None, None]
    assert f"{nodes[2].address} is not a member" in caplog.text

    with alone(nodes[1]) as empty:
        view = empty._router.members.map.standalone.ask(messages.ViewRequest(), messages.View)
    witnesses = [Witness(each.id, each.address, each.weight, 1, view.revision) for each in view.history[0].members]
    wider = next_history(view.history, [*witnesses, Witness(7, nodes[2].address, MIB, 1, 0)], [])
    answer_to(nodes[1], token, frame(CONTROL, msgspec.msgpack.encode(messages.AdoptRequest(view.node_id, wider))))
    with tensorway.connect(listed(nodes[:2]), timeout=20) as other:
        assert (len(other.stats()["members"]), other.exists(keys).ok) == (2, True)


@pytest.mark.parametrize("write_once", [False, True], ids=["plain", "write-once"])
def test_a_scoped_token_makes_no_list_of_a_node_that_others_use(start_node, write_once):
    nodes = [start_node(memory="1MiB") for _ in range(2)]
    with tensorway.connect(nodes[0].address, write_once=write_once, timeout=20) as other:
        keys = fill(other, "k", 50, 8)
        with holding(scoped("mine")), pytest.raises(AuthenticationError, match="scope is the namespace 'mine'"):
            tensorway.connect(listed(nodes), namespace="mine", timeout=20)
        with tensorway.connect(nodes[1].address, timeout=20) as empty:
            assert ("members" in empty.stats(), "members" in other.stats()) == (False, False)
        assert other.exists(keys).ok


def test_a_scoped_token_brings_back_a_member_that_others_have_put_write_once_keys_on(start_node, home):
    nodes = [start_node(memory="1MiB") for _ in range(2)]
    tensorway.connect(listed(nodes), timeout=20).close()
    nodes[1].kill()
    lose_list_notes(home)
    nodes[1].start()
    with tensorway.connect(nodes[1].address, write_once=True, timeout=20) as other:
        theirs = fill(other, "k", 50, 8)
    with holding(scoped("mine")), tensorway.connect(listed(nodes), namespace="mine", timeout=20) as mine:
        fill(mine, "k", 50, 8)
    assert held_by(nodes[1], theirs, write_once=True) == theirs


@pytest.mark.services
def test_a_scoped_token_needs_only_a_members_address(start_node, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        nodes = [start_node("--cluster", etcd.address, memory="1MiB") for _ in range(2)]
        with holding(scoped("mine")), tensorway.connect(nodes[0].address, namespace="mine", timeout=20) as mine:
            keys = eventually(lambda: fill(mine, "k", 50, 8))
        with tensorway.connect(etcd.address, namespace="mine", timeout=20) as cache:
            assert cache.exists(keys).ok
