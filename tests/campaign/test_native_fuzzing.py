"""Runs each target of tests/native/fuzz.cpp. A failure's output names the input, which the fuzzer can replay."""

import os
import re
import subprocess

import pytest
from campaign import builds
from campaign.knobs import SCALE, SEED

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800 * max(SCALE, 1))]


@pytest.mark.parametrize(
    ("target", "inputs", "max_bytes"),
    [("requests", 8000, 4096), ("replies", 8000, 4096), ("memory", 8000, 10_000), ("manifest", 8000, 2048)],
)
def test_any_bytes_are_read_rightly_or_refused(target, inputs, max_bytes, tmp_path, tally):
    (corpus := tmp_path / "corpus").mkdir()
    runs = round(inputs * SCALE)
    # To libFuzzer, a seed of 0 means a random one.
    flags = [f"-runs={runs}", f"-seed={SEED + 1}", f"-max_len={max_bytes}", "-reload=0", "-timeout=120"]
    environment = os.environ | {"FUZZ_TARGET": target, "FUZZ_SEEDS": str(corpus), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [builds.FUZZER, corpus, *flags]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, f"In {tmp_path}:\n{result.stderr[-8000:]}"
    first, last = (int(re.search(rf"{stage} +cov: (\d+)", result.stderr)[1]) for stage in ("INITED", "DONE"))
    assert last > first > 300, "Coverage guided nothing."
    print(f"{target}: {runs:,} inputs, {last} edges")
    tally("native fuzzing", fuzzed_inputs=runs)
