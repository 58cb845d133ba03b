"""A node's life in a cluster: it joins, keeps its lease, follows the roster, removes the lapsed, and leaves."""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from tensorway.cluster.address import MAX_MEMBERS, EtcdAddress, is_loopback
from tensorway.cluster.registry import Presence, Registry
from tensorway.cluster.roster import Member, Roster, random_id
from tensorway.errors import NodeError, TensorwayError
from tensorway.net.address import Address

# How long a process that can reach etcd is given to hear of a change.
SETTLE_SECONDS = 1.0
_ETCD_SECONDS = 3.0
_RETRY_SECONDS = 0.25

log = logging.getLogger(__name__)


class Holdings(Protocol):
    """What membership asks of the node's cache."""

    def terms(self) -> tuple[int, int]:
        """The node id and the revision under which its values were stored, or zeros."""

    def follow(self, node_id: int, roster: Roster, history: Sequence[Roster]) -> None:
        """Stops serving earlier revisions, and drops each key that it did not own throughout `history`."""

    def serve(self) -> None:
        """Serves the roster that it last followed."""

    def is_running(self, address: str) -> bool:
        """Whether a node answers there. Raises if it has another token."""

    def confirm(self, roster: Roster, members: Sequence[Member]) -> bool:
        """Whether each of these has stopped serving earlier revisions."""


