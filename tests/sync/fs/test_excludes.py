import os
import random
import subprocess
from pathlib import Path

import pytest
from sync.trees import make, names, snapshot

from tensorway import UsageError
from tensorway.sync import sync_dir
from tensorway.sync.fs import excludes


def test_excludes_agree_with_git(tmp_path):
    steps = ["a", "b.log", "new\nline"]
    files = [f"{one}/{two}/{three}" for one in steps for two in steps[:2] for three in steps]
    files += ["c", "a/c", "a/c.log"]
    top = make(tmp_path / "tree", dict.fromkeys(files, ""))
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "git"], check=True)
    patterns = [
        "a",
        "/a",
        "a/",
        "*.log",
        "a/*",
        "a/**",
        "**/a",
        "a/**/a",
        "*",
        "*/",
        "c",
        "/c/",
        "a/b.log",
        "[ab]*",
        "n*",
    ]
    chance = random.Random(1)
    for _ in range(int(os.environ.get("SEEDS", 1)) * 150):
        lines = [chance.choice(["", "!"] if number else [""]) + chance.choice(patterns) for number in range(3)]
        command = ["git", "--git-dir", tmp_path / "git", "--work-tree", top, "ls-files", "-zo"]
        kept = subprocess.check_output([*command, *(f"--exclude={line}" for line in lines)], cwd=top).split(b"\0")[:-1]
        matches = excludes.gitignore([line.encode() for line in lines])
        assert sorted(kept) == sorted(
            path
            for path in map(str.encode, files)
            if not matches(path, False)
            and not any(matches(bytes(above), True) for above in Path(path.decode()).parents[:-1])
        ), lines


@pytest.mark.parametrize(
    "pattern",
    [
        "./logs",
        "./logs/",
        ".//logs",
        "logs/.",
        "./logs/*",
        "logs//mine",
        "./logs/./mine",
        "\ufeff./logs\r\n",
        "a\nlogs",
    ],
)
def test_a_pattern_that_is_written_as_a_path_protects_that_path(source, target, pattern):
    make(target, {"logs/mine": "m", "extra": "e"})
    sync_dir(make(source, {"b": "b"}), target, exclude=[pattern], delete=True, fsync=False)
    assert names(target) == ["b", "logs", "logs/mine"]


def test_a_leading_dot_anchors_a_pattern_and_an_exception(source, target):
    make(source, {"logs/a": "a", "d/logs/a": "a", "x.tmp": "x", "d/x.tmp": "x"})
    sync_dir(source, target, exclude=["./logs", "*.tmp", "!./x.tmp"], fsync=False)
    assert names(target) == ["d", "d/logs", "d/logs/a", "x.tmp"]


@pytest.mark.parametrize(
    "pattern",
    ["../target/logs", "d/../logs", ".", "source/logs", "./target/logs", "{top}/target/logs", "~/source/logs"],
)
def test_a_pattern_that_cannot_match_is_refused(source, target, tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = snapshot(make(target, {"logs/mine": "m"}))
    make(source, {"a": "a"})
    with pytest.raises(UsageError, match="/logs"):
        sync_dir("source", "target/", exclude=[pattern.format(top=tmp_path)], delete=True)
    assert snapshot(target) == before


def test_a_pattern_may_name_a_folder_that_is_called_like_the_source(source, target, monkeypatch):
    monkeypatch.chdir(make(source, {"source/logs": "l", "logs": "l"}).parent)
    sync_dir("source", "target", exclude=["source/logs"], fsync=False)
    assert names(target) == ["logs", "source"]


@pytest.mark.parametrize("pattern", ["source/logs", "/source/logs", "up/target/logs"])
def test_a_pattern_that_spells_a_location_in_another_way_is_refused_too(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    top = make(tmp_path / "up", {"source/a": "a", "target/logs/mine": "m"})
    with pytest.raises(UsageError, match="Write '/logs'"):
        sync_dir(top / "source", top / "target", exclude=[pattern], delete=True)
    assert (top / "target/logs/mine").exists()


@pytest.mark.parametrize("pattern", ["#recycle", "#recycle/", "#*"])
def test_a_name_that_starts_like_a_comment_is_protected(source, target, pattern):
    make(target, {"#recycle/mine": "m", "extra": "e"})
    sync_dir(make(source, {"b": "b"}), target, exclude=[pattern, "# see ../extra [", "####"], delete=True, fsync=False)
    assert names(target) == ["#recycle", "#recycle/mine", "b"]


def test_a_pattern_for_folders_protects_a_link_but_no_file(source, target, tmp_path):
    make(target, {"logs": tmp_path, "d/logs": "a file"})
    sync_dir(make(source, {"b": "b"}), target, exclude=["logs/"], delete=True, fsync=False)
    assert names(target) == ["b", "logs"]


def test_a_named_class_is_refused_since_it_would_protect_nothing(source, target):
    with pytest.raises(UsageError, match=r"Write a range such as \[0-9\]"):
        sync_dir(make(source, {"a": "a"}), target, exclude=["step_[[:digit:]]"], delete=True)


def test_braces_that_no_shell_expanded_are_refused_unless_escaped(source, target):
    make(source, {"{a,b}": "", "{{c}}": "", "d": ""})
    with pytest.raises(UsageError, match="Give each pattern apart"):
        sync_dir(source, target, exclude=["*.{log,out}"])
    sync_dir(source, target, exclude=[r"\{a,b}", "{{c}}"], fsync=False)
    assert names(target) == ["d"]
