"""The sending end: lists the tree, and sends what the receiver wants of it."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

import msgspec

from tensorway.sync import blocks, folders, messages
from tensorway.sync.channel import Channel, Kind
from tensorway.sync.errors import LostError, SyncError, printable
from tensorway.sync.messages import PIECE_BYTES, WINDOW, Begin, Done, Listing, Notes, SmallFile, Wants

_SMALL_FILES_BYTES = 256 << 10
_COMPARES_AHEAD = 32
_ENTRIES_AHEAD = 4096


class Listed(Protocol):
    @property
    def listing(self) -> Listing: ...


class Readable(Protocol):
    fd: int
    begin: Begin

    def extents(self) -> Iterator[tuple[int, int]]: ...
    def is_steady(self) -> bool: ...


Batch = TypeVar("Batch", bound=Listed)


class Supply(Protocol[Batch]):
    """A source, or a target that passes on what it gets."""

    def batches(self) -> Iterator[Batch | None]:
        """None: the next one is not there yet, and the call after this will wait for it."""

    def read_small(self, batch: Batch, index: int) -> bytes | None: ...
    def attempts(self, batch: Batch, index: int) -> Iterator[Readable]: ...
    def unreadable(self, batch: Batch, index: int, error: OSError) -> None: ...
    def last_notes(self) -> Notes: ...


class _EndedEarlyError(Exception):
    def __init__(self, done: Done) -> None:
        self.done = done


def send(supply: Supply[Batch], channel: Channel, *, dry_run: bool = False) -> Done:
    """Returns the receiver's last word. Raises LostError without one, and SyncError if the source fails."""
    channel.leads = True
    try:
        return _Sender(supply, channel, dry_run).run()
    except _EndedEarlyError as early:
        return early.done
    except LostError:
        # A receiver that fails says why before it hangs up.
        channel.timeout = min(channel.timeout, 1.0)
        with contextlib.suppress(LostError):
            while not isinstance(message := channel.receive(), Done):
                pass
            return message
        raise


