import os
import subprocess
import sys
from pathlib import Path

import pytest

import tensorway
from support import Program


@pytest.mark.services
@pytest.mark.timeout(600)
def test_one_call_starts_a_node_on_each_host_of_a_real_ray_cluster(tmp_path):
    # Ray looks for cloud metadata unless this file says that it runs on none.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    # It has only loopback, and every process of the cluster ends with the namespace's first.
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--noconftest", "--timeout=400"]
    tests += [f"--basetemp={tmp_path}/inner", Path(__file__).with_name("ray_hosts.py")]
    command = [*isolated, "sh", "-c", 'ip link set lo up && "$@" 2>&1; exit $?', "sh", *tests]
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"memory": "lots"}, "memory"),
        ({"disk": "/nvme"}, "go together"),
        ({"disk_size": "1GiB"}, "go together"),
        ({"cluster": "127.0.0.1:2379"}, "etcd://HOST:PORT/NAME"),
        ({"port": 70000}, "port is 70000"),
        ({"timeout": -1}, "timeout"),
        ({}, r"ray\.init"),
    ],
)
def test_misuse_is_refused_and_starts_no_ray(options, complaint):
    with pytest.raises(tensorway.UsageError, match=complaint):
        tensorway.ray_nodes(**options)


def test_without_ray_the_error_names_the_extra():
    source = """
        sys.modules["ray"] = None
        try:
            tensorway.ray_nodes()
        except tensorway.MissingExtraError as error:
            print(error)
    """
    with Program(source) as program:
        assert "needs the 'ray' extra" in program.read()
