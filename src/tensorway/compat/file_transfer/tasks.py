"""What runs on the nodes. The target's task pulls from the source's actor, whose calls carry the engine's bytes."""

import contextlib
import fnmatch
import functools
import io
import itertools
import os
import select
import socket
import tarfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from tensorway.sync import agent, coordinator, transports
from tensorway.sync.errors import SamePlaceError
from tensorway.sync.fs.excludes import Matcher
from tensorway.sync.fs.folders import WORK_NAME
from tensorway.sync.locations import parse_location
from tensorway.sync.options import make_options
from tensorway.sync.protocol.connection import Connection
from tensorway.sync.protocol.messages import Message, Open, Options
from tensorway.sync.receive.removal import remove_path
from tensorway.units import KIB, MIB

Stats = dict[str, tuple[float, int]]

_MIN_PIECE_BYTES = 64 * KIB
_MAX_PIECE_BYTES = 8 * MIB
_GATHER_MILLISECONDS = 2


class PackActor:
    def __init__(self, source: str, globs: list[str], piece_bytes: int, stats: list[Any]) -> None:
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
            for key, stat in _walk(self._source):
                if stat and (stats.get(key) == stat or any(fnmatch.fnmatch(key, glob) for glob in self._globs)):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    tar.add(Path(self._source, key), arcname=key, recursive=False)
        return stream.getvalue()


def pull(actor: Any, source: str, target: str, force_all: bool, max_bytes: int | None, _stats: object) -> None:
    # Comparing contents leaves what sending everything would. As in Ray, a limit of 0 is none.
    options = make_options(checksum=force_all, max_size=int(max_bytes) if max_bytes else None)
    _run(source, target, options, functools.partial(_connect, actor))


def replace(source: str, target: str, globs: list[str]) -> None:
    def connect(request: Open) -> tuple[Connection, Message]:
        serve = functools.partial(
            agent.serve, permissions=agent.Permissions(None, (), _matcher(globs, folders_too=True))
        )
        return transports.ask(transports.to_thread(serve, request.options.timeout), request)

    # With nothing to delete, an empty source is no danger.
    _run(source, target, make_options(checksum=True, delete=any(_walk(target))), connect)


def delete(path: str) -> bool:
    return remove_path(os.fsencode(path), None)


def list_stats(path: str) -> Stats:
    return {key: stat for key, stat in _walk(path) if stat}


def _matcher(globs: list[str], *, folders_too: bool) -> Matcher | None:
    def matches(path: bytes, is_folder: bool) -> bool:
        key = os.fsdecode(path if b"/" in path else b"./" + path)
        return (folders_too or not is_folder) and any(fnmatch.fnmatch(key, glob) for glob in globs)

    return matches if globs else None


def _run(source: str, target: str, options: Options, start: coordinator.Start) -> None:
    origin, goal = (parse_location(path if not path else Path(path)) for path in (source, target))
    # On a shared file system two nodes see one folder, which then needs nothing.
    with contextlib.suppress(SamePlaceError):
        coordinator.check(coordinator.run(origin, [goal], options, start_source=start))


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
