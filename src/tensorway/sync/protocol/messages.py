"""What the ends of a sync say to each other. Nothing here touches a socket or a file.

A session starts with Open, which Opened, Removed or Failed answers. A source is then told to Send, and a target to
Receive. From there the sender leads. Answers come in the order of their questions, and it does not wait for them: its
listings run up to WINDOW ahead of their files, and the messages of up to MAX_OPEN_FILES files mingle.

    Listing                              <- Wants
      for each wanted file:
      SmallFiles | Same | Omitted
      Begin                              <- Basis, if Begin asks
        Piece | Hole | Compare           <- Missing, which later Pieces fill
      End
    Finish                               <- Done, which a failing receiver sends at once

A `listing` counts Listings from zero, an `index` counts the entries of one, and a `file` counts Begins.

Releases stay compatible by adding fields at the end of a message, with defaults: an older end ignores them. Where that
would be unsafe, the end that needs the other's help first looks for a capability in Opened or Send.
"""

import functools
import operator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tensorway.sync.fs.buffers import PIECE_BYTES
from tensorway.sync.fs.places import Place

VERSION = 1  # of the framing

CHECKS_WRITERS = "checks-writers"  # a target heeds Begin.has_writer
GUARDS_HOME = "guards-home"  # a target refuses to delete from a home folder
LIMITS_RATE = "limits-rate"  # a source heeds Options.bytes_per_second
CAPABILITIES = [CHECKS_WRITERS, GUARDS_HOME, LIMITS_RATE]

WINDOW = 8192  # in the weights of listings
MAX_OPEN_FILES = 64
MAX_ENTRIES = 512
MAX_STREAMS = 32
TICKET_BYTES = 16
SMALL_BYTES = 64 << 10
MIN_RATE = 1024  # bytes a second
MAX_NAMED = 1000  # names in any list of a report
POINTER = b"latest"  # starts the name of a small file that names the newest checkpoint

Size = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Mode = Annotated[int, Meta(ge=0, le=0o177777)]


class Options(Struct, kw_only=True):
    exclude: list[bytes] = []
    delete: bool = False
    atomic: bool = False
    checksum: bool = False
    max_bytes: Size | None = None
    dry_run: bool = False
    fsync: bool = True
    ssh: list[bytes] = []
    remote_command: bytes = b"tensorway"
    timeout: Annotated[float, Meta(gt=0)] = 30.0
    progress: bool = False
    bytes_per_second: Annotated[int, Meta(ge=MIN_RATE)] | None = None
    streams: Annotated[int, Meta(ge=1, le=MAX_STREAMS)] | None = None
    opens_files: bool = False  # in a dry run: to find those that have a writer, or cannot be read


class Hop(Struct):
    location: bytes
    # An address may mean another machine to a relay, so it checks these.
    host: bytes
    path: bytes


class Entry(Struct, array_like=True, gc=False):
    """A regular file or a link. With any other mode, something that was left out, but whose name is taken."""

    name: Annotated[bytes, Meta(max_length=1024)]
    mode: Mode
    size: Size
    mtime_ns: int
    link: Annotated[bytes, Meta(max_length=4096)] = b""


class SmallFile(Struct, array_like=True, gc=False):
    index: int
    data: Annotated[bytes, Meta(max_length=SMALL_BYTES)]


class Outcome(Struct):
    """How one target fared."""

    error: str = ""
    # False if its relay lacked something, or it was busy. It then needs another round.
    complete: bool = True
    files: int = 0
    files_sent: int = 0
    bytes_sent: int = 0
    bytes_reused: int = 0
    files_deleted: int = 0
    would_send: list[bytes] = []
    would_delete: list[bytes] = []


class Notes(Struct):
    """What the source could not send, or sent with a reservation."""

    vanished: list[bytes] = []
    skipped: list[bytes] = []
    problem: str = ""
    followed: list[bytes] = []
    open_for_writing: list[bytes] = []
    unfinished: list[bytes] = []  # those of them that are no logs, as far as --delete needs to know


class Message(Struct, tag=True, array_like=True):
    pass


class Heartbeat(Message, tag="Beat"):
    """Shows that this end is alive. From a sender, it also tells how far the sync has come."""

    done_bytes: int = 0
    total_bytes: int | None = None
    queued: bool = False


class Open(Message):
    role: Literal["source", "target", "remove"]
    path: bytes
    options: Options


class Opened(Message):
    place: Place
    is_file: bool = False
    capabilities: list[str] = []
    ticket: bytes = b""  # with which more streams can join this session


class Removed(Message):
    found: bool


class Failed(Message):
    reason: str


class Send(Message):
    targets: list[Place]  # which the source's links must stay out of
    route: list[Hop]  # if there is one, the source reaches the targets itself, and answers with Done
    capabilities: list[str] = []  # otherwise, those of the target at the far end of this connection


class Receive(Message):
    route: list[Hop]  # those to relay to
    relayed: bool


class Queued(Message):
    """The target waits for another sync to end."""


class Listing(Message):
    """A folder, and some of what is in it. Parents come first, and a folder's listings follow one another."""

    folder: Annotated[bytes, Meta(max_length=64 << 10)]
    mode: Mode
    mtime_ns: int | None
    entries: Annotated[list[Entry], Meta(max_length=MAX_ENTRIES)]

    @property
    def weight(self) -> int:
        return len(self.entries) + 4


class Wants(Message):
    indexes: list[int] = []
    ask: list[int] = []  # those for which the target may hold a basis
    digests: dict[int, bytes] = {}  # those that are wanted only if their content is not this
    old_sizes: dict[int, Size] = {}  # in a dry run, of the files that would be replaced


class SmallFiles(Message):
    """Files that are just as they were listed."""

    files: list[SmallFile]
    listing: int = 0


class Same(Message):
    index: int
    listing: int = 0


class Omitted(Message):
    index: int
    listing: int = 0


class Begin(Message):
    index: int
    mode: Mode
    size: Size
    mtime_ns: int
    seed: Size
    samples: Annotated[list[bytes], Meta(max_length=64)]
    ask: bool = False
    listing: int = 0
    has_writer: bool = False  # it may be half written, so it may replace a copy only by adding to its end
    start_digest: bytes = b""  # in a dry run, if it has a writer: of as many bytes as its entry in Wants.old_sizes


class Basis(Message):
    length: Size  # up to here, comparing is worth it


class Piece(Message):
    """Its bytes are the frame's payload."""

    offset: Size
    file: int = 0


class Hole(Message):
    end: Size
    file: int = 0


class Compare(Message):
    length: Annotated[int, Meta(gt=0, le=PIECE_BYTES)]
    digests: list[bytes]
    file: int = 0


class Missing(Message):
    ranges: list[tuple[Size, Annotated[int, Meta(gt=0, le=PIECE_BYTES)]]]


class End(Message):
    steady: bool  # False: the file changed meanwhile, and will begin again or be omitted
    file: int = 0


class Finish(Message):
    notes: Notes


class Done(Message):
    outcomes: list[Outcome]  # this target's, then those of its route, as far as the relays came
    notes: Notes
    wire_bytes: int = 0


AnyMessage = functools.reduce(operator.or_, Message.__subclasses__())
