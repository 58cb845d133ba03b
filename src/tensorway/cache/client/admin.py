"""The questions that go to every node: statistics, listing and clearing."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorway import _native
from tensorway.cache.client.node_client import NodeClient
from tensorway.cache.client.router import Router, raise_first
from tensorway.cache.client.totals import add_up
from tensorway.cache.messages import CLEAR_ALL, WRITE_ONCE, ClearRequest, Listed, ListRequest, Page, Stats, StatsRequest
from tensorway.errors import UnavailableError


def gather_stats(router: Router) -> Stats:
    def ask(node: NodeClient, revision: int) -> Stats:
        stats: Stats = node.ask(StatsRequest(), Stats)
        return stats

    router.reports.send()
    node = router.members.map.standalone
    return ask(node, 0) if node else add_up(router.address, router.on_each(ask))


def stalled_disks(stats: Mapping[str, Any], address: str) -> list[str]:
    """The addresses of the nodes whose disks do not answer."""
    members = stats.get("members", [{"address": address, "stats": stats}])
    return [each["address"] for each in members if each["stats"] and each["stats"].get("disk", {}).get("stalled")]


def clear_namespace(router: Router, namespace: bytes | None, *, plain: bool = True, write_once: bool = True) -> int:
    """One namespace, or all that the token opens. Clears every node that answers, and then raises if one did not."""
    counts, spaces = [], _in_scope(router, namespace, writes=True)

    def clear(node: NodeClient, revision: int) -> None:
        node.ensure_connected()
        if not plain and not node.supports(WRITE_ONCE):
            return
        can_clear = None not in spaces or node.supports(CLEAR_ALL)
        for space in spaces if can_clear else {entry.namespace for entry in _entries_of(node, None)}:
            for page in _pages(node, ClearRequest(0, space, revision if plain else 0, plain, write_once)):
                if page.moved:
                    raise _native.Moved
                counts.append(page.removed)

    errors = [error for _, error in router.on_each(clear) if error]
    if write_once and any(counts) and not errors and not router.members.map.standalone:
        # A copy that was on its way has landed by now, or its sender will see that the value is gone.
        plain = False
        errors = [error for _, error in router.on_each(clear) if error]
    raise_first(errors)
    return sum(counts)


def nodes_of(router: Router) -> list[NodeClient]:
    return [node for node in router.members.map.nodes if node]


def list_entries(router: Router, namespace: bytes | None) -> Iterator[Listed]:
    """Of one namespace, or all that the token opens. A key that is written meanwhile may be missed, or come twice.

    A write-once router lists only such keys, once for each copy, and passes over the nodes that are down.
    """
    spaces, plain = _in_scope(router, namespace, writes=False), not router.is_write_once

    def entries() -> Iterator[Listed]:
        for node in nodes_of(router):
            with contextlib.suppress(*[] if plain else [UnavailableError]):
                for space in spaces:
                    yield from (entry for entry in _entries_of(node, space, plain) if plain or entry.write_once)

    return entries()


def _in_scope(router: Router, namespace: bytes | None, *, writes: bool) -> Sequence[bytes | None]:
    if not router.scope:
        return [namespace]
    spaces = [name.encode() for name in router.scope.namespaces] if namespace is None else [namespace]
    for space in spaces:
        router.check_scope(space, writes=writes)
    return spaces


def _entries_of(node: NodeClient, namespace: bytes | None, plain: bool = True) -> Iterator[Listed]:
    return (entry for page in _pages(node, ListRequest(0, namespace, plain, True)) for entry in page.listed)


def _pages(node: NodeClient, request: ListRequest | ClearRequest) -> Iterator[Page]:
    while True:
        yield (page := node.ask(request, Page))
        if not page.cursor:
            return
        request.cursor = page.cursor
