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
from tensorway.cache.server import sizing
from tensorway.cache.server.sizing import Shape, Sizes
from tensorway.errors import NodeError, VersionError
from tensorway.units import GIB, MIB, format_size

FILE_NAME = "cache.mem"

_LEAD = struct.Struct("<QII")  # magic, version, checksum of the body
_BODY = struct.Struct("<QQQ16s")  # shape, boot id
_FLUSHED = bytes(16)
_COPY_BYTES = 64 * MIB

log = logging.getLogger(__name__)


class MemoryFile:
    def __init__(self, fd: int, shape: Shape, path: Path | None, *, adopted: bool = False) -> None:
        self.fd = fd
        self.shape = shape
        self.path = path
        self.adopted = adopted

    @classmethod
    def anonymous(cls, sizes: Sizes) -> Self:
        """A file with no name, which needs no /dev/shm and cannot outlive the processes that use it."""
        shape = _fitting_shape(sizes, None)
        file = cls(memfd.create("tensorway"), shape, None)
        file._allocate()
        return file

    @classmethod
    def in_folder(cls, folder: Path, sizes: Sizes, stale_before_ns: int) -> Self:
        """Adopts the file that an earlier node left in `folder`, which the caller has locked, or makes one."""
        path, draft = folder / FILE_NAME, folder / f"{FILE_NAME}.new"
        if os.path.lexists(path) and (file := cls._adopt(path, sizes, stale_before_ns)):
            return file
        draft.unlink(missing_ok=True)
        shape = _fitting_shape(sizes, folder)
        file = cls(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), shape, draft)
        file._allocate()
        file.path = draft.rename(path)
        return file

    @property
    def has_name(self) -> bool:
        return os.fstat(self.fd).st_nlink > 0

    def reopen(self) -> int:
        """A descriptor that shares no locks with any other."""
        return os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY)

    def note_start(self, started_ns: int) -> None:
        os.pwrite(self.fd, started_ns.to_bytes(8, "little"), _native.STARTED_OFFSET)

    def keep(self) -> None:
        if not self.has_name:
            self._move_to_path()
        os.fsync(self.fd)
        self._write_header(_FLUSHED)
        log.info("Kept the values in %s, for the next node on that state directory.", self.path)
        os.close(self.fd)

    def free(self) -> None:
        if self.path and self.has_name:
            self.path.unlink(missing_ok=True)
        # Clients may still map it. Unlinking alone would free nothing, and truncating would give them SIGBUS.
        with contextlib.suppress(OSError, ValueError), mmap.mmap(self.fd, 0) as mapped:
            mapped.madvise(mmap.MADV_REMOVE)
        os.close(self.fd)

    @classmethod
    def _adopt(cls, path: Path, sizes: Sizes, stale_before_ns: int) -> Self | None:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
            raise NodeError(f"{path} is not a plain file of this user's. Remove it, or choose another --state-dir.")
        shape, boot_id = _read_header(path)
        if boot_id not in (_FLUSHED, host.boot_id()):
            # Its pages reached the disk in no particular order, so a replaced value could return.
            log.warning("The host went down while %s was in use, so the cache starts empty.", path)
            path.unlink()
            return None
        # The first release noted no start, but wrote the header at each.
        if (_read_number(path, _native.STARTED_OFFSET) or status.st_mtime_ns) < stale_before_ns:
            log.warning("This node has run without %s, whose values may have been replaced, so it drops them.", path)
            path.unlink()
            return None
        if sizes.memory_bytes not in (None, shape.memory_bytes) or sizes.max_keys not in (None, shape.max_keys):
            raise NodeError(
                f"{path} holds the values of a node with --memory {shape.memory_bytes} "
                f"({format_size(shape.memory_bytes)}) and --max-keys {shape.max_keys}. "
                "Start with those to keep them, or remove that file to start empty at another size."
            )
        sizing.check_quotas(sizes.quotas, shape.memory_bytes)
        file = cls(os.open(path, os.O_RDWR | os.O_NOFOLLOW), shape, path, adopted=True)
        os.fchmod(file.fd, 0o600)
        # A file that was kept for its pinned values has given the rest of its pages back.
        if (missing := shape.file_bytes - status.st_blocks * 512) > 0:
            _check_fit(missing, shape, sizes, path.parent)
            _native.make_huge_pages(file.fd, shape.file_bytes)
            os.posix_fallocate(file.fd, 0, shape.file_bytes)
        file._write_header(host.boot_id())
        return file

    def _move_to_path(self) -> None:
        """A removed file cannot be given a name again. It is copied, and freed as it goes, so that it fits."""
        assert self.path
        draft = self.path.with_name(f"{FILE_NAME}.new")
        fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        try:
            with os.fdopen(fd, "wb", closefd=False) as copy, mmap.mmap(self.fd, 0) as mapped:
                for start in range(0, len(mapped), _COPY_BYTES):
                    part = mapped[start : start + _COPY_BYTES]
                    with contextlib.suppress(OSError):
                        mapped.madvise(mmap.MADV_REMOVE, start, len(part))
                    copy.write(part)
            draft.rename(self.path)
        finally:
            draft.unlink(missing_ok=True)
        removed, self.fd = self.fd, fd
        os.close(removed)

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


def stored_node_id(folder: Path) -> int:
    """Unchecked, and zero if there is none."""
    with contextlib.suppress(OSError):
        return _read_number(folder / FILE_NAME, _native.NODE_ID_OFFSET) if (folder / FILE_NAME).is_file() else 0
    return 0


def _read_number(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        return int.from_bytes(os.pread(file.fileno(), 8, offset), "little")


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


def _fitting_shape(sizes: Sizes, folder: Path | None) -> Shape:
    available = host.available_memory()
    default = sizing.default_memory(available, host.free_space(folder) if folder else available)
    shape = sizing.plan(sizes.memory_bytes or default, sizes.max_keys, sizes.disk_bytes)
    sizing.check_quotas(sizes.quotas, shape.memory_bytes)
    _check_fit(shape.file_bytes, shape, sizes, folder)
    return shape


def _check_fit(new_bytes: int, shape: Shape, sizes: Sizes, folder: Path | None) -> None:
    asked, knobs = max(shape.memory_bytes, shape.file_bytes), "--memory" if folder else "its size"
    if sizes.max_keys:
        knobs += " or --max-keys" if folder else " or max_keys"
    if sizes.disk_bytes:
        knobs += " or --disk-size"
    if folder and new_bytes > (space := host.free_space(folder)):
        mount = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.is_mount())
        raise NodeError(
            f"{mount} has {format_size(space)} free, but --memory asks for {format_size(asked)}, index included. "
            f"In Docker, pass --shm-size={asked // GIB + 1}g; or lower {knobs}."
        )
    if new_bytes > (available := host.available_memory()):
        raise NodeError(
            f"This host, or this process's cgroup, has {format_size(available)} of memory available, but the cache "
            f"asks for {format_size(asked)}, index included. Lower {knobs}, or raise the limit."
        )
