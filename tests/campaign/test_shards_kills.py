"""Kills the writer and the indexer at each of their steps. A reader gets a whole dataset, or an error that says why."""

import gzip
import itertools
import multiprocessing
import os
import pkgutil
import random
import shutil
import signal

import pytest
from campaign.knobs import SCALE, SEED

from tensorway.shards import Dataset, ShardError, Writer

ROUNDS = range(max(round(SCALE), 1))

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800)]

# Each step, and the call that makes it. The process dies before and after each such call in turn.
WRITER_STEPS = {
    "take the lock": "fcntl.flock",
    "clear the staging folder": "shutil.rmtree",
    "write samples": "tensorway.shards.writer._ShardFile._write_up_to",
    "write an index": "tensorway.shards.format.index.Index.write",
    "date an index": "os.utime",
    "flush": "os.fsync",
    "mark the set incomplete": "pathlib.Path.touch",
    "remove an old file, the mark or the lock": "pathlib.Path.unlink",
    "put a file in place": "pathlib.Path.replace",
}
INDEXER_STEPS = {
    "take the lock": "fcntl.flock",
    "scan": "tensorway.shards.format.scan.scan",
    "flush an unpacked copy": "os.fsync",
    "write an index": "tensorway.shards.format.index.Index.write",
    "date an index": "os.utime",
    "put a file in place": "pathlib.Path.replace",
    "remove the lock": "pathlib.Path.unlink",
}


def die_at(name, moment, nth, work):
    owner, attribute = name.rsplit(".", 1)
    owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
    original = getattr(owner, attribute)

    def call(*arguments, **options):
        if next(calls) != nth:
            return original(*arguments, **options)
        if moment == "after":
            original(*arguments, **options)
        return os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, attribute, call)
    work()


def deaths(name, prepare, work):
    """Yields after each death, until the work outlives its last such call."""
    for nth in itertools.count(1):
        for moment in ("before", "after"):
            prepare()
            process = multiprocessing.get_context("fork").Process(target=die_at, args=(name, moment, nth, work))
            process.start()
            process.join()
            if process.exitcode == 0:
                assert nth > 1, f"{name} is no step any more."
                return
            assert process.exitcode == -signal.SIGKILL
            yield f"{moment} call {nth} of {name}"


def samples(chance, label, count):
    sizes = (chance.choice([0, 100, 3000, 300_000]) for _ in range(count))
    return [{"__key__": f"{label}{number}", "bin": chance.randbytes(size)} for number, size in enumerate(sizes)]


def pack(folder, contents):
    with Writer(folder, max_samples=3) as out:
        for sample in contents:
            out.write(sample)
    return folder


def files(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


def restore(folder, original):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(original, folder)


@pytest.mark.parametrize("round_", ROUNDS)
@pytest.mark.parametrize("change", ["grows", "shrinks"])
@pytest.mark.parametrize("step", WRITER_STEPS)
def test_a_killed_writer_leaves_the_old_set_the_new_one_or_an_error(tmp_path, step, change, round_, tally):
    chance, folder = random.Random(f"{SEED} {step} {change} {round_}"), tmp_path / "data"
    counts = sorted([chance.randint(1, 6), chance.randint(7, 12)], reverse=change == "shrinks")
    old, new = samples(chance, "old", counts[0]), samples(chance, "new", counts[1])
    old_files, new_files = files(pack(tmp_path / "old", old)), files(pack(tmp_path / "new", new))
    for where in deaths(WRITER_STEPS[step], lambda: restore(folder, tmp_path / "old"), lambda: pack(folder, new)):
        # Other programs know nothing of the mark, and must find whole shards of one packing.
        visible = files(folder, "shard-*").items()
        assert visible <= old_files.items() or visible <= new_files.items(), where
        try:
            found = list(Dataset(folder))
        except ShardError as error:
            found = str(error)
        assert found in (old, new) or "pack them again" in found, where
        assert files(pack(folder, new)) == new_files, where
        tally("shards", kills=1)


@pytest.mark.parametrize("round_", ROUNDS)
@pytest.mark.parametrize("step", INDEXER_STEPS)
def test_a_killed_indexer_leaves_nothing_that_misleads_the_next(tmp_path, home, step, round_, tally):
    chance, folder = random.Random(f"{SEED} {step} {round_}"), tmp_path / "data"
    old, new = samples(chance, "old", 6), samples(chance, "new", 6)

    def put(source):
        shutil.copyfile(source / "shard-000000.tar", folder / "a.tar")
        (folder / "b.tgz").write_bytes(gzip.compress((source / "shard-000001.tar").read_bytes(), 1))

    def make_stale():
        for each in (folder, home):
            shutil.rmtree(each, ignore_errors=True)
        folder.mkdir()
        put(tmp_path / "old")
        assert list(Dataset(folder)) == old
        put(tmp_path / "new")

    pack(tmp_path / "old", old)
    pack(tmp_path / "new", new)
    for where in deaths(INDEXER_STEPS[step], make_stale, lambda: Dataset(folder)):
        assert list(Dataset(folder)) == new, where
        tally("shards", kills=1)
