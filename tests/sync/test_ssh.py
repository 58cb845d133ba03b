import pytest
from sync.trees import make, names, noise, snapshot

from support import MIB, run
from tensorway.sync import sync_dir

pytestmark = pytest.mark.services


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
    ],
)
def test_a_host_that_does_not_serve_gives_one_clear_line(sshd, source, target, fault, words):
    flags = {
        "no tensorway": ["--remote-command", "no-such-tensorway"],
        "refused": ["--ssh", sshd.command(key="stranger")],
        "stalled": ["--remote-command", "cat >/dev/null; :", "--timeout", "3"],
        "no ssh": ["--ssh", "no-such-ssh"],
    }[fault]
    make(target, {"old": "old"})
    result = run("sync", make(source, {"a": "a"}), sshd.at(target), "--delete", *flags)
    [line] = result.stderr.splitlines()
    assert (result.returncode, words in line, names(target)) == (1, True, ["old"]), line
