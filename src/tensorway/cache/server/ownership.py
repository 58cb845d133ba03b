"""The cache's part in a node's membership: which revision it serves, and which keys it may keep."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence

from tensorway import _native
from tensorway.cache.client.fan_out import fan_out
from tensorway.cache.client.node_client import NodeClient
from tensorway.cache.client.pool import ClientOptions
from tensorway.cache.messages import VIEWS, AdoptRequest, MemberListRequest, View, ViewRequest, WeightsRequest
from tensorway.cluster import static_list
from tensorway.cluster.address import MAX_MEMBERS
from tensorway.cluster.fencing import Answer
from tensorway.cluster.member_list import SETTLE_SECONDS, STATIC, Member, MemberList, owned_throughout
from tensorway.errors import AuthenticationError, TensorwayError, UnavailableError
from tensorway.net.address import parse_address
from tensorway.net.scope import Scope

_TO_PEER = ClientOptions("tcp", timeout=2.0)
_MAX_WAIT_SECONDS = 10.0

log = logging.getLogger(__name__)


class Ownership:
    def __init__(self, store: _native.CacheStore, process: int) -> None:
        self.is_drained = False
        self.has_joined = threading.Event()
        self._process = process
        self._history: Sequence[MemberList] = ()  # of a static list
        self._adopting = threading.Lock()
        self._note: Callable[[AdoptRequest], None] | None = None  # unless the node is in etcd
        self._noted: tuple[MemberList, int] | None = None
        self._settled_at = 0.0
        self._refused_revision = 0
        self.member_list: MemberList | None = None
        self._store = store
        self._is_served = self._is_fenced = False
        self._changed = threading.Condition()
        self._weights: dict[str, int] = {}

    def terms(self) -> tuple[int, int]:
        return self._store.membership

    def stand_alone(self, noted: AdoptRequest | None, note: Callable[[AdoptRequest], None]) -> None:
        """For a node without etcd. One that is in a static list serves no revision until a client has confirmed it.

        `noted` is what an earlier process gave to `note`.
        """
        self._note, (node_id, revision) = note, self.terms()
        if noted and any(each.revision == revision for each in noted.history):
            self._history = noted.history
        elif noted:
            self._history = _history_at_members(noted)
        if not static_list.is_static(revision):
            # From here on nothing says who owns these values, so a cluster in etcd will not have them.
            self._store.membership = (node_id, 0)
            if not self._history:
                self._store.serve_revision(STATIC)
                if noted and len(noted.history[0].members) > 1:
                    self._noted = noted.history[0], noted.node_id

    def view(self, revision: int = 0) -> View:
        with self._changed:
            history = self._history or ([self.member_list] if self.member_list else [])
            node_id, stored = self.terms()
            is_known = self._is_served and stored == revision
            settling = max(self._settled_at - time.monotonic(), 0.0)
            noted = None if history else self._noted
            return View(node_id, stored, self._is_served, () if is_known else history, self.is_drained, settling, noted)

    def adopt(self, request: AdoptRequest, scope: Scope | None) -> View | bool:
        with self._adopting:
            latest, (node_id, revision) = request.history[0], self.terms()
            is_later = latest.revision > revision or (latest.revision == revision and not self._is_served)
            is_news = is_later and static_list.is_static(latest.revision)
            if not (self._note and is_news and latest.find(request.node_id)):
                return request.is_trial or self.view(latest.revision)
            since = static_list.unbroken_since(request.history, request.node_id, revision, self._process)
            since = since if node_id == request.node_id or not revision else ()
            is_allowed = not scope or self._is_within(scope, request.history, since)
            if request.is_trial:
                return is_allowed
            if is_allowed:
                self._note(request)
                self._history = request.history
                if not _moves_no_key(since):
                    self._settled_at = time.monotonic() + SETTLE_SECONDS
                self.follow(request.node_id, latest, since)
                self.serve()
            elif self._refused_revision != latest.revision:
                self._refused_revision = latest.revision
                log.warning(
                    "A client with a scoped token has another list of nodes, which could cost other namespaces their "
                    "keys. To change the list, run 'tensorway status' with it and the main token."
                )
            return self.view(latest.revision)

    def _is_within(self, scope: Scope, history: Sequence[MemberList], since: Sequence[MemberList]) -> bool:
        """Even an empty member keeps its placement, since other clients would spread a new one to the rest."""
        if revision := self.terms()[1]:
            return _moves_no_key(since) and static_list.has_placement(history[0], revision)
        # Write-once keys are put to a member as soon as it is back, and its return to the list drops none of them.
        with_write_once = not static_list.keeps_placement(history)
        own, cursor = {name.encode() for name in scope.namespaces if not scope.read_only}, 0
        while True:
            cursor, rows = self._store.list(cursor, None, True, with_write_once)
            if not own.issuperset(row[0] for row in rows):
                return False
            if not cursor:
                return True

    def follow(self, node_id: int, member_list: MemberList, history: Sequence[MemberList]) -> None:
        with self._changed:
            self._store.serve_revision(0)
            self.member_list, self._is_served = member_list, False
            self._changed.notify_all()
        pinned = self._store.usage()[0]["pinned_keys"]
        # A node that stood alone has keys of every owner.
        owns_all = self.terms()[1] and _moves_no_key(history)
        dropped = 0 if owns_all else self._store.keep_owned(owned_throughout(node_id, history))
        self._store.membership = (node_id, member_list.revision)
        if dropped:
            log.info("Dropped %d plain keys, which other nodes own or may have owned.", dropped)
            if (lost := pinned - self._store.usage()[0]["pinned_keys"]) > 0:
                log.warning("%d of those were pinned. Only write-once keys move to another node: pin those.", lost)

    def serve(self) -> None:
        with self._changed:
            assert self.member_list
            self._store.serve_revision(0 if self._is_fenced else self.member_list.revision)
            self._is_served = True
            self._changed.notify_all()
        self.has_joined.set()
        expired = "".join(f" {member.address} has expired." for member in self.member_list.members if member.expired)
        log.info(
            "Serving revision %d, of %d members.%s", self.member_list.number, len(self.member_list.members), expired
        )

    def fence(self, is_fenced: bool) -> None:
        with self._changed:
            self._is_fenced = is_fenced
            serves = self.member_list and self._is_served and not is_fenced
            self._store.serve_revision(self.member_list.revision if self.member_list and serves else 0)
            self._changed.notify_all()

    def ask_members(self) -> list[Answer]:
        mine = self.member_list or MemberList()
        others = [member for member in mine.members if member.id != self.terms()[0] and not member.expired]
        request = MemberListRequest(mine.cluster, mine.number + 1, 0)
        return [_as_answer(reply) for reply in fan_out(lambda member: _ask(member, request), others)]

    def is_running(self, address: str) -> bool:
        try:
            with contextlib.closing(NodeClient(parse_address(address), _TO_PEER)) as node:
                node.connect()
        except AuthenticationError:
            raise AuthenticationError(
                f"The cluster's member {address} has another token than this node. "
                "Put the cluster's token in TENSORWAY_TOKEN, or in the file that TENSORWAY_TOKEN_FILE names."
            ) from None
        except UnavailableError:
            return False
        return True

    def confirm(self, member_list: MemberList, members: Sequence[Member]) -> bool:
        request = MemberListRequest(member_list.cluster, member_list.number, _TO_PEER.timeout * 0.75)
        answers = fan_out(lambda member: _ask(member, request), members)
        for member, answer in zip(members, answers, strict=True):
            if not isinstance(answer, MemberList):
                cause = answer if isinstance(answer, TensorwayError) else "It may be cut off from etcd."
                log.warning(
                    "The member %s has not confirmed revision %d. %s", member.address, member_list.number, cause
                )
        return all(isinstance(answer, MemberList) for answer in answers)

    def await_member_list(self, request: MemberListRequest) -> MemberList | None:
        def has_arrived() -> bool:
            if not self.member_list or self.member_list.cluster != request.cluster:
                return False
            ahead = self.member_list.number - request.number
            return ahead > 0 or (ahead == 0 and ((self._is_served and not self._is_fenced) or not request.until_served))

        with self._changed:
            max_wait = min(request.max_wait, _MAX_WAIT_SECONDS) if request.max_wait > 0 else 0
            return self.member_list if self._changed.wait_for(has_arrived, max_wait) else None

    def recall_weights(self, request: WeightsRequest) -> dict[str, int]:
        with self._changed:
            kept = {address: weight for address, weight in self._weights.items() if address not in request.known}
            self._weights = dict(list((kept | request.known).items())[-2 * MAX_MEMBERS :])
            return {address: kept[address] for address in request.wanted if address in kept}


def _ask(member: Member, request: MemberListRequest) -> MemberList | None:
    with contextlib.closing(NodeClient(parse_address(member.address), _TO_PEER)) as node:
        node.connect()
        answer: MemberList | None = node.ask(request, MemberList | None)
        return answer


def _history_at_members(noted: AdoptRequest) -> Sequence[MemberList]:
    """For a node that has none of a list's values. It is a member only if another still counts it as one."""

    def ask(member: Member) -> View:
        with contextlib.closing(NodeClient(parse_address(member.address), _TO_PEER)) as node:
            node.connect()
            return node.ask(ViewRequest(), View) if node.supports(VIEWS) else View()

    views = fan_out(ask, [member for member in noted.history[0].members if member.id != noted.node_id])
    histories = (view.history for view in views if isinstance(view, View) and view.history)
    return static_list.newest(each for each in histories if not each[0].cluster and each[0].find(noted.node_id))


def _as_answer(reply: MemberList | Exception | None) -> Answer:
    if isinstance(reply, Exception):
        return Answer.NONE_LATER if isinstance(reply.__cause__, ConnectionRefusedError) else Answer.SILENT
    return Answer.LATER if reply else Answer.NONE_LATER


def _moves_no_key(history: Sequence[MemberList]) -> bool:
    """As with a restart or an expiry."""
    return len({frozenset((member.id, member.weight) for member in each.members) for each in history}) == 1
