import contextlib
import fcntl
import os
import shlex
import subprocess
from pathlib import Path

import psutil
import pytest
from sync.trees import make, names, noise, snapshot

from support import COMMAND, MIB, eventually, run
from tensorway.sync import sync_dir

pytestmark = pytest.mark.services


@contextlib.contextmanager
def locked(folder):
    """As another sync to it would."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def holding(sshd, folder):
    """The process behind the server that has the folder open."""
    for process in psutil.Process(sshd.process.pid).children(recursive=True):
        with contextlib.suppress(OSError):
            if any(link.readlink() == folder.resolve() for link in Path(f"/proc/{process.pid}/fd").iterdir()):
                return process
    return None


def test_a_pull_takes_a_path_with_shell_characters_and_one_from_the_home(sshd, target):
    source = make(sshd.folder / "a b; $(touch pwned) 'c' *", {"large": noise(1, 3 * MIB), "d/small": "s"})
    sync_dir(sshd.at(f"~/{source.name}"), target)
    assert snapshot(target) == snapshot(source)
    assert run("rm", sshd.at(source)).returncode == 0
    assert not source.exists()


def test_hosts_relay_over_ssh_and_on_to_a_node(sshd, file_node, source, tmp_path):
    make(source, {"large": noise(1, 3 * MIB)})
    command = f"TENSORWAY_TOKEN='the token of the sync tests' {sshd.remote_command}"
    targets = [file_node.at(tmp_path / "a"), sshd.at(tmp_path / "b"), sshd.at(tmp_path / "c")]
    assert sync_dir(sshd.at(source), *targets, remote_command=command)["bytes_sent"] == 3 * MIB
    assert [snapshot(tmp_path / name) for name in "abc"] == [snapshot(source)] * 3


def test_a_node_sends_to_an_ssh_host_through_the_caller(sshd, file_node, source, target):
    make(source, {"large": noise(1, 3 * MIB), "small": "s"})
    sync_dir(file_node.at(source), sshd.at(target), remote_command=f"echo Welcome; {sshd.remote_command}")
    assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no tensorway", "'no-such-tensorway' was not found on"),
        ("refused", "Permission denied"),
        ("stalled", "has not answered for 3 s"),
        ("no ssh", "Cannot run no-such-ssh"),
        ("turned away", "(Log in as ubuntu)"),
        ("input taken", "read its input first"),
    ],
)
def test_a_host_that_does_not_serve_gives_one_clear_line(sshd, source, target, fault, words):
    flags = {
        "no tensorway": ["--remote-command", "no-such-tensorway"],
        "refused": ["--ssh", sshd.command(key="stranger")],
        "stalled": ["--remote-command", "cat >/dev/null; :", "--timeout", "3"],
        "no ssh": ["--ssh", "no-such-ssh"],
        "turned away": ["--remote-command", "echo Log in as ubuntu.; dd bs=1 count=1 >/dev/null 2>&1; exit 142; :"],
        "input taken": ["--remote-command", f"dd bs=1 count=1 >/dev/null 2>&1; {sshd.remote_command}"],
    }[fault]
    make(target, {"old": "old"})
    result = run("sync", make(source, {"a": "a"}), sshd.at(target), "--delete", *flags)
    [line] = result.stderr.splitlines()
    assert (result.returncode, words in line, names(target)) == (1, True, ["old"]), line


def test_a_relative_path_starts_at_the_home_wherever_a_login_script_goes(sshd, source, tmp_path):
    elsewhere = make(tmp_path / "elsewhere", {f"{tmp_path.name}/mine": "m"})
    command = f"cd {shlex.quote(str(elsewhere))}; {sshd.remote_command}"
    before, location = snapshot(elsewhere), sshd.at(tmp_path.name)
    sync_dir(make(source, {"a": "a"}), location, delete=True, remote_command=command)
    assert names(sshd.folder / tmp_path.name) == ["a"]
    assert run("rm", location, "--remote-command", command).returncode == 0
    assert (snapshot(elsewhere), (sshd.folder / tmp_path.name).exists()) == (before, False)


def test_a_host_that_is_set_to_get_a_terminal_syncs_too(sshd, source, target):
    sync_dir(make(source, {"a": noise(1, MIB)}), sshd.at(target), ssh=f"{sshd.command()} -oRequestTTY=force")
    assert snapshot(target) == snapshot(source)


def test_a_sync_between_two_hosts_does_not_stay_queued_once_its_caller_has_gone(sshd, source, target):
    command = [*COMMAND, "sync", sshd.at(make(source, {"a": "a"})), sshd.at(make(target, {"old": "o"}))]
    with locked(target):
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as caller:
            try:
                waiting = eventually(lambda: holding(sshd, target))
            finally:
                caller.kill()
        eventually(lambda: not waiting.is_running() or waiting.status() == psutil.STATUS_ZOMBIE)
    assert names(target) == ["old"]


def test_a_removal_that_is_cut_short_is_not_taken_for_a_failed_login(sshd, target):
    command = [*COMMAND, "rm", sshd.at(make(target, {}))]
    with locked(target), subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as caller:
        try:
            eventually(lambda: holding(sshd, target)).kill()
            assert "hung up before the end" in caller.communicate(timeout=150)[1]
        finally:
            caller.kill()
