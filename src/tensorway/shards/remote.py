"""Reads samples from remote shards: from the cache if it has them, else by merged ranges, several at a time."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from tensorway.cache.client import Cache, connect
from tensorway.errors import UnavailableError
from tensorway.shards.catalog import Shard
from tensorway.shards.errors import ShardError
from tensorway.shards.index import CHECKSUM_MASK, Numbers
from tensorway.shards.table import Places
from tensorway.units import KIB, MIB

CONCURRENT_REQUESTS = 16
# Fetching this much more costs less than another round trip.
MAX_GAP_BYTES = 64 * KIB
MAX_MERGED_BYTES = 8 * MIB


class _Field(NamedTuple):
    shard: int
    offset: int
    size: int
    checksum: int
    number: int


class _Request(NamedTuple):
    shard: int
    start: int
    end: int
    fields: list[_Field]


class RemoteReader:
    def __init__(self, shards: Sequence[Shard], checksums: Numbers, cache: Cache | None) -> None:
        self._shards, self._checksums, self._cache = shards, checksums, cache
        self._pools: dict[int, ThreadPoolExecutor] = {}
        # The digest covers every payload, so no version is mistaken for another, whatever the server says of them.
        self._key_prefixes = [
            f"shards/1/{xxh3_128_hexdigest(os.fsencode(shard.file.identity))}/{shard.contents.header.digest.hex()}/"
            for shard in shards
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        cache = self._cache and (self._cache.address, self._cache.namespace)
        return _reconnect, (self._shards, self._checksums, cache)

    def read(self, places: Places) -> list[bytes]:
        columns = *places.ranges(), self._checksums[places.row]
        fields = list(map(_Field, *(column.tolist() for column in columns), itertools.count()))
        samples = [fields[start:stop] for start, stop in itertools.pairwise(places.bounds.tolist())]
        found = [b""] * len(fields)
        missing = self._take_cached(samples, found)
        requests = list(_merge(sorted(itertools.chain.from_iterable(missing))))
        if (process := os.getpid()) not in self._pools:
            self._pools[process] = ThreadPoolExecutor(CONCURRENT_REQUESTS, "tensorway-shards")
        for request, pieces in zip(requests, self._pools[process].map(self._fetch, requests), strict=True):
            for field, piece in zip(request.fields, pieces, strict=True):
                found[field.number] = piece
        if self._cache and missing:
            values = [found[sample[0].number : sample[-1].number + 1] for sample in missing]
            self._cache.put([self._key(sample) for sample in missing], values)
        return found

    def _take_cached(self, samples: list[list[_Field]], found: list[bytes]) -> list[list[_Field]]:
        """Fills in what the cache has, and returns the other samples. A cache that is down only costs a fetch."""
        values: Sequence[bytes | None] = [None] * len(samples)
        if self._cache:
            with contextlib.suppress(UnavailableError):
                values = self._cache.get([self._key(sample) for sample in samples])
        for sample, value in zip(samples, values, strict=True):
            start = 0
            for field in sample if value else ():
                found[field.number] = (value or b"")[start : start + field.size]
                start += field.size
        return [sample for sample, value in zip(samples, values, strict=True) if not value]

    def _key(self, sample: list[_Field]) -> str:
        # A sample's range, unlike a merged one, is the same in every epoch and on every rank.
        return f"{self._key_prefixes[sample[0].shard]}{sample[0].offset}-{sample[-1].offset + sample[-1].size}"

    def _fetch(self, request: _Request) -> list[bytes]:
        shard = self._shards[request.shard]
        data = shard.file.read(request.start, request.end - request.start) if request.end > request.start else b""
        pieces = []
        for field in request.fields:
            start = field.offset - request.start
            pieces.append(data[start : start + field.size])
            if xxh3_64_intdigest(pieces[-1]) & CHECKSUM_MASK != field.checksum:
                raise ShardError(
                    f"{shard.name} differs from its index at offset {field.offset}: it is damaged, or has changed. "
                    "Restore it; or, if the change is meant, run: tensorway shards index --force"
                )
        return pieces


def _merge(fields: Sequence[_Field]) -> Iterator[_Request]:
    run: list[_Field] = []
    end = 0
    for field in fields:
        if run and (
            field.shard != run[0].shard
            or field.offset - end > MAX_GAP_BYTES
            or field.offset - run[0].offset > MAX_MERGED_BYTES
        ):
            yield _Request(run[0].shard, run[0].offset, end, run)
            run, end = [], 0
        run.append(field)
        end = max(end, field.offset + field.size)
    if run:
        yield _Request(run[0].shard, run[0].offset, end, run)


def _reconnect(shards: Sequence[Shard], checksums: Numbers, cache: tuple[str, str] | None) -> RemoteReader:
    with contextlib.suppress(UnavailableError):
        return RemoteReader(shards, checksums, connect(cache[0], namespace=cache[1]) if cache else None)
    return RemoteReader(shards, checksums, None)
