"""The life of the disk tier's folder: locked, adopted or begun afresh, spilled to, and saved at a clean stop.

native/store/disk_file.h and manifest.h have the formats of its two files.
"""

import contextlib
import errno
import fcntl
import logging
import os
import secrets
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorway import _native, host
from tensorway.errors import NodeError, VersionError
from tensorway.units import format_size

VALUES_NAME = "tensorway.values"
MANIFEST_NAME = "tensorway.manifest"
FORMAT_VERSION = 1
# With the flush and the manifest, this fits the 30 s that Kubernetes and Slurm allow by default.
SAVE_SECONDS = 20.0

_MAGIC = b"TWAYDISK"
_HEADER = struct.Struct("<8sIQ")  # magic, version, id; then their checksum. These keep their places in every version.
_START = struct.Struct("<Q")  # after that checksum: when the last node to use the file started, or zero
_MANIFEST_HEAD = struct.Struct("<16xQ")  # as far as the node's id
_SECONDS_BETWEEN_WARNINGS = 60.0
_FAULTS = {
    errno.EBADMSG: "a value read from it failed its checksum",
    errno.ENODATA: "its file has been cut short",
    errno.ETIMEDOUT: "it has stalled, and its values are unavailable until it answers",
}

log = logging.getLogger(__name__)


