"""Where a writer's shards go. They are written in `staging`, and nothing shows until `publish`."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tensorway import settings
from tensorway.errors import UsageError
from tensorway.shards.errors import ShardError
from tensorway.shards.format import index
from tensorway.shards.storage import disk
from tensorway.shards.storage.filesystem import FileSystem, is_url, retried, shown
from tensorway.shards.storage.sources import incomplete_marker

CONCURRENT_MOVES = 16


def open_destination(folder: str, prefix: str, options: Mapping[str, Any] | None) -> "LocalFolder | RemoteFolder":
    if is_url(folder):
        return RemoteFolder(folder, prefix, options or {})
    # Path() has made this of a URL.
    if re.match(r"[a-z][a-z0-9+]+:/[^/]", folder) and not os.path.lexists(folder.partition("/")[0]):
        raise UsageError(f"{folder} looks like a URL that has lost a slash. Pass a URL as a str, and not as a Path.")
    return LocalFolder(settings.typed_path(folder.removeprefix("file://")).absolute(), prefix)


class LocalFolder:
    def __init__(self, folder: Path, prefix: str) -> None:
        self.name, self.staging = str(folder), folder / f".{prefix}.packing"
        self._folder, self._prefix = folder, prefix
        with contextlib.ExitStack() as cleanup:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                cleanup.enter_context(disk.locked(folder / f".{prefix}.packing.lock", wait=False))
            except BlockingIOError:
                raise ShardError(
                    f"Another writer is packing {prefix!r} in {folder}. Wait for it, or use another prefix."
                ) from None
            except OSError as error:
                raise ShardError(f"Cannot pack into {folder}: {error.strerror}. Name a writable folder.") from None
            # What a killed writer left.
            shutil.rmtree(self.staging, ignore_errors=True)
            self.staging.mkdir()
            cleanup.callback(shutil.rmtree, self.staging, ignore_errors=True)
            self._flusher = cleanup.enter_context(contextlib.closing(disk.Flusher()))
            self.close = cleanup.pop_all().close

    def location(self, name: str) -> Path:
        return self._folder / name

    def grown(self, name: str) -> None:
        self._flusher.start(self.staging / name, only_if_idle=True)

    def finished(self, name: str) -> None:
        self._flusher.start(self.staging / name)

    def publish(self, shards: list[str]) -> None:
        self._flusher.wait()
        stale = _to_remove((path.name for path in self._folder.iterdir()), shards, self._prefix, self.name)
        marker = self._folder / incomplete_marker(self._prefix)
        marker.touch()
        disk.flush(self._folder)
        for name in stale:
            (self._folder / name).unlink()
        for name in _with_indexes(shards):
            (self.staging / name).replace(self._folder / name)
        disk.flush(self._folder)
        marker.unlink()
        disk.flush(self._folder)


class RemoteFolder:
    """Each shard is uploaded under a hidden name while the next is written, so two at most are on the local disk."""

    def __init__(self, url: str, prefix: str, options: Mapping[str, Any]) -> None:
        system = FileSystem(url, options)
        if system.is_http:
            raise UsageError(
                f"Cannot pack into {shown(url)}, as HTTP only reads. Name a folder, or a URL like s3://..."
            )
        self.name, self._url, self._prefix = shown(url), url.rstrip("/"), prefix
        self._system, self._client, self._folder = system, system.client(), system.path(url).rstrip("/")
        # Object stores have no locks. A second writer clears this folder, and the first then publishes nothing.
        self._hidden = f"{self._folder}/.{prefix}.packing"
        self._uploads = f"{self._hidden}/.{os.urandom(8).hex()}"
        self._clear()
        # The asynchronous clients are those of object stores, which need no folders, and would make a mistyped bucket.
        if not self._client.async_impl:
            self._request(self._client.makedirs, self._hidden, exist_ok=True)
        self._request(self._client.pipe_file, self._uploads, b"")
        self.staging = Path(tempfile.mkdtemp(prefix="tensorway-packing-"))
        self._pool = ThreadPoolExecutor(CONCURRENT_MOVES, "tensorway-upload")
        self._upload: Future[None] | None = None

    def location(self, name: str) -> str:
        return f"{self._url}/{name}"

    def grown(self, name: str) -> None:
        """A shard is uploaded whole, so that a failed upload can be tried again."""

    def finished(self, name: str) -> None:
        self._wait()
        self._upload = self._pool.submit(self._put, name)

    def publish(self, shards: list[str]) -> None:
        self._wait()
        fresh = _with_indexes(shards)
        if not set(map(self._uploaded, fresh)) | {self._uploads} <= set(self._list(self._hidden)):
            raise ShardError(f"Another writer has begun to pack {self._prefix!r} in {self.name}. Use another prefix.")
        present = (path.rpartition("/")[2] for path in self._list(self._folder))
        stale = _to_remove(present, shards, self._prefix, self.name)
        marker = f"{self._folder}/{incomplete_marker(self._prefix)}"
        self._request(self._client.pipe_file, marker, b"")
        list(self._pool.map(self._remove, [f"{self._folder}/{name}" for name in stale]))
        # The first replaces the last of the old set before any other shows.
        for names in (fresh[:1], fresh[1:]):
            list(self._pool.map(self._move, names))
        self._remove(marker)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        shutil.rmtree(self.staging, ignore_errors=True)
        with contextlib.suppress(ShardError):
            self._clear(self._uploads)

    def _wait(self) -> None:
        if self._upload:
            self._upload.result()

    def _uploaded(self, name: str) -> str:
        # With no shard's extension at its end, so that no glob finds it.
        return f"{self._uploads}{name.removeprefix(self._prefix)}.part"

    def _put(self, shard: str) -> None:
        for name in _with_indexes([shard]):
            self._request(self._client.put_file, str(self.staging / name), self._uploaded(name))
            (self.staging / name).unlink()

    def _move(self, name: str) -> None:
        self._request(self._system.move, self._uploaded(name), f"{self._folder}/{name}")

    def _remove(self, path: str) -> None:
        self._request(self._client.rm_file, path, missing_ok=True)

    def _list(self, folder: str) -> list[str]:
        self._client.invalidate_cache()
        return self._request(self._client.ls, folder, detail=False, missing_ok=True) or []

    def _clear(self, start: str = "") -> None:
        for path in self._list(self._hidden):
            if path.startswith(start):
                self._remove(path)
        # Most object stores have no folders, and another writer's uploads may be in it.
        with contextlib.suppress(OSError, ValueError):
            self._client.rmdir(self._hidden)

    def _request(self, call: Any, *arguments: Any, missing_ok: bool = False, **options: Any) -> Any:
        def request() -> Any:
            with contextlib.suppress(*[FileNotFoundError] * missing_ok):
                return call(*arguments, **options)

        return retried(self.name, request, verb="pack into")


def _with_indexes(shards: list[str]) -> list[str]:
    return [name + extension for name in shards for extension in ("", index.EXTENSION)]


def _to_remove(present: Iterable[str], shards: list[str], prefix: str, folder: str) -> list[str]:
    """Old shards go before new ones come, so that a crash cannot leave a mix of two packings.

    The first stays until it is replaced, so that readers always find a shard that leads them to the marker.
    """
    ours = re.compile(rf"{re.escape(prefix)}-[0-9]{{6,}}\.tar(?:{re.escape(index.EXTENSION)})?")
    old = list(filter(ours.fullmatch, present))
    if old and not shards:
        raise UsageError(
            f"No sample was written, so the earlier {prefix!r} shards in {folder} were kept. "
            "Check the input, or delete them."
        )
    return [name for name in old if name != shards[0]]
