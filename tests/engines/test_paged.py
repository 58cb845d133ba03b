"""The jobs that move blocks beside a forward pass, on the CPU and on a GPU if there is one."""

import logging

import pytest
import torch

import tensorway
from tensorway.engines.connection import Connection
from tensorway.engines.options import Options, UnsupportedEngineError
from tensorway.engines.paged import Mover, Transfer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU here")
KEYS = [f"block-{number}" for number in range(5)]
SOURCES, TARGETS = [7, 2, 9, 3, 11], [1, 10, 4, 0, 6]
BLOCK_BYTES = 3 * 256
SECONDS = 60
# About a fifth of a second of a GPU's clock.
SLOW_KERNEL_CYCLES = 400_000_000


@pytest.fixture
def connection(node):
    connection = Connection(Options(address=node.address, namespace="", timeout=20))
    yield connection
    connection.close()


@pytest.fixture
def client(node):
    with tensorway.connect(node.address, timeout=20, write_once=True) as cache:
        yield cache


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def mover(connection, device):
    mover = Mover(torch.device(device), connection)
    yield mover
    mover.close()


@torch.inference_mode()
def buffers(device, seed):
    """Three layers of twelve blocks."""
    layers = torch.randint(256, (3, 12, 256), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return list(layers.to(device).unbind())


def blocks(views, numbers, keys=KEYS):
    return [Transfer(tensorway.Pages(views), keys, numbers)]


def contents(views):
    return torch.stack([view.cpu() for view in views], dim=1)


def test_blocks_arrive_exactly_and_touch_no_other(mover, device):
    sources, targets = buffers(device, 1), buffers(device, 2)
    expected = contents(targets)
    expected[TARGETS] = contents(sources)[SOURCES]
    assert mover.save(blocks(sources, SOURCES)).result(SECONDS)[:2] == (True, 5 * BLOCK_BYTES)
    assert mover.load(blocks(targets, TARGETS)).result(SECONDS)[:2] == (True, 5 * BLOCK_BYTES)
    assert torch.equal(contents(targets), expected)


def test_a_load_fails_on_a_block_that_misfits_and_the_next_save_sends_only_that(mover, device, client):
    views = buffers(device, 1)
    client.put([KEYS[3]], [b"short"])
    assert mover.save(blocks(views, SOURCES)).result(SECONDS).nbytes == 4 * BLOCK_BYTES
    assert not mover.load(blocks(views, TARGETS)).result(SECONDS).ok
    assert mover.save(blocks(views, SOURCES)).result(SECONDS)[:2] == (True, BLOCK_BYTES)
    assert mover.load(blocks(views, TARGETS)).result(SECONDS).ok


def test_a_job_that_is_not_allowed_moves_nothing(mover, device, client):
    assert not mover.save(blocks(buffers(device, 1), SOURCES), lambda: False).result(SECONDS).ok
    assert not any(client.exists(KEYS))


def test_a_frozen_node_holds_up_neither_the_caller_nor_a_load(mover, device, node):
    views = buffers(device, 1)
    mover.save(blocks(views, SOURCES[:2], KEYS[:2])).result(SECONDS)
    node.pause()
    saving = mover.save(blocks(views, SOURCES[2:], KEYS[2:]))
    assert mover.load(blocks(views, TARGETS[:2], KEYS[:2])).result(SECONDS).ok
    assert not saving.done()
    node.resume()
    assert saving.result(SECONDS).ok


def test_a_job_that_breaks_fails_and_warns_once(mover, device, caplog):
    transfers = blocks(buffers(device, 1), TARGETS)
    with caplog.at_level(logging.WARNING, "tensorway"):
        assert not any(mover.load(transfers, lambda: 1 / 0).result(SECONDS).ok for _ in range(3))
    assert caplog.text.count("could not move") == 1


def test_another_device_is_refused(connection):
    with pytest.raises(UnsupportedEngineError, match="meta"):
        Mover(torch.device("meta"), connection)


@needs_gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("own_stream", [False, True])
class TestOrderOnAGpu:
    @pytest.fixture(autouse=True)
    def engines_stream(self, own_stream):
        with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            yield

    def test_a_save_waits_for_the_pass_that_fills_its_blocks(self, mover, device, client):
        views = buffers(device, 1)
        # The first use of a kernel or of pinned memory may wait for the whole device.
        mover.save(blocks(views, [0], ["warm"])).result(SECONDS)
        views[0].zero_()
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        for view in views:
            view.zero_()
        saving = mover.save(blocks(views, SOURCES))
        assert not torch.cuda.current_stream().query(), "the caller was made to wait"
        saving.result(SECONDS)
        assert set(b"".join(client.get(KEYS))) == {0}

    def test_a_load_waits_for_earlier_writes_to_its_blocks(self, mover, device):
        sources, targets = buffers(device, 1), buffers(device, 2)
        mover.save(blocks(sources, SOURCES)).result(SECONDS)
        mover.load(blocks(targets, TARGETS)).result(SECONDS)
        targets[0].zero_()
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        for view in targets:
            view.zero_()
        assert mover.load(blocks(targets, TARGETS)).result(SECONDS).ok
        assert torch.equal(contents(targets)[TARGETS], contents(sources)[SOURCES])

    def test_a_load_does_not_wait_for_later_passes(self, mover, device):
        views = buffers(device, 1)
        mover.save(blocks(views, SOURCES)).result(SECONDS)
        mover.load(blocks(views, TARGETS)).result(SECONDS)
        torch.cuda._sleep(1)
        loading = mover.load(blocks(views, TARGETS))
        torch.cuda._sleep(10 * SLOW_KERNEL_CYCLES)
        assert loading.result(SECONDS).ok
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
