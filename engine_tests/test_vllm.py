"""Three real vLLM processes: one without the connector, and two that share a node."""

import psutil
import pytest
import torch
from answers import BLOCK, assert_differs, assert_same, cached, prompt

from support import eventually

# Layers, keys and values, heads, their size, and that of a float. Each head of a block is a value of its own.
BLOCK_BYTES = BLOCK * 2 * 2 * 2 * 32 * 4
PARTS = 2
SMALL_POOL_BLOCKS = 18


@pytest.fixture(scope="module")
def node(start_node):
    return start_node("32MiB")


@pytest.fixture(scope="module")
def plain(engine_of):
    with engine_of() as engine:
        yield engine


@pytest.fixture(scope="module")
def first(engine_of, node):
    """It starts while the node is down, and reads its shared memory."""
    node.kill()
    with engine_of(address=node.address, options={"timeout": 3}) as engine:
        engine.early = engine.generate([prompt("early", 70)]), engine.warnings()
        node.start()
        wait_for_hits(engine)
        yield engine


@pytest.fixture(scope="module")
def second(engine_of, node, first):
    """It uses TCP, prefills in chunks that end inside blocks, and has a pool so small that it preempts."""
    with engine_of(
        address=node.address,
        options={"transport": "tcp", "timeout": 3},
        max_num_batched_tokens=48,
        kv_cache_memory_bytes=SMALL_POOL_BLOCKS * BLOCK_BYTES,
    ) as engine:
        yield engine


@pytest.fixture
def cache(node, first, second):
    with node.client() as client:
        client.clear()
        first.warnings(), second.warnings()
        yield client
    assert first.blocks_in_use() == second.blocks_in_use() == 0


def wait_for_hits(*engines):
    for engine in engines:
        eventually(lambda engine=engine: cached(engine.generate([prompt("probe", BLOCK + 1)], tokens=1))[0], 120)


def test_an_engine_starts_and_answers_without_its_node(first, plain):
    results, warnings = first.early
    assert_same(results, plain.generate([prompt("early", 70)]))
    assert len(warnings) == 1
    assert "Cannot reach" in warnings[0]


@pytest.mark.ci
def test_two_engines_share_a_prefix_and_answer_as_without_it(first, second, plain, cache):
    for seed, (writer, reader) in enumerate([(first, second), (second, first)]):
        shared = prompt(seed, 5 * BLOCK + 7)
        prompts = [shared + prompt("a", 9), shared + prompt("b", 40)]
        results = writer.generate(prompts[:1]) + reader.generate(prompts[1:])
        assert cached(results) == [0, 5 * BLOCK]
        assert_same(results, plain.generate(prompts))
    assert first.warnings() == second.warnings() == []


