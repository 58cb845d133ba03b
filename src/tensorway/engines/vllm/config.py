"""Which of vLLM's settings decide the bytes of its KV, and the set-ups in which they cannot be shared."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from tensorway.engines.keys import digest
from tensorway.engines.options import UnsupportedEngineError
from tensorway.engines.vllm import compat

# Every setting that is not named here is in the key, so one that vLLM adds costs a miss and never a wrong answer.
_HARMLESS = {
    "covered by the digests of the weights, the layout or the adapter": """
        model model_weights hf_config_path config_format hf_overrides hf_text_config revision subfolder seed
        word_embeddings_untied_by_checkpoint (draft_)?load_config quant_config device_config lora_config
        (user_specified_|mamba_|effective_attention_|hash_)?block_size kv_cache_layout .*_page_size_padded
    """,
    "where the work runs": """
        (draft_|target_)?(pipeline|tensor|data)_parallel_.* (draft|target)_parallel_config target_model_config
        world_size rank node_rank nnodes master_(addr|port) distributed_executor_backend worker_extension_cls
        (cpu_)?distributed_timeout_seconds ray_.* placement_group numa_bind.* assigned_physical_gpu_ids dp_sync_interval
        enable_(expert_parallel|ep_weight_filter|eplb|elastic_ep|dbo|batch_sharded_sampling|shm_tensor_arena)
        eplb_config expert_placement_strategy elastic_ep_max_dp_size all2all_.* dbo_.* ubatch_size
        max_parallel_loading_workers disable_(custom_all_reduce|nccl_for_dp_synchronization) .*fault_tolerance.*
        offload_config model_share_config weight_transfer_config
    """,
    "only the order of sums, which also differs from batch to batch": """
        (scheduler|compilation|kernel)_config enforce_eager optimization_level performance_mode disable_cascade_attn
    """,
    "memory": """
        gpu_memory_utilization num_[cg]pu_blocks.* kv_cache_(memory_bytes|size_tokens|max_concurrency) kv_offloading_.*
        enable_(prefix_caching|extensible_kv_cache|mamba_shared_prefix_checkpoint|sleep_mode|cumem_allocator)
        prefix_(match_unit|caching_hash_algo|cache_retention_interval) mamba_cache_mode cache_hit_alignment_tokens
        sleep_.* enable_nccl_comm_suspend checkpoint_prepare_on_startup (spec_target_)?max_model_len
        mm_(processor_cache_.*|shm_cache_.*|tensor_ipc|ipc_gpu_memory_gb) skip_mm_profiling limit_per_prompt
    """,
    "before the tokens, or after the logits": """
        tokenizer.* skip_tokenizer_init served_model_name hf_token allowed_.*media.* renderer_num_workers
        (override_)?generation_config max_logprobs logprobs_mode logits_processors use_fp64_gumbel return_sampling_mask
        masked_token_ids (structured_outputs|reasoning|watermark|aux_output)_config
        num_speculative_tokens.* prompt_lookup_(min|max) suffix_decoding_.* rejection_sample_method draft_sample_method
    """,
    "operations": """
        (kv|ec)_(transfer|events|manager)_config (observability|logging|profiler|watchdog)_config
        instance_id shutdown_timeout _.*
    """,
}
_HARMLESS_SETTING = re.compile("|".join(" ".join(_HARMLESS.values()).split()))
_HARMLESS_VARIABLE = re.compile(
    "^RAY_|_(PORT|HOST|IP|DIR|PATH|TIMEOUT|LOG|LOGGING|DP|RAY|NIXL|MOONCAKE|ALLOW|EVENTS|OMP|RESERVED)(_|$)"
    "|TARGET_DEVICE|MODEL_RUNNER|COMPILE"
)


def settings_digest(config: Any) -> str:
    # vLLM's own list leaves out the variables that it knows to change nothing in a model.
    variables = [name for name in compat.envs.compile_factors() if not _HARMLESS_VARIABLE.search(name)]
    environment = {name: os.environ[name] for name in variables if name in os.environ}
    described = describe(config)
    # These kinds of rotary scaling choose their frequencies by the engine's longest sequence.
    scaled = re.search('original_max_position_embeddings|"dynamic"', json.dumps(described))
    return digest("vllm", compat.VERSION, described, environment, scaled and config.model_config.max_model_len)


def describe(value: Any) -> object:
    """A configuration in terms that JSON can hold, without its harmless settings."""
    if hasattr(value, "to_diff_dict"):  # Transformers' own, whose names mean other things.
        return describe({name: item for name, item in value.to_dict().items() if name != "_name_or_path"})
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value) if not _HARMLESS_SETTING.fullmatch(each.name)]
        return {name: describe(getattr(value, name, None)) for name in names}
    if isinstance(value, Mapping):
        return {str(name): describe(item) for name, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return list(map(describe, value)) if isinstance(value, list | tuple) else str(value)


def names_media_by_content(config: Any) -> bool:
    """With both of its own caches off, vLLM numbers images in place of hashing them, and every engine counts alike."""
    multimodal = config.model_config.multimodal_config
    return bool(not multimodal or multimodal.mm_processor_cache_gb or config.cache_config.enable_prefix_caching)


def check_setup(config: Any, kv: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    specs = [spec for group in kv.kv_cache_groups for spec in compat.layer_specs(group).values()]
    if any(getattr(spec, "non_causal", False) for spec in specs):
        refuse("the model attends to later tokens, so a prefix has no KV of its own")
    # For a model with states alone, vLLM's prefix cache is off by default, and works when it is asked for.
    reuses = model.is_prefix_caching_supported or (model.is_attention_free and not model.pooler_config)
    if not kv.prefix_cacheable_group_ids or not reuses:
        refuse("vLLM does not reuse prefixes with this model")
    if kv.has_mamba_layers and not config.cache_config.enable_prefix_caching:
        refuse("vLLM keeps no state of a prefix while its own prefix cache is off", "Add --enable-prefix-caching")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        refuse("context parallelism splits each block among ranks", "Use tensor or pipeline parallelism")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        refuse("with external_launcher, each rank would schedule by its own hits", "Use the mp or ray executor")
    if parallel.pipeline_parallel_size > 1 and config.speculative_config and compat.has_v1_model_runner(config):
        refuse("with drafts, vLLM's V1 model runner lets only the last pipeline stage save", "Use its V2 model runner")


def refuse(cause: str, remedy: str = "Run it without --kv-transfer-config") -> NoReturn:
    raise UnsupportedEngineError(f"TensorwayConnector cannot serve this engine: {cause}. {remedy}.")
