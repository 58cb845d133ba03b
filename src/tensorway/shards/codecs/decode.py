"""From a member's bytes to a value, by its last extension."""

import functools
import io
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import webencodings  # type: ignore[import-untyped]

from tensorway import _native
from tensorway.errors import UsageError
from tensorway.shards.codecs import arrays, pickles
from tensorway.shards.errors import import_extra
from tensorway.shards.format import names, tar

Function = Callable[[Any], Any]
Decode = bool | str | Mapping[str, Function | str | None]

INTEGERS = ("cls", "cls2", "index", "inx", "id")
TEXTS = ("txt", "text", "transcript")
JSONS = ("json", "jsn")
PICKLES = ("pyd", "pkl", "pickle")
MESSAGE_PACKS = ("mp", "msg")
TENBINS = ("ten", "tb")
IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm")

_IMAGE_STYLE = re.compile(r"pil(?P<pil>l|rgb|rgba|)|(?P<torch>torch)?(?P<mode>l|rgb|rgba)(?P<bytes>8)?")
# Pillow goes by content, not by name, and would hand PostScript to Ghostscript.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")


class Decoders:
    def __init__(self, decode: Decode, *, trust_pickle: bool) -> None:
        if not isinstance(trust_pickle, bool):
            raise TypeError(f"trust_pickle is True or False, not {trust_pickle!r}.")
        if not isinstance(decode, bool | str | Mapping):
            raise TypeError(f"decode is a bool, an image style or a dict of functions, not {type(decode).__name__}.")
        self._is_on = decode is not False
        self._standard = _standard(trust_pickle)
        own = dict.fromkeys(IMAGES, decode) if isinstance(decode, str) else {} if isinstance(decode, bool) else decode
        self._own = {suffix.lower().lstrip("."): _function(suffix, given) for suffix, given in own.items()}
        self.has_own = any(self._own.values())
        self._found: dict[str, Function | None] = {names.KEY: tar.text, names.SPLIT_KEY: names.key_in_header}

    def get(self, suffix: str) -> Function | None:
        """None if the member stays bytes."""
        if suffix not in self._found:
            self._found[suffix] = self._find(suffix) if self._is_on else None
        return self._found[suffix]

    def own(self, column: str) -> Function | None:
        """A row's values have their types already, so only what the user asked for applies to them."""
        return self._own.get(column.lower())

    def has_own_for(self, name: str) -> bool:
        """Whether the user named this suffix or column."""
        endings = f".{name.lower()}", f".{name.lower().removesuffix('.gz')}"
        return any(ending.endswith(f".{own}") for own in self._own for ending in endings)

    def _find(self, suffix: str) -> Function | None:
        parts = suffix.split(".")
        for start in range(len(parts)):
            if (ending := ".".join(parts[start:])) in self._own:
                return self._own[ending]
        if parts[-1] == "gz":
            inner = ".".join(parts[:-1])
            # Only once, or each layer could multiply the size.
            return functools.partial(_gunzip, None if parts[-2:-1] == ["gz"] else self._find(inner))
        return self._standard.get(parts[-1])


def _function(suffix: str, given: Function | str | None) -> Function | None:
    if not isinstance(given, str):
        if given is not None and not callable(given):
            raise TypeError(f"decode[{suffix!r}] is a function, an image style or None, not {type(given).__name__}.")
        return given
    if not (style := _IMAGE_STYLE.fullmatch(given)):
        raise UsageError(f"{given!r} is no image style. Use 'pil', 'rgb8', 'rgb', 'torchrgb8' or 'torchrgb'.")
    import_extra("PIL.Image", "Decoding images", "shards")
    mode = (style["pil"] or style["mode"] or "rgb").upper()
    if style["pil"] is not None:
        return functools.partial(_image, mode)
    return functools.partial(_pixels, mode, not style["bytes"], bool(style["torch"]))


