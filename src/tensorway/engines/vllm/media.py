"""Names an image or other media by what the model is given.

vLLM's own name may be a client's `uuid`, which another program gives to another image, and covers no processor's files.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorway.engines.fingerprint import checksum
from tensorway.engines.keys import digest


def is_readable(feature: Any) -> bool:
    """With its cache in shared memory, vLLM gives the scheduler only an address."""
    return feature.data is not None and "address" not in feature.data


def media_digest(feature: Any) -> str:
    return digest(_describe({name: field.data for name, field in feature.data.items()}))


def _describe(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, checksum(value.contiguous()).hex()
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _describe(item) for name, item in value.items()}
    return list(map(_describe, value)) if isinstance(value, list | tuple) else value
