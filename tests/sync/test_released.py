"""This build and the first release work together wherever that is safe, and refuse clearly where it is not."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from sync.hosts import FileNode
from sync.trees import make, names, noise, patch, snapshot

from support import MIB
from tensorway.sync import SyncError, sync_dir

pytestmark = pytest.mark.services


@pytest.fixture
def old_command(released):
    return [str(released), "-m", "tensorway"]


@pytest.fixture
def old_node(old_command, tmp_path):
    with FileNode(tmp_path / "state", tmp_path, command=old_command) as node:
        yield node


@pytest.fixture
def source(source):
    return make(source, {"large": noise(1, MIB) * 12, "d/small": "s", "link": Path("d")})


@pytest.mark.parametrize("old", ["caller", "target", "source", "relay", "ssh target", "ssh source"])
def test_a_tree_and_its_edits_arrive_whichever_end_is_old(request, old, old_command, file_node, source, tmp_path):
    def run():
        if old == "caller":
            for one, other in ((source, file_node.at(targets[0])), (file_node.at(source), targets[1])):
                output = subprocess.check_output([*old_command, "sync", "--delete", "--json", one, other])
                assert json.loads(output)["ok"]
            return
        host = request.getfixturevalue("sshd" if old.startswith("ssh") else "old_node")
        locations = {
            "target": [source, *map(host.at, targets)],
            "source": [host.at(source), *map(file_node.at, targets)],
            "relay": [file_node.at(source), host.at(targets[0]), file_node.at(targets[1])],
        }[old.removeprefix("ssh ")]
        sync_dir(*locations, delete=True, fsync=False, streams=4, remote_command=shlex.join(old_command))

    targets = [make(tmp_path / name, {"extra": "e"}) for name in "ab"]
    for offset in (0, 5 * MIB):
        patch(source / "large", offset, b"an edit")
        run()
        assert [snapshot(each) for each in targets] == [snapshot(source)] * 2


def test_an_old_target_gets_a_log_but_no_other_open_file(old_node, file_node, source, target):
    make(target, {"last.pt": "whole"})
    with (source / "log").open("ab", buffering=0) as log:
        log.write(b"line")
        sync_dir(source, old_node.at(target), fsync=False)
    with (source / "last.pt").open("wb", buffering=0) as file:
        file.write(b"half")
        for origin in (source, file_node.at(source)):
            with pytest.raises(SyncError, match=r"last\.pt is open for writing.*older Tensorway.*upgrade"):
                sync_dir(origin, old_node.at(target), fsync=False)
    assert [(target / name).read_text() for name in ("last.pt", "log")] == ["whole", "line"]


def test_an_old_target_keeps_what_a_pattern_with_a_dot_names(old_node, source, target):
    sync_dir(source, old_node.at(make(target, {"logs/mine": "m"})), exclude=["./logs"], delete=True, fsync=False)
    assert "logs/mine" in names(target)


def test_an_old_hosts_home_is_not_emptied(old_command, sshd, source):
    with pytest.raises(SyncError, match="home folder"):
        # A dry run, since that home holds the server's keys.
        sync_dir(source, sshd.at("~"), delete=True, dry_run=True, remote_command=shlex.join(old_command))


def test_bwlimit_needs_only_the_source_to_be_new(old_node, source, target):
    with pytest.raises(SyncError, match=r"older Tensorway, which has no --bwlimit"):
        sync_dir(old_node.at(source), target, bwlimit="24MiB")
    assert not target.exists()
    assert sync_dir(source, old_node.at(target), bwlimit="24MiB", fsync=False)["seconds"] > 0.45


@pytest.mark.parametrize("old", ["source", "target"])
def test_a_dry_run_names_the_changes_whichever_end_is_old(old, old_node, source, target):
    before = snapshot(make(target, {"large": "old", "extra": "e"}))
    ends = (old_node.at(source), target) if old == "source" else (source, old_node.at(target))
    [report] = sync_dir(*ends, delete=True, dry_run=True)["targets"]
    assert (report["would_send"], report["would_delete"]) == (["d/small", "large", "link"], ["extra"])
    assert snapshot(target) == before
