"""The files in deploy/. Each one's own command runs, moved to loopback and a scratch folder, with less memory."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import pytest
import yaml

import tensorway
from etcd_server import Etcd
from support import COMMAND, KIB, MIB, eventually, fill, reserve_port, value
from tensorway.cache.server import sizing
from tensorway.units import parse_size

DEPLOY = Path(__file__).parents[2] / "deploy"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PROGRAM = str(Path(sys.executable).with_name("tensorway"))


@contextlib.contextmanager
def running(command, environment=None):
    with subprocess.Popen(command, env={**os.environ, **(environment or {})}) as process:
        try:
            yield process
        finally:
            process.terminate()
    assert process.returncode == 0


def fetch(url):
    with DIRECT.open(url, timeout=30) as reply:
        return reply.read().decode()


def moved(path, **places):
    """The file's text, with its ports changed for free ones and each of `places` for its value."""
    text = (DEPLOY / path).read_text()
    for old, new in places.items():
        assert old in text
        text = text.replace(old, str(new))
    ports = {"7411": str(reserve_port()), "7412": str(reserve_port())}
    return re.sub(r"(?:(?<=:)|(?<=Port: ))741[12]\b", lambda match: ports[match[0]], text)


def test_the_systemd_unit_says_when_it_serves_and_keeps_its_values_over_a_restart(tmp_path, monkeypatch):
    places = {"/dev/shm": tmp_path, "/etc/tensorway": tmp_path, "/opt/tensorway/bin/tensorway": PROGRAM}
    unit = dict(re.findall(r"(?m)^(\w+)=(.*)", moved("systemd/tensorway.service", **places)))
    lines = f"{unit['Environment']}\n{moved('systemd/node.env', **{'16GiB': '8MiB'})}"
    environment = dict(re.findall(r"(?m)^(\w+)=(.*)", lines))
    monkeypatch.setenv("TENSORWAY_TOKEN_FILE", environment["TENSORWAY_TOKEN_FILE"])
    for expected, name in ((None, f"@tensorway-test-{os.urandom(8).hex()}"), (b"v", "notify")):
        with contextlib.chdir(tmp_path), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.bind(name.replace("@", "\0"))
            manager.settimeout(60)
            subprocess.run(shlex.split(unit["ExecStartPre"]), check=True)
            with running(shlex.split(unit["ExecStart"]), {**environment, "NOTIFY_SOCKET": name}):
                assert manager.recv(100) == b"READY=1"
                with tensorway.connect(environment["TENSORWAY_LISTEN"], transport="shm", timeout=20) as cache:
                    assert (cache.get(["k"]), cache.put(["k"], [b"v"]).ok) == ([expected], True)


@pytest.mark.services
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / "tensorway.service"
    unit.write_text(moved("systemd/tensorway.service", **{"/opt/tensorway/bin/tensorway": PROGRAM}))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, check=True)
    assert unit.name not in result.stdout + result.stderr


def test_the_images_own_command_serves_on_the_containers_address(tmp_path):
    [[program], arguments] = map(json.loads, re.findall(r"(?m)^(?:ENTRYPOINT|CMD) (.*)", moved("Dockerfile")))
    script = moved(program)
    port, metrics_port = re.findall(r"\$own:(\d+)", script)
    environment = {"TENSORWAY_MEMORY": "8MiB", "TENSORWAY_STATE_DIR": str(tmp_path / "state"), "HOSTNAME": "127.0.0.2"}
    environment["PATH"] = f"{Path(PROGRAM).parent}:{os.environ['PATH']}"
    assert os.access(DEPLOY / program, os.X_OK)
    with running(["sh", "-c", script, program, *arguments], environment) as node:
        eventually(lambda: fetch(f"http://127.0.0.2:{metrics_port}/healthz"), 60)
        with tensorway.connect(f"127.0.0.2:{port}", timeout=20) as cache:
            assert cache.put(["k"], [b"v"]).ok
        listening = [each for each in psutil.Process(node.pid).net_connections() if each.status == psutil.CONN_LISTEN]
        assert {each.laddr.ip for each in listening} == {"127.0.0.2"}


def test_the_slurm_script_serves_on_the_hosts_name_and_leaves_nothing(tmp_path):
    stand_ins = {
        "scontrol": "echo 127.0.0.2",
        "srun": f'while [ "${{1#--}}" != "$1" ]; do shift; done; echo $$ > {tmp_path}/step; exec "$@"',
        "scancel": f"kill $(cat {tmp_path}/step)",
    }
    for name, line in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a", "SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "127.0.0.2"}
    job |= {"CACHE_PORT": str(reserve_port()), "TENSORWAY_MEMORY": "8MiB"}
    job["PATH"] = f"{tmp_path}:{Path(PROGRAM).parent}:{os.environ['PATH']}"
    work = "import tensorway; assert tensorway.connect(timeout=20).put(['k'], [b'v'], pin=True).ok"
    script = moved("slurm/with-cache.sbatch", **{"/dev/shm": tmp_path})
    subprocess.run(["bash", "-c", script, "job", sys.executable, "-c", work], env=os.environ | job, check=True)
    assert not list(tmp_path.glob("tensorway-job-*"))


