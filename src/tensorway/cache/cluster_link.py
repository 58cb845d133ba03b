"""A client's tie to several nodes: it sends each key to its owner, and follows the membership."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from tensorway import _native, forks
from tensorway._native import Call
from tensorway.cache.attachment import Route
from tensorway.cache.fan_out import fan_out
from tensorway.cache.interleave import interleave
from tensorway.cache.link import Link
from tensorway.cache.messages import RosterRequest, WeightsRequest
from tensorway.cluster.address import EtcdAddress
from tensorway.cluster.roster import Member, Roster
from tensorway.errors import TensorwayError, UnavailableError, UsageError
from tensorway.net.address import Address, parse_address

if TYPE_CHECKING:
    from tensorway.cluster.registry import Registry

# In a large cluster the rest are dialed when a key first needs them.
_DIALED_AT_ONCE = 16
_RETRY_SECONDS = 0.25

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class _Map(NamedTuple):
    roster: Roster
    placement: _native.Placement | None
    links: list[Link | None]  # for each member; None if it has lapsed


class ClusterLink:
    """Safe across threads and fork. After construction, every fault is an UnavailableError."""

    def __init__(self, address: Sequence[Address] | EtcdAddress, route: Route) -> None:
        self._etcd = address if isinstance(address, EtcdAddress) else None
        self.address = str(self._etcd or ",".join(map(str, address)))
        self._route = route
        self._map = _Map(Roster(), None, [])
        self._links: dict[str, Link] = {}
        # For each member, the revision that it has failed to reach in time. It is not waited for again.
        self._lagging: dict[int, int] = {}
        self._sizes_seen_at = 0
        self._closed = False
        self.forget_parent()
        try:
            if isinstance(address, EtcdAddress):
                self._connect_to_named()
            else:
                self._connect_to_listed([str(each) for each in address])
        except BaseException:
            self.close()
            raise
        forks.track(self)

    @property
    def transport(self) -> str:
        """Shared memory only if every node in use has it."""
        in_use = {link.transport for link in self._map.links if link and link.offer}
        return next((name for name in ("tcp", "ucx", "shm") if name in in_use), "tcp")

    @property
    def roster(self) -> Roster:
        return self._map.roster

    def run(
        self, call: Call, keys: _native.Batch, seconds: float = 0.0, begin: int = 0, end: int | None = None
    ) -> None:
        """Has each owner work on its keys. If some fail, the others' answers are in the batch before it raises."""

        def attempt(known: _Map) -> list[Exception | None]:
            if known.placement is None:
                return [self._empty()] if keys else []
            parts = keys.split(known.placement, known.roster.revision, call is Call.PUT, begin, end)
            try:
                left, errors = interleave(call, keys, parts, known.links, seconds)
                return [*errors, *fan_out(lambda part: work_on(known, part), left)] if left else errors
            finally:
                for part in parts:
                    part.merge()

        def work_on(known: _Map, part: _native.Part) -> None:
            self._on(known, part.owner, lambda link: link.run(call, part, seconds))

        raise_first(self._until_placed(attempt))

    def try_get(self, batch: _native.Batch) -> bool:
        return False

    def on_each(self, work: Callable[[Link, int], Result]) -> list[tuple[Member, Result | Exception]]:
        """Calls `work` with each member's link and the revision, and again for all if that moves."""
        members: Sequence[Member] = ()

        def attempt(known: _Map) -> list[Result | Exception]:
            nonlocal members
            members, revision = known.roster.members, known.roster.revision
            return fan_out(lambda owner: self._on(known, owner, lambda link: work(link, revision)), range(len(members)))

        results = self._until_placed(attempt)
        return list(zip(members, results, strict=True))

    def close(self) -> None:
        with self._changing:
            self._closed = True
            for link in self._links.values():
                link.close()
            if self._watched:
                self._watched.interrupt()

    def forget_parent(self) -> None:
        self._changing = threading.Lock()
        self._needs_watcher = self._etcd is not None
        self._watched: Registry | None = None

    def _until_placed(self, attempt: Callable[[_Map], list[Result | Exception]]) -> list[Result | Exception]:
        if self._closed:
            raise UsageError("This client is closed. Make another with tensorway.connect().")
        if self._needs_watcher:
            self._start_watcher()
        deadline = 0.0
        while True:
            known = self._map
            results = attempt(known)
            if not self._etcd and self._sizes_seen_at != (dials := Link.dials):
                self._sizes_seen_at = dials
                self._notice_sizes(known)
            errors = [result for result in results if isinstance(result, Exception)]
            if not errors:
                return results
            deadline = deadline or time.monotonic() + self._route.timeout
            has_moved = self._map is not known or any(isinstance(error, _CaughtUp) for error in errors)
            if not has_moved or self._closed or time.monotonic() >= deadline:
                return results

    def _on(self, known: _Map, owner: int, work: Callable[[Link], Result]) -> Result:
        member, link = known.roster.members[owner], known.links[owner]
        if link is None:
            raise UnavailableError(f"The node at {member.address} has been away too long, and is being removed.")
        try:
            try:
                result = work(link)
            except _native.Moved:
                raise self._compare_rosters(known.roster, member, link) from None
        except UsageError:
            if self._closed or self._links.get(member.address) is link:
                raise
            raise UnavailableError(f"The node at {member.address} has left the cluster.") from None
        return result

    def _compare_rosters(self, mine: Roster, member: Member, link: Link) -> UnavailableError:
        """Either this client is behind and learns from the node, or the node is, and is given a moment."""
        patience = 0.0 if self._lagging.get(member.id) == mine.revision else self._route.timeout / 2
        answer = link.ask(RosterRequest(mine.cluster, mine.number, patience, until_served=True), Roster | None)
        text = f"The node at {member.address} does not serve this revision of {self.address}. See its log."
        if answer is None:
            self._lagging[member.id] = mine.revision
            return UnavailableError(text)
        with self._changing:
            if answer.is_after(self._map.roster):
                self._adopt(answer)
        return _CaughtUp(text) if answer.revision == mine.revision else UnavailableError(text)

    def _adopt(self, roster: Roster) -> None:
        """The caller holds the lock, or is the constructor."""
        if self._closed or roster == self._map.roster:
            return
        earlier = self._links
        self._links = {
            member.address: earlier.get(member.address) or self._new_link(member.address)
            for member in roster.members
            if not member.lapsed
        }
        links = [None if member.lapsed else self._links[member.address] for member in roster.members]
        self._map = _Map(roster, roster.placement() if links else None, links)
        self._lagging = {}
        for address in earlier.keys() - self._links.keys():
            earlier[address].close()

    def _new_link(self, address: str) -> Link:
        return Link(parse_address(address), self._route)

    def _dial(self, links: Sequence[Link], at_once: int) -> dict[Link, Exception]:
        """Dials groups until a node answers, and returns the errors of those that are down.

        Raises if all are, or if one answers but cannot be used.
        """
        errors: dict[Link, Exception] = {}
        for start in range(0, len(links), at_once):
            group = links[start : start + at_once]
            results = fan_out(Link.connect, group)
            errors |= {link: error for link, error in zip(group, results, strict=True) if error}
            if any(link.offer for link in group) or not all(isinstance(each, UnavailableError) for each in results):
                break
        for link, error in errors.items():
            if not isinstance(error, UnavailableError) or len(errors) == len(links) or link.offer:
                raise error
        return errors

    def _connect_to_listed(self, addresses: list[str]) -> None:
        self._links = {address: self._new_link(address) for address in addresses}
        errors = self._dial(list(self._links.values()), len(addresses))
        offers = {address: link.offer for address, link in self._links.items() if link.offer}
        by_instance: dict[bytes, str] = {}
        for address, offer in offers.items():
            if (other := by_instance.setdefault(offer.instance, address)) != address:
                raise UsageError(f"{other} and {address} are the same node. List it once.")
        # The nodes remember one another's weights, so that a client which starts during an outage places keys as the
        # others do.
        weights = {address: offer.capacity_bytes for address, offer in offers.items()}
        note = WeightsRequest(weights, [address for address in addresses if address not in offers])
        for recalled in fan_out(lambda address: self._links[address].ask(note, dict[str, int]), list(offers)):
            weights = weights if isinstance(recalled, Exception) else recalled | weights
        for link, error in errors.items():
            if str(link.address) not in weights:
                raise UnavailableError(f"{error} Its share of the keys is not known until some client has reached it.")
            link.note_down(error)
        self._adopt(Roster.of_list({address: weights[address] for address in addresses}))

    def _notice_sizes(self, known: _Map) -> None:
        for member, link in zip(known.roster.members, known.links, strict=True):
            if link and link.offer and link.offer.capacity_bytes != member.weight:
                self._reweigh(member.address, link.offer.capacity_bytes)

    def _reweigh(self, address: str, weight: int) -> None:
        with self._changing:
            weights = {member.address: member.weight for member in self._map.roster.members}
            if weights[address] != weight:
                log.warning(
                    "%s has changed its size, so keys change owners. Run 'tensorway cache clear --all'.", address
                )
                self._adopt(Roster.of_list(weights | {address: weight}))

    def _connect_to_named(self) -> None:
        registry = self._new_registry()
        try:
            self._adopt(registry.read().roster)
        finally:
            registry.close()
        if not self._links:
            raise self._empty()
        for link, error in self._dial(list(self._links.values()), _DIALED_AT_ONCE).items():
            link.note_down(error)
        self._start_watcher()

    def _new_registry(self) -> "Registry":
        from tensorway.cluster.registry import Registry

        assert self._etcd
        return Registry(self._etcd, min(max(self._route.timeout, 1.0), 5.0), roster_only=True)

    def _start_watcher(self) -> None:
        with self._changing:
            if self._needs_watcher:
                self._watched = self._new_registry()
                arguments = (weakref.ref(self), self._watched)
                threading.Thread(target=_watch, args=arguments, name="tensorway-watch", daemon=True).start()
                self._needs_watcher = False

    def _empty(self) -> UnavailableError:
        return UnavailableError(
            f"The cluster {self.address} has no members. Check its name, or start one with 'tensorway serve --cluster'."
        )


class _CaughtUp(UnavailableError):
    """The node serves the client's revision by now."""


def raise_first(results: Sequence[object]) -> None:
    """Raises a real error in preference to an outage."""
    errors = [result for result in results if isinstance(result, Exception)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, UnavailableError))


def _watch(reference: weakref.ref[ClusterLink], registry: "Registry") -> None:
    """Holds its client only between waits, so that one which is dropped unclosed is still collected."""
    view, has_etcd = None, True
    while (cluster := reference()) and not cluster._closed:
        try:
            if view is None:
                before, view = cluster._map, registry.read()
                with cluster._changing:
                    # A node may have told of a later roster while this one was on its way.
                    if cluster._map is before or not cluster.roster.is_after(view.roster):
                        cluster._adopt(view.roster)
                has_etcd = True
            del cluster
            if registry.await_change(view):
                view = None
        except TensorwayError as error:
            if has_etcd:
                log.warning("The last membership stands until etcd is back. %s", error)
            view, has_etcd = None, False
            time.sleep(_RETRY_SECONDS)
    registry.close()
