"""Real vLLM on tiny random models: what keys cover, several ranks, drafts, other connectors, and refusals."""

import shutil

import msgspec
import pytest
import tiny_models
import transformers
import zmq
from answers import BLOCK, assert_differs, assert_same, cached, needs_old_runner, prompt
from vllm_process import MODEL, SCHEDULE_AHEAD, EngineError, connector

from support import eventually

PROMPTS = [prompt("tiny", 5 * BLOCK + 3)]
HIT = [5 * BLOCK]
CAPTION = [prompt("caption", 2 * BLOCK + 5)]
REFERENCE_MLA = {"attention_backend": "CPU_MLA", "block_size": 16}
# A later stage's buffers are made in a warm-up, which an eager engine on a CPU skips.
WITH_STAGES = """
from vllm.v1.worker.cpu_model_runner import CPUModelRunner as Runner

def load(runner, *arguments, usual=Runner.load_model, **options):
    usual(runner, *arguments, **options)
    runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(512, runner.dtype, runner.device)

Runner.load_model = load
"""


def miss_then_hit(engine, hit=HIT, **options):
    computed, loaded = engine.generate(PROMPTS, **options), engine.generate(PROMPTS, **options)
    assert (cached(computed), cached(loaded)) == ([0], hit)
    assert_same(loaded, computed)
    return computed


def test_the_same_weights_hit_from_any_folder_and_in_a_server(tiny, start, tmp_path):
    expected = miss_then_hit(start())
    # Here the scheduler has a process of its own, as in a server, and vLLM's own prefix cache is on.
    copy = str(shutil.copytree(tiny("llama"), tmp_path / "copy"))
    engine = start(copy, enable_prefix_caching=True, seed=3, environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})
    results = engine.generate([PROMPTS[0][: 2 * BLOCK] + prompt("fork", 5)]) + engine.generate(PROMPTS)
    assert cached(results) == [2 * BLOCK, *HIT]
    assert_same(results[1:], expected)


