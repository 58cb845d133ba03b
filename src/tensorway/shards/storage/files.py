"""A shard's file, on this host or behind an fsspec URL."""

import functools
import io
import os
import stat
import tempfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_128_hexdigest

from tensorway.errors import UsageError
from tensorway.shards.errors import ShardError, describe
from tensorway.shards.format import index
from tensorway.shards.format.tar import BLOCK
from tensorway.shards.storage import disk
from tensorway.shards.storage.filesystem import CHECK_ACCESS, FileSystem, retried, shown
from tensorway.units import MIB

SCAN_REQUEST_BYTES = 8 * MIB
_REOPEN = "If it was replaced or removed while in use, open the dataset again."

# What the file systems of fsspec call a file's version, best first. A listing gives the ETag, but no VersionId.
_VERSION_FIELDS = (
    *("ETag", "VersionId", "generation", "etag", "blob_id", "Content-MD5"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "modify", "created"),
)


class Stamp(NamedTuple):
    """What changes when a file does. The version is empty if its server gives none."""

    size: int
    version: str


def local_stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, str(status.st_mtime_ns))


class LocalFile:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path.absolute()

    @functools.cached_property
    def identity(self) -> str:
        return os.path.realpath(self.path)

    @property
    def index_path(self) -> Path:
        return Path(f"{self.path}{index.EXTENSION}")

    def stamp(self, *, afresh: bool = False) -> Stamp:
        status = self.path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{self.name} is not a regular file. Shards are read at random, so save it to one.")
        return local_stamp(status)

    def read(self, offset: int, size: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    def open(self, size: int, scratch: Path) -> BinaryIO:
        return self.path.open("rb", buffering=MIB)

    def serves_ranges(self, size: int) -> bool:
        return True

    def index_beside(self) -> index.Index | None:
        return index.load(self.index_path)


class RemoteFile:
    def __init__(self, system: FileSystem, url: str, path: str) -> None:
        self.name, self.identity = shown(url), url
        self.system, self.path = system, path
        # The folder for a whole copy, from which all reads are then made.
        self.copies = system.copies
        self._serves_ranges: bool | None = None
        self._stamp: Stamp | None = None
        self._has_downloaded = False

    def stamp(self, *, afresh: bool = False) -> Stamp:
        """Unless `afresh`, it may come from the listing that found the file."""
        if afresh:
            self.system.client().invalidate_cache(self.path)
        info = retried(self.name, lambda: self.system.client().info(self.path))
        if info.get("size") is None:
            raise ShardError(f"The server of {self.name} does not give its size. Download the shard instead.")
        stamp = Stamp(int(info["size"]), next((str(info[name]) for name in _VERSION_FIELDS if info.get(name)), ""))
        self._stamp = self._stamp or stamp
        return stamp

    def read(self, offset: int, size: int) -> bytes:
        if self.copies:
            with self._open_copy(self.copies) as copy:
                return os.pread(copy.fileno(), size, offset)

        def request() -> bytes:
            data = self.system.read(self.path, offset, offset + size)
            if len(data) != size:
                raise OSError(f"{len(data):,} bytes came instead of {size:,}")
            return data

        return retried(f"{self.name} at offset {offset}", request, remedy=f"{CHECK_ACCESS} {_REOPEN}") if size else b""

    def open(self, size: int, scratch: Path) -> BinaryIO:
        if self.copies:
            # What is read here gets indexed, so an older copy, which may have been damaged since, will not do.
            return self._open_copy(self.copies, afresh=not self._has_downloaded)
        if self.serves_ranges(size):
            return io.BufferedReader(_Ranges(self, size), SCAN_REQUEST_BYTES)
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=scratch) as download:
            retried(self.name, lambda: self.system.client().get_file(self.path, download.name))
            return Path(download.name).open("rb", buffering=MIB)

    def serves_ranges(self, size: int) -> bool:
        def request() -> bool:
            # Unlike cat_file, this does not take in the whole shard from a server that ignores the range.
            with self.system.client().open(self.path, size=size, cache_type="none") as file:
                try:
                    file.seek(1)
                    return len(file.read(BLOCK - 1)) < BLOCK
                except ValueError:
                    return False

        if self._serves_ranges is None:
            self._serves_ranges = not self.system.is_http or (size > BLOCK and retried(self.name, request))
        return self._serves_ranges

    def index_beside(self) -> index.Index | None:
        path, mark, query = self.path.partition("?") if self.system.is_http else (self.path, "", "")
        path, name = f"{path}{index.EXTENSION}{mark}{query}", self.name + index.EXTENSION
        try:
            return index.parse(retried(name, lambda: self.system.client().cat_file(path)), name)
        except ShardError:
            return None

    def _open_copy(self, copies: Path, *, afresh: bool = False) -> BinaryIO:
        """The copy of the version that was first seen. One process downloads it, and removes other versions."""
        stamp = self._stamp or self.stamp()
        folder = copies / xxh3_128_hexdigest(os.fsencode(self.identity))
        path = folder / xxh3_128_hexdigest(ascii(tuple(stamp)).encode())
        try:
            if afresh or not path.exists():
                copies.mkdir(parents=True, exist_ok=True)
                with disk.locked(folder.with_suffix(".lock"), wait=True):
                    if afresh or not path.exists():
                        self._download(path, stamp)
            return path.open("rb")
        except OSError as error:
            raise ShardError(
                f"Cannot keep a copy of {self.name} in {copies}: {describe(error)} It must be writable, and have room."
            ) from error

    def _download(self, path: Path, stamp: Stamp) -> None:
        path.parent.mkdir(exist_ok=True)
        with disk.replacing(path) as copy:
            retried(self.name, lambda: self.system.client().get_file(self.path, f"/proc/self/fd/{copy.fileno()}"))
            if self.stamp(afresh=True) != stamp:
                raise ShardError(f"{self.name} was replaced while in use. Open the dataset again.")
            os.fsync(copy.fileno())
        for older in set(path.parent.glob("[!.]*")) - {path}:
            older.unlink(missing_ok=True)
        self._has_downloaded = True


File = LocalFile | RemoteFile


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        if (size := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        buffer[:size] = self._file.read(self._position, size)
        self._position += size
        return size
