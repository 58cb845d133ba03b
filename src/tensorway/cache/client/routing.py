"""From an address and options to a connected router."""

import operator

from tensorway import settings
from tensorway.cache.client.discovery import Alone, Discovery, FromEtcd, FromNodes
from tensorway.cache.client.members import Members
from tensorway.cache.client.pool import ClientOptions
from tensorway.cache.client.router import Router, own_scope
from tensorway.cache.client.write_once import WriteOnceRouter
from tensorway.cache.messages import MAX_REPLICAS
from tensorway.cluster.address import EtcdAddress, parse_cache_address
from tensorway.errors import UsageError
from tensorway.units import check_seconds

TRANSPORTS = ("auto", "shm", "tcp", "ucx")
_MAX_TIMEOUT_SECONDS = 30 * 86400.0


def reach(
    address: str | None,
    *,
    transport: str = "auto",
    timeout: float = 2.0,
    write_once: bool = False,
    replicas: int = 1,
    token: str | None = None,
    prefers_ucx: bool = False,
    may_remove: bool = False,
    alone: bool = False,
    lazily: bool = False,
) -> Router:
    """`may_remove` lets a static list lose the members that are down and not in `address`, which a command that only
    looks must not do. `alone` takes the first node by itself, whatever cluster it is in.
    """
    if transport not in TRANSPORTS:
        raise UsageError(f"transport is {transport!r}, and the choices are 'auto', 'shm', 'tcp' and 'ucx'.")
    replicas = _check_replicas(replicas, write_once)
    parsed = parse_cache_address(settings.cache_address() if address is None else address)
    timeout = min(check_seconds(timeout, name="timeout"), _MAX_TIMEOUT_SECONDS)
    members = Members(ClientOptions(transport, timeout, token, prefers_ucx and transport == "auto"))
    discovery: Discovery
    if isinstance(parsed, EtcdAddress):
        shown, discovery = str(parsed), FromEtcd(parsed, members)
    else:
        seeds = [str(each) for each in parsed]
        shown = ",".join(seeds)
        scope = own_scope(token)
        discovery = Alone(seeds[0], members) if alone else FromNodes(seeds, members, may_remove=may_remove, scope=scope)
    router = WriteOnceRouter(shown, members, discovery, replicas) if write_once else Router(shown, members, discovery)
    router.connect(lazily=lazily)
    return router


def _check_replicas(replicas: int, write_once: bool) -> int:
    if not 1 <= operator.index(replicas) <= MAX_REPLICAS:
        raise UsageError(f"replicas is {replicas}. Pass a number from 1 to {MAX_REPLICAS}.")
    if replicas > 1 and not write_once:
        raise UsageError(
            "A plain key has one owner, so that no old copy is ever read. For replicas, pass write_once=True."
        )
    return operator.index(replicas)
