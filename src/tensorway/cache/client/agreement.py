"""A client's part in a static list: it asks the nodes, and has them adopt one list. See cluster/static_list.py."""

import logging
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorway.cache.client.fan_out import fan_out
from tensorway.cache.client.kept_errors import detached
from tensorway.cache.client.members import Members
from tensorway.cache.messages import VIEWS, AdoptRequest, Offer, View, ViewRequest, WeightsRequest
from tensorway.cluster import static_list
from tensorway.cluster.address import is_loopback
from tensorway.cluster.member_list import Member, MemberList, process_of
from tensorway.cluster.static_list import Witness, is_static
from tensorway.errors import AuthenticationError, UnavailableError, UsageError
from tensorway.net.scope import Scope

_MAX_ROUNDS = 4

log = logging.getLogger(__name__)


class Agreement(NamedTuple):
    history: Sequence[MemberList]
    addresses: dict[int, str]  # by id, where this client reaches each member that it may use
    awaited: list[str]


def ask_views(members: Members, addresses: Sequence[str], *, need_one: bool = True) -> dict[str, View]:
    """By address, of the nodes that answer."""

    def ask(address: str) -> View:
        node = members.node(address)
        node.ensure_connected()
        return node.ask(ViewRequest(), View) if node.supports(VIEWS) else View()

    answers = fan_out(ask, addresses)
    views = {address: view for address, view in zip(addresses, answers, strict=True) if isinstance(view, View)}
    if need_one and not views:
        raise detached(next(error for error in answers if isinstance(error, Exception)))
    return views


def agree(
    members: Members,
    seeds: Sequence[str],
    views: dict[str, View],
    history: Sequence[MemberList],
    *,
    may_remove: bool,
    scope: Scope | None,
) -> Agreement:
    """With `may_remove`, a member that is down and not among the seeds leaves the list. A scope changes no member."""
    _refuse_repeats(members, views)
    for _ in range(_MAX_ROUNDS):
        history = static_list.newest([history, *(view.history for view in views.values())])
        latest = history[0] if history else MemberList()
        unlisted = _unlisted(latest, seeds, views)
        views |= ask_views(members, [address for address in unlisted if address not in views], need_one=False)
        if static_list.newest([history, *(view.history for view in views.values())]) is not history:
            continue  # One of those knows more.
        witnesses = _identify(members, seeds, views, latest)
        if scope and history:
            witnesses = _only_members(witnesses, latest, seeds)
        if not witnesses:
            raise UnavailableError(f"No member of {','.join(seeds)} answers. The client reconnects once one is back.")
        present = {witness.id for witness in witnesses}
        missing = [member for member in latest.members if member.id not in present]
        # A client that lists only some of those that are up says nothing about the rest.
        removes = may_remove and not scope and all(witness.address in seeds for witness in witnesses)
        absent = [member for member in missing if member.address in seeds or not removes]
        if not history:
            absent = _recall(members, seeds, witnesses)
        proposal = static_list.next_history(history, witnesses, absent)
        # A node that took the list alone would have the next client with the main token spread it.
        if scope and not history and False in _propose(members, witnesses, proposal, is_trial=True).values():
            raise AuthenticationError(
                f"This token's scope is {scope}, so it cannot make a list of nodes that others use. {_remedy(seeds)}"
            )
        answers = _propose(members, witnesses, proposal)
        if all(view.revision <= proposal[0].revision for view in answers.values()):
            break
        views = ask_views(members, list(views), need_one=False)
    else:
        raise UnavailableError(f"Other clients keep changing the members of {','.join(seeds)}. Try again.")
    if removed := [member.address for member in missing if not proposal[0].find(member.id)]:
        log.warning("%s is down and not in this client's list, so it has left the cluster.", ", ".join(removed))
    told = {witness.id for witness in witnesses if witness.address in answers or not witness.process}
    if any(member.id not in told for each in (latest, *proposal[:2]) for member in each.members):
        # That node may only be frozen, and other clients read its memory until they hear of the change.
        time.sleep(max((view.settling for view in answers.values()), default=0.0))
    # An address that another client wrote, such as localhost, is used only once its node has been seen there.
    addresses = {
        member.id: member.address for member in absent if member.address in seeds and member.address not in views
    }
    addresses |= {witness.id: witness.address for witness in witnesses}
    awaited = {*seeds, *(member.address for member in absent if member.address in unlisted)}
    return Agreement(proposal, addresses, sorted(awaited - views.keys() - set(addresses.values())))


