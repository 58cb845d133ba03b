"""A node, from its first check to its clean stop."""

import contextlib
import errno
import functools
import logging
import os
import resource
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from tensorway import _native, host
from tensorway.cache.server import sizing
from tensorway.cache.server.service import CacheService
from tensorway.cluster.address import is_loopback
from tensorway.errors import NodeError, UsageError
from tensorway.net import handshake
from tensorway.net.acceptor import MAX_HANDSHAKES, Acceptor, PendingClient
from tensorway.net.address import Address, is_wildcard
from tensorway.net.token import accepted_tokens
from tensorway.node import list_notes, sync_service
from tensorway.node.options import NodeOptions
from tensorway.node.storage import Storage
from tensorway.units import format_size

if TYPE_CHECKING:
    from tensorway.cluster.membership import Membership

# Within the 30 s that Kubernetes and Slurm allow a process to stop, and the 10 s that local_node() does.
_HAND_OFF_SECONDS, _PRIVATE_HAND_OFF_SECONDS = 20.0, 5.0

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
        bound = Address(*tcp.getsockname()[:2])
        storage = stack.enter_context(Storage(options, bound))
        node_id = storage.lock()
        if membership:
            membership.keep_place(node_id)
        tokens = accepted_tokens()
        unix = stack.enter_context(socket.socket(socket.AF_UNIX))
        storage.open(unix)
        memory, disk = storage.memory, storage.disk
        service = CacheService(
            storage.store,
            memory,
            storage.read_counts_fd,
            storage.socket_path,
            address=bound,
            disk=disk,
            ucx=options.ucx,
        )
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

        def admit(client: PendingClient) -> None:
            # A client that wants shared memory looks for the socket next.
            if new_socket := storage.mend():
                acceptor.add_listener(new_socket)
            if not sync_service.is_for_sync(client):
                service.admit(client)
            elif client.scope:
                client.refuse(handshake.OUT_OF_SCOPE + "files")
            else:
                syncs.admit(client)

        def announce() -> None:
            is_ready.set()
            on_ready(address)

        def fail(error: Exception) -> None:
            failures.append(error)
            stop()

        failures: list[Exception] = []
        if membership:
            membership.claim(service.ownership, service.capacity_bytes)
        else:
            places = [] if options.private else list({f"address {bound}", *storage.places()})
            service.ownership.stand_alone(list_notes.read(places), functools.partial(list_notes.write, places))
        storage.note_start()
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
            stack.callback(lambda: membership.stop(leave=not storage.will_keep_values()))
            membership.join(announce, fail)
        else:
            announce()
        storage.keeps_memory = True  # if it crashes
        acceptor = Acceptor([tcp, unix], tokens, admit)

        def hand_off() -> None:
            is_ready.clear()
            # Clients go on putting to a node that has been drained.
            if not failures and (service.ownership.is_drained or not (options.keep_memory or disk)):
                service.replicator.leave(_PRIVATE_HAND_OFF_SECONDS if options.private else _HAND_OFF_SECONDS)

        acceptor.run([stack.enter_context(_after([signalled, *stop_fds], hand_off))])
        storage.keeps_memory = options.keep_memory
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


@contextlib.contextmanager
def _after(fds: Sequence[int], work: Callable[[], None]) -> Iterator[int]:
    """A descriptor that becomes readable once one of `fds` has, and `work` has then run on another thread."""
    readable, writable = os.pipe()

    def wait_and_work() -> None:
        try:
            poll = select.poll()
            for fd in fds:
                poll.register(fd, select.POLLIN)
            poll.poll()
            work()
        finally:
            os.close(writable)

    threading.Thread(target=wait_and_work, name="tensorway-stop", daemon=True).start()
    try:
        yield readable
    finally:
        os.close(readable)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _native.MAX_WRITERS + MAX_HANDSHAKES + 256
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))
