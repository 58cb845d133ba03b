"""Targets that ignore the case of names."""

import os
from pathlib import Path

import pytest
from sync.trees import make

from tensorway.sync import SyncError, sync_dir


@pytest.fixture
def caseless(target, monkeypatch):
    """Makes the target find a name in any case, and keep the spelling that it has, as SMB and exFAT do."""

    def stored(name, folder):
        if folder is None or not Path(f"/proc/self/fd/{folder}").readlink().is_relative_to(target):
            return name
        listed = map(os.fsencode, os.listdir(f"/proc/self/fd/{folder}"))  # noqa: PTH208
        return next((each for each in listed if each.lower() == os.fsencode(name).lower()), name)

    def blind(call):
        return lambda name, *rest, dir_fd=None, **more: call(stored(name, dir_fd), *rest, dir_fd=dir_fd, **more)

    rename = os.rename
    for call in ("access", "lstat", "open"):
        monkeypatch.setattr(os, call, blind(getattr(os, call)))
    monkeypatch.setattr(os, "rename", lambda old, new, **at: rename(old, stored(new, at["dst_dir_fd"]), **at))
    return target


def test_delete_spares_what_a_target_that_ignores_case_spells_otherwise(source, caseless):
    make(source, {"Model.bin": "newer", "readme": "newer", "Data/a": "newer"})
    make(caseless, {"model.bin": "old", "README": "old", "DATA/A": "old", "DATA/extra": "e"})
    assert sync_dir(source, caseless, delete=True, fsync=False)["files_deleted"] == 1
    assert [(caseless / name).read_text() for name in ("model.bin", "README", "DATA/A")] == ["newer"] * 3


def test_a_folder_of_names_that_all_changed_case_is_not_listed_once_for_each(source, target, monkeypatch):
    make(source, {f"img-{number}": "" for number in range(50)})
    make(target, {f"IMG-{number}": "" for number in range(50)})
    scandir, listed = os.scandir, []

    def note_listing(folder):
        listed.append(Path(f"/proc/self/fd/{folder}" if isinstance(folder, int) else os.fsdecode(folder)).resolve())
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", note_listing)
    assert sync_dir(source, target, delete=True, fsync=False)["files_deleted"] == 50
    assert 0 < listed.count(target.resolve()) < 10


@pytest.mark.parametrize("twin", ["Name", "NAME/inner"])
def test_two_spellings_of_a_name_are_refused_where_case_is_ignored(source, caseless, twin):
    with pytest.raises(SyncError, match=r"ignores the case of names.*Rename one"):
        sync_dir(make(source, {"name": "one", twin: "other"}), caseless, fsync=False)
