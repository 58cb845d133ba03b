"""vLLM's KV connector: no engine prefills what another already has."""

import os
import weakref
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
)

from tensorway import settings
from tensorway.engines.connection import Connection
from tensorway.engines.options import Options, read_options
from tensorway.engines.vllm.identity import check_setup
from tensorway.engines.vllm.messages import Plan, Report
from tensorway.engines.vllm.scheduler import Planner
from tensorway.engines.vllm.worker import Worker

__all__ = ["TensorwayConnector"]

# With one GPU, the scheduler and the worker share a process. They share a client too, which warns of an outage once.
_connections: "weakref.WeakValueDictionary[tuple[Options, str, int], Connection]" = weakref.WeakValueDictionary()


class TensorwayConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """vLLM makes one of these in its scheduler and one in each worker, and is their only caller."""

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        options = read_options(transfer.kv_connector_extra_config, engine="vllm", where="kv_connector_extra_config")
        check_setup(vllm_config, kv_cache_config)
        # The default fails a request whose block was evicted after its lookup. The scheduler reads this after us.
        transfer.kv_load_failure_policy = "recompute"
        # A forked worker makes its own, since it lacks the thread with which its parent's waits for a node.
        place = (options, settings.cache_address(), os.getpid())
        connection = _connections[place] = _connections.get(place) or Connection(options)
        if role == KVConnectorRole.SCHEDULER:
            self._planner = Planner(vllm_config, kv_cache_config, options, connection)
        else:
            self._worker = Worker(vllm_config, kv_cache_config, connection)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        if self.role == KVConnectorRole.WORKER:
            self._worker.close()

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._planner.pool = gpu_block_pool

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._planner.look_up(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self._planner.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta is not None:
            self._planner.take(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._planner.finish(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._planner.is_saving()

    def has_pending_block_frees(self) -> bool:
        return self._planner.holds_free_blocks()

    def reset_cache(self) -> bool:
        self._planner.start_afresh()
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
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
