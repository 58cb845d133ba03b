"""The store against a dictionary, through seeded runs of every call on every transport, and kills of the node."""

import random

import pytest

import tensorway
from support import KIB, MIB, eventually, value
from tensorway import Status

KEYS = [f"key{number}".ljust(length) for number, length in enumerate([4, 60, 64, 300, 4096] * 30)]


@pytest.mark.parametrize(
    ("seed", "memory", "max_keys"),
    [(1, 64 * MIB, 1000), (2, 64 * MIB, 1000), (3, MIB, 1000), (4, 256 * KIB, 1000), (5, MIB, 20)],
)
def test_the_store_behaves_like_a_dictionary(start_node, seed, memory, max_keys):
    chance = random.Random(seed)
    evicts = memory < 64 * MIB
    node = start_node("--max-keys", max_keys, "--ucx", memory=memory)
    models = {"": {}, "other": {}}
    clients = [
        (tensorway.connect(node.address, namespace=name, transport=transport, timeout=20), model)
        for name, model in models.items()
        for transport in ("shm", "tcp", "ucx")
    ]

    for step in range(2500):
        cache, model = chance.choice(clients)
        keys = chance.choices(KEYS, k=chance.choice([1, 2, 5, 30]))
        action = chance.choices(
            ["put", "get", "get_into", "exists", "delete", "match", "clear"], [80, 30, 30, 10, 20, 20, 1]
        )[0]
        if action == "put":
            values = [value((step, n), int(2 ** chance.uniform(0, 17)) - 1) for n in range(len(keys))]
            assert cache.put(keys, values, ttl=chance.choice([None, 3600])).ok
            model.update(zip(keys, values, strict=True))
            assert cache.get(keys[:1]) == [model[keys[0]]] or len(set(keys)) < len(keys)
        elif action == "get":
            assert cache.get(keys) == [model.get(key) for key in keys]
        elif action == "get_into":
            buffers = [bytearray(len(model.get(key, b"")) + (chance.random() < 0.2)) for key in keys]
            for key, buffer, status in zip(keys, buffers, cache.get_into(keys, buffers), strict=True):
                if key in model and len(model[key]) == len(buffer):
                    assert (status, buffer) == (Status.OK, model[key])
                else:
                    assert status == (Status.SIZE_MISMATCH if key in model else Status.MISS)
        elif action == "exists":
            assert cache.exists(keys).sizes == [len(model.get(key, b"")) for key in keys]
        elif action == "delete":
            assert [bool(status) for status in cache.delete(keys)] == [model.pop(key, None) is not None for key in keys]
        elif action == "match":
            assert cache.match_prefix(keys, lease=chance.choice([None, 60])) == [
                *(key in model for key in keys),
                False,
            ].index(False)
        else:
            assert cache.clear() == len(model)
            model.clear()

        # Only a put may evict, and what it evicts must stay gone.
        for each, its_model in clients[::2] if evicts and action == "put" else ():
            for key, status in zip(held := list(its_model), each.exists(held), strict=True):
                if status is Status.MISS:
                    del its_model[key]
        if step % 700 == 699:
            node.kill()
            node.start()
            for each, _ in clients:
                eventually(each.stats)
        stats = cache.stats()
        assert stats["keys"] == sum(map(len, models.values())) <= max_keys
        assert stats["used_bytes"] == sum(len(each) for held in models.values() for each in held.values()) <= memory

    # No space has leaked.
    assert cache.put(["all"], [bytes(memory)]).ok
    assert cache.stats()["checksum_failures"] == 0
