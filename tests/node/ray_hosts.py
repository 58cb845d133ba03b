"""Run by test_on_ray.py, inside its namespace."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil
import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tensorway
from etcd_server import Etcd
from manual import blocks
from release import released_text
from support import KIB, Program, eventually, fill, present, value
from tensorway.cluster.address import parse_etcd_address
from tensorway.cluster.registry import Registry

HEAD, OTHER = "127.0.0.2", "127.0.0.3"


@pytest.fixture(scope="module", autouse=True)
def scratch():
    """Starts the cluster. The second host has a home folder and a disk of its own."""
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="ray") as folder:  # Socket paths must be short.
        Path(folder, "disk").mkdir()
        start = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=0", "--object-store-memory=100000000"]
        head = [*start, "--head", f"--node-ip-address={HEAD}", "--include-dashboard=false", f"--temp-dir={folder}/ray"]
        other = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', f"{folder}/disk"]
        other += ["env", f"TENSORWAY_HOME={folder}/other", *start, f"--address={HEAD}:6379"]
        other += [f"--node-ip-address={OTHER}", "--dashboard-agent-listen-port=0"]
        for command, ports, joins in ((head, 11000, "0"), (other, 12000, "1")):
            command += [f"--min-worker-port={ports}", f"--max-worker-port={ports + 999}"]
            subprocess.run(command, env={**os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": joins}, check=True)
        ray.init(f"{HEAD}:6379", _node_ip_address=HEAD)
        yield Path(folder)
        ray.shutdown()


def command_lines():
    return [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]


def running():
    return sum("-m tensorway.node.child" in line for line in command_lines())


def on_other(work):
    [node] = [node["NodeID"] for node in ray.nodes() if node["NodeManagerAddress"] == OTHER]
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.get(ray.remote(num_cpus=0, scheduling_strategy=place)(work).remote())


def test_a_task_on_another_host_needs_only_the_address_and_the_token_shows_nowhere(scratch):
    with tensorway.ray_nodes(memory="8MiB", port=7411, metrics_port=7412) as nodes:
        address = nodes.address
        assert (address, running()) == (f"{HEAD}:7411,{OTHER}:7411", 2)
        with tensorway.connect(address, timeout=20) as cache:
            keys = fill(cache, "k", 64, KIB)
            assert all(member["stats"]["keys"] for member in cache.stats()["members"])
        assert on_other(lambda: tensorway.connect(address, timeout=20).get(keys)) == [value(key, KIB) for key in keys]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(f"http://{OTHER}:7412/healthz").read() == b"ok\n"

        copy = scratch / "other" / "token"
        token = copy.read_text().strip()
        assert (len(token), copy.stat().st_mode & 0o777) == (64, 0o600)
        assert not any(token in line for line in command_lines())
    assert running() == 0
    logs = [path for path in (scratch / "ray").rglob("*") if path.is_file()]
    assert logs
    assert [path for path in logs if token.encode() in path.read_bytes()] == []
    nodes.close()


def test_a_host_that_fails_gives_its_cause_and_the_rest_stop(scratch):
    with socket.create_server((OTHER, 7411)), pytest.raises(tensorway.NodeError, match=f"On {OTHER}: .*already in use"):
        tensorway.ray_nodes(memory="8MiB", port=7411)
    assert running() == 0

    copy = scratch / "other" / "token"
    copy.write_text("another")
    with pytest.raises(tensorway.AuthenticationError, match=f"On {OTHER}: {copy} holds another token"):
        tensorway.ray_nodes(memory="8MiB")
    copy.unlink()
    assert running() == 0

    with pytest.raises(tensorway.NodeError, match=r"No node served on .* within 0\.01 s"):
        tensorway.ray_nodes(memory="8MiB", timeout=0.01)
    eventually(lambda: running() == 0)


def test_a_list_starts_empty_whatever_the_last_one_left_on_disk(scratch):
    for _ in range(2):
        options = {"memory": "1MiB", "disk": scratch / "disk", "disk_size": "16MiB", "port": 7411}
        with tensorway.ray_nodes(**options) as nodes, tensorway.connect(nodes.address, timeout=20) as cache:
            assert cache.stats()["keys"] == 0
            keys = fill(cache, "k", 64, 64 * KIB)
            assert present(cache, keys) == keys


def test_with_etcd_they_join_that_cluster_and_leave_it(tmp_path):
    with (
        Etcd(tmp_path / "etcd") as etcd,
        contextlib.closing(Registry(parse_etcd_address(etcd.address), 20)) as registry,
    ):
        with tensorway.ray_nodes(memory="8MiB", cluster=etcd.address) as nodes:
            assert nodes.address == etcd.address
            with tensorway.connect(nodes.address, timeout=20) as cache:
                fill(cache, "k", 64, KIB)
                assert [member["address"].partition(":")[0] for member in cache.stats()["members"]] == [HEAD, OTHER]
        assert registry.read().member_list.members == ()


def test_the_nodes_end_with_a_driver_that_is_killed():
    source = f"""
        import gc, ray
        ray.init("{HEAD}:6379", _node_ip_address="{HEAD}", log_to_driver=False)
        address = tensorway.ray_nodes(memory="8MiB").address
        gc.collect()
        print(tensorway.connect(address, timeout=20).put(["k"], [b"v"]).ok)
        input()
    """
    with Program(source) as driver:
        assert (driver.read(), running()) == ("True", 2)
    eventually(lambda: running() == 0, 60)


PAGES = (Path(__file__).parents[2] / "docs/deploy.md").read_text(), released_text("docs/deploy.md")


@pytest.mark.parametrize("source", sorted({source for page in PAGES for source in blocks(page, "python")}), ids=len)
def test_the_example_of_this_manual_and_of_the_released_one_works(source, capsys):
    # This process has joined already, and the cluster has no CPU slots.
    for shown, here in {"ray.init()": "", "16GiB": "8MiB", "@ray.remote": "@ray.remote(num_cpus=0)"}.items():
        source = source.replace(shown, here)
    exec(source.replace("connect(address)", "connect(address, timeout=60)"), {"__name__": "__main__"})
    assert "True" in capsys.readouterr().out.splitlines()
