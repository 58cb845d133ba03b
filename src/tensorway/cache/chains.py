"""Keys for the blocks of a prompt, which keep it on few nodes."""

import hashlib
from collections.abc import Iterable

_TAG_DIGITS = 8


def chain_keys(blocks: Iterable[bytes | str], *, salt: bytes | str = "") -> list[str]:
    """One write-once key for each block, which covers the salt, that block and all before it.

    A str stands for its UTF-8 bytes. Put in the salt whatever else decides the values, such as the model.
    """
    if isinstance(blocks, str | bytes | bytearray | memoryview):
        raise TypeError(f"blocks is a list of blocks, not {type(blocks).__name__}. For a single one, write [it].")
    link, digests = _hash(b"", salt, "The salt"), list[str]()
    for block in blocks:
        link = _hash(link, block, f"Block {len(digests)}")
        digests.append(link.hex())
    return tagged(digests)


def tagged(digests: Iterable[str], *, start: int = 0, anchor: str | None = None) -> list[str]:
    """Puts before each digest the {tag} that places it: that of its chain's latest anchor.

    The anchors are the blocks at the depths 0, 1, 8, 64, 512 and so on. With the first block alone, every prompt that
    shares a system prompt would lie on one node. To go on with a chain, pass the depth of the first of these digests,
    and the tag of the block before it.
    """
    keys = []
    for depth, digest in enumerate(digests, start):
        if anchor is None or depth == 0 or (depth.bit_count() == 1 and depth.bit_length() % 3 == 1):
            anchor = digest[:_TAG_DIGITS]
        keys.append(f"{{{anchor}}}{digest}")
    return keys


def _hash(link: bytes, data: bytes | str, name: str) -> bytes:
    # A collision would give one prompt the values of another, and anyone may write a prompt.
    digest = hashlib.sha256(b"%c%s" % (len(link), link))
    try:
        digest.update(data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data)
    except (TypeError, ValueError, BufferError):
        raise TypeError(
            f"{name} is of type {type(data).__name__}. Pass bytes or a str; for tokens, numpy.asarray(it).tobytes()."
        ) from None
    return digest.digest()
