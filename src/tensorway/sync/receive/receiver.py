"""The receiving end: decides what it wants of each listing, and trusts no name or size that comes."""

import contextlib
import itertools
import os
import stat
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from tensorway import _native
from tensorway.errors import TensorwayError
from tensorway.sync.errors import LostError, SyncError, explain, printable
from tensorway.sync.fs import folders
from tensorway.sync.fs.buffers import new_buffer
from tensorway.sync.fs.folders import WORK_NAME, closing, join
from tensorway.sync.protocol import blocks, messages
from tensorway.sync.protocol.connection import Connection, PeerFailedError
from tensorway.sync.protocol.messages import SMALL_BYTES, Begin, Done, Entry, Listing, Options, Outcome, Wants
from tensorway.sync.receive.partial import Partial, open_partial, partial_name
from tensorway.sync.receive.relay import Connect, IncomingFile, PendingListing, Relay
from tensorway.sync.receive.reuse import ReuseIndex
from tensorway.sync.receive.target import Target
from tensorway.sync.receive.tree import FILE_MODE, TargetTree
from tensorway.sync.send.source import stays_within
from tensorway.units import format_size

_QUEUE_POLL_SECONDS = 0.02


class _BusyError(Exception):
    pass


class _OpenFile(NamedTuple):
    partial: Partial
    pending: PendingListing
    path: bytes
    incoming: IncomingFile | None
    held: contextlib.ExitStack


def receive(
    target: Target, connection: Connection, options: Options, order: messages.Receive, connect: Connect
) -> Done:
    """A failure of the target is in the result. Raises LostError or PeerFailedError for one of the sender."""
    outcome, notes, onward = Outcome(), messages.Notes(), []
    tree = TargetTree(target, options, outcome, connection.check_alive)
    relay = Relay(order.route, target, options, connect, connection) if order.route else None
    resumable = True
    try:
        notes = _Receiver(target, connection, options, tree, outcome, relay, order.relayed).run()
        outcome.error = notes.problem if outcome.complete else ""
        resumable = not outcome.complete
        onward = relay.finish() if relay else []
    except _BusyError:
        outcome.complete = False
    except (LostError, PeerFailedError):
        raise
    except (TensorwayError, OSError) as error:
        where = join(target.path, tree.at) if tree.at else target.path
        outcome.error = str(error if isinstance(error, TensorwayError) else explain(error, "write", where))
        resumable = False
    finally:
        if relay:
            relay.close()
        outcome.files_sent -= tree.held_files
        tree.close()
        target.close(keep_partials=resumable)
    return Done([outcome, *onward], notes, connection.wire_bytes)


def too_large(size: int, limit: int) -> str:
    return (
        f"The files to send come to {format_size(size)}, which exceeds the limit of {format_size(limit)}. "
        "Raise the limit, or exclude some of them."
    )


