"""Kills a sync, or fails its system call, at each step that changes the target, and checks what it promises.

A step is named for the function that takes it and the call that it makes. The steps are found by watching a sync, so a
new one is tried without being listed here.
"""

import errno
import itertools
import os
import random
import shutil
import signal
import sys
import traceback
from pathlib import Path

import pytest
from campaign.knobs import SCALE, SEED
from sync.trees import WORK, litter, make, noise, set_mtime, snapshot

from support import KIB, MIB
from tensorway.sync import SyncError, coordinator, sync_dir
from tensorway.sync.fs import kernel
from tensorway.sync.locations import parse_location
from tensorway.sync.protocol.messages import Options

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800 * max(SCALE, 1))]

CALLS = ["mkdir", "rmdir", "rename", "link", "symlink", "unlink", "fsync", "utime", "fchmod", "pwrite", "ftruncate"]
# Without these, the scene below would have stopped covering the publishing.
STEPS = {"_take_work.mkdir", "stamp.utime", "complete.ftruncate", "place_partial.fsync", "_rename.rename"}
STEPS_ATOMIC = {"link_tree.link", "commit.flush_file_system", "commit.exchange"}
PASSED, FAILED_CLEARLY, NO_SUCH_STEP = 0, 3, 4
COUNTED_AS = {"kill": "kills", "error": "other_faults"}


class Scene:
    """Two versions of a checkpoint folder, which differ in every way that a sync handles."""

    def __init__(self, top, seed):
        same = {"same": noise(seed, 70 * KIB), "mode": "m", "closed/inner": "i"}
        old = {"small": "old", "step_1/w": noise((seed, 1), 70 * KIB), "latest": Path("step_1"), "to-file/a": "a"}
        new = {"small": "newer", "step_2/w": old["step_1/w"], "latest": Path("step_2"), "to-file": "f"}
        old |= {"edited": noise((seed, 2), 80 * KIB), "large": "old", "to-folder": "f"}
        new |= {"edited": old["edited"] + b"more", "large": noise((seed, 3), MIB + 1), "to-folder/a": "a"}
        self.before, self.source = make(top / "old", same | old), make(top / "new", same | new)
        (self.source / "mode").chmod(0o600)
        for tree, name in itertools.product((self.before, self.source), [*same, "closed"]):
            set_mtime(tree / name, 10**18)
        self.old, self.new = snapshot(self.before), snapshot(self.source)
        self.target = top / "above/target"

    def reset(self, *, exists):
        shutil.rmtree(self.target.parent, ignore_errors=True)
        if exists:
            # So the old version is also a snapshot by hard links, which must never change.
            shutil.copytree(self.before, self.target, symlinks=True, copy_function=os.link)

    def sync(self, atomic):
        sync_dir(self.source, self.target, delete=True, atomic=atomic, timeout=120)

    def check_after_a_fault(self, *, atomic, existed):
        old, new = self.old if existed else {}, self.new
        found = {name: facts for name, facts in snapshot(self.target).items() if not name.startswith(WORK)}
        assert snapshot(self.before) == self.old
        if atomic:
            assert snapshot(self.target) in (old, new)
        found, old, new = ({name: facts for name, facts in tree.items() if facts[2]} for tree in (found, old, new))
        assert all(facts in (old.get(name), new.get(name)) for name, facts in found.items())
        assert found.keys() >= old.keys() & new.keys()
        if any(found.get(name) != old[name] for name in old.keys() & new.keys() - {"mode"}):
            assert "step_2/w" in found
        is_replacing = existed and found["latest"] == "step_2"
        if is_replacing or old.keys() - found.keys() - {"to-folder"}:
            assert all(found.get(name) == new[name] for name in new.keys() - {"latest", "to-file"})

    def check_next_sync(self, atomic):
        self.sync(atomic)
        assert (snapshot(self.target), litter(self.target.parent)) == (self.new, [])


def with_fault(action, number, fault):
    """Runs `action` in a child whose step of this number meets the fault. Returns the step's name, and the status."""

    def watched(call, name):
        def step(*arguments, **options):
            if next(numbers) == number:
                os.write(write_fd, f"{sys._getframe(1).f_code.co_name}.{name}".encode())
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return call(*arguments, **options)

        return step

    (read_fd, write_fd), numbers = os.pipe(), itertools.count()
    if not (child := os.fork()):
        status = 1
        try:
            for module, names in ((os, CALLS), (kernel, ["exchange", "flush_file_system"])):
                for name in names:
                    setattr(module, name, watched(getattr(module, name), name))
            action()
            status = PASSED if next(numbers) > number else NO_SUCH_STEP
        except SyncError as error:
            if "Input/output error" in str(error):
                status = FAILED_CLEARLY
            else:
                traceback.print_exc()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    os.close(write_fd)
    with os.fdopen(read_fd) as name:
        return name.read(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("lap", range(max(round(SCALE), 1)))
@pytest.mark.parametrize("fault", ["kill", "error"])
@pytest.mark.parametrize("exists", [True, False], ids=["old target", "new target"])
@pytest.mark.parametrize("atomic", [False, True], ids=["in place", "atomic"])
def test_the_promises_hold_after_a_fault_at_each_step(shm_dir, atomic, exists, fault, lap, capfd, tally):
    chance, scene = random.Random(f"{SEED} {lap} {atomic} {exists}"), Scene(shm_dir, (SEED, lap))
    scene.check_next_sync(atomic)  # Imports all that the children need.
    steps, second_kills = [], 0
    for number in itertools.count():
        scene.reset(exists=exists)
        capfd.readouterr()
        step, status = with_fault(lambda: scene.sync(atomic), number, fault)
        if status == NO_SUCH_STEP:
            break
        print(f"At step {number}, {step}")
        steps.append(step)
        assert status in ([-signal.SIGKILL] if fault == "kill" else [PASSED, FAILED_CLEARLY])
        scene.check_after_a_fault(atomic=atomic, existed=exists)
        if status == PASSED:
            # The call was one that a sync can do without, such as the removal of its empty work folder.
            assert {name: facts for name, facts in snapshot(scene.target).items() if WORK not in name} == scene.new
        # The sync that tidies up may be killed too, and may be of the other kind.
        if fault == "kill":
            second_kills += with_fault(lambda: scene.sync(atomic), chance.randrange(40), fault)[1] < 0
            scene.check_after_a_fault(atomic=atomic, existed=exists)
        scene.check_next_sync(chance.random() < 0.5)
    assert set(steps) >= STEPS | (STEPS_ATOMIC if atomic and exists else set())
    capfd.readouterr()
    tally("sync", **{COUNTED_AS[fault]: len(steps) + second_kills})


@pytest.mark.parametrize("fault", ["kill", "error"])
def test_a_removal_that_meets_a_fault_at_any_step_can_be_finished(shm_dir, fault, tally):
    def remove():
        coordinator.remove(parse_location(scene.target), Options())

    scene = Scene(shm_dir, SEED)
    for number in itertools.count():
        scene.reset(exists=True)
        step, status = with_fault(remove, number, fault)
        if status == NO_SUCH_STEP:
            break
        assert status == (-signal.SIGKILL if fault == "kill" else FAILED_CLEARLY), step
        remove()
        assert (snapshot(scene.target.parent), snapshot(scene.before)) == ({}, scene.old)
    assert number >= len(scene.old)
    tally("sync", **{COUNTED_AS[fault]: number})
