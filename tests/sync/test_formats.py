"""What an interrupted sync of an earlier release left behind is still of use. Never write the kept file anew."""

import shutil
from pathlib import Path

import pytest
from sync.trees import litter, make, snapshot

from tensorway.sync import sync_dir

# The first 4 KiB of step/weights.
KEPT = Path(__file__).with_name("kept") / "d09499abeb257b6458c97d1fd8e586b6.v1.part"


@pytest.mark.parametrize(
    ("atomic", "work"), [(False, "target/.tensorway-partial"), (True, ".tensorway-partial-fc20a1facd1ed417")]
)
def test_a_partial_file_of_version_1_is_resumed(source, target, tmp_path, atomic, work):
    make(source, {"step/weights": "".join(f"{number:07}\n" for number in range(10_000))})
    shutil.copy(KEPT, make(tmp_path / work, {}))
    assert sync_dir(source, target, atomic=atomic, fsync=False)["bytes_reused"] == 4096
    assert (snapshot(target), litter(tmp_path)) == (snapshot(source), [])
