"""Runs under each sanitizer the ordinary tests of the native code that the cache's campaign does not reach."""

import os
import re
import subprocess
import sys

import pytest
from campaign import builds

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800)]

_THREADED = [
    "ucx/test_writes.py::test_pieces_of_any_size_land_in_order_in_one_range",
    "ucx/test_writes.py::test_many_processes_and_threads_write_to_one_target_at_once",
    "ucx/test_faults.py::test_close_and_removal_race_with_writers_and_every_future_ends",
    "ucx/test_faults.py::test_a_write_to_a_closed_region_is_refused_and_others_go_on",
    "native/test_copy.py::test_a_checksum_joined_from_threads_and_pieces_equals_the_sequential_one",
    "cache/client/test_streams.py::test_striped_values_are_those_that_any_other_client_sees",
    "cache/client/test_streams.py::test_a_scoped_token_gets_streams_too",
    "cache/client/test_streams.py::test_a_put_that_loses_a_stripe_fails_whole_and_frees_its_room",
    "test_pages.py::test_a_batch_that_threads_share_lands_in_place",
]
TESTS = {
    "tsan": _THREADED,
    "asan": [
        *_THREADED,
        "native/test_copy.py::test_every_kernel_computes_crc32c_at_every_length_and_alignment",
        "cache/client/test_calls.py::test_a_batch_of_thousands_of_keys_is_windowed",
        "cache/client/test_calls.py::test_namespaces_share_no_keys_and_clear_empties_only_its_own",
        "cache/server/test_leases.py::test_a_lease_never_fails_a_put",
        "cache/server/test_quotas.py::test_the_limits_pins_and_figures_hold_through_random_calls_and_restarts",
        "test_pages.py::test_pages_move_what_a_list_of_the_same_pieces_does",
        "weights/test_chunks.py",
        "shards/storage/test_local.py",
        "shards/codecs/test_pickles.py",
        "sync/test_promises.py::test_every_name_of_a_folder_arrives_wherever_its_listings_end",
    ],
}

_PROVOKE = {
    # One byte past the end of a buffer.
    "asan": "run_kernel(0, 1, 0, libc.malloc(4096), libc.malloc(4097), 4097)",
    # Two clients fill one buffer, with nothing to order them.
    "tsan": """
import tensorway, threading
with tensorway.local_node(memory="8MiB") as node:
    caches, buffer = [tensorway.connect(node.address, timeout=120) for _ in "ab"], bytearray(100_000)
    caches[0].put(["k"], [buffer])
    fill = lambda cache: [cache.get_into(["k"], [buffer]) for _ in range(10)]
    while not any(pathlib.Path(sys.argv[1]).iterdir()):
        threads = [threading.Thread(target=fill, args=[cache]) for cache in caches]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
""",
}


@pytest.mark.parametrize("sanitizer", TESTS)
def test_ordinary_tests_pass_under_a_sanitizer(sanitizer, reports, tmp_path, tally):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"]
    command += ["--timeout=900", *(f"tests/{name}" for name in TESTS[sanitizer])]
    environment = os.environ | builds.environment(sanitizer, reports)
    result = subprocess.run(command, cwd=builds.ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-3000:]
    tally(f"under {sanitizer}", ordinary_tests=int(re.search(r"(\d+) passed", result.stdout)[1]))


@pytest.mark.parametrize(("sanitizer", "finding"), [("asan", "heap-buffer-overflow"), ("tsan", "data race")])
def test_a_sanitizer_sees_misuse_of_the_native_code(sanitizer, finding, tmp_path, tally):
    source = f"""
import ctypes, pathlib, sys
from tensorway._native import run_kernel
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
{_PROVOKE[sanitizer]}"""
    (folder := tmp_path / "reports").mkdir()
    subprocess.run([sys.executable, "-c", source, folder], env=os.environ | builds.environment(sanitizer, folder))
    assert any(finding in path.read_text() for path in folder.iterdir())
    tally("checker", planted_bugs_found=1)
