"""The drop-in on a real cluster of two nodes, in a network namespace that has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.services
@pytest.mark.timeout(600)
def test_the_drop_in_keeps_rays_contract_between_two_nodes(tmp_path):
    # Ray looks for cloud metadata unless this file says that it runs on none.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    # Every process of the cluster ends with the namespace's first.
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--noconftest", "--timeout=400"]
    tests += [f"--basetemp={tmp_path}/inner", Path(__file__).with_name("ray_cluster.py")]
    result = subprocess.run(
        [*isolated, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh", *tests],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout


def test_without_ray_the_error_names_the_extra():
    program = "import sys; sys.modules['ray'] = None; import tensorway.compat.file_transfer"
    complaint = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stderr
    assert "MissingExtraError: tensorway.compat.file_transfer needs the 'ray' extra" in complaint
