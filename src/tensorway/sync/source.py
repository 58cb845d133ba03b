"""The tree that is sent: what is in it, and which of its links stay links."""

import contextlib
import errno
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from tensorway.sync import excludes, folders, mounts, places, reading
from tensorway.sync.errors import SyncError, explain, printable
from tensorway.sync.folders import join
from tensorway.sync.messages import (
    MAX_ENTRIES,
    MAX_NAMED,
    SMALL_BYTES,
    WORK_NAME,
    Entry,
    Listing,
    Notes,
    Options,
    Place,
)

_PATIENCE_SECONDS = 2.0
_MIN_ATTEMPTS = 3
_ENCODING = sys.getfilesystemencoding()
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class Batch(NamedTuple):
    listing: Listing
    real: bytes
    ctimes: list[int]
    followed: dict[bytes, bytes]  # the real paths of links that arrive as content
    settled_ns: int = 0  # a file with an earlier ctime has no writer that is merely between two writes
    listed_ns: int = 0  # by the monotonic clock


class _Folder(NamedTuple):
    path: bytes
    real: bytes
    depth: int  # below the top, or below the link that led out of the tree
    entered: tuple[bytes, ...]  # the real folders that hold the links followed on the way here


class _LastFolder:
    """Keeps one folder open, since the next name is likely to be in it too."""

    def __init__(self) -> None:
        self._real, self._fd = b"", -1

    def open(self, real: bytes) -> int:
        if real != self._real:
            self.close()
            self._real, self._fd = real, folders.open_real(real, folders.STEP)
        return self._fd

    def close(self) -> None:
        fd, self._real, self._fd = self._fd, b"", -1
        if fd >= 0:
            os.close(fd)


def stays_within(link: bytes, depth: int) -> bool:
    """Whether a link stays in its tree even if it leads through others like it: it climbs first, and not too far."""
    steps = [step for step in link.split(b"/") if step not in (b"", b".")]
    climbs = steps.count(b"..")
    return bool(link) and not link.startswith(b"/") and climbs <= depth and b".." not in steps[climbs:]


