"""Work on trees through descriptors, so that no link is followed, however the tree changes meanwhile."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from tensorway.sync.fs import mounts
from tensorway.sync.fs.buffers import PIECE_BYTES, new_buffer

# Names that start like this hold what a sync has not finished. They are never sent.
WORK_NAME = b".tensorway-partial"

STEP = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Without O_NONBLOCK, a pipe that has taken a file's place would hold the open for ever.
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

# What a file system answers when it has no such thing as a mode, a lock or a link.
UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP)


def join(folder: bytes, name: bytes) -> bytes:
    return folder.rstrip(b"/") + b"/" + name if folder else name


class closing:
    """Closes a descriptor. As a generator it would cost more than the calls that it surrounds."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *exception: object) -> None:
        os.close(self._fd)


def open_below(top: int, path: bytes, flags: int = LIST) -> int:
    *steps, last = path.split(b"/") if path else [b"."]
    fd = top
    try:
        for step in steps:
            parent, fd = fd, os.open(step, STEP, dir_fd=fd)
            if parent != top:
                os.close(parent)
        return os.open(last, flags, dir_fd=fd)
    finally:
        if fd != top:
            os.close(fd)


def open_real(path: bytes, flags: int = LIST) -> int:
    """Opens an absolute path that held no link when it was checked, and fails if it holds one now."""
    with closing(os.open(b"/", STEP)) as top:
        return open_below(top, path.lstrip(b"/"), flags)


class Recent:
    """Keeps the last few folders open, and the one above them: the next is likely to be among them, or beside them."""

    def __init__(self, open_path: Callable[[bytes, int], int], flags: int, *, most: int) -> None:
        self._open_path, self._flags, self._most = open_path, flags, most
        self._open: dict[bytes, int] = {}
        self._above: dict[bytes, int] = {}

    def open(self, path: bytes) -> int:
        """The descriptor is good until another folder is asked for."""
        if path not in self._open:
            if len(self._open) == self._most:
                os.close(self._open.pop(next(iter(self._open))))
            above, _, name = path.rpartition(b"/")
            self._open[path] = os.open(name or b".", self._flags, dir_fd=self.above(above))
        return self._open[path]

    def above(self, path: bytes) -> int:
        """For a folder that is only passed through. The descriptor is only good as a `dir_fd`."""
        if path not in self._above:
            _close_all(self._above)
            self._above[path] = self._open_path(path, STEP)
        return self._above[path]

    def close(self) -> None:
        _close_all(self._open)
        _close_all(self._above)


def _close_all(descriptors: dict[bytes, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def make_real(path: bytes, *, flush: bool) -> int:
    """As open_real, but makes the folders that are missing. The descriptor is only good as a `dir_fd`."""
    fd = os.open(b"/", STEP)
    for step in filter(None, path.split(b"/")):
        with closing(fd) as parent:
            if look(parent, step) is None:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(step, dir_fd=parent)
                if flush:
                    flush_folder(parent)
            fd = os.open(step, STEP, dir_fd=parent)
    return fd


def open_writable(top: int, path: bytes) -> int:
    """Opens a folder, having given its owner the rights to change it."""
    with closing(open_below(top, path, STEP)) as fd:
        mode = os.fstat(fd).st_mode
        if mode & 0o700 != 0o700:
            with contextlib.suppress(PermissionError):
                Path(f"/proc/self/fd/{fd}").chmod(stat.S_IMODE(mode) | 0o700)
        return os.open(b".", LIST, dir_fd=fd)


def look(folder: int, name: bytes) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None


def scan(folder: int) -> Iterator[tuple[bytes, bool]]:
    """Each name, and whether it is a folder. It never holds the whole list."""
    with os.scandir(folder) as entries:
        for entry in entries:
            yield os.fsencode(entry.name), entry.is_dir(follow_symlinks=False)


def flush_folder(fd: int) -> None:
    try:
        with closing(os.open(b".", LIST, dir_fd=fd)) as readable:
            os.fsync(readable)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES, *UNSUPPORTED):
            raise


def stamp(fd: int, mode: int | None, mtime_ns: int | None) -> None:
    """Sets what the file system keeps, and this user may set."""
    try:
        if mtime_ns is not None:
            os.utime(fd, ns=(mtime_ns, mtime_ns))
    except OSError as error:
        if error.errno not in (errno.EPERM, *UNSUPPORTED):
            raise
    try:
        if mode is not None:
            os.fchmod(fd, mode)
    except OSError as error:
        if error.errno not in (errno.EPERM, *UNSUPPORTED):
            raise


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, data[written:], offset + written)


