"""Prometheus's /metrics, and /healthz. Both are read from the node's own counters when they are asked for."""

import contextlib
import errno
import http.server
import itertools
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from tensorway.cache.server.service import CacheService
from tensorway.node.sync_service import SyncService

MAX_SCRAPERS = 16
# Each is a series of every metric below, and clients choose how many there are.
MAX_LABELLED_NAMESPACES = 64
_SECONDS_PER_READ = 5

# The metric's name, its field in the statistics, and its help. A name that ends in _total is a counter.
_OF_NODE = (
    ("clients", "clients", "Connected clients."),
    ("max_keys", "max_keys", "The size of the index."),
    ("reserved_bytes", "reserved_bytes", "Memory that writers hold."),
    ("pinned_bytes", "pinned_bytes", "Values that are pinned."),
    ("evictions_total", "evictions", "Values that left the cache for lack of room."),
    ("expirations_total", "expirations", "Values dropped for their TTL."),
    ("checksum_failures_total", "checksum_failures", "Values found damaged in memory, on disk or on the wire."),
    ("uptime_seconds", "uptime_seconds", "Since the node's process began."),
)
_OF_TRANSPORT = (
    ("misses_total", "misses", "Keys that a get did not find."),
    ("puts_total", "puts", "Values stored."),
    ("written_bytes_total", "written_bytes", "Bytes of the values stored."),
    ("prefix_lookups_total", "prefix_keys", "Keys given to match_prefix."),
    ("prefix_hits_total", "prefix_hits", "Keys that match_prefix matched."),
    ("further_hits_total", "further_hits", "Write-once values that a get found past the first node of their order."),
)
_OF_COPIES = (
    ("copies_forwarded_total", "forwarded", "Values copied to the first nodes of their order."),
    ("copies_fetched_total", "fetched", "Values copied here, since this host reads them often."),
    ("copies_fetched_bytes", "fetched_bytes", "The room that those take."),
    ("copy_requests_dropped_total", "dropped_requests", "Requests for copies that came too fast."),
    ("drain_handed_off_total", "handed_off", "Values that drains have handed on."),
    ("drain_left_behind", "left_behind", "Values that no other node would take."),
    ("draining", "draining", "Whether a drain is running."),
)
_OF_DISK = (
    ("spills_total", "spills", "Values moved to disk."),
    ("spills_dropped_total", "spills_dropped", "Evicted values that the disk was too slow, small or faulty to take."),
    ("spill_pending_bytes", "pending_bytes", "Evicted values that wait for the disk."),
    ("disk_writes_total", "writes", "Writes to the disk file."),
    ("disk_written_bytes_total", "written_bytes", "Bytes written to the disk file."),
    ("disk_errors_total", "errors", "Values that the disk failed to write, or to give back whole."),
    ("disk_stalls_total", "stalls", "Times that the disk did not answer in time."),
    ("disk_stalled", "stalled", "Whether it has stalled now."),
)
_OF_NAMESPACE = (
    ("namespace_keys", "keys", "Keys held, in both tiers."),
    ("namespace_bytes", "bytes", "Values in memory."),
    ("namespace_quota_bytes", "quota_bytes", "The quota, or zero."),
    ("namespace_pinned_bytes", "pinned_bytes", "Values that are pinned."),
    ("namespace_hits_total", "hits", "Values that a get found."),
    ("namespace_misses_total", "misses", "Keys that a get did not find."),
    ("namespace_evictions_total", "evictions", "Values that left the cache for lack of room."),
)


