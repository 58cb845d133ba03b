"""Packs samples into plain WebDataset tars."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from xxhash import xxh3_64, xxh3_64_intdigest

from tensorway.errors import MissingExtraError, UsageError
from tensorway.shards.arguments import check_count
from tensorway.shards.codecs import encode
from tensorway.shards.errors import ShardError, describe
from tensorway.shards.format import index, names, tar
from tensorway.shards.format.tar import BLOCK
from tensorway.shards.storage import disk
from tensorway.shards.storage.destinations import open_destination
from tensorway.units import MIB, parse_size

MAX_NAME_BYTES = 4096

# Whole, aligned writes let the page cache use large folios, which are quicker to fill and many times quicker to map.
_WRITE_BYTES = MIB
_FLUSH_BYTES = 16 * MIB
_PADDING = [bytes(-size % BLOCK) for size in range(BLOCK)]
_PLAIN_KEY = re.compile(r"[A-Za-z0-9][\w-]{0,99}", re.ASCII)


class _Member(NamedTuple):
    name: str
    ending: bytes
    encode: encode.Encoder
    takes_bytes: bool


class _Plan(NamedTuple):
    """How samples with one list of names are written."""

    members: list[_Member]
    layout: index.Layout


class Writer:
    """Writes `{prefix}-000000.tar` and on, each with its index. The same samples give the same bytes.

    A shard ends before the sample that would take it past `max_bytes` or `max_samples`. Nothing appears in `folder`
    until close(), which replaces all earlier shards with that prefix; a `with` block that raises leaves those as
    they were. `folder` may be an fsspec URL, and `storage_options` then go to fsspec.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        prefix: str = "shard",
        max_bytes: float | str = "1GiB",
        max_samples: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._shard: _ShardFile | None = None
        self._is_open = self._has_failed = False
        if not isinstance(prefix, str) or not re.fullmatch(r"[^./\0][^/\0]*", prefix) or len(os.fsencode(prefix)) > 200:
            raise UsageError(
                f"The prefix {prefix!r} cannot start a file's name. Use one like 'train', of up to 200 bytes."
            )
        # webdataset's users write 1e9.
        whole: Any = int(max_bytes) if isinstance(max_bytes, float) and max_bytes.is_integer() else max_bytes
        self._max_bytes = check_count(parse_size(whole, name="max_bytes"), "max_bytes")
        self._max_samples = None if max_samples is None else check_count(max_samples, "max_samples")
        self._prefix, self._written_bytes = prefix, 0
        self._plans: dict[tuple[str, ...], _Plan] = {}
        self._names: list[str] = []
        self._folder = open_destination(os.fspath(folder), prefix, storage_options)
        self._is_open, self._process = True, os.getpid()

    @property
    def paths(self) -> list[Any]:
        """The shards so far, where they lie once the writer is closed: each a Path, or a URL."""
        return [self._folder.location(name) for name in self._names]

    def write(self, sample: Mapping[str, Any]) -> None:
        """Adds a sample: a dict of `__key__` and values by suffix. One that is refused leaves no trace."""
        if not self._is_open:
            raise UsageError("The writer is closed, or has failed. Make a new one.")
        key = _encode_key(sample)
        plan = self._plans.get(tuple(sample)) or self._plan(sample)
        pieces: list[bytes] = []
        # Offsets within the sample, with the key's field filled in last.
        fields, size, name_offset = [0, 0, 0], 0, 0
        for name, ending, encoder, takes_bytes in plan.members:
            data = sample[name]
            if type(data) is not bytes or not takes_bytes:
                try:
                    data = encoder(data)
                except MissingExtraError:
                    raise
                except Exception as error:
                    raise UsageError(f"Cannot encode {name!r} of {tar.text(key)!r}: {describe(error)}") from error
            length = len(data)
            header, offset = tar.file_header(key + ending, length)
            if not pieces:
                name_offset = offset
            padding = _PADDING[length % BLOCK]
            pieces += header, data, padding
            size += len(header)
            fields += size, length, xxh3_64_intdigest(data)
            size += length + len(padding)
        layout = plan.layout
        if name_offset < 0:
            layout, fields[:3] = (names.SPLIT_KEY, *layout[1:]), (0, BLOCK, xxh3_64_intdigest(pieces[0]))
        else:
            fields[:3] = name_offset, len(key), xxh3_64_intdigest(key)

        shard = self._shard
        if shard and key in shard.keys:
            raise UsageError(f"The key {tar.text(key)!r} was written already. Give each sample its own.")
        try:
            if not shard or len(shard.keys) == self._max_samples or shard.size + size + 2 * BLOCK > self._max_bytes:
                shard = self._next_shard()
            shard.add(key, layout, fields, pieces, size)
        except BaseException:
            # Half a sample may be in the file.
            self._has_failed = True
            self._release()
            raise

    def close(self) -> None:
        """Puts the shards in place, flushed to disk, and removes the earlier ones with this prefix."""
        if self._has_failed:
            raise ShardError(f"An earlier write failed, so nothing was put in {self._folder.name}. Pack again.")
        if not self._is_open:
            return
        try:
            self._finish_shard()
            self._folder.publish(self._names)
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._release() if kind else self.close()

    def __del__(self) -> None:
        if self._is_open and self._process == os.getpid():
            self._release()
            warnings.warn(f"A Writer for {self._folder.name} was never closed, so it wrote nothing.", stacklevel=1)

    def _plan(self, sample: Mapping[str, Any]) -> _Plan:
        key, members = sample[names.KEY], dict[str, _Member]()
        for name in sample:
            if not isinstance(name, str) or not re.fullmatch(r"[^./\0][^/\0]{0,254}", name):
                raise UsageError(
                    f"The sample {key!r} has {name!r} for a suffix. Use one like 'cls' or 'mask.png', of up to 255 "
                    "characters."
                )
            # Such as the __url__ of a sample from webdataset.
            if name.startswith("__") and name.endswith("__"):
                continue
            if (suffix := name.lower()) in members:
                raise UsageError(f"The sample {key!r} has {suffix!r} twice, as case is ignored. Rename one.")
            ending = b"." + suffix.encode("utf-8", "surrogateescape")
            members[suffix] = _Member(name, ending, encode.encoder(suffix), suffix.rpartition(".")[2] != "gz")
        if not members:
            raise UsageError(f"The sample {key!r} has only a key, so nothing could be stored. Add a value.")
        if len(self._plans) > 4096:
            self._plans.clear()
        suffixes = sorted(members)
        plan = self._plans[tuple(sample)] = _Plan([members[each] for each in suffixes], (names.KEY, *suffixes))
        return plan

    def _next_shard(self) -> "_ShardFile":
        self._finish_shard()
        self._names.append(f"{self._prefix}-{len(self._names):06d}.tar")
        self._shard = _ShardFile(self._folder.staging / self._names[-1], self._folder.grown)
        return self._shard

    def _finish_shard(self) -> None:
        if self._shard:
            self._written_bytes += self._shard.finish()
            self._folder.finished(self._names[-1])
            self._shard = None

    def _release(self) -> None:
        self._is_open = False
        with contextlib.closing(self._folder), contextlib.suppress(OSError):
            if self._shard:
                self._shard.file.close()


