"""Sends each key of a call to its node, and tries again when the members have changed under it."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

from tensorway import _native, forks
from tensorway._native import Batch, Call, Counting, Part
from tensorway.cache.client import scatter
from tensorway.cache.client.discovery import POLL_SECONDS, Discovery, no_members
from tensorway.cache.client.fan_out import fan_out
from tensorway.cache.client.kept_errors import detached
from tensorway.cache.client.members import MemberMap, Members
from tensorway.cache.client.node_client import NodeClient
from tensorway.cache.client.reports import Reports
from tensorway.cache.client.results import Status
from tensorway.cache.messages import VIEWS, MemberListRequest
from tensorway.cluster.member_list import Member, MemberList
from tensorway.errors import AuthenticationError, TensorwayError, UnavailableError, UsageError
from tensorway.net.scope import Scope, scope_of
from tensorway.net.token import find_token

# A node that refuses a list again and again must not cost each call its whole timeout.
_MAX_CATCH_UPS = 2

Result = TypeVar("Result")
Errors = dict[int, Exception]  # by the member's number
log = logging.getLogger(__name__)


class Router:
    """For plain keys, each of which has one owner. Safe across threads and fork.

    After connect(), every fault is an UnavailableError.
    """

    is_write_once = False
    replicas = 1

    def __init__(self, address: str, members: Members, discovery: Discovery) -> None:
        self.address = address
        self.members = members
        self.reports = Reports(members)
        # The nodes enforce it. The client looks first, to give a better error than a dropped connection.
        self.scope = own_scope(members.options.token)
        self._discovery = discovery
        # Why there is no member list yet.
        self._failure: TensorwayError | None = None
        # For each member, the revision that it has failed to reach in time. It is not waited for again.
        self._lagging: dict[int, int] = {}
        self.forget_parent()
        forks.track(self)

    def forget_parent(self) -> None:
        self._is_watched = False

    def connect(self, *, lazily: bool = False) -> None:
        """With `lazily`, nodes that cannot be reached are no error, and are tried again in the background."""
        try:
            self._connect()
        except BaseException as error:
            if not lazily or not isinstance(error, UnavailableError):
                self.close()
                raise
            self._note_failure(error)
        if not self.members.map.standalone:
            self._start_watching()

    @property
    def transport(self) -> str:
        """Shared memory only if every node in use has it."""
        in_use = {node.transport for node in self.members.map.nodes if node and node.offer}
        return next((name for name in ("tcp", "ucx", "shm") if name in in_use), "tcp")

    def check_scope(self, namespace: bytes, *, writes: bool = False) -> None:
        if self.scope and namespace.decode() not in self.scope.namespaces:
            raise self.scope.refusal(f"the namespace {namespace.decode()!r}")
        if self.scope and writes and self.scope.read_only:
            raise self.scope.refusal("changes")

    def try_get(self, batch: Batch) -> bool:
        """The short path of the commonest call. If it returns False, run() does what is left."""
        known = self.members.map
        mapping = known.standalone.pool.mapping if known.standalone else None
        return mapping is not None and mapping.reader.try_get(batch, known.member_list.revision)

    def run(self, call: Call, batch: Batch, seconds: float = 0.0, begin: int = 0, end: int | None = None) -> None:
        """If some nodes fail, the others' answers are in the batch before it raises.

        `seconds` is a put's TTL or a match's lease. Only gets and puts take a range.
        """
        known = self.members.map
        if known.standalone:
            batch.revision = known.member_list.revision
            try:
                known.standalone.run(call, batch, seconds, begin, end)
                return
            except _native.Moved:
                self._discovery.refresh(known)  # It has joined a cluster.
        errors = self._until_placed(lambda known: self._run_on(known, call, batch, seconds, begin, end))
        self._report(call, batch, begin, end, bool(errors))
        raise_first(errors.values())

    def on_each(self, work: Callable[[NodeClient, int], Result]) -> list[tuple[Member, Result | Exception]]:
        """Calls `work` with each member's node and the revision, and again for all if that moves."""
        answers: list[tuple[Member, Result | Exception]] = []

        def attempt(known: MemberMap) -> Errors:
            def work_on(number: int) -> Result:
                return self._on(known, number, lambda node: work(node, _revision_for(node, known.member_list)))

            results = fan_out(work_on, range(len(known.nodes)))
            answers[:] = zip(known.member_list.members, results, strict=True)
            return {number: result for number, result in enumerate(results) if isinstance(result, Exception)}

        self._until_placed(attempt)
        return answers

    def close(self) -> None:
        self.reports.send()
        self.members.close()
        self._discovery.close()

    def _connect(self) -> None:
        self._discovery.connect()

    def _run_on(
        self, known: MemberMap, call: Call, batch: Batch, seconds: float, begin: int, end: int | None
    ) -> Errors:
        assert known.placement
        if call is Call.MATCH:
            batch.forget()
            batch.counting = Counting.NOTHING
        batch.revision = known.member_list.revision
        parts = batch.by_owner(known.placement, call is Call.PUT, begin, end)
        if not known.member_list.cluster:
            for part in parts:
                part.revision = _revision_for(known.nodes[part.member], known.member_list)
        if call is not Call.MATCH or not seconds or len(parts) == 1:
            return self._run_parts(known, call, batch, parts, seconds)
        # No node knows where the first gap is, and what lies past it must not be leased.
        errors = self._run_parts(known, Call.EXISTS, batch, parts)
        return self._use_prefix(known, batch, parts, seconds) | errors

    def _use_prefix(self, known: MemberMap, batch: Batch, located: list[Part], lease: float) -> Errors:
        """Marks the leading run as used and leases it, wherever it was found."""
        run = leading_run(batch)
        batch.forget(0, run)
        return self._run_parts(
            known, Call.MATCH, batch, [found for part in located if (found := part.found(run))], lease
        )

    def _run_parts(
        self, known: MemberMap, call: Call, batch: Batch, parts: list[Part], seconds: float = 0.0, *, merge: bool = True
    ) -> Errors:
        def work_on(part: Part) -> None:
            self._on(known, part.member, lambda node: node.run(call, part, seconds))

        left, errors = parts, Errors()
        try:
            moves_values = call is Call.GET or call is Call.PUT
            if len(parts) > 1 and not (
                moves_values and (batch.allocates or batch.pin or batch.total_bytes() > scatter.MAX_BYTES)
            ):
                left, errors = scatter.scatter(call, parts, known.nodes, seconds)
            if left:
                errors |= {
                    part.member: error for part, error in zip(left, fan_out(work_on, left), strict=True) if error
                }
            return errors
        finally:
            for part in parts if merge else ():
                part.merge()

    def _report(self, call: Call, batch: Batch, begin: int, end: int | None, has_failed: bool) -> None:
        if call is Call.MATCH and batch:
            self.reports.count(batch.namespace, prefix_keys=len(batch), prefix_hits=leading_run(batch))
        elif call is Call.GET and has_failed:
            self.reports.count(batch.namespace, misses=batch.statuses()[begin:end].count(Status.UNAVAILABLE.value))

    def _until_placed(self, attempt: Callable[[MemberMap], Errors]) -> Errors:
        self.members.check_open()
        if not self._is_watched and not self.members.map.standalone:
            self._start_watching()
        deadline, fruitless = 0.0, 0
        while True:
            known = self.members.map
            if not known.nodes:
                raise UnavailableError(str(self._failure or no_members(self.address)))
            if not (errors := attempt(known)):
                return errors
            deadline = deadline or time.monotonic() + self.members.options.timeout
            if self.members.map is known:
                fruitless += 1
                if fruitless > _MAX_CATCH_UPS or not any(isinstance(each, _CaughtUp) for each in errors.values()):
                    return errors
            if self.members.is_closed or time.monotonic() >= deadline:
                return errors

    def _on(self, known: MemberMap, number: int, work: Callable[[NodeClient], Result]) -> Result:
        member, node = known.member_list.members[number], known.nodes[number]
        if node is None:
            raise UnavailableError(f"The node at {member.address} is down, or is being removed from the cluster.")
        try:
            try:
                return work(node)
            except _native.Moved:
                raise self._catch_up(known, member, node) from None
        except UsageError:
            if self.members.is_closed or node in self.members.map.nodes:
                raise
            raise UnavailableError(f"The node at {member.address} has left the cluster.") from None

    def _catch_up(self, known: MemberMap, member: Member, node: NodeClient) -> UnavailableError:
        """Either this client is behind and learns from the node, or the node is, and is given a moment."""
        mine = known.member_list
        text = f"The node at {member.address} does not serve this revision of {self.address}. See its log."
        if not mine.cluster:
            self._discovery.refresh(known)
            return _CaughtUp(text)
        max_wait = 0.0 if self._lagging.get(member.id) == mine.revision else self.members.options.timeout / 2
        answer = node.ask(MemberListRequest(mine.cluster, mine.number, max_wait, until_served=True), MemberList | None)
        if answer is None:
            self._lagging = {other.id: self._lagging.get(other.id, 0) for other in mine.members}
            self._lagging[member.id] = mine.revision
            return UnavailableError(text)
        self.members.adopt_if_later(answer)
        return _CaughtUp(text) if answer.revision == mine.revision else UnavailableError(text)

    def _start_watching(self) -> None:
        with self.members.lock:
            if not self._is_watched:
                threading.Thread(target=_watch, args=(weakref.ref(self),), name="tensorway-watch", daemon=True).start()
                self._is_watched = True

    def _note_failure(self, error: TensorwayError) -> None:
        error = detached(error)
        if type(error) is not type(self._failure):
            log.warning("%s Calls miss until then.", error)
        self._failure = error

    def _retry(self) -> None:
        try:
            self._connect()
            self._failure = None
        except TensorwayError as error:
            if not self.members.is_closed:
                self._note_failure(error)