class Membership:
    def __init__(self, cluster: EtcdAddress, address: Address, grace: float) -> None:
        """Raises if etcd cannot be used."""
        self.has_etcd = True
        self._registry = Registry(cluster, _ETCD_SECONDS)
        self._view = self._registry.read()
        self._address = address
        self._presence = Presence(random_id(), str(address), socket.gethostname())
        self._renew_seconds = min(max(grace / 4, 0.5), 5.0)
        self._lease_seconds = math.ceil(grace + self._renew_seconds)
        self._lease = ""
        self._grace = grace
        self._removes_from = 0.0  # until then, it removes no member
        self._followed: Roster | None = None
        self._is_serving = self._is_confirmed = False
        self._lapsed_since: dict[int, float] = {}
        self._busy = threading.Lock()
        self._stopped = threading.Event()

    def claim(self, holdings: Holdings, weight: int) -> None:
        """Settles on the node's id, or raises. It changes nothing."""
        view = self._view = self._registry.read()
        here = next((member.id for member in view.roster.members if member.address == str(self._address)), 0)
        self._holdings = holdings
        node_id = holdings.terms()[0] or here or random_id()
        self._member = Member(node_id, str(self._address), weight, process=self._presence.process)
        for rival in filter(None, map(view.alive.get, {self._member.id, here})):
            is_elsewhere = rival.host != self._presence.host and is_loopback(rival.address)
            if is_elsewhere or holdings.is_running(rival.address):
                raise NodeError(
                    f"This node's id is a duplicate: {rival.address} on {rival.host} is running under it in "
                    f"{self._registry.address}. Give each node an --advertise address of its own that other hosts can "
                    "reach, and a state directory and disk folder that are not copies of another node's."
                )
        if len(view.roster.members) >= MAX_MEMBERS and not view.roster.find(self._member.id):
            raise NodeError(f"{self._registry.address} has {MAX_MEMBERS:,} members, the limit. Start another cluster.")
        others = [presence for other_id, presence in view.alive.items() if other_id not in (node_id, here)]
        for other in others:
            _check_reach(self._presence, other)
        any(holdings.is_running(other.address) for other in others[:4])

    def join(self, on_ready: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        """When this returns, the node holds only what it owns. It serves its keys from `on_ready` on."""
        self._announce()
        while not self._catch_up():
            pass
        log.info("Joined %s as node %d, at %s.", self._registry.address, self._member.id, self._address)
        for work, arguments in ((self._renew, ()), (self._run, (on_ready, on_failure))):
            threading.Thread(target=work, args=arguments, name="tensorway-membership", daemon=True).start()

    def stop(self, *, leave: bool) -> None:
        """A node that does not leave stays a member until its grace is over."""
        with self._busy:
            self._stopped.set()
            if leave and self._lease:
                try:
                    self._leave(Registry(self._registry.address, _ETCD_SECONDS))
                except TensorwayError as error:
                    log.warning("This node stays a member until its grace is over. %s", error)

    def _leave(self, registry: Registry) -> None:
        self._holdings.follow(self._member.id, self._view.roster, [])
        while True:
            view = registry.read()
            if view.alive.get(self._member.id, self._presence) != self._presence:
                return
            roster = view.roster.followed_by(other for other in view.roster.members if other.id != self._member.id)
            if not view.roster.find(self._member.id) or registry.replace(view, roster):
                break
        self._holdings.follow(self._member.id, roster, [])
        if self._member.id in view.alive:
            registry.revoke(self._lease)
        log.info("Left %s.", registry.address)
        time.sleep(_RETRY_SECONDS)  # Calls that are under way learn the new roster from this node.

    def _announce(self) -> None:
        if self._view.roster.find(self._member.id) and self._member.id not in self._view.alive:
            # Its grace ended and nobody removed it, so all were down or cut off. The others may be about to return too.
            self._removes_from = time.monotonic() + self._grace
        self._lease = self._registry.announce(self._member.id, self._presence, self._lease_seconds)

    def _renew(self) -> None:
        """Goes on to the process's end, so that the grace begins after a slow stop."""
        registry, pause = Registry(self._registry.address, _ETCD_SECONDS), self._renew_seconds
        while True:
            time.sleep(pause)
            try:
                registry.renew(self._lease)
                pause = self._renew_seconds
            except TensorwayError:
                pause = _RETRY_SECONDS

    def _run(self, on_ready: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        is_ready = False
        while True:
            try:
                with self._busy:
                    if self._stopped.is_set():
                        return None
                    is_settled = self._catch_up() and self._serve() and self._remove_lapsed()
                    if self._is_serving and not is_ready:
                        is_ready = True
                        on_ready()
                if not self.has_etcd:
                    log.info("etcd is back.")
                self.has_etcd = True
                if self._lapsed_since:
                    time.sleep(_RETRY_SECONDS)
                while is_settled and not self._is_removal_due() and not self._registry.await_change(self._view):
                    pass
            except NodeError as error:
                return on_failure(error)
            except TensorwayError as error:
                if self.has_etcd:
                    log.warning("The last membership stands until etcd is back. %s", error)
                self.has_etcd = False
                time.sleep(_RETRY_SECONDS)
            except Exception as error:
                # A node that went on without this thread would serve an old revision for ever.
                return on_failure(error)

    def _catch_up(self) -> bool:
        """Follows the roster. False if this node had to add itself to it."""
        view = self._view = self._registry.read()
        me, roster = self._member, view.roster
        if roster != self._followed:
            history = self._registry.history(view, self._holdings.terms()[1])
            entries = [earlier.find(me.id) for earlier in history]
            processes = [entry.process for entry in entries if entry]
            if set(processes) - {*processes[-1:], me.process}:
                log.warning("Another process has run as this node since its values were stored, so it starts empty.")
                history, entries = [], []
            self._is_confirmed &= bool(entries) and all(entry and entry.weight == me.weight for entry in entries)
            self._holdings.follow(me.id, roster, history)
            self._followed, self._is_serving = roster, False
        presence = view.alive.get(me.id)
        if presence is None:
            log.warning("This node was out of touch with etcd for longer than --grace, and announces itself again.")
            self._announce()
        elif presence != self._presence:
            raise NodeError(
                f"This node's id is a duplicate: {presence.address} on {presence.host} has taken it over. "
                "Give each node an --advertise address, a state directory and a disk folder of its own."
            )
        if roster.find(me.id) == me:
            return True
        others = [other for other in roster.members if other.id != me.id and other.address != me.address]
        self._registry.replace(view, roster.followed_by([*others, me]))
        return False

    def _serve(self) -> bool:
        """A node that has gained keys takes no write for them while their old owners may still serve them."""
        if not self._is_confirmed:
            roster, began = self._view.roster, time.monotonic()
            if not self._holdings.confirm(roster, [other for other in roster.members if other.id != self._member.id]):
                time.sleep(max(began + SETTLE_SECONDS - time.monotonic(), 0))
            self._is_confirmed = True
        if not self._is_serving:
            self._holdings.serve()
            self._is_serving = True
        return True

    def _is_removal_due(self) -> bool:
        return bool(self._lapsed_since) or 0 < self._removes_from <= time.monotonic()

    def _remove_lapsed(self) -> bool:
        """False if the roster has changed."""
        view, now = self._view, time.monotonic()
        if now < self._removes_from:
            self._lapsed_since = {}
            return True
        self._removes_from = 0.0
        self._lapsed_since = {
            member.id: self._lapsed_since.get(member.id, now) for member in view.roster.members if member.lapsed
        }
        absent = {member.id for member in view.roster.members} - view.alive.keys() - {self._member.id}
        members = tuple(
            msgspec.structs.replace(member, lapsed=True) if member.id in absent else member
            for member in view.roster.members
            if member.id not in absent or now - self._lapsed_since.get(member.id, now) < SETTLE_SECONDS
        )
        if members == view.roster.members:
            return True
        self._registry.replace(view, view.roster.followed_by(members))
        return False


def _check_reach(mine: Presence, other: Presence) -> None:
    """On each host, clients would take their own node for a loopback member, and so read one another's old values."""
    local = [each for each in (mine, other) if is_loopback(each.address)]
    if len(local) == 1 or (local and mine.host != other.host):
        raise NodeError(
            f"This node would be {mine.address} on {mine.host}, in a cluster with {other.address} on {other.host}, but "
            f"other hosts cannot reach a loopback address. Start {'this' if local[0] is mine else 'that'} node with "
            "--listen or --advertise at an address that they can reach."
        )
