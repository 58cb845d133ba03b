"""Runs each target of runs_fuzz_targets.py. A failure's output names the input, which that script can replay."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from campaign.knobs import SCALE, SEED

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800 * max(SCALE, 1))]


@pytest.mark.parametrize(("target", "inputs"), [("logs", 7000), ("tables", 6000), ("flags", 8000)])
def test_any_file_is_read_rightly_or_refused_by_name(target, inputs, tmp_path, tally):
    script, runs = Path(__file__).with_name("runs_fuzz_targets.py"), round(inputs * SCALE)
    # To libFuzzer, a seed of 0 means a random one.
    command = [sys.executable, script, target, tmp_path, f"-runs={runs}", f"-seed={SEED + 1}", "-reload=0"]
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, f"In {tmp_path}:\n{result.stdout[-5000:]}"
    first, last = (int(re.search(rf"{stage} +cov: (\d+)", result.stdout)[1]) for stage in ("INITED", "DONE"))
    assert last > first, "Coverage guided nothing."
    print(f"{target}: {runs:,} inputs, {last} edges")
    tally("runs", fuzzed_inputs=runs)
