from pathlib import Path

import pytest
from sync.trees import make, set_mtime

from support import run
from tensorway.sync import SyncError, sync_dir


def test_links_that_were_followed_out_of_the_source_are_listed(sync, source, target, tmp_path):
    outside = make(tmp_path / "outside", {"key": "secret", "folder/a": "a"})
    make(source, {"a": "a", "inner": Path("a"), "d/key": outside / "key", "folder": Path("../outside/folder")})
    for options in ({"dry_run": True}, {}, {}):
        assert sync(**options)["followed"] == ["d/key", "folder"]
    assert sync(exclude=["key"])["followed"] == ["folder"]


def test_the_terminal_names_a_link_that_was_followed(source, target, tmp_path):
    make(source, {"key": make(tmp_path / "outside", {"key": "secret"}) / "key"})
    assert run("sync", source, target, "--no-fsync").stderr.startswith("warning: key is a link out of the source")


def test_an_mtime_from_another_age_is_named(shm_dir, target):
    set_mtime(make(shm_dir, {"d/old": "o"}) / "d/old", -(10**19))
    with pytest.raises(SyncError, match="mtime of d/old is not within"):
        sync_dir(shm_dir, target)
