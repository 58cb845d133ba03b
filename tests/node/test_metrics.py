import contextlib
import socket
import subprocess
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tensorway
from etcd_server import Etcd
from support import KIB, eventually, fill, reserve_port, run

SIZE = 64 * KIB
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def port():
    return reserve_port()


def fetch(port, path):
    with DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=30) as reply:
        return reply.read().decode()


def scrape(port):
    """By name without its prefix, and then the labels' values in the order of their names."""
    return {
        " ".join(
            [sample.name.removeprefix("tensorway_"), *(text for _, text in sorted(sample.labels.items()))]
        ): sample.value
        for family in text_string_to_metric_families(fetch(port, "/metrics"))
        for sample in family.samples
    }


def test_the_counters_match_a_known_workload(start_node, port, tmp_path):
    flags = ["--disk", tmp_path / "disk", "--disk-size", "16MiB", "--allow-path", tmp_path]
    node = start_node("--metrics-listen", f"127.0.0.1:{port}", *flags, memory="1MiB")
    with (
        tensorway.connect(node.address, transport="shm") as near,
        tensorway.connect(node.address, transport="tcp") as far,
    ):
        keys = fill(far, "k", 32, SIZE)
        eventually(lambda: far.stats()["disk"]["keys"] == 16)
        near.get([keys[16], keys[17], "absent"])
        far.get([keys[18]])
        assert near.match_prefix([keys[19], "absent", keys[20]]) == 1
        near.get(keys[:3])
        far.get(keys[3:5])
        assert near.put(["small"], [b"12345"]).ok
        expected = {
            "hits_total memory shm": 2,
            "hits_total memory tcp": 1,
            "hits_total disk shm": 3,
            "hits_total disk tcp": 2,
            "read_bytes_total memory shm": 2 * SIZE,
            "read_bytes_total disk tcp": 2 * SIZE,
            "misses_total shm": 1,
            "misses_total tcp": 0,
            "puts_total tcp": 32,
            "written_bytes_total shm": 5,
            "prefix_lookups_total shm": 3,
            "prefix_hits_total shm": 1,
            "batch_seconds_count get tcp": 2,
            "batch_seconds_count put shm": 1,
            "clients": 2,
            "evictions_total": 0,
            "checksum_failures_total": 0,
            "spills_total": 22,
            "keys disk": 17,
            "keys memory": 16,
            "capacity_bytes disk": 16 * KIB * KIB,
        }
        with contextlib.suppress(AssertionError):
            eventually(lambda: expected.items() <= scrape(port).items())
        assert {name: scrape(port)[name] for name in expected} == expected

    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "file").write_bytes(bytes(range(256)) * 4000)
    assert run("sync", tmp_path / "source", f"tw://{node.address}{tmp_path}/target").returncode == 0
    eventually(lambda: scrape(port)["sync_sessions_total"] == 1)
    assert scrape(port)["sync_bytes_total received"] == pytest.approx(1_024_000, rel=0.01)


def test_namespaces_with_a_quota_and_then_the_largest_get_labels(start_node, port):
    node = start_node("--metrics-listen", f"127.0.0.1:{port}", "--quota", 'a "team"=1MiB')
    with tensorway.connect(node.address, timeout=20) as cache:
        for number in range(100):
            other = tensorway.Cache(cache._router, f"n{number}")
            assert other.put(["k"], [bytes(number)]).ok
        other.get(["k", "absent"])
    samples = scrape(port)
    assert (samples["namespaces"], sum(name.startswith("namespace_bytes ") for name in samples)) == (101, 64)
    assert samples['namespace_quota_bytes a "team"'] == KIB * KIB
    assert [samples[f"namespace_{name} n99"] for name in ("bytes", "hits_total", "misses_total")] == [99, 1, 1]


def test_silent_and_rude_connections_do_not_keep_a_probe_out(start_node, port):
    start_node("--metrics-listen", f"127.0.0.1:{port}")
    with contextlib.ExitStack() as stack:
        for number in range(60):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).send(b"\xff\r\n\r\n" * (number % 2))
        assert fetch(port, "/healthz") == "ok\n"
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(port, "/")


def test_a_port_in_use_is_named(node):
    result = run("serve", "--listen", "127.0.0.1:0", "--metrics-listen", node.address)
    assert (result.returncode, "--metrics-listen" in result.stderr) == (1, True)


@pytest.mark.services
def test_promtool_accepts_a_members_metrics_and_they_show_an_etcd_outage(start_node, port, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        flags = ["--cluster", etcd.address, "--disk", tmp_path / "disk", "--disk-size", "16MiB"]
        start_node("--metrics-listen", f"127.0.0.1:{port}", *flags)
        subprocess.run(["promtool", "check", "metrics"], input=fetch(port, "/metrics"), text=True, check=True)
        assert (scrape(port)["cluster_members"], scrape(port)["etcd_up"]) == (1, 1)
    eventually(lambda: scrape(port)["etcd_up"] == 0)
    assert fetch(port, "/healthz") == "ok\n"
