"""Prefix caching for Hugging Face Transformers: no process prefills what another already has."""

import copy
import inspect
import json
import threading
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensorway import Cache
from tensorway.errors import MissingExtraError, UsageError

try:
    import torch
    from transformers import DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel
except ModuleNotFoundError as error:
    raise MissingExtraError("tensorway.engines.transformers", "transformers") from error

from tensorway.engines.blocks import load_blocks, store_blocks
from tensorway.engines.fingerprint import Fingerprint, UnreadableWeightsError, has_own_forward, plain_attributes
from tensorway.engines.keys import KeyScheme
from tensorway.engines.transformers_kv import (
    Plane,
    UncacheableError,
    check_architecture,
    empty_kv,
    is_training,
    pack,
    probe,
    stable_length,
    unpack,
)

__all__ = ["PrefixCache", "UncachedWarning"]

_GENERATE = inspect.signature(GenerationMixin.generate)
_DECODING_METHODS = ("greedy_search", "sample", "beam_search", "beam_sample")
_UNCACHED_OPTIONS = ("output_attentions", "output_hidden_states", "token_healing", "penalty_alpha")
# Loading and saving write these, and no forward pass reads them.
_CONFIG_LABELS = ("_name_or_path", "architectures", "dtype")
# Transformers leaves these hooks behind, and they change no value.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")


class UncachedWarning(UserWarning):
    """A model or a call runs without the cache, because reusing KV could change its result."""


class _Call(NamedTuple):
    tokens: list[int]
    sequences: int
    kwargs: dict[str, Any]
    """The caller's keywords, made ready for a `cache` of ours."""


class _Identity(NamedTuple):
    scheme: KeyScheme
    planes: list[Plane]


