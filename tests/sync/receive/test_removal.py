import json
from pathlib import Path

import pytest
from sync.trees import make, names, snapshot

from support import run
from tensorway.sync import SyncError, coordinator
from tensorway.sync.locations import parse_location
from tensorway.sync.protocol.messages import Options


def test_rm_removes_a_tree_and_says_when_there_is_none(file_node, target):
    make(target, {"d/a": "a"})
    assert (run("rm", file_node.at(target)).returncode, target.exists()) == (0, False)
    again = run("rm", target, "--json")
    assert (again.returncode, json.loads(again.stdout)["removed"]) == (1, False)


def test_rm_removes_a_link_and_not_what_it_leads_to(tmp_path):
    top = make(tmp_path / "top", {"real/a": "a", "link": Path("real"), "tree/link": Path("../real")})
    for name in ("link/", "tree"):
        assert coordinator.remove(parse_location(f"{top}/{name}"), Options())
    assert names(top) == ["real", "real/a"]


@pytest.mark.parametrize("path", ["home/user", "home", "home/user/d/..", "home/user/d/."])
def test_rm_refuses_a_home_and_a_path_without_a_name(tmp_path, monkeypatch, path):
    before = snapshot(make(tmp_path, {"home/user/d/a": "a"}))
    monkeypatch.setenv("HOME", str(tmp_path / "home/user"))
    with pytest.raises(SyncError, match=r"never removed|does not end in a name"):
        coordinator.remove(parse_location(f"{tmp_path}/{path}"), Options())
    assert snapshot(tmp_path) == before
