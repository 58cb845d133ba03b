"""Thirty-two hosts under etcd, of which one is killed and one added every few seconds, under write-once keys."""

import contextlib
import json
import random
import subprocess
import time

import pytest
from campaign.knobs import SCALE, SEED

from etcd_server import Etcd
from hosts import Hosts
from support import COMMAND, Node, Program

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800)]
NODES = 32

CLIENT = """
    import json, random, select
    from support import value
    cache = tensorway.connect(sys.argv[1], write_once=True, replicas=int(sys.argv[2]), timeout=10)
    chance, counts = random.Random(sys.argv[3]), dict(reads=0, hits=0, wrong=0, puts=0, failed=0)
    print()
    while not select.select([sys.stdin], [], [], 0.005)[0]:
        keys = tensorway.chain_keys([f"{chance.randrange(200)}"] * chance.randrange(1, 80))
        values = [value(key, 100 + int(key[-3:], 16)) for key in keys]
        found = cache.get(keys[: cache.match_prefix(keys, lease=chance.choice([0, 1]))])
        counts["reads"] += len(keys)
        counts["hits"] += sum(got is not None for got in found)
        counts["wrong"] += sum(got not in (None, wanted) for got, wanted in zip(found, values))
        if new := list(range([*found, None].index(None), len(keys))):
            counts["puts"] += len(new)
            counts["failed"] += sum(not status for status in cache.put(keys[new[0] :], values[new[0] :]))
    print(json.dumps(counts))
"""

SAME_PREFIX = """
    import types
    from support import alone, eventually
    cache = tensorway.connect(sys.argv[1], write_once=True, timeout=10)
    keys = tensorway.chain_keys(map(str, range(100)))
    assert cache.put(keys, [key.encode() for key in keys]).ok
    own_node = alone(types.SimpleNamespace(address=sys.argv[2]), write_once=True)
    eventually(lambda: cache.get(keys) and own_node.exists(keys).ok, 120)
    print(), input()
    print(cache.get(keys) == [key.encode() for key in keys])
"""


class Fleet(contextlib.ExitStack):
    """Host 0 has etcd."""

    def __init__(self, folder, count):
        super().__init__()
        self.folder, self.count = folder, count
        self.hosts = self.enter_context(Hosts(count + 1))
        self.etcd = self.enter_context(Etcd(folder / "etcd", host=self.hosts.ips[0], prefix=self.hosts.on(0)))

    def node(self, host):
        flags, address = ["--cluster", self.etcd.address, "--grace", 10], f"{self.hosts.ips[host]}:7411"
        node = Node(self.folder / "state" / str(host), "2MiB", flags, prefix=self.hosts.on(host), address=address)
        node.state_dir.parent.mkdir(exist_ok=True)
        node.start()
        self.callback(node.kill)
        return node

    def client(self, host, source, *arguments):
        # The hosts share a file system, so each is shown only its own node's socket.
        state, own = self.folder / "state", self.folder / f"own{host}"
        show = f"mkdir {own} && mount --bind {state}/{host} {own} && mount -t tmpfs none {state} && "
        prefix = [*self.hosts.on(host), "env", f"TENSORWAY_STATE_DIR={own}", "sh", "-c", show + 'exec "$@"', "sh"]
        return self.enter_context(Program(source, self.etcd.address, *arguments, prefix=prefix))


def test_no_read_is_wrong_and_no_put_fails_while_nodes_come_and_go(tmp_path, tally):
    chance, changes = random.Random(SEED), round(12 * SCALE)
    with Fleet(tmp_path, NODES + changes) as fleet:
        nodes = [fleet.node(host) for host in range(1, NODES + 1)]
        clients = [fleet.client(host, CLIENT, host, f"{SEED}/{host}") for host in (1, 2)]
        for client in clients:
            client.read()
        for host in range(NODES + 1, NODES + 1 + changes):
            time.sleep(2)
            nodes.pop(chance.randrange(len(nodes))).kill()
            nodes.append(fleet.node(host))
        for client in clients:
            client.tell()
            counts = json.loads(client.read())
            assert (counts["wrong"], counts["failed"]) == (0, 0)
            assert min(counts["hits"], counts["puts"]) > 1000
            tally("write-once keys", checked_operations=counts["reads"] + counts["puts"])
        tally("write-once keys", kills=changes)


def test_a_prefix_that_eight_hosts_read_comes_over_shared_memory_on_each(tmp_path):
    def hits():
        stats = json.loads(
            subprocess.check_output([*fleet.hosts.on(0), *COMMAND, "status", "--json", "--address", fleet.etcd.address])
        )
        return [stats["transports"][via]["hits"] for via in ("shm", "tcp")]

    with Fleet(tmp_path, 8) as fleet:
        nodes = [fleet.node(host) for host in range(1, 9)]
        readers = [fleet.client(host, SAME_PREFIX, node.address) for host, node in enumerate(nodes, 1)]
        for reader in readers:
            reader.read()
        before = hits()
        for reader in readers:
            reader.tell()
            assert reader.read() == "True"
        assert hits() == [before[0] + 800, before[1]]