class PrefixCache:
    """Shares the KV of a model's prompts with every process that runs the same model on the same cache.

    A cache fault costs a recompute. Whatever cannot be restored exactly runs uncached, with one
    `UncachedWarning` for each cause. Construction hashes the weights, so keep the object.

    Args:
        model: A decoder-only text model.
        cache: What `tensorway.connect` returned. With `write_once=True`, hits go on through the loss of a node.
        block_size: Tokens in one stored block. Only whole blocks are reused.
        salt: Only equal salts share blocks. A model with forward hooks needs one, which stands for what they do.
        scan_weights: Read the weights in each call, to notice the writes that torch does not count:
            those through `.data` or NumPy, or to inference tensors. Turn it off if there are none.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        cache: Cache,
        *,
        block_size: int = 32,
        salt: str = "",
        scan_weights: bool = True,
    ) -> None:
        if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
            raise TypeError(
                f"model is a {type(model).__name__}, not a Transformers model that generates. Pass what "
                "AutoModelForCausalLM loaded; for a PEFT LoRA wrapper, pass model.get_base_model()."
            )
        if not isinstance(cache, Cache):
            raise TypeError(f"cache is a {type(cache).__name__}. Pass what tensorway.connect() returned.")
        if not isinstance(salt, str):
            raise TypeError(f"salt is a {type(salt).__name__}. Pass a str.")
        if type(block_size) is not int or block_size < 1:
            raise UsageError(f"block_size is {block_size!r}. Pass a whole number of tokens, 1 or more.")
        self._reused = 0
        self._thread = threading.local()
        self._model: Any = model
        self._cache = cache
        self._block_size = block_size
        self._salt = salt
        self._fingerprint = Fingerprint(model, settings=_settings, scan=scan_weights)
        self._verdict = lru_cache(lambda digest: _verdict(model))
        self._warned: set[str] = set()
        try:
            # A model in training mode may yet be switched, so its probe waits for the first call.
            self._digest() if is_training(model) else self._identify()
        except UncacheableError as cause:
            self._warn(cause)

    @property
    def reused_tokens(self) -> int:
        """The prompt tokens that this thread's latest `generate` or `restore` took from the cache.

        A thread that has called neither, such as one that reads a streamer, sees the latest of any thread.
        """
        return getattr(self._thread, "reused", self._reused)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Takes and returns what `model.generate` does. Restores the prompt's KV before, saves it after."""
        self._thread.reused = self._reused = 0
        try:
            call = _read_call(self._model, args, kwargs)
            _check_length(self._model, len(call.tokens))
            identity = self._identify()
        except UncacheableError as cause:
            self._warn(cause)
        else:
            kv = self._load(identity, call.tokens)
            if kv is None:
                kv = empty_kv(self._model)
            if call.sequences > 1:
                kv.batch_repeat_interleave(call.sequences)
            output = self._model.generate(*args, **call.kwargs | {"cache": kv})
            try:
                # Had the model changed meanwhile, its KV would go to every process under the old keys.
                if self._digest() == identity.scheme.model:
                    self._store(identity, _computed_tokens(self._model, call, output, kv), unpack(kv))
            except UncacheableError as cause:
                self._warn(cause)
            return output
        return self._model.generate(*args, **kwargs)

    def restore(self, input_ids: torch.Tensor | Sequence[int]) -> DynamicCache | None:
        """Returns the KV of the longest stored prefix of one unpadded prompt, or None if there is none.

        It covers `reused_tokens` tokens, and always leaves at least one for the model to compute.
        """
        self._thread.reused = self._reused = 0
        tokens = _read_prompt(input_ids)
        try:
            _check_length(self._model, len(tokens))
            return self._load(self._identify(), tokens)
        except UncacheableError as cause:
            self._warn(cause)
            return None

    def save(self, input_ids: torch.Tensor | Sequence[int], kv: DynamicCache) -> int:
        """Stores the prompt's blocks that the cache lacks, and returns how many tokens they hold.

        `kv` must be what the model, as it is now, computed from these tokens alone: no padding, and
        positions from 0. It may go on beyond them.
        """
        tokens = _read_prompt(input_ids)
        try:
            identity = self._identify()
            if type(kv) is not DynamicCache:
                raise UncacheableError(f"the KV is a {type(kv).__name__}, and only a DynamicCache is saved")
            if kv.get_seq_length() < len(tokens):
                raise UsageError(
                    f"kv holds {kv.get_seq_length()} tokens, but input_ids has {len(tokens)}. "
                    "Pass only the tokens that the model has been given."
                )
            # `kv` may have come from one longer pass, whose length chose the rotary frequencies.
            _check_length(self._model, kv.get_seq_length())
            if len(tokens) < self._block_size:
                return 0
            tensors = unpack(kv)
        except UncacheableError as cause:
            self._warn(cause)
            return 0
        if len(next(iter(kv))[0]) != 1 or [Plane.of(tensor) for tensor in tensors] != identity.planes:
            raise UsageError(
                "kv does not have the shape, dtype and device that this model gives one prompt. "
                "Save the KV of a batch of one, under the autocast setting that computed it."
            )
        return self._store(identity, tokens, tensors)

    def _load(self, identity: _Identity, tokens: list[int]) -> DynamicCache | None:
        size = self._block_size
        # The logits of the next token come from the last one, and are not stored.
        keys = identity.scheme.keys(tokens[:-1])
        found = self._cache.match_prefix(keys)
        if not found:
            return None
        tensors = [plane.empty(found * size) for plane in identity.planes]
        by_plane = [tensor.view(found, -1).unbind() for tensor in tensors]
        blocks = [list(pieces) for pieces in zip(*by_plane, strict=True)]
        self._thread.reused = self._reused = reused = load_blocks(self._cache, keys[:found], blocks) * size
        return pack(self._model, [tensor[:reused] for tensor in tensors]) if reused else None

    def _store(self, identity: _Identity, tokens: list[int], tensors: list[torch.Tensor]) -> int:
        size = self._block_size
        return size * store_blocks(
            self._cache,
            identity.scheme.keys(tokens),
            lambda index: [tensor.narrow(0, index * size, size) for tensor in tensors],
        )

    def _identify(self) -> _Identity:
        digest = self._digest()
        planes = self._verdict(digest)
        if isinstance(planes, str):
            raise UncacheableError(planes)
        layout = "layer, keys|values, token, head, width: " + ", ".join(map(str, planes))
        return _Identity(KeyScheme(model=digest, layout=layout, block_size=self._block_size, salt=self._salt), planes)

    def _digest(self) -> str:
        """Names what the model computes, as it is now."""
        check_architecture(self._model)
        if not self._salt and any(map(_hooks, self._model.modules())):
            raise UncacheableError(
                "it has forward hooks or a replaced forward, which may change KV; pass a salt that names what they do"
            )
        device = self._model.device.type
        try:
            weights = self._fingerprint.current()
        except UnreadableWeightsError as cause:
            raise UncacheableError(str(cause)) from cause
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return f"{weights} autocast={torch.get_autocast_dtype(device) if autocast else None}"

    def _warn(self, cause: UncacheableError) -> None:
        message = f"{type(self._model).__name__} runs without the prefix cache: {cause}."
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, UncachedWarning, stacklevel=3)


def _verdict(model: PreTrainedModel) -> list[Plane] | str:
    """Returns the KV's layout, or why there is none: `lru_cache` keeps no exception."""
    try:
        return probe(model)
    except UncacheableError as cause:
        return str(cause)


def _check_length(model: PreTrainedModel, tokens: int) -> None:
    if tokens >= (limit := stable_length(model)):
        raise UncacheableError(f"from {limit} tokens on, its rotary scaling depends on the prompt's length")


