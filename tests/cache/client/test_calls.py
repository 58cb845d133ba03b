import json
import pickle
import time

import pytest

import tensorway
from support import KIB, MIB, Program, eventually, fill, present, value
from tensorway import Status

OK, MISS, SIZE_MISMATCH = Status.OK, Status.MISS, Status.SIZE_MISMATCH


def test_values_of_every_small_size_come_back(cache):
    values = [value(size, size) for size in [*range(200), 4095, 4096, 4097, 72 * KIB, 5 * MIB + 1]]
    keys = [f"key{len(each)}" for each in values]
    buffers = [bytearray(len(each)) for each in values]

    assert cache.put(keys, values).sizes == [len(each) for each in values]

    assert cache.get(keys) == values
    assert cache.get_into(keys, buffers).ok
    assert buffers == values


def test_an_empty_value_is_not_a_miss(cache):
    assert cache.put(["empty", "no pieces"], [b"", []]).ok
    assert cache.get(["empty", "no pieces", "absent"]) == [b"", b"", None]


def test_empty_batches_succeed(cache):
    assert all(
        results.ok for results in (cache.put([], []), cache.get_into([], []), cache.exists([]), cache.delete([]))
    )
    assert (cache.get([]), cache.match_prefix([])) == ([], 0)


def test_a_str_key_is_its_utf8_bytes_and_any_bytes_are_a_key(cache):
    keys = ["clé/模型@1", b"", b"\0\xff", "k" * 4096]
    assert cache.put(keys, [b"1", b"2", b"3", b"4"]).ok
    assert cache.get(["clé/模型@1".encode(), "", b"\0\xff", b"k" * 4096, b"\0"]) == [b"1", b"2", b"3", b"4", None]


def test_keys_whose_hashes_collide_stay_apart(cache):
    # CRC32C cannot tell apart two strings that differ by a multiple of its polynomial.
    first, second = bytes(8), (0x105EC76F1).to_bytes(8, "little")
    assert tensorway._native.crc32c(first) == tensorway._native.crc32c(second)

    assert cache.put([first], [b"first"]).ok
    assert cache.get([second]) == [None]
    assert cache.put([second], [b"second"]).ok
    assert cache.delete([first]).ok
    assert cache.get([first, second]) == [None, b"second"]


def test_a_buffer_of_another_size_is_left_alone_and_told_the_size(cache):
    cache.put(["a", "b", "c"], [b"1234"] * 3)
    buffers = [bytearray(b"..."), bytearray(b"....."), bytearray(4), bytearray(4)]

    results = cache.get_into(["a", "b", "c", "d"], buffers)

    assert (results, results.sizes) == ([SIZE_MISMATCH, SIZE_MISMATCH, OK, MISS], [4, 4, 4, 0])
    assert buffers[:3] == [b"...", b".....", b"1234"]


def test_results_are_a_sequence_with_no_truth_value(cache):
    cache.put(["a"], [b"12"])
    results = cache.exists(["a", "b"])

    assert (len(results), results[0], results[-1], list(results)) == (2, OK, MISS, [OK, MISS])
    assert (results.ok, results[:1].ok, results[::-1].sizes) == (False, True, [0, 2])
    assert [status for status in Status if status] == [OK]
    with pytest.raises(TypeError, match=r"\.ok"):
        bool(results)


def test_delete_says_which_keys_were_there(cache):
    cache.put(["a", "b"], [b"1", b"2"])
    assert cache.delete(["a", "absent", "a"]) == [OK, MISS, MISS]
    assert cache.get(["a", "b"]) == [None, b"2"]


@pytest.mark.parametrize("size", [10, 3 * MIB])
def test_the_last_of_a_repeated_key_wins(cache, size):
    values = [value(number, size) for number in range(4)]
    assert cache.put(["k", "other", "k", "k"], values).ok
    assert cache.get(["k", "other", "k"]) == [values[3], values[1], values[3]]


def test_match_prefix_stops_at_the_first_gap(cache):
    keys = fill(cache, "block", 3000, 8)
    assert cache.match_prefix(keys) == 3000
    for gap in (2500, 1024, 1, 0):
        cache.delete([keys[gap]])
        assert cache.match_prefix(keys) == gap


