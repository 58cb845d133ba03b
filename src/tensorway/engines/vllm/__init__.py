"""vLLM's KV connector: no engine prefills what another already has.

vLLM makes a connector in its scheduler and one in each worker. With each step, the first (scheduler.py) sends the
others (worker.py) a plan, and they report back (messages.py).
"""

import weakref
from typing import Any

import torch

from tensorway.engines.connection import Connection
from tensorway.engines.options import Options, read_options
from tensorway.engines.vllm import compat
from tensorway.engines.vllm.compat import KVConnectorBase_V1, KVConnectorRole, KVConnectorTransferResults, SupportsHMA
from tensorway.engines.vllm.config import check_setup
from tensorway.engines.vllm.messages import Plan, Report
from tensorway.engines.vllm.metrics import Counters, Stats
from tensorway.engines.vllm.scheduler import Planner
from tensorway.engines.vllm.worker import Worker
from tensorway.settings import cache_address

__all__ = ["TensorwayConnector"]

# With one GPU, the scheduler and the worker share a process. They share a client too, which warns of an outage once.
_connections: "weakref.WeakValueDictionary[tuple[Options, str], Connection]" = weakref.WeakValueDictionary()


@SupportsHMA.register
class TensorwayConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """vLLM is its only caller."""

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        options = read_options(transfer.kv_connector_extra_config, engine="vllm", where="kv_connector_extra_config")
        place = (options, cache_address())
        self._connection = _connections[place] = _connections.get(place) or Connection(options)
        self._config, self._kv, self._options = vllm_config, kv_cache_config, options
        with compat.interface():
            check_setup(vllm_config, kv_cache_config)
            if role == KVConnectorRole.WORKER:
                self._worker = Worker(vllm_config, kv_cache_config, options, self._connection)

    @property
    def requires_kv_delivery(self) -> bool:
        """The blocks of a hand-over are held from the step that fills them, so a preemption loses nothing."""
        return False

    def get_kv_connector_stats(self) -> Stats | None:
        return (self._worker if self.role == KVConnectorRole.WORKER else self._planner).meter.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: dict[int, list[object]]
    ) -> Counters:
        return Counters(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def shutdown(self) -> None:
        if side := getattr(self, "_worker", None) or getattr(self, "_planner", None):
            side.close()

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        with compat.interface():
            self._planner = Planner(self._config, self._kv, self._kv_cache_manager, self._options, self._connection)

    def on_new_request(self, request: Any) -> None:
        self._planner.prepare(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._planner.look_up(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.admit(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        source = compat.CacheHitSource.P2P if self._planner.was_handed_over(request) else compat.CacheHitSource.HOST
        return {source: num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self._planner.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta is not None:
            self._planner.take(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return False, self._planner.finish(request)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._planner.finish(request)

    def take_events(self) -> list[Any]:
        saver = self._planner.saver
        events, saver.events = saver.events, []
        return events

    def has_pending_push_work(self) -> bool:
        return self._planner.saver.is_busy()

    def has_pending_block_frees(self) -> bool:
        return self._planner.saver.holds_free_blocks()

    def reset_cache(self) -> bool:
        """Keys follow the weights, so there is nothing to forget."""
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        with compat.interface():
            self._worker.register(kv_caches)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only once its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """Whole blocks are saved after the pass, which leaves it free to run as one CUDA graph."""

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ended, failed = self._worker.ended_loads()
        return KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_blocks()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.report()


compat.check_hooks(TensorwayConnector)
