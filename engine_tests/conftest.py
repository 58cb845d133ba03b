import contextlib
import functools
import json
import logging
import os
import shutil

import pytest
import tiny_models
from answers import BLOCK
from vllm_process import Engine, connector

import tensorway
from support import Node, run


def pytest_ignore_collect(collection_path):
    """The run on another version of vLLM leaves the other engines out."""
    return ("VLLM_SOURCE" in os.environ and collection_path.is_file() and "vllm" not in collection_path.name) or None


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

    def blocks(self):
        return [key for key in self.listing() if "kv1/" in key]

    def deleting(self, key):
        """Source that deletes a key, for `before_next_load`."""
        return (
            f"import tensorway; tensorway.connect({self.address!r}, namespace='vllm', write_once=True).delete([{key}])"
        )

    def client(self):
        return tensorway.connect(self.address, namespace="vllm", timeout=20, write_once=True)

    def replace(self, keys, values):
        with self.client() as cache:
            assert cache.delete(keys).ok
            assert cache.put(keys, values).ok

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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model."""
    return functools.cache(lambda kind, seed=0: tiny_models.save(tmp_path_factory.mktemp(kind), kind, seed))


@pytest.fixture(scope="session")
def engine_of(tiny):
    def engine_of(model="llama", address=None, *, options=(), environment=(), **arguments):
        """`model` is a folder or a kind of tiny model. With no `address`, the engine has no connector."""
        defaults = {
            "model": model if os.sep in model else tiny(model),
            "skip_tokenizer_init": True,
            "block_size": BLOCK,
            "max_model_len": 512,
            "max_num_seqs": 8,
            "kv_cache_memory_bytes": 16 << 20,
            "kv_transfer_config": address and connector(address, **{"timeout": 20, **dict(options)}),
        }
        return Engine(environment=environment, **defaults | tiny_models.SETTINGS.get(model, {}) | arguments)

    return engine_of


@pytest.fixture
def start(engine_of, node):
    """Starts a vLLM on the test's node, or with `address=None` one without the cache."""
    with contextlib.ExitStack() as stack:
        yield lambda model="llama", address=node.address, **rest: stack.enter_context(engine_of(model, address, **rest))
