"""Asks the cache about waiting requests, on threads of its own, so that vLLM's scheduler never waits for a node."""

import time
from concurrent import futures
from typing import Any

import msgspec

from tensorway.engines.connection import LEASE_SECONDS, Connection
from tensorway.engines.keys import digest
from tensorway.engines.vllm import compat
from tensorway.engines.vllm.chain import Chain, Groups, Match
from tensorway.engines.vllm.identity import Identity
from tensorway.engines.vllm.metrics import Meter

HANDOVER_FIELD = "tensorway"
MAX_KEYS_TO_WATCH = 64
_THREADS = 32
_POLL_SECONDS = 0.01
# A healthy node answers within this, which spares the request a whole step's delay.
_GRACE_SECONDS = 0.001


class Handover(msgspec.Struct):
    """What a prefiller tells a decoder, in `kv_transfer_params`."""

    model: str
    tokens: int
    ahead: list[str]
    """A key from each save that was under way. While these go on arriving, the prefiller is alive."""


class Lookup:
    """One request's. A search never waits for a prefiller: it ends, and is started again."""

    def __init__(self, request: Any, identity: Identity, adapter: str | None, *, loads: bool) -> None:
        self.request = request
        self.identity = identity
        self.adapter = adapter
        self.loads = loads
        self.chain: Chain | None = None
        self.handover: Handover | None = None
        self.job: futures.Future[Match | None] | None = None
        self.poll_at = 0.0
        self.arrived = -1
        self.deadline = 0.0


class Searcher:
    def __init__(self, groups: Groups, connection: Connection, meter: Meter, *, timeout: float, saves: bool) -> None:
        self._groups = groups
        self._connection = connection
        self._meter = meter
        self._timeout = timeout
        self._saves = saves
        self._threads = futures.ThreadPoolExecutor(_THREADS, "tensorway-lookup")
        self._started = 0

    def next_step(self) -> None:
        self._started = 0

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def read_handover(self, request: Any) -> Handover | None:
        """The field comes from the request's sender, who can only make its own request wait."""
        given = request.kv_transfer_params.get(HANDOVER_FIELD) if isinstance(request.kv_transfer_params, dict) else None
        try:
            handover: Handover | None = msgspec.convert(given, Handover | None)
        except msgspec.ValidationError:
            self._connection.warn("A request's kv_transfer_params are ignored. Pass on a prefiller's as they are.")
            return None
        return handover if handover and 0 < handover.tokens < request.num_prompt_tokens else None

    def poll(self, lookup: Lookup) -> Match | None:
        """Returns None until the answer is in."""
        if compat.skips_cache(lookup.request):
            # vLLM does not wait for such a request's answer, and it is still worth saving.
            lookup.chain = self._chain(lookup)
            return Match()
        if lookup.job is None:
            # vLLM goes on down its queue while the first request waits, and leases for the last would lapse unused.
            if self._started >= 2 * _THREADS or time.monotonic() < lookup.poll_at:
                return None
            lookup.job = self._threads.submit(self._search, lookup, lookup.request.num_tokens)
            if not self._started:
                futures.wait([lookup.job], _GRACE_SECONDS)
            self._started += 1
        if not lookup.job.done():
            return None
        if (match := lookup.job.result()) is None:
            lookup.job, lookup.poll_at = None, time.monotonic() + _POLL_SECONDS
        return match

    def _chain(self, lookup: Lookup) -> Chain:
        return Chain(lookup.request, lookup.identity.scheme(lookup.adapter), self._groups, lookup.identity.parts)

    def _search(self, lookup: Lookup, tokens: int) -> Match | None:
        start, groups = time.monotonic(), self._groups
        try:
            if lookup.chain is None:
                lookup.identity.agree()
                lookup.chain = self._chain(lookup)
            if lookup.handover:
                if self._has_arrived(lookup, lookup.chain, lookup.handover):
                    stored = groups.floor(lookup.handover.tokens - groups.lookahead)
                    return Match(lookup.handover.tokens, stored, handed_over=True)
                if time.monotonic() < lookup.deadline:
                    return None
                self._meter.add("handover", failures=1)
                self._connection.warn(
                    "A prefiller's KV did not arrive, so this engine prefills the prompt again. Check that both use "
                    "the same cache, weights and settings, and that the prefiller is alive."
                )
            return lookup.chain.match(self._connection, groups.reusable(tokens), lease=lookup.loads, mark=self._saves)
        except Exception:
            self._meter.add("lookup", failures=1)
            self._connection.warn("Tensorway could not look a prompt up, and it is recomputed.", with_traceback=True)
            lookup.chain = None
            return Match()
        finally:
            self._meter.add("lookup", seconds=time.monotonic() - start)

    def _has_arrived(self, lookup: Lookup, chain: Chain, handover: Handover) -> bool:
        """Puts the deadline off whenever more has."""
        if handover.model != digest(chain.scheme):
            return False
        keys = chain.stored_keys(self._groups.all, handover.tokens, handover=handover.tokens)
        watched = keys[:: -(len(keys) // MAX_KEYS_TO_WATCH + 1)]
        ahead = [key for key in handover.ahead[:MAX_KEYS_TO_WATCH] if 0 < len(key) < 200 and key.isascii()]
        present = self._connection.exists(watched + ahead)
        if sum(present) > lookup.arrived:
            lookup.arrived, lookup.deadline = sum(present), time.monotonic() + self._timeout
        return all(present[: len(watched)]) and self._connection.match_prefix(keys, lease=LEASE_SECONDS) == len(keys)
