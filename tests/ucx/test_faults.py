"""Dead and stopped peers, removal and close with writes in flight, and forks."""

import concurrent.futures
import signal
import sys
import threading
import time

import pytest

import tensorway
from support import MIB, Program, eventually, value
from tensorway.ucx import QueueFullError

LARGE = bytes(16 * MIB)


def errors(futures):
    return {str(future.exception(60)).partition(": ")[2].partition(".")[0].partition(";")[0] for future in futures}


@pytest.mark.parametrize("connected", [True, False])
def test_a_killed_peer_fails_its_writes_and_can_come_back(lane, make_pool, target, start_target, connected):
    pool = make_pool(timeout=3)
    if connected:
        eventually(lambda: [target.write(pool, b"x").result() for _ in range(2)])
    target.pause()
    futures = [target.write(pool, data) for data in (b"only its flush is left", b"x", LARGE, LARGE)]
    pool.stats()  # The workers have issued them.
    target.kill()
    futures.append(target.write(pool, b"afterwards"))
    for future in futures:
        with pytest.raises(tensorway.UnavailableError, match="A write to 'target' failed"):
            future.result(60)
    assert [worker["endpoints"] for worker in pool.stats()] == [0, 0]

    target = start_target()
    eventually(lambda: target.write(pool, b"again").result() is None)
    assert target.holds(b"again")


@pytest.mark.parametrize("connected", [True, False])
def test_a_stopped_peer_times_out_while_others_go_on_and_then_connects_again(
    lane, make_pool, target, start_target, connected
):
    pool, other = make_pool(1, timeout=1), start_target(name="other")
    if connected:
        eventually(lambda: target.write(pool, b"x").result() is None)
    target.pause()
    futures = [target.write(pool, LARGE), target.write(pool, b"small")]
    assert other.write(pool, b"served").result() is None
    assert errors(futures) == {"no progress for 1 s"}

    target.resume()
    eventually(lambda: target.write(pool, b"again", 20 * MIB).result() is None)
    assert target.holds(b"again", 20 * MIB)


def test_a_trickle_of_writes_does_not_put_off_a_stopped_peers_deadline(lane, make_pool, target):
    pool = make_pool(1, timeout=1)
    eventually(lambda: target.write(pool, b"x").result() is None)
    target.pause()
    first = target.write(pool, b"x")
    assert eventually(lambda: target.write(pool, b"x") and first.done())
    assert errors([first]) == {"no progress for 1 s"}


@pytest.mark.parametrize("lane", ["one-sided"], indirect=True)
def test_a_queue_that_takes_longer_than_the_timeout_is_not_taken_for_a_stopped_peer(make_pool, target):
    pool = make_pool(1, timeout=2)
    futures = [target.write(pool, LARGE) for _ in range(4096)]
    # Slowly, so that the queue outlasts the timeout on any host.
    for _ in range(10):
        target.pause()
        time.sleep(0.25)
        target.resume()
        time.sleep(0.05)
    pool.remove_peer("target")
    assert errors(futures) <= {"", "the peer was removed"}


def test_a_full_queue_refuses_only_that_peers_writes(lane, make_pool, target, start_target):
    pool, other = make_pool(max_pending=3), start_target(name="other")
    target.pause()
    futures = [target.write(pool, b"x") for _ in range(3)]
    with pytest.raises(QueueFullError, match="3 writes to 'target' are unfinished"):
        target.write(pool, b"x")
    assert other.write(pool, b"x").result() is None
    assert not futures[0].cancel()

    target.resume()
    assert [future.result() for future in futures] == [None] * 3
    assert target.write(pool, b"x").result() is None


@pytest.mark.parametrize("connected", [True, False])
def test_removing_a_stopped_peer_fails_its_writes_and_frees_their_sources(pool, target, connected):
    if connected:
        [target.write(pool, b"x").result() for _ in range(2)]
    target.pause()
    source = bytearray(LARGE)
    futures = [target.write(pool, data) for data in [b"x"] * 2 + [source] * 4]
    pool.stats()
    pool.remove_peer("target")

    assert all(future.done() for future in futures)
    assert errors(futures) == {"the peer was removed"}
    source.clear()
    target.resume()
    assert target.write(pool, b"again", 20 * MIB).result() is None


