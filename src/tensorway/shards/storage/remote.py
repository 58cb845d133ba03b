"""Reads records from remote shards: from the cache if it has them, else by merged ranges, several at a time."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from tensorway.cache.client import Cache, Status, connect, connect_lazily
from tensorway.errors import AuthenticationError, UsageError
from tensorway.shards.format.index import CHECKSUM_MASK
from tensorway.shards.storage.catalog import Shard
from tensorway.shards.storage.processes import PerProcess
from tensorway.shards.storage.records import Fields, damaged
from tensorway.units import KIB, MIB

CONCURRENT_REQUESTS = 16
# Fetching this much more costs less than another round trip.
MAX_GAP_BYTES = 64 * KIB
MAX_MERGED_BYTES = 8 * MIB


class SampleCache:
    """A client of the cache that can be pickled, as spawned workers need."""

    def __init__(self, client: Cache) -> None:
        self.client = client

    def __reduce__(self) -> tuple[Any, ...]:
        client, router = self.client, self.client._router
        return _reconnect, (client.address, client.namespace, router.is_write_once, router.replicas)


def open_cache(cache: Cache | str | None, replicas: int) -> SampleCache | None:
    if not isinstance(cache, Cache | str | None):
        raise TypeError(f"cache is a client from tensorway.connect(), or HOST:PORT, not {type(cache).__name__}.")
    if isinstance(cache, str):
        # A key names its record's content, so any copy of its value is right.
        return SampleCache(connect(cache, write_once=True, replicas=replicas))
    if replicas != 1:
        raise UsageError("replicas needs cache to be an address. For a client, pass it to tensorway.connect().")
    return SampleCache(cache) if cache else None


def _reconnect(address: str, namespace: str, write_once: bool, replicas: int) -> SampleCache:
    return SampleCache(connect_lazily(address, namespace=namespace, write_once=write_once, replicas=replicas))


class _Field(NamedTuple):
    record: int
    shard: int
    offset: int
    size: int
    checksum: int
    number: int

    def matches(self, data: bytes) -> bool:
        return xxh3_64_intdigest(data) & CHECKSUM_MASK == self.checksum


class _Request(NamedTuple):
    shard: int
    start: int
    end: int
    fields: list[_Field]


class RemoteReader:
    def __init__(self, shards: Sequence[Shard], cache: SampleCache | None) -> None:
        self._shards, self._cache = shards, cache
        self._pool = PerProcess(functools.partial(ThreadPoolExecutor, CONCURRENT_REQUESTS, "tensorway-shards"))

    def read(self, located: Fields) -> list[bytes]:
        fields = list(map(_Field, *(column.tolist() for column in located), itertools.count()))
        missing = [list(record) for _, record in itertools.groupby(fields, attrgetter("record"))]
        found = [b""] * len(fields)
        if self._cache:
            missing = self._take_cached(self._cache.client, missing, found)
        requests = list(_merge(sorted(itertools.chain.from_iterable(missing), key=attrgetter("shard", "offset"))))
        for request, pieces in zip(requests, self._pool().map(self._fetch, requests), strict=True):
            for field, piece in zip(request.fields, pieces, strict=True):
                found[field.number] = piece
        if self._cache and missing:
            values = [found[record[0].number : record[-1].number + 1] for record in missing]
            # A read-only token uses what others have put there.
            with contextlib.suppress(AuthenticationError):
                self._cache.client.put(list(map(self._key, missing)), values)
        return found

    def _take_cached(self, cache: Cache, records: list[list[_Field]], found: list[bytes]) -> list[list[_Field]]:
        """Fills in what the cache has, and returns the other records. A dead node costs a fetch of its share."""
        buffers = [[bytearray(field.size) for field in record] for record in records]
        missing = []
        for record, pieces, status in zip(
            records, buffers, cache.get_into(list(map(self._key, records)), buffers), strict=True
        ):
            for field, piece in zip(record, pieces, strict=True):
                found[field.number] = bytes(piece)
            if status is not Status.OK or not all(field.matches(found[field.number]) for field in record):
                missing.append(record)
        return missing

    @functools.cached_property
    def _key_prefixes(self) -> list[str]:
        # The digest covers every payload, so no version is mistaken for another, whatever the server says of them.
        return [
            f"shards/1/{xxh3_128_hexdigest(os.fsencode(shard.file.identity))}/{shard.index.header.digest.hex()}/"
            for shard in self._shards
        ]

    def _key(self, record: list[_Field]) -> str:
        # A record's range, unlike a merged one, is the same in every epoch and on every rank.
        return f"{self._key_prefixes[record[0].shard]}{record[0].offset}-{record[-1].offset + record[-1].size}"

    def _fetch(self, request: _Request) -> list[bytes]:
        shard = self._shards[request.shard]
        data, pieces = shard.file.read(request.start, request.end - request.start), []
        for field in request.fields:
            start = field.offset - request.start
            pieces.append(data[start : start + field.size])
            if not field.matches(pieces[-1]):
                raise damaged(shard.name, field.offset)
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
