"""The sending end: lists the tree, and sends what the receiver wants of it."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec
from xxhash import xxh3_128_digest

from tensorway.sync.errors import LostError, SyncError, printable
from tensorway.sync.fs import folders
from tensorway.sync.fs.buffers import PIECE_BYTES, new_buffer
from tensorway.sync.protocol import blocks, messages
from tensorway.sync.protocol.connection import Connection, Kind
from tensorway.sync.protocol.messages import WINDOW, Begin, Done, Listing, Message, Missing, Notes, SmallFile, Wants
from tensorway.sync.protocol.rate import RateLimit

_SMALL_FILES_BYTES = 256 << 10
_COMPARES_AHEAD = 32
# Of the files that are under way together, each of which takes room at the target beside its old version.
_OPEN_BYTES = 64 << 20


class Listed(Protocol):
    @property
    def listing(self) -> Listing: ...


class Readable(Protocol):
    fd: int
    begin: Begin
    is_log: bool

    def extents(self) -> Iterator[tuple[int, int]]: ...
    def is_steady(self) -> bool: ...


Batch = TypeVar("Batch", bound=Listed)


class FileSource(Protocol[Batch]):
    """A source, or a target that passes on what it gets."""

    def batches(self) -> Iterator[Batch | None]:
        """None: the next one is not there yet, and the call after this will wait for it."""

    def read_small(self, batch: Batch, index: int) -> bytes | None: ...
    def attempts(self, batch: Batch, index: int) -> Iterator[Readable]: ...
    def unreadable(self, batch: Batch, index: int, error: OSError) -> None: ...
    def refused(self, batch: Batch, index: int) -> None:
        """The file has a writer, which the receiver would not heed."""

    def last_notes(self) -> Notes: ...


class _EndedEarlyError(Exception):
    def __init__(self, done: Done) -> None:
        self.done = done


def send(files: FileSource[Batch], connection: Connection, options: messages.Options) -> Done:
    """Returns the receiver's last word. Raises LostError without one, and SyncError if the source fails."""
    connection.leads = True
    if options.bytes_per_second:
        connection.rate_limit = RateLimit(options.bytes_per_second)
    try:
        return _Sender(files, connection, options.dry_run).run()
    except _EndedEarlyError as early:
        return early.done
    except LostError:
        # A receiver that fails says why before it hangs up.
        connection.timeout = min(connection.timeout, 1.0)
        with contextlib.suppress(LostError):
            while not isinstance(message := connection.receive(), Done):
                pass
            return message
        raise


class _Answer(Generic[Kind]):
    """Its `message` is there once it has come."""

    message: Kind

    def __init__(self, kind: type[Kind]) -> None:
        self.kind, self.has_come = kind, False


# The sending of one file. It yields each answer that it must wait for, and other files go on meanwhile.
_Steps = Generator[_Answer[Any], None, None]


class _Waiting(NamedTuple):
    answer: _Answer[Any]
    steps: _Steps
    listing: int
    size: int


