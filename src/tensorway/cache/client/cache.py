"""The cache as programs use it."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self

from tensorway import _native
from tensorway._native import Call
from tensorway.buffers import Value, adapt, is_tensor
from tensorway.cache.client.admin import clear_namespace, gather_stats
from tensorway.cache.client.results import Results, Status
from tensorway.cache.client.router import Router, leading_run
from tensorway.cache.client.routing import reach
from tensorway.cache.messages import Stats
from tensorway.errors import UnavailableError, UsageError
from tensorway.pages import Blocks, Pages
from tensorway.units import check_seconds

if TYPE_CHECKING:
    import torch

    from tensorway.cache.client.staging import Staging

Keys = Sequence[str | bytes]


def connect(
    address: str | None = None,
    *,
    namespace: str = "",
    transport: str = "auto",
    timeout: float = 2.0,
    write_once: bool = False,
    replicas: int = 1,
) -> "Cache":
    """Connects to a running node or cluster, or raises. It never starts one.

    `address` is HOST:PORT, a comma list of those, or etcd://HOST:PORT/NAME; the default is TENSORWAY_ADDRESS, then
    127.0.0.1:7411. A member's address stands for its cluster. Keys in different namespaces never meet.
    `transport` is "shm", "tcp", "ucx", or "auto", which takes shared memory where it can, else TCP.
    `timeout` is the seconds that a call may go without progress.
    `write_once` is for keys that are named by their content, and so may have copies: `replicas` of each.
    """
    encode_namespace(namespace)
    return Cache(
        reach(address, transport=transport, timeout=timeout, write_once=write_once, replicas=replicas, may_remove=True),
        namespace,
    )


def connect_lazily(
    address: str | None = None,
    *,
    namespace: str = "",
    transport: str = "auto",
    timeout: float = 2.0,
    write_once: bool = False,
    replicas: int = 1,
) -> "Cache":
    """For a program that must start without its cache: calls are UNAVAILABLE until a node, or etcd, can be reached."""
    encode_namespace(namespace)
    return Cache(
        reach(
            address,
            transport=transport,
            timeout=timeout,
            write_once=write_once,
            replicas=replicas,
            may_remove=True,
            lazily=True,
        ),
        namespace,
    )


class Cache:
    """A client, from connect(). It is safe across threads and fork, and reconnects by itself.

    A key is str or bytes. A value or buffer is anything with the buffer protocol, a torch tensor, or a list of
    those, which is one value in pieces; `pages[block_ids]` stands for a list of values. Once a call returns, nothing
    touches the caller's buffers again.
    """

    def __init__(self, router: Router, namespace: str) -> None:
        self._router = router
        self._namespace = encode_namespace(namespace)
        router.check_scope(self._namespace)

    @property
    def address(self) -> str:
        return self._router.address

    @property
    def namespace(self) -> str:
        return self._namespace.decode()

    @property
    def transport(self) -> str:
        """What carries the values: "shm", "tcp" or "ucx". In a cluster, what carries them to other hosts."""
        return self._router.transport

    def put(
        self, keys: Keys, values: Sequence[Value] | Blocks, *, ttl: float | None = None, pin: bool = False
    ) -> Results:
        """Stores each value under its key, for `ttl` seconds if given. A full cache evicts to make room.

        With `pin`, the value stays until it is deleted, replaced or expires. Past the limit on pins it is NO_SPACE.
        """
        self._router.check_scope(self._namespace, writes=True)
        seconds = 0.0 if ttl is None else check_seconds(ttl, name="ttl")
        batch, _ = self._batch(keys, values, False)
        if pin:
            batch.pin = self._router.replicas
        if batch.uses_gpu:
            _staging(batch).put(functools.partial(self._run, Call.PUT, batch, seconds))
        else:
            self._run(Call.PUT, batch, seconds)
        return Results(batch.statuses(), batch.sizes())

    def get_into(self, keys: Keys, buffers: Sequence[Value] | Blocks) -> Results:
        """Fills each buffer, which must be of its value's size. Unless the status is OK, its content is unspecified."""
        batch, copy = self._batch(keys, buffers, True)
        if batch.uses_gpu:
            _staging(batch).get(functools.partial(self._run, Call.GET, batch, 0.0))
        elif not self._router.try_get(batch):
            self._run(Call.GET, batch)
        if copy and isinstance(buffers, Blocks):
            buffers.fill_from(copy, [at for at, code in enumerate(batch.statuses()) if code == Status.OK.value])
        return Results(batch.statuses(), batch.sizes())

    def get(self, keys: Keys) -> list[bytes | None]:
        """Returns each value, or None for a miss. Raises UnavailableError if a key's node is."""
        return self._get(keys, writable=False)

    def put_tensors(self, keys: Keys, tensors: "Sequence[torch.Tensor]", *, ttl: float | None = None) -> Results:
        """Like put, but keeps each tensor's dtype and shape. Each value is a safetensors file."""
        from tensorway.cache.client.tensors import encode

        _check_order(keys, tensors)
        if is_tensor(tensors):
            raise TypeError("tensors is a list, not a Tensor. For a single one, write [it]; for its rows, list(it).")
        return self.put(keys, list(map(encode, _listed(tensors, "tensors"))), ttl=ttl)

    def get_tensors(self, keys: Keys, *, device: "str | int | torch.device" = "cpu") -> "list[torch.Tensor | None]":
        """Like get, for what put_tensors stored. Raises UsageError if a value is not a tensor."""
        from tensorway.cache.client.tensors import decode, parse_device

        keys, target = _listed(keys, "keys"), parse_device(device)
        files = zip(keys, self._get(keys, writable=True), strict=True)
        return [None if file is None else decode(key, file, target) for key, file in files]

    def exists(self, keys: Keys) -> Results:
        """OK or MISS for each key, with the values' sizes. It does not count as a use."""
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        self._run(Call.EXISTS, batch)
        return Results(batch.statuses(), batch.sizes())

    def delete(self, keys: Keys) -> Results:
        """OK for each key that was removed, and MISS for each that was not there."""
        self._router.check_scope(self._namespace, writes=True)
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        self._run(Call.DELETE, batch)
        return Results(batch.statuses(), batch.sizes())

    def match_prefix(self, keys: Keys, *, lease: float | None = None) -> int:
        """How many leading keys are present. They count as used, and are the last to be evicted for `lease` seconds."""
        seconds = 0.0 if lease is None or lease == 0 else check_seconds(lease, name="lease")
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        self._run(Call.MATCH, batch, seconds)
        return leading_run(batch)

    def clear(self) -> int:
        """Removes this namespace's keys, and returns how many. Raises UnavailableError if a node is."""
        is_write_once = self._router.is_write_once
        return clear_namespace(self._router, self._namespace, plain=not is_write_once, write_once=is_write_once)

    def stats(self) -> Stats:
        """The node's figures or the cluster's, as a dict. Raises UnavailableError if no node answers."""
        return gather_stats(self._router)

    def close(self) -> None:
        self._router.close()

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
            self._router.run(call, batch, seconds, begin, end)
        except UnavailableError:
            pass  # The keys that it touched keep the status UNAVAILABLE.

    def _get(self, keys: Keys, *, writable: bool) -> list[Value]:
        batch = _native.Batch(self._namespace, _listed(keys, "keys"))
        batch.expect_bytes(writable)
        self._router.run(Call.GET, batch)
        if Status.UNAVAILABLE.value in batch.statuses():
            raise UnavailableError(f"A value from {self.address} did not arrive whole. Try again.")
        return batch.values()

    def _batch(
        self, keys: Keys, values: Sequence[Value] | Blocks, writable: bool
    ) -> tuple[_native.Batch, Blocks | None]:
        """The batch, and the copy that it uses in place of these Blocks, if it needs one."""
        if type(keys) is not list or type(values) is not list:
            _check_order(keys, values)
            keys = _listed(keys, "keys")
            if isinstance(values, Blocks):
                batch = _native.Batch(self._namespace, keys)
                return batch, values.add_to(batch, writable=writable)
            if isinstance(values, Pages):
                raise TypeError("Pages is a whole buffer. Say which of its blocks to move, as in pages[block_ids].")
            values = _listed(values, "buffers" if writable else "values")
        return _native.Batch(self._namespace, keys, values, writable, adapt), None


def _staging(batch: _native.Batch) -> "Staging":
    from tensorway.cache.client.staging import Staging

    return Staging(batch)


def _check_order(keys: object, values: object) -> None:
    if isinstance(keys, (set, frozenset)) or isinstance(values, (dict, set, frozenset)):
        raise TypeError("Keys and values are paired by position. Pass two lists, not a set or a dict.")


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
