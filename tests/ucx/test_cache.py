"""The faults that only the cache over UCX can have. Its contract is in tests/cache, for every transport."""

import concurrent.futures
import contextlib
import logging
import signal

import psutil
import pytest

import eic
import tensorway
from faults import Gate, Proxy
from support import KIB, MIB, Program, eventually, fill, pause, present, value
from tensorway import Status
from tensorway.cache.over_ucx import ClientEnd
from tensorway.ucx.workers import Workers

PAGE = value("page", 3 * MIB)


@pytest.fixture
def transport():
    return "ucx"


@pytest.fixture(params=["tcp", "shm"])
def node(request, start_node, monkeypatch):
    monkeypatch.setenv("UCX_TLS", request.param)
    if request.param == "shm":
        monkeypatch.delenv("UCX_NET_DEVICES")
    return start_node("--ucx", memory="32MiB")


def stats(node):
    with tensorway.connect(node.address, transport="tcp", timeout=20) as cache:
        return cache.stats()


def reserved(node):
    return stats(node)["reserved_bytes"]


def established(node):
    sockets = psutil.Process(node.process.pid).net_connections("tcp")
    return sum(each.laddr.port == node.endpoint[1] and bool(each.raddr) for each in sockets)


def test_values_do_not_cross_the_control_connection(node, connect):
    crossed = []
    with Proxy(node) as proxy:
        proxy.edit_requests = proxy.edit_replies = lambda chunk: crossed.append(len(chunk)) or chunk
        cache = connect(proxy)
        sizes = [0, 1, 4 * KIB, 2 * MIB - 1, 2 * MIB, 4 * MIB, 4 * MIB + 1, 7 * MIB]
        keys, values = list(map(str, sizes)), [value(size, size) for size in sizes]
        assert cache.put(keys, values).ok
        assert cache.get(keys[::-1] + keys) == values[::-1] + values
    assert sum(crossed) < 16 * KIB


@pytest.mark.parametrize("then", ["resumed", "killed"])
def test_a_writer_stopped_under_the_nodes_read_withholds_only_its_reservation(node, connect, then):
    source = """
        cache = tensorway.connect(sys.argv[1], transport="ucx", timeout=60)
        print(cache.put(["stalled"], [b"s" * (3 << 20)]))
    """
    cache = connect(node)
    cache.put(["stalled"], [b"old"])
    with Proxy(node) as proxy:
        proxy.edit_requests = gate = Gate(b"stalled")
        with Program(source, proxy.address) as writer:
            assert gate.reached.wait(60)
            # It fills both slots, and then sleeps until the node answers.
            eventually(lambda: psutil.Process(writer.process.pid).status() == psutil.STATUS_SLEEPING)
            pause(writer.process)
            gate.open()
            assert eventually(lambda: reserved(node) // MIB == 3)
            held = present(cache, fill(cache, "flood", 200, 256 * KIB))
            if then == "resumed":
                writer.resume()
                assert writer.read() == "Results(OK)"
        assert eventually(lambda: reserved(node) == 0)

    held = present(cache, held)
    assert len(held) >= 100
    assert cache.get(held) == [value(key, 256 * KIB) for key in held]
    assert cache.get(["stalled"]) == [b"s" * (3 * MIB) if then == "resumed" else None]


def test_a_read_that_timed_out_lands_neither_in_the_buffer_nor_in_a_later_call(node, connect, start_node):
    other = start_node("--ucx")
    with Proxy(node) as proxy:
        cache, buffer = eventually(lambda: connect(proxy, timeout=1)), bytearray(len(PAGE))
        eventually(lambda: cache.put(["page"], [PAGE]).ok)
        # The node has said where the value is, and stops before it serves the read.
        proxy.edit_replies = lambda chunk: node.pause() or chunk
        assert cache.get_into(["page"], [buffer]) == [Status.UNAVAILABLE]
        proxy.edit_replies = lambda chunk: chunk
        buffer[:] = mine = b"m" * len(buffer)

        # This connection may get the same staging memory.
        later = connect(other)
        node.resume()
        for number in range(20):
            assert later.put(["k"], [page := value(number, 3 * MIB)]).ok
            assert later.get(["k"]) == [page]
        assert eventually(lambda: cache.get(["page"])) == [PAGE]
    assert buffer == mine


def test_a_late_put_never_stores_what_its_slot_holds_by_then(node, connect):
    with Proxy(node) as proxy:
        cache, watcher = eventually(lambda: connect(proxy, timeout=1)), connect(node)
        watcher.put(["held-up"], [b"old"])
        proxy.edit_requests = gate = Gate(b"held-up")
        proxy.refuses = True
        assert cache.put(["held-up"], [PAGE]) == [Status.UNAVAILABLE]
        # Another client of this process takes over the slots; the first cannot reconnect, so nothing is fenced.
        workers = ClientEnd.shared()._workers
        eventually(lambda: sum(workers.native.stats(number)[1] for number in range(workers.count)) <= 1)
        assert connect(node).put(["other"], [value("other", 3 * MIB)]).ok
        sockets = established(node)
        gate.open()
        # The node closes the first client's connection once it has dealt with all that came on it.
        eventually(lambda: established(node) < sockets)
        assert watcher.get(["held-up"])[0] in (b"old", PAGE)


def test_a_value_replaced_under_the_read_is_read_again(node, connect):
    writer, new = connect(node), value("new", 3 * MIB)
    writer.put(["page"], [PAGE])
    with Proxy(node) as proxy, concurrent.futures.ThreadPoolExecutor() as threads:
        reader = connect(proxy)
        proxy.edit_replies = gate = Gate(b"")
        got = threads.submit(reader.get, ["page"])
        assert gate.reached.wait(60)
        fill(writer, "flood", 64, MIB)
        writer.put(["page"], [new])
        gate.open()
        assert got.result() == [new]
    # The version caught it, with no help from the checksum.
    assert writer.stats()["checksum_failures"] == 0


def test_workers_that_remember_past_clients_are_replaced_and_those_in_use_are_kept(monkeypatch):
    def ports():
        sockets = psutil.Process().net_connections("tcp")
        return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}

    def serve_until_the_address_changes():
        address = workers.receiver().address
        assert any(workers.receiver().address != address for _ in range(20_000))

    monkeypatch.setenv("UCX_TLS", "tcp")
    with contextlib.closing(Workers(1, 60)) as workers:
        lasting, first = workers.receiver(), ports()
        serve_until_the_address_changes()
        second = ports() - first
        serve_until_the_address_changes()
        assert second
        assert first <= ports()
        assert not second & ports()
        del lasting
        workers.receiver()
        assert not first <= ports()


