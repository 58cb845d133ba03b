import os
import pwd
import types
from pathlib import Path

import pytest
from sync.hosts import FileNode
from sync.trees import make, names, snapshot

from support import eventually, run
from tensorway.sync import SyncError, sync_dir
from tensorway.sync.fs import mounts, places


@pytest.mark.parametrize(("server", "is_shared"), [(b"filer:/export", True), (b"127.0.0.1:/", False)])
def test_two_hosts_see_an_overlap_on_nfs_while_a_job_writes_there(source, monkeypatch, server, is_shared):
    def seen_from(boot_id, path):
        monkeypatch.setattr(places, "_boot_id", lambda: boot_id)
        return places.locate(os.fsencode(path), {(b"", b"/"): mounts.Mount(b"1", b"0:50", b"/", b"nfs4", server)})

    outer = seen_from(b"one", make(source, {"ckpt": None}))
    before = source.stat().st_ctime_ns
    eventually(lambda: source.touch() or source.stat().st_ctime_ns != before)
    assert places.overlap(outer, seen_from(b"other", source / "ckpt")) == is_shared


@pytest.mark.parametrize("path", ["homes/user", "homes", "alias", "homes/user/d/.."])
@pytest.mark.parametrize("known_from", ["HOME", "passwd"])
def test_delete_refuses_a_home(source, tmp_path, monkeypatch, path, known_from):
    top = make(tmp_path / "top", {"homes/user/d/a": "a", "alias": Path("homes/user")})
    before = snapshot(top)
    if known_from == "HOME":
        monkeypatch.setenv("HOME", str(top / "homes/user"))
    else:
        monkeypatch.setattr(pwd, "getpwuid", lambda user: types.SimpleNamespace(pw_dir=str(top / "homes/user")))
    with pytest.raises(SyncError, match="home folder, which is never"):
        sync_dir(make(source, {"b": "b"}), f"{top}/{path}", delete=True)
    assert snapshot(top) == before
    sync_dir(source, top / "homes/user", fsync=False)
    sync_dir(source, top / "homes/user/d", delete=True, fsync=False)
    assert names(top / "homes/user") == ["b", "d", "d/b"]


def test_a_node_neither_empties_nor_removes_its_home(source, tmp_path, monkeypatch):
    home = make(tmp_path / "homes/user", {"a": "a"})
    monkeypatch.setenv("HOME", str(home))
    with FileNode(tmp_path / "state", tmp_path) as node:
        with pytest.raises(SyncError, match="home folder"):
            sync_dir(make(source, {"b": "b"}), node.at(home), delete=True)
        assert "home folder" in run("rm", node.at(home)).stderr
    assert (home / "a").exists()
