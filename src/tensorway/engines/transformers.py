"""Prefix caching for Hugging Face Transformers: no process prefills what another already has."""

import inspect
import json
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorway.cache.client import Cache
from tensorway.errors import MissingExtraError, UsageError

try:
    import torch
    from transformers import DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel
except ModuleNotFoundError as error:
    raise MissingExtraError("tensorway.engines.transformers", "transformers") from error

from tensorway.engines._transformers_kv import (
    Plane,
    UncacheableError,
    check_architecture,
    pack,
    probe,
    stable_length,
    unpack,
)
from tensorway.engines.blocks import load_blocks, store_blocks
from tensorway.engines.fingerprint import Fingerprint, UnreadableWeightsError, plain_attributes
from tensorway.engines.keys import KeyScheme

__all__ = ["PrefixCache", "UncachedWarning"]

_GENERATE = inspect.signature(GenerationMixin.generate)
_DECODING_METHODS = ("greedy_search", "sample", "beam_search", "beam_sample")
_UNCACHED_OPTIONS = ("cache_implementation", "output_attentions", "output_hidden_states", "token_healing")
# Loading and saving write these, and no forward pass reads them.
_CONFIG_LABELS = ("_name_or_path", "architectures", "dtype")


class UncachedWarning(UserWarning):
    """A model or a call runs without the cache, because reusing KV could change its result."""


class _Chain(NamedTuple):
    keys: list[str]
    planes: list[Plane]


