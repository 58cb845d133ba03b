"""TensorwayStorage, made by SGLang's own factory, between SGLang's own host pools."""

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo, PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang_pools import PAGE, after_copy, contents, host_pool, mamba_pool, slots, storage_config

import tensorway
from support import Node, eventually
from tensorway import TensorwayError, UsageError

DYNAMIC = {"backend_name": "tensorway", "module_path": "tensorway.engines.sglang", "class_name": "TensorwayStorage"}
KEYS = [f"{number:064x}" for number in range(4)]
SOURCES, TARGETS = [5, 1, 8, 2], [0, 7, 3, 9]
POOLS = [("mha", "page_head")] + [
    (kind, layout) for kind in ("mha", "mla") for layout in ("layer_first", "page_first", "page_first_direct")
]


@pytest.fixture
def attach(node):
    """Does what SGLang's cache controller does."""
    backends = []

    def attach(pool, *, sidecars=(), options=(), **config):
        extra = {
            **DYNAMIC,
            "interface_v1": 1,
            "address": node.address,
            "timeout": 20,
            "model_id": "v1",
            **dict(options),
        }
        backend = StorageBackendFactory.create_backend("dynamic", storage_config(extra_config=extra, **config), pool)
        backends.append(backend)
        backend.register_mem_pool_host(pool)
        for name, each in {PoolName.KV: pool, **dict(sidecars)}.items():
            backend.register_mem_host_pool_v2(each, name)
        backend.on_host_pools_registered()
        return backend

    yield attach
    for backend in backends:
        backend.close()


def store(backend, count=4):
    return backend.batch_set_v1(KEYS[:count], slots(backend.mem_pool_host, SOURCES[:count]))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize(("kind", "layout"), POOLS)
def test_pages_come_back_exact_with_no_copy_in_between(attach, kind, layout, transport):
    source, target = host_pool(kind, layout, seed=1), host_pool(kind, layout, seed=2, pages=20)
    expected = after_copy(source, SOURCES[:3], target, TARGETS[:3])
    source.get_data_page = target.get_dummy_flat_data_page = None
    writer, reader = (
        attach(pool, options={"transport": transport}, is_mla_model=kind == "mla") for pool in (source, target)
    )
    assert reader.batch_exists(KEYS) == 0
    assert store(writer, 3) == [True] * 3
    assert reader.batch_exists(KEYS) == 3
    assert reader.batch_get_v1(KEYS, slots(target, TARGETS)) == [True, True, True, False]
    assert contents(target) == expected


@pytest.mark.parametrize(("kind", "layout"), POOLS)
def test_pages_come_back_exact_through_the_older_calls(attach, kind, layout):
    source, target = host_pool(kind, layout, seed=1), host_pool(kind, layout, seed=2)
    expected = after_copy(source, SOURCES, target, TARGETS)
    writer, reader = (attach(pool, options={"interface_v1": 0}) for pool in (source, target))
    assert reader.get(KEYS[0], target.get_dummy_flat_data_page()) is None
    assert writer.set(KEYS[0], source.get_data_page(SOURCES[0] * PAGE))
    assert [reader.exists(key) for key in KEYS[:2]] == [True, False]
    assert writer.batch_set(KEYS, [source.get_data_page(page * PAGE) for page in SOURCES])
    pages = reader.batch_get(KEYS, [target.get_dummy_flat_data_page() for _ in KEYS])
    for page, data in zip(TARGETS, pages, strict=True):
        target.set_from_flat_data_page(page * PAGE, data)
    assert contents(target) == expected
    assert attach(target).batch_exists(KEYS) == 0


@pytest.mark.parametrize("side_state", [False, True])
def test_a_hybrid_models_hit_ends_where_every_pool_can_resume(attach, side_state):
    def pools(seed):
        return {
            PoolName.MAMBA: mamba_pool(seed=seed, side_state=side_state),
            PoolName.INDEXER: host_pool("mla", seed=seed),
        }

    def transfers(pools, states, pages):
        mamba, indexer = pools.values()
        return [
            PoolTransfer(PoolName.MAMBA, slots(mamba, states), keys=[KEYS[0], KEYS[2]][: len(states)]),
            PoolTransfer(PoolName.INDEXER, slots(indexer, pages), keys=KEYS[: len(pages)]),
        ]

    sources, targets = pools(1), pools(2)
    writer, reader = attach(host_pool(), sidecars=sources), attach(host_pool(), sidecars=targets)
    wanted = [
        PoolTransfer(PoolName.MAMBA, keys=KEYS[-1:], hit_policy=PoolHitPolicy.TRAILING_PAGES),
        PoolTransfer(PoolName.INDEXER),
    ]
    store(writer)
    assert reader.batch_exists_v2(KEYS, wanted).kv_hit_pages == 0
    writer.batch_set_v2(transfers(sources, [4, 6], SOURCES[:2]))
    hit = reader.batch_exists_v2(KEYS, wanted)
    assert (hit.kv_hit_pages, hit.extra_pool_hit_pages) == (1, {"kv": 4, "mamba": 3, "indexer": 2})
    assert writer.batch_set_v2(transfers(sources, [4, 6], SOURCES)) == {"mamba": [True] * 2, "indexer": [True] * 4}
    hit = reader.batch_exists_v2(KEYS, wanted)
    assert (hit.kv_hit_pages, hit.restorable_prefix_pages) == (3, [1, 3])

    moves = {PoolName.MAMBA: ([4, 6], [2, 1]), PoolName.INDEXER: (SOURCES, TARGETS)}
    expected = [after_copy(sources[name], old, targets[name], new) for name, (old, new) in moves.items()]
    assert reader.batch_get_v2(transfers(targets, [2, 1], TARGETS)) == {"mamba": [True] * 2, "indexer": [True] * 4}
    assert [contents(pool) for pool in targets.values()] == expected


