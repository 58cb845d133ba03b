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
from tensorway.sync.errors import SyncError, explain, printable
from tensorway.sync.fs import excludes, folders, mounts, places
from tensorway.sync.fs.folders import WORK_NAME, join
from tensorway.sync.fs.places import Place
from tensorway.sync.fs.writers import Writers
from tensorway.sync.protocol import messages
from tensorway.sync.protocol.messages import MAX_ENTRIES, MAX_NAMED, SMALL_BYTES, Entry, Listing, Notes, Options
from tensorway.sync.send import pointers, reading

_RETRY_SECONDS = 2.0
_MIN_ATTEMPTS = 3
_MAX_POINTER_BYTES = 4096
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class Batch(Struct, gc=False):
    listing: Listing
    real: bytes
    ctimes: list[int]
    followed: dict[bytes, bytes]  # the real paths of links that arrive as content
    settled_ns: int = 0  # a file with an earlier ctime has no writer that is merely between two writes
    listed_ns: int = 0  # by the monotonic clock
    read_early: dict[int, bytes] | None = None  # by index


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


def _note(paths: list[bytes], path: bytes) -> None:
    if len(paths) < MAX_NAMED:
        paths.append(path)


class Source:
    def __init__(
        self, path: bytes, options: Options, allowed: places.Allowed, hidden: excludes.Matcher | None = None
    ) -> None:
        """What is `hidden` is taken not to be there. Unlike what is excluded, it is not safe from --delete."""
        self.notes = Notes()
        self.targets: Sequence[Place] = ()
        self._path, self._options, self._allowed = path, options, allowed
        self._real = places.resolve(path, allowed)
        self._hidden, excluded = hidden, excludes.gitignore(options.exclude)
        self._left_out = (lambda *path: hidden(*path) or excluded(*path)) if hidden and excluded else hidden or excluded
        self._writers = Writers()
        self._pointers: list[tuple[bytes, bytes, bool]] = []  # each path, its text, and whether it is a link
        self._roots = {self._real: b""}  # by real path: the top, and each folder that a link out of it led to
        self._has_files = False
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
        with contextlib.suppress(SyncError), Source(self._path, self._options, self._allowed, self._hidden) as twin:
            twin.targets = self.targets
            batches = itertools.takewhile(lambda _: not stop.is_set(), twin.batches())
            return sum(entry.size for batch in batches for entry in batch.listing.entries)
        return None

    def read_small(self, batch: Batch, index: int) -> bytes | None:
        """The content, if the file is still as it was listed, and has no writer."""
        if batch.read_early and index in batch.read_early:
            return batch.read_early[index]
        entry, ctime = batch.listing.entries[index], batch.ctimes[index]
        if not ctime or entry.size > SMALL_BYTES:
            return None
        try:
            fd = os.open(entry.name, folders.READ, dir_fd=self._reading.open(batch.real))
            try:
                if ctime >= batch.settled_ns:
                    file = reading.OpenFile(fd, index)
                    if not file.settle(self._writers, self._seen(batch, index)) or file.begin.has_writer:
                        return None
                elif self._writers.any(fd, batch.listed_ns):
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
        deadline, count = time.monotonic() + _RETRY_SECONDS, 0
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
                    if file.settle(self._writers, self._seen(batch, index)):
                        if file.begin.has_writer:
                            self._note_writer(path, is_log=file.is_log)
                        yield file
            except OSError as error:
                self._note_failure(error, path)
                return
        self._note_problem(
            f"{printable(self._full(path))} kept changing while it was read, and was not sent. "
            "Run the sync again once it is written, or --exclude it."
        )

    def unreadable(self, batch: Batch, index: int, error: OSError) -> None:
        self._note_failure(error, join(batch.listing.folder, batch.listing.entries[index].name))

    def refused(self, batch: Batch, index: int) -> None:
        path = self._full(join(batch.listing.folder, batch.listing.entries[index].name))
        self._note_problem(
            f"{printable(path)} is open for writing, and the target's older Tensorway could let half of it replace a "
            "whole copy. Run the sync again once it is closed, --exclude it, or upgrade the other hosts."
        )

    def last_notes(self) -> Notes:
        if (self._options.delete or self._pointers) and not self.notes.problem:
            # One whose half arrived in an earlier sync may not have been opened in this one.
            for path in self._writers.overwritten_in(self._roots):
                if self._is_sent(path):
                    self._note_writer(path, is_log=False)
        if self._options.delete and not self.notes.problem:
            # A source that is being removed must not take the copy with it.
            try:
                self._check()
            except OSError as error:
                self._note_problem(str(explain(error, "read", self._path)))
            if not self._has_files:
                self._note_problem(self._nothing_to_send())
        for pointer, text, is_link in self._pointers:
            # A link often leads to the folder of a whole run, which always has open files.
            not_whole = self.notes.vanished + ([] if is_link else self.notes.unfinished)
            if named := pointers.first_named(pointer, text, not_whole, self._roots):
                self._note_problem(
                    f"{printable(self._full(pointer))} leads to {printable(named)}, which vanished or is still being "
                    "written, so nothing was replaced. Run the sync again."
                )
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
                raise SyncError(self._nothing_to_send())

    def _nothing_to_send(self) -> str:
        return (
            f"{printable(self._path)} has no file to send, so --delete would empty the target. "
            "If you mean that, use 'tensorway rm'."
        )

    def _list(self, folder: _Folder, fd: int, waiting: list[_Folder]) -> Iterator[Batch]:
        own, left_out, has_more = os.fstat(fd), self._left_out, True
        while has_more:
            settled_ns = time.time_ns() - reading.RECENT_NS
            entries, ctimes, others = _native.list_folder(fd, MAX_ENTRIES, Entry)
            has_more = len(entries) + len(others) >= MAX_ENTRIES // 2
            names = b"".join([entry.name for entry in entries] + [name for name, _ in others])
            if left_out or WORK_NAME in names:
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
            self._has_files = self._has_files or any(stat.S_ISREG(entry.mode) for entry in entries)
            if messages.POINTER in names:
                self._read_pointers(batch)
            yield batch

    def _read_pointers(self, batch: Batch) -> None:
        """By the time of its turn, a pointer may name a checkpoint that was made after this listing."""
        batch.read_early = {}
        for index, entry in enumerate(batch.listing.entries):
            if not entry.name.startswith(messages.POINTER) or len(self._pointers) == MAX_NAMED:
                continue
            if entry.size <= _MAX_POINTER_BYTES and (text := entry.link or self.read_small(batch, index)):
                self._pointers.append((join(batch.listing.folder, entry.name), text, bool(entry.link)))
                if not entry.link:
                    batch.read_early[index] = text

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
        _note(self.notes.followed, path)
        if is_folder:
            self._roots[real] = path
            waiting.append(_Folder(path, real, 0, entered))
            return None
        batch.followed[name] = real
        return Entry(name, status.st_mode, status.st_size, status.st_mtime_ns)

    def _skip(self, path: bytes) -> Entry:
        _note(self.notes.skipped, path)
        return Entry(path.rpartition(b"/")[2], 0, 0, 0)

    def _is_sent(self, path: bytes) -> bool:
        steps = path.split(b"/")
        return not any(
            self._is_left_out(b"/".join(steps[:depth]), step, depth < len(steps) - 1)
            for depth, step in enumerate(steps)
        )

    def _note_writer(self, path: bytes, *, is_log: bool) -> None:
        if path not in self.notes.open_for_writing:
            _note(self.notes.open_for_writing, path)
            if not is_log:
                _note(self.notes.unfinished, path)

    def _note_failure(self, error: OSError, path: bytes) -> None:
        if error.errno in _GONE and not self.is_file:
            _note(self.notes.vanished, path)
        else:
            self._note_problem(str(explain(error, "read", self._full(path))))

    def _note_problem(self, problem: str) -> None:
        self.notes.problem = self.notes.problem or problem

    def _full(self, path: bytes) -> bytes:
        return self._path if self.is_file else join(self._path, path)
