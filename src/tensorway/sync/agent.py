"""One session at the far end of a channel: as a source, as a target, or to remove a path."""

import contextlib
import fcntl
import functools
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from tensorway.errors import TensorwayError
from tensorway.sync import connections, messages, places, sender
from tensorway.sync.channel import Channel, PeerFailedError
from tensorway.sync.errors import LostError, SyncError
from tensorway.sync.locations import Kind, Location, parse_location
from tensorway.sync.messages import PIECE_BYTES, Beat, Done, Hop, Message, Open, Opened, Options
from tensorway.sync.source import Source


class Rights(NamedTuple):
    """What a session may touch, and what it may reach in turn."""

    allowed: places.Allowed
    reaches: tuple[Kind, ...]


CALLER = Rights(None, ("local", "ssh", "node"))
LOGGED_IN = Rights(None, ("ssh", "node"))


def serve(channel: Channel, rights: Rights) -> None:
    with channel:
        try:
            request = channel.expect(Open)
            channel.pace(request.options.timeout)
            if rights is LOGGED_IN:
                request.path = places.expand_home(request.path)
            if request.role == "source":
                _serve_source(channel, request, rights)
            elif request.role == "target":
                _serve_target(channel, request, rights)
            else:
                from tensorway.sync.removal import remove_path

                channel.say_last(messages.Removed(remove_path(request.path, rights.allowed, channel.check_alive)))
        except PeerFailedError:
            pass
        except (TensorwayError, OSError) as error:
            channel.say_last(messages.Failed(str(error)))


def serve_in_node(fd: int, allowed: list[bytes]) -> None:
    # A node never runs ssh: the command would be its client's, and the token gives no right to run one.
    serve(Channel(fd, fd, peer="The sender", timeout=Options().timeout), Rights(allowed, ("node",)))


def serve_standard_streams() -> None:
    read_fd, write_fd = os.dup(0), os.dup(1)
    os.dup2(2, 1)
    for fd in (read_fd, write_fd):
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
    serve(Channel(read_fd, write_fd, peer="The sender", timeout=Options().timeout), LOGGED_IN)


def start_session(location: Location, request: Open, *, interactive: bool) -> tuple[Channel, Message]:
    if location.kind == "ssh":
        return connections.ask_over_ssh(location, request, interactive=interactive)
    if location.kind == "node":
        return connections.ask(connections.to_node(location, request.options.timeout), request)
    channel = connections.to_thread(functools.partial(serve, rights=CALLER), request.options.timeout)
    return connections.ask(channel, request)


def reach(hop: Hop, options: Options, rights: Rights) -> Channel:
    """Opens a target for someone else, who has seen where its location leads."""
    location = parse_location(os.fsdecode(hop.location))
    if location.kind not in rights.reaches:
        raise SyncError(f"{location} cannot be reached from here.")
    channel, answer = start_session(location, Open("target", location.path, options), interactive=False)
    if not isinstance(answer, Opened) or (answer.place.host, answer.place.path) != (hop.host, hop.path):
        channel.close()
        raise SyncError(f"From here, {location} is another place.")
    return channel


@contextlib.contextmanager
def measuring(source: Source, meter: Beat, options: Options) -> Iterator[None]:
    """Finds the source's size for a progress bar, while the sync is already under way."""

    def measure() -> None:
        meter.total_bytes = source.total_bytes(stop)

    stop = threading.Event()
    meter.done_bytes = 0
    if options.progress:
        threading.Thread(target=measure, name="tensorway-sync-size", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _serve_source(channel: Channel, request: Open, rights: Rights) -> None:
    options = request.options
    with Source(request.path, options, rights.allowed) as source:
        channel.send(Opened(source.place, source.is_file))
        channel.pace(options.timeout, progress=options.progress)
        while (order := channel.expect(messages.Send)).route:
            source.targets = order.targets
            try:
                onward = reach(order.route[0], options, rights)
            except (TensorwayError, OSError):
                channel.send(Done([], messages.Notes()))
                continue
            with onward, measuring(source, channel.meter, options):
                # If the caller is interrupted, so is the sync.
                onward.meter, onward.witness = channel.meter, channel
                try:
                    onward.send(messages.Receive(order.route[1:], relayed=False))
                    done = sender.send(source, onward, dry_run=options.dry_run)
                except (LostError, PeerFailedError) as error:
                    done = Done([messages.Outcome(error=str(error))], source.notes)
            channel.say_last(done)
            return
        source.targets = order.targets
        with measuring(source, channel.meter, options):
            sender.send(source, channel, dry_run=options.dry_run)


def _serve_target(channel: Channel, request: Open, rights: Rights) -> None:
    from tensorway.sync.receiver import receive
    from tensorway.sync.target import Target

    options = request.options
    target = Target(request.path, options, rights.allowed)
    channel.send(Opened(target.place))
    order = channel.expect(messages.Receive)
    channel.say_last(receive(target, channel, options, order, functools.partial(reach, options=options, rights=rights)))
