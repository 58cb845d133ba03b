"""Chained keys for blocks of KV. Nothing here depends on an engine."""

import hashlib
import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from tensorway.cache.chains import tagged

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

    def keys(
        self, tokens: Sequence[int], *, after: Sequence[str] = (), extras: Sequence[bytes] | None = None
    ) -> list[str]:
        """Returns one key for each whole block. A key covers its own tokens and all before them, and says where it
        belongs, so that a prompt lies on few nodes.

        `after` has the keys of the blocks before these tokens. `extras` holds, for each block, whatever else went
        into it, such as an image's hash.
        """
        # A collision would give one prompt the KV of another, and anyone may write a prompt.
        anchor, _, last = after[-1].removeprefix(_PREFIX + "{").partition("}") if after else (None, "", "")
        link = bytes.fromhex(last) or self._root
        block = struct.Struct(f"<{self.block_size}q")
        digests = []
        for index, end in enumerate(range(self.block_size, len(tokens) + 1, self.block_size)):
            extra = extras[index] if extras else b""
            link = hashlib.sha256(link + block.pack(*tokens[end - self.block_size : end]) + extra).digest()
            digests.append(link.hex())
        return [_PREFIX + key for key in tagged(digests, start=len(after), anchor=anchor)]

    def adopt(self, names: Iterable[bytes]) -> list[str]:
        """Returns the keys of blocks that an engine has already named, each after all of its prompt so far."""
        root = hashlib.sha256(self._root).digest()
        return [_PREFIX + hashlib.sha256(root + name).hexdigest() for name in names]

    @cached_property
    def _root(self) -> bytes:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).digest()


def digest(*facts: object) -> str:
    """A short name for whatever JSON can hold. Anything else stands for its `str`."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()