class _ShardFile:
    def __init__(self, path: Path, on_growth: Callable[[str], None]) -> None:
        self.size = 0
        self.keys: set[bytes] = set()
        # Buffered here instead, so that a forked child has nothing to flush.
        self.file = path.open("xb+", buffering=0)
        self._path, self._on_growth = path, on_growth
        self._index, self._headers = index.Builder(), xxh3_64()
        self._pending: list[bytes] = []
        self._unhashed: list[bytes] = []
        self._written = self._last_header_offset = 0

    def add(self, key: bytes, layout: index.Layout, fields: list[int], pieces: list[bytes], size: int) -> None:
        start = self.size
        self._index.add(key, layout, fields, start)
        self.keys.add(key)
        self._pending += pieces
        self._unhashed += pieces[::3]
        self.size, self._last_header_offset = start + size, start + fields[-3] - BLOCK
        if self.size - self._written >= _WRITE_BYTES:
            if self.size // _FLUSH_BYTES != self._written // _FLUSH_BYTES:
                self._on_growth(self._path.name)
            self._write_up_to(self.size - self.size % _WRITE_BYTES)

    def finish(self) -> int:
        """Returns the shard's size."""
        self._pending.append(tar.END_MARKER)
        self._write_up_to(self.size + len(tar.END_MARKER))
        last = self._last_header_offset
        with self.file:
            probe = index.probe(lambda offset, size: os.pread(self.file.fileno(), size, offset), last, self._written)
        built = self._index.finish(
            data_bytes=self._written, probe_offset=last, probe=probe, headers=self._headers.intdigest()
        )
        with disk.replacing(Path(f"{self._path}{index.EXTENSION}"), mtime_ns=self._path.stat().st_mtime_ns) as file:
            built.write(file)
        return self._written

    def _write_up_to(self, end: int) -> None:
        # The member's own header is the last block of what goes before its data.
        self._headers.update(b"".join([header[-BLOCK:] for header in self._unhashed]))
        self._unhashed.clear()
        pending, count = memoryview(b"".join(self._pending)), end - self._written
        data, self._pending, self._written = pending[:count], [bytes(pending[count:])], end
        while data:
            data = data[self.file.write(data) :]


def _encode_key(sample: Mapping[str, Any]) -> bytes:
    if type(sample) is not dict and not isinstance(sample, Mapping):
        raise TypeError(f"A sample is a dict, not {type(sample).__name__}.")
    key = sample.get(names.KEY)
    if not isinstance(key, str):
        raise UsageError(f"A sample needs a str under '__key__', and this one has {key!r:.50}. Add one.")
    if _PLAIN_KEY.fullmatch(key):
        return key.encode()
    encoded = key.encode("utf-8", "surrogateescape")
    folders, _, name = key.rpartition("/")
    if "." in name:
        problem = "has a dot in its file name, where readers would end it, so that samples fuse. Replace the dot"
    elif len(encoded) > MAX_NAME_BYTES:
        problem = f"is longer than {MAX_NAME_BYTES} bytes. Shorten it"
    elif "\0" in key or not name or ("/" in key and {"", ".", ".."} & set(folders.split("/"))):
        problem = "is not a plain relative path. Use one like 'cats/0001'"
    elif not names.split(encoded + b".x"):
        problem = "is in a folder that readers pass over. Rename the folder"
    else:
        return encoded
    raise UsageError(f"The key {key!r:.200} {problem}.")
