"""One session at the far end of a connection: as a source, as a target, or to remove a path."""

import contextlib
import fcntl
import functools
import os
import socket
import threading
from collections.abc import Iterator
from typing import NamedTuple

from tensorway.errors import TensorwayError
from tensorway.sync import transports
from tensorway.sync.errors import LostError, SyncError
from tensorway.sync.fs import excludes, places
from tensorway.sync.fs.buffers import PIECE_BYTES
from tensorway.sync.locations import Kind, Location, parse_location
from tensorway.sync.protocol import messages, streams
from tensorway.sync.protocol.connection import MAGIC, Connection, PeerFailedError
from tensorway.sync.protocol.messages import Done, Heartbeat, Hop, Message, Open, Opened, Options
from tensorway.sync.send import sender
from tensorway.sync.send.source import Source


class Permissions(NamedTuple):
    """What a session may touch, and what it may reach in turn."""

    allowed: places.Allowed
    reaches: tuple[Kind, ...]
    hidden: excludes.Matcher | None = None  # what a source is not to show


CALLER = Permissions(None, ("local", "ssh", "node"))
LOGGED_IN = Permissions(None, ("ssh", "node"))

_NO_REQUEST = (
    "Tensorway started on that host, but got no request: something read its input first. "
    "Keep login scripts there from reading it, and leave -n out of --ssh."
)


def serve(connection: Connection, permissions: Permissions) -> None:
    with connection:
        try:
            request = connection.expect(Open)
            connection.set_timeout(request.options.timeout)
            if permissions is LOGGED_IN:
                request.path = places.expand_home(request.path)
            if request.role == "source":
                _serve_source(connection, request, permissions)
            elif request.role == "target":
                _serve_target(connection, request, permissions)
            else:
                from tensorway.sync.receive.removal import remove_path

                connection.send_last(
                    messages.Removed(remove_path(request.path, permissions.allowed, connection.check_alive))
                )
        except PeerFailedError:
            pass
        except (TensorwayError, OSError) as error:
            connection.send_last(messages.Failed(str(error)))


def serve_in_node(sock: socket.socket, allowed: list[bytes]) -> list[socket.socket]:
    """Returns the sockets that the session used, still open. For a stream of another session there are none."""
    if streams.hand_over(sock, timeout := Options().timeout):
        return []
    fd = os.dup(sock.fileno())
    connection = Connection(fd, fd, peer="The sender", timeout=timeout)
    connection.streams = streams.AcceptedStreams()
    # A node never runs ssh: the command would be its client's, and the token gives no right to run one.
    serve(connection, Permissions(allowed, ("node",)))
    return [sock, *connection.streams.sockets.values()]


def serve_standard_streams() -> None:
    read_fd, write_fd = os.dup(0), os.dup(1)
    os.dup2(2, 1)
    for fd in (read_fd, write_fd):
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
    with Connection(read_fd, write_fd, peer="The sender", timeout=Options().timeout) as connection:
        try:
            # From here on, the caller knows that the login has worked.
            connection.send(Heartbeat())
            # If the request were taken for a banner, both ends would send heartbeats and wait for hours.
            connection.greet(len(MAGIC))
        except SyncError:
            connection.send_last(messages.Failed(_NO_REQUEST))
        else:
            serve(connection, LOGGED_IN)


def start_session(location: Location, request: Open, *, interactive: bool) -> tuple[Connection, Message]:
    if location.kind == "ssh":
        return transports.ask_over_ssh(location, request, interactive=interactive)
    if location.kind == "node":
        return transports.ask_node(location, request)
    connection = transports.to_thread(functools.partial(serve, permissions=CALLER), request.options.timeout)
    return transports.ask(connection, request)


def reach(hop: Hop, options: Options, permissions: Permissions) -> Connection:
    """Opens a target for someone else, who has seen where its location leads."""
    location = parse_location(os.fsdecode(hop.location))
    if location.kind not in permissions.reaches:
        raise SyncError(f"{location} cannot be reached from here.")
    connection, answer = start_session(location, Open("target", location.path, options), interactive=False)
    if not isinstance(answer, Opened) or (answer.place.host, answer.place.path) != (hop.host, hop.path):
        connection.close()
        raise SyncError(f"From here, {location} is another place.")
    return connection


@contextlib.contextmanager
def measuring(source: Source, progress: Heartbeat, options: Options) -> Iterator[None]:
    """Finds the source's size for a progress bar, while the sync is already under way."""

    def measure() -> None:
        progress.total_bytes = source.total_bytes(stop)

    stop = threading.Event()
    progress.done_bytes = 0
    if options.progress:
        threading.Thread(target=measure, name="tensorway-sync-size", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _serve_source(connection: Connection, request: Open, permissions: Permissions) -> None:
    options = request.options
    with Source(request.path, options, permissions.allowed, permissions.hidden) as source:
        connection.send(Opened(source.place, source.is_file, messages.CAPABILITIES, connection.streams.ticket))
        connection.set_timeout(options.timeout, progress=options.progress)
        while (order := connection.expect(messages.Send)).route:
            source.targets = order.targets
            try:
                onward = reach(order.route[0], options, permissions)
            except (TensorwayError, OSError):
                connection.send(Done([], messages.Notes()))
                continue
            with onward, measuring(source, connection.progress, options):
                # If the caller is interrupted, so is the sync.
                onward.progress, onward.requester = connection.progress, connection
                try:
                    onward.send(messages.Receive(order.route[1:], relayed=False))
                    done = sender.send(source, onward, options)
                except (LostError, PeerFailedError) as error:
                    done = Done([messages.Outcome(error=str(error))], source.notes)
            connection.send_last(done)
            return
        source.targets, connection.capabilities = order.targets, order.capabilities
        with measuring(source, connection.progress, options):
            sender.send(source, connection, options)


def _serve_target(connection: Connection, request: Open, permissions: Permissions) -> None:
    from tensorway.sync.receive.receiver import receive
    from tensorway.sync.receive.target import Target

    options = request.options
    target = Target(request.path, options, permissions.allowed)
    connection.send(Opened(target.place, capabilities=messages.CAPABILITIES, ticket=connection.streams.ticket))
    order = connection.expect(messages.Receive)
    connection.send_last(
        receive(target, connection, options, order, functools.partial(reach, options=options, permissions=permissions))
    )
