"""Checksums and deltas, which the rest stands on."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorway import _native, host
from tensorway.weights.chunks import CHUNK_BYTES, Chunk, Spec, add_up
from tensorway.weights.tensors import in_parallel

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
seeds = st.integers(0, 1 << 32)


def as_array(data):
    return np.frombuffer(data, np.uint8)


@quick
@given(seeds, st.lists(st.integers(1, 40), max_size=3), st.sampled_from([1, 2, 4, 16]))
def test_the_checksums_of_any_tiling_add_up_to_that_of_the_whole(seed, shape, itemsize):
    random, spec = np.random.default_rng(seed), Spec("t", "any", itemsize, tuple(shape))
    data = random.integers(0, 256, (*shape, itemsize), np.uint8)
    boxes = [spec.whole()]
    for axis, size in enumerate(shape):
        cut = int(random.integers(size + 1))
        boxes = [
            Chunk(
                spec,
                (*box.start[:axis], start, *box.start[axis + 1 :]),
                (*box.shape[:axis], length, *box.shape[axis + 1 :]),
            )
            for box in boxes
            for start, length in ((0, cut), (cut, size - cut))
            if length
        ]
    parts = [box.checksum(data[box.within(spec.whole())].flatten()) for box in boxes]
    assert add_up(parts) == spec.whole().checksum(data.ravel())


def test_a_checksum_shows_each_bit_and_each_move():
    data = np.random.default_rng(0).integers(0, 256, 3 * 4096, np.uint8)
    variants = [data, np.roll(data, 4096), np.roll(data, 4), data ^ np.tile(np.uint8([0, 0, 0, 128]), len(data) // 4)]
    for bit in range(0, 8 * len(data), 61):
        variants.append(data.copy())
        variants[-1][bit // 8] ^= 1 << bit % 8
    whole = Spec("t", "uint8", 1, data.shape).whole()
    assert len(set(map(whole.checksum, variants))) == len(variants)


def test_the_stored_checksum_and_delta_formats_stay_as_they_are():
    before = (np.arange(10_000) % 251).astype(np.uint8)
    after = before.copy()
    after[[0, 77, 9_999]] += np.uint8([1, 200, 3])
    assert Spec("t", "uint8", 1, before.shape).whole().checksum(before).hex() == "5e9d747e0f4d64472a5988a1a1fec299"
    assert _native.find_delta(before, after, 2, 100).hex() == "0300000002060b810158a2ff0d049dff05"


@pytest.mark.parametrize("shape", [(), (0, 5), (3 * CHUNK_BYTES + 1,), (5, CHUNK_BYTES // 3), (2, 2, CHUNK_BYTES + 1)])
def test_chunks_tile_a_tensor_and_are_bounded(shape):
    spec = Spec("t", "uint8", 1, shape)
    covered = np.zeros(shape, np.uint8)
    for chunk in spec.whole().split():
        assert 0 < chunk.nbytes <= CHUNK_BYTES
        covered[chunk.within(spec.whole())] += 1
    assert (covered == 1).all()


@quick
@given(
    seeds, st.integers(0, 20_000), st.sampled_from([1, 2, 4]), st.sampled_from([0, 0.001, 0.1, 1]), st.integers(1, 32)
)
def test_a_delta_leads_exactly_there_and_back(seed, count, width, share, bits):
    random, dtype = np.random.default_rng(seed), np.dtype(f"u{width}")
    before = random.integers(0, 1 << 8 * width, count, dtype)
    extremes = random.choice(
        [1 << 8 * width - 1, (1 << 8 * width - 1) - 1, *random.integers(-(1 << bits), 1 << bits, 8)], count
    )
    after = before + (extremes * (random.random(count) < share)).astype(dtype)
    delta = _native.find_delta(before.view(np.uint8), after.view(np.uint8), width, 1 << 20)
    assert _native.find_delta(before.view(np.uint8), after.view(np.uint8), width, len(delta) - 1) is None
    held = before.copy()
    assert _native.apply_delta(held.view(np.uint8), as_array(delta), False)
    assert (held == after).all()
    assert _native.apply_delta(held.view(np.uint8), as_array(delta), True)
    assert (held == before).all()


@quick
@given(seeds, st.integers(0, 60))
def test_a_damaged_delta_stays_within_its_chunk(seed, length):
    random = np.random.default_rng(seed)
    before = np.zeros(256, np.uint8)
    delta = as_array(_native.find_delta(before, (random.random(256) < 0.1).astype(np.uint8), 2, 1000)).copy()
    assert length >= len(delta) or not _native.apply_delta(before.copy(), delta[:length], False)
    delta[random.integers(len(delta), size=2)] = random.integers(256, size=2)
    memory = np.zeros(1024, np.uint8)
    _native.apply_delta(memory[384:640], delta, False)
    assert not memory[:384].any()
    assert not memory[640:].any()


def test_no_thread_is_still_at_work_after_an_interrupt(monkeypatch):
    monkeypatch.setattr(host, "cpu_allowance", lambda: 2)
    caller, both, finished = threading.current_thread(), threading.Barrier(2), []

    def work(number):
        both.wait(60)
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        threading.Event().wait(0.05)
        finished.append(number)

    with pytest.raises(KeyboardInterrupt):
        in_parallel(work, range(2))
    assert len(finished) == 1
