"""Replays a serving trace through a node, to see what prefix hit rate a capacity buys.

A trace is JSON lines, one request each, whose `hash_ids` holds one id for each block of its prompt.
"""

import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tensorway.cache.client import Cache
from tensorway.errors import TensorwayError
from tensorway.units import KIB, MIB

BLOCK_BYTES = 4 * KIB
MAX_LINE_CHARACTERS = 16 * MIB


class _Request(msgspec.Struct):
    hash_ids: list[int | str]


@dataclass(frozen=True)
class Replay:
    capacity_blocks: int
    requests: int
    blocks: int
    hit_blocks: int
    hit_rate: float


def read_trace(path: Path) -> list[list[str]]:
    """Each request's keys. The file is UTF-8, and may be gzipped."""
    try:
        requests = [_parse(line, path, number) for number, line in enumerate(_lines(path), 1) if line.strip()]
    except UnicodeDecodeError as error:
        raise TensorwayError(f"The trace {path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise TensorwayError(f"Cannot read the trace {path}: {cause}. Check the file.") from None
    if not any(requests):
        raise TensorwayError(f'The trace {path} has no blocks. Each line should be like {{"hash_ids": [0, 1, 2]}}.')
    return requests


def replay(cache: Cache, requests: Iterable[list[str]], capacity_blocks: int) -> Replay:
    """One request at a time: it scores its unbroken run of cached blocks, reads them, then stores all its blocks."""
    count = blocks = hits = 0
    for keys in requests:
        values = values_of(keys)
        found = cache.get(keys[: cache.match_prefix(keys)])
        # In a cluster, a copy that is brought forward may evict a block between the two calls.
        run = [*found, None].index(None)
        if found[:run] != values[:run] or not cache.put(keys, values).ok:
            raise TensorwayError(f"The cache changed or refused a block of request {count + 1}. Run it again.")
        count, blocks, hits = count + 1, blocks + len(keys), hits + run
    return Replay(capacity_blocks, count, blocks, hits, hits / blocks)


def values_of(keys: list[str]) -> list[bytes]:
    return [hashlib.sha256(key.encode()).digest() * (BLOCK_BYTES // 32) for key in keys]


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        with io.TextIOWrapper(data, "utf-8") as text:
            while line := text.readline(MAX_LINE_CHARACTERS):
                # A byte order mark starts the file, or each of those that were joined with cat.
                yield line.lstrip("\ufeff")


def _parse(line: str, path: Path, number: int) -> list[str]:
    try:
        # Unlike msgspec's, this parser takes the NaN that Python programs write in the other fields.
        request = msgspec.convert(json.loads(line), _Request, strict=False)
        return [str(block) for block in request.hash_ids]
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise TensorwayError(
            f"Line {number} of {path} is not a request: {error}. Each line should be one JSON object of up to "
            f'{MAX_LINE_CHARACTERS:,} characters, like {{"hash_ids": [0, 1, 2]}}.'
        ) from None
