"""What the pool does between real processes while nothing goes wrong."""

import concurrent.futures
import gc
import random
import weakref

import numpy
import psutil
import pytest

from support import KIB, MIB, Program, eventually, value
from tensorway.ucx import WorkerPool


def test_a_finished_write_is_in_the_targets_memory_and_nothing_else_has_changed(pool, target, lane):
    data = value("data", 9 * MIB + 1)
    assert target.write(pool, data, 3).result() is None
    assert target.holds(bytes(3) + data + bytes(KIB))
    assert {name.partition("/")[2] for name in pool.lanes("target")} == {{"tcp": "lo", "shm": "memory"}[lane]}


def test_pieces_of_any_size_land_in_order_in_one_range(pool, target):
    chance = random.Random(1)
    for count in (1, 2, 16, 3000):
        sizes = [int(2 ** chance.uniform(0, 23 if count < 100 else 12)) - 1 for _ in range(count)]
        pieces = [value((count, number), size) for number, size in enumerate(sizes)]
        target.write_many(pool, iter(pieces), 17).result()
        assert target.holds(b"".join(pieces), 17)


def test_arrays_and_tensors_are_sources_and_regions(make_pool):
    import torch

    pool, memory = make_pool(), torch.zeros(4, 8, dtype=torch.bfloat16)
    region, source = pool.register(memory), torch.randn(8, 3).bfloat16().T
    assert (region.address, region.size) == (memory.data_ptr(), 64)
    pieces = [source, numpy.zeros(16, numpy.uint8)]
    pool.write_many("self", pool.receive_address("self"), region.rkey, region.address, pieces).result()
    assert torch.equal(memory[:3], source)


def test_a_write_of_nothing_is_done_at_once(pool, target):
    assert target.write_many(pool, []).done()
    assert target.write(pool, b"", target.size).result(0) is None


def test_writes_go_to_the_workers_in_rotation_and_reuse_endpoints_and_rkeys(lane, make_pool, target):
    pool = make_pool(3)
    second = target.ask("(second := pool.register(other := bytearray(8))).rkey, second.address")
    for number in range(4):
        target.write(pool, b"x").result()
        assert [worker["writes"] for worker in pool.stats()] == [(number + 3 - place) // 3 for place in range(3)]
    for _ in range(8):
        pool.write("target", target.worker, *second, b"12345678").result()
    assert pool.stats() == [{"writes": 4, "endpoints": 1, "rkeys": 2}] * 3
    assert target.ask("bytes(other)") == b"12345678"


def test_a_peer_keeps_its_receive_worker_and_writes_do_not_skew_the_rotation(lane, make_pool, target):
    pool, given = make_pool(3), []
    for peer in "abcdef":
        given.append(pool.receive_address(peer))
        target.write(pool, b"x").result()
    assert len(set(given)) == 3
    assert given[3:] == given[:3] == [pool.receive_address(peer) for peer in "abc"]

    pool.remove_peer("b")
    pool.remove_peer("never seen")
    assert [pool.receive_address(peer) for peer in "abc"] == [given[0], given[0], given[2]]


@pytest.mark.parametrize("lane", ["tcp", "shm"], indirect=True)
def test_many_processes_and_threads_write_to_one_target_at_once(pool, target):
    source = """
        from support import value
        from tensorway.ucx import WorkerPool
        name, worker, rkey, address = eval(sys.argv[1])
        with WorkerPool(timeout=30) as pool:
            input("ready\\n")
            futures = [pool.write("t", worker, rkey, address + n * 40000, value((name, n), 40000)) for n in range(50)]
            print({future.result() for future in futures})
    """

    def start(name):
        worker = target.ask(f"pool.receive_address('{name}')")
        return Program(source, repr((name, worker, target.rkey, target.address + name * 2_000_000)))

    def write(name):
        futures = [target.write(pool, value((name, n), 40000), name * 2_000_000 + n * 40000) for n in range(50)]
        return {future.result() for future in futures}

    with start(0) as one, start(1) as two, start(2) as three, concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert one.read() == two.read() == three.read() == "ready"
        one.tell(), two.tell(), three.tell()
        assert list(threads.map(write, range(3, 11))) == [{None}] * 8
        assert one.read() == two.read() == three.read() == "{None}"
    assert target.holds(b"".join(value((name, n), 40000) for name in range(11) for n in range(50)))


def test_a_target_is_served_while_its_interpreter_is_busy(pool, target):
    target.tell("print('busy') or __import__('ctypes').PyDLL(None).sleep(170)")
    assert target.read() == "busy"
    assert target.write(pool, bytes(8 * MIB)).result() is None


def test_removing_a_peer_does_not_disturb_its_writes_to_us(lane, make_pool):
    one, two = make_pool(1), make_pool(1)
    regions = [pool.register(bytearray(MIB)) for pool in (one, two)]
    for _ in range(50):
        one.write("two", two.receive_address("one"), regions[1].rkey, regions[1].address, b"x").result()
        worker = one.receive_address("two")
        futures = [two.write("one", worker, regions[0].rkey, regions[0].address, bytes(MIB)) for _ in range(2)]
        one.remove_peer("two")
        assert [future.result() for future in futures] == [None, None]


def test_buffers_are_held_only_while_they_are_in_use(make_pool):
    pool, memory, source = make_pool(), bytearray(8), bytearray(b"12345678")
    region = pool.register(memory)
    pool.write("self", pool.receive_address("self"), region.rkey, region.address, source).result()
    source.clear()  # A bytearray cannot be resized while anything holds its memory.
    with pytest.raises(BufferError):
        memory.clear()
    region.close(), region.close()
    memory.clear()

    pool.register(source := bytearray(8))
    pool.close()
    source.clear()


def test_a_dropped_pool_finishes_its_writes_and_then_closes(target):
    threads = psutil.Process().num_threads()
    pool = WorkerPool(timeout=30)
    future, pool = target.write(pool, data := value("last", 8 * MIB)), weakref.ref(pool)
    gc.collect()
    assert future.result() is None
    assert target.holds(data)
    assert eventually(lambda: pool() is None and psutil.Process().num_threads() <= threads)


@pytest.mark.parametrize("lane", ["tcp", "shm"], indirect=True)
def test_a_thousand_cycles_of_connect_and_remove_leave_nothing_behind(lane, start_target):
    source = """
        from tensorway.ucx import WorkerPool
        from ucx_peers import held
        pool, (worker, rkey, address) = WorkerPool(timeout=30), eval(sys.argv[1])
        for line in sys.stdin:
            for number in range(int(line)):
                # For half of the run, another peer is busy on the same workers.
                others = [pool.write("other", worker, rkey, address, bytes(9000)) for _ in range(number // 500 * 2)]
                pool.receive_address(peer := os.urandom(8).hex())
                pool.write(peer, worker, rkey, address, b"x" * 1000).result()
                pool.remove_peer(peer)
                assert all(other.result() is None for other in others)
            pool.remove_peer("other")
            assert not any(worker["endpoints"] + worker["rkeys"] for worker in pool.stats())
            time.sleep(0.6)
            print(held())
    """
    target = start_target(MIB)
    with Program(source, repr((target.worker, target.rkey, target.address))) as writer:

        def held_after(cycles):
            writer.tell(cycles)
            return numpy.array([eval(writer.read()), target.ask("__import__('ucx_peers').held()")])

        def has_not_grown():
            growth = held_after(0) - before
            assert (growth <= (0, 4, 100 * KIB, 4 * MIB)).all(), growth
            return True

        before = held_after(200)  # UCX's pools reach their working size.
        held_after(1000)
        assert eventually(has_not_grown, timeout=10)
