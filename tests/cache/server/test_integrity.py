"""A read gives the bytes of one whole put, or says that it did not."""

import contextlib
import mmap
import os
import random
import struct
import threading
import time

import pytest

import tensorway
from faults import Gate, Proxy, flip_bit, memory_regions
from support import KIB, MIB, Program, eventually, fill, value
from tensorway import Status, _native

PAGE = value("page", 50 * KIB)


def flip_once(marker):
    pending = [marker]

    def edit(chunk):
        if pending and marker in chunk:
            return chunk.replace(pending.pop(), bytes([marker[0] ^ 1]) + marker[1:], 1)
        return chunk

    return edit


def test_a_value_damaged_in_memory_is_a_miss_and_is_dropped(node, cache):
    cache.put(["page", "other"], [PAGE, b"fine"])
    flip_bit(node.memory_file, PAGE[9000:9032])

    assert cache.get_into(["page", "other"], [bytearray(len(PAGE)), bytearray(4)]) == [Status.MISS, Status.OK]

    assert cache.match_prefix(["page"]) == 0
    assert cache.stats().items() >= {"checksum_failures": 1, "keys": 1}.items()
    assert cache.put(["page"], [PAGE]).ok
    assert cache.get(["page"]) == [PAGE]


def test_a_damaged_key_is_never_taken_for_another(node, cache):
    cache.put([b"unique-key-0000"], [PAGE])
    flip_bit(node.memory_file, b"unique-key-0000")
    assert cache.get([b"unique-key-0000", b"unique-jey-0000"]) == [None, None]


def test_no_flipped_bit_in_a_buckets_overflow_count_hides_a_key_from_a_delete(start_node):
    node = start_node("--max-keys", 40, memory="1MiB")
    start, end = memory_regions(node.memory_file)["buckets"]
    with (
        tensorway.connect(node.address, timeout=20) as cache,
        node.memory_file.open("r+b") as file,
        mmap.mmap(file.fileno(), 0) as memory,
    ):
        for number in range(10_000):
            assert cache.put([f"{number}"], [b""]).ok
            if counts := [place for place in range(start + 56, end, 64) if memory[place]]:
                break
        for bit in range(8):
            memory[counts[0]] ^= 1 << bit
            assert cache.exists([f"{number}"]).ok
            memory[counts[0]] ^= 1 << bit


@pytest.mark.parametrize("part", ["greeting", "offer"])
def test_a_handshake_damaged_on_its_way_is_not_believed(node, part, monkeypatch):
    """Another client id would escape the fence against late puts, and another capacity would misplace keys."""
    monkeypatch.setattr(os, "urandom", lambda size: b"client-id-0123456"[:size] if size == 16 else bytes(size))
    with Proxy(node) as proxy:
        if part == "greeting":
            proxy.edit_requests = flip_once(b"client-id")
        else:
            proxy.edit_replies = flip_once(struct.pack(">I", 64 * MIB))
        with pytest.raises(tensorway.AuthenticationError):
            tensorway.connect(proxy.address, transport="tcp", timeout=20)


@pytest.mark.parametrize("restart", [False, True])
def test_flipped_bits_anywhere_give_no_wrong_byte_and_lose_no_space(start_node, connect, restart):
    node = start_node("--max-keys", 300, memory="1MiB")
    cache, chance, stored = connect(node), random.Random(5), {}
    index_end = _native.file_bytes(0, 300) - 64 * KIB
    with node.memory_file.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        for step in range(1500):
            key = f"{step}"
            stored[key] = value(step, chance.randrange(12_000))
            assert cache.put([key], [stored[key]]).ok
            # The header aside, whose damage has its own test.
            place = chance.randrange(100 * KIB, chance.choice([index_end, len(memory)]))
            memory[place] ^= 1 << chance.randrange(8)
            keys = [f"{max(0, step - chance.randrange(200))}" for _ in range(8)]
            assert all(got in (None, stored[key]) for key, got in zip(keys, cache.get(keys), strict=True))
    if restart:
        node.kill()
        node.start()
    got = eventually(lambda: cache.get(list(stored)))
    assert all(each in (None, right) for each, right in zip(got, stored.values(), strict=True))
    assert sum(each is not None for each in got) > 50
    assert cache.put(["all"], [bytes(MIB)]).ok


def test_a_value_damaged_on_its_way_in_is_refused(node):
    with Proxy(node) as proxy, tensorway.connect(proxy.address, transport="tcp") as cache:
        cache.put(["page"], [b"old"])
        proxy.edit_requests = flip_once(PAGE[100:108])
        assert cache.put(["page", "other"], [PAGE, b"fine"]) == [Status.UNAVAILABLE, Status.OK]
        assert cache.get(["page", "other"]) == [b"old", b"fine"]


def test_a_key_damaged_on_its_way_in_changes_no_other_key(node):
    with Proxy(node) as proxy, tensorway.connect(proxy.address, transport="tcp") as cache:
        cache.put(["0-key"], [b"kept"])
        proxy.edit_requests = flip_once(b"1-key")
        assert cache.delete(["1-key"]) == [Status.UNAVAILABLE]
        assert cache.get(["0-key"]) == [b"kept"]


def test_a_value_damaged_on_its_way_out_is_not_ok_and_is_not_dropped(node):
    with Proxy(node) as proxy, tensorway.connect(proxy.address, transport="tcp") as cache:
        cache.put(["page"], [PAGE])
        proxy.edit_replies = flip_once(PAGE[100:108])
        assert cache.get_into(["page"], [bytearray(len(PAGE))]) == [Status.UNAVAILABLE]
        proxy.edit_replies = flip_once(PAGE[100:108])
        with pytest.raises(tensorway.UnavailableError, match="did not arrive whole"):
            cache.get(["page"])
        assert cache.get(["page"]) == [PAGE]


