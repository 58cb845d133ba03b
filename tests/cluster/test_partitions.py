"""etcd and three nodes, each on a host of its own. Host 0 has etcd, and host N node N."""

import contextlib
import json
import subprocess
import time

import pytest

from etcd_server import Etcd
from hosts import Hosts
from support import COMMAND, Node, Program, eventually

pytestmark = pytest.mark.services

CLIENT = """
    import collections, json
    cache = tensorway.connect(sys.argv[1], timeout=1)
    keys = [f"k{number}" for number in range(300)]
    while word := input():
        buffers = [bytearray(3) for _ in keys]
        if word == "get":
            results = cache.get_into(keys, buffers)
        else:
            results = cache.delete(keys) if word == "delete" else cache.put(keys, [word.encode()] * 300)
        seen = [got.decode() if status and word == "get" else status.name for got, status in zip(buffers, results)]
        print(json.dumps(collections.Counter(seen)))
"""


class Fleet:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        self.hosts = stack.enter_context(Hosts(5))
        self.etcd = stack.enter_context(Etcd(folder / "etcd", host=self.hosts.ips[0], prefix=self.hosts.on(0)))

    def node(self, host, *flags):
        flags = ["--cluster", self.etcd.address, "--advertise", f"{self.hosts.ips[host]}:7411", *flags]
        node = Node(self._folder / f"state{host}", "8MiB", flags, prefix=self.hosts.on(host), address="0.0.0.0:7411")
        node.start()
        self._stack.callback(node.kill)
        return node

    def client(self, host, address=None):
        # The hosts share a file system, so each is shown only its own node's socket.
        others = [self._folder / f"state{number}" for number in range(1, 5) if number != host]
        hide = "".join(f"mkdir -p {folder} && mount -t tmpfs none {folder} && " for folder in others)
        prefix = [*self.hosts.on(host), "sh", "-c", hide + 'exec "$@"', "sh"]
        program = self._stack.enter_context(Program(CLIENT, address or self.etcd.address, prefix=prefix))
        return lambda word: program.tell(word) or json.loads(program.read())

    def alive(self):
        return len(self.etcd.control("get", "--prefix", "--keys-only", "/tensorway/test/alive/").split())

    def size(self):
        return len(json.loads(self.etcd.control("get", "--print-value-only", "/tensorway/test/roster"))["members"])


@pytest.fixture
def fleet(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, tmp_path)


def settle(client, word):
    """Repeats the call until every node has answered."""
    return eventually(lambda: "UNAVAILABLE" not in (seen := client(word)) and seen, 60)


def test_a_partition_within_the_grace_loses_nothing(fleet):
    for host in (1, 2, 3):
        fleet.node(host, "--grace", 120)
    client = fleet.client(2)
    assert client("old") == {"OK": 300}
    fleet.hosts.unplug(1)
    assert client("get").keys() == {"old", "UNAVAILABLE"}
    fleet.hosts.plug(1)
    assert settle(client, "get") == {"old": 300}


def test_a_client_and_a_node_that_are_cut_off_together_read_no_replaced_value(fleet):
    fleet.node(1, "--grace", 1), fleet.node(2), fleet.node(3)
    inside, outside = fleet.client(1), fleet.client(2)
    assert outside("old") == {"OK": 300}
    assert inside("get") == {"old": 300}
    fleet.hosts.unplug(1)
    assert settle(outside, "new") == {"OK": 300}
    assert outside("get") == {"new": 300}
    assert inside("get").keys() == {"UNAVAILABLE"}

    fleet.hosts.plug(1)

    # The other nodes give up its keys one after the other, a moment after etcd has the new member list.
    while True:
        theirs, its = outside("get"), inside("get")
        assert "old" not in theirs | its
        if theirs == its and its.keys() == {"new", "MISS"}:
            break
    assert fleet.size() == 3


