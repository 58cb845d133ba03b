"""The drop-in on a real cluster of three nodes, in a network namespace that has only loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

from offline import run_ray_tests


@pytest.mark.services
@pytest.mark.timeout(600)
def test_the_drop_in_keeps_rays_contract_between_nodes(tmp_path, released):
    run_ray_tests(Path(__file__).with_name("ray_cluster.py"), tmp_path)


def test_without_ray_the_error_names_the_extra():
    program = "import sys; sys.modules['ray'] = None; import tensorway.compat.file_transfer"
    complaint = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stderr
    assert "MissingExtraError: tensorway.compat.file_transfer needs the 'ray' extra" in complaint