@pytest.mark.parametrize("connected", [True, False])
def test_close_fails_writes_to_a_stopped_peer_and_can_be_repeated(lane, make_pool, target, connected):
    pool = make_pool(timeout=3600)
    if connected:
        [target.write(pool, b"x").result() for _ in range(2)]
    target.pause()
    source = bytearray(LARGE)
    futures = [target.write(pool, source) for _ in range(6)]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: pool.close(), range(3)))
    pool.close()

    assert all(future.done() for future in futures)
    assert errors(futures) == {"the pool was closed"}
    source.clear()


def test_close_and_removal_race_with_writers_and_every_future_ends(lane, make_pool, target):
    def write(pool, started):
        futures = []
        with pytest.raises(tensorway.UsageError, match="closed"):  # noqa: PT012
            while True:
                futures.append(target.write(pool, LARGE[: 100 << len(futures) % 12]))
                concurrent.futures.wait(futures[-8:-7])
                started.release()
        return futures

    for _ in range(3):
        pool, started = make_pool(), threading.Semaphore(0)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            writers = [threads.submit(write, pool, started) for _ in range(3)]
            for number in range(200):
                started.acquire()
                if number % 20 == 0:
                    pool.remove_peer("target")
            pool.close()
        futures = [future for writer in writers for future in writer.result()]
        assert errors(futures) <= {"", "the peer was removed", "the pool was closed"}
    assert target.write(make_pool(), b"still serving").result() is None


def test_a_futures_callback_may_write_remove_and_close(pool, target):
    ended = concurrent.futures.Future()

    def callback(_):
        later = target.write(pool, LARGE)
        pool.remove_peer("target")
        pool.close()
        ended.set_result(later)

    target.pause()
    target.write(pool, b"x").add_done_callback(callback)
    target.resume()
    assert isinstance(ended.result(60).exception(60), tensorway.UnavailableError | None)


def test_a_callback_that_exits_does_not_strand_later_writes(make_pool, start_target):
    pool, target = make_pool(), start_target()
    target.pause()
    (first := target.write(pool, b"x")).add_done_callback(sys.exit)
    target.resume()
    first.result()
    assert target.write(pool, b"x").result(60) is None


def test_close_returns_only_once_the_last_future_is_done(make_pool, start_target):
    class Slow(bytearray):
        def __del__(self):
            time.sleep(0.2)

    pool, target = make_pool(), start_target()
    target.pause()
    future = target.write(pool, Slow(8))
    pool.close()
    assert future.done()


def test_no_write_lands_after_the_target_has_closed_its_pool(lane, make_pool, target):
    pool = make_pool(1, timeout=1)
    eventually(lambda: target.write(pool, b"x").result() is None)
    futures = [target.write(pool, value(number, 16 * MIB)) for number in range(4)]
    before = target.ask("pool.close() or zlib.crc32(memory)")
    concurrent.futures.wait([*futures, late := target.write(pool, b"late")])
    assert isinstance(late.exception(), tensorway.UnavailableError)
    assert target.ask("zlib.crc32(memory)") == before


@pytest.mark.parametrize("stopped", [True, False])
@pytest.mark.parametrize("lane", ["tcp", "shm"], indirect=True)
def test_a_target_outlives_writers_that_are_killed_in_mid_stream(pool, target, stopped):
    source = """
        from tensorway.ucx import WorkerPool
        pool, place = WorkerPool(timeout=30), eval(sys.argv[1])
        [pool.write("target", *place, b"x").result() for _ in range(2)]
        input("connected\\n")
        futures = [pool.write("target", *place, bytes(size)) for size in [100] * 100 + [8 << 20] * 20]
        print(len(pool.stats()))
        input()
    """
    for _ in range(3):
        with Program(source, repr((target.worker, target.rkey, target.address))) as writer:
            assert writer.read() == "connected"
            if stopped:
                target.pause()
            writer.tell()
            assert writer.read() == "2"
        target.resume()
        assert target.write(pool, b"alive", 20 * MIB).result() is None
    assert target.holds(b"alive", 20 * MIB)