class _Receiver:
    def __init__(
        self,
        target: Target,
        connection: Connection,
        options: Options,
        tree: TargetTree,
        outcome: Outcome,
        relay: Relay | None,
        relayed: bool,
    ) -> None:
        self._target, self._connection, self._options = target, connection, options
        self._tree, self._outcome, self._relay, self._relayed = tree, outcome, relay, relayed
        self._reuse = ReuseIndex(target)
        self._listings, self._files = itertools.count(), itertools.count()
        self._awaited: dict[int, PendingListing] = {}
        self._awaited_weight = 0
        self._open: dict[int, _OpenFile] = {}
        self._scratch = new_buffer()
        self._queued = False
        self._accepted_bytes = 0
        self._refusal = ""

    def run(self) -> messages.Notes:
        try:
            return self._run()
        finally:
            for file in self._open.values():
                file.held.close()

    def _run(self) -> messages.Notes:
        message: messages.Message = self._connection.expect(Listing)
        assert isinstance(message, Listing)
        self._target.enter(message.mode, self._wait_for_turn)
        while not isinstance(message, messages.Finish):
            match message:
                case Listing():
                    self._compare(message)
                case messages.SmallFiles(files, listing):
                    self._take_small(listing, files)
                case messages.Piece() | messages.Compare() | messages.Hole():
                    self._fill(message)
                case Begin():
                    self._begin(message)
                case messages.End():
                    self._end(message)
                case messages.Same(index, listing):
                    self._keep(listing, index)
                case messages.Omitted(index, listing):
                    self._claim(listing, [index])
                    # A relay omits what it did not get itself.
                    self._outcome.complete &= not self._relayed
                    self._outcome.files -= not self._relayed
                    self._settle(listing, {index: None})
                case _:
                    raise self._connection.violation(f"{type(message).__name__} out of turn")
            message = self._connection.receive()
        if self._awaited:
            raise self._connection.violation("Finish before all its files")
        self._tree.place_waiting()
        if self._relay:
            self._relay.end(message.notes)
        if self._refusal:
            return msgspec.structs.replace(message.notes, problem=message.notes.problem or self._refusal)
        if self._outcome.complete and not message.notes.problem:
            not_whole = message.notes.unfinished + message.notes.vanished
            self._tree.finish(not_whole, flush_all=self._outcome.files_sent < self._outcome.files)
        return message.notes

    def _wait_for_turn(self) -> None:
        if self._relayed:
            # Its relay holds another target meanwhile, so two fan-outs could wait for each other for ever.
            raise _BusyError
        if not self._queued:
            self._queued = True
            self._connection.send(messages.Queued())
        self._connection.check_alive()
        time.sleep(_QUEUE_POLL_SECONDS)

    def _check_names(self, listing: Listing) -> None:
        above, slash, own = listing.folder.rpartition(b"/")
        names = [entry.name for entry in listing.entries] + ([own] if listing.folder else [])
        joined = b"/".join([b"", *names])
        if (
            joined.count(b"/") != len(names)
            or b"\0" in joined
            or b"/" + WORK_NAME in joined
            or not {b"", b".", b".."}.isdisjoint(names)
            or (slash and not above)
            or (listing.folder and not self._tree.knows(above))
        ):
            raise self._connection.violation("a name that does not stay inside the target")
        if self._awaited_weight + listing.weight > messages.WINDOW:
            raise self._connection.violation("too many listings ahead of their files")

    def _compare(self, listing: Listing) -> None:
        self._check_names(listing)
        folder, entries, wants = listing.folder, listing.entries, Wants()
        parent = self._tree.enter(listing)
        checksum = self._options.checksum
        unsure = range(len(entries)) if parent is None or checksum else _native.differing(parent, entries)
        files = len(entries)
        for index in unsure:
            entry = entries[index]
            found = None if parent is None else folders.look(self._tree.folder(folder), entry.name)
            if not stat.S_ISREG(entry.mode):
                files -= 1
                if stat.S_ISLNK(entry.mode):
                    self._take_link(folder, entry, found)
            elif found is None and entry.size <= SMALL_BYTES:
                wants.indexes.append(index)
            else:
                self._consider(folder, index, entry, found, wants)
        self._outcome.files += files
        if self._options.dry_run and not self._options.opens_files:
            for index in wants.indexes:
                if index not in wants.digests:
                    self._would_send(folder, entries[index].name, entries[index].size)
            wants = Wants(list(wants.digests), [], wants.digests)
        number = next(self._listings)
        self._connection.post(wants)
        if not wants.indexes and not self._relay:
            return
        pending = PendingListing(listing, set(wants.indexes), set(wants.digests))
        if pending.awaited:
            self._awaited[number] = pending
            self._awaited_weight += listing.weight
        if self._relay:
            self._relay.announce(pending)

    def _consider(self, folder: bytes, index: int, entry: Entry, found: os.stat_result | None, wants: Wants) -> None:
        """For a file that is large, or is not plainly the same."""
        path = self._tree.at = join(folder, entry.name)
        is_file = found is not None and stat.S_ISREG(found.st_mode)
        if found and stat.S_ISDIR(found.st_mode):
            self._tree.check_replaceable(path)
        elif found and is_file and found.st_size == entry.size:
            with contextlib.suppress(PermissionError):  # What cannot be read can still be replaced.
                if not self._options.checksum and self._has_same_mtime(found, entry):
                    if found.st_mode & 0o7777 != entry.mode & FILE_MODE and not self._options.dry_run:
                        self._tree.restamp(folder, entry)
                    return
                # A copy that tar or scp made has lost the fraction of its second, so only its content can tell.
                if self._options.checksum or found.st_mtime_ns == entry.mtime_ns // 10**9 * 10**9:
                    with closing(os.open(entry.name, folders.READ, dir_fd=self._tree.folder(folder))) as fd:
                        wants.digests[index] = blocks.file_digest(fd, entry.size, self._connection.check_alive)
        wants.indexes.append(index)
        if found and is_file and self._options.dry_run:
            wants.old_sizes[index] = found.st_size
        if entry.size <= SMALL_BYTES or self._options.dry_run:
            return
        if is_file or folders.look(self._target.work, partial_name(path)) or self._reuse.may_help(entry):
            wants.ask.append(index)

    def _has_same_mtime(self, found: os.stat_result, entry: Entry) -> bool:
        return found.st_mtime_ns == entry.mtime_ns or found.st_mtime_ns == self._target.as_stored(entry.mtime_ns)

    def _take_link(self, folder: bytes, entry: Entry, found: os.stat_result | None) -> None:
        path = self._tree.at = join(folder, entry.name)
        if b"\0" in entry.link or not stays_within(entry.link, path.count(b"/")):
            raise self._connection.violation(f"a link, {printable(path)}, that leads out of the target")
        if found and stat.S_ISLNK(found.st_mode):
            if os.readlink(entry.name, dir_fd=self._tree.folder(folder)) == entry.link:
                return
        elif found and stat.S_ISDIR(found.st_mode):
            self._tree.check_replaceable(path)
        if not self._options.dry_run:
            self._tree.write_link(folder, entry)
        elif len(self._outcome.would_send) < messages.MAX_NAMED:
            self._outcome.would_send.append(path)

    def _claim(self, listing: int, indexes: list[int]) -> PendingListing:
        pending = self._awaited.get(listing)
        if not pending or not pending.awaited.issuperset(indexes):
            raise self._connection.violation("a file that was not asked for")
        if not pending.under_way.isdisjoint(indexes):
            raise self._connection.violation("a file that was already under way")
        return pending

    def _settle(self, listing: int, results: dict[int, Entry | None]) -> None:
        pending = self._awaited[listing]
        if self._relay:
            self._tree.place_waiting()  # The relay opens files by their names.
            self._relay.settle(pending, results)
        else:
            pending.awaited.difference_update(results)
        if not pending.awaited:
            self._awaited_weight -= self._awaited.pop(listing).listing.weight

    def _accept(self, size: int) -> None:
        limit = self._options.max_bytes
        if limit is not None and self._accepted_bytes + size > limit:
            raise SyncError(too_large(self._accepted_bytes + size, limit))
        self._accepted_bytes += size

    def _keep(self, listing: int, index: int) -> None:
        pending = self._claim(listing, [index])
        if index not in pending.compared:
            raise self._connection.violation("Same for a file that was not compared")
        folder, entry = pending.listing.folder, pending.listing.entries[index]
        self._tree.at = join(folder, entry.name)
        if not self._options.dry_run:
            self._tree.restamp(folder, entry)
        self._settle(listing, {index: entry})

    def _take_small(self, listing: int, files: list[messages.SmallFile]) -> None:
        pending = self._claim(listing, [file.index for file in files])
        entries = pending.listing.entries
        sizes = [len(file.data) for file in files]
        if sizes != [entries[file.index].size for file in files] or self._options.dry_run:
            raise self._connection.violation("a file of another size than it had announced")
        self._accept(size := sum(sizes))
        self._tree.write_small(pending.listing, files)
        self._outcome.files_sent += len(files)
        self._outcome.bytes_sent += size
        self._settle(listing, {file.index: entries[file.index] for file in files})

    def _begin(self, begin: Begin) -> None:
        pending, number = self._claim(begin.listing, [begin.index]), next(self._files)
        folder, name = pending.listing.folder, pending.listing.entries[begin.index].name
        path = self._tree.at = join(folder, name)
        if self._options.dry_run:
            # The content does not follow.
            if begin.has_writer and self._options.opens_files and not self._would_only_add(folder, name, begin):
                self._refuse(path)
            else:
                self._would_send(folder, name, begin.size)
            self._settle(begin.listing, {begin.index: None})
            return
        if len(self._open) == messages.MAX_OPEN_FILES or path in [file.path for file in self._open.values()]:
            raise self._connection.violation("too many files at once, or one twice")
        self._accept(begin.size)
        with contextlib.ExitStack() as held:
            fd = held.enter_context(closing(open_partial(self._target.work, partial_name(path), resume=begin.ask)))
            basis = self._reuse.open_best(path, begin) if begin.ask and begin.samples else None
            if basis is not None:
                held.callback(os.close, basis)
            incoming = held.enter_context(self._relay.arriving(pending, begin, fd)) if self._relay else None
            partial = Partial(fd, basis, begin, self._connection, self._outcome)
            self._open[number] = _OpenFile(partial, pending, path, incoming, held.pop_all())
        pending.under_way.add(begin.index)
        if begin.ask:
            self._connection.post(messages.Basis(partial.comparable_bytes))

    def _under_way(self, number: int) -> _OpenFile:
        if number not in self._open:
            raise self._connection.violation("part of a file that had not begun")
        self._tree.at = self._open[number].path
        return self._open[number]

    def _fill(self, message: messages.Piece | messages.Compare | messages.Hole) -> None:
        file = self._under_way(message.file)
        file.partial.take(message, self._scratch)
        if self._relay and file.incoming:
            self._relay.advance(file.incoming, file.partial.ready_bytes)
        if self._options.fsync:
            file.partial.write_back()

    def _end(self, end: messages.End) -> None:
        partial, pending, path, _, held = self._under_way(end.file)
        begin, (folder, _, name) = partial.begin, path.rpartition(b"/")
        del self._open[end.file]
        pending.under_way.remove(begin.index)
        with held:
            if not end.steady:
                self._accepted_bytes -= begin.size
                return
            partial.complete()
            if begin.has_writer:
                pending.with_writer.add(begin.index)
                if not self._only_adds(folder, name, partial.starts_with):
                    self._refuse(path)
                    self._settle(begin.listing, {begin.index: None})
                    return
            folders.stamp(partial.fd, begin.mode & FILE_MODE, begin.mtime_ns)
            self._tree.place_partial(folder, partial_name(path), name, partial.fd)
            self._outcome.files_sent += 1
            self._settle(begin.listing, {begin.index: Entry(name, begin.mode, begin.size, begin.mtime_ns)})

    def _refuse(self, path: bytes) -> None:
        self._refusal = self._refusal or (
            f"{printable(path)} is open for writing at the source, and may be half written, so its copy "
            "was kept. Run the sync again once it is closed, --exclude it, or move that copy away."
        )

    def _only_adds(self, folder: bytes, name: bytes, starts_with: Callable[[int], bool]) -> bool:
        """Whether nothing that the target has under this name would be lost."""
        if self._tree.is_new(folder, name):
            return True
        if (fd := self._tree.open_old(folder, name)) is None:
            return False
        with closing(fd):
            return starts_with(fd)

    def _would_only_add(self, folder: bytes, name: bytes, begin: Begin) -> bool:
        def starts_with(fd: int) -> bool:
            size, check = os.fstat(fd).st_size, self._connection.check_alive
            return size <= begin.size and blocks.file_digest(fd, size, check) == begin.start_digest

        # A dry run has made no folders.
        try:
            return self._target.root < 0 or self._only_adds(folder, name, starts_with)
        except FileNotFoundError:
            return True
        except NotADirectoryError:
            return False

    def _would_send(self, folder: bytes, name: bytes, size: int) -> None:
        self._outcome.files_sent += 1
        self._outcome.bytes_sent += size
        if len(self._outcome.would_send) < messages.MAX_NAMED:
            self._outcome.would_send.append(join(folder, name))
