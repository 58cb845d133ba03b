"""Copies write-once values between this node and the other members, as a client of both."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tensorway._native import Batch, Call, Counting
from tensorway.cache.client.members import Members
from tensorway.cache.client.node_client import NodeClient
from tensorway.cache.client.pool import ClientOptions
from tensorway.cache.messages import KEYS_PER_REQUEST, WRITE_ONCE, DescribeRequest, Listed, View, ViewRequest
from tensorway.cluster.member_list import MemberList
from tensorway.errors import TensorwayError
from tensorway.units import MIB

# The most that a copy holds in this process at once, unless one value is larger.
_CHUNK_BYTES = 8 * MIB
_OPTIONS = ClientOptions("tcp", timeout=5.0)


class Copied(NamedTuple):
    sent: list[Listed]
    present: list[Listed]  # The target had them.


class Peers:
    """One thread's connections, for as long as it has work. A member is known by its number in `member_list`."""

    def __init__(self, own_address: str, *, gives_way: bool = True) -> None:
        self._clients = Members(_OPTIONS)
        self._own_address, self._gives_way = own_address, gives_way
        self.here = self._clients.node(own_address)
        self.member_list = MemberList()

    def close(self) -> None:
        self._clients.close()

    def begin(self, member_list: MemberList, node_id: int) -> None:
        """Forgets which members could be used."""
        if member_list != self.member_list:
            self._clients.adopt(member_list, keep=[self._own_address])
        self.member_list = member_list
        self.own_number = next((n for n, member in enumerate(member_list.members) if member.id == node_id), -1)
        self.unusable: set[int] = set()
        self._usable: dict[int, NodeClient] = {}

    def node(self, number: int) -> NodeClient | None:
        """What probe() said when it was first asked."""
        if number not in self._usable and number not in self.unusable:
            if node := self.probe(number):
                self._usable[number] = node
            else:
                self.unusable.add(number)
        return None if number in self.unusable else self._usable[number]

    def probe(self, number: int, *, even_if_drained: bool = False) -> NodeClient | None:
        """None if it is down or drained, or another node answers at its address."""
        if node := self._clients.map.nodes[number]:
            with contextlib.suppress(TensorwayError):
                node.ensure_connected()
                if node.supports(WRITE_ONCE):
                    view = node.ask(ViewRequest(self.member_list.revision), View)
                    is_that_member = view.node_id in (self.member_list.members[number].id, 0)
                    return node if is_that_member and (even_if_drained or not view.is_drained) else None
        return None

    def at_rank(self, entries: Sequence[Listed], rank: int, without: Collection[int] = ()) -> dict[int, list[Listed]]:
        """By the usable member that has this place in their order. They must be of one namespace."""
        by_key, placement = {entry.key: entry for entry in entries}, self._clients.map.placement
        while by_key and placement:
            batch = batch_of(entries[0].namespace, list(by_key))
            parts = batch.along_order(placement, [*self.unusable, *without], rank, rank + 1)
            if all(part.member == self.own_number or self.node(part.member) for part in parts):
                return {part.member: [by_key[key] for key in part.keys()] for part in parts}  # noqa: SIM118
        return {}

    def send(self, number: int, entries: Sequence[Listed]) -> Copied:
        """From this node to that member. One that fails is unusable."""
        copied = Copied([], [])
        try:
            if target := self.node(number):
                self.copy(self.here, target, entries, copied)
        except TensorwayError:
            self.unusable.add(number)
        return copied

    def hand_to_rank(self, entries: Sequence[Listed], rank: int) -> Copied:
        """To the member that has this place among the others. When that one fails, the next takes its place."""
        copied = Copied([], [])
        while shares := self.at_rank(entries, rank, [self.own_number]):
            for number, share in shares.items():
                sent, present = self.send(number, share)
                copied.sent.extend(sent)
                copied.present.extend(present)
            entries = [entry for number in shares.keys() & self.unusable for entry in shares[number]]
        return copied

    def copy(self, source: NodeClient, target: NodeClient, entries: Sequence[Listed], copied: Copied) -> None:
        """Those that the target lacks, or has with a lesser pin. They must be of one namespace."""
        for chunk in _chunks(entries):
            began = time.monotonic()
            there = _pins(target, chunk)
            copied.present.extend(entry for entry in chunk if there.get(entry.key, -1) >= entry.pin)
            stored = _move(source, target, [entry for entry in chunk if there.get(entry.key, -1) < entry.pin])
            remaining = _pins(source, stored)
            copied.sent.extend(entry for entry in stored if entry.key in remaining)
            # A delete that came meanwhile may have been to the target first. But a pin that this copy did not bring
            # shows that the source has handed the value over.
            gone = [entry for entry in stored if entry.key not in remaining]
            there = _pins(target, gone)
            delete(target, [entry for entry in gone if there.get(entry.key, 0) <= entry.pin])
            if self._gives_way and stored:
                time.sleep(min(time.monotonic() - began, 1.0))


