"""Several streams to a node. The tests ask for them, since within one host the default is one."""

import itertools
import socket
import threading

import pytest
from sync.hosts import Link
from sync.trees import make, noise, patch, snapshot

from support import MIB, eventually
from tensorway import UsageError
from tensorway.sync import SyncError, sync_dir
from tensorway.sync.protocol import streams
from tensorway.sync.protocol.connection import Connection, frame
from tensorway.sync.protocol.messages import Piece

SIZE = 6 * MIB + 200_001


@pytest.fixture(autouse=True)
def joined_after_the_first_piece(monkeypatch):
    """So that small files do, however the threads are scheduled."""

    def count_and_wait(self, size):
        count_bytes(self, size)
        for thread in self._threads:
            thread.join()

    count_bytes = streams.DialedStreams.count_bytes
    monkeypatch.setattr(streams, "_WORTH_BYTES", MIB)
    monkeypatch.setattr(streams.DialedStreams, "count_bytes", count_and_wait)


@pytest.fixture
def source(source):
    return make(source, {"large": noise(1, SIZE)})


class PerStream:
    """For a Link, which has a thread for each direction of each stream."""

    def __init__(self, change=lambda data, before: data):
        self.counts, self._change = {}, change

    def __call__(self, data, _=None):
        before = self.counts.get(thread := threading.current_thread(), 0)
        self.counts[thread] = before + len(data)
        return data if thread is next(iter(self.counts)) else self._change(data, before)

    def of_the_added(self):
        return list(self.counts.values())[1:]


@pytest.mark.parametrize("count", [2, 7, 32])
def test_a_push_is_spread_evenly_over_the_streams(file_node, source, target, count):
    with Link(file_node, sent := PerStream()) as link:
        report = sync_dir(source, link.at(target), streams=count, fsync=False)
    assert snapshot(target) == snapshot(source)
    assert sent.of_the_added() == [pytest.approx(SIZE / count, rel=0.01)] * count
    assert SIZE < report["wire_bytes"] < 1.01 * SIZE


def test_a_pull_is_too(file_node, source, target):
    make(source, {"large": noise(1, MIB) * 40})  # More than the sockets hold while the streams join.
    with Link(file_node, on_the_way_back=(sent := PerStream())) as link:
        sync_dir(link.at(source), target, streams=3, fsync=False)
    assert snapshot(target) == snapshot(source)
    assert [size > 2 * MIB for size in sent.of_the_added()] == [True] * 3


def test_edits_relays_and_a_carrying_caller_work_over_streams(file_node, source, tmp_path):
    targets = [tmp_path / name for name in "ab"]
    patch(source / "large", SIZE, noise(2, MIB) * 18)
    for offset, reachable in ((0, True), (MIB + 5, False)):
        patch(source / "large", offset, noise(offset, 3 * MIB))
        with Link(file_node, admits=lambda number, reachable=reachable: reachable or number != 1) as link:
            sync_dir(file_node.at(source), link.at(targets[0]), file_node.at(targets[1]), streams=3, fsync=False)
        assert [snapshot(each) for each in targets] == [snapshot(source)] * 2


@pytest.mark.parametrize("pull", [False, True])
def test_if_a_stream_cannot_join_the_sync_goes_on_over_one(file_node, source, target, pull):
    with Link(file_node, admits=lambda number: number != 2) as link:
        sync_dir(*((link.at(source), target) if pull else (source, link.at(target))), streams=3, fsync=False)
    assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda data: None, "hung up"), (lambda data: bytes(len(data)), "damaged"), (lambda data: b"", "not answered")],
    ids=["cut", "damaged", "silent"],
)
def test_a_fault_on_a_stream_leaves_the_old_file(file_node, source, target, change, words):
    make(target, {"large": "old"})
    faulty = PerStream(lambda data, before: data if before < MIB else change(data))
    with Link(file_node, faulty) as link, pytest.raises(SyncError, match=words):
        sync_dir(source, link.at(target), streams=3, fsync=False, timeout=3 if words == "not answered" else 120)
    assert (target / "large").read_text() == "old"
    eventually(lambda: not file_node.sessions())


@pytest.mark.parametrize(("size", "count"), [(1000, 4), (SIZE, None), (SIZE, 1)], ids=["small", "this host", "one"])
def test_no_stream_is_added_where_it_cannot_help(file_node, source, target, size, count):
    dialed = itertools.count()
    with Link(file_node, admits=lambda number: next(dialed) >= 0) as link:
        sync_dir(make(source, {"large": bytes(size)}), link.at(target), streams=count, fsync=False)
    assert next(dialed) == 1


@pytest.mark.parametrize("request_", [b"J", b"J" + bytes(16) + b"\0\2", b"J" + bytes(16) + b"\5\2"])
def test_a_stream_without_a_sessions_ticket_joins_nothing(request_):
    near, far = socket.socketpair()
    with near:
        near.sendall(request_)
        near.shutdown(socket.SHUT_WR)
        with far:
            assert streams.hand_over(far, 60)
        assert near.recv(1) == b""


def test_stripes_without_streams_are_an_error():
    near, far = (Connection(*[end.detach()] * 2, peer="gpu-7", timeout=60) for end in socket.socketpair())
    with near, far:
        near._write(frame(Piece(0), b"data", stripes=2), b"", read_ahead=False)
        with pytest.raises(SyncError, match="--streams 1"):
            far.receive()


@pytest.mark.parametrize("count", [0, -1, 33])
def test_a_count_out_of_range_is_refused(source, target, count):
    with pytest.raises(UsageError, match="from 1 to 32"):
        sync_dir(source, target, streams=count)
