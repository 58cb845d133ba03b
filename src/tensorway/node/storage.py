"""Where a node keeps its values: what it adopts at its start, and what it leaves at its stop."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator

from tensorway import _native, memfd, settings
from tensorway.cache.server import memory_file, sizing
from tensorway.cache.server.disk import DiskTier
from tensorway.cache.server.memory_file import MemoryFile
from tensorway.errors import NodeError
from tensorway.net.address import Address
from tensorway.node import starts
from tensorway.node.options import NodeOptions
from tensorway.node.state_dir import StateDir

log = logging.getLogger(__name__)


class Storage(contextlib.ExitStack):
    """Each step adds what undoes it, so close() is right however far the start came."""

    memory: MemoryFile
    store: _native.CacheStore
    read_counts_fd: int
    socket_path: bytes

    def __init__(self, options: NodeOptions, bound: Address) -> None:
        super().__init__()
        self.disk: DiskTier | None = None
        # Whether the memory file outlasts the node. Until the node has served, values that it adopted are not its own.
        self.keeps_memory = False
        self._options, self._bound = options, bound
        self._state: StateDir | None = None
        self._saved_pins = self._started_ns = 0
        self._is_open = self._has_warned = False

    def lock(self) -> int:
        """Takes the folders, and changes nothing in them. Returns the node id that their values have, or zero."""
        options = self._options
        self.disk = DiskTier(*options.disk) if options.disk else None
        node_id = 0
        if not options.private:
            folder = (options.state_dir or settings.default_state_dir(self._bound.port)).absolute()
            with _explaining(folder):
                self._state = StateDir(folder, is_default=options.state_dir is None)
            self.callback(self._state.close)
            node_id = memory_file.stored_node_id(folder)
        return node_id or (self.disk.stored_node_id() if self.disk else 0)

    def open(self, unix: socket.socket) -> None:
        """Allocates or adopts the memory, and recovers the values. With many keys, that takes a while."""
        options, disk = self._options, self.disk
        # etcd knows better whether a member's values are current, also at another address.
        places = [] if options.cluster else self.places()
        if state := self._state:
            with _explaining(state.folder):
                state.bind(unix)
                self.socket_path = os.fsencode(state.socket_file)
                stale_before = starts.last_start(place for place in places if not place.startswith("disk "))
                self.memory = MemoryFile.in_folder(state.folder, options.sizes, stale_before)
        else:
            self.socket_path = b"\0tensorway-" + os.urandom(16).hex().encode()
            unix.bind(self.socket_path)
            self.memory = MemoryFile.anonymous(options.sizes)
        self.keeps_memory = self.memory.adopted
        self.callback(self._leave_memory)

        self.read_counts_fd = memfd.create("tensorway-counts")
        self.callback(os.close, self.read_counts_fd)
        os.ftruncate(self.read_counts_fd, _native.READ_COUNTS_BYTES)
        terms = (self.memory.fd, list(options.sizes.quotas.items()), self.read_counts_fd)
        started_ns = self._started_ns = starts.next_start(self.places())
        if disk:
            self._check_room_for_disk(disk)
            self.callback(self._save_to_disk, disk)
            spill_room = sizing.spill_room(self.memory.shape.memory_bytes)
            self.store = disk.open_store(terms, spill_room, starts.last_start(places), started_ns)
        else:
            self.store = _native.CacheStore(*terms)
        self._is_open = True
        self.memory.note_start(started_ns)

    def note_start(self) -> None:
        """Just before the node listens, since a start that fails earlier replaces no value."""
        try:
            if places := self.places():
                starts.note_start(places, self._started_ns, self.disk.folder if self.disk else None)
        except NodeError:
            if self.disk and not self._options.cluster:
                raise

    def will_keep_values(self) -> bool:
        return bool(self.disk or (self._state and (self.keeps_memory or self._pinned_keys())))

    def mend(self) -> socket.socket | None:
        """If the socket has been removed from the state directory, returns a new one there, which listens."""
        state = self._state
        if not state or state.socket_file.exists():
            return None
        if not self.memory.has_name and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The files in %s have been removed, as systemd's RemoveIPC does when a user logs out. This node makes "
                "its socket again, but until it has restarted, a crash loses the values in memory. To prevent that, "
                "run it as a system user, or use 'loginctl enable-linger'.",
                state.folder,
            )
        unix = socket.socket(socket.AF_UNIX)
        try:
            state.restore()
            state.bind(unix)
            unix.listen(socket.SOMAXCONN)
        except (OSError, NodeError) as error:
            log.warning("Clients on this host must use TCP: %s", error)
            unix.close()
            return None
        return self.enter_context(unix)

    def places(self) -> list[str]:
        """Each way in which a later node could stand for this one."""
        options = self._options
        if not self._state:
            return []
        places = [f"address {self._bound}"] if options.listen.port else []
        # Each place costs a file for good, so a node that is unlikely to come back has none.
        if places or (options.state_dir and (options.disk or options.keep_memory)):
            places.append(f"state {self._state.folder}")
        if self.disk:
            places.append(f"disk {self.disk.folder}")
        return places

    def _pinned_keys(self) -> int:
        return self.store.usage()[0]["pinned_keys"] if self._is_open else 0

    def _check_room_for_disk(self, disk: DiskTier) -> None:
        shape = self.memory.shape
        if shape.file_bytes < sizing.plan(shape.memory_bytes, self._options.sizes.max_keys, disk.size).file_bytes:
            log.warning(
                "%s was made for a smaller disk or none, so it has room for only %d keys, and too little for spills. "
                "To use the whole disk, stop this node and remove that file.",
                self.memory.path,
                shape.max_keys,
            )

    def _save_to_disk(self, disk: DiskTier) -> None:
        self._saved_pins = disk.close(keeps_memory=self.keeps_memory and self.memory.has_name)

    def _leave_memory(self) -> None:
        # A save that hangs holds the store's lock, so the disk tier has counted the pins before it began.
        has_pins = (self.disk.pinned_keys if self.disk else self._pinned_keys()) > self._saved_pins
        if not self._state or not (self.keeps_memory or has_pins):
            self.memory.free()
            return
        if not self.keeps_memory:
            log.info("The memory file stays, since it holds pinned values. Remove it to free them.")
            if not self.disk:
                self.store.keep_only_pinned()
        try:
            self._state.restore()
            self.memory.keep()
        except (OSError, NodeError) as error:
            log.warning("Cannot keep the values in %s, so they are lost: %s", self._state.folder, error)


@contextlib.contextmanager
def _explaining(folder: os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NodeError(
            f"Cannot use {folder} as the state directory: {error.strerror}. "
            "Pass a --state-dir on this host that you can write to, best under /dev/shm."
        ) from None
