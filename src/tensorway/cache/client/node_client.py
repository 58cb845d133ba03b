"""The client of one node: it retries what is safe to retry, and reconnects after faults, restarts and forks."""

import dataclasses
import errno
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec

from tensorway import _native, forks, host
from tensorway._native import Call
from tensorway.cache.client.kept_errors import detached
from tensorway.cache.client.pool import ClientOptions, ConnectionPool, Mapping, PooledConnection, describe
from tensorway.cache.messages import CAPABILITIES, PINS, Greeting, Offer
from tensorway.errors import TensorwayError, UnavailableError, UsageError, VersionError
from tensorway.net import handshake
from tensorway.net.address import Address
from tensorway.net.dial import Endpoint, resolve

if TYPE_CHECKING:
    from tensorway.cache.over_ucx import ClientEnd

_FIRST_PROBE_SECONDS = 0.05
_LAST_PROBE_SECONDS = 1.0

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class Checkout(NamedTuple):
    """A reader that one thread has taken from a pool."""

    reader: _native.Reader
    pool: ConnectionPool
    source: Mapping | PooledConnection  # which keeps the reader's descriptors open


class NodeClient:
    """Safe across threads and fork. It dials on first use. After connect(), every fault is an UnavailableError."""

    # Moves whenever any node goes down or comes up, so that a router need not look at each on every call.
    changes = 0

    def __init__(self, address: Address, options: ClientOptions) -> None:
        self.address = address
        # What the node last said of itself.
        self.offer: Offer | None = None
        self._options = options
        self._endpoints: list[Endpoint] = []
        self._ucx: ClientEnd | None = None
        self._closed = False
        self._start_afresh()
        self.pool = ConnectionPool(address, options, Greeting(self._client_id, 0), None)
        forks.track(self)

    def connect(self) -> None:
        try:
            self.pool = self._open_pool(look_up=True)
            NodeClient.changes += 1
        except OSError as error:
            if isinstance(error, TensorwayError):
                raise
            remedy = "Start one with 'tensorway serve'"
            if isinstance(error, TimeoutError):
                remedy = "See whether it is stopped or behind a firewall"
            raise UnavailableError(
                f"Cannot reach a Tensorway node at {self.address}: {describe(error)}. "
                f"{remedy}, or check the address (TENSORWAY_ADDRESS)."
            ) from error

    def ensure_connected(self) -> None:
        """So that `offer` is of the process that answers now."""
        self.request(lambda node: node.check_alive())

    def note_down(self, error: Exception) -> None:
        """After a failed connect(): calls fail at once until a probe finds the node."""
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
        self._note_down(self.pool, cause, math.inf if isinstance(cause, TimeoutError) else 0.0)

    @property
    def transport(self) -> str:
        return self.pool.transport

    @property
    def is_down(self) -> bool:
        """Whether it has failed, and no probe has found it back."""
        pool = self.pool
        return pool.broken and bool(pool.fault)

    def supports(self, capability: str) -> bool:
        """A node that has never answered is taken to support everything."""
        return self.offer is None or capability in self.offer.capabilities

    def lanes(self) -> list[str]:
        return self.pool.lanes()

    def run(self, call: Call, keys: _native.Keys, seconds: float = 0.0, begin: int = 0, end: int | None = None) -> None:
        """`seconds` is a put's TTL or a match's lease. Only gets and puts take a range."""
        if call is Call.PUT:
            if keys.pin:
                self.ensure_connected()
                if not self.supports(PINS):
                    raise VersionError(f"The node at {self.address} is of a release that has no pins. Upgrade it.")
            self.request(lambda node: node.put(keys, seconds, begin, end), keys)
        elif call is Call.GET:
            if self.read(lambda reader: reader.get(keys, begin, end), keys):
                self.request(lambda node: node.get(keys, begin, end))
            if keys.is_damaged():
                self.request(lambda node: node.report_damage(keys))
        elif call is Call.MATCH:
            self.read(lambda reader: reader.match_prefix(keys, seconds))
        elif call is Call.EXISTS:
            self.read(lambda reader: reader.exists(keys))
        else:
            self.request(lambda node: node.delete(keys))

    def check_out(self, call: Call) -> Checkout | None:
        """A reader for _native.scatter, if one is at hand."""
        pool = self.pool
        if (mapping := pool.mapping) and call is not Call.PUT and call is not Call.DELETE:
            return Checkout(mapping.reader, pool, mapping)
        pooled = pool.take_idle()
        return pooled and Checkout(pooled.connection, pool, pooled)

    def check_in(self, checkout: Checkout, call: Call, code: int) -> UnavailableError | None:
        """A `code` above zero is the errno of its failure. Returns an error if the call must not be repeated."""
        _, pool, source = checkout
        if not isinstance(source, PooledConnection):
            return None
        if code <= 0:
            pool.give_back(source)
            return None
        pool.abandon()
        source.close()
        is_write = call is Call.PUT or call is Call.DELETE
        try:
            self._fail(pool, OSError(code, os.strerror(code)), retry=code == errno.ESTALE or not is_write)
        except UnavailableError as error:
            return detached(error)
        return None

    def ask(self, request: msgspec.Struct, reply: Any) -> Any:
        message = msgspec.msgpack.encode(request)
        return handshake.decode(self.request(lambda node: node.control(message)), reply, peer=str(self.address))

    def read(self, call: Callable[[_native.Reader], Result], moves: _native.Keys | None = None) -> Result:
        """Runs a call that is safe to repeat: on the mapping if there is one, else on a connection."""
        first_try = True
        while True:
            pool = self.pool
            if pool.mapping is None:
                pool = self._live_pool()
            mapping = pool.mapping
            try:
                return call(mapping.reader) if mapping else self._on_connection(pool, call, moves)
            except OSError as error:
                if mapping:
                    pool.unmap()
                    # A frozen node does not hang up, so an earlier timeout no longer holds.
                    pool.down_until = 0.0
                self._fail(pool, error, retry=first_try)
            first_try = False

    def request(self, call: Callable[[_native.Connection], Result], moves: _native.Keys | None = None) -> Result:
        """Runs a call that needs the node. It is repeated only if nothing of it was sent."""
        first_try = True
        while True:
            pool = self._live_pool()
            try:
                return self._on_connection(pool, call, moves)
            except OSError as error:
                self._fail(pool, error, retry=first_try and error.errno == errno.ESTALE)
            first_try = False

    def close(self) -> None:
        self._closed = True
        self.pool.unmap()
        self._ucx = self.pool.ucx = None

    def forget_parent(self) -> None:
        self._start_afresh()
        self.pool.unmap()
        # No probe runs in the child, so a node that stayed down there would never be found back.
        self.pool.down_until, self.pool.fault = 0.0, ""

    def _start_afresh(self) -> None:
        self._client_id = os.urandom(16)
        self._epoch = 0
        self._dialing = threading.Lock()
        self._probing = threading.Lock()

    def _open_pool(self, *, look_up: bool) -> ConnectionPool:
        if self._options.transport == "ucx" or self._options.prefers_ucx:
            self._prepare_ucx()
        deadline = time.monotonic() + self._options.timeout
        if look_up or not self._endpoints:
            self._endpoints = resolve(self.address, deadline)
        self._epoch += 1
        pool = ConnectionPool(
            self.address, self._options, Greeting(self._client_id, self._epoch, CAPABILITIES), self._ucx
        )
        try:
            pool.open(self._endpoints, deadline)
        finally:
            self.offer = pool.offer or self.offer
        self._ucx = pool.ucx
        _native.set_copy_threads(host.copy_threads())
        return pool

    def _prepare_ucx(self) -> None:
        from tensorway.cache.over_ucx import ClientEnd
        from tensorway.ucx.workers import is_inherited

        if is_inherited():
            log.warning("UCX does not work in a forked process, so this one uses shared memory or TCP.")
            self._options, self._ucx = dataclasses.replace(self._options, transport="auto", prefers_ucx=False), None
        elif self._options.transport == "ucx":
            # Before the deadline starts, since opening RDMA devices can take seconds.
            self._ucx = self._ucx or ClientEnd.shared()

    def _on_connection(
        self, pool: ConnectionPool, call: Callable[[_native.Connection], Result], moves: _native.Keys | None = None
    ) -> Result:
        try:
            pooled = pool.take()
        except TimeoutError:
            raise
        except (OSError, TensorwayError) as error:
            # With no room for one more connection, those that other threads have are still good.
            if isinstance(error, UnavailableError) or getattr(error, "errno", 0) in (errno.EMFILE, errno.ENFILE):
                raise self._unavailable(describe(error)) from None
            raise OSError(errno.ESTALE, describe(error)) from None
        try:
            if pooled.streams and moves is not None:
                pooled.streams.open_for(moves, pool.dial_stream)
            result = call(pooled.connection)
        except _native.Moved:
            pool.give_back(pooled)
            raise
        except BaseException:
            # Even after Ctrl-C: what was sent may still arrive, and only a new epoch fences it off.
            pool.abandon()
            pooled.close()
            raise
        pool.give_back(pooled)
        return result

    def _fail(self, pool: ConnectionPool, error: OSError, *, retry: bool) -> None:
        if isinstance(error, UnavailableError):
            raise detached(error)
        pool.abandon()
        if isinstance(error, TimeoutError):
            self._note_down(pool, error, math.inf)
        if isinstance(error, TimeoutError) or not retry:
            raise self._unavailable(describe(error)) from None

    def _live_pool(self) -> ConnectionPool:
        pool = self.pool
        if not pool.broken:
            return pool
        if self._closed:
            raise UsageError("This client is closed. Make another with tensorway.connect().")
        if time.monotonic() >= pool.down_until:
            self._reconnect(probing=False)
        pool = self.pool
        if pool.broken:
            raise self._unavailable(pool.fault or "the connection was lost")
        return pool

    def _reconnect(self, *, probing: bool) -> None:
        if not self._dialing.acquire(timeout=self._options.timeout):
            return
        old, started = self.pool, time.monotonic()
        try:
            if not old.broken or (started < old.down_until and not probing):
                return
            self.pool = new = self._open_pool(look_up=probing)
            NodeClient.changes += 1
            if self._closed:
                self.close()
            elif old.transport != new.transport == "tcp":
                log.warning(
                    "The Tensorway node at %s is back, but only over TCP. See 'tensorway doctor'.", self.address
                )
            elif old.fault:
                log.info("The Tensorway node at %s is back.", self.address)
        except (OSError, TensorwayError) as error:
            # Callers may spend a twentieth of their time on a node that refuses. On one host that is so little
            # that the first call after a restart succeeds.
            now = time.monotonic()
            pause = math.inf if isinstance(error, TimeoutError) else min(20 * (now - started), 60.0)
            self._note_down(old, error, now + pause)
        finally:
            self._dialing.release()

    def _note_down(self, pool: ConnectionPool, error: Exception, until: float) -> None:
        """The fault stays with the pool, so one that is noted late cannot outlive the outage."""
        is_news = not pool.fault
        pool.down_until, pool.fault = until, describe(error)
        NodeClient.changes += 1
        if self._probing.acquire(blocking=False):
            threading.Thread(target=_probe, args=(weakref.ref(self),), name="tensorway-probe", daemon=True).start()
        if is_news:
            log.warning("%s", self._unavailable(pool.fault))

    def _probe_once(self) -> bool:
        """Returns whether the probe must go on."""
        if not self._closed:
            self._reconnect(probing=True)
        self._probing.release()
        # Released first, so that a fault which comes now is seen either here or by a new probe.
        return self.pool.broken and not self._closed and self._probing.acquire(blocking=False)

    def _unavailable(self, cause: str) -> UnavailableError:
        return UnavailableError(
            f"The Tensorway node at {self.address} is unavailable: {cause.rstrip('.')}. "
            "The client reconnects by itself once it is back."
        )


def _probe(reference: weakref.ref[NodeClient]) -> None:
    """Holds its client only while it dials, so that one which is dropped unclosed is still collected."""
    pause = _FIRST_PROBE_SECONDS
    while True:
        time.sleep(pause)
        node = reference()
        if node is None or not node._probe_once():
            return
        del node
        pause = min(2 * pause, _LAST_PROBE_SECONDS)
