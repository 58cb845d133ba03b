"""Nodes, clients on every transport, and the faults that can be done to them."""

import contextlib
import mmap
import os
import random
import resource
import signal
import time

import numpy as np
from campaign import cache_client as client
from campaign import warm
from campaign.space import grants_whole_arena, stalling_writer
from campaign.wire import Wire

import tensorway
from etcd_server import Etcd
from faults import hanging_disk, memory_regions
from support import KIB, MIB, Node, fill, value
from tensorway.cache.client.admin import list_entries

# Only a hang takes this long.
PATIENCE = 300
UNBOUNDED = 1 << 40

fault = contextlib.contextmanager


class Violation(AssertionError):
    """A promise was broken."""


class WiredNode(Node):
    """Its wire keeps one address, so it can take a free port at each start. It has a process only while it runs."""

    def __init__(self, parent, state_dir, memory, flags):
        super().__init__(state_dir, memory, flags)
        self.parent, self.wire, self.process = parent, Wire(), None
        self.disk = state_dir.with_suffix(".disk")
        self.hangs = {name: state_dir.with_suffix(f".{name}") for name in ("HANG_READS", "HANG_WRITES")}

    def start(self):
        if not self.process:
            self.address = "127.0.0.1:0"
            super().start()
            self.wire.endpoint = self.endpoint

    def spawn(self, arguments):
        return self.parent.fork(*arguments, **{name: str(path) for name, path in self.hangs.items()})

    def kill(self):
        self.wire.endpoint = None
        if self.process:
            self.process.kill()
            if (status := self.process.wait()) != -signal.SIGKILL:
                raise Violation(f"a node ended with status {status}")
        self.process = None

    def stop(self):
        super().stop()
        self.wire.endpoint = self.process = None