class PrefixCache:
    """Shares the KV of a model's prompts with every process that runs the same model on the same cache.

    A cache fault costs a recompute. Whatever cannot be restored exactly runs uncached, with one
    `UncachedWarning` for each cause. Construction hashes the weights, so keep the object.

    Args:
        model: A decoder-only text model.
        cache: What `tensorway.connect` returned.
        block_size: Tokens in one stored block. Only whole blocks are reused.
        salt: Only equal salts share blocks.
        scan_weights: Read the weights once in each call, to notice the writes that torch does not count:
            those through `.data` or NumPy, or to inference tensors. Turn it off if there are none.

    Attributes:
        reused_tokens: How many prompt tokens the latest `generate` or `restore` took from the cache.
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
        self.reused_tokens = 0
        self._model: Any = model
        self._cache = cache
        self._block_size = block_size
        self._salt = salt
        self._fingerprint = Fingerprint(model, settings=_settings, scan=scan_weights)
        self._probed: tuple[str, list[Plane] | str] | None = None
        self._warned: set[str] = set()
        try:
            self._identify()
        except UncacheableError as cause:
            self._warn(cause)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Takes and returns what `model.generate` does. Restores the prompt's KV before, saves it after."""
        self.reused_tokens = 0
        try:
            tokens, copies = _read_call(self._model, args, kwargs)
            chain = self._chain(tokens)
        except UncacheableError as cause:
            self._warn(cause)
        else:
            kv = self._load(chain, len(tokens))
            if copies > 1:
                kv.batch_repeat_interleave(copies)
            given = {name: value for name, value in kwargs.items() if name != "past_key_values"}
            output = self._model.generate(*args, **given | {"cache": kv})
            self._store(chain, unpack(kv))
            return output
        return self._model.generate(*args, **kwargs)

    def restore(self, input_ids: torch.Tensor | Sequence[int]) -> DynamicCache | None:
        """Returns the KV of the longest stored prefix of one unpadded prompt, or None if there is none.

        It covers `reused_tokens` tokens, and always leaves at least one for the model to compute.
        """
        self.reused_tokens = 0
        tokens = _read_prompt(input_ids)
        try:
            kv = self._load(self._chain(tokens), len(tokens))
        except UncacheableError as cause:
            self._warn(cause)
            return None
        return kv if self.reused_tokens else None

    def save(self, input_ids: torch.Tensor | Sequence[int], kv: DynamicCache) -> int:
        """Stores the prompt's blocks that the cache lacks, and returns how many tokens they hold.

        `kv` must be what the model, as it is now, computed from these tokens alone: no padding, and
        positions from 0. It may go on beyond them.
        """
        tokens = _read_prompt(input_ids)
        try:
            # `kv` may have come from one longer pass, whose length chose the rotary frequencies.
            chain = self._chain(tokens, length=kv.get_seq_length() if type(kv) is DynamicCache else 0)
            if type(kv) is not DynamicCache:
                raise UncacheableError(f"the KV is a {type(kv).__name__}, and only a DynamicCache is saved")
            if kv.get_seq_length() < len(tokens):
                raise UsageError(
                    f"kv holds {kv.get_seq_length()} tokens, but input_ids has {len(tokens)}. "
                    "Pass only the tokens that the model has been given."
                )
            if not chain.keys:
                return 0
            tensors = unpack(kv)
        except UncacheableError as cause:
            self._warn(cause)
            return 0
        if len(next(iter(kv))[0]) != 1 or [Plane.of(tensor) for tensor in tensors] != chain.planes:
            raise UsageError(
                "kv does not have the shape, dtype and device that this model gives one prompt. "
                "Save the KV of a batch of one, under the autocast setting that computed it."
            )
        return self._store(chain, tensors)

    def _load(self, chain: _Chain, length: int) -> DynamicCache:
        size = self._block_size
        # The logits of the next token come from the last one, and are not stored.
        found = self._cache.match_prefix(chain.keys[: (length - 1) // size])
        if found:
            tensors = [plane.empty(found * size) for plane in chain.planes]
            by_plane = [tensor.view(found, -1).unbind() for tensor in tensors]
            blocks = [list(pieces) for pieces in zip(*by_plane, strict=True)]
            self.reused_tokens = reused = load_blocks(self._cache, chain.keys[:found], blocks) * size
            if reused:
                return pack(self._model, [tensor[:reused] for tensor in tensors])
        return DynamicCache(config=self._model.config)

    def _store(self, chain: _Chain, tensors: list[torch.Tensor]) -> int:
        size = self._block_size
        return size * store_blocks(
            self._cache,
            chain.keys,
            lambda index: [tensor.narrow(0, index * size, size) for tensor in tensors],
        )

    def _chain(self, tokens: list[int], *, length: int = 0) -> _Chain:
        if max(len(tokens), length) >= (limit := stable_length(self._model)):
            raise UncacheableError(f"from {limit} tokens on, its rotary scaling depends on the prompt's length")
        model, planes = self._identify()
        if planes is None:
            raise UncacheableError("it is in training mode, where dropout changes KV; call model.eval()")
        layout = "layer, keys|values, token, head, width: " + ", ".join(map(str, planes))
        scheme = KeyScheme(model=model, layout=layout, block_size=self._block_size, salt=self._salt)
        return _Chain(scheme.keys(tokens), planes)

    def _identify(self) -> tuple[str, list[Plane] | None]:
        """Returns the model's identity as it is now, and its KV's layout unless it is in training mode."""
        check_architecture(self._model)
        identity = self._identity()
        if any(module.training for module in self._model.modules()):
            return identity, None
        if self._probed is None or self._probed[0] != identity:
            try:
                self._probed = (identity, probe(self._model))
            except UncacheableError as cause:
                self._probed = (identity, str(cause))
        verdict = self._probed[1]
        if isinstance(verdict, str):
            raise UncacheableError(verdict)
        return identity, verdict

    def _identity(self) -> str:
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


def _settings(module: torch.nn.Module) -> object:
    if not isinstance(module, PreTrainedModel):
        return plain_attributes(module)
    config = module.config
    fields = {name: value for name, value in config.to_dict().items() if name not in _CONFIG_LABELS}
    # The round trip makes every key a string, as a saved configuration has them.
    return json.loads(json.dumps(fields, default=repr)), config._attn_implementation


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


def _read_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[int], int]:
    """Returns the prompt of a `generate` call, and how many sequences will grow from it."""
    named = _GENERATE.bind(model, *args, **kwargs).arguments
    if named.get("custom_generate") is not None:
        raise UncacheableError("the call sets custom_generate")
    options = {name: value for name, value in named.get("kwargs", {}).items() if name != "tokenizer"}
    # The model's defaults, a passed configuration and keywords all count, in an order that only this knows.
    config, inputs = model._prepare_generation_config(named.get("generation_config"), **options)
    for option in _UNCACHED_OPTIONS:
        if getattr(config, option):
            raise UncacheableError(f"the call sets {option}")
    if not config.use_cache:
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
    return ids[0].tolist(), max(config.num_beams or 1, config.num_return_sequences or 1)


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
