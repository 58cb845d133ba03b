from typing import Any, NamedTuple

import numpy as np

from tensorway.shards.format.index import Numbers


class Pieces(NamedTuple):
    """The parts of documents that fill some sequences in turn."""

    # For each, bytes that end in its document's tokens, in this host's byte order.
    stored: list[bytes]
    # For each, how many tokens before that end it starts, and how many it has. One more than there are is the eos.
    cuts: Numbers
    dtype: np.dtype[Any]
