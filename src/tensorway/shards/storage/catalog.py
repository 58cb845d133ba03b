"""Finds each shard's index, or builds it: once, under a lock, and again when the shard changes."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from tensorway import settings
from tensorway.errors import UsageError
from tensorway.shards.errors import ShardError, describe
from tensorway.shards.format import index, scan, tar
from tensorway.shards.format.index import Index
from tensorway.shards.format.tar import BLOCK
from tensorway.shards.storage import disk
from tensorway.shards.storage.files import File, LocalFile, RemoteFile, Stamp
from tensorway.shards.storage.filesystem import is_url
from tensorway.shards.storage.sources import Location

REMOTE_THREADS = 8
ACCEPT_CHANGE = "Restore it; or, if the change is meant, run: tensorway shards index --force"
_NO_VERSION = "none"

log = logging.getLogger("tensorway.shards")


@dataclass(frozen=True)
class Shard:
    name: str
    # What the index's offsets refer to: the shard itself, or an unpacked copy.
    file: File
    stamp: Stamp
    index: Index
    was_scanned: bool


def default_index_dir() -> Path:
    import platformdirs

    home = settings.path_variable("HOME")
    return (home / "cache" if home else platformdirs.user_cache_path("tensorway")) / "shards"


class Catalog:
    def __init__(self, index_dir: Location | None = None, *, rebuild: bool = False) -> None:
        if index_dir and is_url(os.fspath(index_dir)):
            raise UsageError("index_dir is a URL. Name a local folder; an index beside a remote shard is found anyway.")
        self.folder = (settings.typed_path(os.fspath(index_dir)) if index_dir else default_index_dir()).absolute()
        self._may_write_beside = not index_dir
        self._rebuild = rebuild

    def open_all(self, files: Sequence[File], progress: Callable[[], object] = lambda: None) -> list[Shard]:
        def attempt(file: File, wait: bool = False) -> Shard | None:
            with contextlib.suppress(BlockingIOError):
                shard = self.open(file, wait=wait)
                progress()
                return shard
            return None

        # Ranks that start together pass over what another is indexing, and so share the work.
        if any(isinstance(file, RemoteFile) for file in files):
            with ThreadPoolExecutor(REMOTE_THREADS) as pool:
                first_pass = list(pool.map(attempt, files))
        else:
            first_pass = list(map(attempt, files))
        second_pass = (shard or attempt(file, wait=True) for file, shard in zip(files, first_pass, strict=True))
        return [shard for shard in second_pass if shard]

    def open(self, file: File, *, wait: bool = True) -> Shard:
        try:
            stamp = file.stamp()
            return self._find(file, stamp) or self._build(file, stamp, wait)
        except OSError as error:
            if isinstance(error, BlockingIOError) and not wait:
                raise
            remedy = f"It must be readable, and {self.folder} writable; or choose another folder with index_dir."
            raise ShardError(f"Cannot index {file.name}: {describe(error)} {remedy}") from error

    def stored(self, file: File) -> Iterator[Index]:
        """The indexes that there are for a shard, fresh or not."""
        yield from filter(None, [index.load(self._own_path(file)), file.index_beside()])

    def _own_path(self, file: File) -> Path:
        name = "".join(letter for letter in Path(file.name).name[:60] if letter.isascii() and letter.isprintable())
        return self.folder / f"{name}-{xxh3_128_hexdigest(os.fsencode(file.identity))}{index.EXTENSION}"

    def _find(self, file: File, stamp: Stamp) -> Shard | None:
        if self._rebuild:
            return None
        # Our own comes first: where the user has accepted a change, an index beside the shard may be out of reach.
        own = index.load(self._own_path(file))
        if isinstance(file, LocalFile):
            return _if_fresh(file, stamp, own) or _if_fresh(file, stamp, file.index_beside())
        # Where a server gives no versions, a new index on it is the one sign of a shard repacked in the same shape.
        uploaded = file.index_beside() if own and not stamp.version else None
        if own and uploaded and _is_new_upload([own, uploaded]) and (own.header.copied or _fits(file, stamp, uploaded)):
            return None
        return _if_fresh(file, stamp, own)

    def _build(self, file: File, stamp: Stamp, wait: bool) -> Shard:
        in_place = file.serves_ranges(stamp.size) and not scan.unpacker(file.read(0, min(BLOCK, stamp.size)))
        if isinstance(file, LocalFile) and in_place and self._may_write_beside and _is_writable(file.path.parent):
            try:
                return self._build_at(file.index_path, file, stamp, in_place=True, wait=wait)
            except OSError as error:
                # Such as a full quota, or another user's files in a shared folder.
                if isinstance(error, BlockingIOError):
                    raise
        self.folder.mkdir(parents=True, exist_ok=True)
        return self._build_at(self._own_path(file), file, stamp, in_place=in_place, wait=wait)

    def _build_at(self, path: Path, file: File, stamp: Stamp, *, in_place: bool, wait: bool) -> Shard:
        with disk.locked(path.with_name(f".{path.name}.lock"), wait=wait):
            if shard := self._find(file, stamp):
                return shard
            earlier = list(self.stored(file))
            # An upload keeps no times, so the index beside a remote shard is judged by its content. Each sample is
            # then checked as it arrives.
            may_adopt = isinstance(file, RemoteFile) and in_place and not self._rebuild
            uploaded = earlier[-1] if may_adopt and earlier and _is_new_upload(earlier) else None
            if uploaded and _fits(file, stamp, uploaded):
                built = uploaded
            else:
                built = self._scan(file, stamp, None if in_place else _copy_path(path), earlier)
            if path != self._own_path(file):
                with contextlib.suppress(OSError):
                    self._own_path(file).unlink(missing_ok=True)
                with disk.replacing(path, mtime_ns=int(stamp.version)) as output:
                    built.write(output)
            # Some mounts keep no times that they are given.
            if path == self._own_path(file) or str(path.stat().st_mtime_ns) != stamp.version:
                with disk.replacing(path) as output:
                    built.replace(version=stamp.version or _NO_VERSION).write(output)
            return _shard(file, stamp, Index(built.header, path), was_scanned=built is not uploaded)

    def _scan(self, file: File, stamp: Stamp, copy_path: Path | None, earlier: Sequence[Index]) -> Index:
        log.info("Indexing %s, which reads it once.", file.name)
        with contextlib.ExitStack() as stack:
            copy = stack.enter_context(disk.replacing(copy_path)) if copy_path else None
            built = scan.scan(file.name, stack.enter_context(file.open(stamp.size, self.folder)), stamp.size, copy)
            if file.stamp(afresh=True) != stamp:
                raise ShardError(f"{file.name} changed while it was indexed. Wait until it is written, and try again.")
            if not self._rebuild:
                _judge_change(file, earlier, built)
            if copy:
                # Nothing else would tell a copy that a power cut has damaged from a whole one.
                copy.flush()
                os.fsync(copy.fileno())
        return built


def _is_new_upload(earlier: Sequence[Index]) -> bool:
    """Whether the last came from the server, and is not what was already in use for an older version of the shard."""
    return earlier[-1].path is None and all(old.header.digest != earlier[-1].header.digest for old in earlier[:-1])


def _if_fresh(file: File, stamp: Stamp, found: Index | None) -> Shard | None:
    if not found or (found.header.file_bytes, found.version) != (stamp.size, stamp.version or _NO_VERSION):
        return None
    if found.header.copied:
        with contextlib.suppress(FileNotFoundError):
            shard = _shard(file, stamp, found, was_scanned=False)
            return shard if shard.stamp.size == found.header.data_bytes else None
        return None
    # Times alone would miss a swap in a tree whose files all bear one date, as in many container images.
    trusted = isinstance(file, RemoteFile) and stamp.version
    return _shard(file, stamp, found, was_scanned=False) if trusted or _fits(file, stamp, found) else None


def _fits(file: File, stamp: Stamp, found: Index) -> bool:
    header = found.header
    if header.copied or not header.probe_offset <= header.data_bytes == header.file_bytes == stamp.size:
        return False
    read = functools.cache(file.read)
    if header.probe != index.probe(read, header.probe_offset, stamp.size):
        return False
    if header.format != "tar":
        return True
    # What `tar -r` adds within the padding changes neither the size nor an earlier header.
    end = header.probe_offset + tar.stored_bytes(read(header.probe_offset, BLOCK))
    if tar.ends_at(read, end, stamp.size):
        return True
    # The size of a member of 8 GiB or more is not in its own header.
    indexed_end = tar.padded(found.payloads_end())
    return indexed_end > end and tar.ends_at(read, indexed_end, stamp.size)


def _shard(file: File, stamp: Stamp, found: Index, *, was_scanned: bool) -> Shard:
    if found.header.copied and found.path:
        copy = LocalFile(_copy_path(found.path))
        return Shard(file.name, copy, copy.stamp(), found, was_scanned)
    return Shard(file.name, file, stamp, found, was_scanned)


def _copy_path(index_path: Path) -> Path:
    return index_path.with_suffix(index.COPY_EXTENSION)


def _is_writable(folder: Path) -> bool:
    # Root may write anywhere, but a folder that nobody has leave to write to is meant to stay as it is.
    return os.access(folder, os.W_OK | os.X_OK) and bool(folder.stat().st_mode & 0o222)


def _judge_change(file: File, earlier: Sequence[Index], built: Index) -> None:
    # The new index would vouch for whatever is there now, so this is the last moment at which damage can be told.
    if not earlier or any(old.header.digest == built.header.digest for old in earlier):
        return
    if any(map(built.has_structure_of, earlier)):
        raise ShardError(
            f"{file.name} is damaged: its content has changed since it was indexed, and its structure has not. "
            f"{ACCEPT_CHANGE}"
        )
    log.warning("%s has changed since it was indexed, and was indexed again.", file.name)
