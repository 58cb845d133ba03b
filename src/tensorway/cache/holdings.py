"""The cache's part in a node's membership: which revision it serves, and which keys it may keep."""

import contextlib
import logging
import threading
from collections.abc import Sequence

from tensorway import _native
from tensorway.cache.attachment import Route
from tensorway.cache.fan_out import fan_out
from tensorway.cache.link import Link
from tensorway.cache.messages import RosterRequest, WeightsRequest
from tensorway.cluster.address import MAX_MEMBERS
from tensorway.cluster.roster import Member, Roster, owned_throughout
from tensorway.errors import AuthenticationError, TensorwayError, UnavailableError
from tensorway.net.address import parse_address

_TO_PEER = Route("tcp", timeout=2.0)
_MAX_PATIENCE_SECONDS = 10.0

log = logging.getLogger(__name__)


class Holdings:
    def __init__(self, store: _native.Store) -> None:
        self.roster: Roster | None = None
        self._store = store
        self._is_served = False
        self._changed = threading.Condition()
        self._weights: dict[str, int] = {}

    def terms(self) -> tuple[int, int]:
        return self._store.membership

    def stand_alone(self) -> None:
        """From here on nothing says who owns these values, so a cluster will not have them."""
        self._store.membership = (self.terms()[0], 0)

    def follow(self, node_id: int, roster: Roster, history: Sequence[Roster]) -> None:
        self._store.serve_revision(0)
        with self._changed:
            self.roster, self._is_served = roster, False
            self._changed.notify_all()
        # A restart or a lapse moves no key, and needs no scan.
        placements = {frozenset((member.id, member.weight) for member in earlier.members) for earlier in history}
        dropped = 0 if len(placements) == 1 else self._store.keep_owned(owned_throughout(node_id, history))
        self._store.membership = (node_id, roster.revision)
        if dropped:
            log.info("Dropped %d keys, which other nodes own or may have owned.", dropped)

    def serve(self) -> None:
        with self._changed:
            assert self.roster
            self._store.serve_revision(self.roster.revision)
            self._is_served = True
            self._changed.notify_all()
        lapsed = "".join(f" {member.address} has lapsed." for member in self.roster.members if member.lapsed)
        log.info("Serving revision %d, of %d members.%s", self.roster.number, len(self.roster.members), lapsed)

    def is_running(self, address: str) -> bool:
        try:
            with contextlib.closing(Link(parse_address(address), _TO_PEER)) as link:
                link.connect()
        except AuthenticationError:
            raise AuthenticationError(
                f"The cluster's member {address} has another token than this node. "
                "Put the cluster's token in TENSORWAY_TOKEN, or in the file that TENSORWAY_TOKEN_FILE names."
            ) from None
        except UnavailableError:
            return False
        return True

    def confirm(self, roster: Roster, members: Sequence[Member]) -> bool:
        def ask(member: Member) -> Roster | None:
            with contextlib.closing(Link(parse_address(member.address), _TO_PEER)) as link:
                link.connect()
                request = RosterRequest(roster.cluster, roster.number, _TO_PEER.timeout * 0.75)
                answer: Roster | None = link.ask(request, Roster | None)
                return answer

        answers = fan_out(ask, members)
        for member, answer in zip(members, answers, strict=True):
            if not isinstance(answer, Roster):
                cause = answer if isinstance(answer, TensorwayError) else "It may be cut off from etcd."
                log.warning("The member %s has not confirmed revision %d. %s", member.address, roster.number, cause)
        return all(isinstance(answer, Roster) for answer in answers)

    def await_roster(self, request: RosterRequest) -> Roster | None:
        def has_arrived() -> bool:
            if not self.roster or self.roster.cluster != request.cluster:
                return False
            ahead = self.roster.number - request.number
            return ahead > 0 or (ahead == 0 and (self._is_served or not request.until_served))

        with self._changed:
            patience = min(request.patience, _MAX_PATIENCE_SECONDS) if request.patience > 0 else 0
            return self.roster if self._changed.wait_for(has_arrived, patience) else None

    def recall_weights(self, request: WeightsRequest) -> dict[str, int]:
        with self._changed:
            kept = {address: weight for address, weight in self._weights.items() if address not in request.known}
            self._weights = dict(list((kept | request.known).items())[-2 * MAX_MEMBERS :])
            return {address: kept[address] for address in request.wanted if address in kept}
