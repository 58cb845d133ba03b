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
from tensorway.sync.errors import LostError, SyncError, printable
from tensorway.sync.locations import Location
from tensorway.sync.protocol.connection import Connection
from tensorway.sync.protocol.messages import Message, Open, Opened, Options
from tensorway.sync.protocol.streams import DialedStreams

NODE_GREETING = msgspec.msgpack.encode({"service": "sync"})

_DIAL_SECONDS = 10.0
_DEFAULT_STREAMS = 8
_TYPING_SECONDS = 120.0
_EXIT_SECONDS = 2.0
_SHELL_CANNOT_RUN = (126, 127)
_SSH_FAILED = 255


def ask(connection: Connection, request: Open) -> tuple[Connection, Message]:
    try:
        connection.send(request)
        if isinstance(answer := connection.receive(), Opened):
            connection.capabilities = answer.capabilities
        return connection, answer
    except BaseException:
        connection.close()
        raise


def to_thread(serve: Callable[[Connection], None], timeout: float) -> Connection:
    near, far = (end.detach() for end in socket.socketpair())
    connection = Connection(near, near, peer="The other end", timeout=timeout)
    far_connection = Connection(far, far, peer="The other end", timeout=timeout)
    thread = threading.Thread(target=serve, args=(far_connection,), name="tensorway-sync", daemon=True)
    thread.start()
    connection.on_close, connection.is_local = thread.join, True
    return connection


def ask_node(location: Location, request: Open) -> tuple[Connection, Message]:
    peer, options = f"The node at {location.host}", request.options
    endpoint, sock = _dial_any(location, peer, options.timeout)
    is_here = endpoint.target[0] == sock.getsockname()[0] or endpoint.target[0].startswith("127.")
    fd = sock.detach()
    connection, answer = ask(Connection(fd, fd, peer=peer, timeout=options.timeout), request)
    count = options.streams or (1 if is_here else _DEFAULT_STREAMS)
    if isinstance(answer, Opened) and answer.ticket and count > 1:
        # To the same address, since a name may stand for several nodes.
        connection.streams = DialedStreams(
            lambda: _dial(endpoint, peer, time.monotonic() + _DIAL_SECONDS), answer.ticket, count
        )
    return connection, answer


def _dial_any(location: Location, peer: str, timeout: float) -> tuple[dial.Endpoint, socket.socket]:
    deadline = time.monotonic() + min(timeout, _DIAL_SECONDS)
    try:
        *others, last = dial.resolve(parse_address(location.host), deadline)
        for endpoint in others:
            with contextlib.suppress(OSError):
                return endpoint, _dial(endpoint, peer, deadline)
        return last, _dial(last, peer, deadline)
    except UnavailableError:
        raise
    except OSError as error:
        raise UnavailableError(
            f"Cannot reach a node at {location.host}: {error.strerror or 'it has not answered'}. "
            "Check that 'tensorway serve' runs there, and listens on that address."
        ) from None


def _dial(endpoint: dial.Endpoint, peer: str, deadline: float) -> socket.socket:
    dialed = dial.dial(endpoint, peer=peer, token=None, greeting=NODE_GREETING, deadline=deadline)
    fd = os.dup(dialed.socket.fd)
    dialed.socket.close()
    return socket.socket(fileno=fd)


def ask_over_ssh(location: Location, request: Open, *, interactive: bool) -> tuple[Connection, Message]:
    """The path travels in the request, so no shell ever sees it."""
    import subprocess

    options = request.options
    if not request.path.startswith((b"/", b"~")):
        # A login script may change the working folder.
        request = msgspec.structs.replace(request, path=b"~/" + request.path)
    program, *flags = options.ssh or [b"ssh"]
    if program.rpartition(b"/")[2] == b"ssh":
        flags.insert(0, b"-T")  # A terminal, which RequestTTY may ask for, would change the bytes.
    command = [program, *flags, os.fsencode(location.host), options.remote_command + b" sync --agent"]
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
                f"Cannot run {printable(program)}: {error.strerror}. Install OpenSSH's client, or correct --ssh."
            ) from None
        far.close()

        def end_process() -> None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS if connection.timeout else 0)
            # Killed outright at a password prompt, ssh would leave the terminal without echo.
            process.terminate()
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

        fd = near.detach()
        connection = Connection(fd, fd, peer=location.host, timeout=options.timeout)
        connection.on_close, connection.is_login = end_process, True
        if interactive and os.isatty(0):
            connection.timeout = max(options.timeout, _TYPING_SECONDS)
        try:
            _, answer = ask(connection, request)
        except LostError as error:
            size = os.fstat(complaints.fileno()).st_size
            said = [os.pread(complaints.fileno(), 1000, max(size - 1000, 0))]
            # A host that turns a user away says why on its standard output.
            if process.returncode not in _SHELL_CANNOT_RUN:
                said.append(connection.banner()[-1000:])
            cause = "; ".join(filter(None, map(_last_line, said)))
            if connection.is_greeted or not connection.timeout:
                raise LostError(f"{error} It last said: {cause}" if cause else str(error)) from None
            raise _login_error(location, options, process.returncode, cause) from None
        connection.timeout = options.timeout
        return connection, answer


def _last_line(said: bytes) -> str:
    return printable(b"".join(said.strip().splitlines()[-1:]).strip()).rstrip(".")


def _login_error(location: Location, options: Options, status: int, cause: str) -> SyncError:
    cause = cause or f"it ended with status {status}"
    if status == _SSH_FAILED:
        return SyncError(f"Cannot log in to {location.host}: {cause}. Check that ssh alone gets in, or pass --ssh.")
    verb = "was not found" if status in _SHELL_CANNOT_RUN else "did not start a sync"
    return SyncError(
        f"'{printable(options.remote_command)}' {verb} on {location.host} ({cause}). "
        "Install Tensorway there, or give its path with --remote-command."
    )
