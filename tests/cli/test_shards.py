import gzip
import json
import os
import pickle
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from shards.helpers import flip, pack, tar_bytes

from support import COMMAND, eventually
from tensorway import cli
from tensorway.shards import Dataset


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command in this process. Returns its exit status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tensorway", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def folder(tmp_path):
    return pack(tmp_path / "data", 53, max_samples=10)


@pytest.fixture
def files(tmp_path):
    contents = {
        "b.CLS": b"2\n",
        "b.txt.gz": gzip.compress(b"two"),
        "a.cls": b"1",
        "a.pkl": pickle.dumps({"x": 1}),
        "v1.0/c.cls": b"3",
        **dict.fromkeys(["README", ".DS_Store", "._a.cls", "__MACOSX/a.cls", ".git/x.pack"], b"junk"),
    }
    for name, data in contents.items():
        (tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "files" / name).write_bytes(data)
    return tmp_path / "files"


def test_pack_groups_files_by_name_and_repacks_alike(run, files):
    output = files / "packed"
    code, printed, notes = run("shards", "pack", files, output, "--max-samples", 2)
    assert (code, printed) == (0, "packed 3 samples into 2 shards, 7 KiB\n")
    assert "4 files not in any sample" in notes
    assert list(Dataset(output)) == [
        {"__key__": "a", "cls": 1, "pkl": {"x": 1}},
        {"__key__": "b", "cls": 2, "txt.gz": "two"},
        {"__key__": "v1.0/c", "cls": 3},
    ]
    before = {path: path.read_bytes() for path in output.iterdir()}
    assert len(json.loads(run("shards", "pack", files, output, "--max-bytes", "1KiB", "--json")[1])["shards"]) == 3
    run("shards", "pack", files, output, "--max-samples", 2)
    assert {path: path.read_bytes() for path in output.iterdir()} == before


def test_pack_refuses_bad_input_and_keeps_the_old_shards(run, files, folder, tmp_path):
    (tmp_path / "empty").mkdir()
    (files / "a.CLS").write_text("9")
    for source, message in [
        (tmp_path / "empty", "no files to pack"),
        (tmp_path / "absent", "not a folder"),
        (folder, "itself"),
        (files, "'a.CLS' and 'a.cls' are one member"),
    ]:
        code, _, errors = run("shards", "pack", source, folder)
        assert (code, message in errors) == (2, True)
    assert "no files to pack" in run("shards", "pack", folder, tmp_path / "again")[2]
    assert len(Dataset(folder)) == 53


def test_pack_points_out_a_dot_that_may_fuse_samples(run, files, tmp_path):
    (files / "img.001.jpg").touch()
    assert "'img.001.jpg' is in the sample 'img'" in run("shards", "pack", files, tmp_path / "out")[2]


def test_pack_takes_a_url_for_a_url(run, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, printed, _ = run("shards", "pack", files, f"memory://{tmp_path.name}/out", "--json")
    assert (code, json.loads(printed)["shards"]) == (0, [f"memory://{tmp_path.name}/out/shard-000000.tar"])
    assert len(Dataset(f"memory://{tmp_path.name}/out")) == 3
    assert run("shards", "index", files, "--index-dir", "memory://indexes")[0] == 2
    assert not list(tmp_path.glob("memory*"))


def test_rows_are_listed_and_checked(run, tmp_path):
    (path := tmp_path / "web.jsonl").write_text('{"text": "one"}\n{"text": "two", "url": 2}\n')
    assert run("shards", "ls", path)[1].splitlines()[1].split()[1:4] == ["text", "url", "2"]
    assert [each["key"] for each in json.loads(run("shards", "ls", path, "--samples", "--json")[1])] == [
        "web/0",
        "web/1",
    ]
    flip(path, 26)
    assert "row 1 at offset 16 does not match" in run("shards", "check", path)[2]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_command_that_is_stopped_while_it_unpacks_leaves_no_copy(tmp_path, home, stop):
    (path := tmp_path / "x.jsonl.gz").write_bytes(
        gzip.compress(b"".join(b'{"a": %d}\n' % n for n in range(50_000))) * 200
    )
    with subprocess.Popen([*COMMAND, "shards", "ls", path]) as process:
        try:
            eventually(
                lambda: any(
                    "deleted" in str(each.resolve()) and str(home) in str(each.resolve())
                    for each in Path(f"/proc/{process.pid}/fd").iterdir()
                ),
                timeout=60,
            )
        finally:
            process.send_signal(stop)
    assert [each.suffix for each in home.rglob("*") if each.is_file()] == [".lock"] * (stop == signal.SIGKILL)


def test_a_terminal_gets_a_progress_bar(files, tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "shards", "pack", files, tmp_path / "out"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True, env={**os.environ, "TERM": "xterm"})
    assert b"3/3" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)


