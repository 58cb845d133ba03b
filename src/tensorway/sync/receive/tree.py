"""Every change to a target's tree. A file is finished in the work folder, and takes its name in one rename.

What is new does so at once. What replaces something is held until all has arrived, so that a sync that fails leaves no
`latest` that leads nowhere, and no checkpoint that is half old and half new.
"""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Callable

from tensorway.sync.errors import SyncError, printable
from tensorway.sync.fs import excludes, flushing, folders
from tensorway.sync.fs.buffers import PIECE_BYTES
from tensorway.sync.fs.folders import WORK_NAME, closing, join
from tensorway.sync.protocol import messages
from tensorway.sync.protocol.messages import MAX_NAMED, SMALL_BYTES, Entry, Listing, Options, Outcome, SmallFile
from tensorway.sync.receive.held import HeldFiles, Turn, held_name
from tensorway.sync.receive.names import NameSet, SourceNames, fold
from tensorway.sync.receive.target import Target

# Owners are not kept, so a set-user-ID bit would hand out the receiver's rights.
FILE_MODE = 0o1777
# Finished files wait for one flush until there are so many.
_MAX_WAITING = 4096
_MAX_WAITING_BYTES = 32 << 20


class TargetTree:
    def __init__(self, target: Target, options: Options, outcome: Outcome, check: Callable[[], None]) -> None:
        """`check` raises once the sender has gone."""
        self.at = b""  # the path in hand, for an error to name
        self.held_files = 0  # those that have come, and are not in their places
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
        self._folded: NameSet | None = None  # only for a target that ignores case
        self._waiting: list[tuple[bytes, list[tuple[bytes, bytes]], Turn | None]] = []  # not flushed yet
        self._waiting_files = self._waiting_bytes = 0
        self._made: set[bytes] = set()
        self._held = HeldFiles()
        self._held_folders: dict[bytes, int] = {}  # those that replace a file or a link, and all below them

    def close(self) -> None:
        self._open.close()
        self._held.close()

    def is_new(self, folder: bytes, name: bytes) -> bool:
        """Whether a file can take this name without replacing anything, itself or by its folders."""
        return folder in self._made or (
            folder not in self._held_folders and not folders.look(self.folder(folder), name)
        )

    def open_old(self, folder: bytes, name: bytes) -> int | None:
        """The regular file of this name, if there is one."""
        found = None if folder in self._held_folders else folders.look(self.folder(folder), name)
        return (
            os.open(name, folders.READ, dir_fd=self.folder(folder)) if found and stat.S_ISREG(found.st_mode) else None
        )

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
                self._made.add(path)
        if self._options.dry_run:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return self.folder(path) if self._target.root >= 0 else None
            return None
        return None if path in self._made or path in self._held_folders else self.folder(path)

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
        self._place_when_flushed(listing.folder, drafts, sum([len(file.data) for file in files]), Turn.SMALL)

    def write_link(self, folder: bytes, entry: Entry) -> None:
        draft, work = next(self._drafts), self._target.work
        os.symlink(entry.link, draft, dir_fd=work)
        with contextlib.suppress(OSError):
            os.utime(draft, ns=(entry.mtime_ns, entry.mtime_ns), dir_fd=work, follow_symlinks=False)
        # What it leads to may not be here yet.
        self._held.add(work, draft, join(folder, entry.name), Turn.POINTER)

    def place_partial(self, folder: bytes, partial: bytes, name: bytes, fd: int) -> None:
        draft, work, size = next(self._drafts), self._target.work, os.fstat(fd).st_size
        alone = self._options.fsync and size >= PIECE_BYTES
        if alone:
            os.fsync(fd)
        else:
            os.close(os.dup(fd))  # NFS reports a full disk only on a flush or a close.
        # It keeps its first name too, so that a sync that is cut short before its turn need not send it again.
        if size > SMALL_BYTES and (self._options.atomic or not self.is_new(folder, name)):
            with contextlib.suppress(OSError):
                os.link(partial, draft, src_dir_fd=work, dst_dir_fd=work)
        if not folders.look(work, draft):
            os.rename(partial, draft, src_dir_fd=work, dst_dir_fd=work)
        turn = Turn.LARGE if size > SMALL_BYTES else Turn.SMALL
        if alone:
            self._place(folder, [(draft, name)], turn)
        else:
            self._place_when_flushed(folder, [(draft, name)], size, turn)

    def place_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._waiting_files = self._waiting_bytes = 0
        flushing.flush_files(self._target.work, [draft for _, drafts, _ in waiting for draft, _ in drafts])
        for folder, drafts, turn in waiting:
            self._place(folder, drafts, turn)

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
            self._place_when_flushed(folder, [(draft, entry.name)], found.st_size, None)

    def finish(self, unfinished: list[bytes], *, flush_all: bool) -> None:
        """Replaces and deletes, now that all has arrived; then gives the folders their modes and mtimes."""
        root, dry_run = self._target.root, self._options.dry_run
        self._place_held()
        if self._names is not None and root >= 0:
            self._names.spare_forerunners(unfinished)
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

    def _place_when_flushed(
        self, folder: bytes, drafts: list[tuple[bytes, bytes]], size: int, turn: Turn | None
    ) -> None:
        if not self._options.fsync:
            self._place(folder, drafts, turn)
            return
        self._waiting.append((folder, drafts, turn))
        self._waiting_files += len(drafts)
        self._waiting_bytes += size
        if self._waiting_files >= _MAX_WAITING or self._waiting_bytes >= _MAX_WAITING_BYTES:
            self.place_waiting()

    def _place(self, folder: bytes, drafts: list[tuple[bytes, bytes]], turn: Turn | None) -> None:
        """`turn` is for those that must be held. It is None for copies with the content that they replace."""
        parent = None if folder in self._held_folders else self.folder(folder)
        is_new, atomic, is_small = folder in self._made, self._options.atomic, turn is Turn.SMALL
        for draft, name in drafts:
            try:
                found = None if is_new or parent is None else folders.look(parent, name)
                # A folder may hold the only copy of what is still on its way under another name.
                if (is_small and name.startswith(messages.POINTER)) or (found and stat.S_ISDIR(found.st_mode)):
                    self._hold(draft, join(folder, name), Turn.POINTER)
                elif parent is None or (found and turn is not None and not atomic):
                    self._hold(draft, join(folder, name), turn or Turn.LARGE)
                else:
                    self._rename(draft, parent, name)
            except OSError:
                self.at = join(folder, name)
                raise
        if parent is not None:
            self._changed.add(folder)

    def _hold(self, draft: bytes, path: bytes, turn: Turn) -> None:
        self._held.add(self._target.work, draft, path, turn)
        self.held_files += 1

    def _place_held(self) -> None:
        turns = self._held.turns()
        for path, mode in self._held_folders.items():
            self.at = path
            self._replace_with_folder(path, mode)
        for paths in turns:
            # A power cut must keep the order too.
            self._flush_folders()
            for self.at in paths:
                folder, _, name = self.at.rpartition(b"/")
                parent, draft = self.folder(folder), held_name(self.at)
                self._changed.add(folder)
                try:
                    self._rename(draft, parent, name)
                except IsADirectoryError:
                    self._remove_folder(parent, name)
                    self._rename(draft, parent, name)
        self.held_files = 0

    def _rename(self, draft: bytes, parent: int, name: bytes) -> None:
        try:
            os.rename(draft, name, src_dir_fd=self._target.work, dst_dir_fd=parent)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self._place_across(parent, draft, name)

    def _make_folder(self, path: bytes, mode: int) -> None:
        above, _, name = path.rpartition(b"/")
        if above in self._held_folders:
            self._held_folders[path] = mode
        elif not (found := folders.look(parent := self._open.above(above), name)):
            os.mkdir(name, mode & 0o777 | 0o700, dir_fd=parent)
            self._changed.update((above, path))
            self._made.add(path)
        elif not stat.S_ISDIR(found.st_mode):
            self._held_folders[path] = mode
        elif found.st_mode & 0o700 != 0o700:
            os.close(folders.open_writable(parent, name))

    def _replace_with_folder(self, path: bytes, mode: int) -> None:
        above, _, name = path.rpartition(b"/")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._open.above(above))
        os.mkdir(name, mode & 0o777 | 0o700, dir_fd=self._open.above(above))
        self._changed.update((above, path))

    def _remove_folder(self, parent: int, name: bytes) -> None:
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
        if not self._protected:
            return False
        # People write logs/ also for a link to a folder.
        found = not is_folder and self._protected(path, True) and folders.look(self._target.root, path)
        return bool(found and stat.S_ISLNK(found.st_mode)) or self._protected(path, is_folder)

    def _note_deleted(self, path: bytes) -> None:
        self._outcome.files_deleted += 1
        self._check()
        if self._options.dry_run and len(self._outcome.would_delete) < MAX_NAMED:
            self._outcome.would_delete.append(path)
