"""Clients on every transport use a cluster with disks, while a seeded schedule of faults hits clients and nodes."""

import collections
import mmap
import os
import random
import resource
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tensorway
from etcd_server import Etcd
from support import MIB, eventually
from tensorway import _native

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(0)]
SEED, SCALE = int(os.environ.get("CAMPAIGN_SEED", 0)), float(os.environ.get("CAMPAIGN_SCALE", 1))
CLIENT = Path(__file__).with_name("cache_client.py")
MAX_KEYS = 4000
TRANSPORTS = ("shm", "shm", "tcp", "ucx")
client = type("client", (), runpy.run_path(str(CLIENT)))


class Campaign:
    def __init__(self, etcd, start_node, folder):
        self.chance, self.address = random.Random(SEED), etcd.address
        self.nodes = [
            start_node(
                "--ucx",
                "--cluster",
                etcd.address,
                "--grace",
                2,
                "--disk",
                folder / f"disk{number}",
                "--disk-size",
                "8MiB",
                "--max-keys",
                MAX_KEYS,
                memory="2MiB",
            )
            for number in range(3)
        ]
        self.disks = [folder / f"disk{number}" / "tensorway.values" for number in range(3)]
        self.board_path = folder / "board"
        self.board_path.write_bytes(bytes(8 * client.ROW * len(TRANSPORTS)))
        self.board = client.open_board(self.board_path)
        self.clients = [self.start_client(number) for number in range(len(TRANSPORTS))]

    def start_client(self, number):
        row = number * client.ROW
        for place in range(client.FLOORS, client.ROW):
            self.board[row + place] = 0
        self.board[row + client.LIFE] += 1
        arguments = [self.address, TRANSPORTS[number], self.board_path, number, self.chance.random()]
        environment = {**os.environ, "PYTHONPATH": str(CLIENT.parent.parent)}
        return subprocess.Popen([sys.executable, CLIENT, *map(str, arguments)], env=environment)

    def total(self, field):
        return sum(self.board[field :: client.ROW])

    def assert_all_run(self):
        assert [process.poll() for process in [*self.clients, *(node.process for node in self.nodes)]] == [None] * 7

    def kill_client(self):
        number = self.chance.randrange(len(self.clients))
        self.clients[number].kill()
        assert self.clients[number].wait() == -signal.SIGKILL
        self.clients[number] = self.start_client(number)

    def freeze_client(self):
        self._freeze(self.chance.choice(self.clients), self.chance.random())

    def kill_node(self):
        node = self.chance.choice(self.nodes)
        node.kill()
        node.start()

    def restart_node(self):
        node = self.chance.choice(self.nodes)
        node.stop()
        node.start()

    def freeze_node(self):
        """Sometimes for longer than its grace."""
        self._freeze(self.chance.choice(self.nodes).process, self.chance.choice([0.3, 1.5, 5]))

    def fill_disk(self):
        pid = self.chance.choice(self.nodes).process.pid
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (2 * MIB, resource.RLIM_INFINITY))
        time.sleep(0.3)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

    def flip_bits_in_memory(self):
        self._flip(self.chance.choice(self.nodes).memory_file, past=_native.file_bytes(0, MAX_KEYS))  # in the arena

    def flip_bits_on_disk(self):
        self._flip(self.chance.choice(self.disks), past=4096)

    def _flip(self, path, past):
        shares = [self.chance.random() for _ in range(20)]
        with path.open("r+b") as file:
            if (size := path.stat().st_size) > past:
                with mmap.mmap(file.fileno(), size) as mapped:
                    for share in shares:
                        mapped[past + int(share * min(size - past, 8 * MIB))] ^= 1

    def _freeze(self, process, seconds):
        process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        process.send_signal(signal.SIGCONT)


FAULTS = {
    Campaign.kill_client: 8,
    Campaign.freeze_client: 3,
    Campaign.kill_node: 5,
    Campaign.restart_node: 1,
    Campaign.freeze_node: 1,
    Campaign.fill_disk: 1,
    Campaign.flip_bits_in_memory: 3,
    Campaign.flip_bits_on_disk: 3,
}


def test_no_value_is_wrong_or_revived_and_no_space_is_lost(start_node, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        campaign = Campaign(etcd, start_node, tmp_path)
        faults = campaign.chance.choices(list(FAULTS), list(FAULTS.values()), k=round(120 * SCALE))
        try:
            for fault in faults:
                enough = campaign.total(client.CHECKED) + 1000
                eventually(lambda: campaign.total(client.CHECKED) >= enough, 60)  # noqa: B023
                campaign.assert_all_run()
                fault(campaign)
            campaign.assert_all_run()
        finally:
            for process in campaign.clients:
                process.kill()
                process.wait()
        print(dict(collections.Counter(fault.__name__ for fault in faults)))
        print(f"{campaign.total(client.CHECKED):,} keys, of which {campaign.total(client.HITS):,} were hits")
        assert campaign.total(client.HITS) > campaign.total(client.CHECKED) / 50

        with tensorway.connect(etcd.address, transport="tcp", timeout=30) as cache:
            eventually(lambda: len(cache.stats()["members"]) == 3 and cache.stats()["reserved_bytes"] == 0, 60)
        for node in campaign.nodes:
            with tensorway.connect(node.address, timeout=30) as cache:
                whole = bytes(cache.stats()["max_value_bytes"])
                assert cache.put(["whole"], [whole]).ok
                assert cache.get(["whole"]) == [whole]


def test_the_judge_can_fail():
    good = client.make_value("k", 5)
    assert client.judge("k", good, 5) is None
    assert "went back" in client.judge("k", good, 6)
    assert "torn" in client.judge("k", good[:-1] + bytes([good[-1] ^ 1]), 0)
    assert "torn" in client.judge("other", good, 0)
