"""Real vLLM on tiny random models: what keys cover, other kinds of attention, several ranks, and refusals."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from answers import BLOCK, assert_same, cached, prompt
from vllm_process import MODEL, Engine, EngineError, connector

import tensorway
from support import eventually

SIZES = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    # Large enough for the answer to depend on the whole prompt.
    "initializer_range": 0.2,
}
PROMPTS = [prompt("tiny", 5 * BLOCK + 3)]
HIT = [5 * BLOCK]
REFERENCE_MLA = {"attention_backend": "CPU_MLA", "block_size": 16}


@pytest.fixture
def save(tmp_path):
    def save(config, name="model", seed=0):
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    return save


@pytest.fixture
def start(node):
    def start(model, *, options=(), environment=(), **arguments):
        defaults = {
            "skip_tokenizer_init": True,
            "block_size": BLOCK,
            "max_model_len": 512,
            "kv_cache_memory_bytes": 16 << 20,
            "kv_transfer_config": connector(node.address, timeout=20, **dict(options)),
        }
        return Engine(model=model, environment={"OMP_NUM_THREADS": "1", **dict(environment)}, **defaults | arguments)

    return start


def llama(kv_heads=2):
    return transformers.LlamaConfig(**SIZES, num_key_value_heads=kv_heads)


def miss_then_hit(engine, hit=HIT, **options):
    computed, loaded = engine.generate(PROMPTS, **options), engine.generate(PROMPTS, **options)
    assert (cached(computed), cached(loaded)) == ([0], hit)
    assert_same(loaded, computed)
    return computed


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    layer = "base_model.model.model.layers.0.self_attn.v_proj"
    weights = {f"{layer}.lora_A.weight": torch.randn(8, 128) / 4, f"{layer}.lora_B.weight": torch.randn(64, 8) / 4}
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")


def test_the_same_weights_hit_from_any_folder_and_nothing_else_does(save, start, tmp_path):
    model = save(llama())
    with start(model) as engine:
        expected = miss_then_hit(engine)
    # Here the scheduler has a process of its own, as in a server, and vLLM's own prefix cache is on.
    copy = str(shutil.copytree(model, tmp_path / "copy"))
    with start(copy, enable_prefix_caching=True, environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as engine:
        longer = [PROMPTS[0][: 2 * BLOCK] + prompt("fork", 5), *PROMPTS]
        results = engine.generate(longer[:1]) + engine.generate(longer[1:])
        assert cached(results) == [2 * BLOCK, *HIT]
        assert_same(results[1:], expected)
        assert eventually(lambda: engine.reset(connector=True))
        assert cached(engine.generate(PROMPTS)) == [0]
    # A new revision, in the old one's folder.
    with start(save(llama(), seed=1)) as engine:
        assert miss_then_hit(engine) != expected


def test_another_dtype_of_the_same_size_or_another_adapter_never_hits(save, start, tmp_path):
    model, folder = save(llama()), tmp_path / "adapter"

    def hits(engine, lora=None):
        return cached(engine.generate(PROMPTS, tokens=1, lora=lora) + engine.generate(PROMPTS, tokens=1, lora=lora))

    with start(model, dtype="float16", enable_lora=True) as engine:
        assert hits(engine) == [0, *HIT]
    with start(model, dtype="bfloat16", enable_lora=True) as engine:
        assert hits(engine) == [0, *HIT]
        write_adapter(folder, seed=1)
        assert hits(engine, ["adapter", 1, str(folder)]) == [0, *HIT]
        write_adapter(folder, seed=2)
        assert hits(engine, ["adapter", 2, str(folder)]) == [0, *HIT]
        # Its workers still hold the first weights under this number.
        assert hits(engine, ["adapter", 1, str(folder)]) == [0, 0]
        [warning] = engine.warnings()
        assert "its files have changed" in warning


def test_a_cluster_needs_only_its_address(save, start, node, start_node):
    other = start_node("32MiB")
    with start(save(llama()), kv_transfer_config=connector(f"{node.address},{other.address}", timeout=20)) as engine:
        computed = miss_then_hit(engine)
        assert len(node.listing() + other.listing()) == 5
        other.kill()
        assert_same(engine.generate(PROMPTS), computed)


def test_each_tensor_parallel_rank_keeps_its_own_part(save, start, node):
    with start(save(llama()), tensor_parallel_size=2) as engine:
        expected = miss_then_hit(engine)
        keys = node.listing()
        assert sorted(key.rpartition("/")[2] for key in keys) == ["0.0"] * 5 + ["0.1"] * 5
        # One rank's load fails, and the other's does not.
        with tensorway.connect(node.address, namespace="vllm") as cache:
            cache.put([max(keys)], [b"short"])
        assert_same(engine.generate(PROMPTS), expected)
        assert_same(results := engine.generate(PROMPTS), expected)
        assert cached(results) == HIT
        assert engine.blocks_in_use() == 0


def latent():
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    return transformers.DeepseekV2Config(**SIZES, **widths, q_lora_rank=None, first_k_dense_replace=2)


def test_ranks_share_one_copy_of_latent_kv(save, start, node):
    transfer = connector(node.address, timeout=20) | {"kv_connector_module_path": "any_back_end"}
    with start(save(latent()), tensor_parallel_size=2, kv_transfer_config=transfer, **REFERENCE_MLA) as engine:
        question = PROMPTS[0][: 5 * BLOCK]
        [reply] = engine.generate([question])
        assert {key.rpartition("/")[2] for key in node.listing()} == {"0.0"}
        # With one token left to compute, the same kernel reads the loaded KV as read the computed.
        [resumed] = engine.generate([question + reply["tokens"][:1]], tokens=7)
        assert ([resumed["cached"]], resumed["tokens"]) == (HIT, reply["tokens"][1:])


def test_a_back_end_that_cannot_resume_is_refused_at_start_up(save, start):
    with start(save(latent()), **REFERENCE_MLA) as engine, pytest.raises(EngineError, match="CPU_MLA gives another"):
        engine.warnings()


def test_a_sliding_window_loads_only_its_own_blocks(save, start, node):
    config = transformers.MistralConfig(**SIZES, num_key_value_heads=2, sliding_window=2 * BLOCK)
    with start(save(config), max_num_batched_tokens=48, max_num_seqs=8) as engine:
        expected = miss_then_hit(engine)
        engine.before_next_load(
            "assert len(load.keys) < 5; import tensorway; "
            f"tensorway.connect({node.address!r}, namespace='vllm').delete([load.keys[-1] + '/0.0'])"
        )
        assert_same(engine.generate(PROMPTS), expected)
        assert engine.blocks_in_use() == 0


def test_windowed_and_full_layers_together_with_drafts(save, start):
    # Its layers alternate.
    config = transformers.Gemma2Config(**SIZES, num_key_value_heads=2, head_dim=32, sliding_window=BLOCK)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    with start(save(config), speculative_config=drafts) as engine:
        [reply] = miss_then_hit(engine, tokens=2 * BLOCK)
        turn = [PROMPTS[0] + reply["tokens"]]
        results = engine.generate(turn)
        assert cached(results) == [7 * BLOCK]
        assert_same(results, engine.generate(turn, cache_salt="apart"))


def test_another_image_never_hits(start, tmp_path):
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.Blip2Config(
        vision_config=small | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        qformer_config=small | {"encoder_hidden_size": 64},
        text_config=SIZES | {"model_type": "llama", "vocab_size": 50_304, "architectures": ["LlamaForCausalLM"]},
        num_query_tokens=BLOCK,
        image_token_index=len(tokenizer),
    )
    model = str(tmp_path / "blip")
    transformers.Blip2ForConditionalGeneration(config).save_pretrained(model)
    images = transformers.BlipImageProcessor(size={"height": 32, "width": 32})
    transformers.Blip2Processor(images, tokenizer, num_query_tokens=BLOCK).save_pretrained(model)

    prompts = [prompt("caption", 2 * BLOCK + 5)]
    with start(model, skip_tokenizer_init=False) as engine:
        red, blue, again = (engine.generate(prompts, image=colour) for colour in ("red", "blue", "red"))
        assert cached(red + blue + again) == [0, 0, 3 * BLOCK]
        assert_same(again, red)
    with start(model, skip_tokenizer_init=False, mm_processor_cache_gb=0) as engine:
        assert cached(engine.generate(prompts, image="red")) == [0]
        assert "not hashing" in engine.warnings()[0]


def test_state_that_is_not_blocks_of_attention_is_refused_at_start_up(save, start):
    config = transformers.MambaConfig(vocab_size=1000, hidden_size=64, num_hidden_layers=2)
    with start(save(config), block_size=None) as engine, pytest.raises(EngineError, match=r"cannot serve.*MambaSpec"):
        engine.warnings()


def test_weights_that_are_not_in_files_need_a_name(save, start):
    with start(save(llama()), load_format="dummy") as engine, pytest.raises(EngineError, match="model_id"):
        engine.warnings()
