"""Runs sync_fuzz_target.py. A failure keeps the input, which that script can replay."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from campaign.knobs import SCALE, SEED

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800 * max(SCALE, 1))]


def test_no_conversation_crashes_a_session_or_leads_it_out_of_its_folder(shm_dir, tmp_path, tally):
    script, runs = Path(__file__).with_name("sync_fuzz_target.py"), round(3000 * SCALE)
    # To libFuzzer, a seed of 0 means a random one.
    command = [sys.executable, script, shm_dir, f"-runs={runs}", f"-seed={SEED + 1}", "-reload=0"]
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    kept = [shutil.copy(path, tmp_path) for path in shm_dir.glob("*-*")]
    assert result.returncode == 0, f"{kept}\n{result.stdout[-5000:]}"
    first, last = (int(re.search(rf"{stage} +cov: (\d+)", result.stdout)[1]) for stage in ("INITED", "DONE"))
    assert last > first > 300, "Coverage guided nothing."
    print(f"sync: {runs:,} inputs, {last} edges")
    tally("sync", fuzzed_inputs=runs)
