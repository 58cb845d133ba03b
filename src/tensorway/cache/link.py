"""A client's lasting tie to one node, through faults, restarts and forks."""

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
from tensorway.cache.attachment import Attachment, Channel, Mapping, Route, describe
from tensorway.cache.messages import Greeting, Offer
from tensorway.errors import TensorwayError, UnavailableError, UsageError
from tensorway.net import handshake
from tensorway.net.address import Address
from tensorway.net.dial import Endpoint, resolve

if TYPE_CHECKING:
    from tensorway.cache.over_ucx import ClientEnd

# More threads than this gain little, since a copy is bound by memory.
MAX_COPY_THREADS = 8
_FIRST_PROBE_SECONDS = 0.05
_LAST_PROBE_SECONDS = 1.0

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class Loan(NamedTuple):
    reader: _native.Reader
    attachment: Attachment
    source: Mapping | Channel  # which keeps the reader's descriptors open


class Link:
    """Safe across threads and fork. It dials on first use. After connect(), every fault is an UnavailableError."""

    # Moves whenever any link has a new offer, so that a cluster need not look at each on every call.
    dials = 0

    def __init__(self, address: Address, route: Route) -> None:
        self.address = address
        # What the node last said of itself.
        self.offer: Offer | None = None
        self._route = route
        self._endpoints: list[Endpoint] = []
        self._ucx: ClientEnd | None = None
        self._closed = False
        self._start_afresh()
        self._attachment = Attachment(address, route, Greeting(self._client_id, 0), None)
        forks.track(self)

    def connect(self) -> None:
        try:
            self._attachment = self._attach(look_up=True)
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

    def note_down(self, error: Exception) -> None:
        """After a failed connect(): calls fail at once until a probe finds the node."""
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
        self._note_down(self._attachment, cause, math.inf if isinstance(cause, TimeoutError) else 0.0)

    @property
    def transport(self) -> str:
        return self._attachment.transport

    def lanes(self) -> list[str]:
        return self._attachment.lanes()

    def run(self, call: Call, keys: _native.Keys, seconds: float = 0.0, begin: int = 0, end: int | None = None) -> None:
        """`seconds` is a put's TTL or a match's lease. Only gets and puts take a range."""
        if call is Call.PUT:
            self.request(lambda node: node.put(keys, seconds, begin, end))
        elif call is Call.GET:
            if self.read(lambda reader: reader.get(keys, begin, end)):
                self.request(lambda node: node.get(keys, begin, end))
            if keys.is_damaged():
                self.request(lambda node: node.report_damage(keys))
        elif call is Call.MATCH:
            self.read(lambda reader: reader.match_prefix(keys, seconds))
        elif call is Call.EXISTS:
            self.read(lambda reader: reader.exists(keys))
        else:
            self.request(lambda node: node.delete(keys))

    def lend(self, call: Call) -> Loan | None:
        """A reader for _native.call_together, if one is at hand."""
        attachment = self._attachment
        if (mapping := attachment.mapping) and call is not Call.PUT and call is not Call.DELETE:
            return Loan(mapping.reader, attachment, mapping)
        channel = None if attachment.transport == "ucx" else attachment.take_idle()
        return channel and Loan(channel.connection, attachment, channel)

    def take_back(self, loan: Loan, call: Call, code: int) -> UnavailableError | None:
        """A `code` above zero is the errno of its failure. Returns an error if the call must not be repeated."""
        _, attachment, source = loan
        if not isinstance(source, Channel):
            return None
        if code <= 0:
            attachment.give_back(source)
            return None
        attachment.abandon()
        source.close()
        is_write = call is Call.PUT or call is Call.DELETE
        try:
            self._fail(attachment, OSError(code, os.strerror(code)), retry=code == errno.ESTALE or not is_write)
        except UnavailableError as error:
            return error
        return None

    def try_get(self, batch: _native.Batch) -> bool:
        """The short path of the commonest call. If it returns False, run() does what is left."""
        mapping = self._attachment.mapping
        return mapping is not None and mapping.reader.try_get(batch)

    def ask(self, request: msgspec.Struct, reply: Any) -> Any:
        message = msgspec.msgpack.encode(request)
        return handshake.decode(self.request(lambda node: node.control(message)), reply, peer=str(self.address))

    def read(self, call: Callable[[_native.Reader], Result]) -> Result:
        """Runs a call that is safe to repeat: on the mapping if there is one, else on a connection."""
        first_try = True
        while True:
            attachment = self._attachment
            if attachment.mapping is None:
                attachment = self._live_attachment()
            mapping = attachment.mapping
            try:
                return call(mapping.reader) if mapping else self._on_channel(attachment, call)
            except OSError as error:
                if mapping:
                    attachment.unmap()
                    # A frozen node does not hang up, so an earlier timeout no longer holds.
                    attachment.down_until = 0.0
                self._fail(attachment, error, retry=first_try)
            first_try = False

    def request(self, call: Callable[[_native.Connection], Result]) -> Result:
        """Runs a call that needs the node. It is repeated only if nothing of it was sent."""
        first_try = True
        while True:
            attachment = self._live_attachment()
            try:
                return self._on_channel(attachment, call)
            except OSError as error:
                self._fail(attachment, error, retry=first_try and error.errno == errno.ESTALE)
            first_try = False

    def close(self) -> None:
        self._closed = True
        self._attachment.unmap()
        self._ucx = self._attachment.ucx = None

    def forget_parent(self) -> None:
        self._start_afresh()
        self._attachment.unmap()
        self._attachment.down_until = 0.0

    def _start_afresh(self) -> None:
        self._client_id = os.urandom(16)
        self._epoch = 0
        self._dialing = threading.Lock()
        self._probing = threading.Lock()

    def _attach(self, *, look_up: bool) -> Attachment:
        if self._route.transport == "ucx" or self._route.prefers_ucx:
            self._prepare_ucx()
        deadline = time.monotonic() + self._route.timeout
        if look_up or not self._endpoints:
            self._endpoints = resolve(self.address, deadline)
        self._epoch += 1
        attachment = Attachment(self.address, self._route, Greeting(self._client_id, self._epoch), self._ucx)
        try:
            attachment.open(self._endpoints, deadline)
        finally:
            self.offer = attachment.offer or self.offer
            Link.dials += 1
        self._ucx = attachment.ucx
        _native.set_copy_threads(min(host.cpu_allowance(), MAX_COPY_THREADS))
        return attachment

    def _prepare_ucx(self) -> None:
        from tensorway.cache.over_ucx import ClientEnd
        from tensorway.ucx.workers import is_inherited

        if is_inherited():
            log.warning("UCX does not work in a forked process, so this one uses shared memory or TCP.")
            self._route, self._ucx = dataclasses.replace(self._route, transport="auto", prefers_ucx=False), None
        elif self._route.transport == "ucx":
            # Before the deadline starts, since opening RDMA devices can take seconds.
            self._ucx = self._ucx or ClientEnd.shared()

    def _on_channel(self, attachment: Attachment, call: Callable[[_native.Connection], Result]) -> Result:
        try:
            channel = attachment.take()
        except TimeoutError:
            raise
        except (OSError, TensorwayError) as error:
            # With no room for one more connection, those that other threads have are still good.
            if isinstance(error, UnavailableError) or getattr(error, "errno", 0) in (errno.EMFILE, errno.ENFILE):
                raise self._unavailable(describe(error)) from None
            raise OSError(errno.ESTALE, describe(error)) from None
        try:
            result = call(channel.connection)
        except _native.Moved:
            attachment.give_back(channel)
            raise
        except BaseException:
            # Even after Ctrl-C: what was sent may still arrive, and only a new epoch fences it off.
            attachment.abandon()
            channel.close()
            raise
        attachment.give_back(channel)
        return result

    def _fail(self, attachment: Attachment, error: OSError, *, retry: bool) -> None:
        if isinstance(error, UnavailableError):
            raise error
        attachment.abandon()
        if isinstance(error, TimeoutError):
            self._note_down(attachment, error, math.inf)
        if isinstance(error, TimeoutError) or not retry:
            raise self._unavailable(describe(error)) from None

    def _live_attachment(self) -> Attachment:
        attachment = self._attachment
        if not attachment.broken:
            return attachment
        if self._closed:
            raise UsageError("This client is closed. Make another with tensorway.connect().")
        if time.monotonic() >= attachment.down_until:
            self._reattach(probing=False)
        attachment = self._attachment
        if attachment.broken:
            raise self._unavailable(attachment.fault or "the connection was lost")
        return attachment

    def _reattach(self, *, probing: bool) -> None:
        if not self._dialing.acquire(timeout=self._route.timeout):
            return
        old, started = self._attachment, time.monotonic()
        try:
            if not old.broken or (started < old.down_until and not probing):
                return
            self._attachment = new = self._attach(look_up=probing)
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

    def _note_down(self, attachment: Attachment, error: Exception, until: float) -> None:
        """The verdict stays with the attachment, so one that comes late cannot outlive the outage."""
        is_news = not attachment.fault
        attachment.down_until, attachment.fault = until, describe(error)
        if self._probing.acquire(blocking=False):
            threading.Thread(target=_probe, args=(weakref.ref(self),), name="tensorway-probe", daemon=True).start()
        if is_news:
            log.warning("%s", self._unavailable(attachment.fault))

    def _probe_once(self) -> bool:
        """Returns whether the probe must go on."""
        if not self._closed:
            self._reattach(probing=True)
        self._probing.release()
        # Released first, so that a fault which comes now is seen either here or by a new probe.
        return self._attachment.broken and not self._closed and self._probing.acquire(blocking=False)

    def _unavailable(self, cause: str) -> UnavailableError:
        return UnavailableError(
            f"The Tensorway node at {self.address} is unavailable: {cause.rstrip('.')}. "
            "The client reconnects by itself once it is back."
        )


def _probe(reference: weakref.ref[Link]) -> None:
    """Holds its link only while it dials, so that one which is dropped unclosed is still collected."""
    pause = _FIRST_PROBE_SECONDS
    while True:
        time.sleep(pause)
        link = reference()
        if link is None or not link._probe_once():
            return
        del link
        pause = min(2 * pause, _LAST_PROBE_SECONDS)
