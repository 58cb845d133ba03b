"""Chained keys for blocks of KV. Nothing here depends on an engine."""

import hashlib
import json
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass

# Change the number whenever the same inputs would name other bytes.
_PREFIX = "kv1/"


@dataclass(frozen=True, kw_only=True)
class KeyScheme:
    """Everything but the tokens that decides a block's bytes. Equal schemes give equal keys anywhere."""

    model: str
    """What computes the KV: weights, adapters, configuration and precision."""
    layout: str
    """How a block's bytes are arranged: order, shapes and dtypes."""
    block_size: int
    salt: str = ""

    def keys(self, tokens: Sequence[int]) -> list[str]:
        """Returns one key for each whole block. A key covers its own tokens and all before them."""
        # A collision would give one prompt the KV of another, and anyone may write a prompt.
        link = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).digest()
        block = struct.Struct(f"<{self.block_size}q")
        keys = []
        for end in range(self.block_size, len(tokens) + 1, self.block_size):
            link = hashlib.sha256(link + block.pack(*tokens[end - self.block_size : end])).digest()
            keys.append(_PREFIX + link.hex())
        return keys