class Scene(contextlib.ExitStack):
    """A fault does its harm, yields, and mends it. A second may come meanwhile. Its choices are `chance`'s alone."""

    keeps: str

    def __init__(self, folder, seed, environment=None, *, has_weights=True):
        super().__init__()
        self.folder, self.seed, self.environment = folder, seed, environment or {}
        self.nodes, self.clients, self.kills, self.flipped = [], {}, 0, set()
        # Where pins may be lost, so may versions.
        self.weights_roles = ["publisher", "subscriber"] if has_weights and self.keeps != "nothing" else []
        self.roles = [*range(len(client.CLIENTS)), *self.weights_roles]

    def __enter__(self):
        super().__enter__()
        try:
            hanging = hanging_disk(self.folder, self.environment.get("LD_PRELOAD", ""))[1:]
            began, environment = time.monotonic(), self.environment | dict(each.split("=", 1) for each in hanging)
            self.node_parent = self.enter_context(warm.Parent(warm.NODE, environment))
            # On a machine that is slow enough, no UCX connection could be made in a second.
            self.timeout = round(max(1, (time.monotonic() - began) / 2), 1)
            modules = ["campaign.cache_client", "tensorway.cache.client", "tensorway.cache.over_ucx"]
            self.cache_parent = self.enter_context(warm.Parent(modules, self.environment))
            if self.weights_roles:
                self.weights_parent = self.enter_context(warm.Parent(["campaign.weights_client"], self.environment))
            self.address = self._start_nodes()
            self.board = self._new_board("board", client.ROW * client.THREADS * len(client.CLIENTS))
            self.versions = self._new_board("versions", 3)
            self.callback(self._end_clients)
            self._start_clients()
        except BaseException:
            self.close()
            raise
        return self

    def play(self, schedule, keys_each):
        """Each step is a fault, or two at once. It meets clients at full speed, and all must get answers after it."""
        self._await_recovery(keys_each)
        for number, step in enumerate(schedule):
            print(f"Step {number}: {' with '.join(step)}", flush=True)
            chance = random.Random(f"{self.seed} {number}")
            with contextlib.ExitStack() as faults:
                for name in step:
                    self._allow(UNBOUNDED, UNBOUNDED)
                    time.sleep(chance.uniform(2, 3) * client.TICK)
                    faults.enter_context(getattr(self, name)(chance))
                    self._allow(keys_each)
            self._await_recovery(keys_each)

    def finish(self, patience=PATIENCE):
        """With every client dead and every pin deleted, all the space must come back."""
        self._end_clients()
        for node in self._running():
            if not self._wait(lambda node=node: self._unpin() and grants_whole_arena(node.state_dir), patience):
                raise Violation(f"lost space: {node.state_dir}")
        for node in self._running():
            node.stop()

    def column(self, field):
        return np.array(self.board[field :: client.ROW], np.int64)

    @fault
    def kill_client(self, chance):
        self._end_client(chance.choice(list(self.clients)))
        self.kills += 1
        yield
        self._start_clients()

    @fault
    def freeze_client(self, chance):
        with _frozen(chance.choice(list(self.clients.values()))):
            yield
            time.sleep(chance.choice([0.05, 0.3, 1.3]) * self.timeout)

    @fault
    def kill_node(self, chance):
        """A lone node that is dead already stays so."""
        node = chance.choice([node for node in self.nodes if node.process] or self.nodes)
        self.kills += bool(node.process)
        node.kill()
        yield
        node.start()

    @fault
    def restart_node(self, chance):
        (node := chance.choice(self.nodes)).stop()
        yield
        node.start()

    @fault
    def freeze_node(self, chance):
        with _frozen(chance.choice(self.nodes).process):
            yield
            time.sleep(chance.choice([0.3, 1.3]) * self.timeout)

    @fault
    def hang_node(self, chance):
        with _frozen(chance.choice(self.nodes).process):
            yield
            self._outlast_calls()

    @fault
    def hang_disk(self, chance):
        paths = chance.sample(list(chance.choice(self.nodes).hangs.values()), chance.choice([1, 2]))
        for path in paths:
            path.touch()
        yield
        self._outlast_calls()
        for path in paths:
            path.unlink()

    @fault
    def fill_disk(self, chance):
        process, no_limit = chance.choice(self.nodes).process, resource.RLIM_INFINITY
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2 * MIB, no_limit))
        self._await_answers(200)
        yield
        if process.poll() is None:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (no_limit, no_limit))

    @fault
    def cut_connections(self, chance):
        chance.choice(self.nodes).wire.cut()
        yield

    @fault
    def delay_connections(self, chance):
        """So that a write which timed out arrives after its client has reconnected."""
        chance.choice(self.nodes).wire.hold(2 * self.timeout)
        yield
        time.sleep(2 * self.timeout)

    @fault
    def flip_bits_on_wire(self, chance):
        """A damaged frame ends its connection, so some flips fall in handshakes."""
        wire = chance.choice(self.nodes).wire
        wire.flips.extend(chance.random() if chance.random() < 0.1 else None for _ in range(200))
        yield
        self._allow(UNBOUNDED)
        self._require(lambda: not wire.flips, "the clients have stopped using a node")

    def _add_node(self, name, memory, *flags, has_disk=False):
        node = WiredNode(self.node_parent, self.folder / name, memory, ["--ucx", *flags])
        node.flags += ["--disk", node.disk, "--disk-size", "8MiB"] if has_disk else []
        self.callback(node.wire.close)
        self.callback(node.kill)
        return node

    def _running(self):
        return [node for node in self.nodes if node.process]

    def _new_board(self, name, words):
        (self.folder / name).write_bytes(bytes(8 * words))
        return client.open_board(self.folder / name)

    def _start_clients(self):
        for role in [role for role in self.roles if role not in self.clients]:
            arguments = [role, self.address, self.folder, f"{self.seed} {self.kills}"]
            if role in self.weights_roles:
                self.clients[role] = self.weights_parent.fork(*arguments)
                continue
            # A life is odd while its floors are cleared.
            for row in client.rows_of(role):
                self.board[row + client.LIFE] += 1
                for place in range(row + client.FLOORS, row + client.ROW):
                    self.board[place] = 0
                self.board[row + client.LIFE] += 1
            self.clients[role] = self.cache_parent.fork(*arguments, self.keeps, self.timeout)

    def _end_client(self, role):
        (process := self.clients.pop(role)).kill()
        with process.stdout as output:
            said, status = output.read().strip(), process.wait()
        if said or status != -signal.SIGKILL:
            name = role if role in self.weights_roles else client.CLIENTS[role]
            raise Violation(f"{said or f'exit status {status}'}, in the client {name}")

    def _end_clients(self):
        with contextlib.ExitStack() as each:
            for role in self.clients:
                each.callback(self._end_client, role)

    def _unpin(self):
        """False if a node is away. A quota also keeps what is not pinned, so the weights go altogether."""
        with contextlib.suppress(tensorway.UnavailableError):
            with tensorway.connect(self.address, namespace="weights", write_once=True, timeout=60) as cache:
                cache.clear()
            for is_write_once in (False, True):
                with tensorway.connect(self.address, write_once=is_write_once, timeout=60) as cache:
                    cache.delete([entry.key for entry in list_entries(cache._router, b"") if entry.pin])
            return True
        return False

    def _allow(self, keys_each, versions=2):
        self.versions[client.WANTED] = self.versions[client.LOADED] + versions
        quotas = self.column(client.CHECKED) + keys_each
        for thread, quota in enumerate(quotas.tolist()):
            self.board[thread * client.ROW + client.QUOTA] = quota
        return quotas

    def _outlast_calls(self):
        """Waits for longer than any call may take, and than a short grace."""
        goals = self.column(client.TICKS) + (client.MAX_CALL_TIMEOUTS + 0.5) * self.timeout / client.TICK
        self._require(lambda: all(self.column(client.TICKS) >= goals), "a client has stopped")

    def _await_answers(self, keys_each):
        quotas = self._allow(keys_each)
        self._require(lambda: all(self.column(client.CHECKED) >= quotas), "a client has not recovered")

    def _await_recovery(self, keys_each):
        published, loaded, _ = self.versions
        self._await_answers(keys_each)
        if self.weights_roles:
            self._require(lambda: self.versions[client.PUBLISHED] > published, "the publisher has not recovered")
            self._require(lambda: self.versions[client.LOADED] > loaded, "the subscriber has not recovered")

    def _require(self, check, fault):
        if not self._wait(check, PATIENCE):
            raise Violation(fault)

    def _wait(self, check, patience):
        deadline = time.monotonic() + patience
        while True:
            for role in [role for role, process in self.clients.items() if process.poll() is not None]:
                self._end_client(role)
                raise Violation("a client was killed from outside")
            for node in self._running():
                if node.process.poll() is not None:
                    raise Violation(f"a node ended with status {node.process.returncode}")
            if (is_met := check()) or time.monotonic() > deadline:
                return is_met
            time.sleep(0.05)


