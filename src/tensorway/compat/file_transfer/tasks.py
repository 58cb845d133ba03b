"""What runs on the nodes. The target's task pulls from the source's actor, whose calls carry the engine's bytes.

Ray finds these functions by name in each node's own Tensorway, so their arguments stay as in the first release.
"""

import contextlib
import fnmatch
import functools
import io
import itertools
import logging
import os
import select
import socket
import stat
import tarfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import ray

from tensorway.sync import agent, coordinator, transports
from tensorway.sync.errors import SamePlaceError, SyncError, printable
from tensorway.sync.fs.excludes import Matcher
from tensorway.sync.fs.folders import WORK_NAME, join
from tensorway.sync.locations import parse_location
from tensorway.sync.options import make_options
from tensorway.sync.protocol.connection import Connection
from tensorway.sync.protocol.messages import Message, Open, Options
from tensorway.sync.receive.removal import remove_path
from tensorway.sync.send.source import Source
from tensorway.units import KIB, MIB

Stats = dict[str, tuple[float, int]]

_MIN_PIECE_BYTES = 64 * KIB
_MAX_PIECE_BYTES = 8 * MIB
_GATHER_MILLISECONDS = 2
_MAX_NAMED = 10

# The engine's remedies name the command's flags, which a caller of these functions cannot pass.
_REWORDED = {
    "use 'tensorway rm'": "use delete_on_node",
    "--delete replaces it": "Remove it with delete_on_node",
    "--delete would": "the sync would",
    " --exclude ": " exclude ",
}

log = logging.getLogger(__name__)


class _PullOptions(Options, kw_only=True):
    """A source of the first release takes its patterns from here, and not from its actor."""

    file_globs: list[bytes]


