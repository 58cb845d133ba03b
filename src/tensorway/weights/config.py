"""Keeps a Hugging Face config.json true of the tensors that inherit it, since loaders cast them to its dtype."""

import json
from collections import Counter
from typing import Any

from tensorway.weights.manifest import Layout

CONFIG = "config.json"

_DTYPES = ("float16", "bfloat16", "float32", "float64")


def main_dtype(layout: Layout) -> str | None:
    """Of those that a model computes in, the one that most of its elements have."""
    elements = Counter[str]()
    for spec in layout.specs:
        if spec.dtype in _DTYPES and spec.name not in layout.ties:
            elements[spec.dtype] += spec.nbytes // spec.itemsize
    return max(elements, key=elements.__getitem__, default=None)


def with_dtype(content: bytes, dtype: str) -> bytes:
    # Not msgspec, since some configurations hold Infinity.
    try:
        config = json.loads(content)
    except ValueError:
        return content
    _set_dtype(config, dtype)
    return json.dumps(config, indent=2).encode() + b"\n"


def _set_dtype(config: Any, dtype: str) -> None:
    for name, value in config.items() if isinstance(config, dict) else ():
        if name in ("dtype", "torch_dtype") and value in _DTYPES:
            config[name] = dtype
        elif name.endswith("_config") and name != "quantization_config":
            _set_dtype(value, dtype)
