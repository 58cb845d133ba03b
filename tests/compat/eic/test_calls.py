import ctypes
import gc
import mmap
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from compat.eic.calls import (
    FAILED,
    MISSING,
    PARTIAL,
    SUCCESS,
    io_buffers,
    mdel,
    mexist,
    mget,
    mget_allocating,
    mset,
    vector,
)

import eic
import tensorway
from support import eventually


def test_values_come_back_exactly(client):
    make = random.Random(0).randbytes
    values = {"/models/org/m-7b@sglang_0.k": make(73728), "模型": make(1), "empty": b"", "big": make(5 << 20)}
    assert mset(client, values) == (SUCCESS, [SUCCESS] * 4)
    expected = (SUCCESS, [SUCCESS] * 4, list(values.values()))
    assert mget(client, {key: len(value) for key, value in values.items()}) == expected
    assert mget_allocating(client, values) == expected


def test_mset_overwrites(client):
    mset(client, {"k": b"a longer, older value"})
    mset(client, {"k": b"new"})
    assert mget(client, {"k": 3}) == (SUCCESS, [SUCCESS], [b"new"])


def test_mget_hands_back_the_callers_buffers(client):
    array = bytearray(1)
    buffers = io_buffers([array])
    assert client.mget(vector(["k"]), eic.GetOption(), buffers)[1] is buffers


def test_mget_without_buffers_tells_an_empty_value_from_a_miss(client):
    mset(client, {"empty": b"", "binary": b"\xff\x00\xa5"})
    status, values, outcome = client.mget(vector(["empty", "gone", "binary"]), eic.GetOption(), None)
    assert (status, outcome.status_codes) == (PARTIAL, [SUCCESS, MISSING, SUCCESS])
    assert (values[2].encode(), len(values[2])) == (b"\xff\x00\xa5", 3)


def test_an_empty_tensor_is_a_value_though_its_address_is_null(client):
    buffers = eic.IOBuffers()
    buffers.append(torch.empty(0).data_ptr(), 0, False)
    assert client.mset(vector(["k"]), buffers, eic.SetOption())[0] == SUCCESS
    assert client.mget(vector(["k"]), eic.GetOption(), buffers)[0] == SUCCESS


