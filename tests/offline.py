"""A place to run Ray, which listens on every interface and reaches out by default. Needs root and iproute2."""

import os
import subprocess
import sys

# It has only loopback, and every process in it ends with the first.
OFFLINE = [
    *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@" 2>&1; exit $?', "sh"),
]


def ray_settings(home):
    # Ray looks for cloud metadata unless this file says that it runs on none.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", **token}


def run_ray_tests(file, scratch):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--noconftest", "--timeout=400"]
    command = [*OFFLINE, *tests, f"--basetemp={scratch}/inner", file]
    result = subprocess.run(
        command, env=environment | ray_settings(scratch), stdout=subprocess.PIPE, text=True, check=False
    )
    assert result.returncode == 0, result.stdout