@pytest.mark.parametrize(
    "setting",
    [
        {"dtype": "float16"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"additional_config": {"of_a_plugin": 1}},
        {"environment": {"VLLM_FLOAT32_MATMUL_PRECISION": "high"}},
        {"environment": {"VLLM_PLUGINS": "tensorway"}},
        {"options": {"salt": "ours"}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_another_setting_never_hits(start, setting):
    start(dtype="bfloat16").generate(PROMPTS)
    miss_then_hit(start(**{"dtype": "bfloat16", **setting}))


@pytest.mark.parametrize("replicas", [1, 2])
def test_two_engines_keep_hitting_through_the_loss_of_a_node(start, start_node, replicas):
    nodes = [start_node("32MiB") for _ in range(3)]
    address = ",".join(node.address for node in nodes)
    first, second = (start("gemma3", address, options={"replicas": replicas}) for _ in range(2))
    prompts = [prompt(f"cluster {number}", 5 * BLOCK + 3) for number in range(8)]
    expected = first.generate(prompts)
    max(nodes, key=lambda node: len(node.blocks())).kill()
    assert_same(results := second.generate(prompts), expected)
    # With one copy, what the node held is lost, and is stored again on the others.
    assert (cached(results) == HIT * 8) == (replicas == 2)
    assert_same(results := first.generate(prompts), expected)
    assert cached(results) == HIT * 8


def test_engines_with_one_rank_and_with_two_share_both_ways(start, node):
    one, two = start(), start(tensor_parallel_size=2)
    expected = one.generate(PROMPTS)
    assert_same(results := two.generate(PROMPTS), expected)
    assert cached(results) == HIT
    other = [prompt("from two", 3 * BLOCK + 1)]
    expected_other = two.generate(other)
    assert_same(results := one.generate(other), expected_other)
    assert cached(results) == [3 * BLOCK]

    # One rank's load fails, and the other's does not.
    keys = [key for key in node.blocks() if key.endswith(".1")]
    node.replace(keys, [b"short"] * len(keys))
    assert_same(two.generate(PROMPTS), expected)
    assert_same(results := two.generate(PROMPTS), expected)
    assert cached(results) == HIT
    assert two.blocks_in_use() == 0


def test_ranks_that_hold_the_same_head_store_it_once(start, node):
    expected = start(tensor_parallel_size=4).generate(PROMPTS)
    assert len(node.blocks()) == 5 * 2
    follower = start()
    assert_same(results := follower.generate(PROMPTS), expected)
    assert cached(results) == HIT

    # The record by which they agreed on a name is evicted, and an engine like the follower joins.
    [record] = set(node.listing()) - set(node.blocks())
    exec(node.deleting(repr(record)))
    assert record not in node.listing()
    eventually(lambda: follower.generate(PROMPTS, tokens=1) and record in node.listing(), 60)
    assert cached(start().generate(PROMPTS)) == HIT


@needs_old_runner("pipeline stages")
def test_pipeline_stages_each_keep_their_own_layers(start):
    expected = start(address=None).generate(PROMPTS)
    assert_same(miss_then_hit(start(pipeline_parallel_size=2, prelude=WITH_STAGES)), expected)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3-next"])
def test_a_scheduler_that_runs_a_step_ahead_stores_the_same_kv(start, kind):
    ahead, judge = start(kind, prelude=SCHEDULE_AHEAD), start(kind)
    assert ahead.run("type(server.scheduler).__name__") == "AsyncScheduler"
    size = ahead.run("server.scheduler.block_size")
    question = prompt("ahead", 2 * size - 5)
    [reply] = ahead.generate([question], tokens=16)
    for engine in (ahead, judge):
        assert engine.reset()
        [resumed] = engine.generate([question + reply["tokens"][:6]], tokens=10)
        assert (resumed["cached"], resumed["tokens"]) == (2 * size, reply["tokens"][6:])
    assert ahead.blocks_in_use() == 0


@needs_old_runner("latent attention")
def test_ranks_share_one_copy_of_latent_kv(start, node):
    transfer = connector(node.address, timeout=20) | {"kv_connector_module_path": "any_back_end"}
    engine = start("deepseek", tensor_parallel_size=2, kv_transfer_config=transfer, **REFERENCE_MLA)
    question = PROMPTS[0][: 5 * BLOCK]
    [reply] = engine.generate([question])
    assert len(node.blocks()) == 5 * BLOCK // 16
    # With one token left to compute, the same kernel reads the loaded KV as read the computed.
    [resumed] = engine.generate([question + reply["tokens"][:1]], tokens=7)
    assert ([resumed["cached"]], resumed["tokens"]) == (HIT, reply["tokens"][1:])


@needs_old_runner("drafts")
def test_windowed_and_full_layers_together_with_drafts(start):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    engine = start("gemma3", speculative_config=drafts)
    [reply] = miss_then_hit(engine, tokens=2 * BLOCK)
    turn = [PROMPTS[0] + reply["tokens"]]
    results = engine.generate(turn)
    assert cached(results) == [7 * BLOCK]
    assert_same(results, engine.generate(turn, cache_salt="apart"))


@needs_old_runner("drafts")
def test_a_block_whose_eagle_draft_read_another_next_token_never_hits(start, tmp_path):
    engine = start(
        speculative_config={"method": "eagle", "model": tiny_models.save_eagle(tmp_path), "num_speculative_tokens": 2}
    )
    miss_then_hit(engine)
    fork = [PROMPTS[0][: 3 * BLOCK] + prompt("fork", 5)]
    results = engine.generate(fork)
    assert cached(results) == [2 * BLOCK]
    assert_same(results, engine.generate(fork, cache_salt="apart"))


def save_blip(folder, **processing):
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.Blip2Config(
        vision_config=small | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        qformer_config=small | {"encoder_hidden_size": 64},
        text_config=tiny_models.SIZES
        | {"model_type": "llama", "vocab_size": 50_304, "architectures": ["LlamaForCausalLM"]},
        num_query_tokens=BLOCK,
        image_token_index=len(tokenizer),
    )
    transformers.set_seed(0)
    transformers.Blip2ForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.BlipImageProcessor(size={"height": 32, "width": 32}, **processing)
    transformers.Blip2Processor(images, tokenizer, num_query_tokens=BLOCK).save_pretrained(folder)
    return str(folder)


def test_another_image_never_hits(start, tmp_path):
    model = save_blip(tmp_path / "blip")
    engine = start(model, skip_tokenizer_init=False)
    red, blue, again = (engine.generate(CAPTION, image=colour) for colour in ("red", "blue", "red"))
    assert cached(red + blue + again) == [0, 0, 3 * BLOCK]
    assert_same(again, red)
    engine = start(model, skip_tokenizer_init=False, mm_processor_cache_gb=0)
    assert cached(engine.generate(CAPTION, image="red")) == [0]
    assert "not hashing" in engine.warnings()[0]


def test_images_that_vllm_keeps_in_shared_memory_are_not_confused(start, tmp_path):
    model = save_blip(tmp_path / "blip")
    shared = {"skip_tokenizer_init": False, "mm_processor_cache_type": "shm", "mm_processor_cache_gb": 0.25}
    # Each engine's first image lies at the same address.
    answers = []
    for colour in ("red", "blue"):
        with start(model, distributed_executor_backend="mp", **shared) as engine:
            answers.append(engine.generate(CAPTION, image=colour, multi_modal_uuids={"image": ["photo"]}))
            assert "keeps them from its scheduler" in engine.warnings()[0]
    assert cached(answers[1]) == [0]
    assert_differs(*answers)


@pytest.mark.parametrize(
    ("colour", "fields", "processing"),
    [("blue", {"multi_modal_uuids": {"image": ["photo"]}}, {}), ("red", {}, {"image_mean": [1, 0, 1]})],
    ids=["another image under one uuid", "another processor in one folder"],
)
def test_an_image_goes_by_what_the_model_is_given(start, tmp_path, colour, fields, processing):
    def answer(colour, **settings):
        with start(str(tmp_path / "blip"), skip_tokenizer_init=False, **settings) as engine:
            return engine.generate(CAPTION, image=colour, **fields)

    save_blip(tmp_path / "blip")
    earlier = answer("red")
    save_blip(tmp_path / "blip", **processing)
    assert_differs(expected := answer(colour, address=None), earlier)
    assert_same(results := answer(colour) + answer(colour), expected * 2)
    assert cached(results) == [0, 3 * BLOCK]


def test_an_image_that_earlier_weights_encoded_spoils_no_kv(start, tmp_path):
    model = save_blip(tmp_path / "blip")
    engine, judge, plain = (start(model, skip_tokenizer_init=False, **rest) for rest in ({}, {}, {"address": None}))
    engine.generate(CAPTION, image="red")
    for each in (engine, judge, plain):
        each.run("llm.apply_model(lambda model: model.query_tokens.data[..., ::2].add_(3) is None)")
        assert each.reset()
    # vLLM's encoder cache outlives that reset.
    assert_differs(engine.generate(CAPTION, image="red"), expected := plain.generate(CAPTION, image="red"))
    assert_same(judge.generate(CAPTION, image="red"), expected)
    assert "reset_encoder_cache" in engine.warnings()[0]
    engine.run("server.engine.reset_encoder_cache()")
    assert engine.reset()
    other = [prompt("other caption", 2 * BLOCK + 5)]
    engine.generate(other, image="red")
    assert cached(judge.generate(other, image="red")) == [3 * BLOCK]


def test_under_multiconnector_an_eviction_after_the_lookup_costs_a_recompute(start, node):
    inner = {"connectors": [connector(node.address, timeout=20)]}
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": inner}
    engine = start("gemma3", kv_transfer_config=multi, disable_log_stats=False)
    expected = miss_then_hit(engine)
    engine.before_next_load(node.deleting("keys[0]"))
    assert_same(engine.generate(PROMPTS), expected)
    assert engine.metrics()["vllm:tensorway_failures_total:load"] == 1
    assert engine.reset(connector=True)


def test_what_another_connector_fails_to_load_within_a_step_is_not_stored(start, node):
    failing = {"kv_connector": "FailsOnce", "kv_connector_module_path": "other_connector", "kv_role": "kv_both"}
    inner = {"connectors": [failing, connector(node.address, timeout=20)]}
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": inner}
    start(kv_transfer_config=multi).generate(PROMPTS)
    assert_same(start().generate(PROMPTS), start(address=None).generate(PROMPTS))


def test_metrics_count_what_moved_and_name_its_source(start, node):
    engine = start(disable_log_stats=False)
    miss_then_hit(engine)
    with node.client() as cache:
        stored = sum(cache.exists(node.blocks()).sizes)
    metrics = engine.metrics()
    assert metrics["vllm:tensorway_bytes_total:save"] == metrics["vllm:tensorway_bytes_total:load"] == stored
    assert all(metrics[f"vllm:tensorway_seconds_total:{call}"] > 0 for call in ("lookup", "load", "save"))
    assert not any(count for name, count in metrics.items() if name.startswith("vllm:tensorway_failures_total"))
    assert [count for name, count in metrics.items() if name.endswith("_total:host")] == HIT


def test_stored_blocks_are_published_under_the_hashes_that_vllm_gives_them(start, tmp_path):
    endpoint = f"ipc://{tmp_path}/events"
    events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
    engine = start(enable_prefix_caching=True, kv_events_config=events)
    stored = {}
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.subscribe("")
        subscriber.connect(endpoint)
        seeds = iter(range(1000))
        # A subscriber misses what is sent before it has joined.
        eventually(lambda: engine.generate([prompt(next(seeds), BLOCK)], tokens=1) and subscriber.poll(100), 120)
        engine.generate(PROMPTS, tokens=1)
        while len(stored) < 2 and subscriber.poll(60_000):
            batch = msgspec.msgpack.decode(subscriber.recv_multipart()[-1])[1]
            stored |= {each["medium"]: each for each in batch if each.get("token_ids") == PROMPTS[0][: 5 * BLOCK]}
    ours = stored.pop("STORAGE")
    [theirs] = stored.values()
    for field in ("block_hashes", "parent_block_hash", "block_size", "group_idx"):
        assert ours.get(field) == theirs.get(field)


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        pytest.param("deepseek", REFERENCE_MLA, "CPU_MLA gives another", marks=needs_old_runner("latent attention")),
        ("qwen3-next", {"enable_prefix_caching": False}, "Add --enable-prefix-caching"),
    ],
)
def test_an_engine_that_could_not_resume_is_refused_at_start_up(start, model, settings, cause):
    with pytest.raises(EngineError, match=cause):
        start(model, **settings).warnings()


def test_a_back_end_whose_blocks_have_another_shape_is_refused_at_start_up(start):
    prelude = """
from tensorway.engines.vllm import TensorwayConnector

def register(connector, caches, usual=TensorwayConnector.register_kv_caches):
    usual(connector, {name: cache[None] for name, cache in caches.items()})

TensorwayConnector.register_kv_caches = register
"""
    with pytest.raises(EngineError, match="Choose another attention back end"):
        start(prelude=prelude).warnings()


@pytest.mark.parametrize(
    "change",
    [
        "del base.SupportsHMA",
        "del base.KVConnectorBase_V1.has_pending_push_work",
        "from vllm.v1.core.kv_cache_manager import KVCacheManager; del KVCacheManager.reset_prefix_cache",
    ],
)
def test_a_version_that_does_not_fit_is_told_the_supported_ones(start, change):
    prelude = f"from vllm.distributed.kv_transfer.kv_connector.v1 import base; {change}"
    with pytest.raises(EngineError, match=r"UnsupportedEngineError: TensorwayConnector supports vLLM 0.32 to"):
        start(prelude=prelude).warnings()