def _standard(trust_pickle: bool) -> dict[str, Function]:
    unpickle = functools.partial(pickles.load_pickle, trust=trust_pickle)
    return {
        **dict.fromkeys(INTEGERS, _integer),
        **dict.fromkeys(TEXTS, _text),
        **dict.fromkeys(JSONS, json.loads),
        **dict.fromkeys(PICKLES, unpickle),
        **dict.fromkeys(MESSAGE_PACKS, _message_pack),
        **dict.fromkeys(TENBINS, arrays.load_ten),
        "npy": functools.partial(arrays.load_npy, unpickle=unpickle),
        "npz": functools.partial(arrays.load_npz, unpickle=unpickle),
        "pth": functools.partial(pickles.load_pth, trust=trust_pickle),
        "cbor": _cbor,
    }


def decode_all(function: Function, column: list[bytes]) -> list[Any]:
    """Keys, labels and JSON are most of the work on small samples, and their usual cases have parsers in C."""
    if quick := _QUICK.get(id(function)):
        try:
            return list(map(quick, column))
        except (ValueError, msgspec.DecodeError):
            pass
    return [function(data) for data in column]


def stack_all(function: Function, column: list[bytes]) -> Any:
    """What decoding and then stacking would give, as an array or a tensor, in a few calls. None for unusual members."""
    stack = _STACKERS.get(id(function.func if isinstance(function, functools.partial) else function))
    return stack(column) if stack else None


def _stack_integers(column: list[bytes]) -> arrays.Array | None:
    numbers = np.empty(len(column), np.int64)
    return numbers if _native.parse_integers(column, numbers) else None


def _gunzip(then: Function | None, data: bytes) -> Any:
    return then(arrays.gunzip(data)) if then else arrays.gunzip(data)


def _text(data: bytes) -> str:
    try:
        return str(webencodings.decode(data, webencodings.UTF8, "strict")[0])
    except UnicodeDecodeError as error:
        raise UsageError(
            f"It is not UTF-8, or UTF-16 with a byte-order mark, at byte {error.start}. "
            "Give its suffix a function of your own in decode="
        ) from None


def _integer(data: bytes) -> int:
    return int(_text(data))


def _message_pack(data: bytes) -> Any:
    return msgspec.msgpack.decode(data)


def _cbor(data: bytes) -> Any:
    return import_extra("cbor2", "Decoding .cbor", "shards").loads(data)


def _image(mode: str, data: bytes) -> Any:
    from PIL import Image

    image, deep = _open_image(data)
    return (image if deep is None else Image.fromarray(((deep + 128) // 257).astype(np.uint8))).convert(mode)


def _open_image(data: bytes) -> tuple[Any, arrays.Array | None]:
    """Also the pixels of a grey image of 16 bits, which Pillow would clip to 8 rather than scale."""
    from PIL import Image

    image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return image, np.asarray(image).astype(np.uint32)
    if image.mode in ("I", "F"):
        raise UsageError(
            "It is an image of signed integers or floats, which have no set range to scale from. "
            "Give its suffix a function of your own in decode="
        )
    return image, None


def _pixels(mode: str, as_floats: bool, as_tensor: bool, data: bytes) -> Any:
    if as_floats and (deep := _open_image(data)[1]) is not None:
        grey = deep.astype(np.float32) / 65535
        pixels = grey if mode == "L" else np.stack([grey, grey, grey, np.ones_like(grey)][: len(mode)], axis=-1)
    else:
        pixels = np.array(_image(mode, data))
        pixels = pixels.astype(np.float32) / 255 if as_floats else pixels
    if not as_tensor:
        return pixels
    channels_first = pixels.transpose(2, 0, 1).copy() if pixels.ndim == 3 else pixels
    return import_extra("torch", "Decoding images to tensors", "torch").from_numpy(channels_first)


_QUICK: dict[int, Function] = {id(json.loads): msgspec.json.decode, id(_integer): int, id(tar.text): bytes.decode}
_STACKERS: dict[int, Callable[[list[bytes]], Any]] = {
    id(_integer): _stack_integers,
    id(arrays.load_npy): arrays.stack_npy,
    id(pickles.load_pickle): pickles.stack_pickles,
}
