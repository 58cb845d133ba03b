"""The path between paged buffers and the cache: in place, gathered as on a GPU, and on a real one if there is one."""

import itertools
import logging

import pytest
import torch

import tensorway
from support import present
from tensorway.engines import paged
from tensorway.engines.connection import Connection
from tensorway.engines.options import Options, UnsupportedEngineError
from tensorway.engines.paged import Mover, Pages

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU here")
# Layers, blocks, heads, tokens, content.
SIZES = {"L": 3, "B": 12, "H": 2, "N": 4, "C": 16}
LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
KEYS = [f"block-{number}" for number in range(5)]
SOURCES, TARGETS = [7, 2, 9, 3, 11], [1, 10, 4, 0, 6]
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
    with tensorway.connect(node.address, timeout=20) as cache:
        yield cache


@pytest.fixture(params=["in place", "gathered", pytest.param("cuda", marks=needs_gpu)])
def way(request):
    return request.param


@pytest.fixture
def mover(connection, way, monkeypatch):
    movers = []

    def make(views):
        pages = Pages(views)
        monkeypatch.setattr(paged, "WINDOW_BYTES", 2 * pages.block_bytes)
        movers.append(Mover(pages, connection, gather=way != "in place"))
        return movers[-1]

    yield make
    for each in movers:
        each.close()


