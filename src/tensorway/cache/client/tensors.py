"""Values that are safetensors files of one tensor, and so keep its dtype and shape."""

import math
from typing import Annotated

import msgspec

from tensorway.buffers import Value, check_tensor
from tensorway.errors import MissingExtraError, UsageError
from tensorway.units import MIB

try:
    import torch
except ImportError:
    raise MissingExtraError("put_tensors and get_tensors", "torch") from None

_NAME = "tensor"
_LENGTH_BYTES = 8
_ALIGNMENT = 64
_MAX_HEADER_BYTES = 1 * MIB
# Older versions of torch lack some.
_DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name)
    for code, name in {
        "BOOL": "bool",
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "C64": "complex64",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "F4": "float4_e2m1fn_x2",
    }.items()
    if hasattr(torch, name)
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# Torch counts these in pairs along the last dimension, and the file one by one.
_PAIRED = "F4"


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]]
    data_offsets: tuple[int, int]


def encode(tensor: object) -> list[Value]:
    """The file in two pieces, so that the tensor is not copied."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"put_tensors takes torch tensors, not {type(tensor).__name__}. "
            "Convert it with torch.as_tensor, or store its bytes with put."
        )
    check_tensor(tensor)
    return [file_header({_NAME: tensor}), tensor]


def file_header(tensors: dict[str, torch.Tensor], *, metadata: dict[str, str] | None = None) -> bytes:
    """What comes before these tensors' bytes in a file."""
    entries, end = {}, 0
    for name, tensor in tensors.items():
        code, shape = _CODES.get(tensor.dtype), list(tensor.shape)
        if code is None or (code == _PAIRED and not shape):
            raise TypeError(
                f"Safetensors cannot hold this tensor of {tensor.dtype}. View it as another dtype, or use put."
            )
        if code == _PAIRED:
            shape[-1] *= 2
        entries[name] = _Entry(code, shape, (end, end := end + tensor.nbytes))
    header = msgspec.json.encode({"__metadata__": metadata, **entries} if metadata else entries)
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _ALIGNMENT)
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header


def decode(key: str | bytes, file: bytearray, device: torch.device) -> torch.Tensor:
    """On the CPU, the tensor keeps `file` as its memory."""
    try:
        tensor = _view(file)
    except (ValueError, msgspec.MsgspecError, RecursionError, RuntimeError) as error:
        raise UsageError(
            f"The value of {key!r} is not a tensor: {error}. Store it with put_tensors, or read it with get."
        ) from None
    return tensor.to(device)


def parse_device(device: "str | int | torch.device") -> torch.device:
    try:
        return torch.empty(0, device=device).device
    # A build of torch without CUDA asserts.
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise UsageError(
            f"Torch cannot use the device {device!r}: {cause}. Pass one that it can, like 'cpu'."
        ) from None


def _view(file: bytearray) -> torch.Tensor:
    start = _LENGTH_BYTES + int.from_bytes(file[:_LENGTH_BYTES], "little")
    if start > min(len(file), _MAX_HEADER_BYTES) or file[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
        raise ValueError("it has no safetensors header")
    entries = msgspec.json.decode(file[_LENGTH_BYTES:start], type=dict[str, msgspec.Raw])
    entries.pop("__metadata__", None)
    if len(entries) != 1:
        raise ValueError(f"it is a safetensors file of {len(entries)} tensors")
    entry = msgspec.json.decode(*entries.values(), type=_Entry)
    if (dtype := _DTYPES.get(entry.dtype)) is None:
        raise ValueError(f"this version of torch has no dtype for {entry.dtype[:32]!r}")
    shape, size = entry.shape, len(file) - start
    if entry.dtype == _PAIRED:
        if not shape or shape[-1] % 2:
            raise ValueError("torch holds 4-bit floats only in pairs")
        shape[-1] //= 2
    if len(shape) > 64 or entry.data_offsets != (0, size) or math.prod(shape) * dtype.itemsize != size:
        raise ValueError("its shape and offsets do not match its size")
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # Another writer's header may leave the elements unaligned.
    memory, offset = (file[start:], 0) if start % dtype.itemsize else (file, start)
    return torch.frombuffer(memory, dtype=dtype, offset=offset).view(shape)
