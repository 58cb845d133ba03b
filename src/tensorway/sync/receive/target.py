"""The folder that receives: its lock, the place for unfinished files, and the exchange under --atomic."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Callable

import xxhash

from tensorway.sync.errors import SyncError, home_refused, printable
from tensorway.sync.fs import folders, kernel, mounts, places
from tensorway.sync.fs.folders import WORK_NAME, closing
from tensorway.sync.protocol.messages import Options

# In the work folder. A file that can be resumed is bare bytes, and every block of it is checked before it is used.
PARTIAL_SUFFIX = b".v1.part"
_LOCK = b"lock"
_TREE = b"tree"

Wait = Callable[[], None]


class Target:
    """Between `enter` and `close`, `root` is the tree to change, and `work` a folder on the same file system."""

    def __init__(self, path: bytes, options: Options, allowed: places.Allowed) -> None:
        self.path, self.allowed = path, allowed
        self.real = places.resolve(path, allowed)
        self.root = self.work = -1
        self.is_new = False
        self._options = options
        self._above, self._name = os.path.split(self.real)
        self._parent = self._live = self._lock = -1
        self._mode: int | None = None
        self._held = contextlib.ExitStack()
        if os.path.lexists(self.real) and not stat.S_ISDIR(os.lstat(self.real).st_mode):
            raise SyncError(f"{printable(path)} is a file. A target is a folder, which receives the source's contents.")
        if options.delete and places.holds_home(self.real):
            raise home_refused(path)
        table = mounts.table()
        is_mount = os.path.ismount(self.real) or any(point == self.real for _, point in table)
        if options.atomic and (is_mount or not places.is_allowed(self._above, allowed)):
            raise SyncError(
                f"--atomic replaces {printable(path)} itself, which cannot be done to a mount point or to an "
                "--allow-path folder. Sync to a folder inside it."
            )
        self.place = places.locate(self.real, table)

    def enter(self, mode: int, wait: Wait) -> None:
        """Takes the target's turn, calling `wait` until it comes. A new target gets `mode`."""
        if self._options.dry_run:
            with contextlib.suppress(FileNotFoundError):
                self.root = self._hold(folders.open_real(self.real))
            return
        self._parent = self._hold(folders.make_real(self._above, flush=self._options.fsync))
        if self._options.atomic:
            self._enter_beside(mode, wait)
        else:
            self._enter_within(mode, wait)

    def as_stored(self, mtime_ns: int) -> int:
        """What this file system makes of an mtime. Some keep whole seconds."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            fd = self._lock
            if fd < 0:
                fd = stack.enter_context(closing(os.open(b".", os.O_TMPFILE | os.O_WRONLY, dir_fd=self.root)))
            os.utime(fd, ns=(mtime_ns, mtime_ns))
            return os.fstat(fd).st_mtime_ns
        return mtime_ns

    def ignores_case(self) -> bool:
        return self.work >= 0 and folders.look(self.work, _LOCK.upper()) is not None

    def commit(self, mtime_ns: int | None, *, flush_all: bool) -> None:
        """`flush_all` covers the files that were there already, which an earlier sync may have left unflushed."""
        atomic, fsync = self._options.atomic, self._options.fsync
        if not atomic:
            self._clear_work()
        folders.stamp(self.root, None, mtime_ns)
        if fsync and (flush_all or atomic):
            kernel.flush_file_system(self.root)
        if atomic and self._live >= 0:
            # Moving a folder rewrites its "..", which takes the right to write to it.
            old_mode = stat.S_IMODE(os.fstat(self._live).st_mode)
            os.close(folders.open_writable(self._live, b""))
            try:
                kernel.exchange(self.work, _TREE, self._parent, self._name)
            except OSError:
                folders.stamp(self._live, old_mode, None)
                raise
        elif atomic:
            os.rename(_TREE, self._name, src_dir_fd=self.work, dst_dir_fd=self._parent)
        self._restore_mode()
        if fsync:
            folders.flush_folder(self.root)
            folders.flush_folder(self._parent)
        self.is_new = False
        self._clear_work()

    def close(self, *, keep_partials: bool) -> None:
        with self._held, contextlib.suppress(OSError):
            self._clear_work(keep_partials=keep_partials)
            if not self._options.atomic:
                self._restore_mode()
                if self.is_new:
                    os.rmdir(self._name, dir_fd=self._parent)

    def _enter_within(self, mode: int, wait: Wait) -> None:
        name = self._name or b"."
        while self.root < 0:
            made = folders.look(self._parent, name) is None
            with contextlib.suppress(FileExistsError):
                if made:
                    os.mkdir(name, mode & 0o777 | 0o700, dir_fd=self._parent)
            self.root = self._lock_folder(name, wait)
        # A folder that was there keeps its mode: it may be a home, or /tmp.
        self.is_new = made
        own = stat.S_IMODE(os.fstat(self.root).st_mode)
        self._mode = stat.S_IMODE(mode) | own & stat.S_ISGID if made else own
        os.close(folders.open_writable(self.root, b""))
        self._take_work(self.root, WORK_NAME, wait)
        if places.is_allowed(self._above, self.allowed):
            clear_beside(self._parent, self._name)

    def _enter_beside(self, mode: int, wait: Wait) -> None:
        self._take_work(self._parent, _name_beside(self._name), wait)
        self._check_exchange()
        while self._live < 0 and folders.look(self._parent, self._name):
            self._live = self._lock_folder(self._name, wait)
        os.mkdir(_TREE, 0o700, dir_fd=self.work)
        self.root = self._hold(os.open(_TREE, folders.LIST, dir_fd=self.work))
        take_lock(self.root, wait, self._held)
        self._mode = stat.S_IMODE(mode if self._live < 0 else os.fstat(self._live).st_mode)
        if self._live >= 0:
            folders.link_tree(self._live, self.root)
            os.close(folders.open_writable(self.root, b""))

    def _check_exchange(self) -> None:
        for name in (b"a", b"b"):
            os.mkdir(name, dir_fd=self.work)
        try:
            kernel.exchange(self.work, b"a", self.work, b"b")
        except OSError as error:
            if error.errno not in (errno.EINVAL, *folders.UNSUPPORTED):
                raise
            raise SyncError(
                f"The file system of {printable(self.path)} cannot exchange two folders, which --atomic needs. "
                "Leave that out, or sync to a new folder each time."
            ) from None

    def _lock_folder(self, name: bytes, wait: Wait) -> int:
        """Returns -1 if the folder was removed or exchanged during the wait."""
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            fd = stack.enter_context(closing(os.open(name, folders.LIST, dir_fd=self._parent)))
            take_lock(fd, wait, stack)
            if is_named(fd, self._parent, name):
                self._held.enter_context(stack.pop_all())
                return fd
        return -1

    def _take_work(self, holder: int, name: bytes, wait: Wait) -> None:
        # A folder's lock holds within one host. That of a file holds across NFS too.
        while self.work < 0:
            found = folders.look(holder, name)
            if found and not stat.S_ISDIR(found.st_mode):
                os.unlink(name, dir_fd=holder)
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=holder)
            with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
                work = stack.enter_context(closing(os.open(name, folders.LIST, dir_fd=holder)))
                lock = stack.enter_context(closing(_open_lock(work)))
                take_lock(lock, wait, stack)
                if is_named(lock, work, _LOCK):
                    self.work, self._lock = work, lock
                    self._work_place, self._work_held = (holder, name), stack.pop_all()
            if os.fstat(holder).st_nlink == 0:
                raise FileNotFoundError(errno.ENOENT, "")
        _empty(self.work, keep_partials=True)

    def _clear_work(self, *, keep_partials: bool = False) -> None:
        if self.work < 0:
            return
        work, self.work, self._lock = self.work, -1, -1
        with self._work_held:
            _empty(work, keep_partials=keep_partials)
            os.unlink(_LOCK, dir_fd=work)
        holder, name = self._work_place
        with contextlib.suppress(OSError):  # It holds partial files, or the next sync's lock.
            os.rmdir(name, dir_fd=holder)

    def _restore_mode(self) -> None:
        if self._mode is not None and self._mode != stat.S_IMODE(os.fstat(self.root).st_mode):
            folders.stamp(self.root, self._mode, None)

    def _hold(self, fd: int) -> int:
        return self._held.enter_context(closing(fd))


def take_lock(fd: int, wait: Wait, held: contextlib.ExitStack) -> None:
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            wait()
            continue
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EBADF, *folders.UNSUPPORTED):
                raise
        else:
            # Closing would not do: a child that the caller forked meanwhile shares the lock.
            held.callback(fcntl.flock, fd, fcntl.LOCK_UN)
        return


def is_named(fd: int, folder: int, name: bytes) -> bool:
    status = folders.look(folder, name)
    return status is not None and os.path.samestat(status, os.fstat(fd))


def clear_beside(parent: int, name: bytes) -> None:
    """Removes what an interrupted --atomic sync left beside a folder, unless one is running."""
    with (
        contextlib.suppress(OSError),
        closing(os.open(_name_beside(name), folders.LIST, dir_fd=parent)) as work,
    ):
        with closing(_open_lock(work)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not is_named(lock, work, _LOCK):
                return
            _empty(work, keep_partials=False)
            os.unlink(_LOCK, dir_fd=work)
        os.rmdir(_name_beside(name), dir_fd=parent)


def _open_lock(work: int) -> int:
    return os.open(_LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=work)


def _name_beside(name: bytes) -> bytes:
    return WORK_NAME + b"-" + xxhash.xxh3_64_hexdigest(name).encode()


def _empty(work: int, *, keep_partials: bool) -> None:
    for name, _ in folders.scan(work):
        if name != _LOCK and not (keep_partials and name.endswith(PARTIAL_SUFFIX)):
            folders.remove(work, name)
