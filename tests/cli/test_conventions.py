"""What every command has in common."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from command_tree import check_line, commands
from support import COMMAND, eventually
from tensorway.cli import main

# A node runs on, and these two write a file in a format of its own.
WITHOUT_JSON = {("serve",), ("runs", "report"), ("runs", "export")}


@pytest.fixture
def cli(monkeypatch, capsys):
    def cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["tensorway", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return cli


@pytest.mark.parametrize("words", commands(), ids=" ".join)
def test_help_explains_each_flag_and_has_examples_that_the_command_takes(words, cli, monkeypatch, tmp_path):
    code, text, _ = cli(*words, "--help")
    examples = re.findall(r"(?m)^ +tensorway (.*)", text.partition("Example")[2])
    assert (code, bool(examples)) == (0, True)
    for example in examples:
        assert example.startswith(" ".join(words))
        check_line(shlex.split(example.replace("--dir /data", f"--dir {tmp_path}")))
    shown = [each for each in commands()[words].params if not each.hidden]
    assert [each.name for each in shown if not each.help] == []
    assert any("--json" in each.opts for each in shown) != (words in WITHOUT_JSON)


@pytest.mark.parametrize(
    "line", ["nothing", "serve --nothing", "serve --memory", "serve --max-keys many", "status --json=1", "sync one"]
)
def test_wrong_usage_is_one_line_like_any_other_error(line, cli):
    code, out, err = cli(*line.split())
    assert (code, out) == (2, "")
    assert re.fullmatch(r"error: .*--help'?\.\n", err)


def test_a_group_alone_lists_its_commands(cli):
    code, _, err = cli("cache")
    assert (code, "clear" in err, "error" in err) == (2, True, False)


@pytest.mark.parametrize(
    "line",
    [
        "serve --memory",
        "serve --disk d --disk-size",
        "sync a b --max-size",
        "shards pack a b --max-bytes",
        *(f"bench {name} --data" for name in ("cache", "ucx", "sync")),
    ],
)
def test_sizes_are_read_alike(line, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code, _, err = cli(*line.split(), "4 gigs")
    assert code == 2
    assert err.endswith("is '4 gigs', which is not a size. Write it like 512MiB, 1.5GiB or 65536.\n")


def test_bash_completes_commands_and_flags():
    script = """
        eval "$(_TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION=1 tensorway --show-completion bash)"
        offer() { COMP_WORDS=(tensorway "$@") COMP_CWORD=$#; _tensorway_completion tensorway; echo "${COMPREPLY[@]}"; }
        offer runs ch
        offer bench sync --r
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    offered = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert offered.stdout.splitlines() == ["check changes", "--rounds --record"]


@pytest.mark.parametrize(
    ("line", "under_way"),
    [
        ("bench ucx --listen 127.0.0.1:0", "ready"),
        # These are busy, so each run interrupts them at another place.
        *(
            pytest.param(f"bench {line}", "timing", marks=pytest.mark.campaign)
            for line in (
                "cache --data 1MiB --batch 1x4KiB --rounds 100000",
                "ucx --data 1MiB --batch 1x4KiB --seconds 1000",
                "sync --data 1MiB --files 1 --rounds 100000 --dir .",
            )
        ),
    ],
)
def test_ctrl_c_ends_a_benchmark_with_no_traceback_and_nothing_left(line, under_way, tmp_path):
    (folder := tmp_path / "work").mkdir()
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, *line.split()], cwd=folder, process_group=0, **output) as process:
        assert any(under_way in printed for printed in process.stdout)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        assert "Traceback" not in process.stdout.read()
    assert (process.returncode, list(folder.iterdir())) == (130, [])
    assert eventually(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in children))
