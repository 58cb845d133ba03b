"""The connector's figures, in vLLM's log and at its /metrics."""

import threading
from collections import Counter
from typing import Any

import prometheus_client

from tensorway.engines.vllm.compat import KVConnectorPromMetrics, KVConnectorStats

_FIGURES = {
    "bytes": ("Bytes of KV moved between the engine and Tensorway.", ("load", "save")),
    "seconds": ("Seconds that the connector's threads spent in calls to Tensorway.", ("lookup", "load", "save")),
    "failures": ("Calls that cost a recompute, or left KV unsaved.", ("lookup", "load", "save", "handover")),
}


class Stats(KVConnectorStats):  # type: ignore[misc]
    """Sums since the last report, under names such as `load_bytes`."""

    data: dict[str, float]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        self.data = {name: self.data.get(name, 0) + other.data.get(name, 0) for name in self.data | other.data}
        return self

    def reduce(self) -> dict[str, float]:
        return {name: round(amount, 3) for name, amount in sorted(self.data.items())}

    def is_empty(self) -> bool:
        return not self.data


class Meter:
    """Safe across threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sums: Counter[str] = Counter()

    def add(self, operation: str, **amounts: float) -> None:
        with self._lock:
            self._sums.update({f"{operation}_{figure}": amount for figure, amount in amounts.items() if amount})

    def take(self) -> Stats | None:
        if not self._sums:
            return None
        with self._lock:
            sums, self._sums = self._sums, Counter()
        return Stats(dict(sums))


class Counters(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, config: Any, types: Any, labels: list[str], engines: dict[int, list[object]]) -> None:
        super().__init__(config, types, labels, engines)
        self._series = {}
        for figure, (meaning, operations) in _FIGURES.items():
            counter = types[prometheus_client.Counter](
                name=f"vllm:tensorway_{figure}", documentation=meaning, labelnames=[*labels, "operation"]
            )
            for engine, values in engines.items():
                for operation in operations:
                    self._series[engine, f"{operation}_{figure}"] = counter.labels(*values, operation)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._series[engine_idx, name].inc(amount)
