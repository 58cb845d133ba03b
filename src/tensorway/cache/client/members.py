"""The members that a client knows, and its NodeClient for each."""

import threading
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec

from tensorway import _native, forks
from tensorway.cache.client.fan_out import fan_out
from tensorway.cache.client.kept_errors import detached
from tensorway.cache.client.node_client import NodeClient
from tensorway.cache.client.pool import ClientOptions
from tensorway.cluster.member_list import STATIC, MemberList
from tensorway.errors import UnavailableError, UsageError
from tensorway.net.address import parse_address

_UNSERVED = STATIC + 1  # No list has this revision.


class MemberMap(NamedTuple):
    """A call works from one of these throughout. `nodes` has None for a member that must not be used."""

    member_list: MemberList
    placement: _native.Placement | None
    nodes: list[NodeClient | None]
    # The node, if it is in no cluster.
    standalone: NodeClient | None = None


class Members:
    """Safe across threads and fork."""

    def __init__(self, options: ClientOptions) -> None:
        self.map = MemberMap(MemberList(), None, [])
        self.options = options
        self.is_closed = False
        self._nodes: dict[str, NodeClient] = {}
        self.forget_parent()
        forks.track(self)

    def forget_parent(self) -> None:
        self.lock = threading.RLock()

    def check_open(self) -> None:
        if self.is_closed:
            raise UsageError("This client is closed. Make another with tensorway.connect().")

    def node(self, address: str) -> NodeClient:
        with self.lock:
            self.check_open()
            if address not in self._nodes:
                self._nodes[address] = NodeClient(parse_address(address), self.options)
            return self._nodes[address]

    def adopt(
        self, member_list: MemberList, addresses: Mapping[int, str] | None = None, *, keep: Collection[str] = ()
    ) -> None:
        """`addresses` says by id where this client reaches each member, if not at its own. `keep` stays connected."""
        if addresses is None:
            addresses = {member.id: member.address for member in member_list.members if not member.expired}
        with self.lock:
            nodes = [self.node(addresses[each.id]) if each.id in addresses else None for each in member_list.members]
            if (member_list, nodes) != (self.map.member_list, self.map.nodes):
                standalone = nodes[0] if member_list.is_standalone else None
                self.map = MemberMap(member_list, member_list.placement() if nodes else None, nodes, standalone)
            for address in self._nodes.keys() - {*addresses.values(), *keep}:
                self._nodes.pop(address).close()

    def adopt_if_later(self, member_list: MemberList) -> None:
        with self.lock:
            if member_list.is_after(self.map.member_list):
                self.adopt(member_list)

    def suspend(self, known: MemberMap, later: MemberList) -> None:
        """Reads no more plain keys by `known`, not even from the memory of a frozen node that still serves it."""
        with self.lock:
            if self.map is known:
                # A node of the first release checks no revision.
                pairs = zip(known.member_list.members, known.nodes, strict=True)
                nodes = [node if later.find(member.id) else None for member, node in pairs]
                self.map = MemberMap(
                    msgspec.structs.replace(known.member_list, revision=_UNSERVED), known.placement, nodes
                )

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            for node in self._nodes.values():
                node.close()


def dial(nodes: Sequence[NodeClient], at_once: int) -> None:
    """Dials groups until a node answers. Raises if all are down, or if one answers but cannot be used."""
    errors: dict[NodeClient, Exception] = {}
    for start in range(0, len(nodes), at_once):
        group = [node for node in nodes[start : start + at_once] if node.pool.broken and not node.is_down]
        results = fan_out(NodeClient.connect, group)
        errors |= {node: error for node, error in zip(group, results, strict=True) if error}
        if any(node.offer for node in group) or not all(isinstance(each, UnavailableError) for each in results):
            break
    for node, error in errors.items():
        if not isinstance(error, UnavailableError) or len(errors) == len(nodes) or node.offer:
            raise detached(error)
    for node, error in errors.items():
        node.note_down(error)
