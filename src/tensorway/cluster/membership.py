"""A node's life in a cluster: it joins, keeps its lease, follows the member list, removes the expired, and leaves."""

import contextlib
import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from tensorway.cluster.address import MAX_MEMBERS, EtcdAddress, is_loopback
from tensorway.cluster.etcd import EtcdStoppedError
from tensorway.cluster.fencing import Answer, SelfFence
from tensorway.cluster.member_list import SETTLE_SECONDS, Member, MemberList, random_id
from tensorway.cluster.registry import Presence, Registry
from tensorway.errors import AuthenticationError, NodeError, TensorwayError
from tensorway.net.address import Address

_ETCD_SECONDS = 3.0
_RETRY_SECONDS = 0.25

log = logging.getLogger(__name__)


class Ownership(Protocol):
    """What membership asks of the node's cache."""

    def terms(self) -> tuple[int, int]:
        """The node id and the revision under which its values were stored, or zeros."""

    def follow(self, node_id: int, member_list: MemberList, history: Sequence[MemberList]) -> None:
        """Stops serving earlier revisions, and drops each key that it did not own throughout `history`."""

    def serve(self) -> None:
        """Serves the member list that it last followed."""

    def is_running(self, address: str) -> bool:
        """Whether a node answers there. Raises if it has another token."""

    def confirm(self, member_list: MemberList, members: Sequence[Member]) -> bool:
        """Whether each of these has stopped serving earlier revisions."""

    def ask_members(self) -> list[Answer]:
        """Whether each of the others knows a later member list."""

    def fence(self, is_fenced: bool) -> None:
        """While it is fenced, it serves no revision."""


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
        self._followed: MemberList | None = None
        self._is_serving = self._is_confirmed = False
        self._is_announced = False
        # Of a cluster that etcd has forgotten. They may serve its keys until they notice.
        self._former_members: Sequence[Member] = ()
        self._expired_since: dict[int, float] = {}
        self._busy = threading.Lock()
        self._stopped = threading.Event()

    def keep_place(self, node_id: int) -> None:
        """Renews the lease of the process that this one follows, so that a long start costs the member no grace.

        `node_id` is that of the stored values, or zero.
        """
        here = [member.id for member in self._view.member_list.members if member.address == str(self._address)]
        lease = next((self._view.leases[each] for each in (node_id, *here) if each in self._view.leases), "")

        def renew() -> None:
            with contextlib.closing(Registry(self._registry.address, _ETCD_SECONDS)) as registry:
                # Not at once, or a node that is refused and started again and again would be a member for ever.
                while not self._stopped.wait(2 * _RETRY_SECONDS) and not self._lease:
                    with contextlib.suppress(TensorwayError):
                        registry.renew(lease)

        if lease:
            threading.Thread(target=renew, name="tensorway-membership", daemon=True).start()

    def claim(self, ownership: Ownership, weight: int) -> None:
        """Settles on the node's id, or raises. It changes nothing."""
        view = self._view = self._registry.read()
        here = next((member.id for member in view.member_list.members if member.address == str(self._address)), 0)
        self._ownership = ownership
        self._fence = SelfFence(self._lease_seconds, ownership.ask_members, ownership.fence)
        node_id = ownership.terms()[0] or here or random_id()
        self._member = Member(node_id, str(self._address), weight, process=self._presence.process)
        for rival in filter(None, map(view.alive.get, {self._member.id, here})):
            is_elsewhere = rival.host != self._presence.host and is_loopback(rival.address)
            if is_elsewhere or ownership.is_running(rival.address):
                raise NodeError(
                    f"This node's id is a duplicate: {rival.address} on {rival.host} is running under it in "
                    f"{self._registry.address}. Give each node an --advertise address of its own that other hosts can "
                    "reach, and a state directory and disk folder that are not copies of another node's."
                )
        if len(view.member_list.members) >= MAX_MEMBERS and not view.member_list.find(self._member.id):
            raise NodeError(f"{self._registry.address} has {MAX_MEMBERS:,} members, the limit. Start another cluster.")
        others = [presence for other_id, presence in view.alive.items() if other_id not in (node_id, here)]
        for other in others:
            _check_reach(self._presence, other)
        any(ownership.is_running(other.address) for other in others[:4])

    def join(self, on_ready: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        """When this returns, the node holds only what it owns. It serves its keys from `on_ready` on."""
        self._announce()
        # At once, since it takes a while to look over millions of keys.
        threading.Thread(target=self._renew, name="tensorway-membership", daemon=True).start()
        while not self._catch_up():
            pass
        self._fence.start()
        log.info("Joined %s as node %d, at %s.", self._registry.address, self._member.id, self._address)
        threading.Thread(
            target=self._run, args=(on_ready, on_failure), name="tensorway-membership", daemon=True
        ).start()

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
        self._ownership.follow(self._member.id, self._view.member_list, [])
        while True:
            view = registry.read()
            if view.alive.get(self._member.id, self._presence) != self._presence:
                return
            member_list = view.member_list.followed_by(
                other for other in view.member_list.members if other.id != self._member.id
            )
            if not view.member_list.find(self._member.id) or registry.replace(view, member_list):
                break
        self._ownership.follow(self._member.id, member_list, [])
        if self._member.id in view.alive:
            registry.revoke(self._lease)
        log.info("Left %s.", registry.address)
        time.sleep(_RETRY_SECONDS)  # Calls that are under way learn the new member list from this node.

    def _announce(self) -> None:
        if self._view.member_list.find(self._member.id) and self._member.id not in self._view.alive:
            # Its grace ended and nobody removed it, so all were down or cut off. The others may be about to return too.
            self._removes_from = time.monotonic() + self._grace
        began = time.monotonic()
        self._lease = self._registry.announce(self._member.id, self._presence, self._lease_seconds)
        self._is_announced = True
        self._fence.confirm(began)

    def _renew(self) -> None:
        """Goes on to the process's end, so that the grace begins after a slow stop."""
        registry, pause = Registry(self._registry.address, _ETCD_SECONDS), self._renew_seconds
        while True:
            time.sleep(pause)
            try:
                began = time.monotonic()
                if registry.renew(self._lease):
                    self._fence.confirm(began)
                pause, self._fence.is_etcd_stopped = self._renew_seconds, False
            except TensorwayError as error:
                pause, self._fence.is_etcd_stopped = _RETRY_SECONDS, isinstance(error, EtcdStoppedError)

    def _run(self, on_ready: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        is_ready = False
        while True:
            try:
                with self._busy:
                    if self._stopped.is_set():
                        return None
                    is_settled = self._catch_up() and self._serve() and self._remove_expired()
                    if self._is_serving and not is_ready:
                        is_ready = True
                        on_ready()
                if not self.has_etcd:
                    log.info("etcd is back.")
                self.has_etcd, self._fence.is_locked_out = True, False
                if self._expired_since:
                    time.sleep(_RETRY_SECONDS)
                while is_settled and not self._is_removal_due() and not self._registry.await_change(self._view):
                    pass
            except NodeError as error:
                return on_failure(error)
            except TensorwayError as error:
                if isinstance(error, AuthenticationError) and not self._fence.is_locked_out:
                    self._fence.is_locked_out = True
                    log.warning("This node will refuse plain keys after --grace. %s", error)
                elif self.has_etcd:
                    log.warning("The last membership stands until etcd is back. %s", error)
                self.has_etcd = False
                time.sleep(_RETRY_SECONDS)
            except Exception as error:
                # A node that went on without this thread would serve an old revision for ever.
                return on_failure(error)

    def _catch_up(self) -> bool:
        """Follows the member list. False if this node had to change it."""
        view = self._view = self._registry.read()
        me, member_list, last = self._member, view.member_list, self._followed
        if last and last.cluster and member_list != last and not member_list.is_after(last):
            if member_list.cluster == last.cluster:
                # In the history that is left, a node that was away would find values current that have been replaced.
                log.warning("etcd has gone back to an earlier member list, so the cluster begins anew.")
                self._registry.replace(view, MemberList().followed_by([]))
                return False
            self._former_members, self._is_announced = last.members, False
        if member_list != last:
            history = self._registry.history(view, self._ownership.terms()[1])
            entries = [earlier.find(me.id) for earlier in history]
            processes = [entry.process for entry in entries if entry]
            if set(processes) - {*processes[-1:], me.process}:
                log.warning("Another process has run as this node since its values were stored, so it starts empty.")
                history, entries = [], []
            self._is_confirmed &= bool(entries) and all(entry and entry.weight == me.weight for entry in entries)
            self._ownership.follow(me.id, member_list, history)
            self._followed, self._is_serving = member_list, False
        presence = view.alive.get(me.id)
        if not self._is_announced:
            # A restored etcd may have an earlier process of this node's as alive.
            log.warning("etcd has lost this cluster's data, so this node joins again.")
            self._announce()
        elif presence is None:
            log.warning("This node was out of touch with etcd for longer than --grace, and announces itself again.")
            self._announce()
        elif presence != self._presence:
            raise NodeError(
                f"This node's id is a duplicate: {presence.address} on {presence.host} has taken it over. "
                "Give each node an --advertise address, a state directory and a disk folder of its own."
            )
        if member_list.find(me.id) == me:
            return True
        others = [other for other in member_list.members if other.id != me.id and other.address != me.address]
        self._registry.replace(view, member_list.followed_by([*others, me]))
        return False

    def _serve(self) -> bool:
        """A node that has gained keys takes no write for them while their old owners may still serve them."""
        if not self._is_confirmed:
            member_list, began = self._view.member_list, time.monotonic()
            others = {other.address: other for other in (*self._former_members, *member_list.members)}
            del others[self._member.address]
            if not self._ownership.confirm(member_list, list(others.values())):
                time.sleep(max(began + SETTLE_SECONDS - time.monotonic(), 0))
            self._is_confirmed, self._former_members = True, ()
        if not self._is_serving:
            self._ownership.serve()
            self._is_serving = True
        return True

    def _is_removal_due(self) -> bool:
        return bool(self._expired_since) or 0 < self._removes_from <= time.monotonic()

    def _remove_expired(self) -> bool:
        """False if the member list has changed."""
        view, now = self._view, time.monotonic()
        if now < self._removes_from:
            self._expired_since = {}
            return True
        self._removes_from = 0.0
        self._expired_since = {
            member.id: self._expired_since.get(member.id, now) for member in view.member_list.members if member.expired
        }
        absent = {member.id for member in view.member_list.members} - view.alive.keys() - {self._member.id}
        members = tuple(
            msgspec.structs.replace(member, expired=True) if member.id in absent else member
            for member in view.member_list.members
            if member.id not in absent or now - self._expired_since.get(member.id, now) < SETTLE_SECONDS
        )
        if members == view.member_list.members:
            return True
        self._registry.replace(view, view.member_list.followed_by(members))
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