class _CaughtUp(UnavailableError):
    """The node serves the client's revision by now."""


def leading_run(batch: Batch) -> int:
    codes = batch.statuses()
    return len(codes) - len(codes.lstrip(b"\0"))


def raise_first(errors: Iterable[Exception]) -> None:
    """Raises a real error in preference to an outage."""
    if error := min(errors, key=lambda error: isinstance(error, UnavailableError), default=None):
        raise detached(error)


def own_scope(given_token: str | None) -> Scope | None:
    try:
        return scope_of(given_token or find_token())
    except AuthenticationError:
        return None  # The first node to answer has that reported.


def _revision_for(node: NodeClient | None, member_list: MemberList) -> int:
    """A node of the first release serves a revision only under etcd."""
    return member_list.revision if member_list.cluster or not node or node.supports(VIEWS) else 0


def _watch(reference: weakref.ref[Router]) -> None:
    """Holds its router only between waits, so that one which is dropped unclosed is still collected."""
    while (router := reference()) and not router.members.is_closed:
        discovery = None if router._failure else router._discovery
        if not discovery:
            router._retry()
        del router
        try:
            if not discovery:
                time.sleep(POLL_SECONDS)
            elif not discovery.watch():
                break
        except TensorwayError:
            time.sleep(POLL_SECONDS)  # No node answers, which their clients have said, or the router has been closed.
    if router := reference():
        router._is_watched = False