def rejoin(members: Members, address: str, view: View, *, may_leave: bool) -> Sequence[MemberList]:
    """The history for a node that stands alone, if that is only because the rest of its list was down at its start."""
    if not view.noted:
        return ()
    last, node_id = view.noted
    views = ask_views(members, [each.address for each in last.members if each.id != node_id], need_one=False)
    histories = [each.history for each in views.values() if each.history and not _is_in_etcd(each)]
    if with_it := [history for history in histories if history[0].find(node_id)]:
        return static_list.newest(with_it)
    was_removed = any(history[0].number > last.number for history in histories)
    if was_removed or not may_leave:
        return ()
    log.warning("No other member of the last list of %s answers as one, so it goes on without them.", address)
    [witness] = _identify(members, [address], {address: view}, last)
    return static_list.alone_after(last, witness)


def _unlisted(latest: MemberList, seeds: Sequence[str], views: dict[str, View]) -> list[str]:
    """The addresses of the members that are not among the seeds, in any spelling."""
    seen = {view.node_id for view in views.values() if is_static(view.revision)}
    return [member.address for member in latest.members if member.id not in seen and member.address not in seeds]


def _identify(members: Members, seeds: Sequence[str], views: dict[str, View], latest: MemberList) -> list[Witness]:
    """A node's id is the one stored with its values; else that of the member at its address; else a new one."""
    # One node may answer at two addresses: this client's, which comes first, and the one in the list.
    spellings: dict[bytes, list[str]] = {}
    for address in views:
        spellings.setdefault(_offer(members, address).instance, []).append(address)
    id_at = {member.address: member.id for member in latest.members}
    witnesses: dict[int, Witness] = {}
    # Those that have an id with their values choose first.
    for names in sorted(spellings.values(), key=lambda names: not is_static(views[names[0]].revision)):
        address, view, offer = names[0], views[names[0]], _offer(members, names[0])
        if is_static(view.revision) and view.node_id not in witnesses:
            node_id, revision = view.node_id, view.revision
        elif vacant := [id_at[name] for name in names if name in id_at and id_at[name] not in witnesses]:
            node_id, revision = vacant[0], 0
        else:
            node_id, revision = static_list.new_id(address, {*witnesses, *id_at.values()}), 0
        # Something else may answer at an address that another client wrote, and above all at localhost.
        is_doubtful = is_loopback(address) and not revision and not any(map(is_loopback, seeds))
        if address in seeds or (latest.find(node_id) and not is_doubtful and not _is_in_etcd(view)):
            process = process_of(offer.instance) if VIEWS in offer.capabilities else 0
            witnesses[node_id] = Witness(node_id, address, offer.capacity_bytes, process, revision)
    return list(witnesses.values())


def _recall(members: Members, seeds: Sequence[str], witnesses: Sequence[Witness]) -> list[Member]:
    """The seeds that are down, when no node has a list. Clients of the first release leave their weights behind."""
    known = {witness.address: witness.weight for witness in witnesses}
    wanted = [address for address in seeds if address not in known]
    request, weights = WeightsRequest(known, wanted), dict[str, int]()
    for recalled in fan_out(lambda address: members.node(address).ask(request, dict[str, int]), list(known)):
        weights |= {} if isinstance(recalled, Exception) else recalled
    unknown = [address for address in wanted if address not in weights]
    if unknown and any(witness.revision or not witness.process for witness in witnesses):
        raise UnavailableError(
            f"The node at {unknown[0]} is down, and its share of the keys is not known, since the others have "
            "restarted. Start it, or take it out of the list."
        )
    return [Member(static_list.new_id(address, set()), address, weight) for address, weight in weights.items()]


def _only_members(witnesses: Sequence[Witness], latest: MemberList, seeds: Sequence[str]) -> list[Witness]:
    known = {(member.id, member.weight) for member in latest.members}
    for address in (each.address for each in witnesses if (each.id, each.weight) not in known):
        log.warning("%s is not a member at its present size, and a scoped token adds none. %s", address, _remedy(seeds))
    return [each for each in witnesses if (each.id, each.weight) in known]


def _remedy(seeds: Sequence[str]) -> str:
    return f"Run 'tensorway status --address {','.join(seeds)}' with the main token."


def _propose(
    members: Members, witnesses: Iterable[Witness], history: Sequence[MemberList], *, is_trial: bool = False
) -> dict[str, Any]:
    """A node that fails now serves an older revision, so the next call that needs it starts another round."""
    takers, reply = [witness for witness in witnesses if witness.process], bool if is_trial else View
    answers = fan_out(
        lambda each: members.node(each.address).ask(AdoptRequest(each.id, history, is_trial), reply), takers
    )
    return {each.address: answer for each, answer in zip(takers, answers, strict=True) if isinstance(answer, reply)}


def _refuse_repeats(members: Members, addresses: Iterable[str]) -> None:
    seen: dict[bytes, str] = {}
    for address in addresses:
        if (other := seen.setdefault(_offer(members, address).instance, address)) != address:
            raise UsageError(f"{other} and {address} are the same node. List it once.")


def _offer(members: Members, address: str) -> Offer:
    offer = members.node(address).offer
    assert offer
    return offer


def _is_in_etcd(view: View) -> bool:
    return bool(view.history and view.history[0].cluster)
