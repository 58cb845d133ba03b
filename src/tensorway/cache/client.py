"""The cache as programs use it."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self

from tensorway import _native
from tensorway._native import Call
from tensorway.buffers import NeedsStaging, Value, adapt
from tensorway.cache.messages import Stats
from tensorway.cache.nodes import Nodes, clear_namespace, gather_stats, reach
from tensorway.cache.results import Results, Status
from tensorway.errors import UnavailableError, UsageError
from tensorway.units import check_seconds

if TYPE_CHECKING:
    from tensorway.cache.staging import Staging

Keys = Sequence[str | bytes]


def connect(
    address: str | None = None, *, namespace: str = "", transport: str = "auto", timeout: float = 2.0
) -> "Cache":
    """Connects to a running node or cluster, or raises. It never starts one.

    `address` is HOST:PORT, a comma list of those, or etcd://HOST:PORT/NAME; the default is TENSORWAY_ADDRESS, then
    127.0.0.1:7411. Keys in different namespaces never meet.
    `transport` is "shm", "tcp", "ucx", or "auto", which takes shared memory where it can, else TCP.
    `timeout` is the seconds that a call may go without progress.
    """
    encode_namespace(namespace)
    return Cache(reach(address, transport=transport, timeout=timeout), namespace)


class Cache:
    """A client, from connect(). It is safe across threads and fork, and reconnects by itself.

    A key is str or bytes. A value or buffer is anything with the buffer protocol, a torch tensor, or a list of
    those, which is one value in pieces. Once a call returns, nothing touches the caller's buffers again.
    """

    def __init__(self, nodes: Nodes, namespace: str) -> None:
        self._nodes = nodes
        self._namespace = encode_namespace(namespace)

    @property
    def address(self) -> str:
        return str(self._nodes.address)

    @property
    def namespace(self) -> str:
        return self._namespace.decode()

    @property
    def transport(self) -> str:
        """What carries the values: "shm", "tcp" or "ucx". In a cluster, what carries them to other hosts."""
        return self._nodes.transport

    def put(self, keys: Keys, values: Sequence[Value], *, ttl: float | None = None) -> Results:
        """Stores each value under its key, for `ttl` seconds if given. A full cache evicts to make room."""
        seconds = 0.0 if ttl is None else check_seconds(ttl, name="ttl")
        batch, staging = self._batch(keys, values, False)
        if staging:
            staging.put(functools.partial(self._run, Call.PUT, batch, seconds))
        else:
            self._run(Call.PUT, batch, seconds)
        return Results(batch.statuses(), batch.sizes())

    def get_into(self, keys: Keys, buffers: Sequence[Value]) -> Results:
        """Fills each buffer, which must be of its value's size. Unless the status is OK, its content is unspecified."""
        batch, staging = self._batch(keys, buffers, True)
        if staging:
            staging.get(functools.partial(self._run, Call.GET, batch, 0.0))
        elif not self._nodes.try_get(batch):
            self._run(Call.GET, batch)
        return Results(batch.statuses(), batch.sizes())

    def get(self, keys: Keys) -> list[bytes | None]:
        """Returns each value, or None for a miss. Raises UnavailableError if a key's node is."""
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        batch.expect_bytes()
        self._nodes.run(Call.GET, batch)
        if Status.UNAVAILABLE.value in batch.statuses():
            raise UnavailableError(f"A value from {self.address} did not arrive whole. Try again.")
        return batch.values()

    def exists(self, keys: Keys) -> Results:
        """OK or MISS for each key, with the values' sizes. It does not count as a use."""
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        self._run(Call.EXISTS, batch)
        return Results(batch.statuses(), batch.sizes())

    def delete(self, keys: Keys) -> Results:
        """OK for each key that was removed, and MISS for each that was not there."""
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        self._run(Call.DELETE, batch)
        return Results(batch.statuses(), batch.sizes())

    def match_prefix(self, keys: Keys, *, lease: float | None = None) -> int:
        """How many leading keys are present. They count as used, and are the last to be evicted for `lease` seconds."""
        seconds = 0.0 if lease is None or lease == 0 else check_seconds(lease, name="lease")
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        self._run(Call.MATCH, batch, seconds)
        codes = batch.statuses()
        return len(codes) - len(codes.lstrip(b"\0"))

    def clear(self) -> int:
        """Removes this namespace's keys, and returns how many. Raises UnavailableError if a node is."""
        return clear_namespace(self._nodes, self._namespace)

    def stats(self) -> Stats:
        """The node's figures or the cluster's, as a dict. Raises UnavailableError if no node answers."""
        return gather_stats(self._nodes)

    def close(self) -> None:
        self._nodes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorway.Cache {self.address} over {self.transport}, namespace {self.namespace!r}>"

    def __reduce__(self) -> str:
        raise TypeError("A client cannot be pickled. Send its address, and connect in the other process.")

    def _run(
        self, call: Call, batch: _native.Batch, seconds: float = 0.0, begin: int = 0, end: int | None = None
    ) -> None:
        try:  # noqa: SIM105, since suppress() costs a microsecond
            self._nodes.run(call, batch, seconds, begin, end)
        except UnavailableError:
            pass  # The keys that it touched keep the status UNAVAILABLE.

    def _batch(self, keys: Keys, values: Sequence[Value], writable: bool) -> "tuple[_native.Batch, Staging | None]":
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


def _listed(items: Sequence[Value], name: str) -> Sequence[Value]:
    if type(items) is list or type(items) is tuple:
        return items
    # Each of these would iterate, but not as its caller meant.
    if isinstance(items, str | bytes | bytearray | memoryview) or not isinstance(items, Iterable):
        raise TypeError(f"{name} is a list, not {type(items).__name__}. For a single one, write [it].")
    return list(items)
