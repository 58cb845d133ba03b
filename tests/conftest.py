import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import tensorway
from release import released_python
from support import Node


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and every process that the tests start would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and parallel workers must give each test the same name."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps each test, and the processes that it starts, away from the user's own settings."""
    for name in [name for name in os.environ if name.startswith("TENSORWAY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TENSORWAY_HOME", str(tmp_path / "home"))
    for name in [name for name in os.environ if name.startswith("UCX_")]:
        monkeypatch.delenv(name)
    # The lane that behaves most like a network: a peer must make progress, and bytes can arrive late.
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    return tmp_path / "home"


@pytest.fixture(scope="session")
def released():
    """The Python of a build of the first release. Tests that use it are marked `services`."""
    return released_python()


@pytest.fixture
def start_node(home, tmp_path, request):
    """Starts nodes, which offer UCX if that is the test's transport."""
    nodes = []
    over_ucx = hasattr(request.node, "callspec") and request.node.callspec.params.get("transport") == "ucx"

    def start(*flags, memory="64MiB", state_dir=None, python=sys.executable):
        flags = (*flags, "--ucx") if over_ucx else flags
        nodes.append(Node(state_dir or tmp_path / f"state-{len(nodes)}", memory, flags, python=python))
        nodes[-1].start()
        return nodes[-1]

    yield start
    for node in nodes:
        node.kill()
        shutil.rmtree(node.state_dir, ignore_errors=True)


@pytest.fixture
def shm_dir():
    """A state directory in real shared memory."""
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="tensorway-test-") as folder:
        yield Path(folder)


@pytest.fixture
def node(start_node):
    return start_node()


@pytest.fixture(params=["shm", "tcp", "ucx"])
def transport(request):
    return request.param


@pytest.fixture
def connect(transport):
    """Makes clients on the test's transport, and closes them afterwards."""
    clients = []

    def make(node, **options):
        # Generous, so that a busy machine is not mistaken for a fault.
        options = {"transport": transport, "timeout": 20, **options}
        clients.append(tensorway.connect(getattr(node, "address", node), **options))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def cache(node, transport):
    with tensorway.connect(node.address, transport=transport, timeout=20) as client:
        yield client


@pytest.fixture
def one_stream(monkeypatch):
    """For a test that holds up a large transfer at a chosen byte, however many cores this host has."""
    monkeypatch.setattr("tensorway.cache.client.streams.count_for", lambda fd: 1)


@pytest.fixture
def one_thread(monkeypatch):
    """Torch's own threads spin, which on a busy machine makes small tensors slow."""
    import torch

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