def test_a_pool_that_holds_no_bytes_still_marks_its_pages(attach):
    backend = attach(LogicalHostPool(64, PAGE))
    assert store(backend, 2) == [True, True]
    assert backend.batch_exists(KEYS) == 2
    assert backend.batch_get_v1(KEYS[:3], slots(backend.mem_pool_host, TARGETS[:3])) == [True, True, False]


def test_stored_pages_are_not_sent_again_and_clear_removes_only_sglangs(attach, node):
    backend = attach(host_pool())
    with tensorway.connect(node.address) as cache:
        cache.put(["other"], [b"value"])
        store(backend, 3)
        before = cache.stats()["puts"]
        info = HiCacheStorageExtraInfo(prefix_keys=KEYS[:2])
        assert backend.batch_set_v1(KEYS[2:], slots(backend.mem_pool_host, SOURCES[2:]), info) == [True, True]
        assert cache.stats()["puts"] == before + 1
    backend.clear()
    assert node.listing() == ["other"]


def test_nothing_that_changes_a_pages_bytes_gets_a_hit(attach):
    store(attach(host_pool(), tp_size=2))
    assert attach(host_pool(), tp_size=2, dp_rank=1).batch_exists(KEYS) == 4
    others = [
        attach(host_pool(dtype=torch.float16), tp_size=2),
        attach(host_pool(layout="page_first_direct"), tp_size=2),
        attach(host_pool("mla"), tp_size=2),
        attach(host_pool(), tp_size=2, options={"salt": "other"}),
        attach(host_pool(), tp_size=2, options={"model_id": "other"}),
        attach(host_pool(), tp_size=2, model_name="org/other"),
        attach(host_pool(), tp_size=2, tp_rank=1),
        attach(host_pool(), tp_size=2, pp_size=2, pp_rank=1),
        attach(host_pool(), tp_size=2, attn_cp_size=2, attn_cp_rank=1),
        attach(host_pool(), tp_size=4),
    ]
    assert [backend.batch_exists(KEYS) for backend in others] == [0] * len(others)


def test_ranks_share_latent_pages_but_not_the_state_beside_them(attach):
    def rank(number):
        sidecars = {PoolName.MAMBA: mamba_pool(), PoolName.DRAFT: host_pool(), PoolName.INDEXER: host_pool("mla")}
        backend = attach(host_pool("mla"), sidecars=sidecars, is_mla_model=True, tp_size=2, tp_rank=number)
        return backend, [PoolTransfer(name, slots(pool, [1]), keys=KEYS[:1]) for name, pool in sidecars.items()]

    (writer, written), (reader, wanted) = rank(0), rank(1)
    store(writer)
    writer.batch_set_v2(written)
    assert reader.batch_exists(KEYS) == 4
    assert reader.batch_get_v2(wanted) == {"mamba": [False], "draft": [False], "indexer": [True]}


@pytest.mark.parametrize(("fault", "cure"), [(Node.kill, Node.start), (Node.pause, Node.resume)])
@pytest.mark.parametrize("at_start", [False, True])
def test_an_outage_gives_misses_and_one_warning_until_the_node_is_back(attach, node, warnings, fault, cure, at_start):
    pool = host_pool()
    store(attach(pool))
    if at_start:
        fault(node)
    backend = attach(pool, options={"transport": "tcp", "timeout": 2})
    if not at_start:
        fault(node)
    for _ in range(2):
        assert backend.batch_exists(KEYS) == backend.batch_exists_v2(KEYS).kv_hit_pages == 0
        assert backend.batch_get_v1(KEYS, slots(pool, TARGETS)) == store(backend) == [False] * 4
    assert len(warnings()) == 1
    cure(node)
    eventually(lambda: backend.batch_exists(KEYS) == 4)


def test_by_default_a_lost_node_costs_no_hits(attach, start_node):
    nodes = [start_node("32MiB") for _ in range(3)]
    backend = attach(host_pool(), options={"address": ",".join(node.address for node in nodes)})
    store(backend)
    for node in nodes:
        node.kill()
        assert backend.batch_exists(KEYS) == 4
        node.start()
        eventually(backend._connection.is_up)


def test_what_cannot_work_is_refused_with_its_cause(attach):
    with pytest.raises(UsageError, match="Did you mean 'address'"):
        attach(host_pool(), options={"adress": "127.0.0.1:1"})
    with pytest.raises(TensorwayError, match=r"holds no model.*model_id"):
        attach(host_pool(), options={"model_id": None})
    with pytest.raises(TensorwayError, match="key-scheme"):
        attach(host_pool(), unified_suffixes=["a"])
    with pytest.raises(TensorwayError, match="sharding"):
        attach(host_pool(), kv_sharded_store=True)


def test_pages_without_their_slots_fail_and_raise_nothing(attach, warnings):
    backend = attach(host_pool())
    store(backend)
    assert backend.batch_get_v1(KEYS, torch.arange(8)) == backend.batch_set_v1(KEYS, None) == [False] * 4
    assert backend.batch_get_v2([PoolTransfer(PoolName.KV)]) == {"kv": []}
    assert len(warnings()) == 1
