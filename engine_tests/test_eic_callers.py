"""The published callers of `eic`, as installed, against a real node."""

import asyncio
import ctypes
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml

from support import value


@pytest.fixture(params=["", "team"], ids=["no namespace", "a namespace"])
def config_file(request, node, tmp_path):
    (tmp_path / "flags").write_text(f"--eic_client_rpc_timeout_in_ms=20000\n--tensorway_namespace={request.param}\n")
    config = {
        "remote_url": f"eic://{node.address}",
        "eic_instance_id": "prod",
        "eic_log_dir": str(tmp_path / "logs"),
        "eic_log_level": 2,
        "eic_trans_type": 3,
        "eic_flag_file": str(tmp_path / "flags"),
        "eic_namespace": request.param,
        "eic_kv_ns": request.param,
    }
    (tmp_path / "eic.yaml").write_text(yaml.safe_dump(config))
    return str(tmp_path / "eic.yaml")


@pytest.mark.parametrize("kind", ["mha", "mla"])
def test_sglang(config_file, node, monkeypatch, kind):
    from sglang.srt.mem_cache.storage import StorageBackendFactory
    from sglang_pools import after_copy, contents, host_pool, slots, storage_config

    monkeypatch.setenv("REMOTE_EIC_YAML", config_file)
    source, target = host_pool(kind, seed=1), host_pool(kind, seed=2)
    expected = after_copy(source, [5, 1], target, [0, 7])
    config = storage_config(is_mla_model=kind == "mla")
    writer, reader = (StorageBackendFactory.create_backend("eic", config, pool) for pool in (source, target))
    writer.register_mem_pool_host(source)
    reader.register_mem_pool_host(target)

    assert reader.batch_exists(["a", "b", "c"]) == 0
    assert all(writer.batch_set_v1(["a", "b"], slots(source, [5, 1])))
    assert len(node.listing()) == (4 if kind == "mha" else 2)
    assert reader.batch_exists(["a", "b", "c"]) == 2
    assert reader.batch_get_v1(["a", "b", "c"], slots(target, [0, 7, 3])) == [True, True, False]
    assert contents(target) == expected


@pytest.fixture(scope="module")
def cuda_runtime(tmp_path_factory):
    """LMCache's connector loads libcudart.so and looks up one function, which it never calls."""
    library = tmp_path_factory.mktemp("cuda") / "libcudart.so"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcudart.so", "-o", library, "-xc", "-"]
    subprocess.run(command, input="int cudaMemcpy(void) { __builtin_trap(); }", text=True, check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture
def on_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def call(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(60)

    call.loop = loop
    yield call
    loop.call_soon_threadsafe(loop.stop)
    thread.join(60)


def test_lmcache(config_file, node, monkeypatch, cuda_runtime, on_loop):
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.metadata import LMCacheMetadata
    from lmcache.inprocess.v1.storage_backend.connector.eic_connector import EICConnector
    from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
    from lmcache.utils import CacheEngineKey

    monkeypatch.setenv("LMCACHE_CONFIG_FILE", config_file)
    config = LMCacheEngineConfig.from_defaults(chunk_size=16, max_local_cpu_size=0.01)
    metadata = LMCacheMetadata("org/model", 1, 1, 0, 0, torch.bfloat16, (3, 2, 16, 2, 8), chunk_size=16)
    memory = LocalCPUBackend(config, metadata)
    writer, reader = (EICConnector(f"eic://{node.address}/", on_loop.loop, memory) for _ in range(2))
    keys = [CacheEngineKey("org/model", 1, 0, number, torch.bfloat16) for number in range(4)]
    chunks = [memory.allocate(torch.Size([2, 3, 16, 16]), torch.bfloat16) for _ in range(3)]
    expected = [value(number, chunk.get_size()) for number, chunk in enumerate(chunks)]
    for chunk, data in zip(chunks, expected, strict=True):
        chunk.byte_array.cast("B")[:] = data

    assert not on_loop(reader.exists(keys[0]))
    on_loop(writer.put(keys[0], chunks[0]))
    on_loop(writer.batched_put(keys[1:3], chunks[1:]))
    assert on_loop(reader.exists(keys[0]))
    assert on_loop(reader.batched_async_contains("lookup", keys)) == 3
    *loaded, absent = on_loop(reader.batched_get(keys))
    assert [bytes(chunk.byte_array) for chunk in loaded] == expected
    assert absent is None
    # The connector's own `close` waits on its own loop for ever.
    for connector in (writer, reader):
        connector.pq_executor.shutdown()
    for chunk in chunks + loaded:
        chunk.ref_count_down()
    memory.close()


def test_aibrix(config_file, monkeypatch, on_loop):
    from aibrix_kvcache.l2.connectors import Connector, ConnectorConfig
    from aibrix_kvcache.memory import TensorPoolAllocator

    monkeypatch.setenv("AIBRIX_KV_CACHE_OL_EIC_CONFIG_FILE", config_file)
    allocator = TensorPoolAllocator.create(capacity_nbytes=1 << 20)
    regions = allocator.alloc([4096] * 6).get()
    expected = [value(number, region.length) for number, region in enumerate(regions[:3])]
    for region, data in zip(regions, expected, strict=False):
        ctypes.memmove(region.data_ptr(), data, len(data))
    keys = [b"a", b"b", b"c"]

    with ThreadPoolExecutor(2) as executor:
        writer, reader = (Connector.create(ConnectorConfig("EIC", "model", "0", executor)) for _ in range(2))
        for connector in (writer, reader):
            assert connector.open().is_ok()
            assert connector.register_slabs(allocator.slabs).is_ok()
        assert not on_loop(reader.exists(keys[0])).is_ok()
        assert on_loop(writer.put(keys[0], regions[0])).is_ok()
        assert all(status.is_ok() for status in on_loop(writer.mput(keys[1:], regions[1:3])))
        assert all(on_loop(reader.exists(key)).is_ok() for key in keys)
        assert all(status.is_ok() for status in on_loop(reader.mget(keys, regions[3:])))
        assert [ctypes.string_at(region.data_ptr(), region.length) for region in regions[3:]] == expected
        assert not on_loop(reader.get(b"absent", regions[3])).is_ok()
