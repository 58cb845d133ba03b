import copy
import gc
import random

import numpy as np
import pytest
import torch

import tensorway
from tensorway import Pages, Status, UsageError

TORCH_DTYPES = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
NUMPY_DTYPES = ["u1", "f2", ">i4", "M8[s]", "S3", "c16"]


def random_layer(chance, blocks, *, fine):
    """Noise, and a function that gives a view of such memory with random strides."""
    shape = [blocks, *(chance.randint(1, 4) for _ in range(chance.randrange(3))), chance.choice([1, 5, 64, 300])]
    steps = [chance.choice([1, 1, 2]) for _ in shape]
    order = chance.sample(range(len(shape)), len(shape))
    if not fine:
        shape[-1], steps[-1] = 64 * chance.randint(1, 9), 1
        order = [*(axis for axis in order if axis != len(shape) - 1), len(shape) - 1]
    is_torch, first = chance.random() < 0.5, chance.randrange(2)
    dtype = chance.choice(TORCH_DTYPES) if is_torch else np.dtype(chance.choice(NUMPY_DTYPES))
    stored = [first + shape[axis] * steps[axis] for axis in order]
    backwards = not is_torch and chance.random() < 0.3

    def view(memory):
        whole = torch.frombuffer(memory, dtype=dtype) if is_torch else np.frombuffer(memory, dtype)
        whole = (whole.reshape(stored).permute if is_torch else whole.reshape(stored).transpose)(*np.argsort(order))
        cut = whole[tuple(slice(first, None, step) for step in steps)]
        return cut[::-1] if backwards else cut

    return bytearray(chance.randbytes(int(np.prod(stored)) * dtype.itemsize)), view


def test_pages_move_what_a_list_of_the_same_pieces_does(start_node, connect, transport):
    addresses = [start_node().address for _ in range(4)]
    cluster = ",".join(addresses[1:])
    caches = [connect(addresses[0]), connect(cluster), connect(cluster, write_once=True, replicas=2)]
    for seed in range(90):
        cache = caches[seed % 3]
        chance = random.Random(seed)
        layers = [random_layer(chance, 12, fine=seed % 2) for _ in range(chance.randint(1, 5))]
        sources = [view(memory) for memory, view in layers]
        keys = [f"{seed}/{number}" for number in range(7)]
        ids, new_ids = chance.choices(range(12), k=7), chance.sample(range(12), 8)

        assert cache.put(keys, [[each[block] for each in sources] for block in ids]).ok
        expected = cache.get(keys)
        cache.delete(keys)
        assert cache.put(keys, Pages(sources)[ids]).ok
        assert cache.get(keys) == expected, seed
        assert Pages(sources).block_bytes == len(expected[0])

        got, wanted = ([bytearray(len(memory)) for memory, _ in layers] for _ in range(2))
        targets = Pages(view(memory) for memory, (_, view) in zip(got, layers, strict=True))
        assert cache.get_into([*keys, "absent"], targets[new_ids]) == [Status.OK] * 7 + [Status.MISS]
        for memory, source, (_, view) in zip(wanted, sources, layers, strict=True):
            for old, new in zip(ids, new_ids[:7], strict=True):
                as_bytes(view(memory))[new] = as_bytes(source)[old]
        assert got == wanted, seed
    assert {cache.transport for cache in caches} == {transport}


def as_bytes(tensor):
    return tensor.unsqueeze(-1).view(torch.uint8) if torch.is_tensor(tensor) else tensor.view(f"V{tensor.itemsize}")


def test_a_batch_that_threads_share_lands_in_place(cache):
    source = torch.randint(256, (32, 2, 50, 1024), dtype=torch.uint8)
    with torch.inference_mode():
        target = torch.zeros_like(source)
    keys, ids = [f"block{number}" for number in range(50)], random.Random(0).sample(range(50), 50)
    assert cache.put(keys, Pages(layer.transpose(0, 1) for layer in source)[ids]).ok
    assert cache.get_into(keys, Pages(layer.transpose(0, 1) for layer in target)[ids]).ok
    assert torch.equal(target, source)


@pytest.fixture(scope="module")
def local_address():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORWAY_TOKEN", "0123456789abcdef" * 2)
        with tensorway.local_node(memory="8MiB") as node:
            yield node.address


@pytest.fixture
def local(local_address, monkeypatch, request):
    monkeypatch.setenv("TENSORWAY_TOKEN", "0123456789abcdef" * 2)
    with tensorway.connect(local_address, namespace=request.node.name, timeout=20) as cache:
        yield cache


@pytest.mark.parametrize(
    "ids",
    [[3, 1], (3, 1), range(3, 0, -2), slice(3, 0, -2), np.array([3, 1], "u1"), torch.tensor([3, 1]), [np.int32(3), 1]],
)
def test_ids_may_come_in_any_usual_form(local, ids):
    assert local.put(["a", "b"], Pages([np.arange(4, dtype="u1")])[ids]).ok
    assert local.get(["a", "b"]) == [b"\3", b"\1"]