@pytest.mark.parametrize("size", [100, 4 * MIB])
def test_under_two_writers_a_reader_always_gets_one_whole_value(start_node, connect, size):
    node = start_node(memory="32MiB")
    source = """
        cache = tensorway.connect(sys.argv[1], transport=sys.argv[2], timeout=20)
        values = [bytes([n]) * (int(sys.argv[3]) + n) for n in range(int(sys.argv[4]), 8, 2)]
        print("writing")
        while True:
            for each in values:
                assert cache.put(["hot"], [each]).ok
    """
    cache, seen = connect(node), set()
    cache.put(["hot"], [bytes(size)])
    with Program(source, node.address, "shm", size, 0) as one, Program(source, node.address, "tcp", size, 1) as two:
        assert one.read() == two.read() == "writing"
        until = time.monotonic() + 1.5
        while time.monotonic() < until or len(seen) < 8:
            [got] = cache.get(["hot"])
            assert got == got[:1] * (size + got[0])
            seen.add(got[0])
        assert one.process.poll() is two.process.poll() is None
    assert cache.stats()["checksum_failures"] == 0


@pytest.mark.parametrize("meanwhile", ["evicted", "replaced"])
def test_a_reader_stopped_past_its_lease_gets_no_reused_memory(start_node, connect, meanwhile):
    node = start_node(memory="8MiB")
    cache = connect(node)
    cache.put(["page"], [value("old", MIB)])
    source = """
        from faults import tripwire
        from support import value
        buffer = tripwire(bytes(1 << 20))
        cache = tensorway.connect(sys.argv[1], transport="shm")
        cache.match_prefix(["page"], lease=0.001)
        [status] = cache.get_into(["page"], [buffer])
        print(status.name, buffer[:] == value("new", 1 << 20))
    """
    with Program(source, node.address) as reader:
        reader.wait_until_stopped()
        fill(cache, "flood", 32, MIB)
        if meanwhile == "replaced":
            cache.put(["page"], [value("new", MIB)])
        reader.resume()
        assert reader.read() == {"evicted": "MISS False", "replaced": "OK True"}[meanwhile]
    # The version caught it, with no help from the checksum.
    assert cache.stats()["checksum_failures"] == 0


@pytest.mark.usefixtures("one_stream")
def test_a_slow_remote_reader_of_a_busy_key_gets_it_whole(start_node):
    node = start_node(memory="96MiB")
    size, writer = 24 * MIB, tensorway.connect(node.address, timeout=20)
    values = [bytes([number]) * size for number in range(3)]
    writer.put(["hot"], values[:1])
    done = threading.Event()

    def rewrite():
        while not done.is_set():
            for each in values:
                writer.put(["hot"], [each])

    with Proxy(node) as proxy, tensorway.connect(proxy.address, transport="tcp", timeout=20) as reader:
        proxy.edit_replies = lambda chunk: time.sleep(0.001) or chunk
        thread = threading.Thread(target=rewrite)
        thread.start()
        try:
            assert reader.get(["hot"])[0] in values
        finally:
            done.set()
            thread.join()


def test_a_buffer_is_not_written_after_its_call_timed_out(node):
    with Proxy(node) as proxy, tensorway.connect(proxy.address, transport="tcp", timeout=0.3) as cache:
        assert eventually(lambda: cache.put(["page"], [bytes(MIB) + PAGE]).ok)
        buffer = bytearray(MIB + len(PAGE))
        proxy.edit_replies = gate = Gate(PAGE[100:108])
        assert cache.get_into(["page"], [buffer]) == [Status.UNAVAILABLE]

        buffer[:] = mine = b"m" * len(buffer)
        gate.open()

        assert eventually(lambda: cache.get(["page"])) == [bytes(MIB) + PAGE]
        assert buffer == mine


def test_a_source_is_not_read_after_its_call_timed_out(node, connect):
    cache, source = connect(node, timeout=0.3), bytearray(PAGE)
    cache.put(["warm"], [PAGE])
    node.pause()
    assert cache.put(["page"], [source]) == [Status.UNAVAILABLE]
    source[:] = bytes(len(PAGE))
    node.resume()
    eventually(cache.stats)
    assert cache.get(["page"])[0] in (None, PAGE)


def test_a_call_lets_go_of_its_buffers_however_it_ends(node, cache):
    buffers = [bytearray(8) for _ in range(3)]
    cache.put(["k"], buffers[:1])
    with contextlib.suppress(tensorway.UsageError):
        cache.get_into(["k", "k"], [buffers[1], b"readonly"])
    node.kill()
    cache.get_into(["k"], buffers[2:])
    for buffer in buffers:
        buffer.clear()  # A bytearray cannot be resized while anything holds its memory.
    assert buffers == [b""] * 3


def test_a_key_that_is_only_ever_replaced_is_never_missed(node):
    source = """
        cache = tensorway.connect(sys.argv[1], timeout=20)
        print(cache.put(["k"], [b""]).ok)
        while True:
            cache.put(["k"] * 1024, [b""] * 1024)
    """
    with Program(source, node.address) as writer, tensorway.connect(node.address) as cache:
        assert writer.read() == "True"
        assert all(cache.exists(["k"] * 1000).ok for _ in range(15_000))
