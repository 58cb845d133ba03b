"""What the published callers rely on without checking it."""

import time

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
from support import eventually, listed

SHORT_TIMEOUT = "--eic_client_rpc_timeout_in_ms=500"
LONG_TIMEOUT = "--eic_client_rpc_timeout_in_ms=20000"


def test_mexist_succeeds_overall_when_keys_are_missing(client):
    mset(client, {"a": b"1", "c": b"3"})
    assert mexist(client, ["a", "b", "c"]) == (SUCCESS, [SUCCESS, MISSING, SUCCESS])
    assert mexist(client, ["b"]) == (SUCCESS, [MISSING])


def test_mget_is_partial_when_any_key_is_missing_and_still_fills_the_hits(client):
    mset(client, {"a": b"first", "c": b"third"})
    status, codes, arrays = mget(client, {"a": 5, "b": 5, "c": 5})
    assert (status, codes) == (PARTIAL, [SUCCESS, MISSING, SUCCESS])
    assert (arrays[0], arrays[2]) == (b"first", b"third")
    assert mget(client, {"b": 5})[:2] == (PARTIAL, [MISSING])


def test_mset_succeeds_only_when_every_key_was_stored(start_node, init_option, transport_flag, logged):
    client = eic.Client()
    assert client.init("test", start_node(memory="8MiB").address, init_option(transport_flag)) == 0
    huge = bytes(9 << 20)
    assert mset(client, {"small": b"fits", "huge": huge}) == (PARTIAL, [SUCCESS, FAILED])
    assert mset(client, {"huge": huge}) == (FAILED, [FAILED])
    assert mget_allocating(client, ["small", "huge"]) == (PARTIAL, [SUCCESS, MISSING], [b"fits", b""])
    assert "1 of 2 keys, first 'huge': the node has no room" in logged()


def test_a_dead_node_gives_one_code_per_key_and_no_exception(node, client, logged):
    values = {"a": b"1", "b": b"2", "c": b"3"}
    mset(client, values)
    node.kill()
    total_failure = (FAILED, [FAILED] * 3)
    assert mexist(client, values) == total_failure
    assert mset(client, values) == total_failure
    assert mget(client, dict.fromkeys(values, 1))[:2] == total_failure
    assert mget_allocating(client, values) == (*total_failure, [b""] * 3)
    assert mdel(client, values) == total_failure
    assert "mset failed: 3 of 3 keys, first 'a': the node is unavailable" in logged()


def test_a_dead_member_fails_only_its_own_keys_with_buffers_or_without(start_node, init_option, logged):
    nodes, client = [start_node(), start_node()], eic.Client()
    assert client.init("test", listed(nodes), init_option(LONG_TIMEOUT)) == 0
    values = {f"key{number}": b"%03d" % number for number in range(128)}
    assert mset(client, dict(list(values.items())[::2]))[0] == SUCCESS
    nodes[0].kill()

    status, codes, found = mget_allocating(client, values)

    assert (status, set(codes)) == (PARTIAL, {SUCCESS, MISSING, FAILED})
    assert found == [value if code == SUCCESS else b"" for value, code in zip(values.values(), codes, strict=True)]
    assert f"mget failed: {codes.count(FAILED)} of 128 keys" in logged()
    assert mget(client, dict.fromkeys(values, 3))[:2] == (status, codes)


def test_a_value_over_the_quota_is_not_blamed_on_the_memory_alone(start_node, init_option, logged):
    client = eic.Client()
    assert client.init("test", start_node("--quota", "eic/test/=4MiB").address, init_option(LONG_TIMEOUT)) == 0
    assert mset(client, {"huge": bytes(5 << 20)}) == (FAILED, [FAILED])
    assert "--quota" in logged()


def test_host_memory_registered_as_cuda_is_used_as_host_memory(client):
    pool = torch.zeros(2, 4096, dtype=torch.bfloat16)
    pool[0] = torch.arange(4096)
    whole, source, target = eic.IOBuffers(), eic.IOBuffers(), eic.IOBuffers()
    whole.append(pool.data_ptr(), pool.nbytes, True)
    source.append(pool[0].data_ptr(), pool[0].nbytes, True)
    target.append(pool[1].data_ptr(), pool[1].nbytes, True)
    info = eic.MemoryInfo()
    info.type = eic.MemoryType.MEMORY_CUDA
    info.cuda_id = 0

    assert client.register_memory(whole, info)
    assert client.mset(vector(["page"]), source, eic.SetOption())[0] == SUCCESS
    assert client.mget(vector(["page"]), eic.GetOption(), target)[0] == SUCCESS
    assert torch.equal(pool[1], torch.arange(4096).to(torch.bfloat16))


@pytest.mark.parametrize("lookup", [mexist, mdel])
def test_a_lookup_without_ns_searches_no_other_namespace_and_warns_once(new_client, logged, lookup):
    client = new_client()
    mset(client, {"k": b"v"}, ns="team")
    assert [lookup(client, ["k"]) for _ in range(3)] == [(SUCCESS, [MISSING])] * 3
    assert mexist(client, ["k"], ns="team") == (SUCCESS, [SUCCESS])
    assert logged().count("--tensorway_namespace=team") == 1


def test_the_default_namespace_serves_calls_without_ns(new_client, logged):
    client = new_client("--tensorway_namespace=team")
    mset(client, {"k": b"v"}, ns="team")
    assert mexist(client, ["k"]) == (SUCCESS, [SUCCESS])
    assert mexist(client, ["k"], ns="other") == (SUCCESS, [MISSING])
    assert client.mdel(vector(["k"]))[1].status_codes == [SUCCESS]
    assert mexist(client, ["k"], ns="team") == (SUCCESS, [MISSING])
    assert "WARNING" not in logged()


def test_a_warm_up_without_ns_is_not_taken_for_a_mix(new_client, logged):
    client = new_client()
    mexist(client, ["warm"])
    mset(client, {"k": b"v"}, ns="team")
    assert mexist(client, ["k"], ns="team") == (SUCCESS, [SUCCESS])
    assert "WARNING" not in logged()


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_a_warm_up_against_a_lost_node_does_not_wait_once_per_call(node, new_client, logged, fault):
    client = new_client(SHORT_TIMEOUT, "--tensorway_transport=tcp")
    getattr(node, fault)()
    # One timeout for each call would take 17 minutes.
    deadline = time.monotonic() + 60
    for number in range(2048):
        assert mexist(client, [f"warm-{number}"]) == (FAILED, [FAILED])
        assert time.monotonic() < deadline
    assert 1 <= logged().count("mexist failed") <= 7

    node.start() if fault == "kill" else node.resume()
    eventually(lambda: mexist(client, ["warm-0"]) == (SUCCESS, [MISSING]))


@pytest.mark.parametrize("size", [0, 99, 101])
def test_a_size_mismatch_fails_that_key_and_never_overruns(client, logged, size):
    mset(client, {"odd": b"o" * 100, "even": b"e" * 8})
    arena, even = bytearray(b"." * 400), bytearray(8)
    buffers = io_buffers([memoryview(arena)[100 : 100 + size], even])

    status, _, outcome = client.mget(vector(["odd", "even"]), eic.GetOption(), buffers)

    assert (status, outcome.status_codes) == (PARTIAL, [FAILED, SUCCESS])
    assert even == b"e" * 8
    assert arena[:100] + arena[100 + size :] == b"." * (400 - size)
    assert "first 'odd': the stored value has 100 bytes" in logged()
