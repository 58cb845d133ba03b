import contextlib

import pytest

from tensorway.ucx import WorkerPool
from ucx_peers import Target


@pytest.fixture(params=["tcp", "shm"])
def lane(request, monkeypatch):
    monkeypatch.setenv("UCX_TLS", request.param)
    if request.param == "shm":
        monkeypatch.delenv("UCX_NET_DEVICES")
    return request.param


@pytest.fixture
def make_pool():
    with contextlib.ExitStack() as stack:
        # Generous, so that a busy machine is not mistaken for a fault.
        yield lambda workers=2, **options: stack.enter_context(WorkerPool(workers, **{"timeout": 30, **options}))


@pytest.fixture
def pool(lane, make_pool):
    return make_pool()


@pytest.fixture
def start_target():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Target(*arguments, **options))


@pytest.fixture
def target(lane, start_target):
    return start_target()
