"""Loads pickles and .pth files without running their code.

A pickle can call whatever it can name, and can set the state of whatever it holds. So it gets none of NumPy's or
torch's own constructors, several of which take raw pointers or unpickle in their turn. It gets stand-ins that check
their arguments, and that it cannot alter. This stops code and memory corruption, but not a pickle made to waste time
or memory.
"""

import io
import pickle
from typing import Any

from tensorway.shards.errors import import_extra
from tensorway.shards.pickles import core

# Python 2 wrote the bytes of arrays as text, as in CIFAR and MNIST. Only this codec keeps them all.
_PYTHON_2_TEXT = "latin1"


def load_pickle(data: bytes, *, trust: bool) -> Any:
    try:
        return core.Unpickler(io.BytesIO(data), encoding=_PYTHON_2_TEXT).result()
    except Exception:
        # Trusted data comes this way first because its tensors load many times faster.
        if not trust:
            raise
    return pickle.loads(data, encoding=_PYTHON_2_TEXT)


def load_pth(data: bytes, *, trust: bool) -> Any:
    torch = import_extra("torch", "Decoding .pth", "torch")
    from tensorway.shards.pickles import tensors

    try:
        return tensors.load_saved(data)
    except Exception:
        if not trust:
            raise
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