class NodeCollector(Collector):
    def __init__(self, cache: CacheService, syncs: SyncService, has_etcd: Callable[[], bool]) -> None:
        self._cache, self._syncs, self._has_etcd = cache, syncs, has_etcd

    def collect(self) -> Iterator[Metric]:
        stats = cast(Mapping[str, Any], self._cache.stats())
        yield _family("build_info", "The node's release.", ["version"], {(stats["version"],): 1})
        for name, field, text in _OF_NODE:
            yield _family(name, text, [], {(): stats[field]})
        yield from _by_tier(stats)
        for name, field, text in _OF_TRANSPORT:
            yield _family(name, text, ["transport"], {(via,): each[field] for via, each in stats["transports"].items()})
        for name, field, text in _OF_COPIES:
            yield _family(name, text, [], {(): stats["copies"][field]})
        for name, field, text in _OF_DISK if "disk" in stats else ():
            yield _family(name, text, [], {(): stats["disk"][field]})
        # The statistics have those with a quota first, and then the largest. Kubernetes takes the label `namespace`.
        labelled = dict(itertools.islice(stats["namespaces"].items(), MAX_LABELLED_NAMESPACES))
        yield _family("namespaces", "Namespaces, with or without labels.", [], {(): len(stats["namespaces"])})
        for name, field, text in _OF_NAMESPACE:
            yield _family(name, text, ["name"], {(space,): each[field] for space, each in labelled.items()})
        yield self._latency()
        sessions, received, sent = self._syncs.traffic()
        yield _family("sync_sessions_total", "Sync sessions that have ended.", [], {(): sessions})
        by_direction = {("received",): received, ("sent",): sent}
        yield _family("sync_bytes_total", "Bytes on those sessions' connections.", ["direction"], by_direction)
        if member_list := self._cache.ownership.member_list:
            yield _family("cluster_members", "Members in the node's member list.", [], {(): len(member_list.members)})
            yield _family("cluster_revision", "The number of the node's member list.", [], {(): member_list.number})
            yield _family("etcd_up", "Whether the node can reach etcd.", [], {(): self._has_etcd()})

    def _latency(self) -> Metric:
        text = "The time that a batch takes, in the client over shared memory and otherwise in the node."
        family = HistogramMetricFamily("tensorway_batch_seconds", text, labels=["call", "transport"])
        for labels, (counts, total) in self._cache.latencies().items():
            bounds = [*(repr((1024 << number) / 1e9) for number in range(len(counts) - 1)), "+Inf"]
            family.add_metric(labels, list(zip(bounds, itertools.accumulate(counts), strict=True)), total)
        return family


def _by_tier(stats: Mapping[str, Any]) -> Iterator[Metric]:
    disk = stats.get("disk")
    for field, text in (("capacity_bytes", "Room for values."), ("used_bytes", "Values held."), ("keys", "Keys held.")):
        in_memory = stats[field] - (disk["keys"] if disk and field == "keys" else 0)
        yield _family(field, text, ["tier"], {("memory",): in_memory} | ({("disk",): disk[field]} if disk else {}))
    for field, text in (("hits", "Values that a get found."), ("read_bytes", "Bytes of those values.")):
        samples = {}
        for via, traffic in stats["transports"].items():
            samples["memory", via] = traffic[field] - traffic[f"disk_{field}"]
            if disk:
                samples["disk", via] = traffic[f"disk_{field}"]
        yield _family(f"{field}_total", text, ["tier", "transport"], samples)


def _family(name: str, text: str, labels: list[str], samples: Mapping[Any, float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"tensorway_{name}", text, labels=labels)
    for values, sample in samples.items():
        family.add_metric(values, sample)
    return family


def serve_metrics(listener: socket.socket, collector: NodeCollector, is_ready: Callable[[], bool]) -> None:
    """Answers on threads of its own, until the listener is shut down."""
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = _SECONDS_PER_READ

        def do_GET(self) -> None:
            status, kind, body = 404, "text/plain", b"Try /metrics or /healthz.\n"
            if (path := self.path.partition("?")[0]) == "/healthz":
                status, body = (200, b"ok\n") if is_ready() else (503, b"starting or stopping\n")
            elif path == "/metrics":
                encode, kind = choose_encoder(self.headers.get("Accept", ""))
                status, body = 200, encode(registry)
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    scrapers: dict[socket.socket, None] = {}  # oldest first

    def answer(sock: socket.socket, origin: tuple[str, int]) -> None:
        with sock, contextlib.suppress(OSError):
            Handler(sock, origin, cast(Any, None))
        scrapers.pop(sock, None)

    def accept() -> None:
        while True:
            try:
                sock, origin = listener.accept()
                # The oldest gives way, so silent connections cannot keep a probe out.
                for oldest in list(scrapers)[: -MAX_SCRAPERS + 1]:
                    with contextlib.suppress(OSError):
                        oldest.shutdown(socket.SHUT_RDWR)
                scrapers[sock] = None
                threading.Thread(target=answer, args=(sock, origin), name="tensorway-metrics", daemon=True).start()
            except (OSError, RuntimeError) as error:
                if getattr(error, "errno", 0) in (errno.EINVAL, errno.EBADF):
                    return
                time.sleep(0.05)  # Out of descriptors or threads.

    listener.listen()
    threading.Thread(target=accept, name="tensorway-metrics", daemon=True).start()