def test_altered_blocks_change_the_answer(first, second, plain, cache, node):
    prompts = [prompt("control", 4 * BLOCK + 1)]
    expected = first.generate(prompts)
    keys = node.blocks()
    assert cache.exists(keys).sizes == [BLOCK_BYTES // PARTS] * 4 * PARTS
    node.replace(keys, torch.randn(len(keys), BLOCK_BYTES // PARTS // 4).unbind())
    altered = second.generate(prompts)
    assert cached(altered) == [4 * BLOCK]
    assert_differs(altered, expected)


def test_a_reply_is_kept_for_the_next_turn(first, second, plain, cache, node):
    question = prompt("chat", 2 * BLOCK - 5)
    [reply] = first.generate([question], tokens=10)
    turn = [question + reply["tokens"] + prompt("more", BLOCK)]
    before = len(node.blocks())
    results = second.generate(turn, tokens=2)
    assert cached(results) == [2 * BLOCK]
    assert_same(results, plain.generate(turn, tokens=2))
    assert len(node.blocks()) == before + PARTS


def test_a_prompt_of_whole_blocks_leaves_its_last_to_compute(first, second, cache):
    prompts = [prompt("whole", 3 * BLOCK)]
    expected = first.generate(prompts, tokens=1)
    results = second.generate(prompts, tokens=1)
    assert cached(results) == [2 * BLOCK]
    assert_same(results, expected)


def test_only_an_equal_cache_salt_hits(first, second, cache):
    prompts = [prompt("salt", BLOCK + 1)]
    first.generate(prompts, tokens=1, cache_salt="ours")
    hits = [cached(second.generate(prompts, tokens=1, **salt)) for salt in ({}, {"cache_salt": "theirs"})]
    assert hits == [[0], [0]]
    assert cached(second.generate(prompts, tokens=1, cache_salt="ours")) == [BLOCK]


def test_a_request_for_the_prompts_probabilities_is_computed_whole_and_saved(first, cache):
    prompts = [prompt("logprobs", BLOCK + 1)]
    hits = [cached(first.generate(prompts, tokens=1, prompt_logprobs=asked)) for asked in (1, None, 1)]
    assert hits == [[0], [BLOCK], [0]]


def test_preempted_requests_answer_alike_and_store_right_blocks(first, second, plain, cache):
    prompts = [prompt(f"crowd {number}", 4 * BLOCK - 3) for number in range(4)]
    expected = plain.generate(prompts, tokens=14)
    results, preemptions = second.run_counting_preemptions(prompts, tokens=14)
    assert preemptions
    assert_same(results, expected)
    turns = [question + reply["tokens"] for question, reply in zip(prompts, expected, strict=True)]
    results = first.generate(turns, tokens=2)
    assert cached(results) == [4 * BLOCK] * 4
    assert_same(results, plain.generate(turns, tokens=2))


def test_requests_aborted_in_a_load_or_a_save_spoil_nothing(first, second, plain, cache, node):
    loaded, saved, other = (prompt(seed, 4 * BLOCK + 1) for seed in ("loaded", "saved", "other"))
    first.generate([loaded], tokens=1)
    # The node stops, so the load and the save are both under way when their requests go.
    second.before_next_load(f"import os, signal; os.kill({node.process.pid}, signal.SIGSTOP)")
    names = second.add([saved], tokens=200)
    second.step_until_computed(1)
    names += second.add([loaded])
    eventually(lambda: second.step() or psutil.Process(node.process.pid).status() == psutil.STATUS_STOPPED)
    second.step(BLOCK)
    second.abort(names)
    names = second.add([other], tokens=2)
    second.step(1)
    assert psutil.Process(node.process.pid).status() == psutil.STATUS_STOPPED
    node.resume()
    assert_same(second.finish(names), plain.generate([other], tokens=2))
    assert second.blocks_in_use() == 0
    wait_for_hits(second)
    assert_same(first.generate([saved], tokens=2), plain.generate([saved], tokens=2))


@pytest.mark.parametrize("lost", [0, 2])
def test_a_block_that_goes_after_its_lookup_is_recomputed_and_stored_again(first, second, cache, node, lost):
    prompts = [prompt(f"evicted {lost}", 4 * BLOCK + 1)]
    expected = first.generate(prompts)
    second.before_next_load(node.deleting(f"keys[{lost * PARTS}]"))
    assert_same(second.generate(prompts), expected)
    results = first.generate(prompts)
    assert cached(results) == [4 * BLOCK]
    assert_same(results, expected)


def test_blocks_of_the_wrong_size_are_recomputed_and_replaced(first, second, cache, node):
    prompts = [prompt("misfit", 2 * BLOCK + 1)]
    expected = first.generate(prompts)
    keys = node.blocks()
    node.replace(keys, [b"short"] * len(keys))
    assert_same(second.generate(prompts), expected)
    assert cache.exists(keys).sizes == [BLOCK_BYTES // PARTS] * 2 * PARTS


@pytest.mark.parametrize("victim", ["first", "second"])
def test_a_node_killed_between_lookup_and_load_costs_a_recompute_and_one_warning(first, second, cache, node, victim):
    engine, other = (first, second) if victim == "first" else (second, first)
    prompts = [prompt(f"killed {victim}", 3 * BLOCK + 1), prompt("new", 2 * BLOCK)]
    expected = other.generate(prompts[:1]) + other.generate(prompts[1:], cache_salt="apart")
    engine.before_next_load(f"import os, time; os.kill({node.process.pid}, 9); time.sleep(1)")
    assert_same(engine.generate(prompts), expected)
    assert node.process.wait() == -9
    assert_same(engine.generate(prompts), expected)
    assert len(engine.warnings()) == 1
    node.start()
    wait_for_hits(first, second)
    assert cached(engine.generate(prompts[:1], tokens=1)) == [3 * BLOCK]


def test_a_node_killed_in_the_middle_of_a_prefill_changes_no_answer(first, second, plain, cache, node):
    prompts = [prompt("midway", 6 * BLOCK)]
    names = second.add(prompts)
    second.step_until_computed(2 * BLOCK)
    node.kill()
    assert_same(second.finish(names), plain.generate(prompts))
    assert len(second.warnings()) == 1
    node.start()
    wait_for_hits(first, second)


def test_a_frozen_node_costs_a_recompute_and_one_warning(first, second, plain, cache, node):
    prompts = [prompt("frozen", 2 * BLOCK + 1)]
    expected = plain.generate(prompts)
    node.pause()
    for engine in (first, second):
        assert_same(engine.generate(prompts) + engine.generate(prompts), expected * 2)
        assert len(engine.warnings()) == 1
    node.resume()
    wait_for_hits(first, second)


def test_a_frozen_node_holds_up_no_request_that_is_running(engine_of, node, cache):
    with engine_of(address=node.address, options={"transport": "tcp", "timeout": 600}) as engine:
        running = engine.add([prompt("running", BLOCK)], tokens=40)
        engine.step_until_computed(BLOCK)
        node.pause()
        try:
            waiting = engine.add([prompt("waiting", 2 * BLOCK)])
            assert len(engine.finish(running)[0]["tokens"]) == 40
            assert not engine.is_finished(waiting[0])
        finally:
            node.resume()
        assert cached(engine.finish(waiting)) == [0]


def test_a_node_too_small_for_a_prompt_keeps_its_start_and_changes_no_answer(start, start_node):
    small = start_node("1MiB")
    prompts = [prompt("full", 48 * BLOCK + 1)]
    engine = start(address=small.address, max_model_len=2048)
    results = engine.generate(prompts) + engine.generate(prompts)
    assert_same(results[1:], results[:1])
    assert 0 < cached(results)[1] < 48 * BLOCK
