"""Engines and trainers often turn the garbage collector off, so no fault may leave their buffers to it."""

import asyncio
import contextlib
import errno
import gc
import socket
import weakref

import numpy as np
import pytest

import tensorway
from faults import Proxy
from support import MIB, Program, eventually, listed, reserve_port
from tensorway import Status, UnavailableError, UsageError, aio
from tensorway.cache.client import connect_lazily, streams
from tensorway.cache.client.fan_out import fan_out
from tensorway.cache.client.pool import ConnectionPool


@pytest.fixture
def transport():
    return "tcp"


def check_lets_go(call, size=8):
    """Gives `call` a new buffer. A traceback holds the variables of every caller, so it need not even be used."""

    def caller():
        buffer = np.zeros(size, np.uint8)
        call(buffer)
        return weakref.ref(buffer)

    gc.disable()
    try:
        watched = caller()
        eventually(lambda: watched() is None)
    finally:
        gc.enable()


def test_a_call_whose_streams_are_refused_keeps_no_buffer(node, connect, monkeypatch):
    def put(buffer):
        assert cache.put(["k"], [buffer]).ok

    monkeypatch.setattr(streams, "count_for", lambda fd: 4)
    with Proxy(node) as proxy:
        cache, proxy.refuses = connect(proxy), True
        check_lets_go(put, 5 * MIB)


def test_a_call_with_no_room_for_a_connection_keeps_no_buffer(cache, monkeypatch):
    def take(pool):
        raise OSError(errno.EMFILE, "Too many open files")

    def put_and_get(buffer):
        assert cache.put(["k"], [buffer]) == cache.get_into(["k"], [buffer]) == [Status.UNAVAILABLE]

    monkeypatch.setattr(ConnectionPool, "take", take)
    check_lets_go(put_and_get)


def test_connecting_past_a_dead_member_keeps_nothing_of_its_caller(start_node, connect):
    nodes = [start_node(), start_node()]
    connect(listed(nodes)).close()
    nodes[0].kill()
    check_lets_go(lambda buffer: connect(listed(nodes)))


def test_connecting_to_a_dead_node_keeps_nothing_of_its_caller(node, connect):
    def fail(buffer):
        with contextlib.suppress(UnavailableError):
            connect(node)

    node.kill()
    check_lets_go(fail)
    with contextlib.ExitStack() as stack:
        check_lets_go(lambda buffer: stack.enter_context(connect_lazily(node.address)))


def test_connecting_to_an_etcd_that_is_down_keeps_nothing_of_its_caller():
    address = f"etcd://127.0.0.1:{reserve_port()}/prod"

    def fail(buffer):
        with contextlib.suppress(UnavailableError):
            tensorway.connect(address)

    fail(None)  # An import may leave cycles.
    check_lets_go(fail)
    with contextlib.ExitStack() as stack:
        check_lets_go(lambda buffer: stack.enter_context(connect_lazily(address)))


def test_an_etcd_that_is_down_leaves_alone_the_error_that_its_caller_is_handling():
    def fail(step):
        raise KeyError

    try:
        fail(7)
    except KeyError as error:
        with pytest.raises(UnavailableError, match="Connection refused"):
            tensorway.connect(f"etcd://127.0.0.1:{reserve_port()}/prod")
        frame = error.__traceback__.tb_next.tb_frame
    assert frame.f_locals == {"step": 7}


def test_a_name_that_does_not_resolve_keeps_nothing_of_its_caller(monkeypatch):
    def look_up(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    def fail(buffer):
        with contextlib.suppress(UnavailableError):
            tensorway.connect("gone.invalid:7411", timeout=20)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    check_lets_go(fail)


def test_a_kept_fault_still_has_its_cause_and_a_bug_its_traceback(node, connect):
    node.kill()
    fault, bug = fan_out(lambda call: call(), [lambda: connect(node), lambda: 1 / 0])
    # By this, a node tells a member that has ended from one that is silent.
    assert (type(fault), type(fault.__cause__)) == (UnavailableError, ConnectionRefusedError)
    assert bug.__traceback__


def test_an_awaited_call_that_raises_keeps_no_buffer(node):
    async def fail(buffer):
        with contextlib.suppress(UnavailableError):
            await cache.get(["k"])
        with contextlib.suppress(UsageError):
            await cache.put(["k"], [buffer], ttl=-1)

    with asyncio.Runner() as runner:
        cache = runner.run(aio.connect(node.address, transport="tcp", timeout=20))
        node.kill()
        check_lets_go(lambda buffer: runner.run(fail(buffer)))
        runner.run(cache.close())


def test_a_call_that_is_cancelled_while_it_waits_its_turn_keeps_no_buffer(node, monkeypatch):
    async def cancel(buffer):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await cache.put(["k"], [buffer])

    monkeypatch.setattr(aio, "MAX_CALLS", 1)
    with asyncio.Runner() as runner:
        cache = runner.run(aio.connect(node.address, transport="tcp", timeout=60))
        node.pause()
        first = runner.get_loop().create_task(cache.exists(["k"]))
        check_lets_go(lambda buffer: runner.run(cancel(buffer)))
        node.resume()
        assert runner.get_loop().run_until_complete(first) == [Status.MISS]
        runner.run(cache.close())


def test_a_sharded_version_that_finds_no_room_keeps_no_tensor(start_node, tmp_path, one_thread):
    source = """
        import gc, weakref, torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from tensorway import weights
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{sys.argv[2]}/rendezvous", rank=0, world_size=1)
        sharded = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])

        def publish(size):
            tensor = torch.zeros(size, dtype=torch.uint8)
            try:
                out.publish({"sharded": sharded, "plain": tensor})
            except weights.WeightsError as error:
                print(error)
            return weakref.ref(tensor)

        with weights.Publisher("policy", sys.argv[1]) as out:
            publish(1)  # Torch imports more at first, and an import may leave cycles.
            gc.disable()
            print(publish(16 << 20)() is None)
        dist.destroy_process_group()
    """
    with Program(source, start_node(memory="16MiB").address, tmp_path) as program:
        assert "no room" in program.read()
        assert program.read() == "True"
