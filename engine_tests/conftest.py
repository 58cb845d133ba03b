import json
import logging
import os
import shutil

import pytest

from support import Node, run


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSORWAY_")]:
            patch.delenv(name)
        patch.setenv("TENSORWAY_HOME", str(tmp_path_factory.mktemp("home")))
        yield


class ListedNode(Node):
    def listing(self):
        listing = run("cache", "ls", "--json", "--address", self.address)
        assert listing.returncode == 0, listing.stderr
        return [entry["key"] for entry in json.loads(listing.stdout)]

    def remove(self):
        self.kill()
        shutil.rmtree(self.state_dir)


@pytest.fixture(scope="module")
def start_node(home, tmp_path_factory):
    nodes = []

    def start(memory="256MiB"):
        nodes.append(ListedNode(tmp_path_factory.mktemp("node"), memory))
        nodes[-1].start()
        return nodes[-1]

    yield start
    for node in nodes:
        node.remove()


@pytest.fixture
def node(start_node):
    return start_node("32MiB")


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, "tensorway")
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("tensorway")]
