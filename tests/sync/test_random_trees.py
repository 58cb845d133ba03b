import os
import random
import shutil
from pathlib import Path

import pytest
from sync.trees import litter, make, noise, patch, paths, set_mtime, snapshot

from support import KIB, MIB

NAMES = ["a", "b", "c d", "é", "\n", os.fsdecode(b"\xff")]
SIZES = [0, 1, 4096, 64 * KIB, 64 * KIB + 1, 300 * KIB, MIB, MIB + 4097]


def clear(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def edit(top, chance):
    real = sorted(path for path in paths(top) if not path.is_symlink())
    files = [path for path in real if path.is_file()]
    place = chance.choice([top, *(path for path in real if path.is_dir())]) / chance.choice(NAMES)
    file = chance.choice(files) if files else None
    match chance.choice(["file", "file", "folder", "link", "remove", "patch", "resize", "copy", "mode", "touch"]):
        case "folder":
            clear(place)
            place.mkdir()
        case "link":
            clear(place)
            place.symlink_to(Path(chance.choice(NAMES)))
        case "remove":
            clear(place)
        case "patch" if file:
            patch(file, chance.randrange(2 * MIB), noise(chance.random(), chance.choice(SIZES[1:4])))
        case "resize" if file:
            os.truncate(file, chance.choice(SIZES))
        case "copy" if file:
            content = file.read_bytes()
            clear(place)
            place.write_bytes(content)
        case "mode" if real:
            chance.choice(real).chmod(chance.choice([0o700, 0o755, 0o777]))
        case "touch" if real:
            set_mtime(chance.choice(real), chance.randrange(2 * 10**18))
        case _:
            clear(place)
            place.write_bytes(noise(chance.random(), chance.choice(SIZES)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 1))))
def test_a_target_follows_its_source_through_random_edits(sync, source, target, tmp_path, seed, request):
    chance = random.Random(f"{seed} {request.node.callspec.id}")
    make(source, {})
    make(target, {})
    for _ in range(10):
        for _ in range(chance.randrange(1, 25)):
            edit(chance.choice([source, source, source, target]), chance)
        make(source, {"never empty": ""})
        # Two edits within one tick of the clock can give unlike files one size and mtime.
        for path in paths(target):
            if path.is_file() and path.stat().st_mtime_ns == path.stat().st_ctime_ns:
                set_mtime(path, 1)
        sync(delete=True, atomic=chance.random() < 0.3, checksum=chance.random() < 0.3, fsync=chance.random() < 0.1)
        assert snapshot(target) == snapshot(source)
        assert not litter(tmp_path)
