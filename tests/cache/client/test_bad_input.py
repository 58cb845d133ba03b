import socket
import threading

import numpy as np
import pytest
import torch

import tensorway
from support import MIB, fill, present
from tensorway import Status, UsageError

read_only = np.zeros(4, np.uint8)
read_only.flags.writeable = False
freed_view = torch.zeros(1000)[100:]
freed_view.untyped_storage().resize_(0)

BAD_DESTINATIONS = [
    (b"....", UsageError, "read-only"),
    (read_only, UsageError, "read-only"),
    ([bytearray(2), b".."], UsageError, "read-only"),
    (np.zeros(8, np.uint8)[::2], UsageError, "not contiguous"),
    (np.zeros(4, "M8[s]")[::2], UsageError, "not contiguous"),
    (np.zeros((2, 2), np.uint8, order="F"), UsageError, "not contiguous"),
    (memoryview(bytearray(8))[::2], UsageError, "not contiguous"),
    (torch.zeros(2, 2, dtype=torch.uint8).T, UsageError, "not contiguous"),
    (torch.zeros(1, dtype=torch.uint8).expand(4), UsageError, "not contiguous"),
    (torch.zeros(2, dtype=torch.complex64).conj(), UsageError, "conjugate"),
    (np.array([None]), TypeError, "Python objects"),
    (None, TypeError, "not NoneType"),
]
BAD_VALUES = [
    ("text", TypeError, "Encode it first"),
    ({"a": 1}, TypeError, "Nothing is pickled"),
    ([[b"nested"]], TypeError, "flat list"),
    ([1, 2], TypeError, "not int"),
    (np.array([object()]), TypeError, "Python objects"),
    (np.zeros(1, dtype=[("a", "u1"), ("b", "O")]), TypeError, "Python objects"),
    (np.zeros(1, dtype=[("a", "M8[s]"), ("b", "O")]), TypeError, "Python objects"),
    (np.array(["text" * 9], dtype=np.dtypes.StringDType()), TypeError, "Python objects"),
    (freed_view, TypeError, "no memory of its own"),
    (torch.zeros(4, device="meta"), TypeError, "device 'meta'"),
    (torch.eye(2).to_sparse(), TypeError, "sparse"),
]
BAD_KEYS = [
    (7, TypeError, "Key 1 is of type int"),
    ("k" * 4097, UsageError, "4097 bytes, and the limit is 4096"),
    ("é" * 2049, UsageError, "4098 bytes"),
    ("\ud800", UsageError, "not valid Unicode"),
]


def test_a_bad_destination_is_named_and_nothing_is_filled(cache):
    cache.put(["a", "b"], [b"1234", b"5678"])
    for destination, error, cause in BAD_DESTINATIONS:
        good = bytearray(4)
        with pytest.raises(error, match=cause):
            cache.get_into(["a", "b"], [good, destination])
        assert good == bytes(4)


def test_a_bad_value_or_key_is_named_and_nothing_is_stored(cache):
    # Twice, since the first tensor that a process sees takes another path than the rest.
    for bad, error, cause in BAD_VALUES * 2:
        with pytest.raises(error, match=cause):
            cache.put(["good", "bad"], [b"1", bad])
    for bad, error, cause in BAD_KEYS:
        with pytest.raises(error, match=cause):
            cache.put(["good", bad], [b"1", b"2"])
    with pytest.raises(UsageError, match="2 keys but 1 values"):
        cache.put(["a", "b"], [b"1"])
    with pytest.raises(UsageError, match="1 keys but 2 buffers"):
        cache.get_into(["a"], [bytearray(), bytearray()])
    for ttl in (0, -1, float("nan"), float("inf")):
        with pytest.raises(UsageError, match="ttl"):
            cache.put(["good"], [b"1"], ttl=ttl)
    with pytest.raises(TypeError, match="ttl"):
        cache.put(["good"], [b"1"], ttl="5")
    with pytest.raises(UsageError, match="lease"):
        cache.match_prefix(["good"], lease=-1)
    assert cache.stats()["keys"] == 0


def test_a_bare_key_or_value_is_a_type_error(cache):
    for bare in ("key", b"key"):
        for call in (
            cache.get,
            cache.exists,
            cache.delete,
            cache.match_prefix,
            lambda keys: cache.put(keys, [b""] * 3),
        ):
            with pytest.raises(TypeError, match="keys is a list"):
                call(bare)
    with pytest.raises(TypeError, match="values is a list"):
        cache.put(["k"], b"v")
    for keys, values in (([b"k"], {b"k": b"v"}), ({"a", "b"}, [b"1", b"2"])):
        with pytest.raises(TypeError, match="paired by position"):
            cache.put(keys, values)


def test_a_value_larger_than_the_cache_is_no_space_and_evicts_nothing(start_node, connect):
    cache = connect(start_node(memory="4MiB"))
    keys = fill(cache, "old", 3, MIB)

    results = cache.put([keys[0], "small"], [bytes(4 * MIB + 1), b"fits"])

    assert results == [Status.NO_SPACE, Status.OK]
    assert present(cache, keys) == keys
    assert cache.put(["exactly all of it"], [bytes(4 * MIB)]).ok
    assert cache.get(["exactly all of it"]) == [bytes(4 * MIB)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(
            ({"address": text}, "HOST:PORT")
            for text in ("", "localhost", ":7411", "::1:7411", "a b:1", "http://a:1", "a..b:1")
        ),
        ({"address": "127.0.0.1:0"}, "1 to 65535"),
        ({"address": "127.0.0.1:70000"}, "1 to 65535"),
        ({"address": "etcd://127.0.0.1:1"}, "etcd://HOST:PORT/NAME"),
        ({"transport": "rdma"}, "'auto', 'shm', 'tcp' and 'ucx'"),
        ({"timeout": 0}, "timeout"),
        ({"namespace": "n" * 1025}, "limit is 1024"),
    ],
)
def test_a_bad_argument_to_connect_is_named(options, cause):
    with pytest.raises(UsageError, match=cause):
        tensorway.connect(**options)


def test_connect_raises_where_no_node_listens(node):
    node.stop()
    with pytest.raises(tensorway.UnavailableError, match=f"{node.address}: Connection refused.*tensorway serve"):
        tensorway.connect(node.address)


@pytest.mark.parametrize(
    ("reply", "error", "cause"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", tensorway.ProtocolError, "does not speak Tensorway's protocol"),
        (b"TWAY\0\0\0\0", tensorway.VersionError, "speaks version 0 .* needs version 1"),
        (b"TWAY\x01\0\0\0\xff\xff", tensorway.ProtocolError, "does not speak"),
        (b"", tensorway.UnavailableError, "no answer within the timeout"),
    ],
)
def test_connect_names_a_server_of_another_kind(reply, error, cause):
    def answer():
        with server.accept()[0] as client:
            client.sendall(reply)
            while client.recv(100):
                pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(error, match=cause):
            tensorway.connect(f"127.0.0.1:{server.getsockname()[1]}", timeout=5 if reply else 0.2)
