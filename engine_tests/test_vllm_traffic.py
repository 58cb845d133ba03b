"""Seeded random traffic on a crowded engine, with aborts, evictions, pauses and hand-overs at any moment."""

import random

import pytest
from answers import BLOCK, assert_same, cached, prompt
from vllm_process import SCHEDULE_AHEAD

ROUNDS = 40


def forking_prompts(chance):
    prompts = [prompt("root", BLOCK)]
    while len(prompts) < ROUNDS:
        start = chance.choice(prompts)[: chance.randrange(BLOCK, 8 * BLOCK)]
        prompts.append(start + prompt(len(prompts), chance.randrange(1, 3 * BLOCK)))
    return prompts


@pytest.mark.parametrize("prelude", [None, SCHEDULE_AHEAD], ids=["in step", "a step ahead"])
@pytest.mark.parametrize("kind", ["llama", "gemma3", "mistral", "llama4"])
def test_no_answer_changes_and_nothing_is_left_behind(start, node, kind, prelude):
    chance = random.Random(f"{kind} {bool(prelude)}")
    crowded = {"num_gpu_blocks_override": 30, "max_model_len": 12 * BLOCK, "max_num_batched_tokens": 80}
    engine = start(kind, prelude=prelude, enable_prefix_caching=True, options={"timeout": 1}, **crowded)
    other, plain = start(kind), start(kind, address=None)
    prompts, kept = forking_prompts(chance), {}
    with node.client() as cache:
        for tokens in prompts:
            transfer = None
            if chance.random() < 0.3:
                transfer = other.generate([tokens], tokens=1, transfer={"do_remote_decode": True})[0]["transfer"]
            kept[engine.add([tokens], tokens=12, transfer=transfer)[0]] = tokens
            engine.step(chance.randrange(6))
            match chance.randrange(12):
                case 0 | 1:
                    engine.abort([name := chance.choice(list(kept))])
                    del kept[name]
                case 2 | 3:
                    keys = node.blocks()
                    cache.delete(chance.sample(keys, len(keys) // 10))
                case 4:
                    # A server, too, ends the steps that are under way before it sleeps.
                    engine.run("llm.sleep(0, mode='keep'), server.step(2), llm.sleep(1, mode='keep'), llm.wake_up()")
    expected = plain.generate(list(kept.values()), tokens=12)
    assert_same(engine.finish(list(kept)), expected)
    assert engine.blocks_in_use() == other.blocks_in_use() == 0
    assert engine.requests_remembered() == 0

    # The next turns read what the crowded engine stored.
    turns = [tokens + reply["tokens"] for tokens, reply in zip(kept.values(), expected, strict=True)]
    assert_same(results := other.generate(turns, tokens=2), plain.generate(turns, tokens=2))
    assert any(cached(results))
