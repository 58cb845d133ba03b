"""Staging is tested twice: on a real GPU where there is one, and everywhere on a simulated one."""

import numpy
import pytest
import torch

from support import MIB, value
from tensorway import Status, UsageError
from tensorway.cache import staging
from tensorway.cache.raw_memory import at_address, cuda_device_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU here")


class OnGpu(torch.Tensor):
    is_cuda = True


class SimulatedGpu(staging.Gpu):
    """Runs each queued copy as late as CUDA may, or as early, so a missing wait gives wrong bytes."""

    def __init__(self, late):
        self.late = late
        self.queued, self.finished, self.slabs = [], 0, []

    def new_slab(self, size):
        self.slabs.append(size)
        return torch.full((size,), 0xEE, dtype=torch.uint8)

    def queue_copy(self, to, source):
        self.queued.append((to, source))
        if not self.late:
            self.mark(None)()

    def queue_gather(self, to, sources):
        for part, source in zip(to.split([source.numel() for source in sources]), sources, strict=True):
            self.queue_copy(part, source)

    def queue_scatter(self, targets, source):
        for to, part in zip(targets, source.split([to.numel() for to in targets]), strict=True):
            self.queue_copy(to, part)

    def mark(self, device):
        def wait(count=len(self.queued)):  # noqa: B008
            for to, source in self.queued[self.finished : count]:
                to.copy_(source)
            self.finished = max(self.finished, count)

        return wait


@pytest.fixture(params=["late", "early", pytest.param("real", marks=needs_gpu)])
def to_gpu(request, monkeypatch):
    if request.param == "real":
        yield torch.Tensor.cuda
        return
    gpu = SimulatedGpu(late=request.param == "late")
    monkeypatch.setattr(staging, "Gpu", lambda: gpu)
    yield lambda tensor: tensor.clone().as_subclass(OnGpu)
    assert gpu.finished == len(gpu.queued), "a copy was still pending when its call returned"


def pages(count, elements):
    generator = torch.Generator().manual_seed(7)
    return [torch.randn(elements + number, generator=generator).bfloat16() for number in range(count)]


def test_gpu_tensors_make_the_round_trip_through_several_slabs(cache, to_gpu):
    sources = pages(24, 300_000)
    keys = [f"page{number}" for number in range(24)]
    with torch.inference_mode():
        targets = [to_gpu(torch.zeros_like(source)) for source in sources]

    assert cache.put(keys, [to_gpu(source) for source in sources]).ok
    assert cache.get(keys) == [source.view(torch.uint8).numpy().tobytes() for source in sources]
    assert cache.get_into(keys, targets).ok
    assert all(torch.equal(target.cpu(), source) for target, source in zip(targets, sources, strict=True))


def test_one_value_may_mix_host_and_gpu_pieces(cache, to_gpu):
    grid = torch.arange(6, dtype=torch.uint8).view(2, 3)
    head, tail = to_gpu(torch.zeros(5, dtype=torch.uint8)), bytearray(4)
    assert cache.put(["k"], [[b"\x09\x09", to_gpu(grid).T, to_gpu(grid[1, 2]), to_gpu(grid[:0])]]).ok
    assert cache.get_into(["k"], [[head, tail]]).ok
    assert head.tolist() + list(tail) == [9, 9, 0, 3, 1, 4, 2, 5, 5]
    with pytest.raises(UsageError, match="not contiguous"):
        cache.get_into(["k"], [to_gpu(grid).T])


def test_small_and_large_pieces_land_in_place_around_misses(cache, to_gpu):
    sizes = [0, 1, 3, 4096, 7, 300_000, 5, 72 * 1024, 0, 2, 1] * 30
    keys = [f"page{number}" for number in range(len(sizes))]
    sources = [torch.tensor(numpy.frombuffer(data, numpy.uint8)) for data in map(value, keys, sizes)]
    assert cache.put(keys, [to_gpu(source) for source in sources]).ok
    assert cache.get(keys) == list(map(value, keys, sizes))

    cache.delete(keys[::7])
    whole = to_gpu(torch.zeros(sum(sizes), dtype=torch.uint8))
    cache.get_into(keys, list(whole.split(sizes)))
    for source in sources[::7]:
        source.zero_()
    assert torch.equal(whole.cpu(), torch.cat(sources))


def test_a_miss_leaves_its_gpu_tensor_alone(node, cache, to_gpu):
    targets = [to_gpu(torch.ones(4)) for _ in range(2)]
    cache.put(["hit"], [torch.zeros(4)])
    assert cache.get_into(["absent", "hit"], targets) == [Status.MISS, Status.OK]
    node.kill()
    assert cache.get_into(["hit"], targets[:1]) == cache.put(["hit"], targets[:1]) == [Status.UNAVAILABLE]
    assert [target.sum().item() for target in targets] == [4, 0]


def test_a_staged_put_keeps_the_order_of_its_keys(start_node, connect, to_gpu):
    cache = connect(start_node(memory="4MiB"))
    keys = [*(f"page{number}" for number in range(12)), "page0"]
    assert cache.put(keys, [to_gpu(torch.full((MIB,), n, dtype=torch.uint8)) for n in range(13)]).ok
    assert cache.match_prefix(keys[1:]) == 4
    assert cache.put(keys[:3] + keys[:1], [to_gpu(torch.full((MIB,), n, dtype=torch.uint8)) for n in range(4)]).ok
    assert cache.get(["page0"]) == [b"\3" * MIB]


def test_the_gpu_fills_one_slab_while_the_other_is_stored():
    gpu, pending = SimulatedGpu(late=True), []
    values = [torch.zeros(16 * MIB, dtype=torch.uint8).as_subclass(OnGpu)] * 5
    staged = staging.Staging(b"", list("abcde"), values, False, gpu)
    staged.put(lambda begin, end: pending.append(len(gpu.queued) - gpu.finished))
    assert (pending, gpu.slabs) == ([1, 1, 1, 1, 0], [16 * MIB] * 2)


@needs_gpu
def test_copies_are_ordered_on_the_current_stream(cache):
    with torch.cuda.stream(torch.cuda.Stream()):
        page = torch.zeros(MIB, device="cuda")
        torch.cuda._sleep(200_000_000)
        page += 1
        assert cache.put(["k"], [page]).ok
    assert cache.get(["k"]) == [torch.ones(MIB).numpy().tobytes()]


@needs_gpu
def test_the_kind_of_memory_is_told_from_its_address(cache):
    on_gpu, pinned = torch.arange(64, device="cuda"), torch.zeros(64, dtype=torch.int64).pin_memory()
    assert (cuda_device_of(on_gpu.data_ptr()), cuda_device_of(pinned.data_ptr())) == (on_gpu.device.index, None)
    assert cache.put(["k"], [at_address(on_gpu.data_ptr(), on_gpu.nbytes)]).ok
    assert cache.get_into(["k"], [at_address(pinned.data_ptr(), pinned.nbytes)]).ok
    assert pinned.tolist() == list(range(64))
