"""The tree that is sent: what is in it, and which of its links stay links."""

import contextlib
import errno
import itertools
import os
import stat
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Self

from msgspec import Struct

from tensorway import _native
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
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class Batch(Struct, gc=False):
    listing: Listing
    real: bytes
    ctimes: list[int]
    followed: dict[bytes, bytes]  # the real paths of links that arrive as content
    settled_ns: int = 0  # a file with an earlier ctime has no writer that is merely between two writes
    listed_ns: int = 0  # by the monotonic clock


class _Folder(Struct, order=True, gc=False):
    path: bytes
    real: bytes
    depth: int  # below the top, or below the link that led out of the tree
    entered: tuple[bytes, ...]  # the real folders that hold the links followed on the way here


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
        self._reading = folders.Recent(folders.open_real, folders.STEP, most=1)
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
        with contextlib.closing(folders.Recent(folders.open_real, folders.STEP, most=1)) as parents:
            yield from self._walk(parents)

    def _walk(self, parents: folders.Recent) -> Iterator[Batch]:
        waiting = [_Folder(b"", self._real, 0, ())]
        while waiting:
            folder, found = waiting.pop(), len(waiting)
            above, _, name = folder.real.rpartition(b"/")
            try:
                with folders.closing(os.open(name or b".", folders.LIST, dir_fd=parents.above(above))) as fd:
                    yield from self._list(folder, fd, waiting)
            except OSError as error:
                if not folder.path:
                    raise explain(error, "read", self._path) from None
                self._note_failure(error, folder.path)
                # So that --delete spares the target's copy, as it does that of a file that vanished.
                above, _, name = folder.path.rpartition(b"/")
                yield Batch(Listing(above, 0, None, [Entry(name, 0, 0, 0)]), b"", [0], {})
            if len(waiting) > found + 1:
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
            if self._options.delete and all(self._is_left_out(b"", *child) for child in folders.scan(fd)):
                raise SyncError(
                    f"{shown} has nothing to send, so --delete would empty the target. "
                    "If you mean that, use 'tensorway rm'."
                )

    def _list(self, folder: _Folder, fd: int, waiting: list[_Folder]) -> Iterator[Batch]:
        own, left_out, has_more = os.fstat(fd), self._left_out, True
        while has_more:
            settled_ns = time.time_ns() - reading.RECENT_NS
            entries, ctimes, others = _native.list_folder(fd, MAX_ENTRIES, Entry)
            has_more = len(entries) + len(others) >= MAX_ENTRIES // 2
            if left_out or WORK_NAME in b"".join([entry.name for entry in entries]):
                kept = [not self._is_left_out(folder.path, entry.name, False) for entry in entries]
                entries, ctimes = list(itertools.compress(entries, kept)), list(itertools.compress(ctimes, kept))
            batch = Batch(Listing(folder.path, own.st_mode, own.st_mtime_ns, entries), folder.real, ctimes, {})
            for name, is_folder in others:
                if self._is_left_out(folder.path, name, is_folder):
                    continue
                try:
                    entry = self._classify(folder, fd, name, is_folder, batch, waiting)
                except OSError as error:
                    self._note_failure(error, join(folder.path, name))
                    entry = Entry(name, 0, 0, 0)
                if entry:
                    entries.append(entry)
                    ctimes.append(0)
            batch.settled_ns, batch.listed_ns = settled_ns, time.monotonic_ns()
            yield batch

    def _is_left_out(self, folder: bytes, name: bytes, is_folder: bool) -> bool:
        return name.startswith(WORK_NAME) or bool(self._left_out and self._left_out(join(folder, name), is_folder))

    def _classify(
        self, folder: _Folder, fd: int, name: bytes, is_folder: bool, batch: Batch, waiting: list[_Folder]
    ) -> Entry | None:
        """For all but plain regular files. A folder goes to `waiting`, and gives no entry."""
        path, real = join(folder.path, name), join(folder.real, name)
        if is_folder or stat.S_ISDIR((status := os.lstat(name, dir_fd=fd)).st_mode):
            waiting.append(_Folder(path, real, folder.depth + 1, folder.entered))
            return None
        if stat.S_ISREG(status.st_mode):
            return Entry(name, status.st_mode, status.st_size, status.st_mtime_ns)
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
