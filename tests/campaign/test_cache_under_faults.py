"""Clients on every transport use the cache, while a seeded schedule of faults hits them, the nodes and the wires."""

import math
import random
import shutil

import pytest
from campaign import builds, cache_client
from campaign.cache_scene import Cluster, DamagedCluster, FullNode, LoneNode, Violation
from campaign.knobs import SCALE, SEED

from support import MIB

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800 * max(SCALE, 1))]

# How often each fault comes, for each seed, at a scale of 1.
KILLS = {"kill_client": 38, "kill_node": 18}
ANYWHERE = {
    **KILLS,
    "freeze_client": 3,
    "freeze_node": 2,
    "hang_node": 1,
    "cut_connections": 3,
    "delay_connections": 1,
    "flip_bits_on_wire": 2,
}
WITH_DISKS = {**ANYWHERE, "restart_node": 2, "fill_disk": 1, "hang_disk": 1}
FAULTS = {
    LoneNode: {**ANYWHERE, "stall_writer": 1},
    FullNode: WITH_DISKS,
    Cluster: {**WITH_DISKS, "join_or_leave": 4},
    DamagedCluster: {**WITH_DISKS, "join_or_leave": 4, "flip_bits_in_memory": 6, "flip_bits_on_disk": 3},
}
# A short run has one.
SEEDS = [f"{SEED}.{number}" for number in range(math.ceil(3 * min(SCALE, 1)))]
# For each step and thread, at least.
KEYS_EACH = 40


@pytest.fixture
def folder(shm_dir, tmp_path):
    return shm_dir if shutil.disk_usage(shm_dir).free > 1024 * MIB else tmp_path


def schedule(kind, seed, scale):
    """Has each fault at least once. Every other one meets a kill while it lasts."""
    chance = random.Random(seed)
    faults = [name for name, count in FAULTS[kind].items() for _ in range(max(round(count * scale), 1))]
    chance.shuffle(faults)
    return [[name, *chance.sample(list(KILLS), number % 2)] for number, name in enumerate(faults)]


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize(("build", "seed"), [*(("shipped", seed) for seed in SEEDS), ("asan", SEED), ("tsan", SEED)])
def test_the_promises_hold(kind, build, seed, folder, reports, tally):
    is_shipped, seed = build == "shipped", f"{seed} {kind.__name__} {build}"
    steps = schedule(kind, seed, SCALE if is_shipped else SCALE / 10)
    with kind(folder, seed, None if is_shipped else builds.environment(build, reports)) as scene:
        scene.play(steps, KEYS_EACH)
        scene.finish()
    checked, pins = scene.column(cache_client.CHECKED), scene.column(cache_client.PINS).sum()
    assert all(scene.column(cache_client.HITS) > checked / 50), "Too few reads gave a value."
    assert pins or scene.keeps == "nothing", "No pinned value was read."
    longest = max(scene.column(cache_client.LONGEST_CALL)) * cache_client.TICK
    print(f"The longest call took {longest:.1f} s, with a timeout of {scene.timeout} s.")
    tally(
        "cache's live scenes" if is_shipped else f"under {build}",
        kills=scene.kills,
        other_faults=sum(step[0] not in KILLS for step in steps),
        pairs_of_faults=sum(len(step) > 1 for step in steps),
        checked_operations=int(checked.sum()),
        pins_read=int(pins),
        versions_loaded=scene.versions[cache_client.LOADED],
    )


@pytest.mark.parametrize(
    ("bug", "kind", "fault", "verdict"),
    [
        ("unchecked reads", LoneNode, "freeze_client", "wrong or torn bytes"),
        ("early reuse", LoneNode, "stall_writer", "lost value"),
        ("no deadline", LoneNode, "hang_node", "call past its deadline"),
        ("no reuse", LoneNode, "kill_client", "lost space"),
        ("no pins", FullNode, "kill_client", "lost pin"),
    ],
)
def test_the_checker_finds_a_bug_that_is_built_in(bug, kind, fault, verdict, folder, reports, tally):
    def play():
        with kind(folder, SEED, builds.environment(bug, reports), has_weights=False) as scene:
            # Only the leak has to wait for the end.
            scene.play([[fault]] * (1 if verdict == "lost space" else 500), 300)
            scene.finish(patience=2)

    with pytest.raises(Violation, match=verdict):
        play()
    tally("checker", planted_bugs_found=1)
