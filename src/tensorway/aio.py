"""The cache's calls for asyncio. Each runs on one of the client's threads, where native code releases the GIL."""

import asyncio
import concurrent.futures
import contextlib
import functools
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from tensorway import forks
from tensorway.cache.client import cache as blocking

__all__ = ["Cache", "connect"]

# Each call in flight holds a connection. Further calls wait their turn.
MAX_CALLS = 16

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Threads:
    """A client's own, so that a node that hangs does not hold up the loop's other work."""

    def __init__(self) -> None:
        self._is_released = False
        self.forget_parent()
        forks.track(self)

    def forget_parent(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(MAX_CALLS, "tensorway-aio")

    def release(self) -> None:
        self._is_released = True
        self._pool.shutdown(wait=False)

    async def run(self, call: Callable[[], Result]) -> Result:
        """However it ends, `call` has ended too, or will never begin."""
        if self._is_released:
            return call()  # A closed client refuses it at once.
        # A cancelled job stays in the pool's queue until a thread is free, and its buffers must not.
        waiting = [_on_these_cuda_streams(call)]
        job = self._pool.submit(lambda: waiting.pop()())
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            job.cancel()
            while not job.done():
                with contextlib.suppress(asyncio.CancelledError, Exception):
                    await asyncio.wrap_future(job)
            raise
        except GeneratorExit:
            # The coroutine is being closed, and may not await.
            if not job.cancel():
                concurrent.futures.wait([job])
            raise
        finally:
            waiting.clear()
            del job  # Its error holds this frame, and that cycle would keep the buffers until a garbage collection.


def _on_these_cuda_streams(call: Callable[[], Result]) -> Callable[[], Result]:
    """Each thread has its own device, and stream on each device. A call's copies must follow its caller's kernels."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    # Another thread may be half-way through importing it.
    if not hasattr(cuda, "current_stream") or not cuda.is_initialized():
        return call
    device = cuda.current_device()
    # All threads share the default streams, and selecting one would open a context on a GPU that may be unused.
    streams = [stream for stream in map(cuda.current_stream, range(cuda.device_count())) if stream.cuda_stream]

    def on_streams() -> Result:
        with contextlib.ExitStack() as selected:
            for stream in streams:
                selected.enter_context(cuda.device(stream.device))
                selected.enter_context(cuda.stream(stream))
            with cuda.device(device):
                return call()

    return on_streams


def _awaited(
    method: Callable[Concatenate[blocking.Cache, Arguments], Result],
) -> Callable[Concatenate["Cache", Arguments], Coroutine[Any, Any, Result]]:
    @functools.wraps(method)
    async def call(self: "Cache", /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return await self._threads.run(functools.partial(method, self._cache, *arguments, **options))

    return call


class Cache:
    """A client, from connect(), with the calls of tensorway.Cache to await.

    A call that has begun runs to its end, and cancelling it waits for that. So once a call returns or is cancelled,
    nothing touches its buffers.
    """

    def __init__(self, cache: blocking.Cache, threads: _Threads) -> None:
        self._cache = cache
        self._threads = threads

    @property
    def address(self) -> str:
        return self._cache.address

    @property
    def namespace(self) -> str:
        return self._cache.namespace

    @property
    def transport(self) -> str:
        return self._cache.transport

    put = _awaited(blocking.Cache.put)
    put_tensors = _awaited(blocking.Cache.put_tensors)
    get = _awaited(blocking.Cache.get)
    get_into = _awaited(blocking.Cache.get_into)
    get_tensors = _awaited(blocking.Cache.get_tensors)
    exists = _awaited(blocking.Cache.exists)
    delete = _awaited(blocking.Cache.delete)
    match_prefix = _awaited(blocking.Cache.match_prefix)
    clear = _awaited(blocking.Cache.clear)
    stats = _awaited(blocking.Cache.stats)

    async def close(self) -> None:
        async def close_and_release() -> None:
            await self._threads.run(self._cache.close)
            self._threads.release()

        # A task that is being cancelled still closes its client.
        await asyncio.shield(close_and_release())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return repr(self._cache).replace("tensorway.", "tensorway.aio.", 1)

    def __reduce__(self) -> str:
        return self._cache.__reduce__()


def _connecting(
    connect: Callable[Arguments, blocking.Cache],
) -> Callable[Arguments, Coroutine[Any, Any, Cache]]:
    @functools.wraps(connect)
    async def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Cache:
        threads, made = _Threads(), []
        try:
            await threads.run(lambda: made.append(connect(*arguments, **options)))
        except BaseException:
            for cache in made:
                cache.close()
            threads.release()
            raise
        return Cache(made[0], threads)

    return call


connect = _connecting(blocking.connect)