class DiskTier:
    def __init__(self, folder: Path, size: int) -> None:
        """Locks the folder, and changes nothing that is in it."""
        self.folder, self.size = folder.absolute(), size
        self.pinned_keys = 0  # when it was closed
        self._manifest = self.folder / MANIFEST_NAME
        self._store: _native.CacheStore | None = None
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._fd = os.open(self.folder / VALUES_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NodeError(
                f"The disk folder {self.folder} is in use by another node. Stop that one, or pass another --disk."
            ) from None
        except OSError as error:
            raise self._unusable(error) from None
        self._id = self._read_id()

    def stored_node_id(self) -> int:
        """Unchecked, and zero if there is none."""
        with contextlib.suppress(OSError, struct.error), self._manifest.open("rb") as manifest:
            return int(_MANIFEST_HEAD.unpack(manifest.read(_MANIFEST_HEAD.size))[0])
        return 0

    def open_store(
        self, terms: tuple[int, Sequence[tuple[str, int]], int], spill_room: int, stale_before_ns: int, started_ns: int
    ) -> _native.CacheStore:
        """Values on disk are adopted only with the index that knows them, or else from a clean stop's manifest.

        `terms` are the store's own arguments.
        """
        room = (self.size - _native.DISK_HEADER_BYTES - self.size // 64) // 64 * 64  # The rest is for the manifest.
        with self._needing_folder():
            self._draft.unlink(missing_ok=True)
            if self._id and self._last_start() < stale_before_ns:
                log.warning(
                    "This node has run without %s, whose values may have been replaced, so it drops them.", self.folder
                )
                self._manifest.unlink(missing_ok=True)
                os.ftruncate(self._fd, 0)
                self._id = 0
            length = os.fstat(self._fd).st_size
            os.ftruncate(self._fd, min(length, _native.DISK_HEADER_BYTES + room))
        store = _native.CacheStore(*terms, self._fd, room, spill_room, self._id, secrets.randbits(63) + 1)
        # A memory file that has never served is new, or was left by a node that was killed as it started.
        if store.disk_id != self._id and not store.has_served and self._manifest.exists():
            with self._needing_folder(), self._manifest.open("rb") as manifest:
                is_whole, pins_left_out = store.load(manifest.fileno())
            if not is_whole:
                log.warning("%s is damaged, so some or all of the values on disk are lost.", self._manifest)
            elif pins_left_out:
                raise NodeError(
                    f"This node is too small for {pins_left_out:,} of the pinned values in {self.folder}. "
                    f"Start it with the --memory and --max-keys that it had, or remove {MANIFEST_NAME} to start empty."
                )
        elif store.disk_id != self._id and length > _native.DISK_HEADER_BYTES:
            log.warning("No index or manifest describes the values in %s, so the disk starts empty.", self.folder)
        self._write_id(store.disk_id, started_ns, is_empty=not store.usage()[1]["keys"])
        # From the first put on the manifest is out of date, and must not outlive a crash.
        with self._needing_folder():
            self._manifest.unlink(missing_ok=True)
            self._flush_folder()
        # Once the file system is full, there may be no making it.
        with contextlib.suppress(OSError):
            self._draft.touch(0o600)
        if (space := host.free_space(self.folder) + os.fstat(self._fd).st_blocks * 512) < self.size:
            log.warning("%s has room for only %s of --disk-size.", self.folder, format_size(space))
        self._store = store
        self._spiller = threading.Thread(target=store.spill, name="tensorway-spill", daemon=True)
        self._spiller.start()
        threading.Thread(target=self._report_faults, args=(store,), name="tensorway-disk", daemon=True).start()
        return store

    def close(self, *, keeps_memory: bool) -> int:
        """Call it once no client is left. Returns how many pinned values it has saved. A disk that hangs saves none."""
        pinned = 0
        if self._store:
            self._store.stop_spilling()
            usage = self._store.usage()[0]
            self.pinned_keys = usage["pinned_keys"]
            saved: list[int] = []
            saver = threading.Thread(target=self._save, args=(self._store, keeps_memory, saved), daemon=True)
            saver.start()
            saver.join(SAVE_SECONDS + 4)
            if saver.is_alive():
                log.warning("Gave up on saving the values, since %s does not answer.", self.folder)
                return 0
            with self._reporting("Cannot save the values"):
                if saved:
                    self._draft.rename(self._manifest)
                    self._flush_folder()
                    keys, pinned = saved
                    log.info("Saved %d of %d keys in %s.", keys, usage["keys"], self.folder)
                self._draft.unlink(missing_ok=True)
        os.close(self._fd)
        return pinned

    @property
    def _draft(self) -> Path:
        return self.folder / f"{MANIFEST_NAME}.new"

    def _report_faults(self, store: _native.CacheStore) -> None:
        quiet_until: dict[int, float] = {}
        while (code := store.await_disk_fault()) is not None:
            if time.monotonic() >= quiet_until.get(code, 0):
                quiet_until[code] = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
                cause = _FAULTS.get(code) or os.strerror(code)
                log.warning("The disk at %s has a fault: %s. That costs only hits. Check the disk.", self.folder, cause)

    def _save(self, store: _native.CacheStore, keeps_memory: bool, saved: list[int]) -> None:
        deadline = time.monotonic() + SAVE_SECONDS
        self._spiller.join()
        with self._reporting("Cannot save the values"):
            fd = os.open(self._draft, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                saved += store.save(fd, self.size, deadline - time.monotonic(), keeps_memory)
            finally:
                os.close(fd)

    def _last_start(self) -> int:
        """The first release noted none, but wrote the header at each."""
        noted = int.from_bytes(os.pread(self._fd, _START.size, _HEADER.size + 4), "little")
        return noted or os.fstat(self._fd).st_mtime_ns

    def _read_id(self) -> int:
        with self._reporting("Cannot read the header"):
            data = os.pread(self._fd, _HEADER.size + 4, 0)
            header, check = data[: _HEADER.size], int.from_bytes(data[_HEADER.size :], "little")
            if len(header) == _HEADER.size and header.startswith(_MAGIC) and check == _native.crc32c(header):
                _, version, disk_id = _HEADER.unpack(header)
                if version != FORMAT_VERSION:
                    raise VersionError(
                        f"{self.folder} holds a disk tier of version {version}, and this release reads version "
                        f"{FORMAT_VERSION}. Run the release that wrote it, or remove its files to start empty."
                    )
                return int(disk_id)
        return 0

    def _write_id(self, disk_id: int, started_ns: int, *, is_empty: bool) -> None:
        with self._reporting("Cannot write the header"):
            if is_empty:
                os.ftruncate(self._fd, 0)
            header = _HEADER.pack(_MAGIC, FORMAT_VERSION, disk_id)
            os.pwrite(self._fd, header + _native.crc32c(header).to_bytes(4, "little") + _START.pack(started_ns), 0)
            os.fdatasync(self._fd)

    def _flush_folder(self) -> None:
        fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("%s in %s: %s. That costs only hits. Check the disk.", what, self.folder, error.strerror)

    @contextlib.contextmanager
    def _needing_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: OSError) -> NodeError:
        return NodeError(
            f"Cannot use {self.folder} as the disk folder: {error.strerror}. Pass a --disk that you can write to."
        )
