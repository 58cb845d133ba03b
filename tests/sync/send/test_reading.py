"""Files that change while they are read."""

import mmap
import os
import shutil

import pytest
from sync.trees import make, noise, set_mtime, snapshot

from support import MIB
from tensorway.sync import sync_dir
from tensorway.sync.fs import writers
from tensorway.sync.send import reading, sender


@pytest.mark.parametrize("change", ["rewritten", "shortened"])
@pytest.mark.parametrize("has_basis", [False, True])
def test_a_file_that_changes_once_while_it_is_read_is_sent_again(source, tmp_path, monkeypatch, change, has_basis):
    def read_and_meddle(self, file, offset, length):
        if offset == 2 * MIB and not meddled:
            meddled.append(True)
            make(source, {"file": noise(2, 4 * MIB if change == "rewritten" else MIB)})
        return read(self, file, offset, length)

    make(source, {"file": noise(1, 4 * MIB), "next/file": noise(3, MIB)})
    targets = [tmp_path / "a", tmp_path / "b"]
    for target in targets if has_basis else []:
        shutil.copytree(source, target, copy_function=lambda one, other: set_mtime(shutil.copy(one, other), 1))
    read, meddled = sender._Sender._read, []
    monkeypatch.setattr(sender._Sender, "_read", read_and_meddle)
    sync_dir(source, *targets)
    assert meddled
    assert snapshot(targets[0]) == snapshot(targets[1]) == snapshot(source)


def test_a_write_through_a_mapping_is_noticed_though_it_moves_no_time(source):
    path = make(source, {"file": bytes(MIB)}) / "file"
    with path.open("r+b") as writer, mmap.mmap(writer.fileno(), 0) as memory, path.open("rb") as reader:
        memory[0] = 1
        file = reading.OpenFile(reader.fileno(), 0)
        assert file.settle(writers.Writers())
        memory[0] = 2
        assert not file.is_steady()


@pytest.mark.parametrize(("line", "settles"), [(b"loss 2.5\n", True), (b"\r 10%|#", True), (b"PK\0\n", False)])
def test_a_file_that_grows_without_appending_is_a_log_if_it_is_text(source, monkeypatch, line, settles):
    path = make(source, {}) / "file"
    with path.open("wb", buffering=0) as writer, path.open("rb") as reader:
        writer.write(line)
        file, any_writer = reading.OpenFile(reader.fileno(), 0), writers.Writers.any
        monkeypatch.setattr(writers.Writers, "any", lambda *given: writer.write(line) and any_writer(*given))
        assert (file.settle(writers.Writers()) and file.is_steady()) == settles
        os.pwrite(writer.fileno(), b"other", 0)
        assert not file.is_steady()
