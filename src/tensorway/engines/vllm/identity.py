"""What decides the bytes of vLLM's KV, and the set-ups in which they cannot be shared."""

import json
from typing import Any, NoReturn

import vllm
from vllm.v1.kv_cache_interface import iter_layer_specs

from tensorway.engines.checkpoint import UnknownWeightsError, checkpoint_digest, checkpoint_stamp
from tensorway.engines.connection import log
from tensorway.engines.keys import digest
from tensorway.engines.options import Options, UnsupportedEngineError

# By name, since a subclass may keep other state, or reuse a block's slots.
_SPECS = ("FullAttentionSpec", "MLAAttentionSpec", "SlidingWindowSpec", "ChunkedLocalAttentionSpec")
_MULTIMODAL = ("mm_processor_kwargs", "video_pruning_rate", "language_model_only")


def check_setup(config: Any, kv: Any) -> None:
    parallel = config.parallel_config
    if len(kv.kv_cache_groups) != 1:
        _refuse(f"the model has {len(kv.kv_cache_groups)} groups of KV, and it handles one")
    for spec in iter_layer_specs(kv.kv_cache_groups[0].kv_cache_spec):
        if type(spec).__name__ not in _SPECS:
            _refuse(f"the model's KV has a {type(spec).__name__}, and it handles plain, windowed and latent attention")
        if getattr(spec, "non_causal", False):
            _refuse("the model attends to later tokens, so a prefix has no KV of its own")
    if not config.model_config.is_prefix_caching_supported:
        _refuse("vLLM does not reuse prefixes with this model")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        _refuse("context parallelism splits each block among ranks", "Use tensor or pipeline parallelism")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        _refuse("with external_launcher, each rank would schedule by its own hits", "Use the mp or ray executor")
    if parallel.pipeline_parallel_size > 1 and config.speculative_config and not config.use_v2_model_runner:
        _refuse("with drafts, vLLM's V1 model runner lets only the last pipeline stage save", "Use its V2 model runner")
    if config.weight_transfer_config is not None:
        _refuse("weight transfer changes the weights while the engine runs", "Leave out --weight-transfer-config")


def _refuse(cause: str, remedy: str = "Run it without --kv-transfer-config") -> NoReturn:
    raise UnsupportedEngineError(f"TensorwayConnector cannot serve this engine: {cause}. {remedy}.")


def model_digest(config: Any, options: Options) -> str:
    model, speculative = config.model_config, config.speculative_config
    # A draft model's layers keep their KV in the same blocks.
    draft = speculative and speculative.draft_model_config
    return digest(
        "vllm",
        vllm.__version__,
        options.model_id or [_weights(config, each) for each in (model, draft) if each],
        [_settings(each) for each in (model, draft) if each],
        speculative and speculative.method,
        config.cache_config.cache_dtype,
        config.lora_config and config.lora_config.lora_dtype,
    )


def _weights(config: Any, model: Any) -> object:
    load = config.load_config
    if load.load_format == "dummy":
        raise UnknownWeightsError(model.model, "--load-format dummy does not read them from its files")
    files = checkpoint_digest(
        model.model_weights or model.model, revision=model.revision, download_dir=load.download_dir
    )
    # A folder may hold the weights in several formats, which need not agree.
    return files, load.load_format


def _settings(model: Any) -> object:
    described = {name: value for name, value in model.hf_config.to_dict().items() if name != "_name_or_path"}
    text = json.dumps(described, default=str)
    # These kinds of rotary scaling choose their frequencies by the engine's longest sequence.
    scaled = "original_max_position_embeddings" in text or '"dynamic"' in text
    return (
        json.loads(text),
        model.revision,
        model.code_revision,
        model.dtype,
        model.quantization,
        getattr(model, "quantization_config", None),
        model.model_impl,
        model.disable_sliding_window,
        scaled and model.max_model_len,
        [getattr(model.multimodal_config, name, None) for name in _MULTIMODAL],
    )


def names_media_by_content(config: Any) -> bool:
    """With both of its own caches off, vLLM numbers images in place of hashing them, and every engine counts alike."""
    multimodal = config.model_config.multimodal_config
    return bool(not multimodal or multimodal.mm_processor_cache_gb or config.cache_config.enable_prefix_caching)


class Adapters:
    """Names each LoRA adapter by its files."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, str] | None] = {}

    def digest(self, lora: Any) -> str | None:
        """Returns None where it is not sure which weights the workers hold under this adapter's number."""
        number = lora.lora_int_id
        if number in self._known and self._known[number] is None:
            return None
        try:
            stamp = checkpoint_stamp(lora.lora_path)
            known = self._known[number] = self._known.get(number) or (stamp, checkpoint_digest(lora.lora_path))
            if known[0] == stamp:
                return known[1]
            # A worker keeps the old weights until it happens to evict them.
            cause = "its files have changed. Load it under a new id"
        except UnknownWeightsError as error:
            cause = f"{error.args[1]}. Load it from a local folder"
        self._known[number] = None
        log.warning("The adapter %r runs without Tensorway: %s.", lora.lora_name, cause)
        return None
