import contextlib

import pytest

from tensorway import weights
from tensorway.weights.repository import Nodes, Repository


@pytest.fixture
def node(start_node):
    return start_node(memory="128MiB")


@pytest.fixture
def opened(node):
    """Makes a Publisher or a Subscriber, and closes it afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda kind, name="policy", **options: stack.enter_context(
            kind(name, **{"address": node.address} | options)
        )


@pytest.fixture
def out(opened):
    return opened(weights.Publisher)


@pytest.fixture
def source(opened):
    return opened(weights.Subscriber)


@pytest.fixture(params=["beside its node", "on another host"])
def is_remote(request, monkeypatch):
    """Whether this process takes every node for another host's."""
    if request.param == "on another host":
        nodes = Repository.nodes
        monkeypatch.setattr(Repository, "nodes", lambda self: Nodes([], [tag for tags in nodes(self) for tag in tags]))
    return request.param == "on another host"


@pytest.fixture(autouse=True)
def small_tensors(one_thread):
    """For every test of weights."""
