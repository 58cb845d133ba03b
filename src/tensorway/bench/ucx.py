"""Times write_many between a writer and a target, which talk over a pipe or an authenticated socket."""

import collections
import contextlib
import functools
import mmap
import multiprocessing
import os
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import TypeVar

import msgspec

from tensorway import host
from tensorway.bench.cache import Shape
from tensorway.bench.figure import Figure, percentiles
from tensorway.bench.timing import fill_with_noise, time_each
from tensorway.errors import TensorwayError, UnavailableError, UsageError
from tensorway.net.acceptor import Acceptor, PendingClient
from tensorway.net.address import Address
from tensorway.net.dial import dial, resolve
from tensorway.net.token import ensure_token
from tensorway.ucx import WorkerPool
from tensorway.units import format_size

_GREETING = b"bench ucx"
_CONNECT_SECONDS = 10.0
_ANSWER_SECONDS = 120.0
_MAX_MESSAGE_BYTES = 1 << 22
_LATENCY_WRITES = 200

Message = TypeVar("Message")


class _Plan(msgspec.Struct):
    size: int
    workers: int


class _Offer(msgspec.Struct):
    refusal: str = ""
    worker: bytes = b""
    rkey: bytes = b""
    address: int = 0


class Writer:
    """Writes a working set of `size` bytes, batch after batch, into one of that size at the target."""

    def __init__(self, target: Connection, size: int, workers: int) -> None:
        self._target = target
        self._source = _working_set(size)
        self.pool = WorkerPool(workers, timeout=30)
        self.pool.register(self._source)
        _send(target, _Plan(size, workers))
        self._offer = _receive(target, _Offer)
        if self._offer.refusal:
            raise TensorwayError(f"The target failed: {self._offer.refusal}")

    def prepare(self, shape: Shape) -> None:
        """Makes new bytes, and sends them all once, which also connects."""
        fill_with_noise(self._source)
        view, self._shape = memoryview(self._source), shape
        self._used = len(view) // shape.size * shape.size
        # Last to first, since pieces that follow each other in memory would be sent as one.
        offsets = range(0, shape.size, shape.value_bytes)[::-1]
        self._batches = [
            (start, [view[start + at : start + at + shape.value_bytes] for at in offsets])
            for start in range(0, self._used, shape.size)
        ]
        for number in range(max(len(self._batches), 64)):
            self._write(number).result()

    def gb_per_second(self, seconds: float, depth: int) -> float:
        """Keeps `depth` writes in flight. The time runs until the last has arrived."""
        flying: collections.deque[Future[None]] = collections.deque()
        count, started = 0, time.perf_counter()
        while time.perf_counter() < started + seconds:
            flying.append(self._write(count := count + 1))
            if len(flying) >= depth:
                flying.popleft().result()
        for future in flying:
            future.result()
        return count * self._shape.size / (time.perf_counter() - started) / 1e9

    def latencies(self) -> list[int]:
        """In nanoseconds, with one write in flight."""
        return time_each(lambda number: self._write(number).result(), range(_LATENCY_WRITES))

    def check(self) -> None:
        _send(self._target, self._used)
        pieces = (piece for _, batch in self._batches for piece in batch)
        if _receive(self._target, int) != functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 0):
            raise TensorwayError("The target holds other bytes than were written, so the figures mean nothing.")

    def _write(self, number: int) -> Future[None]:
        start, pieces = self._batches[number % len(self._batches)]
        return self.pool.write_many("target", self._offer.worker, self._offer.rkey, self._offer.address + start, pieces)


def measure(writer: Writer, shape: Shape, *, rounds: int, seconds: float, depth: int) -> Figure:
    writer.prepare(shape)
    speeds = [writer.gb_per_second(seconds, depth) for _ in range(rounds)]
    times = writer.latencies()
    writer.check()
    return Figure(str(shape), "ucx", speeds, "write", {"lanes": writer.pool.lanes("target"), **percentiles(times)})


@contextlib.contextmanager
def local_target() -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=_be_target, args=(far,), daemon=True)
    with near:
        with far:
            process.start()
        yield near
    process.join(_CONNECT_SECONDS)


def remote_target(address: Address) -> Connection:
    deadline = time.monotonic() + _CONNECT_SECONDS
    try:
        dialed = dial(
            resolve(address, deadline)[0], peer=str(address), token=None, greeting=_GREETING, deadline=deadline
        )
    except OSError as error:
        raise UnavailableError(
            f"Cannot reach a target at {address}: {str(error.strerror or error).rstrip('.') or 'no answer'}. "
            "Start one there with 'tensorway bench ucx --listen HOST:PORT'."
        ) from None
    os.set_blocking(dialed.socket.fd, True)
    return Connection(os.dup(dialed.socket.fd))


def listen(address: Address, on_ready: Callable[[Address], None]) -> None:
    """Is the target of one writer that has the token."""
    finished, finish = os.pipe()

    def admit(guest: PendingClient) -> None:
        if guest.greeting != _GREETING:
            return guest.refuse("it is a benchmark's target, not a node.")
        guest.welcome(b"")
        guest.socket.setblocking(True)
        _be_target(Connection(guest.socket.detach()))
        os.close(finish)
        return None

    try:
        family = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise TensorwayError(f"Cannot listen on {address}: {error.strerror}. Pass another to --listen.") from None
    with listener:
        token = ensure_token()
        on_ready(address._replace(port=listener.getsockname()[1]))
        Acceptor([listener], [token], admit).run([finished])


def _be_target(writer: Connection) -> None:
    with writer, contextlib.suppress(UnavailableError, KeyboardInterrupt):
        plan = _receive(writer, _Plan, seconds=None)
        try:
            memory = _working_set(plan.size)
            pool = WorkerPool(plan.workers)
            region = pool.register(memory)
        except TensorwayError as error:
            return _send(writer, _Offer(str(error)))
        with pool:
            _send(writer, _Offer("", pool.receive_address("writer"), region.rkey, region.address))
            while True:
                used = _receive(writer, int, seconds=None)
                _send(writer, zlib.crc32(memoryview(memory)[:used]))
    return None


def _working_set(size: int) -> mmap.mmap:
    if size > host.available_memory() // 2:
        raise UsageError(f"--data is {format_size(size)}, over half of the free memory. Lower it.")
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def _send(other: Connection, message: object) -> None:
    with contextlib.suppress(OSError):  # The next receive says so.
        other.send_bytes(msgspec.msgpack.encode(message))


def _receive(other: Connection, kind: type[Message], *, seconds: float | None = _ANSWER_SECONDS) -> Message:
    with contextlib.suppress(EOFError, OSError, msgspec.DecodeError):
        if other.poll(seconds):
            return msgspec.msgpack.decode(other.recv_bytes(_MAX_MESSAGE_BYTES), type=kind)
    raise UnavailableError("The other end of the benchmark has gone, or does not answer. See its output.")
