"""Run by test_ray.py, inside its namespace."""

import io
import math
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

from release import released_python
from support import MIB
from tensorway import UsageError
from tensorway.compat.file_transfer import _sync_dir_on_same_node, delete_on_node, sync_dir_between_nodes, tasks

HEAD, OTHER, OLD = "127.0.0.2", "127.0.0.3", "127.0.0.4"


@pytest.fixture(scope="module", autouse=True)
def private():
    """Starts the cluster, whose third node has the first release.

    What lies in this folder is another for the second node, as on a host of its own.
    """
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="ray") as scratch:  # Socket paths must be short.
        folder = make(Path(scratch, "private"), {})
        # No CPU slots at all, since the work must need none.
        start = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=0", "--object-store-memory=100000000"]
        head = ["--head", f"--node-ip-address={HEAD}", "--include-dashboard=false", f"--temp-dir={scratch}"]
        join = [*start, f"--address={HEAD}:6379", "--dashboard-agent-listen-port=0"]
        own_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', folder]
        for command, ports, joins in (
            ([*start, *head], 11000, "0"),
            ([*own_disk, *join, f"--node-ip-address={OTHER}"], 12000, "1"),
            ([released_python(), *join, f"--node-ip-address={OLD}"], 13000, "1"),
        ):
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


@pytest.mark.parametrize(("source_ip", "target_ip"), [(HEAD, OLD), (OLD, HEAD), (OLD, OLD)])
def test_a_node_of_the_first_release_takes_part_and_leaves_out_the_same(tmp_path, source_ip, target_ip):
    source = make(tmp_path / "source", {"a": "a", "sub/b": noise(1, MIB), "sub/skip.tmp": "x"})
    sync_dir_between_nodes(source_ip, source, target_ip, tmp_path / "target", exclude=["*.tmp"])
    assert names(tmp_path / "target") == ["a", "sub", "sub/b"]
    assert (tmp_path / "target/sub/b").read_bytes() == noise(1, MIB)


def test_sizes_may_be_unlimited_in_each_way_that_ray_takes(tmp_path):
    source = make(tmp_path / "source", {"a": "a"})
    sync_dir_between_nodes(HEAD, source, OTHER, tmp_path / "target", chunk_size_bytes=None, max_size_bytes=math.inf)
    assert names(tmp_path / "target") == ["a"]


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


@pytest.mark.parametrize(
    ("files", "expected"),
    [({"a/b": None}, ["a", "a/b"]), ({"latest": Path("step")}, ["latest"]), ({"trial/checkpoint_1/x": "x"}, ["trial"])],
)
def test_a_source_with_no_file_to_send_can_be_synced_again(tmp_path, files, expected):
    source, target = make(tmp_path / "source", files), tmp_path / "target"
    for _ in range(2):
        _sync_dir_on_same_node(HEAD, source, target, exclude=["*/checkpoint_*"])
        assert names(target) == expected
    make(target, {"only copy": "kept"})
    with pytest.raises(RayTaskError, match="has no file to send"):
        _sync_dir_on_same_node(HEAD, source, target, exclude=["*/checkpoint_*"])
    assert (target / "only copy").read_text() == "kept"


def test_a_folder_synced_to_itself_is_left_alone_whatever_it_is(tmp_path, monkeypatch):
    before = snapshot(make(tmp_path, {"a": "a"}))
    _sync_dir_on_same_node(HEAD, tmp_path, tmp_path, exclude=["*"])
    monkeypatch.setenv("HOME", str(tmp_path))
    tasks.replace(str(tmp_path), str(tmp_path), [])
    assert snapshot(tmp_path) == before


def test_two_sources_that_race_for_a_new_target_do_not_mix(tmp_path, monkeypatch):
    first, second, target = make(tmp_path / "first", {"a": "a"}), make(tmp_path / "second", {"b": "b"}), tmp_path / "t"
    run = tasks.coordinator.run

    def overtaken(*arguments, **options):
        _sync_dir_on_same_node(HEAD, first, target)
        return run(*arguments, **options)

    monkeypatch.setattr(tasks.coordinator, "run", overtaken)
    tasks.replace(str(second), str(target), [])
    assert names(target) == ["b"]


def test_what_may_be_half_written_or_was_left_out_gets_a_warning(tmp_path, caplog):
    source = make(tmp_path / "source", {"whole": "w", "dangling": tmp_path / "nowhere"})
    with (source / "model.pt").open("wb", buffering=0) as file:
        file.write(bytes(100))
        tasks.replace(str(source), str(tmp_path / "target"), [])
    assert "may not be complete: model.pt" in caplog.text
    assert "lead to none: dangling" in caplog.text


def test_errors_name_no_flag_of_the_command_line(tmp_path):
    source, empty = make(tmp_path / "source", {"a": "new"}), make(tmp_path / "empty", {})
    with_folder, with_file = make(tmp_path / "folder", {"a/b": "b"}), make(tmp_path / "file", {"a": "older"})
    with (source / "a").open("r+b"):
        for origin, ip, goal, remedy in (
            (empty, HEAD, with_file, "use delete_on_node"),
            (source / "a", HEAD, with_folder, "Sync its folder"),
            (source, OTHER, with_folder, "Remove it with delete_on_node"),
            (source, HEAD, with_file, ", exclude it"),
        ):
            with pytest.raises(RayTaskError, match=remedy) as caught:
                sync_dir_between_nodes(HEAD, origin, ip, goal)
            assert " --" not in str(caught.value.cause)


def test_an_unknown_ip_is_refused_and_not_taken_for_this_node(tmp_path):
    with pytest.raises(UsageError, match="No live node"):
        delete_on_node("127.0.0.9", tmp_path)
    assert tmp_path.exists()
