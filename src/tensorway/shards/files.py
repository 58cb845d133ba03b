"""A shard's file, on this host or behind an fsspec URL."""

import io
import os
import random
import re
import stat
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from tensorway.errors import TensorwayError, UsageError
from tensorway.shards import index
from tensorway.shards.errors import ShardError, describe, import_extra
from tensorway.shards.tar import BLOCK
from tensorway.units import MIB

RETRY_DELAYS_SECONDS = (0.1, 0.3, 1.0, 3.0, 6.0)
HTTP_SILENCE_SECONDS = 30
SCAN_REQUEST_BYTES = 8 * MIB

# What the file systems of fsspec call a file's version, best first.
_VERSION_FIELDS = (
    *("VersionId", "generation", "ETag", "etag", "blob_id", "Content-MD5"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "modify", "created"),
)

Result = TypeVar("Result")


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

    @property
    def identity(self) -> str:
        return os.path.realpath(self.path)

    @property
    def index_path(self) -> Path:
        return Path(f"{self.path}{index.EXTENSION}")

    def stamp(self) -> Stamp:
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


class Store:
    """An fsspec file system that can cross a fork or a pickle."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.is_http = url.lower().startswith(("http://", "https://"))
        self._url, self._options = url, dict(options)
        # A parent's file system is kept in its children: collecting it there would close the parent's connections.
        self._by_process: dict[int, Any] = {}

    @property
    def system(self) -> Any:
        if (process := os.getpid()) not in self._by_process:
            self._by_process[process] = self._connect()
        return self._by_process[process]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._url, self._options)

    def _connect(self) -> Any:
        import fsspec.core  # type: ignore[import-untyped]

        options = dict(self._options)
        if self.is_http:
            aiohttp = import_extra("aiohttp", "Reading shards over HTTP", "shards")
            timeout = aiohttp.ClientTimeout(sock_connect=HTTP_SILENCE_SECONDS, sock_read=HTTP_SILENCE_SECONDS)
            options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
        try:
            return fsspec.core.url_to_fs(self._url, **options)[0]
        except (ImportError, ValueError) as error:
            raise UsageError(f"fsspec cannot open {shown(self._url)}: {describe(error)}") from error


class RemoteFile:
    def __init__(self, store: Store, url: str) -> None:
        self.name = shown(url)
        self.identity = url
        self._store = store
        self._serves_ranges: bool | None = None

    def stamp(self) -> Stamp:
        info = retried(self.name, lambda: self._store.system.info(self.identity))
        if info.get("size") is None:
            raise ShardError(f"The server of {self.name} does not give its size. Download the shard instead.")
        return Stamp(int(info["size"]), next((str(info[name]) for name in _VERSION_FIELDS if info.get(name)), ""))

    def read(self, offset: int, size: int) -> bytes:
        def request() -> bytes:
            data: bytes = self._store.system.cat_file(self.identity, start=offset, end=offset + size)
            if len(data) != size:
                raise OSError(f"{len(data):,} bytes came instead of {size:,}")
            return data

        return retried(f"{self.name} at offset {offset}", request)

    def open(self, size: int, scratch: Path) -> BinaryIO:
        if self.serves_ranges(size):
            return io.BufferedReader(_Ranges(self, size), SCAN_REQUEST_BYTES)
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=scratch) as download:
            retried(self.name, lambda: self._store.system.get_file(self.identity, download.name))
            return Path(download.name).open("rb", buffering=MIB)

    def serves_ranges(self, size: int) -> bool:
        def request() -> bool:
            # Unlike cat_file, this does not take in the whole shard from a server that ignores the range.
            with self._store.system.open(self.identity, size=size, cache_type="none") as file:
                try:
                    file.seek(1)
                    return len(file.read(BLOCK - 1)) < BLOCK
                except ValueError:
                    return False

        if self._serves_ranges is None:
            self._serves_ranges = not self._store.is_http or (size > BLOCK and retried(self.name, request))
        return self._serves_ranges

    def index_beside(self) -> index.Index | None:
        path, mark, query = self.identity.partition("?") if self._store.is_http else (self.identity, "", "")
        url = f"{path}{index.EXTENSION}{mark}{query}"
        try:
            return index.parse(retried(shown(url), lambda: self._store.system.cat_file(url)), shown(url))
        except ShardError:
            return None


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


def shown(text: str) -> str:
    """Without the passwords and signatures of its URLs, which would end up in logs."""
    return re.sub(r"(?i)(https?://[^\s?'\"]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)[^/\s]*:[^/\s]*@", "", text))


def retried(name: str, request: Callable[[], Result]) -> Result:
    delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return request()
        except TensorwayError:
            raise
        # Each file system has errors of its own, with no common base.
        except Exception as error:
            # fsspec turns any failure of an HTTP server to describe a file into FileNotFoundError.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            if _is_final(error, cause) or (delay := next(delays, None)) is None:
                raise ShardError(
                    f"Cannot read {name}: {shown(describe(cause))} Check the URL, the server and your credentials."
                ) from None
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1.5))


def _is_final(error: Exception, cause: BaseException) -> bool:
    if isinstance(status := getattr(cause, "status", None), int):
        return 400 <= status < 500 and status not in (408, 429)
    if cause is not error and (isinstance(cause, OSError) or type(cause).__module__.startswith("aiohttp")):
        return isinstance(cause, FileNotFoundError | PermissionError)
    return isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError)