class LoneNode(Scene):
    """It has room for every value and none is damaged at rest, so no acknowledged value may be missing."""

    keeps = "values"

    def _start_nodes(self):
        self.nodes = [self._add_node("node", "128MiB")]
        self.nodes[0].start()
        return self.nodes[0].wire.address

    @fault
    def stall_writer(self, chance):
        """It stops in mid-copy, the node is killed, other values fill the holes, and then it finishes its copy."""
        with stalling_writer(self.nodes[0].address, 4 * MIB) as writer:
            writer.wait_until_stopped()
            with self.kill_node(chance):
                yield
            with tensorway.connect(self.nodes[0].address, timeout=PATIENCE) as cache:
                keys = fill(cache, "witness", 384, 64 * KIB)
                writer.resume()
                assert writer.read() == "done"
                if cache.get(keys) != [value(key, 64 * KIB) for key in keys]:
                    raise Violation("lost value: a stalled writer's copy fell on another key")
                cache.delete([*keys, "stalled"])


class FullNode(Scene):
    """Its memory and its disk are too small for the values, so only pins may never be missing."""

    keeps = "pins"

    def _start_nodes(self):
        self.nodes = [self._add_node("node", "8MiB", "--quota", "weights=2MiB", has_disk=True)]
        self.nodes[0].start()
        return self.nodes[0].wire.address


class Cluster(Scene):
    """Three nodes with disks, too small for the values, and a fourth without one that comes and goes."""

    keeps = "replicated pins"
    memory, flags = "10MiB", ("--quota", "weights=2MiB")
    # Of the three. Versions have two replicas, and would be lost with two members that were removed together.
    grace = PATIENCE

    def _start_nodes(self):
        address = self.enter_context(Etcd(self.folder / "etcd")).address
        flags = ["--cluster", address, *self.flags, "--grace"]
        self.nodes = [
            self._add_node(f"node{number}", self.memory, *flags, self.grace, has_disk=True) for number in range(3)
        ]
        self.visitor = self._add_node("visitor", self.memory, *flags, 2)
        for node in (*self.nodes, self.visitor):
            node.flags += ["--advertise", node.wire.address]
        for node in self.nodes:
            node.start()
        return address

    def _running(self):
        return [node for node in (*self.nodes, self.visitor) if node.process]

    @fault
    def join_or_leave(self, chance):
        if not self.visitor.process:
            self.visitor.start()
        elif chance.random() < 0.5:
            self.visitor.stop()
        else:
            self.visitor.kill()
            self.kills += 1
        yield


class DamagedCluster(Cluster):
    """Bits flip at rest, so any value may be lost. It is also short of keys, and of room for pins."""

    keeps = "nothing"
    memory, flags = "3MiB", ("--max-keys", 160)
    grace = 2

    @fault
    def flip_bits_in_memory(self, chance):
        path = chance.choice(self.nodes).memory_file
        for start, end in memory_regions(path).values():
            self._flip(path, start, min(end, start + 4 * MIB), chance)
        yield

    @fault
    def flip_bits_on_disk(self, chance):
        path = chance.choice(self.nodes).disk / "tensorway.values"
        self._flip(path, 4 * KIB, path.stat().st_size // 8 * 8, chance)
        yield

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
