"""Loads pickles and .pth files without running their code.

A pickle can call whatever it can name, and can set the state of whatever it holds. So it gets none of NumPy's or
torch's own constructors, several of which take raw pointers or unpickle in their turn. It gets stand-ins that check
their arguments, and that it cannot alter. Its depth, and how much it repeats, are weighed before it runs.
"""

import functools
import io
import pickle
from typing import Any

from tensorway.shards.codecs.pickles.unpickler import Unpickler
from tensorway.shards.errors import import_extra

# How a pickle starts, after its protocol and frame, if it is one tensor and nothing else.
_TENSOR = b"\x8c\x0ctorch._utils\x94\x8c\x12_rebuild_tensor_v2"
_TENSOR_OFFSET = 11


def load_pickle(data: bytes, *, trust: bool) -> Any:
    try:
        return Unpickler(io.BytesIO(data), lambda: _tensors().GLOBALS).result()
    except Exception:
        # Trusted data comes this way first because its tensors load many times faster.
        if not trust:
            raise
    return pickle.loads(data)


def stack_pickles(column: list[bytes]) -> Any:
    """One tensor of them all, if each is a tensor of the same type and shape. Else None."""
    return _tensors().stack(column) if column[0].startswith(_TENSOR, _TENSOR_OFFSET) else None


def load_pth(data: bytes, *, trust: bool) -> Any:
    torch = import_extra("torch", "Decoding .pth", "torch")
    try:
        return _tensors().load_saved(data)
    except Exception:
        if not trust:
            raise
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


@functools.cache
def _tensors() -> Any:
    """Imported late, since it needs torch."""
    from tensorway.shards.codecs.pickles import tensors

    return tensors