class _Sender(Generic[Batch]):
    def __init__(self, files: FileSource[Batch], connection: Connection, dry_run: bool) -> None:
        self._files: FileSource[Batch] = files
        self._dry_run = dry_run
        self._connection = connection
        self._progress = connection.progress
        self._buffer = new_buffer()
        self._small: list[SmallFile] = []
        self._begun = itertools.count()
        self._asked: collections.deque[_Answer[Any]] = collections.deque()
        self._unserved: collections.deque[tuple[int, Batch, _Answer[Wants]]] = collections.deque()
        self._unserved_weight = 0
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self._max_open = 1 if connection.is_local else messages.MAX_OPEN_FILES

    def run(self) -> Done:
        try:
            self._send_tree()
        finally:
            for file in self._waiting:
                file.steps.close()
        return self._await(self._ask(messages.Finish(self._files.last_notes()), Done))

    def _send_tree(self) -> None:
        weights: collections.deque[int] = collections.deque()
        listed = ahead = 0
        for batch in self._files.batches():
            if batch is None:
                self._finish_listings(listed)
                self._connection.flush()
                continue
            weights.append(batch.listing.weight)
            ahead += weights[-1]
            while ahead > WINDOW:
                ahead -= weights.popleft()
                self._finish_listings(listed + 1 - len(weights))
            self._unserved.append((listed, batch, self._list(batch.listing)))
            listed += 1
            # Files begin halfway, so that the questions about them too are answered before the window is full.
            self._unserved_weight += weights[-1]
            while self._unserved_weight > WINDOW // 2:
                self._serve(*self._unserved.popleft())
        self._finish_listings(listed)

    def _finish_listings(self, count: int) -> None:
        """Sends all that is wanted of the first `count`."""
        while self._unserved and self._unserved[0][0] < count:
            self._serve(*self._unserved.popleft())
        while any(file.listing < count for file in self._waiting):
            self._resume()

    def _list(self, listing: Listing) -> _Answer[Wants]:
        try:
            return self._ask(listing, Wants)
        except OverflowError:
            odd = (entry.name for entry in listing.entries if not -(1 << 63) <= entry.mtime_ns < 1 << 64)
            path = printable(folders.join(listing.folder, next(odd, b".")))
            raise SyncError(f"The mtime of {path} is not within the years 1678 to 2553. Set it with touch.") from None

    def _ask(self, question: Message, kind: type[Kind]) -> _Answer[Kind]:
        self._connection.post(question)
        self._asked.append(answer := _Answer(kind))
        return answer

    def _await(self, answer: _Answer[Kind]) -> Kind:
        while not answer.has_come:
            message = self._connection.receive()
            self._progress.queued = isinstance(message, messages.Queued)
            if isinstance(message, self._asked[0].kind):
                answered = self._asked.popleft()
                answered.message, answered.has_come = message, True
            elif isinstance(message, Done):
                raise _EndedEarlyError(message)
            elif not self._progress.queued:
                raise self._connection.violation(f"{type(message).__name__} out of turn")
        return answer.message

    def _serve(self, number: int, batch: Batch, answer: _Answer[Wants]) -> None:
        wants, entries, read_small = self._await(answer), batch.listing.entries, self._files.read_small
        self._unserved_weight -= batch.listing.weight
        done_bytes = sum([entry.size for entry in entries])
        if not wants.indexes:
            self._progress.done_bytes += done_bytes
            return
        if not 0 <= min(wants.indexes) <= max(wants.indexes) < len(entries):
            raise self._connection.violation("a request for a file that was not listed")
        ask, held = set(wants.ask), 0
        for index in wants.indexes:
            data, digest = None if self._dry_run else read_small(batch, index), wants.digests.get(index)
            if data is None:
                self._send_small(number)
                done_bytes -= (size := entries[index].size)
                steps = self._send_file(number, batch, index, index in ask, digest, wants.old_sizes.get(index))
                self._start(steps, number, size)
                continue
            if digest and digest == xxh3_128_digest(data):
                self._connection.post(messages.Same(index, number))
                continue
            self._small.append(SmallFile(index, data))
            held += len(data)
            if held >= _SMALL_FILES_BYTES:
                self._send_small(number)
                held = 0
        self._send_small(number)
        self._progress.done_bytes += done_bytes

    def _send_small(self, listing: int) -> None:
        if self._small:
            self._connection.post(messages.SmallFiles(self._small, listing))
            self._small = []

    def _start(self, steps: _Steps, listing: int, size: int) -> None:
        waiting = self._waiting
        while waiting and (len(waiting) == self._max_open or sum([file.size for file in waiting]) + size > _OPEN_BYTES):
            self._resume()
        self._step(steps, listing, size)

    def _resume(self) -> None:
        self._await(self._waiting[0].answer)
        self._step(*self._waiting.popleft()[1:])

    def _step(self, steps: _Steps, listing: int, size: int) -> None:
        for answer in steps:
            if not answer.has_come:
                self._waiting.append(_Waiting(answer, steps, listing, size))
                return
        self._progress.done_bytes += size

    def _send_file(
        self, listing: int, batch: Batch, index: int, ask: bool, digest: bytes | None, old_size: int | None
    ) -> _Steps:
        entry, connection = batch.listing.entries[index], self._connection
        for file in self._files.attempts(batch, index):
            number, alike = None, 0
            try:
                as_listed = file.begin.size == entry.size and not file.begin.has_writer
                if digest and as_listed and self._digest(file) == digest and file.is_steady():
                    connection.post(messages.Same(index, listing))
                    return
                if file.begin.has_writer and not file.is_log and messages.CHECKS_WRITERS not in connection.capabilities:
                    self._files.refused(batch, index)
                    break
                begin = msgspec.structs.replace(file.begin, ask=ask, listing=listing)
                if begin.has_writer and old_size is not None and old_size <= begin.size:
                    begin.start_digest = blocks.file_digest(file.fd, old_size, connection.check)
                number = next(self._begun)
                if ask and not self._dry_run:
                    basis, alike = self._ask(begin, messages.Basis), begin.size
                    # To hash one piece in vain costs less than a round trip to learn whether it is worth it.
                    if begin.size > PIECE_BYTES:
                        yield basis
                        alike = basis.message.length
                else:
                    connection.post(begin)
                if self._dry_run:
                    return
                yield from self._send_content(file, number, alike)
                steady = file.is_steady()
            except EOFError:
                steady = False
            except OSError as error:
                self._files.unreadable(batch, index, error)
                if number is not None:
                    connection.post(messages.End(False, number))
                break
            assert number is not None
            connection.post(messages.End(steady, number))
            if steady:
                return
            ask = True  # What has arrived is a basis for the next attempt.
        connection.post(messages.Omitted(index, listing))

    def _digest(self, file: Readable) -> bytes:
        for _ in file.extents():  # A relay's file may still be arriving.
            pass
        return blocks.file_digest(file.fd, file.begin.size, self._connection.check)

    def _send_content(self, file: Readable, number: int, alike: int) -> _Steps:
        """Sends hashes for the first `alike` bytes, and the rest outright. Raises EOFError if the file has shrunk."""
        size, position, counted = file.begin.size, 0, 0
        compared: collections.deque[_Answer[Missing]] = collections.deque()
        try:
            for start, end in file.extents():
                if start > position:
                    self._connection.post(messages.Hole(start, number))
                for offset in range(start, end, PIECE_BYTES):
                    data = self._read(file, offset, min(end - offset, PIECE_BYTES))
                    if offset < alike:
                        digests = blocks.block_digests(data, size, file.begin.seed)
                        compared.append(self._ask(messages.Compare(len(data), digests, number), Missing))
                    else:
                        self._connection.send(messages.Piece(offset, number), data)
                    self._progress.done_bytes += offset - counted
                    counted = offset
                    if len(compared) == _COMPARES_AHEAD or (compared and offset >= alike):
                        yield from self._send_missing(file, number, compared.popleft())
                position = end
            if size > position:
                self._connection.post(messages.Hole(size, number))
            for answer in compared:
                yield from self._send_missing(file, number, answer)
        finally:
            self._progress.done_bytes -= counted

    def _send_missing(self, file: Readable, number: int, answer: _Answer[Missing]) -> _Steps:
        yield answer
        for offset, length in answer.message.ranges:
            self._connection.send(messages.Piece(offset, number), self._read(file, offset, length))

    def _read(self, file: Readable, offset: int, length: int) -> memoryview:
        if offset + length > file.begin.size:
            raise self._connection.violation("a request for bytes past the end of a file")
        data = folders.read_into(file.fd, self._buffer[:length], offset)
        if len(data) < length:
            raise EOFError
        return data
