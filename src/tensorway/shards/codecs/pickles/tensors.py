"""torch tensors, rebuilt on the CPU straight from their bytes, and the two containers of torch.save."""

import io
import pickle
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorway.errors import MissingExtraError
from tensorway.shards.codecs import arrays
from tensorway.shards.codecs.pickles.standins import Global, StandIn, refuse, resolved
from tensorway.shards.codecs.pickles.unpickler import Unpickler

try:
    import torch
except ModuleNotFoundError as error:
    raise MissingExtraError("Decoding a pickled tensor", "torch") from error

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
    "Untyped": torch.uint8,
}
_DTYPES = {
    name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype) and not name.startswith("q")
}
_LAYOUTS = {str(value): value for value in vars(torch).values() if isinstance(value, torch.layout)}
# A pickled tensor holds a whole torch.save of its storage. This is that file up to the count of items, as torch
# writes it on a little-endian machine; it spares five more pickles for each tensor.
_SAVED_STORAGE = re.compile(
    rb"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19\.\x80\x02M\xe9\x03\.\x80\x02}.{34}little_endianq.\x88.{60}uu\."
    rb"\x80\x02\(X\x07\0\0\0storageq\0ctorch(?:\.storage)?\n(?P<type>\w+)Storage\nq\x01X.\0\0\0(?P<key>\d+)q\x02"
    rb"X.\0\0\0[\w:]+q\x03(?:K.|M..|J....)Ntq\x04Q\.\x80\x02\]q\0X.\0\0\0(?P<listed>\d+)q\x01a\.(?P<count>.{8})",
    re.DOTALL,
)
_STORAGE_TYPES_BY_BYTES = {name.encode(): dtype for name, dtype in _STORAGE_TYPES.items()}


class _Storage(StandIn):
    __slots__ = ("data", "dtype")

    def __init__(self, data: bytearray, dtype: torch.dtype) -> None:
        self.data, self.dtype = data, dtype


class _Tensor(StandIn):
    """A real tensor would let the pickle point it at other memory, and hang hooks on it."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def resolve(self, resolve: Callable[[Any], Any]) -> Any:
        return self.tensor


class _Later(StandIn):
    """Built when the pickle has ended, since only then are its parts filled in, and out of its reach."""

    __slots__ = ("build", "parts")

    def __init__(self, build: Callable[..., Any], *parts: Any) -> None:
        self.build, self.parts = build, parts

    def resolve(self, resolve: Callable[[Any], Any]) -> Any:
        return self.build(*map(resolve, self.parts))


class _SavedUnpickler(Unpickler):
    def __init__(self, file: io.BytesIO, fetch: Callable[[str, int], bytearray]) -> None:
        super().__init__(file, lambda: GLOBALS)
        self._fetch = fetch
        self.storages: dict[str, _Storage] = {}

    def persistent_load(self, saved: Any) -> _Storage:
        _, kind, key, _, count, *view = saved
        if type(kind) is not Global or type(kind.value) is not torch.dtype or type(count) is not int or any(view):
            refuse("a kind of storage that torch no longer writes")
        if key not in self.storages:
            self.storages[key] = _Storage(self._fetch(key, count * kind.value.itemsize), kind.value)
        return self.storages[key]


def stack(column: list[bytes]) -> torch.Tensor | None:
    """The first pickle is loaded. The others must differ from it only in their tensors' bytes."""
    first = column[0]
    if (rows := arrays.as_rows(column)) is None or not (saved := _SAVED_STORAGE.search(first)):
        return None
    tensor = Unpickler(io.BytesIO(first), lambda: GLOBALS).result()
    if type(tensor) is not torch.Tensor or not tensor.is_contiguous() or tensor.requires_grad:
        return None
    start, stop = saved.end(), saved.end() + tensor.nbytes
    is_whole = tensor.numel() == int.from_bytes(saved["count"], "little") > 0 and first.count(b"little_endian") == 1
    if not is_whole or tensor.is_conj() or tensor.is_neg() or tensor.untyped_storage().nbytes() != tensor.nbytes:
        return None
    differs = rows[:, :start] != rows[0, :start]
    # torch names a storage by its address, which means nothing here.
    for key in (slice(*saved.span(name)) for name in ("key", "listed")):
        differs[:, key] = rows[:, key] - np.uint8(ord("0")) > 9
    if differs.any() or (rows[:, stop:] != rows[0, stop:]).any():
        return None
    return torch.frombuffer(rows[:, start:stop].copy(), dtype=tensor.dtype).view(len(column), *tensor.shape)


def load_saved(data: bytes) -> Any:
    """Loads what torch.save wrote."""
    if not data.startswith(b"PK\x03\x04"):
        return resolved(_load_legacy(data))
    files = {name.partition("/")[2]: content for name, content in arrays.unzip(data).items()}
    if "constants.pkl" in files or files.get("byteorder", b"little") != b"little":
        refuse("TorchScript, or of tensors from a big-endian machine")
    return _SavedUnpickler(io.BytesIO(files["data.pkl"]), lambda key, _: bytearray(files[f"data/{key}"])).result()


