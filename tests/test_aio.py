import asyncio
import inspect
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

import tensorway
from support import MIB, Program, eventually, value
from tensorway import Status, aio


def connect(node, transport="tcp"):
    return tensorway.aio.connect(node.address, transport=transport, timeout=60)


async def until_the_node_has_requests(node, count):
    """A paused node leaves each request unread in its socket."""

    def unread():
        port = f":{node.endpoint[1]:04X}"
        with open("/proc/net/tcp") as table:  # noqa: PTH123
            rows = [line.split() for line in table]
        return sum(row[1].endswith(port) and not row[4].endswith(":00000000") for row in rows)

    await asyncio.to_thread(eventually, lambda: unread() >= count)


def test_it_has_every_call_of_the_blocking_client():
    calls = {name: call for name, call in vars(tensorway.Cache).items() if callable(call) and name[0] != "_"}
    for name, call in calls.items():
        assert inspect.iscoroutinefunction(getattr(aio.Cache, name)), name
        assert inspect.signature(getattr(aio.Cache, name)).parameters == inspect.signature(call).parameters
    assert {name for name in dir(tensorway.Cache) if name[0] != "_"} <= set(dir(aio.Cache))


def test_the_calls_give_what_the_blocking_ones_do(node, transport):
    async def main():
        async with await connect(node, transport) as cache:
            assert (cache.address, cache.namespace, cache.transport) == (node.address, "", transport)
            keys = [f"key{number}" for number in range(100)]
            assert all(each.ok for each in await asyncio.gather(*(cache.put([key], [value(key, 99)]) for key in keys)))
            memory = np.zeros((100, 99), "u1")
            assert (await cache.get_into(keys, tensorway.Pages([memory])[:])).ok
            assert list(map(bytes, memory)) == await cache.get(keys) == [value(key, 99) for key in keys]
            assert await cache.delete(keys[9:10]) == [Status.OK]
            assert await cache.exists(keys[8:10]) == [Status.OK, Status.MISS]
            assert await cache.match_prefix(keys, lease=1) == 9
            await cache.put_tensors(["tensor"], [torch.ones(2, 3)], ttl=3600)
            assert torch.equal(*await cache.get_tensors(["tensor"]), torch.ones(2, 3))
            assert (await cache.stats())["keys"] == await cache.clear() == 100
            with pytest.raises(TypeError, match="For a single one"):
                await cache.get("key")
        with pytest.raises(tensorway.UsageError, match="closed"):
            await cache.get(keys)

    asyncio.run(main())
    eventually(lambda: not [each for each in threading.enumerate() if each.name.startswith("tensorway-aio")])


def test_a_cancelled_call_has_finished_with_its_buffers_and_never_blocks_the_loop(node):
    async def main():
        async with await connect(node) as cache:
            await cache.put(["k"], [b"\1" * MIB])
            node.pause()
            buffer = bytearray(MIB)
            call = asyncio.create_task(cache.get_into(["k"], [buffer]))
            await until_the_node_has_requests(node, 1)
            for _ in range(5):
                call.cancel()
                await asyncio.sleep(0)
            assert not call.done()
            node.resume()
            with pytest.raises(asyncio.CancelledError):
                await call
            assert buffer == b"\1" * MIB
            buffer.clear()  # which a buffer that was still in use would refuse
            assert (await cache.exists(["k"])).ok

    asyncio.run(main())


def test_a_call_that_is_cancelled_while_it_waits_its_turn_never_runs(node, monkeypatch):
    monkeypatch.setattr(aio, "MAX_CALLS", 1)

    async def main():
        async with await connect(node) as cache:
            await cache.exists(["first"])
            node.pause()
            first, second = (asyncio.create_task(cache.put([key], [b"v"])) for key in ("first", "second"))
            await until_the_node_has_requests(node, 1)
            second.cancel()
            with pytest.raises(asyncio.CancelledError):
                await second
            node.resume()
            await first
            assert await cache.get(["first", "second"]) == [b"v", None]

    asyncio.run(main())


def test_a_connect_that_fails_or_is_cancelled_leaves_no_connection(node):
    async def main():
        node.pause()
        connecting = asyncio.create_task(connect(node))
        await until_the_node_has_requests(node, 1)
        connecting.cancel()
        node.resume()
        with pytest.raises(asyncio.CancelledError):
            await connecting
        assert node.endpoint not in [each.raddr for each in psutil.Process().net_connections()]
        node.kill()
        with pytest.raises(tensorway.UnavailableError, match="Cannot reach"):
            await connect(node)

    asyncio.run(main())


def test_a_call_runs_on_its_callers_cuda_device_and_streams(monkeypatch):
    defaults = [SimpleNamespace(device=number, cuda_stream=0) for number in range(4)]
    used = set()

    class Cuda(threading.local):
        def __init__(self):
            self.selected, self.streams = 0, defaults.copy()

        def is_initialized(self):
            return True

        def device_count(self):
            return len(defaults)

        def current_device(self):
            return self.selected

        def current_stream(self, device):
            return self.streams[device]

        def device(self, number):
            used.add(number)
            return mock.patch.object(self, "selected", number)

        def stream(self, new):
            return mock.patch.object(
                self, "streams", [new if old.device == new.device else old for old in self.streams]
            )

    def state():
        return cuda.selected, [stream.cuda_stream for stream in cuda.streams]

    monkeypatch.setattr(torch, "cuda", cuda := Cuda())
    with cuda.stream(SimpleNamespace(device=3, cuda_stream=7)), cuda.device(2):
        assert asyncio.run(aio._Threads().run(state)) == (2, [0, 0, 0, 7])
    assert used == {2, 3}


def test_a_client_works_in_a_forked_child_and_brings_no_torch(node):
    source = """
        import asyncio
        cache = asyncio.run(tensorway.aio.connect(sys.argv[1], timeout=60))
        asyncio.run(cache.put(["k"], [b"v"]))
        if os.fork() == 0:
            print(asyncio.run(cache.get(["k"])), {"torch", "numpy"} & set(sys.modules))
            os._exit(0)
        os.wait()
    """
    with Program(source, node.address) as program:
        assert program.read() == "[b'v'] set()"
