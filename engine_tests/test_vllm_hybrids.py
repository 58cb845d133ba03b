"""Models with several groups of KV: windows and states beside full attention."""

import pytest
import torch
from answers import BLOCK, assert_differs, assert_same, cached, needs_old_runner, prompt

from support import eventually

GRANITE = pytest.param("granite", marks=needs_old_runner("Mamba2"))
STATES = [
    pytest.param(kind, marks=needs_old_runner("its states")) for kind in ("nemotron-h", "falcon-h1", "mamba2", "lfm2")
]
KINDS = [pytest.param("qwen3-next", marks=pytest.mark.ci), GRANITE, *STATES, "gpt-oss", "gemma3", "mistral", "llama4"]


def block_size(engine):
    return engine.run("server.scheduler.block_size")


def groups(engine):
    return engine.run(
        "[type(each).__name__ for each in server.scheduler.kv_cache_manager.coordinator.single_type_managers]"
    )


def states(node, engine):
    numbers = [str(number) for number, kind in enumerate(groups(engine)) if kind == "MambaManager"]
    return [key for key in node.blocks() if key.rpartition("/")[2].partition(".")[0] in numbers]


def check(engine, plain, tokens, hit, **options):
    """Prompts end just after a boundary, since after a long tail even a zeroed state changes nothing."""
    results = engine.generate([tokens], **options)
    assert plain.reset()
    assert_same(results, plain.generate([tokens], **options))
    assert cached(results) == [hit]
    assert engine.reset()
    return results[0]["tokens"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_process_resumes_with_the_same_answer(start, kind):
    first, second, plain = start(kind), start(kind), start(kind, address=None)
    size = block_size(first)
    assert len(groups(first)) == len(groups(plain))
    tokens = prompt(kind, 4 * size + 3)
    check(first, plain, tokens, 0)
    check(second, plain, tokens, 4 * size)
    assert first.warnings() == second.warnings() == []
    assert first.blocks_in_use() == second.blocks_in_use() == 0


@pytest.mark.parametrize("kind", ["qwen3-next", GRANITE])
def test_one_state_is_stored_and_altering_it_changes_the_answer(start, node, kind):
    engine = start(kind)
    prompts = [prompt("control", 2 * block_size(engine) + 3)]
    expected = engine.generate(prompts)
    keys = states(node, engine)
    assert len({key.rpartition("/")[0] for key in keys}) == 1
    with node.client() as cache:
        node.replace(keys, [torch.zeros(size, dtype=torch.uint8) for size in cache.exists(keys).sizes])
    assert engine.reset()
    assert_differs(engine.generate(prompts), expected)


@pytest.mark.parametrize("kind", ["qwen3-next", GRANITE])
def test_engines_with_one_rank_and_with_two_share_states_both_ways(start, kind):
    one, two = start(kind), start(kind, tensor_parallel_size=2)
    size = block_size(one)
    for writer, reader in ((one, two), (two, one)):
        prompts = [prompt(writer is one, size + 2)]
        [expected], [resumed] = writer.generate(prompts, tokens=1), reader.generate(prompts, tokens=1)
        assert (resumed["cached"], resumed["tokens"]) == (size, expected["tokens"])
        # Two ranks round otherwise than one.
        assert resumed["logprob"] == pytest.approx(expected["logprob"], abs=0.1)


@pytest.mark.parametrize("kind", ["qwen3-next", "gemma3"])
def test_a_turn_resumes_from_the_end_of_the_reply_before(start, kind):
    first, second = start(kind), start(kind, enable_prefix_caching=True)
    size = block_size(first)
    question = prompt("turn", 3 * size - 5)
    [reply] = first.generate([question], tokens=16)
    # Within its reply, the first engine went through the same state and the same window.
    [resumed] = second.generate([question + reply["tokens"][:6]], tokens=10)
    assert (resumed["cached"], resumed["tokens"]) == (3 * size, reply["tokens"][6:])


@pytest.mark.parametrize("kind", ["qwen3-next", "gemma3", "mistral"])
def test_a_system_prompt_is_shared_once_two_conversations_have_forked_from_it(start, kind):
    engine, plain = start(kind), start(kind, address=None)
    size = block_size(engine)
    system = prompt("system", 3 * size)
    for number in (1, 2):
        assert cached(engine.generate([system + prompt(number, 2 * size + 3)])) == [0]
        assert engine.reset()
    check(start(kind), plain, system + prompt(3, 3), 3 * size)


@pytest.mark.parametrize("when", ["before the lookup", "after the lookup"])
def test_a_lost_state_falls_back_to_an_earlier_boundary(start, node, when):
    engine, plain = start("qwen3-next"), start("qwen3-next", address=None)
    size = block_size(engine)
    tokens = prompt("lost", 2 * size + 3)
    check(engine, plain, tokens[: size + 3], 0)
    earlier = states(node, engine)
    check(engine, plain, tokens, size)
    lost = next(key for key in states(node, engine) if key not in earlier)
    if when == "before the lookup":
        exec(node.deleting(repr(lost)))
    else:
        engine.before_next_load(node.deleting(repr(lost)))
    results = engine.generate([tokens])
    assert plain.reset()
    assert_same(results, plain.generate([tokens]))
    # From 0.36, vLLM loads nothing more for a request whose load has failed.
    retries = when == "before the lookup" or engine.run("__import__('vllm').__version_tuple__ < (0, 36)")
    assert cached(results) == [size if retries else 0]
    assert engine.reset()
    check(engine, plain, tokens, 2 * size)


def test_a_failed_load_that_took_most_of_the_pool_is_followed_by_another(start, node):
    tight = {"num_gpu_blocks_override": 30, "max_model_len": 12 * BLOCK, "max_num_batched_tokens": 80}
    engine, tokens = start("gemma3", **tight), prompt("tight", 11 * BLOCK + 3)
    engine.generate([tokens[: 9 * BLOCK + 3]])
    expected = engine.generate([tokens])
    engine.before_next_load(node.deleting("keys[-1]"))
    assert_same(engine.generate([tokens]), expected)


def test_a_window_model_stores_and_loads_only_what_a_hit_needs(start, node):
    engine = start("gemma3", max_model_len=4200, disable_log_stats=False)
    prompts = [prompt("long", 4096 + 1)]
    expected = engine.generate(prompts, tokens=2)
    assert_same(results := engine.generate(prompts, tokens=2), expected)
    assert cached(results) == [4096]
    # One full layer, and two with a window of 64 tokens, of which the new token is one.
    needed = (4096 + 2 * 63) * 2 * 2 * 32 * 4
    for operation in ("save", "load"):
        assert needed <= engine.metrics()[f"vllm:tensorway_bytes_total:{operation}"] <= 1.01 * needed


def test_a_retention_interval_keeps_more_checkpoints(start):
    engine, plain = start("gemma3", prefix_cache_retention_interval=4 * BLOCK), start("gemma3", address=None)
    tokens = prompt("interval", 12 * BLOCK + 3)
    check(engine, plain, tokens, 0)
    check(engine, plain, tokens[: 6 * BLOCK] + prompt("fork", 3), 4 * BLOCK)


def test_states_survive_chunks_preemptions_aborts_and_a_killed_node(start, node):
    plain = start("qwen3-next", address=None)
    size = block_size(plain)
    engine = start("qwen3-next", max_num_batched_tokens=size + 8, num_gpu_blocks_override=13, max_model_len=3 * size)
    prompts = [prompt(f"crowd {number}", 2 * size - 20) for number in range(3)]
    results, preemptions = engine.run_counting_preemptions(prompts, tokens=60)
    assert preemptions
    judge = start("qwen3-next")
    for question, reply in zip(prompts, results, strict=True):
        [resumed] = judge.generate([question + reply["tokens"][:21]], tokens=1)
        # A state that was decoded token by token rounds unlike one that was prefilled, so the other decodes it too.
        [before], [after] = (plain.reset() and plain.generate([question], tokens=count) for count in (21, 22))
        assert (resumed["cached"], resumed["tokens"]) == (2 * size, after["tokens"][21:])
        assert resumed["logprob"] == pytest.approx(after["logprob"] - before["logprob"], abs=2e-2)

    aborted = prompt("aborted", 2 * size + 3)
    names = engine.add([aborted])
    engine.step_until_computed(2 * size)
    engine.abort(names)
    assert engine.blocks_in_use() == 0
    check(judge, plain, aborted, 2 * size)

    assert engine.reset()
    engine.before_next_load(f"import os, time; os.kill({node.process.pid}, 9); time.sleep(1)")
    check(engine, plain, aborted, 0)
    node.process.wait()
    node.start()
    eventually(lambda: engine.reset() and cached(engine.generate([aborted])) == [2 * size], 60)
    assert engine.blocks_in_use() == 0
