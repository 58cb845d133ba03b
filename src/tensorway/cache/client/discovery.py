"""How a client learns its cluster's members, and hears of changes: from etcd, or from the nodes themselves."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from tensorway import forks
from tensorway.cache.client.agreement import agree, ask_views, rejoin
from tensorway.cache.client.fan_out import fan_out, in_background
from tensorway.cache.client.members import MemberMap, Members, dial
from tensorway.cache.client.node_client import NodeClient
from tensorway.cache.messages import VIEWS, MemberListRequest, View, ViewRequest
from tensorway.cluster.address import EtcdAddress
from tensorway.cluster.member_list import STATIC, MemberList
from tensorway.cluster.static_list import is_static
from tensorway.errors import AuthenticationError, TensorwayError, UnavailableError
from tensorway.net.scope import Scope

if TYPE_CHECKING:
    from tensorway.cluster.registry import Registry
    from tensorway.cluster.registry import View as EtcdView

# In a large cluster the rest are dialed when a key first needs them.
_DIALED_AT_ONCE = 16
POLL_SECONDS = 0.4
_BACK_OFF_SECONDS = 5.0

log = logging.getLogger(__name__)


class Discovery(Protocol):
    def connect(self) -> None:
        """Gives the members their first list, or raises."""

    def refresh(self, known: MemberMap) -> None:
        """For when a node outside etcd does not serve the revision of `known`."""

    def watch(self) -> bool:
        """Looks for a change, for a few seconds at most. False if there is no cluster to watch."""

    def close(self) -> None: ...


class FromEtcd:
    def __init__(self, address: EtcdAddress, members: Members) -> None:
        self._address, self._members = address, members
        self._turns = itertools.count()
        self.forget_parent()
        forks.track(self)

    def forget_parent(self) -> None:
        self._registry: Registry | None = None
        self._view: EtcdView | None = None
        self._has_etcd = True

    def connect(self) -> None:
        with contextlib.closing(self._new_registry()) as registry:
            member_list = registry.read().member_list
        nodes = [self._members.node(member.address) for member in member_list.members if not member.expired]
        if not nodes:
            raise no_members(self._address)
        dial(nodes, _DIALED_AT_ONCE)
        self._members.adopt(member_list)

    def refresh(self, known: MemberMap) -> None:
        pass

    def watch(self) -> bool:
        members = self._members
        with members.lock:
            members.check_open()
            registry = self._registry = self._registry or self._new_registry()
        try:
            if self._view is None:
                before, self._view = members.map, registry.read()
                with members.lock:
                    # A node may have told of a later list while this one was on its way.
                    if members.map is before or not members.map.member_list.is_after(self._view.member_list):
                        members.adopt(self._view.member_list)
                self._has_etcd = True
            if registry.await_change(self._view):
                self._view = None
        except TensorwayError as error:
            members.check_open()
            if self._has_etcd:
                log.warning("This client learns the members from the nodes until etcd is back. %s", error)
            self._view, self._has_etcd = None, False
            fan_out(self._ask, _to_ask(members.map, next(self._turns)))
            time.sleep(POLL_SECONDS)
        finally:
            if members.is_closed:
                registry.close()
        return True

    def close(self) -> None:
        if self._registry:
            self._registry.interrupt()

    def _ask(self, node: NodeClient) -> None:
        mine = self._members.map.member_list
        try:
            answer = node.ask(MemberListRequest(mine.cluster, mine.number + 1, 0), MemberList | None)
        except UnavailableError:
            # A frozen node cannot stop serving when its grace ends, and etcd cannot say that it has been removed.
            node.pool.unmap()
        else:
            if answer:
                self._members.adopt_if_later(answer)

    def _new_registry(self) -> "Registry":
        from tensorway.cluster.registry import Registry

        return Registry(self._address, min(max(self._members.options.timeout, 1.0), 5.0), member_list_only=True)


class FromNodes:
    """The addresses may be of a standalone node, of members of a cluster in etcd, or of a static list."""

    def __init__(self, addresses: Sequence[str], members: Members, *, may_remove: bool, scope: Scope | None) -> None:
        self._seeds, self._members, self._may_remove, self._scope = addresses, members, may_remove, scope
        self._history: Sequence[MemberList] = ()
        # Nodes that would change the list, or become usable, if they came up.
        self._awaited: Sequence[str] = ()
        self._turns = itertools.count()
        self.forget_parent()
        forks.track(self)

    def forget_parent(self) -> None:
        self._refreshing = threading.Lock()
        self._asking: set[NodeClient] = set()

    def connect(self) -> None:
        with self._refreshing:
            dial([self._members.node(address) for address in self._seeds], len(self._seeds))
            self._learn(may_remove=self._may_remove)

    def refresh(self, known: MemberMap) -> None:
        with self._refreshing:
            if self._members.map is known:
                try:
                    self._learn(may_remove=False)
                except AuthenticationError as error:
                    raise UnavailableError(str(error)) from None  # Once connected, a client misses and goes on.

    def watch(self) -> bool:
        time.sleep(POLL_SECONDS)
        known = self._members.map
        if known.standalone:
            return False
        for node in _to_ask(known, next(self._turns)):
            # A node that hangs must not keep the others from being asked.
            if node not in self._asking and node.supports(VIEWS):
                self._asking.add(node)
                in_background(self._ask, node, known)
        if any(not self._members.node(address).is_down for address in self._awaited):
            self.refresh(known)
        elif known.member_list.cluster and all(not node or node.is_down for node in known.nodes):
            self.refresh(known)  # The members that it knew have all gone, but the first addresses may have new ones.
        return True

    def close(self) -> None:
        pass

    def _ask(self, node: NodeClient, known: MemberMap) -> None:
        try:
            view = node.ask(ViewRequest(known.member_list.revision), View)
            if not view.is_served or view.revision != known.member_list.revision:
                self._follow(node, view, known)
        except TensorwayError:
            if known.member_list.cluster:
                node.pool.unmap()  # as in FromEtcd._ask
        finally:
            self._asking.discard(node)

    def _follow(self, node: NodeClient, view: View, known: MemberMap) -> None:
        mine, theirs = known.member_list, view.history[0] if view.history else MemberList()
        if theirs.is_after(mine) and theirs.cluster:
            self._members.adopt_if_later(theirs)
        elif theirs.cluster:
            now, before = theirs.find(view.node_id), mine.find(view.node_id)
            if now and not (before and before.process == now.process):
                # It was started in another cluster, or after etcd had lost data. The first addresses say which.
                self.refresh(known)
            elif now and theirs.cluster != mine.cluster:
                self._members.adopt(theirs)  # etcd has lost its data under the running nodes.
        elif not mine.cluster:
            if theirs.revision > mine.revision:
                # At once, since the agreement may have to wait for the very node that has not heard of the change.
                self._members.suspend(known, theirs)
            with contextlib.suppress(UnavailableError):
                self.refresh(self._members.map)
            view = node.ask(ViewRequest(), View)
            if not view.is_served or view.revision < self._members.map.member_list.revision:
                time.sleep(_BACK_OFF_SECONDS)  # It has refused, and would again.

    def _learn(self, *, may_remove: bool) -> None:
        members = self._members
        # A client that knows a static list goes on with its other members when the first addresses have all gone.
        views = ask_views(members, self._seeds, need_one=not self._history)
        in_etcd = {seed: view.history[0] for seed, view in views.items() if view.history and view.history[0].cluster}
        if len(one_of_each := {each.cluster: seed for seed, each in in_etcd.items()}) > 1:
            raise UnavailableError(
                f"{' and '.join(one_of_each.values())} are in different clusters. List the members of only one, "
                "or try again if etcd has just lost its data."
            )
        if len(self._seeds) == 1 and not self._history:
            seed = self._seeds[0]
            self._history = rejoin(members, seed, views[seed], may_leave=may_remove and not self._scope)
        if in_etcd:
            self._awaited = ()
            members.adopt(max(in_etcd.values(), key=lambda member_list: member_list.number))
        elif len(self._seeds) == 1 and not self._history and _stands_alone(views[self._seeds[0]]):
            revision = STATIC if members.node(self._seeds[0]).supports(VIEWS) else 0
            members.adopt(MemberList.standalone(self._seeds[0], revision))
        else:
            self._history, addresses, self._awaited = agree(
                members, self._seeds, views, self._history, may_remove=may_remove, scope=self._scope
            )
            members.adopt(self._history[0], addresses, keep=self._awaited)


class Alone:
    """One node, whatever cluster it is in."""

    def __init__(self, address: str, members: Members) -> None:
        self._address, self._members = address, members

    def connect(self) -> None:
        self._members.node(self._address).connect()
        self._members.adopt(MemberList.standalone(self._address, 0))

    def refresh(self, known: MemberMap) -> None:
        pass

    def watch(self) -> bool:
        return False

    def close(self) -> None:
        pass


def no_members(address: object) -> UnavailableError:
    return UnavailableError(
        f"The cluster {address} has no members. Check its name, or start one with 'tensorway serve --cluster'."
    )


def _stands_alone(view: View) -> bool:
    return not view.history and not is_static(view.revision)


def _to_ask(known: MemberMap, turn: int) -> list[NodeClient]:
    """Two that are up, in turn, since one that has been dropped would not know. In etcd, those it has mapped too."""
    nodes = [node for node in known.nodes if node]
    up = [node for node in nodes if not node.is_down]
    # Nodes that no call has needed are dialed only if there are no others.
    choices = dialed if len(dialed := [node for node in up if node.offer]) > 1 else up
    two = [choices[(2 * turn + step) % len(choices)] for step in range(min(2, len(choices)))]
    return list({*two, *(node for node in nodes if node.pool.mapping and known.member_list.cluster)})