@torch.inference_mode()
def buffers(layout, way, seed, dtype=torch.bfloat16, **sizes):
    """Each layer's [blocks, heads, tokens, content], as views of one allocation that does not start with them."""
    shape = [(SIZES | sizes)[letter] for letter in layout]
    count = torch.Size(shape).numel() * dtype.itemsize
    raw = torch.randint(256, (64 + count,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    whole = raw.to("cuda" if way == "cuda" else "cpu")[64:].view(dtype).view(shape)
    return list(whole.permute([layout.index(letter) for letter in "LBHNC"]).unbind())


def contents(views):
    return torch.stack([view.view(torch.uint8).cpu() for view in views], dim=1)


def copy_through_the_cache(mover, sources, targets):
    expected = contents(targets)
    expected[TARGETS] = contents(sources)[SOURCES]
    mover(sources).save(KEYS, SOURCES).result(SECONDS)
    assert mover(targets).load(KEYS, TARGETS).result(SECONDS) == len(KEYS)
    assert torch.equal(contents(targets), expected)


def test_blocks_arrive_exactly_in_every_layout_and_touch_no_other(mover, way, client):
    latent = {"H": 1, "C": 36}
    for layout, sizes in itertools.product(LAYOUTS, [{}, latent, {"dtype": torch.float8_e4m3fn}]):
        client.clear()
        # The pools differ in size, as two engines' do.
        copy_through_the_cache(mover, buffers(layout, way, 1, **sizes), buffers(layout, way, 2, B=15, **sizes))


def test_blocks_that_a_kernel_splits_and_pages_with_padding_arrive_exactly(mover, way):
    def views(seed):
        split = [view.unflatten(0, (12, 2)) for view in buffers("LBNHC", way, seed, B=24)]
        return split + [view[:, :, :3].unflatten(0, (12, 1)) for view in buffers("BLHNC", way, seed + 10)]

    sources, targets = views(1), views(2)
    mover(sources).save(KEYS, SOURCES).result(SECONDS)
    assert mover(targets).load(KEYS, TARGETS).result(SECONDS) == len(KEYS)
    assert torch.equal(contents(targets[:3])[TARGETS], contents(sources[:3])[SOURCES])
    assert torch.equal(contents(targets[3:])[TARGETS], contents(sources[3:])[SOURCES])


def test_a_value_is_each_layers_page_in_turn(mover, way, client):
    views = buffers("LBHNC", way, 1)
    mover(views).save(KEYS[:1], [5]).result(SECONDS)
    assert client.get(KEYS[:1]) == [contents(views)[5].numpy().tobytes()]


def test_a_load_ends_at_the_first_block_that_is_missing_or_misfits(mover, way, client):
    sources, targets = buffers("LBHNC", way, 1), buffers("LBHNC", way, 2)
    mover(sources).save(KEYS, SOURCES).result(SECONDS)
    client.put([KEYS[3]], [b"short"])
    assert mover(targets).load(KEYS, TARGETS).result(SECONDS) == 3
    assert torch.equal(contents(targets)[TARGETS[:3]], contents(sources)[SOURCES[:3]])
    assert KEYS[3] not in present(client, KEYS)
    client.delete(KEYS[:1])
    assert mover(targets).load(KEYS, TARGETS).result(SECONDS) == 0


def test_stored_blocks_are_not_sent_again(mover, way, client):
    client.put([KEYS[1], KEYS[2]], [b"one", b"two"])
    views = buffers("LBHNC", way, 1)
    mover(views).save(KEYS, SOURCES).result(SECONDS)
    expected = [contents(views)[block].numpy().tobytes() for block in SOURCES]
    assert client.get(KEYS) == [expected[0], b"one", b"two", *expected[3:]]


def test_a_frozen_node_holds_up_neither_the_caller_nor_a_load(mover, way, node):
    both = mover(buffers("LBHNC", way, 1))
    both.save(KEYS[:2], SOURCES[:2]).result(SECONDS)
    node.pause()
    saving = both.save(KEYS[2:], SOURCES[2:])
    assert both.load(KEYS[:2], TARGETS[:2]).result(SECONDS) == 2
    assert not saving.done()
    node.resume()
    saving.result(SECONDS)


def test_a_job_that_breaks_loads_nothing_and_warns_once(mover, way, connection, monkeypatch, caplog):
    monkeypatch.setattr(connection, "read", lambda *arguments: 1 / 0)
    loader = mover(buffers("LBHNC", way, 1))
    with caplog.at_level(logging.WARNING, "tensorway"):
        assert [loader.load(KEYS, TARGETS).result(SECONDS) for _ in range(3)] == [0, 0, 0]
    assert caplog.text.count("could not move") == 1


def test_the_layout_names_the_order_in_a_block_and_not_the_pools_size():
    def layout(order, **sizes):
        return str(Pages(buffers(order, "in place", 1, **sizes)).layout)

    assert layout("LBHNC") == layout("LBHNC", B=20) == layout("LHBNC", B=20)
    assert len({layout("LBHNC"), layout("LBNHC"), layout("LBHNC", dtype=torch.float16), layout("LBHNC", N=8)}) == 4


@pytest.mark.parametrize(
    ("view", "cause"),
    [(torch.empty(4, 2, 4, 8, device="meta"), "meta"), (torch.empty(2, 64, 64, 4).permute(3, 0, 1, 2), "pieces")],
)
def test_buffers_that_cannot_be_moved_are_refused(view, cause):
    with pytest.raises(UnsupportedEngineError, match=cause):
        Pages([view])


@needs_gpu
@pytest.mark.parametrize("way", ["cuda"])
@pytest.mark.parametrize("own_stream", [False, True])
class TestOrderOnAGpu:
    @pytest.fixture(autouse=True)
    def engines_stream(self, own_stream):
        with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            yield

    def test_a_save_waits_for_the_pass_that_fills_its_blocks(self, mover, way, client):
        views = buffers("LBHNC", way, 1)
        saver = mover(views)
        # The first use of a kernel or of pinned memory may wait for the whole device.
        saver.save(["warm"], [0]).result(SECONDS)
        views[0].zero_()
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        for view in views:
            view.zero_()
        saving = saver.save(KEYS, SOURCES)
        assert not torch.cuda.current_stream().query(), "the caller was made to wait"
        saving.result(SECONDS)
        assert set(b"".join(client.get(KEYS))) == {0}

    def test_a_load_waits_for_earlier_writes_to_its_blocks(self, mover, way):
        sources, targets = buffers("LBHNC", way, 1), buffers("LBHNC", way, 2)
        mover(sources).save(KEYS, SOURCES).result(SECONDS)
        loader = mover(targets)
        loader.load(KEYS, TARGETS).result(SECONDS)
        targets[0].zero_()
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        for view in targets:
            view.zero_()
        assert loader.load(KEYS, TARGETS).result(SECONDS) == len(KEYS)
        assert torch.equal(contents(targets)[TARGETS], contents(sources)[SOURCES])

    def test_a_load_does_not_wait_for_later_passes(self, mover, way):
        both = mover(buffers("LBHNC", way, 1))
        both.save(KEYS, SOURCES).result(SECONDS)
        both.load(KEYS, TARGETS).result(SECONDS)
        torch.cuda._sleep(1)
        loading = both.load(KEYS, TARGETS)
        torch.cuda._sleep(10 * SLOW_KERNEL_CYCLES)
        assert loading.result(SECONDS) == len(KEYS)
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
