"""Runs each target of shards_fuzz_targets.py. A failure's output names the input, which that script can replay."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from campaign.knobs import SCALE, SEED

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800 * max(SCALE, 1))]


@pytest.mark.parametrize(("target", "inputs"), [("tars", 15_000), ("indexes", 1_500), ("pickles", 40_000)])
def test_any_bytes_are_read_rightly_or_refused(target, inputs, tmp_path, tally):
    script, runs = Path(__file__).with_name("shards_fuzz_targets.py"), round(inputs * SCALE)
    # To libFuzzer, a seed of 0 means a random one.
    command = [sys.executable, script, target, tmp_path, f"-runs={runs}", f"-seed={SEED + 1}", "-reload=0"]
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, f"In {tmp_path}:\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    first, last = (int(re.search(rf"{stage} +cov: (\d+)", result.stderr)[1]) for stage in ("INITED", "DONE"))
    assert last > first, "Coverage guided nothing."
    print(f"{target}: {runs:,} inputs, {last} edges")
    tally("shards", fuzzed_inputs=runs)
