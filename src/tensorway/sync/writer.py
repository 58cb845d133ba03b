"""Every change to a target's tree. A file is finished in the work folder, and takes its name in one rename."""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Callable

from tensorway.sync import excludes, flushing, folders
from tensorway.sync.errors import SyncError, printable
from tensorway.sync.folders import closing, join
from tensorway.sync.messages import MAX_NAMED, PIECE_BYTES, WORK_NAME, Entry, Listing, Options, Outcome, SmallFile
from tensorway.sync.names import NameSet, SourceNames, fold
from tensorway.sync.target import Target

# Owners are not kept, so a set-user-ID bit would hand out the receiver's rights.
FILE_MODE = 0o1777
# Finished files wait for one flush until there are so many.
_MAX_WAITING = 4096
_MAX_WAITING_BYTES = 32 << 20


class Writer:
    def __init__(self, target: Target, options: Options, outcome: Outcome, check: Callable[[], None]) -> None:
        """`check` raises once the sender has gone."""
        self.at = b""  # the path in hand, for an error to name
        self._target, self._options, self._outcome = target, options, outcome
        self._check = check
        self._protected = excludes.gitignore(options.exclude)
        self._folders: dict[bytes, tuple[int, int | None]] = {}  # parents first
        self._changed: set[bytes] = set()
        self._names = SourceNames() if options.delete else None
        self._drafts = (b"%d" % number for number in itertools.count())
        self._unmasked: set[int] = set()  # the modes that a new file gets just as they are asked for
        # Listings run ahead of their files, so two folders are in use by turns.
        self._open = folders.Recent(lambda path, how: folders.open_below(target.root, path, how), folders.LIST, most=8)
        self._fresh: bytes | None = None
        self._folded: NameSet | None = None  # only for a target that ignores case
        self._waiting: list[tuple[bytes, list[tuple[bytes, bytes]]]] = []  # not flushed yet
        self._waiting_files = self._waiting_bytes = 0
        self._last: list[tuple[bytes, bytes, bytes]] = []  # the folder, draft and name of what must come last

    def close(self) -> None:
        self._open.close()

    def folder(self, path: bytes) -> int:
        return self._open.open(path)

    def knows(self, folder: bytes) -> bool:
        return folder in self._folders

    def enter(self, listing: Listing) -> int | None:
        """Makes sure of the listing's folder. Returns it, or None if it cannot hold any of the entries yet."""
        path = self.at = listing.folder
        if not self._folders and self._target.ignores_case():
            self._folded = NameSet()
        if self._names is not None or self._folded is not None:
            self._note_names(listing)
        if path not in self._folders:
            self._folders[path] = stat.S_IMODE(listing.mode), listing.mtime_ns
            if path and not self._options.dry_run:
                self._make_folder(path, listing.mode)
            elif not path and self._target.is_new:
                self._fresh = path
        if self._options.dry_run:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return self.folder(path) if self._target.root >= 0 else None
            return None
        return None if path == self._fresh else self.folder(path)

    def check_replaceable(self, path: bytes) -> None:
        """For a folder whose name the source gives to a file or a link."""
        shown = printable(join(self._target.path, path))
        with closing(folders.open_below(self._target.root, path)) as fd:
            if not self._options.delete and any(folders.scan(fd)):
                raise SyncError(f"{shown} is a folder with files in it, but not in the source. --delete replaces it.")
        note = self._note_deleted if self._options.dry_run else lambda path: None
        if not folders.remove(self._target.root, path, spare=self._is_protected, note=note, dry_run=True):
            raise SyncError(f"{shown} is a folder that --exclude protects, but not in the source. Move it away.")

    def write_small(self, listing: Listing, files: list[SmallFile]) -> None:
        work, entries, unmasked = self._target.work, listing.entries, self._unmasked
        drafts = []
        entry = None
        try:
            for file, draft in zip(files, self._drafts, strict=False):
                entry, data = entries[file.index], file.data
                mode = entry.mode & FILE_MODE
                fd = os.open(draft, folders.CREATE, mode, dir_fd=work)
                try:
                    if os.write(fd, data) < len(data):
                        folders.write_all(fd, data, 0)
                    if mode not in unmasked and stat.S_IMODE(os.fstat(fd).st_mode) == mode:
                        unmasked.add(mode)
                    folders.stamp(fd, None if mode in unmasked else mode, entry.mtime_ns)
                finally:
                    os.close(fd)
                drafts.append((draft, entry.name))
        except OSError:
            self.at = join(listing.folder, entry.name if entry else b"")
            raise
        self._place_when_flushed(listing.folder, drafts, sum([len(file.data) for file in files]))

    def write_link(self, folder: bytes, entry: Entry, *, replaces: bool) -> None:
        draft, work = next(self._drafts), self._target.work
        os.symlink(entry.link, draft, dir_fd=work)
        with contextlib.suppress(OSError):
            os.utime(draft, ns=(entry.mtime_ns, entry.mtime_ns), dir_fd=work, follow_symlinks=False)
        if replaces:
            # What it leads to may not be here yet, as when `latest` moves on to the next step.
            self._last.append((folder, draft, entry.name))
        else:
            self._place(folder, [(draft, entry.name)])

    def place_partial(self, folder: bytes, partial: bytes, name: bytes, fd: int) -> None:
        draft, work, size = next(self._drafts), self._target.work, os.fstat(fd).st_size
        alone = self._options.fsync and size >= PIECE_BYTES
        if alone:
            os.fsync(fd)
        else:
            os.close(os.dup(fd))  # NFS reports a full disk only on a flush or a close.
        if self._options.atomic:
            # It keeps its first name until the exchange, so that a sync that is cut short need not send it again.
            with contextlib.suppress(PermissionError):
                os.link(partial, draft, src_dir_fd=work, dst_dir_fd=work)
        if not (self._options.atomic and folders.look(work, draft)):
            os.rename(partial, draft, src_dir_fd=work, dst_dir_fd=work)
        if alone:
            self._place(folder, [(draft, name)])
        else:
            self._place_when_flushed(folder, [(draft, name)], size)

    def place_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._waiting_files = self._waiting_bytes = 0
        flushing.flush_files(self._target.work, [draft for _, drafts in waiting for draft, _ in drafts])
        for folder, drafts in waiting:
            self._place(folder, drafts)

    def restamp(self, folder: bytes, entry: Entry) -> None:
        """Gives a file whose content is right its mode and mtime."""
        parent, work, draft = self.folder(folder), self._target.work, None
        found = os.lstat(entry.name, dir_fd=parent)
        if found.st_mode & 0o7777 == entry.mode & FILE_MODE and found.st_mtime_ns == entry.mtime_ns:
            return
        if found.st_nlink > 1:
            # The other name may be a snapshot, or the old folder under --atomic.
            draft = next(self._drafts)
            folders.copy_file(parent, entry.name, work, draft)
        with closing(os.open(draft or entry.name, folders.READ, dir_fd=work if draft else parent)) as fd:
            folders.stamp(fd, entry.mode & FILE_MODE, entry.mtime_ns)
        if draft:
            self._place_when_flushed(folder, [(draft, entry.name)], found.st_size)

    def finish(self, *, flush_all: bool) -> None:
        """Deletes, now that everything else has arrived; then gives the folders their modes and mtimes."""
        root, dry_run = self._target.root, self._options.dry_run
        if self._last:
            self._flush_folders()
        for folder, draft, name in self._last:
            self.at = join(folder, name)
            self._remove_folder(self.folder(folder), name)
            self._place(folder, [(draft, name)], last=True)
        if self._names is not None and root >= 0:
            # A power cut must not keep the deletions and lose the new names.
            self._flush_folders()
            for path in self._folders:
                self._prune(path, self._names)
        if dry_run:
            return
        for path, (mode, mtime_ns) in reversed(self._folders.items()):
            self.at = path
            above, _, name = path.rpartition(b"/")
            found = folders.look(self._open.above(above), name) if path else None
            if path and (not found or found.st_mode != stat.S_IFDIR | mode or found.st_mtime_ns != mtime_ns):
                with closing(os.open(name, folders.LIST, dir_fd=self._open.above(above))) as fd:
                    folders.stamp(fd, mode, mtime_ns)
                self._changed.add(path)
        self._flush_folders()
        self._target.commit(self._folders[b""][1], flush_all=flush_all)

    def _note_names(self, listing: Listing) -> None:
        prefix = listing.folder + b"/" if listing.folder else b""
        paths = [prefix + entry.name for entry in listing.entries]
        if self._folded is not None:
            own = [] if listing.folder in self._folders else [listing.folder]
            for path in own + [path for path, entry in zip(paths, listing.entries, strict=True) if entry.mode]:
                if (folded := fold(path)) in self._folded:
                    raise SyncError(
                        f"{printable(self._target.path)} ignores the case of names, and the source has "
                        f"{printable(path)} in two spellings. Rename one, or --exclude it."
                    )
                self._folded.add([folded])
        if self._names is not None:
            self._names.add([*paths, listing.folder])

    def _place_when_flushed(self, folder: bytes, drafts: list[tuple[bytes, bytes]], size: int) -> None:
        if not self._options.fsync:
            self._place(folder, drafts)
            return
        self._waiting.append((folder, drafts))
        self._waiting_files += len(drafts)
        self._waiting_bytes += size
        if self._waiting_files >= _MAX_WAITING or self._waiting_bytes >= _MAX_WAITING_BYTES:
            self.place_waiting()

    def _place(self, folder: bytes, drafts: list[tuple[bytes, bytes]], *, last: bool = False) -> None:
        work, parent = self._target.work, self.folder(folder)
        self._changed.add(folder)
        for draft, name in drafts:
            try:
                os.rename(draft, name, src_dir_fd=work, dst_dir_fd=parent)
            except OSError as error:
                self.at = join(folder, name)
                if error.errno not in (errno.EXDEV, errno.EISDIR):
                    raise
                if not last and _is_folder(parent, name):
                    # The folder may hold the only copy of what is still on its way under another name.
                    self._last.append((folder, draft, name))
                else:
                    self._place_across(parent, draft, name)

    def _make_folder(self, path: bytes, mode: int) -> None:
        above, _, name = path.rpartition(b"/")
        parent = self._open.above(above)
        found = folders.look(parent, name)
        if found and stat.S_ISDIR(found.st_mode):
            if found.st_mode & 0o700 != 0o700:
                os.close(folders.open_writable(parent, name))
            return
        if found:
            os.unlink(name, dir_fd=parent)
        os.mkdir(name, mode & 0o777 | 0o700, dir_fd=parent)
        self._changed.update((above, path))
        self._fresh = path

    def _remove_folder(self, parent: int, name: bytes) -> None:
        if not _is_folder(parent, name):
            return
        if self._options.delete:
            folders.remove(self._target.root, self.at, spare=self._is_protected, note=self._note_deleted)
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(name, dir_fd=parent)

    def _place_across(self, parent: int, draft: bytes, name: bytes) -> None:
        """For a folder that lies on another mount than the target's top."""
        work, landing = self._target.work, WORK_NAME + b"-copy"
        try:
            folders.remove(parent, landing)
            if stat.S_ISLNK(os.lstat(draft, dir_fd=work).st_mode):
                os.symlink(os.readlink(draft, dir_fd=work), landing, dir_fd=parent)
            else:
                folders.copy_file(work, draft, parent, landing)
                if self._options.fsync:
                    flushing.flush_files(parent, [landing])
            os.rename(landing, name, src_dir_fd=parent, dst_dir_fd=parent)
        finally:
            folders.remove(parent, landing)
        os.unlink(draft, dir_fd=work)

    def _flush_folders(self) -> None:
        changed, self._changed, self.at = self._changed, set(), b""
        if self._options.fsync and not self._options.dry_run:
            flushing.flush_folders(self._target.root, changed)

    def _prune(self, folder: bytes, names: SourceNames) -> None:
        self.at, root, dry_run = folder, self._target.root, self._options.dry_run
        try:
            fd = folders.open_below(root, folder)
        except (FileNotFoundError, NotADirectoryError):
            return
        with closing(fd):
            for path in names.lacking(folder, fd):
                self.at = path
                self._changed.add(folder)
                folders.remove(root, path, spare=self._is_protected, note=self._note_deleted, dry_run=dry_run)

    def _is_protected(self, path: bytes, is_folder: bool) -> bool:
        return bool(self._protected and self._protected(path, is_folder))

    def _note_deleted(self, path: bytes) -> None:
        self._outcome.files_deleted += 1
        self._check()
        if self._options.dry_run and len(self._outcome.would_delete) < MAX_NAMED:
            self._outcome.would_delete.append(path)


def _is_folder(parent: int, name: bytes) -> bool:
    found = folders.look(parent, name)
    return found is not None and stat.S_ISDIR(found.st_mode)
