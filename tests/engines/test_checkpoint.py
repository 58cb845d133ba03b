import hashlib
import json
import os
import shutil

import pytest

from tensorway.engines import checkpoint
from tensorway.engines.checkpoint import UnknownWeightsError, checkpoint_digest, checkpoint_stamp

FILES = {
    "config.json": b"{}",
    "preprocessor_config.json": b"{}",
    "modeling.py": b"pass",
    "model.safetensors.index.json": json.dumps({"weight_map": {"w": "parts/second.safetensors"}}).encode(),
    "first.safetensors": b"first",
    "parts/second.safetensors": b"second",
}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model/parts").mkdir(parents=True)
    for name, content in FILES.items():
        (tmp_path / "model" / name).write_bytes(content)
    return tmp_path / "model"


def publish(hub, commit, files):
    """As the Hugging Face cache keeps a revision."""
    repository = hub / "models--org--model"
    for name, content in files.items():
        blob, link = (
            repository / "blobs" / hashlib.sha256(content).hexdigest(),
            repository / "snapshots" / commit / name,
        )
        for path in (blob, link, repository / "refs/main"):
            path.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(content)
        link.symlink_to(blob)
    (repository / "refs/main").write_text(commit)


def test_the_place_and_the_files_that_change_no_kv_do_not_count(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    for name in ("README.md", "tokenizer.json", "generation_config.json", "optimizer.pt"):
        (copy / name).write_text("more")
    assert checkpoint_digest(str(copy)) == checkpoint_digest(str(model))


@pytest.mark.parametrize("name", FILES)
def test_each_file_counts(model, name):
    before = checkpoint_digest(str(model)), checkpoint_stamp(str(model))
    (model / name).write_bytes(FILES[name] + b" ")
    assert checkpoint_digest(str(model)) != before[0]
    assert checkpoint_stamp(str(model)) != before[1]


def test_a_hub_name_stands_for_the_revision_that_it_points_to(model, tmp_path):
    hub = tmp_path / "hub"
    publish(hub, "a" * 40, FILES)
    publish(hub, "b" * 40, FILES | {"first.safetensors": b"tuned"})
    old, new = (checkpoint_digest("org/model", revision=at, download_dir=str(hub)) for at in ("a" * 40, None))
    assert checkpoint_digest(str(model)) == old != new


def test_a_large_file_is_read_once_until_it_changes(model, home, monkeypatch):
    monkeypatch.setattr(checkpoint, "_REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(checkpoint, "_SETTLED_SECONDS", -1)
    read, sha256 = [], checkpoint._sha256
    monkeypatch.setattr(checkpoint, "_sha256", lambda path: read.append(path) or sha256(path))
    weights = model / "first.safetensors"
    first = checkpoint_digest(str(weights))
    assert (checkpoint_digest(str(weights)), len(read)) == (first, 1)

    [note] = home.glob("weight-digests-1/*")
    note.write_bytes(b"\xff" + note.read_bytes()[:70])
    assert (checkpoint_digest(str(weights)), len(read)) == (first, 2)

    # As `cp -p` leaves it: the same inode, size and modification time.
    before = weights.stat()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_bytes(b"FIRST")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert checkpoint_digest(str(weights)) != first


@pytest.mark.parametrize("index", ["{", "[]", '{"weight_map": {"w": 1}}'])
def test_weights_that_cannot_be_read_are_refused_with_the_remedy(model, tmp_path, index):
    (model / "model.safetensors.index.json").write_text(index)
    for name in ("s3://bucket/model", "org/absent", str(tmp_path), str(model)):
        with pytest.raises(UnknownWeightsError, match="model_id"):
            checkpoint_digest(name, download_dir=str(tmp_path))


def test_weights_in_the_hubs_shared_store_are_named_without_being_read(tmp_path, monkeypatch):
    files = {"config.json": b"{}", "model.safetensors": b"weights"}
    publish(tmp_path, "a" * 40, files)
    expected = checkpoint_digest("org/model", download_dir=str(tmp_path))
    blob = tmp_path / "models--org--model/blobs" / hashlib.sha256(b"weights").hexdigest()
    shared = tmp_path / "blobs/ff" / ("f" * 64)
    shared.parent.mkdir(parents=True)
    blob.symlink_to(blob.rename(shared))
    monkeypatch.setattr(checkpoint, "_sha256", None)
    assert checkpoint_digest("org/model", download_dir=str(tmp_path)) == expected