def test_the_pods_memory_limit_holds_the_memory_file_and_the_process():
    _, daemon_set = yaml.safe_load_all((DEPLOY / "kubernetes/node.yaml").read_text())
    [node] = daemon_set["spec"]["template"]["spec"]["containers"]
    flags = dict(argument.split("=") for argument in node["args"] if "=" in argument)
    memory, disk, limit = (
        parse_size(size, name="size")
        for size in (flags["--memory"], flags["--disk-size"], node["resources"]["limits"]["memory"])
    )
    assert sizing.plan(memory, None, disk).file_bytes + 1024 * MIB < limit


@pytest.mark.services
def test_the_client_pod_finds_the_daemon_sets_node_in_shared_memory(tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        places = {"/run/tensorway": tmp_path / "run", "/var/lib/tensorway": tmp_path / "disk"}
        sizes = {"16GiB": "8MiB", "100GiB": "16MiB", "etcd:2379": etcd.endpoint}
        config, daemon_set = yaml.safe_load_all(moved("kubernetes/node.yaml", **places, **sizes))
        pods = daemon_set["spec"]["template"]["spec"], yaml.safe_load(moved("kubernetes/client.yaml"))["spec"]
        known = {"status.hostIP": "127.0.0.1", "token": "a secret", **config["data"]}

        def environment(container):
            sources = {each["name"]: next(iter(each["valueFrom"].values())) for each in container["env"]}
            return {name: known[source.get("key") or source["fieldPath"]] for name, source in sources.items()}

        [node], [client] = (pod["containers"] for pod in pods)
        assert pods[1]["volumes"][0] in pods[0]["volumes"]
        assert places[client["volumeMounts"][0]["mountPath"]] == Path(node["volumeMounts"][0]["mountPath"])
        arguments = [re.sub(r"\$\((\w+)\)", lambda name: environment(node)[name[1]], each) for each in node["args"]]
        ports = {port["name"]: port["containerPort"] for port in node["ports"]}
        with running([*COMMAND, *arguments], environment(node)):
            for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
                url = f"http://127.0.0.1:{ports[node[kind]['httpGet']['port']]}{node[kind]['httpGet']['path']}"
                eventually(lambda url=url: fetch(url), 60)
            command = [sys.executable, *client["command"][1:]]
            printed = subprocess.check_output(command, env={**os.environ, **environment(client)}, text=True)
            assert printed == "True [b'hello'] shm\n"


@pytest.mark.services
def test_prometheus_answers_each_query_of_the_dashboard_and_fires_the_alerts(start_node, tmp_path):
    [group] = yaml.safe_load((DEPLOY / "monitoring/alerts.yml").read_text())["groups"]
    subprocess.run(["promtool", "check", "rules", DEPLOY / "monitoring/alerts.yml"], check=True)
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    metrics, web = f"127.0.0.1:{reserve_port()}", f"127.0.0.1:{reserve_port()}"
    job = {"job_name": "tensorway", "scrape_interval": "200ms", "static_configs": [{"targets": [metrics]}]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    prometheus = ["prometheus", f"--config.file={tmp_path}/prometheus.yml", f"--web.listen-address={web}"]

    def ask(query):
        for name, text in {"job": "tensorway", "instance": ".*", "__rate_interval": "1m", "__range": "1h"}.items():
            query = query.replace(f"${name}", text)
        reply = json.loads(fetch(f"http://{web}/api/v1/query?{urllib.parse.urlencode({'query': query})}"))
        return [sample for sample in reply["data"]["result"] if sample["value"][1] != "NaN"]

    def firing():
        return {rule["alert"].removeprefix("Tensorway") for rule in group["rules"] if ask(rule["expr"])}

    with running([*prometheus, f"--storage.tsdb.path={tmp_path}/data"]), Etcd(tmp_path / "etcd") as etcd:
        flags = ["--cluster", etcd.address, "--disk", tmp_path / "disk", "--disk-size", "16MiB", "--max-keys", 100]
        node = start_node("--metrics-listen", metrics, "--quota", "team=64KiB", *flags, memory="1MiB")
        with tensorway.connect(etcd.address, timeout=20) as cache:
            eventually(lambda: ask("up == 1"), 60)
            keys = fill(cache, "k", 32, 64 * KIB)
            eventually(lambda: cache.stats()["disk"]["keys"] == 16)
            assert cache.match_prefix(keys) == 32
            assert cache.get([keys[-1], "absent"]) == [value(keys[-1], 64 * KIB), None]
            with tensorway.connect(etcd.address, namespace="team", timeout=20) as team:
                assert team.put(["empty but for a byte"], [b"v"], pin=True).ok
            queries = [target["expr"] for panel in panels for target in panel["targets"]]
            # Here vLLM's queries only have to parse. The engines' tests find their series at a real /metrics.
            queries = [query for query in queries if "vllm:" not in query or ask(query)]
            with contextlib.suppress(AssertionError):
                eventually(lambda: cache.get([keys[-1]]) and all(map(ask, queries)))
            assert ([query for query in queries if not ask(query)], firing()) == ([], set())

            with (tmp_path / "disk" / "tensorway.values").open("r+b") as file:
                file.write(bytes(2 * MIB))
            assert cache.get(keys[:16]) == [None] * 16
            eventually(lambda: firing() == {"ChecksumFailures", "DiskErrors"})
            fill(cache, "small", 200, 8)
            eventually(lambda: "IndexFull" in firing())
        etcd.kill()
        eventually(lambda: "EtcdUnreachable" in firing())
        node.kill()
        eventually(lambda: "NodeDown" in firing())