class PackActor:
    def __init__(self, source: str, globs: list[bytes], piece_bytes: int, stats: list[Any]) -> None:
        """`stats` holds a reference or None. In a list it is not fetched, as only get_full_data needs it."""
        self._source, self._globs, self._stats = source, globs, stats[0]
        self._piece_bytes = min(max(piece_bytes, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
        self._sessions: dict[int, socket.socket] = {}
        self._numbers = itertools.count()

    def open(self) -> int:
        number = next(self._numbers)
        self._sessions[number], far = socket.socketpair()
        fd = far.detach()
        connection = Connection(fd, fd, peer="The target's task", timeout=Options().timeout)
        permissions = agent.Permissions(None, (), _matcher(self._globs, folders_too=False))
        threading.Thread(target=agent.serve, args=(connection, permissions), daemon=True).start()
        return number

    def read(self, session: int) -> bytes:
        """Empty at the end. A call costs about a millisecond, so it gathers what is about to come."""
        pieces, room = [], self._piece_bytes
        with contextlib.suppress(OSError, KeyError):
            sock, poller = self._sessions[session], select.poll()
            poller.register(sock, select.POLLIN)
            while piece := sock.recv(min(room, MIB)):
                pieces.append(piece)
                room -= len(piece)
                if not room or not poller.poll(_GATHER_MILLISECONDS):
                    break
        return b"".join(pieces)

    def write(self, session: int, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The reader finds the end.
            self._sessions[session].sendall(data, socket.MSG_NOSIGNAL)

    def close(self, session: int) -> None:
        self._sessions.pop(session).shutdown(socket.SHUT_RDWR)

    def get_full_data(self) -> bytes:
        """A tar of every folder, and of the files that differ from the target's stats. It is held in memory."""
        stats: Stats = {} if self._stats is None else ray.get(self._stats)
        stream = io.BytesIO()
        with tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT) as tar:
            tar.add(Path(self._source).resolve(), arcname="", recursive=False)
            for key, found in _walk(self._source):
                if found and (stats.get(key) == found or _matches(key, self._globs)):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    tar.add(Path(self._source, key), arcname=key, recursive=False)
        return stream.getvalue()


def pull(
    actor: Any, source: str, target: str, globs: list[bytes], force_all: bool, max_bytes: int | None, _stats: object
) -> None:
    # Comparing contents leaves what sending everything would. As in Ray, a limit of 0 is none.
    options = make_options(checksum=force_all, max_size=int(max_bytes) if max_bytes else None)
    options = _PullOptions(**msgspec.structs.asdict(options), file_globs=globs)
    _run(source, target, options, functools.partial(_connect, actor))


def replace(source: str, target: str, globs: list[bytes]) -> None:
    def connect(request: Open) -> tuple[Connection, Message]:
        serve = functools.partial(agent.serve, permissions=agent.Permissions(None, (), hidden))
        return transports.ask(transports.to_thread(serve, request.options.timeout), request)

    with contextlib.suppress(OSError):
        if source and target and Path(source).is_dir() and Path(source).samefile(target):
            return
    hidden = _matcher(globs, folders_too=True)
    _run(source, target, make_options(checksum=True, delete=_needs_delete(source, target, hidden)), connect)


def delete(path: str) -> bool:
    return remove_path(os.fsencode(path), None)


def list_stats(path: str) -> Stats:
    return {key: found for key, found in _walk(path) if found}


def _matches(key: str, globs: list[bytes]) -> bool:
    return any(fnmatch.fnmatch(key, os.fsdecode(glob)) for glob in globs)


def _matcher(globs: list[bytes], *, folders_too: bool) -> Matcher | None:
    def matches(path: bytes, is_folder: bool) -> bool:
        return (folders_too or not is_folder) and _matches(os.fsdecode(path if b"/" in path else b"./" + path), globs)

    return matches if globs else None


def _needs_delete(source: str, target: str, hidden: Matcher | None) -> bool:
    """The engine deletes only for a folder that has a file. Any other source is no danger if nothing is to go."""
    paths: set[bytes] = set()
    with Source(os.fsencode(source), Options(), None, hidden) as tree:
        for listing in (batch.listing for batch in tree.batches()):
            # Whatever the target holds now, since another sync may fill it before this one has its turn.
            if not tree.is_file and any(stat.S_ISREG(entry.mode) for entry in listing.entries):
                return True
            paths.update([listing.folder], (join(listing.folder, entry.name) for entry in listing.entries))
    return any(os.fsencode(key.removeprefix("./")) not in paths for key, _ in _walk(target))


def _run(source: str, target: str, options: Options, start: coordinator.Start) -> None:
    origin, goal = (parse_location(path if not path else Path(path)) for path in (source, target))
    try:
        report = coordinator.check(coordinator.run(origin, [goal], options, start_source=start))
    except SamePlaceError:
        return  # On a shared file system two nodes see one folder, which then needs nothing.
    except SyncError as error:
        for theirs, ours in _REWORDED.items():
            error.args = (str(error).replace(theirs, ours),)
        raise
    # The caller gets no report, but Ray shows it what a task logs.
    for names, problem in (
        (report["open_for_writing"], "are open for writing, and may not be complete"),
        (report["skipped"], "were skipped, since they are no files or folders, and lead to none"),
    ):
        if names:
            shown = ", ".join(map(printable, names[:_MAX_NAMED])) + ", and more" * (len(names) > _MAX_NAMED)
            log.warning("In %s, these %s: %s", origin, problem, shown)


def _walk(top: str) -> Iterator[tuple[str, tuple[float, int] | None]]:
    """Each key as Ray spells it, with a file's mtime and size, or None for a folder."""
    work = os.fsdecode(WORK_NAME)
    for folder, folders, files in os.walk(top):
        prefix = os.path.relpath(folder, top)
        folders[:] = [name for name in folders if not name.startswith(work)]
        yield from ((f"{prefix}/{name}", None) for name in folders)
        for name in files:
            with contextlib.suppress(FileNotFoundError):
                status = Path(folder, name).lstat()
                yield f"{prefix}/{name}", (status.st_mtime, status.st_size)


def _connect(actor: Any, request: Open) -> tuple[Connection, Message]:
    def download() -> None:
        with contextlib.suppress(OSError, ray.exceptions.RayError):
            coming = actor.read.remote(session)
            while data := ray.get(coming):
                coming = actor.read.remote(session)
                far.sendall(data, socket.MSG_NOSIGNAL)
        with contextlib.suppress(OSError):
            far.shutdown(socket.SHUT_WR)

    def upload() -> None:
        with contextlib.suppress(OSError, ray.exceptions.RayError):
            while data := far.recv(MIB):
                ray.get(actor.write.remote(session, data))
        actor.close.remote(session)

    def hang_up() -> None:
        for thread in threads:
            thread.join(connection.timeout)
        far.close()

    session = ray.get(actor.open.remote())
    near, far = socket.socketpair()
    fd = near.detach()
    connection = Connection(fd, fd, peer="The source's node", timeout=request.options.timeout)
    connection.on_close = hang_up
    threads = [threading.Thread(target=pump, daemon=True) for pump in (download, upload)]
    for thread in threads:
        thread.start()
    return transports.ask(connection, request)
