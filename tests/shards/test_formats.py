"""Files that version 1 of each format wrote. They are never written again: a new version adds its own."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tensorway.shards import Dataset, Loader, Writer

KEPT = Path(__file__).with_name("kept")
SHARD = "v1-000000.tar"
SAMPLES = [{"__key__": f"k{number}", "cls": number} for number in range(9)]
SAMPLES += [{"__key__": "d" * 99 + "/long", "cls": 9, "txt": "größe"}]


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """A checkout keeps no times, so the index is given its shard's again. Nothing may rebuild it."""
    monkeypatch.delattr("tensorway.shards.format.scan.scan")
    folder = shutil.copytree(KEPT, tmp_path / "kept")
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    return folder


def test_a_kept_index_opens(kept):
    data = Dataset(kept / SHARD)
    assert list(data) == [data[sample["__key__"]] for sample in SAMPLES] == SAMPLES


def test_a_kept_state_resumes_in_the_order_that_it_was_saved_in(kept):
    loader = Loader(Dataset(kept / SHARD), 3, shuffle=True, seed=7, collate_fn=list)
    loader.load_state_dict(json.loads((kept / "state-v1.json").read_text()))
    assert loader.sampler.epoch == 2
    assert [[sample["cls"] for sample in batch] for batch in loader] == [[1, 6, 3], [8, 0, 4], [9]]


def test_the_same_samples_still_pack_to_the_same_tar(tmp_path):
    with Writer(tmp_path, prefix="v1") as out:
        for sample in SAMPLES:
            out.write(sample)
    assert (tmp_path / SHARD).read_bytes() == (KEPT / SHARD).read_bytes()
