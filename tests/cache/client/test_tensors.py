import json
import random

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorway
from support import eventually
from tensorway import UsageError

NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 bfloat16 complex64"
NAMES += " float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"


@pytest.fixture
def local(node):
    with tensorway.connect(node.address, timeout=20) as cache:
        yield cache


def noise(dtype, *shape):
    count = int(np.prod(shape)) * dtype.itemsize
    return torch.randint(2 if dtype is torch.bool else 256, (count,), dtype=torch.uint8).view(dtype).view(shape)


def described(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().contiguous().view(torch.uint8).tolist()


def file_of(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_tensors_keep_their_dtype_shape_and_bits(cache):
    tensors = [noise(getattr(torch, name), 3, 5) for name in NAMES.split()]
    tensors += [
        torch.tensor(-0.0),
        torch.zeros(0, 4),
        noise(torch.int16, 4, 6).T[::2],
        torch.ones(2, requires_grad=True),
    ]
    keys = [f"tensor{number}" for number in range(len(tensors))]
    assert cache.put_tensors(keys, tensors).ok
    *found, missing = cache.get_tensors([*keys, "absent"])
    assert (list(map(described, found)), missing) == (list(map(described, tensors)), None)


def test_each_value_is_the_file_that_safetensors_writes_and_reads(local, tmp_path):
    for name in NAMES.split():
        tensor = noise(getattr(torch, name), 3, 5)
        local.put_tensors(["ours"], [tensor])
        (tmp_path / name).write_bytes(*local.get(["ours"]))
        assert described(safetensors.torch.load_file(tmp_path / name)["tensor"]) == described(tensor)
        local.put(["theirs"], [safetensors.torch.save({"any name": tensor}, metadata={"made by": "another"})])
        assert described(*local.get_tensors(["theirs"])) == described(tensor)


def test_a_tensor_is_the_callers_own_on_the_device_it_asks_for(local):
    local.put_tensors(["k"], [torch.ones(4)], ttl=3600)
    one, other = local.get_tensors(["k", "k"])
    one += 1
    assert (one.sum(), other.sum(), local.get_tensors(["k"], device="meta")[0].device.type) == (8, 4, "meta")
    with pytest.raises(UsageError, match="cannot use the device 'gpu'"):
        local.get_tensors(["absent"], device="gpu")
    local.put_tensors(["k"], [one], ttl=0.01)
    eventually(lambda: local.get_tensors(["k"]) == [None])


def test_what_is_not_a_tensor_is_not_stored(local):
    for wrong, cause in [
        ([torch.ones(1), np.ones(1)], "not ndarray"),
        ([torch.ones(1), b"bytes"], "not bytes"),
        ([torch.ones(1), torch.ones(1, dtype=torch.complex128)], "complex128"),
        ([torch.ones(1), torch.ones(1).to_sparse()], "sparse"),
        (torch.ones(2, 3), "For a single one"),
        ({"a": torch.ones(1), "b": torch.ones(1)}, "paired by position"),
    ]:
        with pytest.raises(TypeError, match=cause):
            local.put_tensors(["a", "b"], wrong)
    assert local.stats()["keys"] == 0


def test_a_value_that_is_not_a_tensor_is_named(local):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    for wrong in [
        b"",
        b"plain bytes",
        bytes(100),
        file_of({}),
        file_of({"a": entry, "b": entry}, bytes(8)),
        file_of({"a": entry}, bytes(9)),
        file_of({"a": entry | {"dtype": "F128"}}, bytes(8)),
        file_of({"a": entry | {"shape": [-1, -2]}}, bytes(8)),
        file_of({"a": {"dtype": "F32", "shape": [0, 1 << 61, 1 << 61], "data_offsets": [0, 0]}}),
        file_of({"a": "text"}),
    ]:
        local.put(["k"], [wrong])
        with pytest.raises(UsageError, match="The value of 'k' is not a tensor"):
            local.get_tensors(["k"])


def test_a_damaged_header_gives_a_tensor_of_its_size_or_the_error(local):
    chance = random.Random(0)
    local.put_tensors(["k"], [torch.ones(2, 3)])
    [good] = local.get(["k"])
    for _ in range(500):
        file = bytearray(good)
        file[chance.randrange(len(file) - 24)] = chance.choice(b'0123456789-"{}[],\xff\0')
        local.put(["k"], [file])
        try:
            size = local.get_tensors(["k"])[0].nbytes
        except UsageError:
            continue
        assert size == 24
