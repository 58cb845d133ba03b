"""From an address to the node or the cluster behind it, and the questions that go to every node."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from tensorway import _native, settings
from tensorway.cache.attachment import Route
from tensorway.cache.link import Link
from tensorway.cache.messages import ClearRequest, Listed, ListRequest, Page, Stats, StatsRequest
from tensorway.cache.totals import add_up
from tensorway.cluster.address import parse_cache_address
from tensorway.errors import UsageError
from tensorway.units import check_seconds

if TYPE_CHECKING:
    from tensorway.cache.cluster_link import ClusterLink

TRANSPORTS = ("auto", "shm", "tcp", "ucx")
_MAX_TIMEOUT_SECONDS = 30 * 86400.0

Nodes: TypeAlias = "Link | ClusterLink"


def reach(
    address: str | None,
    *,
    transport: str = "auto",
    timeout: float = 2.0,
    token: str | None = None,
    prefers_ucx: bool = False,
) -> Nodes:
    if transport not in TRANSPORTS:
        raise UsageError(f"transport is {transport!r}, and the choices are 'auto', 'shm', 'tcp' and 'ucx'.")
    parsed = parse_cache_address(settings.cache_address() if address is None else address)
    timeout = min(check_seconds(timeout, name="timeout"), _MAX_TIMEOUT_SECONDS)
    route = Route(transport, timeout, token, prefers_ucx and transport == "auto")
    if isinstance(parsed, list) and len(parsed) == 1:
        link = Link(parsed[0], route)
        link.connect()
        return link
    from tensorway.cache.cluster_link import ClusterLink

    return ClusterLink(parsed, route)


def gather_stats(nodes: Nodes) -> Stats:
    def ask(link: Link, revision: int) -> Stats:
        stats: Stats = link.ask(StatsRequest(), Stats)
        return stats

    return ask(nodes, 0) if isinstance(nodes, Link) else add_up(nodes.address, nodes.on_each(ask))


def clear_namespace(nodes: Nodes, namespace: bytes) -> int:
    """Clears every node that answers, and then raises if one did not."""
    counts = []

    def clear(link: Link, revision: int) -> None:
        cursor = 0
        while True:
            page = link.ask(ClearRequest(cursor, namespace, revision), Page)
            if page.moved:
                raise _native.Moved
            counts.append(page.removed)
            if not (cursor := page.cursor):
                return

    if isinstance(nodes, Link):
        clear(nodes, 0)
    else:
        for _, error in nodes.on_each(clear):
            if error:
                raise error
    return sum(counts)


def links_of(nodes: Nodes) -> list[Link]:
    if isinstance(nodes, Link):
        return [nodes]
    return [link for _, link in nodes.on_each(lambda link, _: link) if isinstance(link, Link)]


def list_entries(nodes: Nodes, namespace: bytes | None) -> Iterator[Listed]:
    """One namespace's entries, or all. A key that is written meanwhile may be missed, or come twice."""
    for link in links_of(nodes):
        cursor = 0
        while True:
            page = link.ask(ListRequest(cursor, namespace), Page)
            yield from page.listed
            if not (cursor := page.cursor):
                break
