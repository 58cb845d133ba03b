"""A node, from its first check to its clean stop."""

import contextlib
import errno
import logging
import os
import resource
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from tensorway import _native, host, settings
from tensorway.cache import sizing
from tensorway.cache.disk import DiskTier
from tensorway.cache.memory_file import MemoryFile
from tensorway.cache.messages import SOCKET_NAME
from tensorway.cache.service import CacheService
from tensorway.cluster.address import is_loopback
from tensorway.errors import NodeError, UsageError
from tensorway.net import sockets
from tensorway.net.acceptor import MAX_STRANGERS, Acceptor, Guest
from tensorway.net.address import Address, is_wildcard
from tensorway.net.token import ensure_token
from tensorway.node import state_dir, sync_service
from tensorway.node.options import NodeOptions
from tensorway.units import format_size

if TYPE_CHECKING:
    from tensorway.cluster.membership import Membership

log = logging.getLogger(__name__)


def run_node(options: NodeOptions, on_ready: Callable[[Address], None], *, stop_fds: Sequence[int] = ()) -> None:
    """Serves until SIGTERM or SIGINT, or until one of `stop_fds` is readable. Call it on the main thread."""
    sizing.check_limits(options.memory_bytes, options.max_keys)
    sync_folders = sync_service.check_folders(options.allow_paths)
    if options.disk:
        sizing.check_disk_size(options.disk[1])
    _raise_descriptor_limit()
    _native.set_copy_threads(host.cpu_allowance())
    with contextlib.ExitStack() as stack:
        signalled, stop = stack.enter_context(_stop_signals())
        # Whatever may be refused comes first, so that it changes nothing. Clients are turned away until it listens.
        tcp = stack.enter_context(_bind(options.listen, "--listen"))
        address = options.listen._replace(port=tcp.getsockname()[1])
        scrapers = options.metrics_listen and stack.enter_context(_bind(options.metrics_listen, "--metrics-listen"))
        membership = _membership(options, address, tcp.getsockname()[0])
        disk = DiskTier(*options.disk) if options.disk else None
        unix = stack.enter_context(socket.socket(socket.AF_UNIX))
        if options.private:
            memory, socket_path = _private_state(options, unix)
        else:
            memory, socket_path = _lasting_state(options, address.port, unix, stack)

        # Until the node has served, values that it adopted are not its to free.
        keep = memory.adopted
        stack.callback(lambda: memory.keep() if keep else memory.free())
        token = ensure_token()
        if disk:
            _check_room_for_disk(memory, options.max_keys, disk.size)
            stack.callback(lambda: disk.close(keeps_memory=keep))
        service = CacheService(memory, socket_path, disk=disk, ucx=options.ucx)
        stack.callback(service.stop)
        syncs = sync_service.SyncService(sync_folders)
        stack.callback(syncs.stop)
        is_ready = threading.Event()
        if scrapers:
            from tensorway.node.metrics import NodeCollector, serve_metrics

            collector = NodeCollector(service, syncs, lambda: not membership or membership.has_etcd)
            with _explaining_listen_errors(Address(*scrapers.getsockname()[:2]), "--metrics-listen"):
                serve_metrics(scrapers, collector, is_ready.is_set)
            log.info("Serving metrics on http://%s/metrics.", Address(*scrapers.getsockname()[:2]))

        def admit(guest: Guest) -> None:
            (syncs if sync_service.is_for_sync(guest) else service).admit(guest)

        def announce() -> None:
            is_ready.set()
            on_ready(address)

        def fail(error: Exception) -> None:
            failures.append(error)
            stop()

        failures: list[Exception] = []
        if membership:
            membership.claim(service.holdings, service.capacity_bytes)
        with _explaining_listen_errors(address, "--listen"):
            for listener in (unix, tcp):
                listener.listen(socket.SOMAXCONN)
                stack.callback(listener.close)
        log.info(
            "Serving %s from %s%s, with %d keys kept.",
            format_size(memory.shape.memory_bytes),
            memory.path or "private memory",
            f" and {format_size(disk.size)} from {disk.folder}" if disk else "",
            service.stats()["keys"],
        )
        if membership:
            # With values to come back to, it keeps its keys' place for the grace time.
            stack.callback(lambda: membership.stop(leave=not keep and not disk))
            membership.join(announce, fail)
        else:
            service.holdings.stand_alone()
            announce()
        keep = memory.path is not None  # if it crashes
        Acceptor([tcp, unix], token, admit).run([signalled, *stop_fds])
        keep = options.keep_memory
        is_ready.clear()
        for listener in (unix, tcp):
            listener.close()
        if failures:
            raise failures[0]
        log.info("Stopping.")


def _membership(options: NodeOptions, listen: Address, bound_host: str) -> "Membership | None":
    if not options.cluster:
        return None
    address = options.advertise or listen
    if is_wildcard(address.host if options.advertise else bound_host):
        raise UsageError(
            f"Clients cannot find this node at {address}, which stands for every address of its host. "
            "Pass --advertise with the HOST:PORT at which other hosts reach it."
        )
    if is_loopback(str(Address(bound_host, listen.port))) and not is_loopback(str(address)):
        log.warning(
            "This node advertises %s, but listens only on %s. Unless a proxy forwards to it, other hosts will find its "
            "keys unavailable: pass --listen with an address that they can reach.",
            address,
            bound_host,
        )
    from tensorway.cluster.membership import Membership

    return Membership(options.cluster, address._replace(port=address.port or listen.port), options.grace)


def _check_room_for_disk(memory: MemoryFile, max_keys: int | None, disk_bytes: int) -> None:
    if memory.shape.file_bytes < sizing.plan(memory.shape.memory_bytes, max_keys, disk_bytes).file_bytes:
        log.warning(
            "%s was made for a smaller disk or none, so it has room for only %d keys, and too little for spills. "
            "To use the whole disk, stop this node and remove that file.",
            memory.path,
            memory.shape.max_keys,
        )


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
        disk_bytes = options.disk[1] if options.disk else 0
        return MemoryFile.in_folder(folder, options.memory_bytes, options.max_keys, disk_bytes), os.fsencode(
            socket_file
        )
    except OSError as error:
        raise NodeError(
            f"Cannot use {folder} as the state directory: {error.strerror}. "
            "Pass a --state-dir on this host that you can write to, best under /dev/shm."
        ) from None


@contextlib.contextmanager
def _bind(address: Address, flag: str) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as stack:
        with _explaining_listen_errors(address, flag):
            family, _, _, _, target = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
            sock = stack.enter_context(socket.socket(family))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(target)
        yield sock


@contextlib.contextmanager
def _explaining_listen_errors(address: Address, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = f"Pass {flag} with an address of this host, and a port that you may use."
        if error.errno == errno.EADDRINUSE:
            remedy = f"Stop what is using that port, or pass another to {flag} (0 picks a free one)."
        raise NodeError(f"Cannot listen on {address}: {error.strerror}. {remedy}") from None


@contextlib.contextmanager
def _stop_signals() -> Iterator[tuple[int, Callable[[], object]]]:
    """A descriptor that becomes readable on a signal to stop, whichever thread receives it, and a way to do so too."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    earlier_fd = signal.set_wakeup_fd(writable)
    numbers = [signal.SIGTERM, signal.SIGINT]
    # A closed terminal must not strand the memory; but under nohup the node goes on.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    earlier = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield readable, lambda: os.write(writable, b".")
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
