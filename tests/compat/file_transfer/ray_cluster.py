"""Run by test_ray.py, inside its namespace."""

import io
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import ray
from ray.exceptions import RayTaskError
from sync.trees import make, names, noise, patch, set_mtime, snapshot

from support import MIB
from tensorway import UsageError
from tensorway.compat.file_transfer import _sync_dir_on_same_node, delete_on_node, sync_dir_between_nodes

HEAD, OTHER = "127.0.0.2", "127.0.0.3"


@pytest.fixture(scope="module", autouse=True)
def private():
    """Starts the cluster. What lies in this folder is another for the second node, as on a host of its own."""
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="ray") as scratch:  # Socket paths must be short.
        folder = make(Path(scratch, "private"), {})
        # No CPU slots at all, since the work must need none.
        start = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=0", "--object-store-memory=100000000"]
        head = ["--head", f"--node-ip-address={HEAD}", "--include-dashboard=false", f"--temp-dir={scratch}"]
        other = [f"--address={HEAD}:6379", f"--node-ip-address={OTHER}", "--dashboard-agent-listen-port=0"]
        own_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', folder]
        for command, ports, joins in (([*start, *head], 11000, "0"), ([*own_disk, *start, *other], 12000, "1")):
            command += [f"--min-worker-port={ports}", f"--max-worker-port={ports + 999}"]
            subprocess.run(command, env={**os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": joins}, check=True)
        ray.init(f"{HEAD}:6379", _node_ip_address=HEAD)
        yield folder
        ray.shutdown()


def test_a_tree_crosses_to_another_node_and_back_and_is_deleted_there(private, tmp_path):
    # More than the object store holds, so it can only pass in pieces.
    source = make(tmp_path / "source", {"d/small": "s", "empty": None, "large": noise(1, MIB) * 120})
    done = sync_dir_between_nodes(HEAD, source, OTHER, private / "copy", return_futures=True)[0]  # drops the actor
    assert (ray.get(done), names(private)) == (None, [])
    assert sync_dir_between_nodes(OTHER, private / "copy", HEAD, tmp_path / "back", max_size_bytes=None) is None
    assert snapshot(tmp_path / "back") == snapshot(source)
    assert delete_on_node(HEAD, private / "copy") is False
    assert delete_on_node(OTHER, private / "copy") is True
    assert ray.get(delete_on_node(OTHER, private / "copy", return_future=True)) is False


def test_across_nodes_it_merges_and_the_futures_describe_the_difference(tmp_path):
    source = make(tmp_path / "source", {"same": "s", "sub/new": "n", "sub/deep/skip.tmp": "x", "top.tmp": "x"})
    target = make(tmp_path / "target", {"same": "s", "sub/mine": "mine"})
    for path in (source / "same", target / "same", target / "sub/mine"):
        set_mtime(path, 5 * 10**9)
    done, actor, stats = sync_dir_between_nodes(HEAD, source, OTHER, target, exclude=["sub*.tmp"], return_futures=True)
    ray.get(done)
    assert ray.get(stats) == {"./same": (5.0, 1), "sub/mine": (5.0, 4)}
    with tarfile.open(fileobj=io.BytesIO(ray.get(actor.get_full_data.remote()))) as tar:
        assert sorted(tar.getnames()) == ["", "./sub", "./top.tmp", "sub/deep", "sub/new"]
    assert names(target) == ["same", "sub", "sub/deep", "sub/mine", "sub/new", "top.tmp"]

    patch(target / "same", 0, b"!")
    set_mtime(target / "same", 5 * 10**9)
    done, _, stats = sync_dir_between_nodes(HEAD, source, OTHER, target, force_all=True, return_futures=True)
    assert (ray.get(done), stats, (target / "same").read_text()) == (None, None, "s")


def test_too_much_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(RayTaskError, match="exceeds the limit"):
        sync_dir_between_nodes(HEAD, make(tmp_path / "s", {"a": "abc"}), OTHER, tmp_path / "t", max_size_bytes=2)
    assert not (tmp_path / "t").exists()


def test_on_one_node_it_replaces_the_target_but_loses_nothing_by_mistake(tmp_path):
    source = make(tmp_path / "source", {"a": "a", "sub/checkpoint_1/b": "b", "empty": None})
    target = make(tmp_path / "target", {"stale": "s"})
    done, *rest = sync_dir_between_nodes(HEAD, source, HEAD, target, exclude=["*/checkpoint_*"], return_futures=True)
    assert (ray.get(done), rest, names(target)) == (None, [None, None], ["a", "empty", "sub"])

    _sync_dir_on_same_node(HEAD, source / "empty", tmp_path / "new")
    before = snapshot(tmp_path)
    _sync_dir_on_same_node(HEAD, source, f"{source}/")
    for origin, goal in ((source / "missing", target), (source / "empty", target), (source / "sub", source)):
        with pytest.raises(RayTaskError):
            _sync_dir_on_same_node(HEAD, origin, goal)
    assert snapshot(tmp_path) == before


def test_an_unknown_ip_is_refused_and_not_taken_for_this_node(tmp_path):
    with pytest.raises(UsageError, match="No live node"):
        delete_on_node("127.0.0.9", tmp_path)
    assert tmp_path.exists()