def test_index_builds_only_what_is_missing(run, folder):
    (folder / "shard-000002.tar.twindex").unlink()
    assert run("shards", "index", folder)[:2] == (0, "6 shards, 53 samples: 1 indexed, 5 up to date\n")
    assert "6 indexed" in run("shards", "index", folder, "--force")[1]


@pytest.mark.parametrize("keep_time", [True, False])
def test_check_finds_a_flipped_bit_each_time_until_it_is_accepted(run, folder, keep_time):
    assert run("shards", "check", folder) == (0, "checked 6 shards, 53 samples: none damaged\n", "")
    flip(folder / "shard-000001.tar", 2048 + 600, keep_time=keep_time)
    for _ in range(2):
        assert run("shards", "index", folder)[0] == (0 if keep_time else 1)
        code, _, errors = run("shards", "check", folder)
        assert code == 1
        assert "shard-000001.tar: '00011.bin' at offset 2560 does not match its checksum" in errors
    run("shards", "index", folder, "--force")
    assert run("shards", "check", folder)[0] == 0


def test_check_names_every_bad_shard_and_admits_what_it_cannot_check(run, folder):
    os.truncate(folder / "shard-000000.tar", 2048)
    flip(folder / "shard-000003.tar", 1024)
    (folder / "shard-000004.tar.twindex").unlink()
    code, printed, errors = run("shards", "check", folder, "--json")
    assert (code, [len(each["problems"]) for each in json.loads(printed)]) == (1, [1, 0, 0, 1, 0, 0])
    assert "1 shard without an index" in errors


def test_ls_lists_shards_and_samples(run, folder, tmp_path):
    lines = [line.split() for line in run("shards", "ls", folder)[1].splitlines()]
    assert lines[1][1:] == ["bin", "cls", "10", "21", "KiB"]
    assert lines[-1] == ["total:", "6", "shards", "53", "112", "KiB"]
    found = json.loads(run("shards", "ls", folder, "--samples", "--limit", 12, "--json")[1])
    assert found[-1] == {"shard": str(folder / "shard-000001.tar"), "key": "00011", "members": {"bin": 210, "cls": 2}}
    (tmp_path / "x.tar").write_bytes(tar_bytes([("\x1b[2J\n.\x07txt", b"")]))
    for flags in ([], ["--samples"]):
        assert not set("\x1b\x07") & set(run("shards", "ls", tmp_path / "x.tar", *flags)[1])
    assert run("shards", "ls", tmp_path / "*.tgz")[0] == 2


def test_bench_times_every_case_beside_its_baseline(run):
    code, printed, _ = run("bench", "shards", "--samples", 40, "--rounds", 1, "--json", "--record")
    figures = json.loads(printed)
    assert (code, [each["baseline"] for each in figures]) == (0, ["ShardWriter", *["webdataset"] * 4, "no workers"])
    for each in figures:
        assert each["ratio"] == pytest.approx(each["samples_per_second"] / each["baseline_samples_per_second"])