def test_nor_do_they_if_the_node_is_frozen_too(fleet):
    frozen, *_ = fleet.node(1, "--grace", 1), fleet.node(2), fleet.node(3)
    outside, inside = fleet.client(2), [fleet.client(1), fleet.client(1, f"{fleet.hosts.ips[1]}:7411")]
    assert (outside("old"), *(client("get") for client in inside)) == ({"OK": 300}, {"old": 300}, {"old": 300})
    frozen.pause()
    fleet.hosts.unplug(1)
    assert settle(outside, "new") == {"OK": 300}
    eventually(lambda: all(client("get").keys() == {"UNAVAILABLE"} for client in inside), 60)


def test_a_cluster_outlasts_its_grace_when_only_etcds_host_is_lost(fleet):
    for host in (1, 2, 3):
        fleet.node(host, "--grace", 3)
    client = fleet.client(1)
    assert client("old") == {"OK": 300}
    fleet.hosts.unplug(0)
    eventually(lambda: fleet.alive() == 0, 60)
    assert settle(client, "get") == {"old": 300}


def test_a_client_that_is_cut_off_alone_learns_the_member_list_from_the_nodes(fleet):
    fleet.node(1), fleet.node(2)
    lonely, other = fleet.client(4), fleet.client(2)
    assert lonely("old") == {"OK": 300}
    subprocess.run([*fleet.hosts.on(4), "ip", "route", "add", "blackhole", fleet.hosts.ips[0]], check=True)
    fleet.node(3)
    assert settle(other, "new") == {"OK": 300}
    assert lonely("get") == {"new": 300}


def test_restarts_kills_and_an_etcd_outage_revive_nothing(fleet):
    nodes = [fleet.node(1, "--keep-memory"), fleet.node(2, "--keep-memory"), fleet.node(3, "--grace", 1)]
    client = fleet.client(1)
    assert client("old") == {"OK": 300}
    for node, end in ((nodes[0], "stop"), (nodes[1], "stop"), (nodes[1], "kill")):
        getattr(node, end)()
        node.address = "0.0.0.0:7411"
        node.start()
    assert settle(client, "get") == {"old": 300}

    fleet.etcd.kill()
    assert client("two") == {"OK": 300}
    fleet.etcd.start()
    for away, back, word in (("pause", "resume", "new"), ("kill", "start", "delete"), ("stop", "start", "end")):
        getattr(nodes[2], away)()
        settle(client, word)
        getattr(nodes[2], back)()
        eventually(lambda: fleet.size() == 3, 60)
        assert settle(client, "get").keys() <= {word, "MISS"}


def test_a_wildcard_address_needs_advertise(fleet):
    command = [*fleet.hosts.on(1), *COMMAND, "serve", "--listen", "0.0.0.0:7411", "--cluster", fleet.etcd.address]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, "Pass --advertise" in result.stderr) == (2, True)


def test_a_loopback_member_is_kept_out_of_a_cluster_of_hosts(fleet, tmp_path):
    def refusal(*flags):
        command = [*fleet.hosts.on(2), *COMMAND, "serve", "--cluster", fleet.etcd.address, "--memory", "8MiB", *flags]
        command += ["--state-dir", tmp_path / "refused"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert (result.returncode, fleet.size()) == (1, 1)
        return result.stderr

    node = fleet.node(1)
    assert "cannot reach a loopback address. Start this node" in refusal()
    node.stop()
    fleet.node(1, "--advertise", "127.0.0.1:7411")
    assert "Start that node" in refusal("--listen", f"{fleet.hosts.ips[2]}:7411")


def test_nodes_that_were_all_cut_off_from_etcd_past_their_grace_lose_nothing(fleet):
    for host in (1, 2):
        fleet.node(host, "--grace", 6)
    client = fleet.client(1)
    assert client("old") == {"OK": 300}
    for host in (1, 2):
        subprocess.run([*fleet.hosts.on(host), "ip", "route", "add", "blackhole", fleet.hosts.ips[0]], check=True)
    for count, host in enumerate((1, 2)):
        eventually(lambda count=count: fleet.alive() == count, 60)
        time.sleep(2 * count)  # longer than a removal takes
        subprocess.run([*fleet.hosts.on(host), "ip", "route", "del", "blackhole", fleet.hosts.ips[0]], check=True)
    eventually(lambda: fleet.alive() == 2)
    assert settle(client, "get") == {"old": 300}
