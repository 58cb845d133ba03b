"""`latest` leads to a whole checkpoint, whatever the job does during the sync."""

import shutil
from pathlib import Path

import pytest
from sync.trees import make, names

from tensorway.sync import SyncError, sync_dir
from tensorway.sync.send.source import Source


def after_the_listing(monkeypatch, act):
    def batches(self):
        yield from listed(self)
        act()

    listed = Source.batches
    monkeypatch.setattr(Source, "batches", batches)


@pytest.mark.parametrize("checksum", [False, True])
def test_latest_does_not_name_a_checkpoint_that_was_made_during_the_sync(source, target, monkeypatch, checksum):
    make(target, {"latest": "step_1", "step_1/w": "1"})
    make(source, {"latest": "step_2", "step_2/w": "2"})
    after_the_listing(monkeypatch, lambda: make(source, {"step_3/w": "3", "latest": "step_3"}))
    sync_dir(source, target, checksum=checksum, delete=True, fsync=False)
    assert (names(target), (target / "latest").read_text()) == (["latest", "step_2", "step_2/w"], "step_2")


@pytest.mark.parametrize("text", ["iter_0020", "20\n", Path("iter_0020")], ids=["DeepSpeed", "Megatron", "link"])
def test_latest_does_not_name_a_checkpoint_that_was_removed_during_the_sync(source, target, monkeypatch, text):
    make(target, {"run/latest.txt": "10", "run/iter_0010/w": "1"})
    make(source, {"run/latest.txt": text, "run/iter_0020/w": "2"})
    after_the_listing(monkeypatch, lambda: shutil.rmtree(source / "run/iter_0020"))
    with pytest.raises(SyncError, match=r"latest\.txt leads to run/iter_0020/w, which vanished"):
        sync_dir(source, target, delete=True, fsync=False)
    assert [(target / "run" / name).read_text() for name in ("latest.txt", "iter_0010/w")] == ["10", "1"]


def test_delete_keeps_the_last_checkpoint_if_the_next_vanishes(source, target, monkeypatch):
    make(target, {"step_1/w": "1", "extra": "e"})
    after_the_listing(monkeypatch, (make(source, {"step_2/w": "2"}) / "step_2/w").unlink)
    assert sync_dir(source, target, delete=True, fsync=False)["vanished"] == ["step_2/w"]
    assert names(target) == ["step_1", "step_1/w", "step_2"]


def test_latest_waits_for_an_open_file_only_in_the_checkpoint_that_it_names(source, target):
    make(source, {"latest": "step_1", "step_1/w": "1", "step_10": None, "latest-run": Path("step_10")})
    with (source / "step_10/w").open("wb"):
        sync_dir(source, target, fsync=False)
        make(source, {"latest": "step_10"})
        with pytest.raises(SyncError, match="latest leads to step_10/w"):
            sync_dir(source, target, delete=True, fsync=False)
    assert (target / "latest").read_text() == "step_1"


@pytest.mark.parametrize("half", [b"\0" * 100, b"{\n"], ids=["binary", "text"])
@pytest.mark.parametrize("text", ["step_2", "2", "./step_2/w", "{source}/run/step_2\n"])
@pytest.mark.parametrize("is_followed", [False, True])
def test_no_retry_puts_latest_on_half_a_checkpoint(source, target, tmp_path, half, text, is_followed):
    run = tmp_path / "scratch" if is_followed else source / "run"
    make(run, {"latest": text.format(source=source), "step_2": None})
    make(source, {"run": run} if is_followed else {})
    make(target, {"run/latest": "the old one", "run/step_1/w": "1"})
    with (run / "step_2/w").open("wb", buffering=0) as file:
        file.write(half)
        for delete in (False, False, True):
            with pytest.raises(SyncError, match="latest leads to run/step_2/w"):
                sync_dir(source, target, delete=delete, fsync=False)
    assert [(target / "run" / name).read_text() for name in ("latest", "step_1/w")] == ["the old one", "1"]


@pytest.mark.parametrize(
    ("text", "log"), [("500", "warmup500.log"), ("step1", "rank1.log"), ("50", "job_500/log"), ("0", "logs/a")]
)
def test_latest_does_not_name_a_log_that_shares_its_number(source, target, text, log):
    with (make(source, {"latest": text, log: ""}) / log).open("wb"):
        sync_dir(source, target, delete=True, fsync=False)
    assert (target / "latest").read_text() == text


@pytest.mark.parametrize(
    ("text", "half"), [("500", "ckpt_500.pt"), ("step_500", "step_000500/w"), ("ckpt-500", "ckpt-500.safetensors")]
)
def test_latest_names_a_checkpoint_with_zeros_or_an_extension_too(source, target, text, half):
    with (make(source, {"latest": text, half: ""}) / half).open("wb"), pytest.raises(SyncError, match="leads to"):
        sync_dir(source, target, fsync=False)