class Source:
    def __init__(self, path: bytes, options: Options, allowed: places.Allowed) -> None:
        self.notes = Notes()
        self.targets: Sequence[Place] = ()
        self._path, self._options, self._allowed = path, options, allowed
        self._real = places.resolve(path, allowed)
        self._left_out = excludes.left_out(options)
        self._reading = _LastFolder()
        try:
            with folders.closing(folders.open_real(self._real, os.O_PATH | os.O_NOFOLLOW)) as fd:
                self._status = os.fstat(fd)
            self.is_file = not stat.S_ISDIR(self._status.st_mode)
            self._check()
        except OSError as error:
            raise explain(error, "read", path) from None
        self._mounts = mounts.table()
        self.place = places.locate(self._real, self._mounts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._reading.close()

    def batches(self) -> Iterator[Batch]:
        if self.is_file:
            name, status = self._path.rstrip(b"/").rpartition(b"/")[2], self._status
            entries = [Entry(name, status.st_mode, status.st_size, status.st_mtime_ns)]
            if self._left_out and self._left_out(name, False):
                entries = []
            yield Batch(Listing(b"", 0o755, None, entries), b"/", [0], {name: self._real})
            return
        with contextlib.closing(_LastFolder()) as parent:
            yield from self._walk(parent)

    def _walk(self, parent: _LastFolder) -> Iterator[Batch]:
        waiting = [_Folder(b"", self._real, 0, ())]
        while waiting:
            folder, found = waiting.pop(), len(waiting)
            above, _, name = folder.real.rpartition(b"/")
            try:
                with folders.closing(os.open(name or b".", folders.LIST, dir_fd=parent.open(above or b"/"))) as fd:
                    yield from self._list(folder, fd, waiting)
            except OSError as error:
                if not folder.path:
                    raise explain(error, "read", self._path) from None
                self._note_failure(error, folder.path)
                # So that --delete spares the target's copy, as it does that of a file that vanished.
                above, _, name = folder.path.rpartition(b"/")
                yield Batch(Listing(above, 0, None, [Entry(name, 0, 0, 0)]), b"", [0], {})
            waiting[found:] = sorted(waiting[found:], reverse=True)

    def total_bytes(self, stop: threading.Event) -> int | None:
        """Walks the tree apart from the sync, for the progress bar."""
        total = 0
        try:
            twin = Source(self._path, self._options, self._allowed)
            twin.targets = self.targets
            for batch in twin.batches():
                if stop.is_set():
                    return None
                total += sum(entry.size for entry in batch.listing.entries)
        except SyncError:
            return None
        return total

    def read_small(self, batch: Batch, index: int) -> bytes | None:
        """The content, if the file is still as it was listed."""
        entry, ctime = batch.listing.entries[index], batch.ctimes[index]
        if not ctime or entry.size > SMALL_BYTES:
            return None
        try:
            fd = os.open(entry.name, folders.READ, dir_fd=self._reading.open(batch.real))
            try:
                if ctime >= batch.settled_ns and not reading.OpenFile(fd, index).settle(self._seen(batch, index)):
                    return None
                data = os.read(fd, entry.size)
                now = os.fstat(fd)
            finally:
                os.close(fd)
        except OSError:
            return None
        same = now.st_ctime_ns == ctime and now.st_mtime_ns == entry.mtime_ns and now.st_size == entry.size == len(data)
        return data if same else None

    def attempts(self, batch: Batch, index: int) -> Iterator[reading.OpenFile]:
        """Opens the file again for as long as the caller goes on. If that ends first, the notes say why."""
        name = batch.listing.entries[index].name
        path = join(batch.listing.folder, name)
        deadline, count = time.monotonic() + _PATIENCE_SECONDS, 0
        while count < _MIN_ATTEMPTS or time.monotonic() < deadline:
            count += 1
            try:
                if name in batch.followed:
                    fd = folders.open_real(batch.followed[name], folders.READ)
                else:
                    fd = os.open(name, folders.READ, dir_fd=self._reading.open(batch.real))
                with folders.closing(fd):
                    if not stat.S_ISREG(os.fstat(fd).st_mode):
                        raise FileNotFoundError(errno.ENOENT, "")
                    file = reading.OpenFile(fd, index)
                    if file.settle(self._seen(batch, index)):
                        yield file
            except OSError as error:
                self._note_failure(error, path)
                return
        self.notes.problem = self.notes.problem or (
            f"{printable(self._full(path))} kept changing while it was read, and was not sent. "
            "Run the sync again once it is written, or --exclude it."
        )

    def unreadable(self, batch: Batch, index: int, error: OSError) -> None:
        self._note_failure(error, join(batch.listing.folder, batch.listing.entries[index].name))

    def last_notes(self) -> Notes:
        if self._options.delete and not self.notes.problem:
            # A source that is being removed must not take the copy with it.
            try:
                self._check()
            except OSError as error:
                self.notes.problem = str(explain(error, "read", self._path))
        return self.notes

    @staticmethod
    def _seen(batch: Batch, index: int) -> tuple[tuple[int, int, int], int]:
        entry = batch.listing.entries[index]
        return (entry.size, entry.mtime_ns, batch.ctimes[index]), batch.listed_ns

    def _check(self) -> None:
        shown = printable(self._path)
        if self.is_file:
            if not stat.S_ISREG(self._status.st_mode):
                raise SyncError(f"{shown} is neither a folder nor a regular file. Check the path.")
            if self._options.delete:
                raise SyncError(f"{shown} is one file, so --delete would remove all else. Sync its folder instead.")
            return
        with folders.closing(folders.open_real(self._real)) as fd:
            if self._options.delete and not any(
                not name.startswith(WORK_NAME) and not (self._left_out and self._left_out(name, is_folder))
                for name, is_folder in folders.scan(fd)
            ):
                raise SyncError(
                    f"{shown} has nothing to send, so --delete would empty the target. "
                    "If you mean that, use 'tensorway rm'."
                )

    def _list(self, folder: _Folder, fd: int, waiting: list[_Folder]) -> Iterator[Batch]:
        def start() -> Batch:
            listing = Listing(folder.path, own.st_mode, own.st_mtime_ns, [])
            return Batch(listing, folder.real, [], {}, time.time_ns() - reading.RECENT_NS)

        own, left_out = os.fstat(fd), self._left_out
        batch = start()
        entries, ctimes = batch.listing.entries, batch.ctimes
        with os.scandir(fd) as children:
            for child in children:
                name = child.name.encode(_ENCODING, "surrogateescape")
                if name.startswith(WORK_NAME):
                    continue
                if left_out and left_out(join(folder.path, name), child.is_dir(follow_symlinks=False)):
                    continue
                ctime = 0
                try:
                    status = child.stat(follow_symlinks=False)
                    if stat.S_ISREG(mode := status.st_mode):
                        entry: Entry | None = Entry(name, mode, status.st_size, status.st_mtime_ns)
                        ctime = status.st_ctime_ns
                    else:
                        entry = self._classify(folder, fd, name, status, batch, waiting)
                except OSError as error:
                    self._note_failure(error, join(folder.path, name))
                    entry = Entry(name, 0, 0, 0)
                if entry is None:
                    continue
                entries.append(entry)
                ctimes.append(ctime)
                if len(entries) == MAX_ENTRIES:
                    yield batch._replace(listed_ns=time.monotonic_ns())
                    batch = start()
                    entries, ctimes = batch.listing.entries, batch.ctimes
        yield batch._replace(listed_ns=time.monotonic_ns())

    def _classify(
        self, folder: _Folder, fd: int, name: bytes, status: os.stat_result, batch: Batch, waiting: list[_Folder]
    ) -> Entry | None:
        """For all but regular files. A folder goes to `waiting`, and gives no entry."""
        path, real = join(folder.path, name), join(folder.real, name)
        if stat.S_ISDIR(status.st_mode):
            waiting.append(_Folder(path, real, folder.depth + 1, folder.entered))
            return None
        if not stat.S_ISLNK(status.st_mode):
            return self._skip(path)
        link = os.readlink(name, dir_fd=fd)
        if stays_within(link, folder.depth):
            return Entry(name, status.st_mode, 0, status.st_mtime_ns, link)
        real = os.path.realpath(real)
        if places.is_within(real, self._real):
            link = os.path.relpath(real, join(self._real, folder.path))
            return Entry(name, status.st_mode, 0, status.st_mtime_ns, link)

        if not places.is_allowed(real, self._allowed):
            raise places.outside(self._full(path), self._allowed)
        try:
            with folders.closing(folders.open_real(real, os.O_PATH | os.O_NOFOLLOW)) as far:
                status = os.fstat(far)
        except (FileNotFoundError, NotADirectoryError):
            return self._skip(path)
        entered = (*folder.entered, folder.real)
        is_folder = stat.S_ISDIR(status.st_mode)
        if is_folder and self._left_out and self._left_out(path, True):
            return None
        is_circle = any(places.is_within(above, real) for above in entered)
        if is_circle or not (is_folder or stat.S_ISREG(status.st_mode)):
            return self._skip(path)
        place = places.locate(real, self._mounts)
        if any(places.overlap(place, target) for target in self.targets):
            raise SyncError(
                f"The link {printable(self._full(path))} leads to {printable(real)}, which overlaps a target. "
                "Choose another target, or --exclude the link."
            )
        if is_folder:
            waiting.append(_Folder(path, real, 0, entered))
            return None
        batch.followed[name] = real
        return Entry(name, status.st_mode, status.st_size, status.st_mtime_ns)

    def _skip(self, path: bytes) -> Entry:
        if len(self.notes.skipped) < MAX_NAMED:
            self.notes.skipped.append(path)
        return Entry(path.rpartition(b"/")[2], 0, 0, 0)

    def _note_failure(self, error: OSError, path: bytes) -> None:
        if error.errno in _GONE and not self.is_file:
            if len(self.notes.vanished) < MAX_NAMED:
                self.notes.vanished.append(path)
        elif not self.notes.problem:
            self.notes.problem = str(explain(error, "read", self._full(path)))

    def _full(self, path: bytes) -> bytes:
        return self._path if self.is_file else join(self._path, path)
