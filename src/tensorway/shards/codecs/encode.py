"""From a value to a member's bytes, by its last extension. Equal values give equal bytes."""

import functools
import gzip
import io
import json
import operator
import pickle
import re
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from tensorway.shards.codecs import arrays, decode
from tensorway.shards.errors import import_extra

Encoder = Callable[[Any], bytes]

# Fixed, so that a newer Python packs the same bytes.
_PICKLE_PROTOCOL = 4
_STORAGE_ADDRESS = re.compile(rb"X.\0\0\0[0-9]+q", re.DOTALL)


class Stored(bytes):
    """A member's final bytes, which the writer does not compress even under .gz."""


def encoder(suffix: str) -> Encoder:
    """Bytes are taken to be encoded already, as in webdataset; under .gz they are then compressed."""
    stem, _, extension = suffix.rpartition(".")
    if extension == "gz":
        return functools.partial(_gzip, encoder(stem))
    if extension in decode.IMAGES:
        return functools.partial(_unless_bytes, functools.partial(_image, extension))
    return (
        _integer if extension in decode.INTEGERS else functools.partial(_unless_bytes, _STANDARD.get(extension, _text))
    )


def _unless_bytes(encode: Encoder, value: Any) -> bytes:
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else encode(value)


def _gzip(encode: Encoder, value: Any) -> bytes:
    return bytes(value) if isinstance(value, Stored) else gzip.compress(encode(value), compresslevel=6, mtime=0)


def _integer(value: Any) -> bytes:
    if type(value) is int:
        return b"%d" % value
    return _unless_bytes(lambda given: b"%d" % (int(given) if isinstance(given, str) else operator.index(given)), value)


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"this suffix takes bytes or str, not {type(value).__name__}; use .json, .npy or .pyd for that")
    return value.encode()


def _json(value: Any) -> bytes:
    # Programs written for webdataset often pass json.dumps(value).
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            json.loads(value)
            return value.encode()
        except ValueError:
            pass
    return json.dumps(value, default=_plain).encode()


def _plain(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"this suffix cannot hold a {type(value).__name__}")
    return value.tolist()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__ != "torch.storage":
            return NotImplemented
        # torch names a storage by its address in memory, twice, ahead of the data.
        function, (saved,) = value.__reduce__()
        return function, (_STORAGE_ADDRESS.sub(b"X\x01\0\0\x000q", saved, count=2),)


def _pickle(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, _PICKLE_PROTOCOL).dump(value)
    return file.getvalue()


def _pth(value: Any) -> bytes:
    file = io.BytesIO()
    import_extra("torch", "Encoding .pth", "torch").save(value, file)
    return file.getvalue()


def _cbor(value: Any) -> bytes:
    return bytes(import_extra("cbor2", "Encoding .cbor", "shards").dumps(value))


def _image(extension: str, value: Any) -> bytes:
    pillow = import_extra("PIL.Image", "Encoding images", "shards")
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f":
            if not 0 <= value.min() <= value.max() <= 1:
                raise ValueError("an image of floats must lie between 0 and 1")
            value = (value * 255).round().astype(np.uint8)
        value = pillow.fromarray(value)
    if not isinstance(value, pillow.Image):
        raise TypeError(f"an image is bytes, a NumPy array or a PIL image, not {type(value).__name__}")
    file = io.BytesIO()
    kind = pillow.registered_extensions()[f".{extension}"]
    value.save(file, kind, **({"quality": 100} if kind in ("JPEG", "WEBP") else {}))
    return file.getvalue()


_STANDARD: dict[str, Encoder] = {
    **dict.fromkeys(decode.JSONS, _json),
    **dict.fromkeys(decode.PICKLES, _pickle),
    **dict.fromkeys(decode.MESSAGE_PACKS, functools.partial(msgspec.msgpack.encode, enc_hook=_plain)),
    **dict.fromkeys(decode.TENBINS, arrays.dump_ten),
    "npy": arrays.dump_npy,
    "npz": arrays.dump_npz,
    "pth": _pth,
    "cbor": _cbor,
}
