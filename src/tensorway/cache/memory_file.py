"""The life of the memory file: made, adopted after a restart, kept or freed. native/store/layout.h has its format."""

import contextlib
import errno
import logging
import mmap
import os
import stat
import struct
from pathlib import Path
from typing import Self

from tensorway import _native, host, memfd
from tensorway.cache import sizing
from tensorway.cache.sizing import Shape
from tensorway.errors import NodeError, VersionError
from tensorway.units import GIB, format_size

FILE_NAME = "cache.mem"

_LEAD = struct.Struct("<QII")  # magic, version, checksum of the body
_BODY = struct.Struct("<QQQ16s")  # shape, boot id
_FLUSHED = bytes(16)

log = logging.getLogger(__name__)


class MemoryFile:
    def __init__(self, fd: int, shape: Shape, path: Path | None, *, adopted: bool = False) -> None:
        self.fd = fd
        self.shape = shape
        self.path = path
        self.adopted = adopted

    @classmethod
    def anonymous(cls, memory_bytes: int | None, max_keys: int | None) -> Self:
        """A file with no name, which needs no /dev/shm and cannot outlive the processes that use it."""
        shape = _fitting_shape(memory_bytes, max_keys, 0, None)
        file = cls(memfd.create("tensorway"), shape, None)
        file._allocate()
        return file

    @classmethod
    def in_folder(cls, folder: Path, memory_bytes: int | None, max_keys: int | None, disk_bytes: int) -> Self:
        """Adopts the file that an earlier node left in `folder`, which the caller has locked, or makes one."""
        path, draft = folder / FILE_NAME, folder / f"{FILE_NAME}.new"
        if os.path.lexists(path) and (file := cls._adopt(path, memory_bytes, max_keys)):
            return file
        draft.unlink(missing_ok=True)
        shape = _fitting_shape(memory_bytes, max_keys, disk_bytes, folder)
        file = cls(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), shape, draft)
        file._allocate()
        file.path = draft.rename(path)
        return file

    def reopen(self) -> int:
        """A descriptor that shares no locks with any other."""
        return os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY)

    def keep(self) -> None:
        os.fsync(self.fd)
        self._write_header(_FLUSHED)
        log.info("Kept the values in %s, for the next node on that state directory.", self.path)
        os.close(self.fd)

    def free(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
        # Clients may still map it. Unlinking alone would free nothing, and truncating would give them SIGBUS.
        with contextlib.suppress(OSError, ValueError), mmap.mmap(self.fd, 0) as mapped:
            mapped.madvise(mmap.MADV_REMOVE)
        os.close(self.fd)

    @classmethod
    def _adopt(cls, path: Path, memory_bytes: int | None, max_keys: int | None) -> Self | None:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
            raise NodeError(f"{path} is not a plain file of this user's. Remove it, or choose another --state-dir.")
        shape, boot_id = _read_header(path)
        if boot_id not in (_FLUSHED, host.boot_id()):
            # Its pages reached the disk in no particular order, so a replaced value could return.
            log.warning("The host went down while %s was in use, so the cache starts empty.", path)
            path.unlink()
            return None
        if memory_bytes not in (None, shape.memory_bytes) or max_keys not in (None, shape.max_keys):
            raise NodeError(
                f"{path} holds the values of a node with --memory {shape.memory_bytes} "
                f"({format_size(shape.memory_bytes)}) and --max-keys {shape.max_keys}. "
                "Start with those to keep them, or remove that file to start empty at another size."
            )
        file = cls(os.open(path, os.O_RDWR | os.O_NOFOLLOW), shape, path, adopted=True)
        os.fchmod(file.fd, 0o600)
        file._write_header(host.boot_id())
        return file

    def _allocate(self) -> None:
        """Takes every page now, so that a full /dev/shm cannot crash a client later."""
        try:
            os.ftruncate(self.fd, self.shape.file_bytes)
            _native.make_huge_pages(self.fd, self.shape.file_bytes)
            os.posix_fallocate(self.fd, 0, self.shape.file_bytes)
            self._write_header(host.boot_id())
        except OSError as error:
            self.free()
            if error.errno not in (errno.ENOSPC, errno.ENOMEM):
                raise
            size = format_size(self.shape.file_bytes)
            raise NodeError(f"Cannot allocate {size} for the cache: {error.strerror}. Lower --memory.") from None

    def _write_header(self, boot_id: bytes) -> None:
        body = _BODY.pack(*self.shape, boot_id)
        os.pwrite(self.fd, _LEAD.pack(_native.FILE_MAGIC, _native.FILE_VERSION, _native.crc32c(body)) + body, 0)
        os.fsync(self.fd)


def _read_header(path: Path) -> tuple[Shape, bytes]:
    with path.open("rb") as file:
        header = file.read(_LEAD.size + _BODY.size).ljust(_LEAD.size + _BODY.size, b"\0")
    magic, version, check = _LEAD.unpack_from(header)
    if magic != _native.FILE_MAGIC:
        raise NodeError(f"{path} is not a Tensorway memory file. Move it away, or choose another --state-dir.")
    if version != _native.FILE_VERSION:
        raise VersionError(
            f"{path} is a memory file of version {version}, and this release reads version {_native.FILE_VERSION}. "
            "Run the release that wrote it, or remove the file to start empty."
        )
    *fields, boot_id = _BODY.unpack_from(header, _LEAD.size)
    shape = Shape(*fields)
    if check != _native.crc32c(header[_LEAD.size :]) or shape.file_bytes != path.stat().st_size:
        raise NodeError(f"{path} is damaged or cut short. Remove it to start empty.")
    return shape, boot_id


def _fitting_shape(memory_bytes: int | None, max_keys: int | None, disk_bytes: int, folder: Path | None) -> Shape:
    available = host.available_memory()
    space = host.free_space(folder) if folder else available
    shape = sizing.plan(memory_bytes or sizing.default_memory(available, space), max_keys, disk_bytes)
    asked, knobs = max(shape.memory_bytes, shape.file_bytes), "--memory" if folder else "its size"
    if max_keys:
        knobs += " or --max-keys" if folder else " or max_keys"
    if disk_bytes:
        knobs += " or --disk-size"
    if folder and shape.file_bytes > space:
        mount = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.is_mount())
        raise NodeError(
            f"{mount} has {format_size(space)} free, but --memory asks for {format_size(asked)}, index included. "
            f"In Docker, pass --shm-size={asked // GIB + 1}g; or lower {knobs}."
        )
    if shape.file_bytes > available:
        raise NodeError(
            f"This host, or this process's cgroup, has {format_size(available)} of memory available, but the cache "
            f"asks for {format_size(asked)}, index included. Lower {knobs}, or raise the limit."
        )
    return shape