def _load_legacy(data: bytes) -> Any:
    """Three pickles of preamble, the value, the list of its storages' keys, and then each one's count and items."""
    file, room = io.BytesIO(data), len(data)

    def allocate(key: str, size: int) -> bytearray:
        nonlocal room
        if not 0 <= size <= room:
            raise pickle.UnpicklingError("its tensors declare more bytes than it has")
        room -= size
        return bytearray(size)

    if Unpickler(file).result() != _LEGACY_MAGIC:
        raise pickle.UnpicklingError("it is not a file from torch.save")
    Unpickler(file).result()
    if not Unpickler(file).result()["little_endian"]:
        refuse("tensors from a big-endian machine")
    unpickler = _SavedUnpickler(file, allocate)
    value = unpickler.load()
    for key in Unpickler(file).result():
        content = unpickler.storages.pop(key).data
        if len(file.read(8)) + file.readinto(content) != 8 + len(content):
            raise pickle.UnpicklingError("it is cut short")
    if unpickler.storages:
        raise pickle.UnpicklingError("it lacks a tensor's bytes")
    return value


def _load_storage(data: bytes) -> Any:
    if (match := _SAVED_STORAGE.match(data)) and (dtype := _STORAGE_TYPES_BY_BYTES.get(match["type"])):
        content = bytearray(memoryview(data)[match.end() :])
        if len(content) == int.from_bytes(match["count"], "little") * dtype.itemsize:
            return _Storage(content, dtype)
    return _load_legacy(data)


def _rebuild(
    storage: _Storage,
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: bool = False,
    hooks: object = None,
    flags: Any = None,
) -> _Tensor:
    if type(storage) is not _Storage:
        raise pickle.UnpicklingError("a tensor has no valid storage")
    data, dtype = storage.data, storage.dtype
    tensor = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    if offset or strides != (1,) or shape != (len(data) // dtype.itemsize,):
        # This checks the view against the storage's size.
        tensor = tensor.as_strided(shape, strides, offset)
    if flags:
        tensor = tensor.conj() if flags.get("conj") else tensor
        tensor = torch._neg_view(tensor) if flags.get("neg") else tensor
    return _Tensor(tensor.detach().requires_grad_() if requires_grad else tensor)


def _rebuild_typed(storage: _Storage, *arguments: Any) -> _Tensor:
    """For the types that have no storage class of their own, such as float8."""
    *view, dtype = arguments[:6]
    if type(storage) is not _Storage or type(dtype) is not Global or type(dtype.value) is not torch.dtype:
        raise pickle.UnpicklingError("a tensor has no valid type")
    return _rebuild(_Storage(storage.data, dtype.value), *view, *arguments[6:])


def _rebuild_parameter(data: _Tensor, requires_grad: bool, hooks: object) -> _Tensor:
    return _Tensor(torch.nn.Parameter(data.tensor, requires_grad))


def _rebuild_from_type(rebuild: Global, kind: object, arguments: tuple[Any, ...], attributes: Any) -> _Later:
    """A tensor that has attributes. A subclass never gets here: its name was refused."""
    return _Later(_with_attributes, rebuild(*arguments), attributes)


def _rebuild_parameter_with_state(data: _Tensor, requires_grad: bool, hooks: object, attributes: Any) -> _Later:
    return _Later(_with_attributes, _rebuild_parameter(data, requires_grad, hooks), attributes)


def _with_attributes(tensor: object, attributes: object) -> object:
    if not isinstance(tensor, torch.Tensor) or type(attributes) is not dict:
        raise pickle.UnpicklingError("a tensor has no valid attributes")
    # Not setattr, which would reach the tensor's own data and hooks.
    vars(tensor).update(attributes)
    return tensor


def _sparse(layout: torch.layout, parts: tuple[Any, ...]) -> torch.Tensor:
    """torch's kernels trust a sparse tensor's indices, so they are checked here."""
    if layout is torch.sparse_coo:
        is_coalesced = parts[3] if len(parts) > 3 else None
        return torch.sparse_coo_tensor(parts[0], parts[1], parts[2], is_coalesced=is_coalesced, check_invariants=True)
    compressed, plain, values, size = parts
    return torch.sparse_compressed_tensor(compressed, plain, values, size, layout=layout, check_invariants=True)


def _size(lengths: tuple[int, ...]) -> torch.Size:
    if type(lengths) is not tuple:
        raise pickle.UnpicklingError("a torch.Size has no valid lengths")
    return torch.Size(lengths)


GLOBALS = {
    ("torch._utils", "_rebuild_tensor"): Global(_rebuild),
    ("torch._utils", "_rebuild_tensor_v2"): Global(_rebuild),
    ("torch._utils", "_rebuild_tensor_v3"): Global(_rebuild_typed),
    ("torch._utils", "_rebuild_parameter"): Global(_rebuild_parameter),
    ("torch._utils", "_rebuild_parameter_with_state"): Global(_rebuild_parameter_with_state),
    ("torch._utils", "_rebuild_sparse_tensor"): Global(lambda layout, parts: _Later(_sparse, layout, parts)),
    ("torch._tensor", "_rebuild_from_type_v2"): Global(_rebuild_from_type),
    ("torch.serialization", "_get_layout"): Global(lambda name: _LAYOUTS[name]),
    ("torch", "Tensor"): Global(None),
    ("torch.storage", "_load_from_bytes"): Global(_load_storage),
    ("torch.storage", "UntypedStorage"): Global(None, torch.uint8),
    ("torch", "Size"): Global(_size),
    ("torch", "device"): Global(torch.device),
    **{("torch", name): Global(None, dtype) for name, dtype in _DTYPES.items()},
    **{("torch", f"{name}Storage"): Global(None, dtype) for name, dtype in _STORAGE_TYPES.items()},
}
