"""Kills a node at each fault_point() in native/store, and checks what the next node makes of what it left.

The nodes are the build under ASan and UBSan, so those watch each recovery too.
"""

import contextlib
import itertools
import random
import re
import signal

import pytest
from campaign import builds, warm
from campaign.knobs import SCALE, SEED
from campaign.space import grants_whole_arena, stalling_writer

import tensorway
from support import KIB, eventually, value
from tensorway import Status

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800 * max(SCALE, 1))]

POINTS = re.findall(r'fault_point\("(.+)"\);', "".join(builds.sources_with(None).values()))
NEED_A_DISK = ("spill.", "fetch.", "save.", "load.")
# A process comes to these only once.
ONCE = {"recover.counts_cleared", "recover.slots_cleared", "recover.index_rebuilt", "recover.reservations_kept"}
ONCE |= {"save.values_written", "save.manifest_flushed"}
STALLED_BYTES = 64 * KIB


class Trial:
    """One state directory through many lives of its node, and what its keys may hold."""

    def __init__(self, parent, folder, chance, *, has_disk):
        self.parent, self.state_dir, self.chance, self.has_disk = parent, folder / "state", chance, has_disk
        self.flags = ["--listen=127.0.0.1:0", f"--state-dir={self.state_dir}", "--memory=1MiB", "--max-keys=400"]
        self.flags += [f"--disk={folder / 'disk'}", "--disk-size=16MiB"] if has_disk else []
        # For each key, least recently written first: its acknowledged value, then those of writes that failed since.
        self.allowed, self.serials = {}, itertools.count()
        self.process, self.checked, self.withheld = None, 0, 0

    def start(self, kill_at=""):
        """False if it was killed before it served."""
        self.process = self.parent.fork("serve", *self.flags, TENSORWAY_KILL_AT=kill_at)
        with self.process.stdout as output:
            line = output.readline()
        if not line.startswith("tensorway node ready on "):
            assert self.end() == -signal.SIGKILL
            return False
        self.address = line.split()[-1]
        return True

    def end(self, number=None):
        """Returns its exit status."""
        if number:
            self.process.send_signal(number)
        return self.process.wait()

    def connect(self):
        return tensorway.connect(self.address, transport=self.chance.choice(["shm", "tcp"]), timeout=120)

    def work(self, calls):
        """False if the node died under it."""
        with contextlib.suppress(tensorway.UnavailableError), self.connect() as cache:
            return all(self._call(cache) for _ in range(calls))
        return False

    def kill_at(self, point):
        if point.startswith("load."):
            assert self.end(signal.SIGTERM) == 0
        else:
            self.end(signal.SIGKILL)
        if not self.start(f"{point}:{1 if point in ONCE else self.chance.randint(1, 12)}"):
            return
        if point.startswith("save."):
            assert self.work(20)
            self.process.terminate()
        else:
            assert not self.work(2000), f"No call came to {point}."
        assert self.end() == -signal.SIGKILL

    def check(self):
        with self.connect() as cache:
            stats, found = cache.stats(), [cache.get([key])[0] for key in self.allowed]
        for key, data in zip(self.allowed, found, strict=True):
            assert data is None or data in self.allowed[key], f"wrong, torn or revived value: {key}"
        # With the disk all fit. Without it, the newest quarter of the memory is safe from eviction.
        newer_bytes = 0
        for key, data in zip(reversed(self.allowed), reversed(found), strict=True):
            newer_bytes += max(len(each or b"") for each in self.allowed[key])
            assert data in self.allowed[key] or (not self.has_disk and newer_bytes > 256 * KIB), f"lost value: {key}"
        assert stats["keys"] == sum(data is not None for data in found), "an entry that no read finds"
        assert stats["reserved_bytes"] == self.withheld
        self.allowed = {key: [data] for key, data in zip(self.allowed, found, strict=True)}
        self.checked += len(found)

    def _call(self, cache):
        keys, kind = [f"k{number}" for number in self.chance.sample(range(150), 4)], self.chance.random()
        if kind < 0.2 and self.has_disk:
            found = cache.get(keys)
            assert all(data in self.allowed.get(key, [None]) for key, data in zip(keys, found, strict=True))
            self.checked += len(keys)
            return True
        sizes = [self.chance.choice([0, 100, 5000, 30_000, 60_000]) for _ in keys]
        values = [None if kind > 0.85 else value(next(self.serials), size) for size in sizes]
        statuses = cache.delete(keys) if kind > 0.85 else cache.put(keys, values)
        for key, data, status in reversed(list(zip(keys, values, statuses, strict=True))):
            assert status in (Status.OK, Status.MISS, Status.UNAVAILABLE)
            if status == Status.UNAVAILABLE:
                self.allowed.setdefault(key, [None]).append(data)
            else:
                self.allowed.pop(key, None)
                self.allowed[key] = [data]
        return Status.UNAVAILABLE not in statuses


@pytest.mark.parametrize("has_disk", [False, True], ids=["memory", "disk"])
def test_a_node_killed_at_any_step_keeps_its_promises(has_disk, tmp_path, reports, tally):
    # With a disk that holds everything, nothing is evicted outright.
    points = [point for point in POINTS if not point.startswith("evict." if has_disk else NEED_A_DISK)]
    points *= max(round(4 * SCALE), 1)
    with warm.Parent(warm.NODE, builds.environment("asan", reports)) as parent, contextlib.ExitStack() as stack:
        trial = Trial(parent, tmp_path, random.Random(f"{SEED} {has_disk}"), has_disk=has_disk)
        stack.callback(lambda: trial.process and trial.end(signal.SIGKILL))
        assert trial.start()
        assert trial.work(100)
        # A clean stop frees the memory file, reservations and all, so the stalled writer goes through the rest.
        for stalls in (False, True):
            if stalls:
                writer = stack.enter_context(stalling_writer(trial.address, STALLED_BYTES))
                writer.wait_until_stopped()
                trial.withheld = STALLED_BYTES + 64
            for point in [point for point in points if point.startswith("load.") != stalls]:
                print(f"At {point}")
                trial.kill_at(point)
                assert trial.start()
                trial.check()
        writer.resume()
        assert writer.read() == "done"
        writer.kill()
        trial.withheld = 0
        trial.check()
        eventually(lambda: grants_whole_arena(trial.state_dir), 120)
    assert len(set(points)) >= 15
    tally("store's fault points", kills=len(points), checked_operations=trial.checked)
