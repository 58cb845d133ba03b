"""Everything that the connector takes from vLLM, and all that differs between its versions."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import vllm

from tensorway.engines.connection import log
from tensorway.engines.options import UnsupportedEngineError

OLDEST, NEWEST = (0, 32), (0, 36)
VERSION: str = vllm.__version__


def _unsupported(cause: object) -> UnsupportedEngineError:
    oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST))
    return UnsupportedEngineError(
        f"TensorwayConnector supports vLLM {oldest} to {newest}, and does not fit vLLM {VERSION}: {cause}. "
        "Install one of those versions, or a newer Tensorway."
    )


@contextlib.contextmanager
def interface() -> Iterator[None]:
    """Around code that meets vLLM for the first time. A newer version is welcome for as long as it fits."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise _unsupported(error) from error


with interface():
    from vllm import envs
    from vllm.distributed.kv_events import MEDIUM_STORAGE, BlockStored
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        KVConnectorBase_V1,
        KVConnectorMetadata,
        KVConnectorRole,
        KVConnectorTransferResults,
        KVConnectorWorkerMetadata,
        SupportsHMA,
    )
    from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats
    from vllm.distributed.parallel_state import get_pp_group, get_tp_group
    from vllm.lora.request import LoRARequest
    from vllm.platforms import current_platform
    from vllm.v1.core.kv_cache_utils import (
        generate_block_hash_extra_keys,
        maybe_convert_block_hash,
        to_event_extra_keys,
    )
    from vllm.v1.core.sched.output import KVConnectorBlockState
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    if "boundary_state_offloads" not in KVConnectorBlockState.__annotations__:
        raise _unsupported("its scheduler offers no boundary_state_offloads")

__all__ = [
    "MEDIUM_STORAGE",
    "BlockStored",
    "CacheHitSource",
    "KVConnectorBase_V1",
    "KVConnectorMetadata",
    "KVConnectorPromMetrics",
    "KVConnectorRole",
    "KVConnectorStats",
    "KVConnectorTransferResults",
    "KVConnectorWorkerMetadata",
    "SupportsHMA",
    "current_platform",
    "envs",
    "generate_block_hash_extra_keys",
    "get_pp_group",
    "get_tp_group",
    "maybe_convert_block_hash",
    "to_event_extra_keys",
]


def check_hooks(connector: type) -> None:
    """A hook that vLLM has renamed would never be called, and nothing else would tell."""
    ours = {name for name in vars(connector) if not name.startswith("_")}
    if dropped := ours - {*dir(KVConnectorBase_V1), *dir(SupportsHMA)}:
        raise _unsupported(f"its connectors have no {', '.join(sorted(dropped))}")
    if added := getattr(connector, "__abstractmethods__", ()):
        raise _unsupported(f"its connectors need {', '.join(sorted(added))}")


def layer_specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):  # From 0.35.
        return dict(group.kv_cache_specs)
    several = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: several.get(name, group.kv_cache_spec) for name in group.layer_names}


def has_v1_model_runner(config: Any) -> bool:
    return not getattr(config, "use_v2_model_runner", True)  # 0.34 has only V2.


def skips_cache(request: Any) -> bool:
    """Whether vLLM would use no KV that is loaded for this request."""
    return any(getattr(request, name, False) for name in ("skip_reading_prefix_cache", "skip_reading_external_kv"))


def drop_last_tokens(request: Any, count: int) -> None:
    """Makes a prefiller stop short of a prompt's end. The flag is that of vLLM's own connectors, which do the same."""
    ends = [each.mm_position.offset + each.mm_position.length for each in request.mm_features or ()]
    ends_in_tokens = request.prompt_embeds is None and max(ends, default=0) <= request.num_prompt_tokens - count
    if not ends_in_tokens or was_cut_short(request):
        return
    # The samples of one prompt may share this dict.
    request.kv_transfer_params = request.kv_transfer_params | {"_p_side_truncated": True}
    request.prompt_token_ids = request.prompt_token_ids[:-count]
    request.num_prompt_tokens -= count
    request.max_tokens = 1
    del request._all_token_ids[-count:]
    request.block_hashes.clear()
    request.update_block_hashes()


def was_cut_short(request: Any) -> bool:
    return bool(request.kv_transfer_params.get("_p_side_truncated"))


def encoded_media(scheduler: Any) -> set[str]:
    """The names of the media whose embeddings vLLM would use again."""
    return set(getattr(getattr(scheduler, "encoder_cache_manager", None), "cached", ()))


def is_in_its_files(lora: Any) -> bool:
    """A trainer's own kind of request brings tensors, whatever its path holds."""
    return type(lora) is LoRARequest


# vLLM hands a connector neither the model nor the engine. Both exist by the time that it is made.


def find_worker(config: Any) -> Any:
    return _find("WorkerBase", lambda found: "model_runner" in vars(found) and _runs(found, config))


def models_of(worker: Any, config: Any) -> list[Any]:
    """This worker's model, and its draft model if it has one."""
    models = [worker.get_model(), config.speculative_config and worker.get_draft_model()] if worker else []
    return [model for model in models if model is not None]


def before_adapter_loads(worker: Any, listener: Callable[[Any], None]) -> None:
    manager = worker.model_runner.lora_manager
    load = manager._load_adapter

    def listen(lora_request: Any) -> Any:
        listener(lora_request)
        return load(lora_request)

    manager._load_adapter = listen


def find_engine(config: Any) -> Any:
    return _find("EngineCore", lambda found: _runs(found, config))


def find_scheduler(manager: Any) -> Any:
    return _find("SchedulerInterface", lambda found: vars(found).get("kv_cache_manager") is manager)


def recompute_failed_loads(scheduler: Any) -> None:
    """By default vLLM fails such a request, and under MultiConnector it reads the setting where we cannot reach it."""
    if scheduler is not None and not scheduler.recompute_kv_load_failures:
        scheduler.recompute_kv_load_failures = True


def drop_reservation(scheduler: Any, request: Any) -> None:
    """After a failed load, vLLM frees a request's blocks but keeps room for it, and admits no load into that room.

    Not even the request's own next one, which would then wait for ever at the head of the queue.
    """
    getattr(scheduler, "_inflight_prefills", set()).discard(request)
    if hasattr(scheduler, "_unreserve_parked"):  # In newer versions.
        scheduler._unreserve_parked(request)


def _runs(owner: Any, config: Any) -> bool:
    # MultiConnector gives each connector a shallow copy of the configuration.
    return getattr(vars(owner).get("vllm_config"), "cache_config", None) is config.cache_config


def _find(base: str, fits: Callable[[Any], bool]) -> Any:
    found = _search(base, fits)
    if found is None and gc.get_freeze_count():
        # Newer workers hide their heap from the collector once the model is loaded.
        gc.unfreeze()
        found = _search(base, fits)
        gc.freeze()
    if found is None:
        log.warning("TensorwayConnector finds no %s in vLLM %s, and may miss changes of the weights.", base, VERSION)
    return found


def _search(base: str, fits: Callable[[Any], bool]) -> Any:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if any(each.__name__ == base for each in kind.__mro__)}
    return next((found for found in objects if type(found) in kinds and fits(found)), None)
