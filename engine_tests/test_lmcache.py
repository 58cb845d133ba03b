"""TensorwayAdapter, made by LMCache's own loader, under LMCache's own storage manager."""

import contextlib
import json
import select

import pytest
import torch
from lmcache.v1.distributed.api import GroupedObjectKeys, MemoryLayoutDesc, ObjectKey, PrefetchTaskSpec
from lmcache.v1.distributed.config import parse_args
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.storage_manager import StorageManager, l1_owners_of

import tensorway
from support import Node, eventually, value
from tensorway import TensorwayError, UsageError

PLUGIN = {"type": "plugin", "module_path": "tensorway.engines.lmcache", "class_name": "TensorwayAdapter"}
LAYOUT = MemoryLayoutDesc([torch.Size([2, 3, 16, 64]), torch.Size([1, 2, 16, 8])], [torch.bfloat16, torch.uint8])
BYTES = 2 * 3 * 16 * 64 * 2 + 2 * 16 * 8


def keys(count=4, **changes):
    fields = {"model_name": "org/model", "kv_rank": 0} | changes
    return [ObjectKey(chunk_hash=value(number, 32), **fields) for number in range(count)]


@pytest.fixture
def config(node):
    def config(**options):
        adapter = PLUGIN | {"adapter_params": {"address": node.address, "timeout": 20, "model_id": "v1", **options}}
        flags = ["--l1-size-gb", "0.05", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        parsed = parse_args([*flags, "--l2-adapter", json.dumps(adapter)])
        # LMCache names its shared memory after the process, and here one process has several servers.
        parsed.l1_manager_config.memory_config.shm_name = ""
        return parsed

    return config


@pytest.fixture
def manager(config):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(StorageManager(config(**options))))


@pytest.fixture
def adapter(config):
    with contextlib.ExitStack() as stack:

        def make(**options):
            [plugin] = config(**options).l2_adapter_config.adapters
            return stack.enter_context(contextlib.closing(create_l2_adapter(plugin)))

        yield make


def reserve(manager, some):
    objects = manager.reserve_write(some, LAYOUT)
    for key in some:
        objects[key].byte_array.cast("B")[:] = value(key.chunk_hash, BYTES)
    return objects


def write(manager, some, node):
    manager.finish_write(some, l1_owners_of(reserve(manager, some)))
    eventually(lambda: len(node.listing()) >= len(some))


def prefetch(manager, some, layout=LAYOUT):
    rows = [GroupedObjectKeys(some, some[0].object_group_id, layout)]
    handle = manager.submit_prefetch_task(PrefetchTaskSpec(rows))
    return eventually(lambda: manager.query_prefetch_status(handle), 60)


def wait_for(descriptor):
    assert select.select([descriptor], [], [], 60)[0]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_what_one_server_stores_another_loads_exact(manager, node, transport):
    write(manager(transport=transport), keys(3), node)
    reader = manager(transport=transport)
    result = prefetch(reader, keys(4))
    assert result.l2_hit_cells[0].get_indices_list() == [0, 1, 2]
    with reader.read_prefetched_results(keys(3), result.l1_owners) as objects:
        assert [bytes(each.byte_array) for each in objects] == [value(key.chunk_hash, BYTES) for key in keys(3)]


def test_nothing_that_changes_an_objects_bytes_gets_a_hit(manager, node):
    write(manager(), keys(), node)
    reader = manager()
    changes = [{"model_name": "org/other"}, {"kv_rank": 1}, {"object_group_id": 1}, {"cache_salt": "tenant"}]
    results = [prefetch(reader, keys(**change)) for change in changes]
    results.append(prefetch(reader, keys(), MemoryLayoutDesc(LAYOUT.shapes, [torch.float16, torch.uint8])))
    shapes = [torch.Size([3, 2, 16, 64]), LAYOUT.shapes[1]]
    results.append(prefetch(reader, keys(), MemoryLayoutDesc(shapes, LAYOUT.dtypes)))
    results += [prefetch(manager(**{option: "other"}), keys()) for option in ("salt", "model_id")]
    assert [result.l2_hit_count for result in results] == [0] * 8
    assert prefetch(reader, keys()).l2_hit_count == 4


def test_each_task_signals_its_own_descriptor_and_answers_once(adapter, manager, node):
    made, objects = adapter(), list(reserve(manager(), keys()).values())
    store, lookup, load = made.get_store_event_fd(), made.get_lookup_and_lock_event_fd(), made.get_load_event_fd()
    assert len({store, lookup, load}) == 3

    tasks = [made.submit_store_task(keys()[1:end], objects[1:end]) for end in (3, 4)]
    wait_for(store)
    done = {}
    eventually(lambda: done.update(made.pop_completed_store_tasks()) or len(done) == 2)
    assert [done[task].bytes_transferred() for task in tasks] == [2 * BYTES, BYTES]
    assert select.select([lookup, load], [], [], 0)[0] == []

    made.delete(keys()[2:3])
    assert made.get_usage().total_bytes_used == 2 * BYTES
    task = made.submit_lookup_and_lock_task(keys(), {0: LAYOUT})
    wait_for(lookup)
    assert made.query_lookup_and_lock_result(task).get_indices_list() == [1, 3]
    assert made.query_lookup_and_lock_result(task) is None

    task = made.submit_load_task(keys(), objects)
    wait_for(load)
    assert made.query_load_result(task).get_indices_list() == [1, 3]
    assert made.query_load_result(task) is None


def test_a_locked_object_outlives_newer_ones(adapter, manager, node):
    write(manager(), keys(), node)
    made = adapter()
    made.submit_lookup_and_lock_task(keys()[1::2], {0: LAYOUT})
    wait_for(made.get_lookup_and_lock_event_fd())
    with tensorway.connect(node.address, timeout=20) as cache:
        for start in range(0, 1024, 64):
            assert cache.put([f"filler-{start + number}" for number in range(64)], [bytes(64 << 10)] * 64).ok
        task = made.submit_lookup_and_lock_task(keys(), {0: LAYOUT})
    assert eventually(lambda: made.query_lookup_and_lock_result(task)).get_indices_list() == [1, 3]


@pytest.mark.parametrize(("fault", "cure"), [(Node.kill, Node.start), (Node.pause, Node.resume)])
@pytest.mark.parametrize("at_start", [False, True])
def test_an_outage_gives_misses_and_one_warning_until_the_node_is_back(manager, node, warnings, fault, cure, at_start):
    write(manager(), keys(), node)
    if at_start:
        fault(node)
    server = manager(transport="tcp", timeout=2)
    if not at_start:
        fault(node)
    others = keys(model_name="org/other")
    server.finish_write(others, l1_owners_of(reserve(server, others)))
    assert [prefetch(server, keys()).l2_hit_count for _ in range(2)] == [0, 0]
    assert server.report_status()["is_healthy"]
    assert len(warnings()) == 1
    cure(node)
    eventually(lambda: prefetch(server, keys()).l2_hit_count == 4)


def test_a_mistaken_option_is_refused(adapter):
    with pytest.raises(UsageError, match="adapter_params has 'host'"):
        adapter(host="127.0.0.1")


def test_without_a_name_for_the_weights_it_refuses_to_start(adapter):
    with pytest.raises(TensorwayError, match='Add the option "model_id"'):
        adapter(model_id=None)