def test_addresses_and_sizes_may_be_numpy_integers(client):
    array = np.arange(4, dtype=np.uint8)
    buffers = eic.IOBuffers()
    buffers.append(np.uint64(array.ctypes.data), np.int64(4), False)
    assert client.mset(vector(["k"]), buffers, eic.SetOption())[0] == SUCCESS
    assert mget_allocating(client, ["k"])[2] == [b"\0\1\2\3"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_memory_is_told_by_its_address(client):
    source = torch.arange(1 << 20, device="cuda")
    target = torch.zeros_like(source)
    given, taken = eic.IOBuffers(), eic.IOBuffers()
    given.append(source.data_ptr(), source.nbytes, False)
    taken.append(target.data_ptr(), target.nbytes, False)
    assert client.mset(vector(["k"]), given, eic.SetOption())[0] == SUCCESS
    assert client.mget(vector(["k"]), eic.GetOption(), taken)[0] == SUCCESS
    assert torch.equal(source, target)


def test_mdel_succeeds_and_says_which_keys_were_there(client):
    mset(client, {"a": b"1", "b": b"2"})
    assert mdel(client, ["a", "never"]) == (SUCCESS, [SUCCESS, MISSING])
    assert mexist(client, ["a", "b"]) == (SUCCESS, [MISSING, SUCCESS])


def test_mexist_answers_2048_keys_in_order(client):
    names = [f"key-{number}" for number in range(2048)]
    mset(client, dict.fromkeys(names[::2], b"v"))
    assert mexist(client, names) == (SUCCESS, [SUCCESS, MISSING] * 1024)


def test_empty_batches_succeed(client):
    assert mset(client, {}) == mexist(client, []) == mdel(client, []) == (SUCCESS, [])
    assert mget(client, {}) == mget_allocating(client, []) == (SUCCESS, [], [])


def test_only_a_positive_ttl_expires(client):
    lasting = {"minus one": -1, "zero": 0, "unset": None, "an hour": 3600}
    for name, ttl in lasting.items():
        assert mset(client, {name: b"v"}, ttl_second=ttl)[0] == SUCCESS
    assert mset(client, {"default": b"v"})[0] == SUCCESS
    assert mset(client, {"brief": b"v"}, ttl_second=1)[0] == SUCCESS
    eventually(lambda: mexist(client, ["brief"]) == (SUCCESS, [MISSING]))
    assert mexist(client, [*lasting, "default"]) == (SUCCESS, [SUCCESS] * 5)


def test_no_two_pairs_of_instance_and_namespace_share_keys(new_client):
    pairs = [
        ("", ""),
        ("a", ""),
        ("", "a"),
        ("a", "b/c"),
        ("a/b", "c"),
        ("a%2Fb", "c"),
        ("a/", ""),
        ("a", "/"),
    ]
    clients = {pair: new_client(instance_id=pair[0]) for pair in pairs}
    for pair, client in clients.items():
        assert mset(client, {"k": repr(pair).encode()}, ns=pair[1])[0] == SUCCESS
    for pair, client in clients.items():
        assert mget_allocating(client, ["k"], ns=pair[1])[2] == [repr(pair).encode()]


@pytest.mark.parametrize(("from_yaml", "text"), [(None, ""), (42, "42"), (0, "0")])
def test_names_that_yaml_left_unset_or_numeric_mean_their_text(new_client, from_yaml, text):
    mset(new_client(instance_id=from_yaml), {"k": b"v"}, ns=from_yaml)
    assert mget_allocating(new_client(instance_id=text), ["k"], ns=text)[2] == [b"v"]


def test_the_native_client_reads_what_eic_stored(node, new_client):
    mset(new_client(instance_id="prod"), {"k": b"v"}, ns="team")
    with tensorway.connect(node.address, namespace="eic/prod/team") as cache:
        assert cache.get(["k"]) == [b"v"]


@pytest.mark.parametrize(
    ("values", "fields", "cause"),
    [
        ({"k": b"v", "x" * 4097: b"v"}, {}, "4097"),
        ({"k": b"v", "l": b"v"}, {"ns": "n" * 1025}, "namespace"),
        ({"k": b"v", "l": b"v"}, {"ttl_second": -5}, "ttl_second is -5"),
    ],
)
def test_a_value_that_cannot_work_fails_the_call_and_logs_why(client, logged, values, fields, cause):
    assert mset(client, values, **fields) == (FAILED, [FAILED] * 2)
    assert cause in logged().partition("mset failed: ")[2]
    assert mexist(client, ["k"]) == (SUCCESS, [MISSING])


@pytest.mark.parametrize("ranges", [[], [(0, 8)], [(4096, -1)]], ids=["too few", "null", "negative size"])
def test_buffers_that_cannot_work_fail_the_call(client, logged, ranges):
    buffers = eic.IOBuffers()
    for address, nbytes in ranges:
        buffers.append(address, nbytes, False)
    assert client.mset(vector(["k"]), buffers, eic.SetOption())[1].status_codes == [FAILED]
    assert client.mget(vector(["k"]), eic.GetOption(), buffers)[2].status_codes == [FAILED]
    assert "mset failed" in logged()
    assert "mget failed" in logged()


def test_wrong_types_and_misspelt_fields_raise(new_client):
    client = new_client()
    with pytest.raises(TypeError):
        client.mexist("a bare key", eic.ExistOption())
    with pytest.raises(TypeError, match="ttl_second is the string '60'"):
        mset(client, {"k": b"v"}, ttl_second="60")
    with pytest.raises(TypeError, match=r"ns is 1\.5"):
        mexist(client, ["k"], ns=1.5)
    with pytest.raises(AttributeError):
        eic.GetOption().namespace = "team"


def test_codes_print_their_names():
    assert f"{PARTIAL} {FAILED!s} {SUCCESS:d}" == "StatusCode.PARTIAL_FAILED StatusCode.FAILED 0"


def test_a_managed_buffer_carries_values_and_outlives_its_client(new_client):
    first, second = new_client(), new_client()
    address = first.allocate_managed_buffer(5)
    del first
    gc.collect()
    assert address % mmap.PAGESIZE == 0
    assert ctypes.string_at(address, 5) == bytes(5)
    buffers = eic.IOBuffers()
    buffers.append(address, 5, True)
    mset(second, {"k": b"hello"})
    assert second.mget(vector(["k"]), eic.GetOption(), buffers)[0] == SUCCESS
    assert ctypes.string_at(address, 5) == b"hello"
    second.free_managed_buffer(address, 5)


def test_a_managed_buffer_is_freed_once(caplog):
    client = eic.Client()
    address = client.allocate_managed_buffer(1 << 20)
    client.free_managed_buffer(address, 1 << 20)
    assert not caplog.records
    client.free_managed_buffer(address, 1 << 20)
    assert f"{address:#x} is not a managed buffer, or is free already" in caplog.text


@pytest.mark.parametrize("size", [0, -1, 1 << 62, 1 << 70])
def test_a_managed_buffer_that_cannot_be_had_is_address_zero(caplog, size):
    assert eic.Client().allocate_managed_buffer(size) == 0
    assert str(size) in caplog.text


def test_threads_share_a_client_without_mixing_namespaces(client):
    def work(name):
        for number in range(50):
            value = f"{name}-{number}".encode()
            assert mset(client, {"k": value}, ns=name)[0] == SUCCESS
            assert mget(client, {"k": len(value)}, ns=name)[2] == [value]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))


def test_a_forked_child_uses_and_drops_the_client_without_harm_to_its_parent(node):
    program = """
import os, sys, eic
client = eic.Client()
assert client.init("test", sys.argv[1], eic.InitOption()) == 0
assert "torch" not in sys.modules
if os.fork() == 0:
    buffers = eic.IOBuffers()
    buffers.append(client.allocate_managed_buffer(3), 3, False)
    status, _ = client.mset(["k"], buffers, eic.SetOption())
    del client
    os._exit(status)
assert os.wait()[1] == 0
print(client.mget(["k"], eic.GetOption(), None)[1][0].encode().hex())
"""
    done = subprocess.run([sys.executable, "-c", program, node.address], capture_output=True, text=True)
    assert done.stdout == "000000\n", done.stderr
