"""A node, from its first check to its clean stop."""

import contextlib
import errno
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorway import _native, host, settings
from tensorway.cache import sizing
from tensorway.cache.memory_file import MemoryFile
from tensorway.cache.messages import SOCKET_NAME
from tensorway.cache.service import CacheService
from tensorway.errors import NodeError
from tensorway.net import sockets
from tensorway.net.acceptor import MAX_STRANGERS, Acceptor, Guest
from tensorway.net.address import Address
from tensorway.net.token import ensure_token
from tensorway.node import state_dir, sync_service
from tensorway.units import format_size

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    listen: Address
    memory_bytes: int | None = None
    max_keys: int | None = None
    state_dir: Path | None = None
    keep_memory: bool = False
    allow_paths: Sequence[Path] = ()
    ucx: bool = False
    # Nothing of it has a name in the file system, so nothing can be left behind.
    private: bool = False


def run_node(options: NodeOptions, on_ready: Callable[[Address], None], *, stop_fds: Sequence[int] = ()) -> None:
    """Serves until SIGTERM or SIGINT, or until one of `stop_fds` is readable. Call it on the main thread."""
    sizing.check_limits(options.memory_bytes, options.max_keys)
    sync_folders = sync_service.check_folders(options.allow_paths)
    _raise_descriptor_limit()
    _native.set_copy_threads(host.cpu_allowance())
    with contextlib.ExitStack() as stack:
        signalled = stack.enter_context(_stop_signals())
        # Bound first, so that a port in use changes nothing; but clients are refused until it listens.
        tcp = stack.enter_context(_bind(options.listen))
        address = options.listen._replace(port=tcp.getsockname()[1])
        unix = stack.enter_context(socket.socket(socket.AF_UNIX))
        if options.private:
            memory, socket_path = _private_state(options, unix)
        else:
            memory, socket_path = _lasting_state(options, address.port, unix, stack)

        # Until the node has served, values that it adopted are not its to free.
        keep = memory.adopted
        stack.callback(lambda: memory.keep() if keep else memory.free())
        token = ensure_token()
        service = CacheService(memory, socket_path, ucx=options.ucx)
        stack.callback(service.stop)
        syncs = sync_service.SyncService(sync_folders)
        stack.callback(syncs.stop)

        def admit(guest: Guest) -> None:
            (syncs if sync_service.is_for_sync(guest) else service).admit(guest)

        with _explaining_listen_errors(address):
            for listener in (unix, tcp):
                listener.listen(socket.SOMAXCONN)
                stack.callback(listener.close)
        log.info(
            "Serving %s from %s, with %d keys kept.",
            format_size(memory.shape.memory_bytes),
            memory.path or "private memory",
            service.stats()["keys"],
        )
        on_ready(address)
        keep = memory.path is not None  # if it crashes
        Acceptor([tcp, unix], token, admit).run([signalled, *stop_fds])
        keep = options.keep_memory


def _private_state(options: NodeOptions, unix: socket.socket) -> tuple[MemoryFile, bytes]:
    socket_path = b"\0tensorway-" + os.urandom(16).hex().encode()
    unix.bind(socket_path)
    return MemoryFile.anonymous(options.memory_bytes, options.max_keys), socket_path


def _lasting_state(
    options: NodeOptions, port: int, unix: socket.socket, stack: contextlib.ExitStack
) -> tuple[MemoryFile, bytes]:
    folder = (options.state_dir or settings.default_state_dir(port)).absolute()
    socket_file = folder / SOCKET_NAME
    try:
        stack.enter_context(state_dir.hold(folder, is_default=options.state_dir is None))
        if socket_file.is_socket():
            socket_file.unlink()
        with sockets.short_path(os.fsencode(socket_file)) as path:
            unix.bind(path)
        stack.callback(socket_file.unlink, missing_ok=True)
        # The folder's mode decides who may knock, and the token who gets in.
        socket_file.chmod(0o666)
        return MemoryFile.in_folder(folder, options.memory_bytes, options.max_keys), os.fsencode(socket_file)
    except OSError as error:
        raise NodeError(
            f"Cannot use {folder} as the state directory: {error.strerror}. "
            "Pass a --state-dir on this host that you can write to, best under /dev/shm."
        ) from None


@contextlib.contextmanager
def _bind(address: Address) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as stack:
        with _explaining_listen_errors(address):
            family, _, _, _, target = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
            sock = stack.enter_context(socket.socket(family))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(target)
        yield sock


@contextlib.contextmanager
def _explaining_listen_errors(address: Address) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Pass --listen with an address of this host, and a port that you may use."
        if error.errno == errno.EADDRINUSE:
            remedy = "Stop what is using that port, or pass another to --listen (0 picks a free one)."
        raise NodeError(f"Cannot listen on {address}: {error.strerror}. {remedy}") from None


@contextlib.contextmanager
def _stop_signals() -> Iterator[int]:
    """A descriptor that becomes readable on a signal to stop, whichever thread receives it."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    earlier_fd = signal.set_wakeup_fd(writable)
    numbers = [signal.SIGTERM, signal.SIGINT]
    # A closed terminal must not strand the memory; but under nohup the node goes on.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    earlier = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield readable
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_fd)
        os.close(readable)
        os.close(writable)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _native.MAX_WRITERS + MAX_STRANGERS + 256
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))