def _computed_tokens(model: PreTrainedModel, call: _Call, output: Any, kv: DynamicCache) -> list[int]:
    """Returns the prompt and, where `kv` surely holds it, the reply, with which a chat's next turn begins."""
    # Beam search reorders the KV, and of several replies none is sure to be continued.
    if call.sequences > 1:
        return call.tokens
    tokens: list[int] = getattr(output, "sequences", output)[0].tolist()
    if tokens[: len(call.tokens)] != call.tokens or len(tokens) >= stable_length(model):
        return call.tokens
    return tokens[: kv.get_seq_length()]


def _hooks(module: torch.nn.Module) -> list[str]:
    """A `forward` that has been replaced counts as one."""
    everywhere = torch.nn.modules.module
    tables = module._forward_pre_hooks, module._forward_hooks
    tables_of_all = everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks
    hooks = [hook for table in (*tables, *tables_of_all) for hook in table.values()]
    hooks += [] if has_own_forward(module) else [module.forward]
    names = (getattr(hook, "__name__", type(hook).__name__) for hook in hooks)
    return [name for name in names if name not in _IDLE_HOOKS]


def _settings(module: torch.nn.Module) -> object:
    if not isinstance(module, PreTrainedModel):
        return plain_attributes(module), _hooks(module)
    config = module.config
    fields = {name: value for name, value in config.to_dict().items() if name not in _CONFIG_LABELS}
    # Its other attributes tell how it was loaded.
    fields |= {f".{name}": value for name, value in vars(module).items() if type(value) in (int, float)}
    # The round trip makes every key a string, as a saved configuration has them.
    return json.loads(json.dumps(fields, default=repr)), config._attn_implementation, _hooks(module)


def _holds_ids(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and tensor.dtype in (torch.int32, torch.int64)


def _read_prompt(input_ids: torch.Tensor | Sequence[int]) -> list[int]:
    if not isinstance(input_ids, torch.Tensor | list | tuple):
        raise TypeError(f"input_ids is a {type(input_ids).__name__}. Pass a tensor or a list of token ids.")
    ids = torch.as_tensor(input_ids)
    if ids.shape[:-1] not in ((), (1,)) or not _holds_ids(ids):
        raise UsageError(
            f"input_ids has shape {tuple(ids.shape)} and dtype {ids.dtype}. "
            "Pass the integer token ids of one prompt, shaped (tokens,) or (1, tokens)."
        )
    return ids.flatten().tolist()


def _read_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
    named = _GENERATE.bind(model, *args, **kwargs).arguments
    if named.get("custom_generate") is not None:
        raise UncacheableError("the call sets custom_generate")
    options = {name: value for name, value in named.get("kwargs", {}).items() if name != "tokenizer"}
    # Keywords come before a passed configuration, and that before the model's defaults.
    config: Any = copy.deepcopy(named.get("generation_config") or model.generation_config)
    config.update(**model.generation_config.to_dict(), defaults_only=True, allow_custom_entries=True)
    inputs = config.update(**options)
    for option in _UNCACHED_OPTIONS:
        if getattr(config, option):
            raise UncacheableError(f"the call sets {option}")
    ours = {name: value for name, value in kwargs.items() if name != "past_key_values"}
    if config.cache_implementation == "dynamic":
        # That is the kind which we pass, but `generate` refuses to be given both.
        ours["cache_implementation"] = None
    elif config.cache_implementation not in (None, "hybrid"):  # `generate` ignores this old name.
        raise UncacheableError("the call sets cache_implementation")
    if config.use_cache is False:
        raise UncacheableError("use_cache is off; pass use_cache=True")
    method = config.get_generation_mode(named.get("assistant_model")).value
    if method not in _DECODING_METHODS:
        raise UncacheableError(f"the call asks for {method.replace('_', ' ')}")

    ids, mask = inputs.pop("input_ids", None), inputs.pop("attention_mask", None)
    if others := sorted(name for name, value in inputs.items() if value is not None):
        raise UncacheableError(f"the call passes {', '.join(others)}, and keys cover only token ids")
    ids = named.get("inputs") if ids is None else ids
    if not isinstance(ids, torch.Tensor) or ids.shape[:-1] != (1,) or not _holds_ids(ids):
        raise UncacheableError("the input is not the token ids of one prompt; pass one prompt in each call")
    if _is_masked(ids, mask, config):
        raise UncacheableError("the prompt is padded or masked; pass it without padding")
    return _Call(ids[0].tolist(), max(config.num_beams or 1, config.num_return_sequences or 1), ours)


def _is_masked(ids: torch.Tensor, mask: torch.Tensor | None, config: GenerationConfig) -> bool:
    if mask is not None:
        return mask.shape != ids.shape or not bool((mask == 1).all())
    if config.pad_token_id is None:
        return False
    # Given no mask, `generate` masks the pad token, unless that also ends a sequence.
    pad = torch.as_tensor(config.pad_token_id)
    if config.eos_token_id is not None and torch.isin(pad, torch.as_tensor(config.eos_token_id).cpu()).any():
        return False
    return bool(torch.isin(ids, pad.to(ids.device)).any())
