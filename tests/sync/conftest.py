import pytest
from sync.hosts import TOKEN, FileNode, Sshd

from tensorway.sync import sync_dir


@pytest.fixture(autouse=True)
def token(home, monkeypatch):
    monkeypatch.setenv("TENSORWAY_TOKEN", TOKEN)


@pytest.fixture(scope="session")
def file_node(tmp_path_factory):
    """Serves every test's temporary folder."""
    with FileNode(tmp_path_factory.mktemp("state"), tmp_path_factory.getbasetemp()) as node:
        yield node


@pytest.fixture(scope="session")
def running_sshd(tmp_path_factory):
    server = Sshd(tmp_path_factory.mktemp("sshd"))
    yield server
    server.process.terminate()
    server.process.wait()


@pytest.fixture
def sshd(running_sshd, home, monkeypatch):
    monkeypatch.setenv("TENSORWAY_SSH", running_sshd.command())
    monkeypatch.setenv("TENSORWAY_REMOTE_COMMAND", running_sshd.remote_command)
    return running_sshd


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


@pytest.fixture(params=["local", "to-node", "from-node", pytest.param("to-ssh", marks=pytest.mark.services)])
def sync(request, source, target):
    """Syncs local paths in the test's way."""
    direction, _, kind = request.param.partition("-")
    host = request.getfixturevalue({"node": "file_node", "ssh": "sshd"}[kind]) if kind else None

    def run(origin=source, goal=target, **options):
        origin = host.at(origin) if direction == "from" else str(origin)
        goal = host.at(goal) if direction == "to" else str(goal)
        return sync_dir(origin, goal, **{"fsync": False, "timeout": 120, **options})

    return run