def test_namespaces_share_no_keys_and_clear_empties_only_its_own(node, connect):
    plain, short, long = (connect(node, namespace=name) for name in ("", "a", "ab"))
    plain.put(["abc"], [b"plain"])
    short.put(["bc"], [b"short"])
    long.put(["c"], [b"long"])
    many = fill(short, "many", 9000, 1)
    assert short.get(["abc", "bc", "c"]) == [None, b"short", None]

    assert short.clear() == 9001

    assert present(short, ["bc", *many]) == []
    assert (plain.get(["abc"]), long.get(["c"])) == ([b"plain"], [b"long"])


def test_a_key_expires_after_its_own_ttl(cache):
    cache.put(["brief", "renewed"], [b"1", b"2"], ttl=0.2)
    cache.put(["long"], [b"3"], ttl=10**400)
    cache.put(["renewed"], [b"4"])
    time.sleep(0.25)

    assert cache.get(["brief", "long", "renewed"]) == [None, b"3", b"4"]
    assert (cache.exists(["brief"]), cache.match_prefix(["brief"]), cache.delete(["brief"])) == ([MISS], 0, [MISS])


@pytest.mark.parametrize("key_bytes", [20, 4000])
def test_a_batch_of_thousands_of_keys_is_windowed(cache, key_bytes):
    keys = [str(number).ljust(key_bytes) for number in range(6722)]
    values = [value(number, 4 * KIB) for number in range(6722)]
    assert cache.put(keys, values).ok
    assert cache.get(keys) == values
    assert cache.delete(keys).ok


def test_a_get_of_more_than_one_round_is_whole(start_node, connect):
    cache = connect(start_node(memory="160MiB"))
    keys = fill(cache, "page", 15, 10 * MIB)
    assert all(got == value(key, 10 * MIB) for key, got in zip(keys, cache.get(keys), strict=True))


def test_a_put_is_seen_at_once_by_another_process_on_either_transport(node, cache):
    source = """
        clients = [tensorway.connect(sys.argv[1], transport=name) for name in ("shm", "tcp")]
        for _ in sys.stdin:
            print(*(client.get(["k"])[0].decode() for client in clients))
    """
    with Program(source, node.address) as other:
        for text in ("first", "a-longer-second", "3"):
            assert cache.put(["k"], [text.encode()]).ok
            other.tell()
            assert other.read() == f"{text} {text}"


def test_stats_count_every_read_under_its_transport(cache, transport):
    cache.put(["a", "b"], [b"123", b"45"])
    cache.get(["a", "a", "absent"])
    cache.match_prefix(["a", "absent", "b"])

    stats = json.loads(json.dumps(cache.stats()))

    traffic = {
        "hits": 2,
        "misses": 1,
        "read_bytes": 6,
        "disk_hits": 0,
        "disk_read_bytes": 0,
        "puts": 2,
        "written_bytes": 5,
        "prefix_keys": 3,
        "prefix_hits": 1,
        "further_hits": 0,
    }
    assert stats["transports"][transport] == traffic
    assert stats.items() >= {**traffic, "keys": 2, "used_bytes": 5, "capacity_bytes": 64 * MIB}.items()
    assert eventually(lambda: cache.stats()["clients"] == 1)


def test_the_address_comes_from_the_environment_and_auto_takes_shared_memory(node, monkeypatch):
    monkeypatch.setenv("TENSORWAY_ADDRESS", f" localhost:{node.endpoint[1]},")
    with tensorway.connect() as cache:
        assert cache.transport == "shm"


def test_a_closed_client_says_so(cache):
    cache.close()
    cache.close()
    for call in (lambda: cache.exists(["k"]), lambda: cache.put(["k"], [b""])):
        with pytest.raises(tensorway.UsageError, match="closed"):
            call()
    with pytest.raises(TypeError, match="Send its address"):
        pickle.dumps(cache)


def test_importing_the_package_loads_nothing_heavy():
    with Program("print({'torch', 'numpy', 'transformers', 'typer', 'rich'} & set(sys.modules))") as program:
        assert program.read() == "set()"
