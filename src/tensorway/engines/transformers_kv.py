"""A Transformers `DynamicCache` as plain tensors, and the proof that a model can resume from them."""

import contextlib
import inspect
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tensorway.errors import TensorwayError

_PROBE_TOKENS = 8
_ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


class UncacheableError(TensorwayError):
    """Reusing KV could change this model's or this call's result. The message says why."""


class Plane(NamedTuple):
    """One layer's keys, or its values."""

    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Plane":
        return cls(tensor.shape[1], tensor.shape[2], tensor.dtype, tensor.device)

    def empty(self, tokens: int) -> torch.Tensor:
        return torch.empty(tokens, self.heads, self.width, dtype=self.dtype, device=self.device)

    def __str__(self) -> str:
        return f"{self.heads}x{self.width} {self.dtype}"


def empty_kv(model: PreTrainedModel) -> DynamicCache:
    """Every layer keeps every token, for a block to be whole. The attention mask still applies a sliding window."""
    kv = DynamicCache(config=model.config)
    kv.layers = [DynamicLayer() for _ in kv.layers]  # type: ignore[no-untyped-call]
    return kv


def unpack(kv: DynamicCache) -> list[torch.Tensor]:
    """Returns views of the first sequence's keys and values, each [tokens, heads, width].

    With tokens first, a block is a contiguous slice, so it can be read straight into its final place.
    """
    tensors = []
    for layer in kv.layers:
        if type(layer) not in _ATTENTION_LAYERS:
            raise UncacheableError(f"the KV has a {type(layer).__name__}, and only plain attention is cached")
        assert isinstance(layer, DynamicLayer)
        for tensor in (layer.keys, layer.values):
            if tensor is None or tensor.ndim != 4 or tensor.shape[2] != kv.get_seq_length():
                remedy = "; start from DynamicCache(), which has no sliding window" if layer.is_sliding else ""
                raise UncacheableError(f"the KV lacks keys and values for some layers or tokens{remedy}")
            tensors.append(tensor.detach()[0].transpose(0, 1))
    return tensors


def pack(model: PreTrainedModel, tensors: Sequence[torch.Tensor]) -> DynamicCache:
    """The inverse of `unpack`. It avoids `update`, whose copy the next forward pass would only repeat."""
    kv = empty_kv(model)
    views = [tensor.transpose(0, 1)[None] for tensor in tensors]
    for layer, keys, values in zip(kv.layers, views[::2], views[1::2], strict=True):
        assert isinstance(layer, DynamicLayer)
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    return kv


def check_architecture(model: PreTrainedModel) -> None:
    config = model.config
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UncacheableError("it has an encoder, and only decoder-only models are cached")
    if config.get_text_config(decoder=True) is not config:
        raise UncacheableError("it is multimodal, and only text models are cached")
    if not {"cache", "attention_mask"} <= inspect.signature(model.forward).parameters.keys():
        raise UncacheableError("its forward pass takes no cache or no attention mask")
    for layer in DynamicCache(config=config).layers:
        if type(layer) not in _ATTENTION_LAYERS:
            raise UncacheableError(
                f"{config.model_type} models keep a {type(layer).__name__}, and only plain attention is cached"
            )
        if isinstance(layer, DynamicSlidingWindowLayer) and not _masks_its_window(type(model)):
            raise UncacheableError("it has a sliding window that its attention mask does not apply")


def _masks_its_window(kind: type) -> bool:
    """Some models only drop old KV, which `empty_kv` never does. No probe can afford a whole window's length."""
    sources = (sys.modules.get(base.__module__) for base in kind.__mro__)
    return any(hasattr(source, name) for source in sources for name in _WINDOW_MASKS)


def stable_length(model: PreTrainedModel) -> float:
    """Returns the length from which a token's KV depends on how many tokens follow it."""
    config = model.config
    rope: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = parameters.get("rope_type") or ""
        if "dynamic" in kind:
            limits.append(config.max_position_embeddings)
        elif kind == "longrope":
            limits.append(parameters["original_max_position_embeddings"] + 1)
    # Phi-3 and its relatives throw the cache away at this length, whatever their rope type.
    if limit := getattr(config, "original_max_position_embeddings", None):
        limits.append(limit + 1)
    return min(limits)


def is_training(model: PreTrainedModel) -> bool:
    return any(module.training for module in model.modules())


def probe(model: PreTrainedModel) -> list[Plane]:
    """Returns the layout of the model's KV, once a short prompt has resumed from a copy of it.

    No configuration field tells reliably of attention that looks ahead, of dropout, or of state outside the cache.
    """
    if not is_training(model):
        return _resume(model)
    # A new model or adapter is in training mode, and often has no dropout.
    kind = model.device.type
    devices = [] if kind == "cpu" else list({weight.device for weight in model.parameters() if not weight.is_cpu})

    def random_state() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *(getattr(torch, kind).get_rng_state(device) for device in devices)]

    with torch.random.fork_rng(devices, device_type=kind):
        before = random_state()
        with contextlib.suppress(UncacheableError):
            planes = _resume(model)
            if all(map(torch.equal, before, random_state())):
                return planes
    raise UncacheableError("it is in training mode, where it does not repeat its KV; call model.eval()")


@torch.no_grad()
def _resume(model: PreTrainedModel) -> list[Plane]:
    def forward(tokens: torch.Tensor, kv: DynamicCache, **inputs: torch.Tensor) -> list[torch.Tensor]:
        inputs["attention_mask"] = tokens.new_ones(1, kv.get_seq_length() + tokens.shape[1])
        output = model(input_ids=tokens, cache=kv, use_cache=True, return_dict=True, **inputs)
        return [output.logits[0, -1], *unpack(kv)]

    half = _PROBE_TOKENS // 2
    try:
        positions = torch.arange(_PROBE_TOKENS, device=model.device)[None]
        tokens = (positions + model.config.vocab_size // 2) % model.config.vocab_size
        # `generate` passes positions and a caller's own loop may not. They share blocks, so they must agree.
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        as_generate = {"position_ids": positions} if takes_positions else {}
        _, *head = forward(tokens[:, :half], empty_kv(model))
        whole = forward(tokens, empty_kv(model), **as_generate)
        resumed = forward(tokens[:, half:], pack(model, [tensor.contiguous() for tensor in head]))
    except UncacheableError:
        raise
    except Exception as error:
        raise UncacheableError(f"it failed to resume from a copy of its KV ({error!r})") from error
    # Rounding differs with the length of a pass. Off the CPU, float32 may be multiplied as TF32.
    dtypes = {tensor.dtype for tensor in whole} | ({torch.float16} if model.device.type != "cpu" else set())
    tolerance = math.sqrt(max(torch.finfo(dtype).eps for dtype in {*dtypes, torch.float32}))
    for expected, actual in zip(whole, resumed, strict=True):
        expected, actual = expected.float(), actual.float()
        if expected.shape != actual.shape or not expected.dist(actual) <= tolerance * expected.norm():
            raise UncacheableError("it gives another result when it resumes from a copy of its KV")
    return [Plane.of(tensor) for tensor in head]
