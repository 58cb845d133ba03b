"""Nodes, clients on every transport, and the faults that can be done to them."""

import contextlib
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import time

import numpy as np
from campaign import cache_client as client
from campaign.space import grants_whole_arena, stalling_writer
from campaign.wire import Wire

import tensorway
from etcd_server import Etcd
from faults import memory_regions
from support import KIB, MIB, Node, fill, value

TRANSPORTS = ("shm", "tcp", "ucx") * 2
# Only a hang takes this long.
PATIENCE = 300


class Violation(AssertionError):
    """A promise was broken."""


class WiredNode(Node):
    """Its wire keeps one address, so it can take a free port at each start."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.wire, self.process = Wire(), None

    def start(self):
        self.address, began = "127.0.0.1:0", time.monotonic()
        super().start()
        self.wire.endpoint, self.start_seconds = self.endpoint, time.monotonic() - began

    def kill(self):
        self.wire.endpoint = None
        if self.process:
            super().kill()

    def stop(self):
        super().stop()
        self.wire.endpoint = self.process = None


class Scene(contextlib.ExitStack):
    """Each public method from kill_client on is a fault. It takes its choices from `chance` alone."""

    terms = "lossy"

    def __init__(self, folder, seed, environment=None):
        super().__init__()
        self.folder, self.seed, self.kills = folder, seed, 0
        self.prefix = ["env", *(f"{name}={text}" for name, text in (environment or {}).items())]
        self.nodes, self.clients, self.flipped = [], {}, set()

    def __enter__(self):
        super().__enter__()
        try:
            self.address = self._start_nodes()
            # On a machine that is slow enough, no UCX connection could be made in a second.
            self.timeout = round(max(1, *(node.start_seconds / 2 for node in self.nodes)), 1)
            (self.folder / "board").write_bytes(bytes(8 * client.ROW * client.THREADS * len(TRANSPORTS)))
            self.board = client.open_board(self.folder / "board")
            self.callback(self._end_clients)
            for number in range(len(TRANSPORTS)):
                self._start_client(number)
        except BaseException:
            self.close()
            raise
        return self

    def play(self, schedule, keys_each):
        """Each fault falls in a burst of `keys_each` keys for each thread, and all must get answers again after it."""
        self._await_each(client.CHECKED, 20)
        for number, fault in enumerate(schedule):
            print(f"Fault {number}: {fault}", flush=True)
            with self._burst(keys_each):
                getattr(self, fault)(random.Random(f"{self.seed} {number}"))
                self._await_each(client.CHECKED, 20)

    def finish(self, patience=PATIENCE):
        """With every client dead, all the space must come back."""
        self._end_clients()
        for node in self._running():
            if not self._wait(lambda node=node: grants_whole_arena(node.state_dir), patience):
                raise Violation(f"lost space: {node.state_dir}")
            node.stop()

    def column(self, field):
        return self.board[field :: client.ROW].tolist()

    def kill_client(self, chance):
        self._end_client(number := chance.randrange(len(TRANSPORTS)))
        self._start_client(number)
        self.kills += 1

    def freeze_client(self, chance):
        with _frozen(self.clients[chance.randrange(len(TRANSPORTS))]):
            time.sleep(chance.choice([0.05, 0.3, 1.3]) * self.timeout)

    def kill_node(self, chance):
        node = chance.choice(self.nodes)
        node.kill()
        node.start()
        self.kills += 1

    def freeze_node(self, chance):
        with _frozen(chance.choice(self.nodes).process):
            time.sleep(chance.choice([0.3, 1.3]) * self.timeout)

    def hang_node(self, chance):
        """For longer than any call may take, and than a member's grace."""
        with _frozen(chance.choice(self.nodes).process):
            self._await_each(client.TICKS, (client.MAX_CALL_TIMEOUTS + 0.5) * self.timeout / client.TICK)

    def cut_connections(self, chance):
        chance.choice(self.nodes).wire.cut()

    def delay_connections(self, chance):
        """So that a write which timed out arrives after its client has reconnected."""
        chance.choice(self.nodes).wire.hold(2 * self.timeout)
        time.sleep(2 * self.timeout)

    def flip_bits_on_wire(self, chance):
        """A damaged frame ends its connection, so some flips fall in handshakes."""
        wire = chance.choice(self.nodes).wire
        wire.flips.extend(chance.random() if chance.random() < 0.1 else None for _ in range(200))
        self._require(lambda: not wire.flips, "the clients have stopped using a node")

    def _add_node(self, name, memory, *flags):
        node = WiredNode(self.folder / name, memory, ["--ucx", *flags], prefix=self.prefix)
        self.callback(node.wire.close)
        self.callback(node.kill)
        return node

    def _running(self):
        return self.nodes

    def _start_client(self, number):
        # A life is odd while its floors are cleared.
        for row in range(number * client.THREADS * client.ROW, (number + 1) * client.THREADS * client.ROW, client.ROW):
            self.board[row + client.LIFE] += 1
            for place in range(row + client.FLOORS, row + client.ROW):
                self.board[place] = 0
            self.board[row + client.LIFE] += 1
        seed = f"{self.seed} {self.board[row + client.LIFE]}"
        arguments = [self.address, TRANSPORTS[number], self.folder / "board", number, seed, self.terms, self.timeout]
        command = [*self.prefix, sys.executable, "-P", client.__file__, *map(str, arguments)]
        self.clients[number] = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def _end_client(self, number):
        with self.clients.pop(number) as process:
            process.kill()
            if (said := process.stdout.read()) or process.wait() != -signal.SIGKILL:
                raise Violation(f"{said.strip() or f'exit status {process.returncode}'} ({TRANSPORTS[number]} client)")

    def _end_clients(self):
        with contextlib.ExitStack() as each:
            for number in self.clients:
                each.callback(self._end_client, number)

    @contextlib.contextmanager
    def _burst(self, keys_each):
        quotas = np.array(self.column(client.CHECKED)) + keys_each
        for thread, quota in enumerate(quotas.tolist()):
            self.board[thread * client.ROW + client.QUOTA] = quota
        time.sleep(client.TICK)
        yield
        self._require(lambda: all(self.column(client.CHECKED) >= quotas), "a client has stopped")

    def _await_each(self, field, more):
        goals = np.array(self.column(field)) + more
        self._require(lambda: all(self.column(field) >= goals), "a client has not recovered")

    def _require(self, check, fault):
        if not self._wait(check, PATIENCE):
            raise Violation(fault)

    def _wait(self, check, patience):
        deadline = time.monotonic() + patience
        while True:
            for number in [number for number, process in self.clients.items() if process.poll() is not None]:
                self._end_client(number)
                raise Violation("a client was killed from outside")
            for node in self._running():
                if node.process and node.process.poll() is not None:
                    raise Violation(f"a node ended with status {node.process.returncode}")
            if (is_met := check()) or time.monotonic() > deadline:
                return is_met
            time.sleep(0.02)


