import array
import mmap

import numpy as np
import pytest
import torch

import tensorway
from support import MIB, value
from tensorway import UsageError, host
from tensorway.cache.client.raw_memory import at_address

DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.qint", "torch.quint"))
    },
    key=str,
)


def tensor_of(data, dtype):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(dtype)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_tensors_of_every_dtype_keep_their_bytes(cache):
    assert {torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex128} <= set(DTYPES)
    for dtype in DTYPES:
        data = value(dtype, 96 * dtype.itemsize)
        target = tensor_of(bytes(len(data)), dtype).view(4, 24)
        assert cache.put(["t"], [tensor_of(data, dtype).view(2, 3, 16)]).ok
        assert cache.get(["t"]) == [data], dtype
        assert cache.get_into(["t"], [target]).ok
        assert target.view(torch.uint8).numpy().tobytes() == data, dtype


def test_a_tensor_is_stored_as_the_elements_that_it_shows(cache):
    grid, number = torch.arange(24.0).view(4, 6), torch.tensor([1 + 2j, 3 - 4j])
    with torch.inference_mode():
        inferred = grid * 2
    tensors = [
        *(grid, grid[2], grid[1:3], grid.T, grid[:, ::2], grid[0, :1].expand(5), grid[3, 3], grid[:0], grid[:, None]),
        *(number.conj(), number[:1].conj().imag, number.conj().imag, inferred),
        *(torch.nn.Parameter(grid), grid.clone().requires_grad_() * 2),
    ]
    for tensor in tensors:
        assert cache.put(["t"], [tensor]).ok
        assert cache.get(["t"]) == [tensor.numpy(force=True).tobytes()]


def test_a_read_into_a_slice_touches_only_the_slice(cache):
    pool = torch.zeros(3, 4)
    cache.put(["t"], [torch.ones(4)])
    assert cache.get_into(["t"], [pool[1]]).ok
    assert pool.sum(dim=1).tolist() == [0, 4, 0]


def test_arrays_and_other_buffers_are_stored_in_c_order(cache):
    grid = np.arange(12, dtype=np.int16).reshape(3, 4)
    record = np.ones(3, dtype=[("Offset", "<f8"), ("b", "u1")])
    dates = np.arange(4).astype("datetime64[s]")
    for source in (
        grid,
        grid.T,
        grid[:, 1],
        np.float32(2),
        record,
        dates,
        dates[::2],
        array.array("d", [1]),
        memoryview(b"abcd")[::2],
    ):
        assert cache.put(["a"], [source]).ok
        assert cache.get(["a"]) == [source.tobytes()]


def test_a_value_in_pieces_is_one_value(cache):
    head, middle, tail = bytearray(3), np.zeros(4, np.uint8), torch.zeros(3, dtype=torch.uint8)
    assert cache.put(["k"], [[b"01", b"", torch.tensor(list(b"2345"), dtype=torch.uint8), bytearray(b"6789")]]).ok
    assert cache.get_into(["k"], [(head, middle, tail)]).ok
    assert (head, middle.tobytes(), bytes(tail.tolist())) == (b"012", b"3456", b"789")


def test_the_rows_of_an_array_can_be_the_values(cache):
    rows, target = np.arange(6).reshape(2, 3), torch.zeros(2, 3, dtype=torch.int64)
    assert cache.put(iter(["a", "b"]), rows).ok
    assert cache.get_into(("b", "a"), target).ok
    assert target.tolist() == [[3, 4, 5], [0, 1, 2]]


def test_a_bare_host_address_is_a_buffer(cache):
    source, target = torch.arange(9), torch.zeros(9, dtype=torch.int64)
    assert cache.put(["k"], [at_address(source.data_ptr(), source.nbytes)]).ok
    assert cache.get_into(["k"], [at_address(target.data_ptr(), target.nbytes)]).ok
    assert torch.equal(source, target)
    with pytest.raises(UsageError, match="not a range of memory"):
        at_address(0, 8)


def test_a_value_beyond_4_gib_is_whole():
    size = 4097 * MIB + 5
    if host.available_memory() < 2.3 * size:
        pytest.skip("this machine has under 9.5 GiB of memory free")
    places = range(0, size, 64 * MIB - 1)
    source, target = (mmap.mmap(-1, size, mmap.MAP_PRIVATE) for _ in range(2))
    for memory in (source, target):
        memory.madvise(mmap.MADV_HUGEPAGE)
    with tensorway.local_node(memory=size + 256 * MIB) as node:
        shm, tcp = (tensorway.connect(node.address, transport=name, timeout=60) for name in ("shm", "tcp"))
        for mark, (writer, reader) in enumerate([(shm, tcp), (tcp, shm)]):
            for number, place in enumerate([*places, size - 1], 1):
                source[place] = number + mark
            assert writer.put(["huge"], [source]).ok
            assert reader.get_into(["huge"], [target]).sizes == [size]
            assert all(source[at : at + MIB] == target[at : at + MIB] for at in range(0, size, MIB))
