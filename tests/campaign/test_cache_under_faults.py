"""Clients on every transport use the cache, while a seeded schedule of faults hits them, the nodes and the wires."""

import random
import shutil

import pytest
from campaign import builds, cache_client
from campaign.cache_scene import Cluster, LoneNode, Violation
from campaign.knobs import SCALE, SEED

from support import MIB

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800 * max(SCALE, 1))]

# How often each fault comes, at a scale of 1.
ANYWHERE = {
    "kill_client": 10,
    "freeze_client": 3,
    "kill_node": 5,
    "freeze_node": 2,
    "hang_node": 1,
    "cut_connections": 3,
    "delay_connections": 2,
    "flip_bits_on_wire": 3,
}
FAULTS = {
    LoneNode: {**ANYWHERE, "stall_writer": 2},
    Cluster: {
        **ANYWHERE,
        "restart_node": 2,
        "join_or_leave": 4,
        "fill_disk": 1,
        "flip_bits_in_memory": 6,
        "flip_bits_on_disk": 3,
    },
}
# For each fault and thread. With the counts above, that makes a million.
KEYS_EACH = 1100


@pytest.fixture
def folder(shm_dir, tmp_path):
    return shm_dir if shutil.disk_usage(shm_dir).free > 1024 * MIB else tmp_path


def schedule(kind, seed, scale):
    """Has each fault at least once."""
    faults = [name for name, count in FAULTS[kind].items() for _ in range(max(round(count * scale), 1))]
    random.Random(seed).shuffle(faults)
    return faults


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("build", ["shipped", "asan", "tsan"])
def test_the_promises_hold(kind, build, folder, reports, tally):
    is_shipped, seed = build == "shipped", f"{SEED} {kind.__name__} {build}"
    faults = schedule(kind, seed, SCALE if is_shipped else SCALE / 8)
    with kind(folder, seed, None if is_shipped else builds.environment(build, reports)) as scene:
        scene.play(faults, KEYS_EACH if is_shipped else 100)
        scene.finish()
    checked, hits = scene.column(cache_client.CHECKED), scene.column(cache_client.HITS)
    assert all(hit > count / 50 for hit, count in zip(hits, checked, strict=True)), "Too few reads gave a value."
    longest = max(scene.column(cache_client.LONGEST_CALL)) * cache_client.TICK
    print(f"The longest call took {longest:.1f} s, with a timeout of {scene.timeout} s.")
    part = "cache" if is_shipped else f"under {build}"
    tally(part, kills=scene.kills, other_faults=len(faults) - scene.kills, checked_operations=sum(checked))


@pytest.mark.parametrize(
    ("bug", "fault", "verdict"),
    [
        ("unchecked reads", "freeze_client", "wrong or torn bytes"),
        ("early reuse", "stall_writer", "lost value"),
        ("no deadline", "hang_node", "call past its deadline"),
        ("no reuse", "kill_client", "lost space"),
    ],
)
def test_the_checker_finds_a_bug_that_is_built_in(bug, fault, verdict, folder, reports, tally):
    def play():
        with LoneNode(folder, SEED, builds.environment(bug, reports)) as scene:
            # Only the leak has to wait for the end.
            scene.play([fault] * (1 if verdict == "lost space" else 500), 300)
            scene.finish(patience=2)

    with pytest.raises(Violation, match=verdict):
        play()
    tally("checker", planted_bugs_found=1)
