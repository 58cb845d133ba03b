"""Faults that strike between two steps of another thread's call."""

import concurrent.futures
import dataclasses
import logging
import time

import tensorway
from faults import Gate, Proxy
from support import eventually
from tensorway import Status
from tensorway.cache import attachment
from tensorway.cache.link import Link
from tensorway.cluster.roster import Roster


def test_a_connection_that_was_being_dialed_during_a_reconnect_carries_no_late_put(node, monkeypatch):
    busy, dialing, late, real_dial = Gate(b"busy"), Gate(b""), Gate(b"late value"), attachment.dial
    with (
        Proxy(node) as proxy,
        tensorway.connect(proxy.address, transport="tcp", timeout=1) as cache,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):

        def slow_dial(endpoint, **terms):
            dialing(b"")
            return real_dial(endpoint, **terms | {"deadline": time.monotonic() + 20})

        monkeypatch.setattr(attachment, "dial", slow_dial)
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
        time.sleep(0.3)

        assert cache.get(["k"]) == [b"acknowledged"]


def test_a_timeout_that_is_noted_after_the_reconnect_does_not_outlive_it(node, connect, monkeypatch):
    cache, gate = connect(node, timeout=0.5), Gate(b"")
    monkeypatch.setattr(logging.getLogger("tensorway.cache.link"), "warning", lambda *_: gate(b""))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        node.pause()
        timed_out = pool.submit(cache.put, ["k"], [b"v"])
        assert gate.reached.wait(20)
        node.resume()
        eventually(cache.stats)
        gate.open()
        assert timed_out.result() == [Status.UNAVAILABLE]
    time.sleep(0.3)

    node.kill()
    node.start()

    assert eventually(lambda: cache.put(["k"], [b"v"]).ok)


def test_falling_back_to_tcp_after_a_restart_is_a_warning(node, caplog):
    with tensorway.connect(node.address) as cache:
        node.kill()
        node.start()
        (node.state_dir / "node.sock").unlink()
        assert (cache.put(["k"], [b"v"]).ok, cache.transport) == (True, "tcp")
    assert "only over TCP" in caplog.text


def test_a_member_that_leaves_while_it_is_asked_for_its_roster_is_only_unavailable(start_node, monkeypatch):
    leaving, staying = start_node(memory="1MiB"), start_node(memory="1MiB")
    with tensorway.connect(f"{leaving.address},{staying.address}", timeout=20) as cache:
        cluster, ask = cache._nodes, Link.ask
        by_address = {member.address: member for member in cluster.roster.members}

        def leave_first(link, *arguments):
            if str(link.address) == staying.address:
                return None
            cluster._adopt(Roster((by_address[staying.address],)))
            return ask(link, *arguments)

        # A revision that no node serves, so the call is refused and its client asks why.
        cluster._adopt(Roster(cluster.roster.members, revision=7))
        monkeypatch.setattr(Link, "ask", leave_first)
        # It has no time left to try again.
        cluster._route = dataclasses.replace(cluster._route, timeout=0)
        assert cache.put([f"{number}" for number in range(64)], [b"v"] * 64) == [Status.UNAVAILABLE] * 64
