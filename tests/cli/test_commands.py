import importlib.metadata
import json
import re
import subprocess
from pathlib import Path

import pytest

import tensorway
from support import COMMAND, run


@pytest.fixture
def cache(node, monkeypatch):
    monkeypatch.setenv("TENSORWAY_ADDRESS", node.address)
    with tensorway.connect() as client, tensorway.connect(namespace="llama") as other:
        client.put(["page/1", "page/2", b"\xff\x00", "\x1b[2J[bold]"], [b"1", b"22", b"", b"333"])
        other.put(["page/1"], [b"4444"], ttl=1000)
        yield client


def output(*arguments, code=0):
    result = run(*arguments)
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_status_shows_use_and_hits(cache):
    cache.get(["page/1", "absent"])
    text = output("status")
    assert re.search(r"memory +10 B of 64 MiB", text)
    assert "1 of 2 keys hit (50.0%)" in text
    assert output("status", "--json").items() >= {"keys": 5, "used_bytes": 10, "hits": 1, "clients": 2}.items()


def test_ls_lists_every_namespace_and_sends_no_control_characters(cache):
    rows = [line.split() for line in output("cache", "ls").splitlines()[1:]]
    assert sorted(row[-2:] for row in rows) == [
        ["''", "hex:1b5b324a5b626f6c645d"],
        ["''", "hex:ff00"],
        ["''", "page/1"],
        ["''", "page/2"],
        ["llama", "page/1"],
    ]


def test_ls_filters_and_pages(cache):
    [row] = output("cache", "ls", "page/", "--namespace", "llama", "--json")
    assert (row["key"], row["size"], 900 < row["ttl"] <= 1000) == ("page/1", 4, True)
    keys = [f"many/{number}".ljust(200, "x") for number in range(5000)]
    cache.put(keys, [b""] * 5000)
    assert sorted(row["key"] for row in output("cache", "ls", "many/", "--json")) == sorted(keys)
    assert len(output("cache", "ls", "--limit", 2, "--json")) == 2
    assert output("cache", "ls", "nothing", "--json") == []


def test_rm_removes_what_is_there_and_names_what_is_not(cache):
    assert output("cache", "rm", "--hex", "hex:ff00") == "removed 1 key\n"
    assert output("cache", "rm", "page/1", "absent", "--json", code=1) == {"removed": 1, "missing": ["absent"]}
    assert cache.get(["page/1", "page/2", b"\xff\x00"]) == [None, b"22", None]
    assert cache.stats()["keys"] == 3


def test_clear_takes_one_namespace_unless_told_all(cache):
    assert output("cache", "clear") == "removed 4 keys\n"
    cache.put(["k"], [b"v"])
    assert output("cache", "clear", "--all", "--json") == {"removed": 2}


@pytest.mark.parametrize("command", [["status"], ["cache", "ls"], ["cache", "rm", "k"], ["cache", "clear"]])
def test_a_missing_node_is_one_line_and_a_bad_address_is_wrong_usage(node, command):
    node.stop()
    result = run(*command, "--address", node.address)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"error: Cannot reach a Tensorway node at .*'tensorway serve'.*\n", result.stderr)
    assert run(*command, "--address", "nonsense").returncode == 2


def test_doctor_passes_on_a_healthy_host(cache):
    levels = {finding["check"]: finding["level"] for finding in output("doctor", "--json")}
    assert levels.keys() == {"shared memory", "cpu", "token", "ucx", "node", "transport"}
    assert [levels[check] for check in ("token", "node", "transport")] == ["ok"] * 3


def test_doctor_gives_a_remedy_for_each_fault(node, cache, home, monkeypatch):
    (home / "token").chmod(0o644)
    node.hide_socket()
    assert re.search(r"(?s)warn +token.*chmod.*warn +transport.*TENSORWAY_STATE_DIR", output("doctor"))
    monkeypatch.setenv("TENSORWAY_TOKEN", "wrong")
    assert re.search(r"fail +node .*refused the token.*\n +Put the node's token", output("doctor", code=1))
    node.kill()
    assert re.search(r"fail +node .*refused.*\n +Start one with 'tensorway serve'", output("doctor", code=1))


def test_the_version_is_the_packages():
    assert output("--version") == f"tensorway {importlib.metadata.version('tensorway')}\n"


def test_doctor_finds_the_memory_that_a_killed_node_left(node, monkeypatch):
    monkeypatch.setenv("TENSORWAY_STATE_DIR", str(node.state_dir))
    assert f"{node.state_dir} holds" not in output("doctor", "--address", node.address)
    node.kill()
    assert f"{node.state_dir} holds" in output("doctor", "--address", node.address, code=1)


def test_output_that_cannot_be_written_is_one_line(cache):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*COMMAND, "status"], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (result.returncode, result.stderr) == (1, "error: [Errno 28] No space left on device\n")
