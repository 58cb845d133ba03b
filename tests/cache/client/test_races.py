"""Faults that strike between two steps of another thread's call."""

import concurrent.futures
import logging
import threading
import time

import pytest

import tensorway
from faults import Gate, Proxy
from support import eventually
from tensorway import Status
from tensorway.cache.client.node_client import NodeClient
from tensorway.cache.client.pool import dial
from tensorway.cluster.member_list import MemberList


def test_a_connection_that_was_being_dialed_during_a_reconnect_carries_no_late_put(node, monkeypatch):
    busy, dialing, late, real_dial = Gate(b"busy"), Gate(b""), Gate(b"late value"), dial
    with (
        Proxy(node) as proxy,
        tensorway.connect(proxy.address, transport="tcp", timeout=1) as cache,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):

        def slow_dial(endpoint, **terms):
            dialing(b"")
            return real_dial(endpoint, **terms | {"deadline": time.monotonic() + 20})

        monkeypatch.setattr("tensorway.cache.client.pool.dial", slow_dial)
        proxy.edit_requests = lambda chunk: late(busy(chunk))
        first = pool.submit(cache.put, ["busy"], [b""])
        assert busy.reached.wait(20)
        second = pool.submit(cache.put, ["k"], [b"late value"])
        assert dialing.reached.wait(20)
        assert first.result() == [Status.UNAVAILABLE]
        eventually(cache.stats)

        dialing.open()
        assert second.result() == [Status.UNAVAILABLE]
        assert eventually(lambda: cache.put(["k"], [b"acknowledged"]).ok)
        late.open()
        busy.open()
        # Whatever was held up has reached the node once only the latest connection is left.
        eventually(lambda: len(proxy.open_directions) == 2)

        assert cache.get(["k"]) == [b"acknowledged"]


def test_a_timeout_that_is_noted_after_the_reconnect_does_not_outlive_it(node, connect, monkeypatch):
    cache, gate, earlier = connect(node, timeout=0.5), Gate(b""), set(threading.enumerate())
    monkeypatch.setattr(logging.getLogger("tensorway.cache.client.node_client"), "warning", lambda *_: gate(b""))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        node.pause()
        timed_out = pool.submit(cache.put, ["k"], [b"v"])
        assert gate.reached.wait(20)
        node.resume()
        eventually(cache.stats)
        gate.open()
        assert timed_out.result() == [Status.UNAVAILABLE]
    eventually(lambda: not any(thread.name == "tensorway-probe" for thread in set(threading.enumerate()) - earlier))

    node.kill()
    node.start()

    assert eventually(lambda: cache.put(["k"], [b"v"]).ok)


def test_falling_back_to_tcp_after_a_restart_is_a_warning(node, caplog):
    with tensorway.connect(node.address) as cache:
        node.kill()
        node.start()
        node.hide_socket()
        assert (cache.put(["k"], [b"v"]).ok, cache.transport) == (True, "tcp")
    assert "only over TCP" in caplog.text


def test_a_member_that_leaves_in_the_middle_of_a_call_is_only_unavailable(start_node):
    leaving, staying = start_node(memory="1MiB"), start_node(memory="1MiB")
    with tensorway.connect(f"{leaving.address},{staying.address}", timeout=20) as cache:
        members = cache._router.members
        known = members.map
        number = [member.address for member in known.member_list.members].index(leaving.address)
        with members.lock:  # or the nodes would tell it better
            members.adopt(MemberList((known.member_list.members[1 - number],)))
            with pytest.raises(tensorway.UnavailableError, match="has left"):
                cache._router._on(known, number, NodeClient.ensure_connected)
