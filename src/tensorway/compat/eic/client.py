"""`eic.Client`: each call is one call on the cache, with its result or its error turned into codes."""

import logging
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import starmap

from tensorway.cache.client.cache import Cache, encode_namespace
from tensorway.cache.client.raw_memory import at_address
from tensorway.cache.client.results import Results, Status
from tensorway.cache.client.router import own_scope
from tensorway.cache.client.routing import reach
from tensorway.compat.eic import managed
from tensorway.compat.eic.batches import IOBuffers, Value
from tensorway.compat.eic.codes import Outcome, StatusCode, summarize
from tensorway.compat.eic.flags import read_flags
from tensorway.compat.eic.log import Log
from tensorway.compat.eic.names import as_name, cache_namespace, node_address
from tensorway.compat.eic.options import (
    DelOption,
    ExistOption,
    GetOption,
    InitOption,
    KeyOption,
    MemoryInfo,
    SetOption,
    TransportType,
)
from tensorway.errors import TensorwayError, UnavailableError, UsageError
from tensorway.net.token import read_token


class Client:
    """A connection to one cache, safe across threads and fork, and closed when it is dropped.

    A fault or a value that cannot work gives a code, and its cause is logged. Only a wrong type raises.
    """

    def __init__(self) -> None:
        self._log = Log()
        self._cache_for: Callable[[str], Cache] = _not_connected
        self._disconnect: Callable[[], object] = lambda: None
        self._default_ns = ""
        self._data_ns = ""
        self._warned_of_mix = False

    def init(self, instance_id: str | int | None, endpoint: str | None, option: InitOption | None = None) -> StatusCode:
        """Connects, in place of any earlier connection. Returns 0 on success."""
        option = option or InitOption()
        instance = as_name(instance_id, field="instance_id")
        address = node_address(endpoint)
        self._cache_for = _not_connected
        self._disconnect()
        try:
            self._log = Log(option.log_dir, option.log_level)
            flags = read_flags(option.flag_file)
            for warning in flags.warnings:
                self._log.write(logging.WARNING, warning)
            # Or a name that cannot work would fail every call, after an init that succeeded.
            encode_namespace(cache_namespace(instance, flags.namespace))
            token = read_token(flags.token_file) if flags.token_file else None
            # Calls may name another `ns`, so any namespace of the instance will do.
            scope = own_scope(token)
            if scope and not any(name.startswith(cache_namespace(instance, "")) for name in scope.namespaces):
                raise scope.refusal(f"the namespace {cache_namespace(instance, flags.namespace)!r}")
            rdma = option.transport_type in (TransportType.TRANSPORT_RDMA, TransportType.TRANSPORT_GDR)
            router = reach(
                address,
                transport=flags.transport,
                timeout=flags.timeout_seconds,
                write_once=flags.write_once,
                replicas=flags.replicas,
                token=token,
                prefers_ucx=rdma,
                may_remove=True,
            )
        except TensorwayError as error:
            self._log.write(logging.ERROR, f"init failed: {error}")
            return StatusCode.FAILED
        # Not router.close, which waits for the thread that sends reports: a collection may run on that very thread.
        self._disconnect = finalizer = weakref.finalize(self, router.members.close)
        # At exit, an engine's daemon threads may still be in a call.
        finalizer.atexit = False
        self._cache_for = lru_cache(lambda ns: Cache(router, cache_namespace(instance, ns)))
        self._default_ns = self._data_ns = flags.namespace
        self._log.write(
            logging.INFO,
            f"connected to {address or 'the default address'} over {router.transport}: instance {instance!r}, "
            f"default namespace {flags.namespace!r}, timeout {flags.timeout_seconds:g} s",
        )
        return StatusCode.SUCCESS

    def mset(
        self, keys: Sequence[str], buffers: IOBuffers, option: SetOption | None = None
    ) -> tuple[StatusCode, Outcome]:
        """Stores each buffer under its key. `SUCCESS` means that every key was stored."""
        try:
            ttl = None if option is None else _ttl(option.ttl_second)
            results = self._data_cache(option).put(keys, list(starmap(at_address, buffers)), ttl=ttl)
        except TensorwayError as error:
            return self._fail("mset", keys, error)
        return summarize(self._codes("mset", keys, results))

    def mget(
        self, keys: Sequence[str], option: GetOption | None = None, buffers: IOBuffers | None = None
    ) -> tuple[StatusCode, IOBuffers | list[Value], Outcome]:
        """Fills each buffer, or allocates if there are none. `SUCCESS` means that every key was read."""
        if buffers is None:
            return self._mget_values(keys, option)
        try:
            results = self._data_cache(option).get_into(keys, list(starmap(at_address, buffers)))
        except TensorwayError as error:
            status, outcome = self._fail("mget", keys, error)
        else:
            status, outcome = summarize(self._codes("mget", keys, results))
        return status, buffers, outcome

    def mexist(self, keys: Sequence[str], option: ExistOption | None = None) -> tuple[StatusCode, Outcome]:
        """`SUCCESS` means that every key was looked up; the outcome says which are there."""
        try:
            results = self._lookup_cache("mexist", option).exists(keys)
        except TensorwayError as error:
            return self._fail("mexist", keys, error)
        return summarize(self._codes("mexist", keys, results), miss_is_success=True)

    def mdel(self, keys: Sequence[str], option: DelOption | None = None) -> tuple[StatusCode, Outcome]:
        """`SUCCESS` means that every key is gone; the outcome says which were there."""
        try:
            results = self._lookup_cache("mdel", option).delete(keys)
        except TensorwayError as error:
            return self._fail("mdel", keys, error)
        return summarize(self._codes("mdel", keys, results), miss_is_success=True)

    def register_memory(self, buffers: IOBuffers, info: MemoryInfo | None = None) -> bool:
        """Returns True: no memory needs registering."""
        # `info` is no guide to the kind of memory either: SGLang and LMCache call host memory MEMORY_CUDA.
        return True

    def allocate_managed_buffer(self, size: int) -> int:
        """Returns the address of host memory that lasts until it is freed, or 0."""
        try:
            return managed.allocate(size)
        except UsageError as error:
            self._log.failure("allocate_managed_buffer", UsageError, str(error))
            return 0

    def free_managed_buffer(self, address: int, size: int) -> None:
        """Frees the whole buffer at `address`."""
        try:
            managed.free(address)
        except UsageError as error:
            self._log.failure("free_managed_buffer", UsageError, str(error))

    def _mget_values(self, keys: Sequence[str], option: GetOption | None) -> tuple[StatusCode, list[Value], Outcome]:
        try:
            found, codes = self._get(self._data_cache(option), keys)
        except TensorwayError as error:
            found = [None] * len(keys)
            status, outcome = self._fail("mget", keys, error)
        else:
            status, outcome = summarize(codes)
        return status, [Value(data or b"") for data in found], outcome

    def _get(self, cache: Cache, keys: Sequence[str]) -> tuple[list[bytes | None], list[StatusCode]]:
        try:
            found = cache.get(keys)
        except UnavailableError:
            # That is all or nothing, but a member that is down must cost only its own keys.
            codes = self._codes("mget", keys, cache.exists(keys))
            found = [None] * len(keys)
            if held := [at for at, code in enumerate(codes) if code is StatusCode.SUCCESS]:
                for at, data in zip(held, cache.get([keys[at] for at in held]), strict=True):
                    found[at], codes[at] = data, StatusCode.KEY_NOT_EXIST if data is None else StatusCode.SUCCESS
            return found, codes
        return found, [StatusCode.KEY_NOT_EXIST if data is None else StatusCode.SUCCESS for data in found]

    def _data_cache(self, option: KeyOption | None) -> Cache:
        self._data_ns = ns = _ns(option) or self._default_ns
        return self._cache_for(ns)

    def _lookup_cache(self, call: str, option: KeyOption | None) -> Cache:
        ns = _ns(option)
        # Lookups before any mset or mget prove nothing: SGLang warms up without `ns`, and sets it later.
        if not ns and self._data_ns != self._default_ns and not self._warned_of_mix:
            self._warned_of_mix = True
            self._log.write(
                logging.WARNING,
                f"{call} was called without a namespace, so it cannot see the keys that mset and mget keep "
                f"in {self._data_ns!r}. Add --tensorway_namespace={self._data_ns} to the file that "
                "eic_flag_file names.",
            )
        return self._cache_for(ns or self._default_ns)

    def _codes(self, call: str, keys: Sequence[str], results: Results) -> list[StatusCode]:
        if results.ok:
            return [StatusCode.SUCCESS] * len(results)
        # Local names and identity, as looking up or hashing an enum member runs Python code for each key.
        ok, miss = Status.OK, Status.MISS
        success, absent, failed = StatusCode.SUCCESS, StatusCode.KEY_NOT_EXIST, StatusCode.FAILED
        codes = [success if status is ok else absent if status is miss else failed for status in results]
        if failed in codes:
            self._log_failures(call, keys, results)
        return codes

    def _log_failures(self, call: str, keys: Sequence[str], results: Results) -> None:
        statuses = list(results)
        for status in set(statuses) - {Status.OK, Status.MISS}:
            first = statuses.index(status)
            cause = _cause(status, results.sizes[first])
            count = f"{statuses.count(status)} of {len(statuses)} keys"
            self._log.failure(call, status, f"{count}, first {keys[first]!r}: {cause}")

    def _fail(self, call: str, keys: Sequence[str], error: TensorwayError) -> tuple[StatusCode, Outcome]:
        self._log.failure(call, type(error), str(error))
        return StatusCode.FAILED, Outcome([StatusCode.FAILED] * len(keys))


def _not_connected(ns: str) -> Cache:
    raise UsageError("the client is not connected. Call init first, and check that it returns 0.")


def _ns(option: KeyOption | None) -> str:
    ns = None if option is None else option.ns
    return ns if type(ns) is str else as_name(ns, field="ns")


def _ttl(seconds: float | None) -> float | None:
    if seconds is None or seconds in (-1, 0):
        return None
    if isinstance(seconds, str):
        raise TypeError(f"ttl_second is the string {seconds!r}. Pass a number; in YAML, drop the quotes.")
    if seconds < 0:
        raise UsageError(f"ttl_second is {seconds}. Pass seconds above zero, or -1 for no expiry.")
    return seconds


def _cause(status: Status, stored_bytes: int) -> str:
    if status is Status.SIZE_MISMATCH:
        return f"the stored value has {stored_bytes} bytes. Pass a buffer of exactly that size."
    if status is Status.NO_SPACE:
        return "the node has no room for the value. Raise its --memory, or the namespace's --quota if it has one."
    return "the node is unavailable. The client reconnects by itself; `tensorway doctor` checks the node."