def read_into(fd: int, buffer: memoryview, offset: int) -> memoryview:
    """The part of `buffer` that was filled, which is short only at the end of the file."""
    filled = 0
    while filled < len(buffer) and (count := os.preadv(fd, [buffer[filled:]], offset + filled)):
        filled += count
    return buffer[:filled]


def extents(fd: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The ranges that are not holes."""
    while start < end:
        try:
            start = os.lseek(fd, start, os.SEEK_DATA)
            stop = min(os.lseek(fd, start, os.SEEK_HOLE), end)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            stop = end
        if start < stop:
            yield start, stop
        start = max(start + 1, stop)


def copy_file(from_folder: int, name: bytes, to_folder: int, to_name: bytes) -> None:
    """Copies a regular file, with its holes, mode and mtime."""
    with (
        closing(os.open(name, READ, dir_fd=from_folder)) as source,
        closing(os.open(to_name, CREATE, 0o600, dir_fd=to_folder)) as copy,
    ):
        status = os.fstat(source)
        buffer = new_buffer(min(status.st_size, PIECE_BYTES))
        for start, end in extents(source, 0, status.st_size):
            for offset in range(start, end, PIECE_BYTES):
                write_all(copy, read_into(source, buffer[: end - offset], offset), offset)
        os.ftruncate(copy, status.st_size)
        stamp(copy, status.st_mode & 0o1777, status.st_mtime_ns)


def _stay_on(mount: object, fd: int) -> None:
    # What is mounted in a tree is not part of it, and may be everyone's.
    if mounts.identity(fd) != mount:
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))


def remove(
    top: int,
    path: bytes,
    *,
    spare: Callable[[bytes, bool], bool] = lambda path, is_folder: False,
    note: Callable[[bytes], None] = lambda path: None,
    dry_run: bool = False,
) -> bool:
    """Removes a file, a link or a tree, but for what `spare` names. Returns whether all of it went."""
    above, _, name = path.rpartition(b"/")
    with closing(open_below(top, above, STEP)) as parent:
        status = look(parent, name)
        if status is None:
            return True
        if spare(path, stat.S_ISDIR(status.st_mode)):
            return False
        if not stat.S_ISDIR(status.st_mode):
            if not dry_run:
                os.unlink(name, dir_fd=parent)
            note(path)
            return True
        mount = mounts.identity(parent)

    folders, kept = [path], set()
    for folder in folders:
        with closing(open_below(top, folder) if dry_run else open_writable(top, folder)) as fd:
            _stay_on(mount, fd)
            for name, is_folder in scan(fd):
                if spare(child := join(folder, name), is_folder):
                    kept.add(folder)
                elif is_folder:
                    folders.append(child)
                else:
                    with contextlib.suppress(FileNotFoundError):
                        if not dry_run:
                            os.unlink(name, dir_fd=fd)
                        note(child)
    for folder in reversed(folders):
        above, _, name = folder.rpartition(b"/")
        if folder in kept:
            kept.add(above)
        elif not dry_run:
            with closing(open_below(top, above, STEP)) as parent:
                os.rmdir(name, dir_fd=parent)
    return path not in kept


def link_tree(old: int, new: int) -> None:
    """Fills the empty folder `new` with the folders of `old`, and hard links to everything else."""
    folders, mount = [b""], mounts.identity(new)
    for folder in folders:
        with closing(open_below(old, folder)) as source, closing(open_below(new, folder)) as copy:
            _stay_on(mount, source)
            for name, is_folder in scan(source):
                if not folder and name == WORK_NAME:
                    continue
                if is_folder:
                    os.mkdir(name, 0o700, dir_fd=copy)
                    folders.append(join(folder, name))
                    continue
                try:
                    os.link(name, name, src_dir_fd=source, dst_dir_fd=copy, follow_symlinks=False)
                except PermissionError:
                    # Linux lets nobody link to another user's file.
                    if stat.S_ISLNK(os.lstat(name, dir_fd=source).st_mode):
                        os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=copy)
                    else:
                        copy_file(source, name, copy, name)
    for folder in reversed(folders):
        with closing(open_below(old, folder)) as source, closing(open_below(new, folder)) as copy:
            status = os.fstat(source)
            for owner in (-1, status.st_uid):
                with contextlib.suppress(OSError):
                    os.fchown(copy, owner, status.st_gid)
            with contextlib.suppress(OSError):
                for attribute in os.listxattr(source):
                    os.setxattr(copy, attribute, os.getxattr(source, attribute))
            stamp(copy, stat.S_IMODE(status.st_mode), status.st_mtime_ns)
