"""Staging is tested twice: on a real GPU where there is one, and everywhere on a simulated one."""

import ctypes
import random
from types import SimpleNamespace

import numpy
import pytest
import torch

import tensorway
from support import MIB, value
from tensorway import Pages, Status, UsageError, _native
from tensorway.buffers import adapt
from tensorway.cache.client import staging
from tensorway.cache.client.raw_memory import at_address, cuda_device_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU here")


@pytest.fixture
def transport():
    """A transport sees only the slabs, so one test of each is enough."""
    return "shm"


@pytest.fixture(autouse=True)
def one_thread():
    """Torch's threads spin for each other, which on a busy machine takes far longer than the work."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


class OnGpu(torch.Tensor):
    is_cuda = True

    def get_device(self):
        return 0


class SimulatedGpu(staging.Gpu):
    """Runs each queued copy as late as CUDA may, or as early, so a missing wait gives wrong bytes."""

    def __init__(self, late):
        self.late = late
        self.queued, self.finished, self.slabs = [], 0, []

    def new_slab(self, size):
        self.slabs.append(size)
        return torch.full((size,), 0xEE, dtype=torch.uint8)

    def view(self, address, size, device):
        return torch.frombuffer(_native.view_address(address, size), dtype=torch.uint8)

    def queue(self, work):
        self.queued.append(work)
        if not self.late:
            self.mark(None)()

    def mark(self, device):
        def wait(count=len(self.queued)):  # noqa: B008
            for work in self.queued[self.finished : count]:
                work()
            self.finished = max(self.finished, count)

        return wait


def simulate_gpu(monkeypatch, *, late=True):
    gpu = SimulatedGpu(late)
    monkeypatch.setattr(staging, "Gpu", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(synchronize=gpu.mark(device)))
    return gpu


@pytest.fixture(params=["late", "early", pytest.param("real", marks=needs_gpu)])
def to_gpu(request, monkeypatch):
    if request.param == "real":
        yield torch.Tensor.cuda
        return
    gpu = simulate_gpu(monkeypatch, late=request.param == "late")
    yield lambda tensor: tensor.clone().as_subclass(OnGpu)
    assert gpu.finished == len(gpu.queued), "a copy was still pending when its call returned"


def pages(count, elements):
    generator = torch.Generator().manual_seed(7)
    return [torch.randn(elements + number, generator=generator).bfloat16() for number in range(count)]


@pytest.mark.parametrize("transport", ["shm", "tcp", "ucx"])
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


def test_the_gpu_fills_one_slab_while_the_other_is_stored(monkeypatch):
    gpu, pending = simulate_gpu(monkeypatch), []
    values = [torch.zeros(16 * MIB, dtype=torch.uint8).as_subclass(OnGpu)] * 5
    staged = staging.Staging(_native.Batch(b"", list("abcde"), values, False, adapt))
    staged.put(lambda begin, end: pending.append(len(gpu.queued) - gpu.finished))
    assert (pending, gpu.slabs) == ([1, 1, 1, 1, 0], [16 * MIB] * 2)


def test_no_copy_is_pending_after_ctrl_c_in_a_wait(monkeypatch):
    gpu = simulate_gpu(monkeypatch)
    mark, interrupts = gpu.mark, [KeyboardInterrupt]

    def interrupted_mark(device):
        def wait(until_done=mark(device)):  # noqa: B008
            if interrupts:
                raise interrupts.pop()
            until_done()

        return wait

    monkeypatch.setattr(gpu, "mark", interrupted_mark)
    staged = staging.Staging(_native.Batch(b"", ["k"], [torch.ones(8).as_subclass(OnGpu)], False, adapt))
    with pytest.raises(KeyboardInterrupt):
        staged.put(lambda begin, end: None)
    assert gpu.finished == len(gpu.queued) == 1


@pytest.mark.parametrize("transport", ["tcp"])
def test_gpu_pages_reach_each_replica_and_outlive_a_node(start_node, connect, monkeypatch):
    simulate_gpu(monkeypatch)
    nodes, keys = [start_node() for _ in range(3)], [f"block{number}" for number in range(40)]
    cache = connect(",".join(node.address for node in nodes), write_once=True, replicas=2)
    source = torch.randint(256, (16, 40, 8192), dtype=torch.uint8).as_subclass(OnGpu)
    target = torch.zeros_like(source)
    assert cache.put(keys, Pages(list(source))[:]).ok
    nodes[0].kill()
    assert cache.get_into(keys, Pages(list(target))[::-1]).ok
    assert torch.equal(target, source.flip(1))


@pytest.mark.parametrize("shape", [(2, 16, 64), (3, 7)])
def test_pages_on_a_gpu_hold_what_those_on_the_host_do(cache, to_gpu, shape):
    layers = [torch.randn(shape[0], 90, *shape[1:]).bfloat16() for _ in range(8)]
    ids, keys = random.Random(0).sample(range(90), 60), [f"block{number}" for number in range(60)]
    # The last layer stays on the host.
    on_gpu = [*map(to_gpu, layers[:-1]), layers[-1]]
    assert cache.put(keys, Pages([each.transpose(0, 1) for each in on_gpu])[ids]).ok
    assert cache.get(keys) == [
        torch.stack([each[:, at] for each in layers]).view(torch.uint8).numpy().tobytes() for at in ids
    ]

    cache.delete(keys[5::20])
    with torch.inference_mode():
        targets = [*(to_gpu(torch.zeros_like(each)) for each in layers[:-1]), torch.zeros_like(layers[-1])]
    results = cache.get_into(keys, Pages([each.transpose(0, 1) for each in targets])[ids])
    filled = torch.zeros(90, dtype=torch.bool)
    filled[ids] = torch.tensor(list(map(bool, results)))
    assert filled.sum() == 57
    for target, layer in zip(targets, layers, strict=True):
        assert torch.equal(target.cpu()[:, filled], layer[:, filled])
        assert not target.cpu()[:, ~filled].any()


def test_the_pieces_of_a_slab_cross_the_bus_as_one(node, monkeypatch):
    gpu = simulate_gpu(monkeypatch)
    pages = Pages([torch.ones(64, 4096, dtype=torch.uint8).as_subclass(OnGpu) for _ in range(64)])
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.put([str(number) for number in range(32)], pages[::2]).ok
    assert len(gpu.queued) == 4


def test_a_value_of_many_pieces_is_joined_in_bounded_steps(cache, to_gpu, monkeypatch):
    monkeypatch.setattr(staging, "MAX_GROUP_BYTES", 4096)
    source = torch.randint(256, (100, 1024), dtype=torch.uint8)
    target = to_gpu(torch.zeros_like(source))
    assert cache.put(["k"], [list(to_gpu(source))[::-1]]).ok
    assert cache.get_into(["k"], [list(target)]).ok
    assert torch.equal(target.cpu(), source.flip(0))


def test_native_code_takes_a_cuda_tensors_place_from_dlpack():
    """Through a type whose DLPack table is torch's own, but for the device that it reports."""
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this torch has no such table")
    name, pointer = b"dlpack_exchange_api", ctypes.c_void_p
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, ctypes.c_char_p, pointer)(("PyCapsule_New", ctypes.pythonapi))
    table = (pointer * 6)(*(pointer * 6).from_address(unwrap(torch.Tensor.__dlpack_c_exchange_api__, name)))
    borrower = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer)
    borrow = borrower(table[5])

    @borrower
    def borrow_from_gpu_three(tensor, described):
        failed = borrow(tensor, described)
        (ctypes.c_int32 * 2).from_address(described + 8)[:] = 2, 3
        return failed

    table[5] = ctypes.cast(borrow_from_gpu_three, pointer)

    class OnGpuThree(torch.Tensor):
        __dlpack_c_exchange_api__ = wrap(table, name, None)

    tensor = torch.zeros(8).as_subclass(OnGpuThree)
    _native.register_tensor_type(OnGpuThree)
    try:
        batch = _native.Batch(b"", ["host", "gpu"], [b"bytes", [b"head", tensor]], False, None)
    finally:
        _native.register_tensor_type(torch.Tensor)
    assert memoryview(batch.gpu_pieces()).cast("q").tolist() == [1, tensor.data_ptr(), 32, 3]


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