def test_blocks_can_be_narrowed_to_some_of_their_keys(local):
    blocks = Pages([np.arange(8, dtype="u1")])[[7, 5, 3, 1]]
    assert local.put(["a", "b"], blocks[1:][[2, 0]]).ok
    assert local.put([], blocks[:0]).ok
    assert (len(blocks), local.get(["a", "b"])) == (4, [b"\1", b"\5"])


@pytest.mark.parametrize("wrong", [4, -1, 1 << 70])
def test_an_id_out_of_range_is_refused_before_anything_moves(local, wrong):
    memory = np.zeros((4, 8), "u1")
    local.put(["a"], [b"\1" * 8])
    for call in (local.put, local.get_into):
        with pytest.raises(UsageError, match=f"{wrong} is out of range. Pass ids from 0 to 3"):
            call(["a", "b"], Pages([memory])[[0, wrong]])
    assert (local.get(["a", "b"]), memory.any()) == ([b"\1" * 8, None], False)


@pytest.mark.parametrize("ids", [1, [1.0], [True, False], torch.tensor([True]), np.zeros((1, 1), int), {0, 1}, "01"])
def test_what_is_not_a_list_of_ids_is_refused(ids):
    with pytest.raises(TypeError, match=r"Block ids are a list|A block id is an integer"):
        Pages([np.zeros((4, 8))])[ids]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (torch.zeros(2, 4, 8), "For a single one"),
        ({"layer": torch.zeros(4, 8)}, "Pass its values"),
        ([], "one or more"),
        ([np.zeros((4, 8)), np.zeros((2, 4, 8))], "same number of blocks"),
        ([torch.tensor(1.0)], "no dimensions"),
        ([b"bytes"], "not bytes"),
        ([np.array([None])], "Python objects"),
        ([torch.zeros(4, 8, device="meta")], "device 'meta'"),
        ([torch.zeros(4, 8).to_sparse()], "sparse"),
        ([torch.zeros(4, 8, dtype=torch.complex64).conj()], "conjugate"),
    ],
)
def test_what_is_not_a_paged_buffer_is_refused(tensors, cause):
    with pytest.raises((TypeError, UsageError), match=cause):
        Pages(tensors)


@pytest.mark.parametrize(
    ("blocks", "cause"),
    [
        (Pages([np.frombuffer(bytes(32), "u1").reshape(4, 8)])[:2], "read-only"),
        (Pages([torch.zeros(1, 8, dtype=torch.uint8).expand(4, 8)])[:2], "overlaps itself"),
        (Pages([torch.zeros(32, dtype=torch.uint8).unfold(0, 8, 4)])[:2], "overlaps itself"),
        (Pages([np.zeros((4, 8), "u1")])[[1, 1]], "twice"),
    ],
)
def test_blocks_that_can_only_be_read_are_no_destination(local, blocks, cause):
    assert local.put(["a", "b"], blocks).ok
    with pytest.raises(UsageError, match=cause):
        local.get_into(["a", "b"], blocks)


def test_each_key_needs_a_block_of_its_values_size(local):
    pages = Pages([np.zeros((4, 8), "u1")])
    with pytest.raises(UsageError, match="2 keys but 3 block ids"):
        local.put(["a", "b"], pages[:3])
    with pytest.raises(TypeError, match=r"pages\[block_ids\]"):
        local.put(list("abcd"), pages)
    local.put(["a"], [b"short"])
    assert local.get_into(["a"], pages[:1]) == [Status.SIZE_MISMATCH]


def test_pages_keep_their_memory_and_notice_when_it_moves(local):
    tensor = torch.full((2, 1 << 18), 7, dtype=torch.uint8)
    pages, storage = Pages([tensor]), tensor.untyped_storage()
    twin = copy.deepcopy(pages)
    del tensor
    gc.collect()
    assert local.put(["a"], pages[:1]).ok
    blocks = pages[:1]
    storage.resize_(0)
    with pytest.raises(UsageError, match="moved or been freed"):
        local.get_into(["a"], blocks)
    assert local.put(["b"], twin[:1]).ok
    assert local.get(["a", "b"]) == [b"\7" * (1 << 18)] * 2


def test_a_tensor_that_was_given_other_memory_is_refused(local):
    tensor = torch.zeros(4, 64)
    pages = Pages([tensor])
    tensor.data = torch.ones(4, 64)
    with pytest.raises(UsageError, match="moved or been freed"):
        local.put(["a"], pages[[0]])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint4])
def test_a_strided_tensor_is_stored_bit_for_bit_with_pages_or_without(local, dtype):
    tensor = torch.tensor([[[2, 0], [255, 1]]], dtype=torch.uint8).transpose(1, 2).view(dtype)
    assert local.put(["plain"], [tensor]).ok
    assert local.put(["paged"], Pages([tensor])[[0]]).ok
    assert local.get(["plain", "paged"]) == [bytes([2, 255, 0, 1])] * 2
