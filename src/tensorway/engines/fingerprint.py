"""A digest of what a torch module computes, which follows the module as it changes."""

import hashlib
import json
import math
import weakref
from collections.abc import Callable, Iterator

import torch

from tensorway import _native
from tensorway.errors import TensorwayError
from tensorway.units import MIB

_CHUNK_BYTES = 64 * MIB
# A prime, which divides no usual row length: a row or a column that moves lands in other lanes.
_CHECKSUM_LANES = 127
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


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
        description = []
        for path, module in self._model.named_modules(remove_duplicate=False):
            tensors = {}
            for name, tensor in _own_tensors(module):
                if id(tensor) not in stamps:
                    stamp = stamps[id(tensor)] = self._stamp(tensor)
                    digests[stamp] = self._digests.get(stamp) or _digest(tensor)
                tensors[name] = digests[stamps[id(tensor)]]
            description.append((path, type(module).__qualname__, self._settings(module), tensors))
        self._digests = digests
        return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()

    def _stamp(self, tensor: torch.Tensor) -> tuple[object, ...]:
        version = None if tensor.is_inference() else tensor._version
        # Torch counts no write that goes through `.data` or NumPy, or into an inference tensor.
        checksum = _checksum(tensor) if self._scan else None
        # A freed tensor's id and address may go to its successor, but a dead reference equals no other.
        place = (id(tensor), weakref.ref(tensor.untyped_storage()), tensor.data_ptr(), tensor.stride())
        return (*place, tensor.dtype, tensor.shape, version, checksum)


def plain_attributes(module: torch.nn.Module) -> dict[str, object]:
    """Returns a module's public numbers, strings and switches, such as an adapter's scale."""
    found = {name: value for name, value in vars(module).items() if name[0] != "_" and _is_plain(value)}
    # PEFT keeps these two in private attributes.
    for name in ("active_adapters", "disable_adapters"):
        if isinstance(getattr(type(module), name, None), property):
            found[name] = repr(getattr(module, name))
    return found


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    return value is None or isinstance(value, int | float | str)


def _own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for members in (module._parameters, module._buffers, vars(module)):
        for name, value in members.items():
            kind = type(value)
            if kind is torch.ScriptObject:
                raise UnreadableWeightsError(f"{type(module).__name__} keeps its weights packed")
            if not issubclass(kind, torch.Tensor):
                continue
            assert isinstance(value, torch.Tensor)
            # A subclass may keep scales or shards outside the bytes that it shows.
            plain = kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
            if not plain or value.is_meta or value.is_quantized:
                raise UnreadableWeightsError(
                    f"{type(module).__name__}.{name} is offloaded, sharded, sparse or quantized"
                )
            yield name, value


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _checksum(tensor: torch.Tensor) -> tuple[int, ...]:
    data = _bytes(tensor)
    if not len(data):
        return ()
    return (_native.crc32c_at(data.data_ptr(), len(data)),) if data.is_cpu else _lane_sums(data)


def _lane_sums(data: torch.Tensor) -> tuple[int, ...]:
    """Wrapping sums of interleaved words, which an accelerator takes without copying its memory to the host."""
    words = data.view(_WORDS[math.gcd(len(data), data.storage_offset(), data.data_ptr(), 8)])
    whole = len(words) - len(words) % _CHECKSUM_LANES
    sums = words[:whole].view(-1, _CHECKSUM_LANES).sum(0, dtype=words.dtype)
    return tuple(torch.cat([sums, words[whole:]]).tolist())


def _digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.device.type} {tensor.dtype} {tuple(tensor.shape)}".encode())
    for chunk in _bytes(tensor).split(_CHUNK_BYTES):  # type: ignore[no-untyped-call]
        digest.update(chunk.cpu().numpy())
    return digest.hexdigest()