class _Sender(Generic[Batch]):
    def __init__(self, supply: Supply[Batch], channel: Channel, dry_run: bool) -> None:
        self._supply: Supply[Batch] = supply
        self._dry_run = dry_run
        self._channel = channel
        self._meter = channel.meter
        self._wants: collections.deque[Wants] = collections.deque()
        self._buffer = memoryview(bytearray(PIECE_BYTES))
        self._small: list[SmallFile] = []
        self._stale = 0

    def run(self) -> Done:
        listed: collections.deque[Batch] = collections.deque()
        for batch in self._supply.batches():
            if batch is not None:
                self._list(batch.listing)
                listed.append(batch)
            while listed and (batch is None or len(listed) == WINDOW or self._is_far_ahead(listed)):
                self._serve(listed.popleft())
        while listed:
            self._serve(listed.popleft())
        self._channel.send(messages.Finish(self._supply.last_notes()))
        return self._await(Done)

    def _list(self, listing: Listing) -> None:
        try:
            self._channel.send(listing)
        except OverflowError:
            odd = (entry.name for entry in listing.entries if not -(1 << 63) <= entry.mtime_ns < 1 << 64)
            path = printable(folders.join(listing.folder, next(odd, b".")))
            raise SyncError(f"The mtime of {path} is not within the years 1678 to 2553. Set it with touch.") from None

    @staticmethod
    def _is_far_ahead(listed: collections.deque[Batch]) -> bool:
        return sum(len(batch.listing.entries) for batch in listed) > _ENTRIES_AHEAD

    def _await(self, kind: type[Kind]) -> Kind:
        while not isinstance(message := self._channel.receive(), kind) or self._is_stale(message):
            if isinstance(message, Done):
                raise _EndedEarlyError(message)
            if self._is_stale(message):
                self._stale -= 1
            elif isinstance(message, messages.Queued):
                self._meter.queued = True
            elif isinstance(message, Wants) and len(self._wants) < WINDOW:
                self._wants.append(message)
            else:
                raise self._channel.violation(f"{type(message).__name__} out of turn")
        self._meter.queued = False
        return message

    def _is_stale(self, message: messages.Message) -> bool:
        return self._stale > 0 and isinstance(message, messages.Missing)

    def _serve(self, batch: Batch) -> None:
        wants = self._wants.popleft() if self._wants else self._await(Wants)
        entries, read_small = batch.listing.entries, self._supply.read_small
        if wants.indexes and not 0 <= min(wants.indexes) <= max(wants.indexes) < len(entries):
            raise self._channel.violation("a request for a file that was not listed")
        done_bytes = self._meter.done_bytes + sum([entry.size for entry in entries])
        ask, held = set(wants.ask), 0
        for index in wants.indexes:
            data = None if index in wants.digests else read_small(batch, index)
            if data is None:
                self._send_small()
                self._send_file(batch, index, index in ask, wants.digests.get(index))
                continue
            self._small.append(SmallFile(index, data))
            held += len(data)
            if held >= _SMALL_FILES_BYTES:
                self._send_small()
                held = 0
        self._send_small()
        self._meter.done_bytes = done_bytes

    def _send_small(self) -> None:
        if self._small:
            self._channel.send(messages.SmallFiles(self._small))
            self._small = []

    def _send_file(self, batch: Batch, index: int, ask: bool, digest: bytes | None) -> None:
        entry = batch.listing.entries[index]
        for file in self._supply.attempts(batch, index):
            size, begun = file.begin.size, False
            try:
                if digest and size == entry.size and self._digest(file) == digest and file.is_steady():
                    self._channel.send(messages.Same(index))
                    return
                self._channel.send(msgspec.structs.replace(file.begin, ask=ask))
                if self._dry_run:
                    return
                begun = True
                steady = self._send_content(file, self._await(messages.Basis).length if ask else 0)
            except OSError as error:
                self._supply.unreadable(batch, index, error)
                if begun:
                    self._channel.send(messages.End(steady=False))
                break
            self._channel.send(messages.End(steady))
            if steady:
                return
            ask = True  # What has arrived is a basis for the next attempt.
        self._channel.send(messages.Omitted(index))

    def _digest(self, file: Readable) -> bytes:
        for _ in file.extents():  # A relay's file may still be arriving.
            pass
        return blocks.file_digest(file.fd, file.begin.size, self._channel.check)

    def _send_content(self, file: Readable, alike: int) -> bool:
        """Sends hashes for the first `alike` bytes, and the rest outright. False if the file changed meanwhile."""
        size, before = file.begin.size, self._meter.done_bytes
        position, unanswered, whole = 0, 0, True
        try:
            for start, end in file.extents():
                if start > position:
                    self._channel.send(messages.Hole(start))
                for offset in range(start, end, PIECE_BYTES):
                    data = self._read(file, offset, min(end - offset, PIECE_BYTES))
                    if offset < alike:
                        digests = blocks.block_digests(data, size, file.begin.seed)
                        self._channel.send(messages.Compare(len(data), digests))
                        unanswered += 1
                    else:
                        self._channel.send(messages.Piece(offset), data)
                    self._meter.done_bytes = before + offset
                    if unanswered == _COMPARES_AHEAD or (unanswered and offset >= alike):
                        unanswered -= 1
                        self._send_missing(file)
                position = end
            if size > position:
                self._channel.send(messages.Hole(size))
            while unanswered:
                unanswered -= 1
                self._send_missing(file)
        except EOFError:
            whole = False
        finally:
            self._meter.done_bytes = before
            # After a failure the answers still come, and would be taken for those of the next file.
            self._stale += unanswered
        if whole and file.is_steady():
            self._meter.done_bytes += size
            return True
        return False

    def _send_missing(self, file: Readable) -> None:
        for offset, length in self._await(messages.Missing).ranges:
            self._channel.send(messages.Piece(offset), self._read(file, offset, length))

    def _read(self, file: Readable, offset: int, length: int) -> memoryview:
        if offset + length > file.begin.size:
            raise self._channel.violation("a request for bytes past the end of a file")
        data = folders.read_into(file.fd, self._buffer[:length], offset)
        if len(data) < length:
            raise EOFError
        return data
