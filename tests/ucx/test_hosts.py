"""UCX between two hosts, with the wheel's library and conda-forge's at either end."""

import json
import subprocess
from pathlib import Path

import libucx
import pytest

from hosts import Hosts
from support import COMMAND, Node, Program

pytestmark = pytest.mark.services

FOLDERS = {"wheel": Path(libucx.__file__).parent, "conda": Path(__file__).parents[2] / "build" / "ucx"}


@pytest.fixture(params=["wheel-wheel", "conda-conda", "wheel-conda"])
def ends(request, monkeypatch):
    """The hosts, and what runs a command on each with its UCX."""
    assert FOLDERS["conda"].exists(), "run: micromamba create -y -p build/ucx -c conda-forge ucx"
    monkeypatch.setenv("UCX_NET_DEVICES", "eth0")
    with Hosts(2) as hosts:
        names = enumerate(request.param.split("-"))
        yield hosts, *([*hosts.on(number), "env", f"TENSORWAY_UCX_DIR={FOLDERS[name]}"] for number, name in names)


def test_the_pool_writes_from_one_host_to_another(ends):
    hosts, far, near = ends
    listen = [*far, *COMMAND, "bench", "ucx", "--listen", f"{hosts.ips[0]}:0"]
    with subprocess.Popen(listen, stdout=subprocess.PIPE, text=True) as target:
        try:
            options = ["--batch", "16x72KiB", "--data", "8MiB", "--rounds", "1", "--seconds", "0.1", "--json"]
            write = [*near, *COMMAND, "bench", "ucx", "--target", target.stdout.readline().split()[-1], *options]
            # It fails unless the target holds the right bytes.
            assert json.loads(subprocess.check_output(write))[0]["lanes"] == ["tcp/eth0"]
        finally:
            target.kill()


def test_a_peer_on_another_host_is_not_taken_for_a_neighbour(ends, monkeypatch):
    _, far, near = ends
    monkeypatch.setenv("UCX_TLS", "shm,tcp")
    source = """
        from tensorway.ucx import WorkerPool
        pool = WorkerPool(timeout=30)
        region = pool.register(bytearray(8))
        print((pool.receive_address("peer"), region.rkey, region.address))
        pool.write("peer", *eval(input()), b"x").result()
        print(pool.lanes("peer"))
        input()
    """
    with (
        Program(source, prefix=far) as remote,
        Program(source, prefix=near) as one,
        Program(source, prefix=near) as two,
    ):
        one.tell(remote.read())
        two.tell(one.read())
        two.read()
        assert (one.read(), two.read()) == ("['tcp/eth0']", "['sysv/memory']")


def test_the_cache_works_across_hosts_and_through_a_partition(ends, tmp_path):
    hosts, far, near = ends
    source = """
        from support import eventually, value
        cache = eventually(lambda: tensorway.connect(sys.argv[1], transport="ucx", timeout=1))
        page, buffer = value("page", 5 << 20), bytearray(5 << 20)
        print(eventually(lambda: cache.put(["page"], [page]).ok), cache.transport)
        input()
        print(cache.get_into(["page"], [buffer]))
        input()
        print(eventually(lambda: cache.get(["page"])) == [page], cache.stats()["transports"]["ucx"]["hits"])
    """
    node = Node(tmp_path / "state", "16MiB", ["--ucx"], prefix=far, address=f"{hosts.ips[0]}:0")
    node.start()
    try:
        with Program(source, node.address, prefix=near) as client:
            assert client.read() == "True ucx"
            hosts.unplug(0)
            client.tell()
            assert client.read() == "Results(UNAVAILABLE)"
            hosts.plug(0)
            client.tell()
            assert client.read() == "True 1"
    finally:
        node.kill()