class LoneNode(Scene):
    """It has room for every value and none is damaged at rest, so no acknowledged value may be missing."""

    terms = "lossless"

    def _start_nodes(self):
        self.nodes = [self._add_node("node", "128MiB")]
        self.nodes[0].start()
        return self.nodes[0].wire.address

    def stall_writer(self, chance):
        """It stops in mid-copy, the node is killed, other values fill the holes, and then it finishes its copy."""
        with stalling_writer(self.nodes[0].address, 4 * MIB) as writer:
            writer.wait_until_stopped()
            self.kill_node(chance)
            with tensorway.connect(self.nodes[0].address, timeout=PATIENCE) as cache:
                keys = fill(cache, "witness", 384, 64 * KIB)
                writer.resume()
                assert writer.read() == "done"
                if cache.get(keys) != [value(key, 64 * KIB) for key in keys]:
                    raise Violation("lost value: a stalled writer's copy fell on another key")
                cache.delete([*keys, "stalled"])


class Cluster(Scene):
    """Three nodes with disks, too small for the values, and a fourth without one that comes and goes."""

    def _start_nodes(self):
        address = self.enter_context(Etcd(self.folder / "etcd")).address
        self.disks = [self.folder / f"disk{number}" for number in range(3)]
        flags = ["--cluster", address, "--grace", 2, "--max-keys", 160]
        self.nodes = [
            self._add_node(f"node{number}", "3MiB", *flags, "--disk", disk, "--disk-size", "8MiB")
            for number, disk in enumerate(self.disks)
        ]
        self.visitor = self._add_node("visitor", "4MiB", *flags)
        for node in (*self.nodes, self.visitor):
            node.flags += ["--advertise", node.wire.address]
        for node in self.nodes:
            node.start()
        return address

    def _running(self):
        return [node for node in (*self.nodes, self.visitor) if node.process]

    def restart_node(self, chance):
        node = chance.choice(self.nodes)
        node.stop()
        node.start()

    def join_or_leave(self, chance):
        if not self.visitor.process:
            self.visitor.start()
        elif chance.random() < 0.5:
            self.visitor.stop()
        else:
            self.visitor.kill()
            self.visitor.process = None
            self.kills += 1

    def fill_disk(self, chance):
        pid, no_limit = chance.choice(self.nodes).process.pid, resource.RLIM_INFINITY
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (2 * MIB, no_limit))
        self._await_each(client.CHECKED, 200)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (no_limit, no_limit))

    def flip_bits_in_memory(self, chance):
        path = chance.choice(self.nodes).memory_file
        for start, end in memory_regions(path).values():
            self._flip(path, start, min(end, start + 4 * MIB), chance)

    def flip_bits_on_disk(self, chance):
        path = chance.choice(self.disks) / "tensorway.values"
        self._flip(path, 4 * KIB, path.stat().st_size // 8 * 8, chance)

    def _flip(self, path, start, end, chance):
        """Among the words that are in use. No bit is flipped twice, which would mend it."""
        with path.open("rb+") as file:
            words = np.frombuffer(os.pread(file.fileno(), max(end - start, 0), start), np.uint64).nonzero()[0]
            if not len(words):
                return
            with mmap.mmap(file.fileno(), end) as mapped:
                for share, bit in [(chance.random(), chance.randrange(64)) for _ in range(20)]:
                    place = start + 8 * int(words[int(share * len(words))]) + bit // 8
                    if (path, place, bit) not in self.flipped:
                        self.flipped.add((path, place, bit))
                        mapped[place] ^= 1 << bit % 8


@contextlib.contextmanager
def _frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
