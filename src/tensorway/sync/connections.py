"""Reaches a location: a thread for a local path, a node, or a command over ssh."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

import msgspec

from tensorway import memfd
from tensorway.errors import UnavailableError
from tensorway.net import dial
from tensorway.net.address import parse_address
from tensorway.sync.channel import Channel
from tensorway.sync.errors import LostError, SyncError, printable
from tensorway.sync.locations import Location
from tensorway.sync.messages import Message, Open, Options

NODE_GREETING = msgspec.msgpack.encode({"service": "sync"})

_DIAL_SECONDS = 10.0
_TYPING_SECONDS = 120.0
_EXIT_SECONDS = 2.0
_SHELL_CANNOT_RUN = (126, 127)
_SSH_FAILED = 255


def ask(channel: Channel, request: Open) -> tuple[Channel, Message]:
    try:
        channel.send(request)
        return channel, channel.receive()
    except BaseException:
        channel.close()
        raise


def to_thread(serve: Callable[[Channel], None], timeout: float) -> Channel:
    near, far = (end.detach() for end in socket.socketpair())
    channel = Channel(near, near, peer="The other end", timeout=timeout)
    far_channel = Channel(far, far, peer="The other end", timeout=timeout)
    thread = threading.Thread(target=serve, args=(far_channel,), name="tensorway-sync", daemon=True)
    thread.start()
    channel.on_close, channel.is_local = thread.join, True
    return channel


def to_node(location: Location, timeout: float) -> Channel:
    peer, deadline = f"The node at {location.host}", time.monotonic() + min(timeout, _DIAL_SECONDS)
    try:
        *others, last = dial.resolve(parse_address(location.host), deadline)
        for endpoint in others:
            with contextlib.suppress(OSError):
                return _dial(endpoint, peer, deadline, timeout)
        return _dial(last, peer, deadline, timeout)
    except UnavailableError:
        raise
    except OSError as error:
        raise UnavailableError(
            f"Cannot reach a node at {location.host}: {error.strerror or 'it has not answered'}. "
            "Check that 'tensorway serve' runs there, and listens on that address."
        ) from None


def _dial(endpoint: dial.Endpoint, peer: str, deadline: float, timeout: float) -> Channel:
    dialed = dial.dial(endpoint, peer=peer, token=None, greeting=NODE_GREETING, deadline=deadline)
    fd = os.dup(dialed.socket.fd)
    dialed.socket.close()
    return Channel(fd, fd, peer=peer, timeout=timeout)


def ask_over_ssh(location: Location, request: Open, *, interactive: bool) -> tuple[Channel, Message]:
    """The path travels in the request, so no shell ever sees it."""
    import subprocess

    options = request.options
    command = [*(options.ssh or [b"ssh"]), os.fsencode(location.host), options.remote_command + b" sync --agent"]
    near, far = socket.socketpair()
    with near, far, os.fdopen(memfd.create("ssh-errors"), "rb") as complaints:
        try:
            process = subprocess.Popen(
                command,
                stdin=far.fileno(),
                stdout=far.fileno(),
                stderr=complaints,
                # Without a terminal, ssh fails where it would ask.
                start_new_session=not interactive,
                env=None if interactive else {**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
            )
        except OSError as error:
            raise SyncError(
                f"Cannot run {printable(command[0])}: {error.strerror}. Install OpenSSH's client, or correct --ssh."
            ) from None
        far.close()

        def end_process() -> None:
            try:
                process.wait(_EXIT_SECONDS if channel.timeout else 0)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

        fd = near.detach()
        channel = Channel(fd, fd, peer=location.host, timeout=options.timeout)
        channel.on_close = end_process
        if interactive and os.isatty(0):
            channel.timeout = max(options.timeout, _TYPING_SECONDS)
        try:
            _, answer = ask(channel, request)
        except LostError:
            if not channel.timeout:
                raise
            size = os.fstat(complaints.fileno()).st_size
            said = os.pread(complaints.fileno(), 1000, max(size - 1000, 0))
            raise _login_error(location, options, process.returncode, said) from None
        channel.timeout = options.timeout
        return channel, answer


def _login_error(location: Location, options: Options, status: int, said: bytes) -> SyncError:
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    cause = printable(lines[-1]).rstrip(".") if lines else f"it ended with status {status}"
    if status == _SSH_FAILED:
        return SyncError(f"Cannot log in to {location.host}: {cause}. Check that ssh alone gets in, or pass --ssh.")
    verb = "was not found" if status in _SHELL_CANNOT_RUN else "did not start a sync"
    return SyncError(
        f"'{printable(options.remote_command)}' {verb} on {location.host} ({cause}). "
        "Install Tensorway there, or give its path with --remote-command."
    )
