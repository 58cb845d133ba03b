"""The cache as programs use it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self, TypeVar

import msgspec

from tensorway import _native
from tensorway.buffers import NeedsStaging, Value, adapt
from tensorway.cache.link import Link
from tensorway.cache.messages import ClearRequest, Listed, ListRequest, Page, Stats, StatsRequest
from tensorway.cache.results import DAMAGED, Results, Status
from tensorway.errors import UnavailableError, UsageError
from tensorway.units import check_seconds

if TYPE_CHECKING:
    from tensorway.cache.staging import Staging

Keys = Sequence[str | bytes]
Reply = TypeVar("Reply")

_unless_unavailable = contextlib.suppress(UnavailableError)


def connect(
    address: str | None = None, *, namespace: str = "", transport: str = "auto", timeout: float = 2.0
) -> "Cache":
    """Connects to a running node, or raises. It never starts one.

    `address` is HOST:PORT; the default is TENSORWAY_ADDRESS, then 127.0.0.1:7411. Keys in different namespaces
    never meet. `transport` is "shm", "tcp", "ucx", or "auto", which takes shared memory where it can, else TCP.
    `timeout` is the seconds that a call may go without progress.
    """
    encode_namespace(namespace)
    return Cache(Link(address, transport=transport, timeout=timeout), namespace)


class Cache:
    """A client, from connect(). It is safe across threads and fork, and reconnects by itself.

    A key is str or bytes. A value or buffer is anything with the buffer protocol, a torch tensor, or a list of
    those, which is one value in pieces. Once a call returns, nothing touches the caller's buffers again.
    """

    def __init__(self, link: Link, namespace: str) -> None:
        self._link = link
        self._namespace = encode_namespace(namespace)

    @property
    def transport(self) -> str:
        """What carries the values: "shm", "tcp" or "ucx"."""
        return self._link.transport

    def put(self, keys: Keys, values: Sequence[Value], *, ttl: float | None = None) -> Results:
        """Stores each value under its key, for `ttl` seconds if given. A full cache evicts to make room."""
        seconds = 0.0 if ttl is None else check_seconds(ttl, name="ttl")
        batch, staging = self._batch(keys, values, writable=False)
        request = self._link.request
        with _unless_unavailable:
            if staging:
                staging.put(lambda begin, end: request(lambda node: node.put(batch, seconds, begin, end)))
            else:
                request(lambda node: node.put(batch, seconds))
        return Results(batch.statuses(), batch.sizes())

    def get_into(self, keys: Keys, buffers: Sequence[Value]) -> Results:
        """Fills each buffer, which must be of its value's size. Unless the status is OK, its content is unspecified."""
        batch, staging = self._batch(keys, buffers, writable=True)
        read = self._link.read
        with _unless_unavailable:
            if staging:
                staging.get(lambda begin, end: read(lambda reader: reader.get(batch, begin, end)))
            else:
                read(lambda reader: reader.get(batch))
        return Results(self._report_damage(batch), batch.sizes())

    def get(self, keys: Keys) -> list[bytes | None]:
        """Returns each value, or None for a miss. Raises UnavailableError if the node is."""
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        batch.expect_bytes()
        self._link.read(lambda reader: reader.get(batch))
        if Status.UNAVAILABLE.value in self._report_damage(batch):
            raise UnavailableError(f"A value from {self._link.address} did not arrive whole. Try again.")
        return batch.values()

    def exists(self, keys: Keys) -> Results:
        """OK or MISS for each key, with the values' sizes. It does not count as a use."""
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        with _unless_unavailable:
            self._link.read(lambda reader: reader.exists(batch))
        return Results(batch.statuses(), batch.sizes())

    def delete(self, keys: Keys) -> Results:
        """OK for each key that was removed, and MISS for each that was not there."""
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        with _unless_unavailable:
            self._link.request(lambda node: node.delete(batch))
        return Results(batch.statuses(), batch.sizes())

    def match_prefix(self, keys: Keys, *, lease: float | None = None) -> int:
        """How many leading keys are present. They count as used, and are the last to be evicted for `lease` seconds."""
        seconds = 0.0 if lease is None or lease == 0 else check_seconds(lease, name="lease")
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        with _unless_unavailable:
            self._link.read(lambda reader: reader.match_prefix(batch, seconds))
        codes = batch.statuses()
        return len(codes) - len(codes.lstrip(b"\0"))

    def clear(self) -> int:
        """Removes this namespace's keys, and returns how many. Raises UnavailableError if the node is."""
        removed, cursor = 0, 0
        while True:
            page = _ask(self._link, ClearRequest(cursor, self._namespace), Page)
            removed, cursor = removed + page.removed, page.cursor
            if not cursor:
                return removed

    def stats(self) -> Stats:
        """The node's figures, as a dict. Raises UnavailableError if the node is."""
        return _ask(self._link, StatsRequest(), Stats)

    def close(self) -> None:
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorway.Cache {self._link.address} over {self.transport}, namespace {self._namespace.decode()!r}>"

    def __reduce__(self) -> str:
        raise TypeError("A client cannot be pickled. Send its address, and connect in the other process.")

    def _batch(self, keys: Keys, values: Sequence[Value], *, writable: bool) -> "tuple[_native.Batch, Staging | None]":
        if type(keys) is not list or type(values) is not list:
            if isinstance(keys, set | frozenset) or isinstance(values, dict | set | frozenset):
                raise TypeError("Keys and values are paired by position. Pass two lists, not a set or a dict.")
            keys, values = _listed(keys, "keys"), _listed(values, "buffers" if writable else "values")
        try:
            return _native.Batch(self._namespace, keys, values, writable, adapt), None
        except NeedsStaging:
            from tensorway.cache import staging

        staged = staging.Staging(self._namespace, keys, values, writable, staging.Gpu())
        return staged.batch, staged

    def _report_damage(self, batch: _native.Batch) -> bytes:
        """Has the node drop the values that failed their checksums, and returns the final status codes."""
        codes = batch.statuses()
        if DAMAGED not in codes:
            return codes
        with _unless_unavailable:
            self._link.request(lambda node: node.report_damage(batch))
        return batch.statuses().replace(bytes([DAMAGED]), bytes([Status.UNAVAILABLE.value]))


