"""Routes write-once keys. Any copy of one is right, so a key has no owner, only an order of nodes."""

import contextlib
import itertools
import socket
from typing import NamedTuple

from tensorway._native import Batch, Call, Counting, Part
from tensorway.cache.client.discovery import Discovery
from tensorway.cache.client.members import MemberMap, Members
from tensorway.cache.client.node_client import NodeClient
from tensorway.cache.client.results import Status
from tensorway.cache.client.router import Errors, Router, leading_run
from tensorway.cache.messages import LOOK_AHEAD, WRITE_ONCE
from tensorway.errors import TensorwayError, UnavailableError, VersionError

_UNAVAILABLE = Status.UNAVAILABLE.value


class _Health(NamedTuple):
    known: MemberMap
    seen_at: int  # NodeClient.changes
    down: list[int]
    # The member on this host, if there are others that are not.
    local: int | None


class WriteOnceRouter(Router):
    is_write_once = True
    # Otherwise a delete reaches only the nodes that a read would.
    deletes_everywhere = True

    def __init__(self, address: str, members: Members, discovery: Discovery, replicas: int) -> None:
        super().__init__(address, members, discovery)
        self.replicas = replicas
        self._tags: tuple[_Health, list[tuple[str, bool]]] | None = None

    def forget_parent(self) -> None:
        super().forget_parent()
        self._health: _Health | None = None

    def try_get(self, batch: Batch) -> bool:
        batch.mark_write_once()
        return super().try_get(batch)

    def run(self, call: Call, batch: Batch, seconds: float = 0.0, begin: int = 0, end: int | None = None) -> None:
        if isinstance(self._failure, VersionError):
            raise UnavailableError(str(self._failure))
        batch.mark_write_once()
        super().run(call, batch, seconds, begin, end)

    def tags(self) -> list[tuple[str, bool]]:
        """For each node that is up, the first tag whose order starts there, and whether the node is on this host."""
        known = self.members.map
        if not known.placement:
            return []
        health = self._health_of(known)
        if self._tags and self._tags[0] is health:
            return self._tags[1]
        wanted, found = set(range(len(known.nodes))) - set(health.down), {}
        # A member with a tiny share may have none of these.
        for tag in itertools.islice(map(str, itertools.count()), 64 * len(known.nodes)):
            [part] = Batch(b"", [f"{{{tag}}}"]).along_order(known.placement, [], 0, 1)
            if part.member in wanted and (node := known.nodes[part.member]):
                wanted.remove(part.member)
                found[tag] = bool(node.pool.mapping) or _is_on_this_host(node)
            if not wanted:
                break
        self._tags = health, list(found.items())
        return self._tags[1]

    def are_most_down(self, key: str) -> bool:
        """Of the members that would hold this key's replicas if all were up."""
        known = self.members.map
        holders = Batch(b"", [key]).along_order(known.placement, [], 0, self.replicas) if known.placement else []
        return 2 * sum(part.member in self._health_of(known).down for part in holders) > len(holders)

    def _connect(self) -> None:
        super()._connect()
        nodes = [node for node in self.members.map.nodes if node]
        if not any(node.supports(WRITE_ONCE) for node in nodes):
            raise VersionError(f"{self.address} is of a release that has no write-once keys. Upgrade it.")

    def _run_on(
        self, known: MemberMap, call: Call, batch: Batch, seconds: float, begin: int, end: int | None
    ) -> Errors:
        """A node that fails is passed over, so there is an error only if some key is left with no answer."""
        batch.revision = 0
        if call is Call.DELETE:
            return self._delete(known, batch)
        if call is Call.PUT:
            errors = self._put(known, batch, seconds, begin, end)
        elif call is Call.GET:
            errors = self._get(known, batch, begin, end)
        elif call is Call.MATCH:
            errors = self._match(known, batch, seconds)
        else:
            errors = self._locate(known, batch)[1]
        if _UNAVAILABLE in batch.statuses()[begin:end]:
            return errors
        return {member: error for member, error in errors.items() if not isinstance(error, UnavailableError)}

    def _put(self, known: MemberMap, batch: Batch, ttl: float, begin: int, end: int | None) -> Errors:
        assert known.placement
        errors, passed_over = Errors(), self._health_of(known).down
        while parts := batch.along_order(known.placement, passed_over, 0, self.replicas, begin, end):
            if not (failed := self._run_parts(known, Call.PUT, batch, parts, ttl)):
                break
            errors |= failed
            passed_over = list({*self._health_of(known).down, *errors})
            if len(passed_over) < len(known.nodes):
                batch.forget(begin, end)  # Those that one replica has taken need the other too.
        return errors

    def _get(self, known: MemberMap, batch: Batch, begin: int, end: int | None) -> Errors:
        assert known.placement
        batch.counting = Counting.HITS_ONLY
        _, _, down, local = self._health_of(known)
        errors = (
            Errors() if local is None else self._run_parts(known, Call.GET, batch, batch.among([local], begin, end))
        )
        parts = batch.along_order(known.placement, down, 0, 1, begin, end)
        errors |= self._run_parts(known, Call.GET, batch, parts)
        if local is not None and (here := known.nodes[local]):
            for part in parts:
                if part.member != local:
                    self.reports.ask_for_copies(here, part, source=known.member_list.members[part.member].id)
        # Asked first, since two nodes must not fill one buffer at once.
        further = batch.along_order(known.placement, down, 1, self.replicas + LOOK_AHEAD, begin, end)
        errors |= self._run_parts(known, Call.EXISTS, batch, further, merge=False)
        for asked in further:
            if (part := asked.found(len(batch))) and (holder := known.nodes[part.member]):
                errors |= self._run_parts(known, Call.GET, batch, [part])
                self.reports.count(batch.namespace, further_hits=len(part.keys(only_found=True)))
                self.reports.ask_for_copies(holder, part, replicas=self.replicas)
        for asked in further:
            asked.merge_misses()
        return errors

    def _match(self, known: MemberMap, batch: Batch, lease: float) -> Errors:
        assert known.placement
        batch.counting = Counting.NOTHING
        batch.forget()
        if not lease:
            # Each replica is used, or the second of a popular value would be evicted as if nobody read it.
            _, _, down, local = self._health_of(known)
            errors = self._run_parts(
                known, Call.MATCH, batch, batch.along_order(known.placement, down, 0, self.replicas)
            )
            if (gap := leading_run(batch)) == len(batch):
                return errors
            # Most prompts end in blocks that no node has, and one key shows that.
            parts = batch.along_order(known.placement, down, 0, self.replicas + LOOK_AHEAD, gap, gap + 1)
            if local is not None and all(part.member != local for part in parts):
                parts += batch.among([local], gap, gap + 1)
            errors |= self._run_parts(known, Call.EXISTS, batch, parts)
            if leading_run(batch) == gap:
                return errors
            batch.forget()
        located, errors = self._locate(known, batch, at_once=True)
        return self._use_prefix(known, batch, located, lease) | errors

    def _locate(self, known: MemberMap, batch: Batch, *, at_once: bool = False) -> tuple[list[Part], Errors]:
        """Asks each key's first node whether it has it, and then the others; or all of them at once."""
        assert known.placement
        _, _, down, local = self._health_of(known)
        depth, located, errors = self.replicas + LOOK_AHEAD, [], Errors()
        for first, last in [(0, depth)] if at_once else [(0, 1), (1, depth)]:
            located += (parts := batch.along_order(known.placement, down, first, last))
            errors |= self._run_parts(known, Call.EXISTS, batch, parts)
        if local is not None:
            located += (parts := batch.among([local]))
            errors |= self._run_parts(known, Call.EXISTS, batch, parts)
        return located, errors

    def _delete(self, known: MemberMap, batch: Batch) -> Errors:
        batch.forget()
        if not self.deletes_everywhere:
            assert known.placement
            parts = batch.along_order(known.placement, self._health_of(known).down, 0, self.replicas + LOOK_AHEAD)
            return self._run_parts(known, Call.DELETE, batch, parts)
        members = [number for number, node in enumerate(known.nodes) if not node or node.supports(WRITE_ONCE)]
        first, second = batch.among(members), batch.among(members)
        errors = self._run_parts(known, Call.DELETE, batch, first)
        # A copy that was on its way has landed by now, or its sender will see that the value is gone.
        if Status.OK.value in batch.statuses():
            errors |= self._run_parts(known, Call.DELETE, batch, [part for part in second if part.member not in errors])
        if errors:
            batch.forget()
        return errors

    def _report(self, call: Call, batch: Batch, begin: int, end: int | None, has_failed: bool) -> None:
        if call is not Call.GET:
            super()._report(call, batch, begin, end, has_failed)
        elif misses := len(batch.statuses()[begin:end].replace(b"\0", b"")):
            self.reports.count(batch.namespace, misses=misses)

    def _health_of(self, known: MemberMap) -> _Health:
        health = self._health
        if health and health.known is known and health.seen_at == NodeClient.changes:
            return health
        if not health or health.known is not known:
            self._dial_this_host(known)
        seen_at = NodeClient.changes
        usable = {number: node for number, node in enumerate(known.nodes) if node and node.supports(WRITE_ONCE)}
        # With none up, each is worth a try.
        up = {number: node for number, node in usable.items() if not node.is_down} or usable
        mapped = [number for number, node in up.items() if node.pool.mapping]
        is_remote = any(not node.pool.mapping and (node.offer or not _is_on_this_host(node)) for node in up.values())
        down = [number for number in range(len(known.nodes)) if number not in up]
        self._health = _Health(known, seen_at, down, mapped[0] if mapped and is_remote else None)
        return self._health

    def _dial_this_host(self, known: MemberMap) -> None:
        """In a large cluster no key may lead there for a long time."""
        if self.members.options.transport == "auto" and not any(node and node.pool.mapping for node in known.nodes):
            for node in known.nodes:
                if node and not node.offer and _is_on_this_host(node):
                    with contextlib.suppress(TensorwayError):
                        node.ensure_connected()


def _is_on_this_host(node: NodeClient) -> bool:
    """By its address, with no look-up of names."""
    if node.address.host.partition(".")[0] == socket.gethostname().partition(".")[0]:
        return True
    try:
        family, *_, target = socket.getaddrinfo(node.address.host, 0, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family) as probe:
            probe.bind(target)
    except OSError:
        return False
    return True