def test_a_node_outlives_clients_killed_in_mid_transfer_and_keeps_nothing_of_them(node, connect):
    source = """
        import threading
        cache = tensorway.connect(sys.argv[1], transport="ucx", timeout=60)
        busy = threading.Barrier(3)
        def work(call):
            call()
            busy.wait()
            while True:
                call()
        for call in (lambda: cache.get(["page"] * 4), lambda: cache.put(["k"], [bytes(6 << 20)])):
            threading.Thread(target=work, args=(call,)).start()
        busy.wait()
        print("busy")
    """
    cache = connect(node)
    cache.put(["page"], [PAGE])
    before = psutil.Process(node.process.pid).num_fds()
    for _ in range(5):
        with Program(source, node.address) as client:
            assert client.read() == "busy"
    assert cache.get(["page"]) == [PAGE]
    assert eventually(lambda: reserved(node) == 0)
    # A worker that was replaced may not have been made again yet, or the other way round.
    assert eventually(lambda: psutil.Process(node.process.pid).num_fds() <= before + 2)
    node.stop()


@pytest.mark.parametrize("node", ["shm"], indirect=True)
def test_others_go_on_after_a_client_dies_halfway_through_an_answer(node, connect):
    source = """
        import mmap, resource
        from tensorway.ucx.memory import Pinned
        from tensorway.ucx.workers import Workers
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # The node is pointed at memory that cannot be read, so this process dies as it copies from there.
        os.ftruncate(file := os.memfd_create("gone"), 4096)
        pinned, rkey = Pinned([mmap.mmap(file, 0)], writable=False), Workers.rkey
        os.ftruncate(file, 0)
        Workers.rkey = lambda self, _: rkey(self, self.add_region(*pinned.spans[0], writable=False))
        tensorway.connect(sys.argv[1], transport="ucx", timeout=60)
    """
    with Program(source, node.address) as client:
        assert client.process.wait(60) == -signal.SIGBUS
    assert eventually(lambda: stats(node)["clients"] == 1)
    # Enough connections to meet each of the node's workers.
    assert all(connect(node).put(["page"], [PAGE]).ok for _ in range(4))


def test_a_node_without_ucx_or_without_a_common_lane_is_named(start_node, monkeypatch):
    plain, on_tcp = start_node(), start_node("--ucx")
    with pytest.raises(tensorway.UnavailableError, match="serve --ucx"):
        tensorway.connect(plain.address, transport="ucx")
    monkeypatch.setenv("UCX_TLS", "shm")
    source = "tensorway.connect(sys.argv[1], transport='ucx', timeout=20)"
    with Program(f"try: {source}\nexcept tensorway.UnavailableError as error: print(error)", on_tcp.address) as client:
        assert "The node has the lanes tcp/lo, and this process" in client.read()


@pytest.mark.parametrize(
    ("kind", "flags", "remote", "expected"),
    [
        ("RDMA", ["--ucx"], True, "ucx"),
        ("GDR", ["--ucx"], True, "ucx"),
        ("TCP", ["--ucx"], True, "tcp"),
        ("GDR", [], True, "tcp"),
        ("GDR", ["--ucx"], False, "shm"),
    ],
)
def test_eics_rdma_types_take_ucx_from_a_remote_node_that_offers_it(
    start_node, tmp_path, kind, flags, remote, expected
):
    node, client = start_node(*flags), eic.Client()
    if remote:
        node.hide_socket()
    option = eic.InitOption(log_dir=str(tmp_path), transport_type=eic.TransportType[f"TRANSPORT_{kind}"])
    assert client.init("test", node.address, option) == 0
    assert f"over {expected}:" in next(tmp_path.glob("*.log")).read_text()


def test_eic_falls_back_to_tcp_where_ucx_does_not_reach(start_node, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "self")
    node, client = start_node("--ucx"), eic.Client()
    monkeypatch.setenv("UCX_TLS", "tcp")
    node.hide_socket()
    assert client.init("test", node.address, eic.InitOption(log_dir=str(tmp_path))) == 0
    assert "over tcp:" in next(tmp_path.glob("*.log")).read_text()
    assert any("instead of UCX" in record.message for record in caplog.records if record.levelno == logging.WARNING)
