"""Errors that are kept as values, to be looked at or raised later."""

import copy
from typing import TypeVar

from tensorway.errors import TensorwayError

_Error = TypeVar("_Error", bound=BaseException)


def detached(error: _Error) -> _Error:
    """A copy of a fault and its cause, with no traceback. A bug keeps its traceback, and is returned as it is.

    Use it to keep an error, and again to raise one that is kept. A frame that holds its own error forms a cycle, and
    all its callers' buffers then stay until a garbage collection, which engines and trainers often turn off.
    """
    if not isinstance(error, TensorwayError | OSError):
        return error
    other = copy.copy(error)
    other.__cause__ = detached(error.__cause__) if isinstance(error.__cause__, TensorwayError | OSError) else None
    return other