def list_entries(link: Link, namespace: str | None) -> Iterator[Listed]:
    """One namespace's entries, or all. A key that is written meanwhile may be missed, or come twice."""
    encoded, cursor = None if namespace is None else encode_namespace(namespace), 0
    while True:
        page = _ask(link, ListRequest(cursor, encoded), Page)
        yield from page.listed
        if not (cursor := page.cursor):
            return


def encode_namespace(namespace: str) -> bytes:
    if not isinstance(namespace, str):
        raise TypeError(f"A namespace is a str, not {type(namespace).__name__}.")
    try:
        encoded = namespace.encode()
    except UnicodeEncodeError:
        raise UsageError(f"The namespace {namespace!r} is not valid Unicode. Choose another.") from None
    if len(encoded) > _native.MAX_NAMESPACE_BYTES:
        raise UsageError(
            f"The namespace has {len(encoded)} bytes, and the limit is {_native.MAX_NAMESPACE_BYTES}. Shorten it."
        )
    return encoded


def _ask(link: Link, request: msgspec.Struct, reply: type[Reply]) -> Reply:
    message = msgspec.msgpack.encode(request)
    return msgspec.msgpack.decode(link.request(lambda node: node.control(message)), type=reply)


def _listed(items: Sequence[Value], name: str) -> Sequence[Value]:
    if type(items) is list or type(items) is tuple:
        return items
    # Each of these would iterate, but not as its caller meant.
    if isinstance(items, str | bytes | bytearray | memoryview) or not isinstance(items, Iterable):
        raise TypeError(f"{name} is a list, not {type(items).__name__}. For a single one, write [it].")
    return list(items)
