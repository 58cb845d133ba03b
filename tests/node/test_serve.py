import os
import re
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest

import tensorway
from support import COMMAND, KIB, MIB, eventually, run
from tensorway import _native, host
from tensorway.cache.server import sizing


def refusal(*flags, code=1):
    result = run("serve", "--listen", "127.0.0.1:0", "--memory", "1MiB", *flags)
    assert (result.returncode, result.stdout) == (code, "")
    assert "Traceback" not in result.stderr
    return result.stderr


def stored(node, values=None):
    with tensorway.connect(node.address) as cache:
        return cache.put(["k"], values).ok if values else cache.get(["k"])


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_node_in_the_default_place_stops_cleanly_and_leaves_nothing(stop):
    command = [*COMMAND, "serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env={**os.environ, "TENSORWAY_MEMORY": "8MiB"}, text=True
    ) as node:
        try:
            port = re.fullmatch(r"tensorway node ready on 127\.0\.0\.1:(\d+)\n", node.stdout.readline())[1]
            folder = Path(f"/dev/shm/tensorway-{os.geteuid()}-{port}")
            memory = (folder / "cache.mem").stat()
            assert (folder.stat().st_mode & 0o777, memory.st_mode & 0o777) == (0o700, 0o600)
            assert memory.st_blocks * 512 >= memory.st_size > 8 * MIB
        finally:
            node.send_signal(stop)
        assert node.wait(60) == 0
    assert not folder.exists()


def test_a_clean_stop_keeps_the_values_only_with_keep_memory(start_node):
    node = start_node("--keep-memory")
    stored(node, [b"v"])
    node.stop()
    node.flags = ["--state-dir", node.state_dir]
    node.start()
    assert stored(node) == [b"v"]
    node.stop()
    assert list(node.state_dir.iterdir()) == []


def test_a_port_or_state_directory_in_use_is_refused_and_its_node_goes_on(node, tmp_path):
    stored(node, [b"v"])
    message = refusal("--listen", node.address, "--state-dir", tmp_path / "other")
    assert f"Cannot listen on {node.address}: Address already in use" in message
    assert not (tmp_path / "other").exists()
    assert f"{node.state_dir} is in use by another node" in refusal("--state-dir", node.state_dir)
    with tensorway.connect(node.address, transport="shm") as cache:
        assert cache.get(["k"]) == [b"v"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--memory", "lots"], "--memory is 'lots', which is not a size"),
        (["--memory", "4"], "The memory size is 4 B"),
        (["--memory", "9999TiB"], "Choose one from 64 KiB to 4 TiB"),
        (["--state-dir", ""], "--state-dir is empty"),
        (["--max-keys", "0"], "The key limit is 0"),
        (["--listen", "7411"], "--listen is '7411'. Write it as HOST:PORT"),
    ],
)
def test_a_bad_flag_is_named(flags, cause):
    assert cause in refusal(*flags, code=2)


def test_too_small_a_dev_shm_is_refused_up_front(shm_dir):
    wanted = min(host.free_space(shm_dir), 4000 << 30) + (1 << 30)
    message = refusal("--memory", wanted, "--state-dir", shm_dir / "state")
    assert re.search(r"/dev/shm has [\d.]+ \w+ free, but --memory asks for .*--shm-size=\d+g", message)
    assert list(shm_dir.iterdir()) == []


def test_a_state_directory_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "as the state directory" in refusal("--state-dir", tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(
    ("offset", "patch", "flags", "cause"),
    [
        (8, struct.pack("<I", 2), [], "version 2, and this release reads version 1"),
        (0, b"not ours", [], "is not a Tensorway memory file"),
        (20, b"\x01", [], "damaged or cut short"),
        (0, b"", ["--memory", "2MiB"], "holds the values of a node with --memory 1048576"),
        (0, b"", ["--max-keys", "7"], "remove that file to start empty"),
    ],
)
def test_a_memory_file_that_cannot_be_adopted_is_named_and_left_as_it_is(start_node, offset, patch, flags, cause):
    node = start_node(memory="1MiB")
    node.kill()
    with node.memory_file.open("r+b") as file:
        os.pwrite(file.fileno(), patch, offset)
    before = node.memory_file.read_bytes()
    assert cause in refusal("--state-dir", node.state_dir, *flags)
    assert node.memory_file.read_bytes() == before


def test_a_start_that_fails_late_keeps_the_values_that_it_adopted(start_node, monkeypatch):
    node = start_node(memory="1MiB")
    stored(node, [b"v"])
    node.kill()
    with monkeypatch.context() as patch:
        patch.setenv("TENSORWAY_TOKEN", " ")
        assert "blank" in refusal("--state-dir", node.state_dir)
    node.start()
    assert stored(node) == [b"v"]


def test_a_file_that_was_open_when_the_host_went_down_is_not_trusted(node):
    stored(node, [b"v"])
    node.kill()
    with node.memory_file.open("r+b") as file:
        body = os.pread(file.fileno(), 24, 16) + b"an earlier boot!"
        os.pwrite(file.fileno(), struct.pack("<I", _native.crc32c(body)) + body, 12)
    node.start()
    assert stored(node) == [None]


def test_a_state_directory_may_be_deeper_than_a_socket_path(start_node, tmp_path):
    node = start_node(state_dir=tmp_path / ("deep " * 30) / "état")
    with tensorway.connect(node.address) as cache:
        assert cache.transport == "shm"


def test_a_node_serves_on_ipv6(node):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    node.stop()
    node.address = "[::1]:0"
    node.start()
    assert node.address.startswith("[::1]:")
    assert eventually(lambda: stored(node, [b"v"]))


@pytest.mark.parametrize(("available", "space"), [(8 << 30, 64 * MIB), (200 * MIB, 8 << 30), (1 << 40, 1 << 39)])
def test_the_default_memory_fits_the_host_and_dev_shm(available, space):
    shape = sizing.plan(sizing.default_memory(available, space), None)
    assert shape.memory_bytes >= 32 * MIB
    assert shape.file_bytes < min(available, space)


@pytest.mark.parametrize("memory", [64 * KIB, 32 * MIB, 1 << 30, 64 << 30, 4096 << 30])
def test_any_size_has_a_bounded_overhead_and_room_for_4_kib_values(memory):
    shape = sizing.plan(memory, None)
    assert shape.file_bytes < memory + 48 * MIB
    assert min(shape.arena_bytes // (4 * KIB + 128), shape.max_keys) * 4 * KIB > 0.92 * memory
