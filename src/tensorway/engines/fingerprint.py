"""A digest of what a torch module computes, which follows the module as it changes."""

import functools
import hashlib
import json
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from tensorway.engines.source import Source
from tensorway.errors import TensorwayError
from tensorway.units import MIB

_CHUNK_BYTES = 64 * MIB
_SUM_WORDS = 2 * MIB
_SAMPLE_RUNS, _SAMPLE_RUN_BYTES = 32, 256


class UnreadableWeightsError(TensorwayError):
    """A module keeps weights where they cannot be hashed."""


class Fingerprint:
    """Hashes each tensor once, and again only after it has changed."""

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        settings: Callable[[torch.nn.Module], object],
        scan: bool,
    ) -> None:
        """`settings` describes a submodule apart from its tensors, in terms that JSON can hold."""
        self._model = model
        self._settings = settings
        self._scan = scan
        self._digests: dict[tuple[object, ...], str] = {}

    def current(self) -> str:
        stamps: dict[int, tuple[object, ...]] = {}
        digests: dict[tuple[object, ...], str] = {}
        description, source = [], Source()
        for path, module in self._model.named_modules(remove_duplicate=False):
            tensors = {}
            for name, tensor in _own_tensors(module):
                if id(tensor) not in stamps:
                    stamp = stamps[id(tensor)] = self._stamp(tensor)
                    digests[stamp] = self._digests.get(stamp) or _digest(tensor)
                tensors[name] = digests[stamps[id(tensor)]]
            description.append((path, source.describe(type(module)), self._settings(module), tensors))
        self._digests = digests
        return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()

    def _stamp(self, tensor: torch.Tensor) -> tuple[object, ...]:
        version = None if tensor.is_inference() else tensor._version
        # Torch counts no write that goes through `.data` or NumPy, or into an inference tensor.
        scanned = checksum(tensor) if self._scan else None
        # A freed tensor's id and address may go to its successor, but a dead reference equals no other.
        place = (id(tensor), weakref.ref(tensor.untyped_storage()), tensor.data_ptr(), tensor.stride())
        return (*place, tensor.dtype, tensor.shape, version, scanned)


def plain_attributes(module: torch.nn.Module) -> dict[str, object]:
    """Returns a module's numbers, such as an adapter's scale, and its public strings, switches and functions."""
    found = {
        name: value
        for name, value in vars(module).items()
        if type(value) in (int, float) or (name[0] != "_" and _is_plain(value))
    }
    for name, value in vars(module).items():
        if isinstance(value, np.ndarray | np.generic):
            found[name] = str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())
        elif callable(value) and name[0] != "_" and name != "forward":
            found[name] = Source().describe(value)
    # PEFT keeps these two in private attributes.
    for name in ("active_adapters", "disable_adapters"):
        if isinstance(getattr(type(module), name, None), property):
            found[name] = repr(getattr(module, name))
    return found


def has_own_forward(module: torch.nn.Module) -> bool:
    """Whether it runs the `forward` that its class was written with. Compiling or placing it changes no value."""
    forward: Any = module.forward
    if type(vars(module).get("_hf_hook")).__name__ == "AlignDevicesHook":  # Accelerate's, for a device_map
        forward = module._old_forward
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    function = vars(owner)["forward"]
    # Unlike __module__, this is not copied by functools.wraps.
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    is_original = package in ("torch", "transformers", "kernels", owner.__module__.partition(".")[0])
    return is_original and forward == types.MethodType(function, module)


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    return value is None or isinstance(value, int | float | str)


def _own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in _members(vars(module).items()):
        kind = type(value)
        if kind is torch.ScriptObject:
            raise UnreadableWeightsError(f"{type(module).__name__} keeps its weights packed")
        if not issubclass(kind, torch.Tensor):
            continue
        # A subclass may keep scales or shards outside the bytes that it shows.
        plain = kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        name = name.removeprefix("_parameters.").removeprefix("_buffers.")
        if not plain or value.is_meta or value.is_quantized:
            raise UnreadableWeightsError(f"{type(module).__name__}.{name} is offloaded, sharded, sparse or quantized")
        yield name, value


def _members(items: Iterable[tuple[object, Any]], depth: int = 3) -> Iterator[tuple[str, Any]]:
    """With those inside dicts and lists, where torch keeps parameters, and a hand-written adapter may keep its own."""
    for name, value in items:
        if not isinstance(value, dict | list | tuple):
            yield str(name), value
        elif value and depth:
            inner = _members(value.items() if isinstance(value, dict) else enumerate(value), depth - 1)
            yield from ((f"{name}.{within}", each) for within, each in inner)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """Its bytes in the order in which they lie, so that a transposed matrix is not copied."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return _bytes(tensor)


def checksum(tensor: torch.Tensor) -> bytes:
    """Covers every byte and its place. An accelerator takes it without copying its memory to the host."""
    data = _memory(tensor)
    return xxhash.xxh3_128_digest(data.numpy().data) if data.is_cpu else _mixed_sums(data)


def sample(tensor: torch.Tensor) -> bytes:
    """A few kilobytes from all over a tensor. A small step of training changes about one element in 400."""
    data = _memory(tensor)
    if len(data) > _SAMPLE_RUNS * _SAMPLE_RUN_BYTES:
        data = data.as_strided((_SAMPLE_RUNS, _SAMPLE_RUN_BYTES), (len(data) // _SAMPLE_RUNS, 1))
    return data.cpu().numpy().tobytes()


def _mixed_sums(data: torch.Tensor) -> bytes:
    sums = []
    for chunk in data.split(_SUM_WORDS * 8):  # type: ignore[no-untyped-call]
        if len(chunk) % 8 or chunk.storage_offset() % 8 or chunk.data_ptr() % 8:
            chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 8)])
        words = chunk.view(torch.int64)
        products = words * _multipliers(data.device)[: len(words)]
        # Without this, changes to the top bits of two words would cancel.
        sums.append(products.bitwise_xor_(products >> 29).sum())
    return torch.stack(sums).cpu().numpy().tobytes()


@functools.cache
def _multipliers(device: torch.device) -> torch.Tensor:
    """Odd and random, and the same in every process."""
    random = bytearray(hashlib.shake_128().digest(_SUM_WORDS * 8))
    return (torch.frombuffer(random, dtype=torch.int64) | 1).to(device)


def _digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.device.type} {tensor.dtype} {tuple(tensor.shape)}".encode())
    for chunk in _bytes(tensor).split(_CHUNK_BYTES):  # type: ignore[no-untyped-call]
        digest.update(chunk.cpu().numpy())
    return digest.hexdigest()