@pytest.mark.parametrize("lane", ["shm"], indirect=True)
def test_a_writer_that_dies_as_it_copies_into_shared_memory_blocks_nobody(pool, target):
    source = """
        import mmap, resource
        from tensorway.ucx import WorkerPool
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.ftruncate(file := os.memfd_create("gone"), 4096)
        unreadable = mmap.mmap(file, 0)
        os.ftruncate(file, 0)
        WorkerPool(timeout=30).write("target", *eval(sys.argv[1]), unreadable).result()
    """
    count_descriptors = "len(os.listdir('/proc/self/fd'))"
    [target.write(pool, b"x").result() for _ in range(2)]
    before = target.ask(count_descriptors)
    with Program(source, repr((target.worker, target.rkey, target.address))) as writer:
        assert writer.process.wait(60) == -signal.SIGBUS

    assert [target.write(pool, b"alive").result() for _ in range(2)] == [None, None]
    assert target.holds(b"alive")
    assert eventually(lambda: target.ask(count_descriptors) == before)


@pytest.mark.parametrize("lane", ["shm"], indirect=True)
def test_a_killed_peer_on_this_host_is_seen_without_a_deadline(make_pool, target):
    pool = make_pool(1, timeout=3600)
    target.write(pool, b"x").result()
    target.pause()
    future = target.write(pool, LARGE)
    target.kill()
    assert errors([future]) == {"Connection reset by remote peer"}


@pytest.mark.parametrize("lane", ["tcp", "shm"], indirect=True)
def test_a_write_to_a_closed_region_is_refused_and_others_go_on(make_pool, target):
    pool = make_pool(1)
    other = target.ask("region.close() or (other := pool.register(bytearray(8))).rkey, other.address")
    refused, accepted = target.write(pool, b"late"), pool.write("target", target.worker, *other, b"x")
    assert errors([refused]) == {"the peer has closed that region"}
    assert accepted.result() is None
    assert target.holds(bytes(4))


@pytest.mark.parametrize("transports", [None, "shm", "posix"])
def test_a_closed_pools_address_does_not_lead_to_what_took_its_descriptors(start_target, monkeypatch, transports):
    source = """
        from tensorway.ucx import WorkerPool
        pool, place = WorkerPool(2, timeout=1), eval(sys.argv[1])
        pool.write("target", *place, b"x").exception()
        input("connected\\n")
        print(type(pool.write("target", *place, b"late").exception()).__name__)
    """
    monkeypatch.setenv("UCX_TLS", transports) if transports else monkeypatch.delenv("UCX_TLS")
    monkeypatch.delenv("UCX_NET_DEVICES")
    target = start_target()
    with Program(source, repr((target.worker, target.rkey, target.address))) as writer:
        assert writer.read() == "connected"
        target.ask("pool.close() or len(files := [__import__('tempfile').TemporaryFile() for _ in range(100)])")
        writer.tell()
        assert writer.read() == "UnavailableError"


@pytest.mark.parametrize("lane", ["tcp", "shm"], indirect=True)
def test_a_forked_child_is_refused_and_its_exit_does_not_harm_the_parent(target):
    source = """
        import warnings
        from tensorway.ucx import WorkerPool
        warnings.simplefilter("ignore")
        place = eval(sys.argv[1])
        WorkerPool().close()
        if not os.fork():
            sys.exit(print(WorkerPool(timeout=30).write("target", *place, b"child").result()))
        os.wait()

        pool = WorkerPool(timeout=30)
        region = pool.register(bytearray(8))
        pool.write("target", *place, b"before").result()
        if not os.fork():
            calls = (lambda: pool.write("t", *place, b"x"), lambda: pool.remove_peer("t"), pool.stats, WorkerPool)
            for call in calls:
                try:
                    call()
                except tensorway.TensorwayError as error:
                    print(error)
            region.close(), pool.close()
            del pool, region, calls, call
            sys.exit()
        print(os.wait()[1], [pool.write("target", *place, b"parent").result() for _ in range(2)])
    """
    with Program(source, repr((target.worker, target.rkey, target.address))) as program:
        assert program.read() == "None"
        for _ in range(3):
            assert "belongs to the parent of a fork" in program.read()
        assert "'spawn'" in program.read()
        assert program.read() == "0 [None, None]"
        assert program.process.wait(60) == 0
    assert target.holds(b"parent")


@pytest.mark.parametrize("lane", ["tcp", "shm"], indirect=True)
def test_a_process_exits_cleanly_with_its_pool_open_and_writes_stuck(target):
    source = """
        from tensorway.ucx import WorkerPool
        pool = WorkerPool(timeout=3600)
        futures = [pool.write("target", *eval(sys.argv[1]), bytes(16 << 20)) for _ in range(4)]
    """
    target.pause()
    with Program(source, repr((target.worker, target.rkey, target.address))) as program:
        assert program.process.wait(60) == 0