def batch_of(namespace: bytes, keys: list[bytes], values: Sequence[bytes] | None = None) -> Batch:
    batch = Batch(namespace, keys, values)
    batch.mark_write_once()
    return batch


def describe(node: NodeClient, namespace: bytes, keys: list[bytes]) -> list[Listed]:
    entries: list[Listed] = node.ask(DescribeRequest(namespace, keys), list[Listed])
    return entries


def delete(node: NodeClient, entries: Sequence[Listed]) -> None:
    """They must be of one namespace."""
    if entries:
        node.run(Call.DELETE, batch_of(entries[0].namespace, [entry.key for entry in entries]))


def _pins(node: NodeClient, entries: Sequence[Listed]) -> dict[bytes, int]:
    """By key, of those that the node has."""
    keys = [entry.key for entry in entries]
    return {entry.key: entry.pin for entry in describe(node, entries[0].namespace, keys)} if keys else {}


def _move(source: NodeClient, target: NodeClient, entries: Sequence[Listed]) -> list[Listed]:
    """With their pins, and what is left of their TTLs. Returns those that the target has stored."""
    by_key, alike = {entry.key: entry for entry in entries}, defaultdict[tuple[float, int], list[Listed]](list)
    for now in describe(source, entries[0].namespace, list(by_key)) if entries else ():
        if now.ttl != 0:
            # Whole seconds, so that few puts carry them all.
            ttl = math.floor(now.ttl) if now.ttl and now.ttl > 10 else now.ttl or 0.0
            alike[ttl, min(now.pin, by_key[now.key].pin)].append(by_key[now.key])
    return [entry for (ttl, pin), same in alike.items() for entry in _move_bytes(source, target, same, ttl, pin)]


def _move_bytes(source: NodeClient, target: NodeClient, entries: list[Listed], ttl: float, pin: int) -> list[Listed]:
    namespace = entries[0].namespace
    reading = batch_of(namespace, [entry.key for entry in entries])
    reading.counting = Counting.NOTHING
    reading.expect_bytes()
    source.run(Call.GET, reading)
    found = [(entry, value) for entry, value in zip(entries, reading.values(), strict=True) if value is not None]
    writing = batch_of(namespace, [entry.key for entry, _ in found], [value for _, value in found])
    writing.pin = pin
    target.run(Call.PUT, writing, ttl)
    return [entry for (entry, _), status in zip(found, writing.statuses(), strict=True) if not status]


def _chunks(entries: Sequence[Listed]) -> Iterator[list[Listed]]:
    chunk, size = list[Listed](), 0
    for entry in entries:
        if chunk and (len(chunk) == KEYS_PER_REQUEST or size + entry.size > _CHUNK_BYTES):
            yield chunk
            chunk, size = [], 0
        chunk.append(entry)
        size += entry.size
    if chunk:
        yield chunk
