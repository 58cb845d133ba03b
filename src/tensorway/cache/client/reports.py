"""What a client tells nodes after a call, in the background and a little later, so that the call does not wait."""

import contextlib
import threading
from collections import Counter, defaultdict

from tensorway import forks
from tensorway._native import Part
from tensorway.cache.client.members import Members
from tensorway.cache.client.node_client import NodeClient
from tensorway.cache.messages import KEYS_PER_REQUEST, VIEWS, CopyRequest, TallyRequest
from tensorway.errors import TensorwayError

_DELAY_SECONDS = 0.05
# More than this between two reports are dropped: a later read reports them again.
_MAX_KEYS = 8192


class Reports:
    def __init__(self, members: Members) -> None:
        self._members = members
        self.forget_parent()
        forks.track(self)

    def forget_parent(self) -> None:
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self._tallies = defaultdict[bytes, Counter[str]](Counter)
        self._copies = defaultdict[tuple[NodeClient, bytes, int, int], list[bytes]](list)

    def count(self, namespace: bytes, **counts: int) -> None:
        """Takes the fields of a TallyRequest."""
        with self._lock:
            self._tallies[namespace].update(counts)
            self._schedule()

    def ask_for_copies(self, node: NodeClient, part: Part, *, source: int = 0, replicas: int = 1) -> None:
        """Of the keys that `part` found. See CopyRequest."""
        if keys := part.keys(only_found=True):
            with self._lock:
                waiting = self._copies[node, part.namespace, source, replicas]
                waiting += keys[: _MAX_KEYS - len(waiting)]
                self._schedule()

    def send(self) -> None:
        with self._sending:
            with self._lock:
                if not self._timer:
                    return
                self._timer.cancel()
                self._timer, tallies, copies = None, self._tallies.copy(), self._copies.copy()
                self._tallies.clear()
                self._copies.clear()
            for namespace, tally in tallies.items():
                self._tell_any_node(TallyRequest(namespace, **tally))
            for (node, namespace, source, replicas), keys in copies.items():
                with contextlib.suppress(TensorwayError):
                    for start in range(0, len(keys), KEYS_PER_REQUEST):
                        node.ask(CopyRequest(namespace, keys[start : start + KEYS_PER_REQUEST], source, replicas), None)

    def _tell_any_node(self, request: TallyRequest) -> None:
        nodes = [node for node in self._members.map.nodes if node and node.offer and node.supports(VIEWS)]
        for node in sorted(nodes, key=lambda node: (node.is_down, not node.pool.mapping)):
            with contextlib.suppress(TensorwayError):
                node.ask(request, None)
                return

    def _schedule(self) -> None:
        if not self._timer:
            self._timer = threading.Timer(_DELAY_SECONDS, self.send)
            self._timer.name, self._timer.daemon = "tensorway-report", True
            with contextlib.suppress(RuntimeError):  # With no thread to be had, close() or stats() sends it.
                self._timer.start()
