import contextlib
import json
import os
import pty
import random
import re
import subprocess
import sys
import time

import pytest
import typer
from sync.hosts import Link
from sync.trees import make, names, noise

from support import COMMAND, MIB, run
from tensorway import UsageError
from tensorway.bench import sync as bench
from tensorway.cli import sync_run
from tensorway.cli.sync import sync as sync_command
from tensorway.sync import SyncError, sync_dir


def test_json_is_the_report_also_when_one_target_fails(source, target, tmp_path):
    make(source, {"a": "abc", "skip.tmp": "x"})
    (tmp_path / "file").touch()
    result = run("sync", source, target, tmp_path / "file", "--json", "--exclude", "*.tmp")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["files_sent"], report["bytes_sent"]) == (1, False, 1, 3)
    assert [each["ok"] for each in report["targets"]] == [True, False]
    assert re.fullmatch(r"error: .*/file is a file\..*\n", result.stderr)
    assert report.keys() == sync_dir(source, target).keys()


def test_names_reach_the_terminal_as_text(source, target):
    make(source, {"\x1b[2Jred\n": "x", os.fsdecode(b"\xff"): "x"})
    os.mkfifo(source / "pipe\x07")
    result = run("sync", source, make(target, {"old": "o"}), "--dry-run", "--delete")
    assert result.stdout.splitlines() == [
        r"send \x1b[2Jred\n",
        r"send \xff",
        "delete old",
        f"{target}: would send 2 files (2 B), would delete 1, 0 unchanged",
    ]
    assert result.stderr.startswith(r"warning: pipe\x07 was skipped")


@pytest.mark.parametrize("pull", [False, True])
def test_a_terminal_shows_a_bar_with_the_rate_and_the_time_left(file_node, source, target, pull):
    def slowly(data, before=0):
        if not re.search(bar, b"".join(shown)):
            time.sleep(0.015)
        return data

    make(source, {"large": ""})
    with (source / "large").open("wb") as file:
        file.writelines([noise(1, MIB)] * 64)
    bar, shown = rb"/64\.0 MiB.*B/s.*\d:\d\d:\d\d", []
    terminal, far_end = pty.openpty()
    with Link(file_node, slowly, on_the_way_back=slowly) as link:
        locations = [link.at(source), target] if pull else [source, link.at(target)]
        environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "120"}
        command = subprocess.Popen([*COMMAND, "sync", "--no-fsync", *locations], stderr=far_end, env=environment)
        os.close(far_end)
        with contextlib.suppress(OSError):
            while data := os.read(terminal, 4096):
                shown.append(data)
        os.close(terminal)
        assert command.wait() == 0
    assert re.search(bar, b"".join(shown))


@pytest.mark.parametrize(
    "options",
    [{"exclude": "*.tmp"}, {"exclude": ["a\\"]}, {"max_size": "lots"}, {"ssh": "ssh 'x"}, {"ssh": " "}, {"timeout": 0}],
    ids=str,
)
def test_a_bad_option_is_refused_before_anything_changes(source, target, options):
    with pytest.raises((UsageError, TypeError)):
        sync_dir(make(source, {"a": "a"}), target, **options)
    assert not target.exists()


def test_one_file_is_no_source_for_delete_or_for_its_own_folder(source, target):
    make(source, {"a": "a"})
    with pytest.raises(SyncError, match="--delete would remove all else"):
        sync_dir(source / "a", target, delete=True)
    with pytest.raises(UsageError, match="overlap"):
        sync_dir(source / "a", source)


def test_the_benchmark_reports_its_figures_and_leaves_nothing(tmp_path):
    folder = make(tmp_path / "scratch", {})
    result = run("bench", "sync", "--data=20MiB", "--files=20", "--rounds=1", "--dir", folder, "--json", "--record")
    assert result.stderr.splitlines()[-1].startswith("Stored run-")
    figures = json.loads(result.stdout)
    assert [figure["workload"] for figure in figures["figures"]] == ["large", "small", "unchanged"]
    assert 0.01 < figures["edit_wire_share"] <= 0.02
    assert 1 < figures["fan_out_copies"] <= 1.2
    assert names(folder) == []


def test_a_slow_subject_of_the_benchmark_runs_once(tmp_path):
    workload = bench.Workload(bench.make_small(tmp_path / "small", 3), "small", "unchanged")
    with bench.private_node(tmp_path) as node:
        figures = bench.measure([node], workload, tmp_path, rounds=3, slow_seconds=0)
    assert [(figure.case, len(figure.rounds), figure.details["files"]) for figure in figures] == [
        ("small", 1, 3),
        ("unchanged", 1, 3),
    ]


def test_sync_resolves_after_a_bare_import_and_brings_neither_the_cache_nor_ray():
    program = "import sys, tensorway; tensorway.sync.sync_dir; print({'tensorway.cache', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_command_line_means_the_same_with_and_without_typer(monkeypatch):
    def meaning(**given):
        return {name: value for name, value in given.items() if value or value == ""}

    app, seen = typer.Typer(add_completion=False), []
    app.command()(sync_command)
    command = typer.main.get_command(app)
    monkeypatch.setattr(
        sync_run,
        "run",
        lambda source, targets, **rest: seen.append(meaning(source=source, targets=list(targets), **rest)),
    )
    flags = [flag for option in command.params for flag in option.opts if flag.startswith("--") and flag != "--agent"]
    words, chance, used = [*flags, *["a", "5", "b=c"] * 4, "--exclude=x=y", "--json=1", "--"], random.Random(2), set()
    for _ in range(1500):
        line = chance.choices(words, k=chance.randrange(7))
        if parsed := sync_run.parse(line):
            command.main(line, standalone_mode=False)
            assert seen.pop() == meaning(**parsed)
            used.update(f"--{name.replace('_', '-')}" for name in parsed)
    assert used >= set(flags)
