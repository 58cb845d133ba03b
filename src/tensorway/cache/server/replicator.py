"""Moves a node's write-once values to where they belong: forward after a read, onto this host, and away in a drain.

One thread does what clients ask for, from a bounded queue, and rests for as long as it has worked. A drain has its own.
"""

import contextlib
import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Iterator, Sequence

import msgspec

from tensorway import _native
from tensorway.cache.messages import LOOK_AHEAD, MAX_REPLICAS, CopyRequest, CopyStats, Listed
from tensorway.cache.server.local_copies import LocalCopies
from tensorway.cache.server.ownership import Ownership
from tensorway.cache.server.peers import Copied, Peers, batch_of, delete, describe
from tensorway.errors import TensorwayError

_MAX_QUEUED = 256
_IDLE_SECONDS = 2.0
# Pins may come and go without changing their number, so they are looked over this often in any case.
_PIN_CHECK_SECONDS = 30.0
# Clients go on putting during a drain, so it cannot wait for the node to be empty.
_DRAIN_PASSES = 3

log = logging.getLogger(__name__)


class Replicator:
    def __init__(self, store: _native.CacheStore, ownership: Ownership, own_address: str, memory_bytes: int) -> None:
        self._store, self._ownership, self._own_address = store, ownership, own_address
        self._local = LocalCopies(memory_bytes)
        self._requests = queue.Queue[CopyRequest](_MAX_QUEUED)
        self._counts = dict.fromkeys(("forwarded", "handed_off", "fetched", "dropped_requests", "left_behind"), 0)
        self._drain: threading.Thread | None = None
        self._lock = threading.Lock()
        # One job at a time, since a copy whose source vanishes meanwhile is taken back, as after a delete.
        self._working = threading.Lock()
        self._stops_at = math.inf
        # How the pins stood when they were last seen to, and the members that had copies of them.
        self._pins_seen: object = None
        self._pin_holders: set[int] = set()
        threading.Thread(target=self._run, name="tensorway-copy", daemon=True).start()

    def describe(self, namespace: bytes, keys: list[bytes]) -> list[Listed]:
        return [Listed.of_row(row) for row in self._store.describe(batch_of(namespace, keys))]

    def submit(self, request: CopyRequest) -> None:
        try:
            self._requests.put_nowait(request)
        except queue.Full:
            self._counts["dropped_requests"] += 1

    def start_drain(self, *, gives_way: bool = True) -> threading.Thread:
        with self._lock:
            if not self._drain or not self._drain.is_alive():
                self._ownership.is_drained = True
                self._drain = threading.Thread(target=self._hand_off_all, args=(gives_way,), daemon=True)
                self._drain.start()
            return self._drain

    def leave(self, seconds: float) -> None:
        """Drains for at most this long."""
        if self._has_peers():
            self._stops_at = time.monotonic() + seconds
            self.start_drain(gives_way=False).join(seconds)

    def stop(self) -> None:
        self._stops_at = 0.0

    def stats(self) -> CopyStats:
        is_draining = bool(self._drain and self._drain.is_alive())
        drain = {"draining": int(is_draining), "drained": int(self._ownership.is_drained)}
        return msgspec.convert({**self._counts, **drain, "fetched_bytes": self._local.used_bytes}, CopyStats)

    def _has_peers(self) -> bool:
        return bool(self._ownership.member_list and len(self._ownership.member_list.members) > 1)

    def _begin(self, peers: Peers) -> None:
        assert self._ownership.member_list
        peers.begin(self._ownership.member_list, self._ownership.terms()[0])

    def _run(self) -> None:
        self._ownership.has_joined.wait()  # A standalone node never wakes.
        peers, pins_due = None, 0.0
        while self._stops_at == math.inf:
            request = None
            with contextlib.suppress(queue.Empty):
                request = self._requests.get(timeout=_IDLE_SECONDS)
            began = time.monotonic()
            if not self._has_peers() or not (request or self._store.usage()[0]["pinned_keys"]):
                if peers:
                    peers.close()
                peers = None
                continue
            peers = peers or Peers(self._own_address)
            self._begin(peers)
            with self._working, contextlib.suppress(TensorwayError):  # The next read asks again.
                if self._ownership.is_drained:
                    continue
                if request and request.source:
                    self._fetch(peers, request)
                elif request:
                    self._forward(peers, self.describe(request.namespace, request.keys), request.replicas)
                if began > pins_due:
                    self._mend_pins(peers)
                    pins_due = began + _IDLE_SECONDS + 10 * (time.monotonic() - began)

    def _forward(self, peers: Peers, entries: Sequence[Listed], replicas: int) -> set[int]:
        """To the first nodes of their order. Returns those. A pinned value that they all have is not kept here."""
        holders, surplus = set(), {entry.key: entry for entry in entries if entry.pin}
        for rank in range(max([replicas, *(entry.pin for entry in entries)])):
            wanted = [entry for entry in entries if rank < (entry.pin or replicas)]
            safe = {entry.key for entry in entries if rank >= (entry.pin or replicas)}
            for number, share in peers.at_rank(wanted, rank).items():
                if number != peers.own_number:
                    holders.add(number)
                    sent, present = peers.send(number, share)
                    self._counts["forwarded"] += len(sent)
                    safe.update(entry.key for entry in (*sent, *present))
            surplus = {key: entry for key, entry in surplus.items() if key in safe}
        # A holder that has begun a drain since it was checked counts on this node's copy.
        if surplus and all(map(peers.probe, holders)):
            delete(peers.here, list(surplus.values()))
        return holders

    def _mend_pins(self, peers: Peers) -> None:
        """Gives each pinned value its replicas again, once a member has come, gone or restarted."""
        watched = [peers.node(number) for number in self._pin_holders if number < len(peers.member_list.members)]
        instances = {node.offer.instance for node in watched if node and node.offer}
        pinned_keys, period = self._store.usage()[0]["pinned_keys"], time.monotonic() // _PIN_CHECK_SECONDS
        if (state := (peers.member_list.revision, instances, pinned_keys, period)) != self._pins_seen:
            forwarded, holders = self._counts["forwarded"], set()
            for entries in itertools.takewhile(lambda _: not self._ownership.is_drained, self._pages(only_pinned=True)):
                holders |= self._forward(peers, entries, 1)
            self._pin_holders = holders | peers.unusable
            self._pins_seen = state if forwarded == self._counts["forwarded"] else None

    def _fetch(self, peers: Peers, request: CopyRequest) -> None:
        """Copies to this node, with no pin, what its host has now read often."""
        keys = self._local.count_reads(request.namespace, request.keys)
        # Reports come late, so some are of values that have arrived since. Their copies must stay on the account.
        here = {entry.key for entry in self.describe(request.namespace, keys)}
        keys = [key for key in keys if key not in here]
        ids = [member.id for member in peers.member_list.members]
        source = (
            peers.probe(ids.index(request.source), even_if_drained=True) if keys and request.source in ids else None
        )
        if not source:
            return
        entries = [msgspec.structs.replace(each, pin=0) for each in describe(source, request.namespace, keys)]
        admitted, displaced = self._local.make_room(entries)
        for namespace, same in itertools.groupby(displaced, lambda entry: entry.namespace):
            self._drop_copies(peers, namespace, [entry.key for entry in same])
        copied = Copied([], [])
        try:
            peers.copy(source, peers.here, admitted, copied)
        finally:
            self._counts["fetched"] += len(copied.sent)
            for entry in copied.sent:
                self._local.add(entry)

    def _drop_copies(self, peers: Peers, namespace: bytes, keys: list[bytes]) -> None:
        """But not those that have since been pinned here, or whose first node this has become."""
        unpinned = [entry for entry in self.describe(namespace, keys) if not entry.pin]
        for number, share in peers.at_rank(unpinned, 0).items():
            if number != peers.own_number:
                delete(peers.here, share)

    def _hand_off_all(self, gives_way: bool) -> None:
        before = self._counts["handed_off"]
        try:
            with self._working, contextlib.closing(Peers(self._own_address, gives_way=gives_way)) as peers:
                for _ in range(_DRAIN_PASSES):
                    handed, self._counts["left_behind"] = self._counts["handed_off"], 0
                    for entries in self._pages():
                        self._counts["left_behind"] += self._hand_off(peers, entries)
                    if self._counts["handed_off"] == handed:
                        break
        except TensorwayError as error:
            self._counts["left_behind"] += 1
            log.warning("The drain has stopped: %s", error)
        if (handed := self._counts["handed_off"] - before) or self._counts["left_behind"]:
            log.info("Handed %d write-once values on, and could not hand on %d.", handed, self._counts["left_behind"])

    def _hand_off(self, peers: Peers, entries: list[Listed]) -> int:
        """Each goes to the first other node that lacks it, so that it has as many copies. Returns how many stay."""
        if not self._has_peers():
            return len(entries)
        self._begin(peers)
        # The others are then full too, and a further copy of one value would evict the last of another.
        is_full = self._store.usage()[0]["evictions"] > 0
        left, safe = entries, dict[bytes, Listed]()
        for rank in range(MAX_REPLICAS + LOOK_AHEAD):
            if time.monotonic() >= self._stops_at:
                break
            sent, present = peers.hand_to_rank(left, rank)
            self._counts["handed_off"] += len(sent)
            safe |= {entry.key: entry for entry in (*sent, *present)}
            # A value that a node had no room for goes no further than a read would look.
            refused = [entry for entry in left if entry.key not in safe and rank < LOOK_AHEAD]
            # A copy for this host's readers is no replica, so it needs no successor.
            left = refused + [entry for entry in present if entry.pin or not (is_full or entry in self._local)]
        delete(peers.here, list(safe.values()))
        return len(self.describe(entries[0].namespace, [entry.key for entry in entries if entry.key not in safe]))

    def _pages(self, *, only_pinned: bool = False) -> Iterator[list[Listed]]:
        """The write-once entries, in lists of one namespace each."""
        cursor = 0
        while time.monotonic() < self._stops_at:
            cursor, rows = self._store.list(cursor, None, False, True, only_pinned)
            for _, same in itertools.groupby(sorted(rows), lambda row: row[0]):
                yield [Listed.of_row(row) for row in same]
            if not cursor:
                return
