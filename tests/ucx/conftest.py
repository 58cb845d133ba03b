import contextlib

import pytest

from tensorway.ucx import WorkerPool, handles
from ucx_peers import Target


@pytest.fixture(params=["tcp", "shm", "one-sided"])
def lane(request, monkeypatch):
    if request.param == "tcp":
        return "tcp"
    monkeypatch.setenv("UCX_TLS", "shm")
    monkeypatch.delenv("UCX_NET_DEVICES")
    if request.param == "one-sided":
        request.getfixturevalue("one_sided")
    return "shm"


@pytest.fixture
def one_sided(monkeypatch):
    """Has this process write to host memory with UCX's put and flush, which is otherwise left to RDMA and GPUs."""
    open_pair = handles.open_pair

    def labelled_as_cuda(worker, rkey, **options):
        address, key = open_pair(worker, rkey, **options)
        return address, key._replace(packed=key.packed[:8] + b"\1" + key.packed[9:])

    monkeypatch.setattr(handles, "open_pair", labelled_as_cuda)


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
