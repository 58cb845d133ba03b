import contextlib
import functools
import mmap
import os
import re
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import accelerate.hooks
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import tensorway
from support import Node, eventually
from tensorway.engines.transformers import PrefixCache, UncachedWarning
from tensorway.errors import UsageError

pytestmark = [
    pytest.mark.filterwarnings("error::tensorway.engines.transformers.UncachedWarning"),
    pytest.mark.usefixtures("one_thread"),
]

EXAMPLE = Path(__file__).parents[2] / "examples" / "prefix_reuse.py"
BLOCK = 8
TOKEN = secrets.token_hex(32)
OPTIONS = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
SMALL = {
    "vocab_size": 128,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    # Larger than the default, so that the output depends clearly on attention.
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
GATED_DELTA = GROUPED | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
MAMBA2 = GROUPED | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "mamba_n_heads": 4}
ARCHITECTURES = {
    "llama": GROUPED,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bloom": {},
    "falcon": {},
    "qwen3": GROUPED | {"head_dim": 16},
    "phi3": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 4},
    "deepseek_v3": LATENT | {"intermediate_size": 48, "num_key_value_heads": 4},
    "qwen2": GROUPED,
    # These windows are shorter than the prompts.
    "mistral": GROUPED | {"sliding_window": 12},
    "gemma2": GROUPED | {"sliding_window": 12, "head_dim": 8},
    "gemma3_text": GROUPED | {"sliding_window": 12, "head_dim": 8},
    "gpt_oss": GROUPED | {"sliding_window": 12, "head_dim": 8, "num_local_experts": 4},
}


def tiny(kind="llama", *, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SMALL | ARCHITECTURES.get(kind, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompt(length=37, *, seed=1):
    return torch.randint(3, 128, (1, length), generator=torch.Generator().manual_seed(seed))


def generate_both(prefix, model, *args, tolerance=1e-4, **options):
    """Asserts that the cache changes nothing in a `generate` call, and returns the tokens reused."""
    torch.manual_seed(2)
    actual = prefix.generate(*args, **OPTIONS | options)
    torch.manual_seed(2)
    expected = model.generate(*args, **OPTIONS | options)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=tolerance, rtol=tolerance)
    return prefix.reused_tokens


def primed(model, cache, ids=None, **options):
    prefix = PrefixCache(model, cache, block_size=BLOCK, **options)
    prefix.generate(prompt() if ids is None else ids, max_new_tokens=1)
    return prefix


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(UncachedWarning, match=match) as caught:
        yield
    assert [warning.filename for warning in caught if warning.category is UncachedWarning] == [__file__]


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    """Starting a node takes longer than most of these tests."""
    folder = tmp_path_factory.mktemp("engines")
    node = Node(folder / "state", "16MiB")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSORWAY_")]:
            patch.delenv(name)
        patch.setenv("TENSORWAY_HOME", str(folder))
        patch.setenv("TENSORWAY_TOKEN", TOKEN)
        node.start()
    yield node
    node.stop()


@pytest.fixture
def client(shared_node, home, monkeypatch):
    monkeypatch.setenv("TENSORWAY_TOKEN", TOKEN)
    with tensorway.connect(shared_node.address, timeout=20) as connected:
        connected.clear()
        yield connected


@pytest.fixture
def sent(monkeypatch):
    """The keys that are put, in order."""
    keys, put = [], tensorway.Cache.put

    def record(self, batch, values, **options):
        keys.extend(batch)
        return put(self, batch, values, **options)

    monkeypatch.setattr(tensorway.Cache, "put", record)
    return keys


# Reuse


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_shared_prefix_is_reused_and_the_output_is_unchanged(kind, client):
    writer, reader = tiny(kind), tiny(kind)
    assert generate_both(PrefixCache(writer, client, block_size=BLOCK), writer, prompt()) == 0
    other = torch.cat([prompt()[:, :27], prompt(9, seed=5)], dim=1)
    assert generate_both(PrefixCache(reader, client, block_size=BLOCK), reader, other) == 24


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_restored_kv_is_bit_for_bit_what_was_saved(dtype, cache):
    model = tiny().to(dtype)
    prefix = PrefixCache(model, cache, block_size=BLOCK)
    saved = model(prompt()).cache
    assert prefix.save(prompt(), saved) == 32
    for old, new in zip(saved.layers, prefix.restore(prompt()).layers, strict=True):
        assert torch.equal(new.keys, old.keys[:, :, :32])
        assert torch.equal(new.values, old.values[:, :, :32])


@pytest.mark.parametrize("window", [None, 4096, 39, 5])
def test_a_sliding_window_is_cached_whether_or_not_it_is_reached(window, client):
    model = tiny("mistral", sliding_window=window)
    prefix = PrefixCache(model, client, block_size=BLOCK)
    assert [generate_both(prefix, model, prompt(), max_new_tokens=12) for _ in range(2)] == [0, 32]


def test_kv_is_saved_only_while_its_window_has_dropped_nothing(client):
    model = tiny("mistral")
    prefix = PrefixCache(model, client, block_size=BLOCK)
    assert prefix.save(prompt()[:, :9], model(prompt()[:, :9]).cache) == 8
    with one_warning(r"start from DynamicCache\(\)"):
        assert prefix.save(prompt(), model(prompt()).cache) == 0
    assert prefix.save(prompt(), model(prompt(), cache=transformers.DynamicCache()).cache) == 24
    assert generate_both(prefix, model, prompt()) == 32


@pytest.mark.parametrize(("options", "reused"), [({}, 56), ({"do_sample": True}, 56), ({"num_beams": 3}, 32)])
def test_a_second_turn_reuses_the_first_and_its_reply(options, reused, client):
    model = tiny()
    prefix = PrefixCache(model, client, block_size=BLOCK)
    # 64 tokens, but the last was never given to the model.
    turn = prefix.generate(prompt(), max_new_tokens=27, **options)
    assert generate_both(prefix, model, torch.cat([turn, prompt(5, seed=5)], dim=1)) == reused


def test_each_thread_sees_its_own_count_of_reused_tokens(client):
    prefix = primed(tiny(), client)
    with ThreadPoolExecutor(1) as other, ThreadPoolExecutor(1) as onlooker:
        prefix.restore(prompt())
        other.submit(prefix.restore, prompt()[:, :9]).result()
        counts = [pool.submit(lambda: prefix.reused_tokens).result() for pool in (other, onlooker)]
    assert [prefix.reused_tokens, *counts] == [32, 8, 8]


def test_reused_tokens_are_not_computed(client):
    model = tiny()
    lengths = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    prefix = primed(model, client, salt="the hook only looks")
    lengths.clear()
    prefix.generate(input_ids=prompt(), max_new_tokens=3)
    assert lengths == [5, 1, 1]


def test_altered_blocks_change_the_output(client, sent):
    model = tiny()
    prefix = primed(model, client)
    assert client.put(sent[1:2], [bytes(len(client.get(sent[1:2])[0]))]).ok
    altered = prefix.generate(prompt(), **OPTIONS)
    assert prefix.reused_tokens == 32
    assert (altered.logits[0] - model.generate(prompt(), **OPTIONS).logits[0]).abs().max() > 0.1


@pytest.mark.parametrize(("length", "reused"), [(1, 0), (7, 0), (8, 0), (9, 8), (32, 24), (33, 32)])
def test_at_least_one_token_is_left_to_compute(length, reused, client):
    model = tiny()
    assert generate_both(primed(model, client), model, prompt()[:, :length]) == reused


def test_stored_blocks_are_not_sent_again(client, sent):
    prefix = primed(tiny(), client)
    assert len(sent) == 4
    prefix.generate(prompt(), max_new_tokens=1)
    assert len(sent) == 4
    prefix.generate(torch.cat([prompt(), prompt(12, seed=5)], dim=1), max_new_tokens=1)
    assert len(sent) == len(set(sent)) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2, "do_sample": True},
        {"num_return_sequences": 2, "do_sample": True},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"attention_mask": torch.ones(1, 37, dtype=torch.long)},
        {"prefill_chunk_size": 3},
        {"generation_config": transformers.GenerationConfig(num_beams=2)},
        {"pad_token_id": int(prompt()[0, 3]), "eos_token_id": [2, int(prompt()[0, 3])]},
        {"cache": None, "position_ids": None},
        {"cache_implementation": "dynamic"},
        {"pad_token_id": 0, "eos_token_id": 2},
    ],
    ids=" ".join,
)
def test_decoding_options_save_and_reuse_exactly(options, client):
    model = tiny()
    prefix = PrefixCache(model, client, block_size=BLOCK)
    assert [generate_both(prefix, model, prompt(), **options) for _ in range(2)] == [0, 32]


def test_a_loop_of_ones_own_restores_and_saves(client):
    model = tiny()
    prefix, ids, counts = PrefixCache(model, client, block_size=BLOCK), prompt(), []
    assert prefix.restore(ids) is None
    for _ in range(2):
        with torch.inference_mode():
            kv = prefix.restore(ids[0].tolist())
            output = model(ids[:, prefix.reused_tokens :], cache=kv, use_cache=True)
            counts.append((prefix.reused_tokens, prefix.save(ids, output.cache)))
            torch.testing.assert_close(output.logits[:, -1], model(ids).logits[:, -1], atol=1e-4, rtol=1e-4)
    assert counts == [(0, 32), (32, 0)]


def test_another_process_hits_whatever_its_folder_and_hash_seed(shared_node, client, tmp_path):
    model = tiny()
    primed(model, client)
    model.save_pretrained(tmp_path / "elsewhere")
    code = f"""
import torch, tensorway, transformers
from tensorway.engines.transformers import PrefixCache
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path / "elsewhere")!r})
prefix = PrefixCache(model, tensorway.connect({shared_node.address!r}), block_size={BLOCK})
output = prefix.generate(torch.tensor({prompt().tolist()}), max_new_tokens=4)
print(prefix.reused_tokens, output.tolist())
"""
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed == f"32 {model.generate(prompt(), max_new_tokens=4).tolist()}\n"


# What a key covers


def key_weight(model):
    return model.model.layers[0].self_attn.k_proj.weight


class Adapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, torch.nn.Linear(base.in_features, base.out_features)
        self.scaling, self._off = {"default": 1.0}, False

    @property
    def disable_adapters(self):
        return self._off

    def forward(self, x):
        return self.base(x) + (0 if self._off else self.scaling["default"] * self.extra(x))


OTHER_MODELS = {
    "weights": lambda: tiny(seed=1),
    "dtype": lambda: tiny().double(),
    "epsilon": lambda: tiny(rms_norm_eps=0.1),
    "activation": lambda: tiny(hidden_act="gelu"),
    "rope": lambda: tiny(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}),
    "attention": lambda: tiny(attn_implementation="eager"),
}


@pytest.mark.parametrize("difference", OTHER_MODELS)
def test_another_model_gets_no_hit(difference, client):
    primed(tiny(), client)
    model = OTHER_MODELS[difference]()
    prefix = PrefixCache(model, client, block_size=BLOCK)
    assert [generate_both(prefix, model, prompt()) for _ in range(2)] == [0, 32]


def test_a_fine_tune_of_one_bit_gets_no_hit(client):
    tuned = tiny()
    key_weight(tuned).data.view(torch.int32)[5, 7] ^= 1
    primed(tiny(), client)
    assert primed(tuned, client).reused_tokens == 0


@pytest.mark.parametrize(("options", "reused"), [({}, 32), ({"salt": "other"}, 0), ({"block_size": 16}, 0)])
def test_salt_and_block_size_separate_hits(options, reused, client):
    model = tiny()
    primed(model, client)
    prefix = PrefixCache(model, client, **{"block_size": BLOCK} | options)
    assert generate_both(prefix, model, prompt()) == reused


COUNTED_CHANGES = {
    "in place": lambda model: key_weight(model).detach()[5, 7].add_(1),
    "load_state_dict": lambda model: model.load_state_dict(tiny(seed=1).state_dict()),
    "new data": lambda model: setattr(key_weight(model), "data", key_weight(model).data * 2),
    "cast": lambda model: model.double(),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "config": lambda model: setattr(model.config, "rms_norm_eps", 0.1),
}
UNCOUNTED_CHANGES = {
    "through data": lambda model: key_weight(model).data[5, 7].add_(1),
    "through numpy": lambda model: key_weight(model).detach().numpy()[5, 7:8].fill(1),
    "rows moved": lambda model: key_weight(model).data.copy_(key_weight(model).data.flip(0)),
    "columns moved": lambda model: key_weight(model).data.copy_(key_weight(model).data[:, [2, 3, 0, 1, *range(4, 32)]]),
    "signs flipped": lambda model: key_weight(model).data[:, 1:4:2].neg_(),
}
CHANGES = COUNTED_CHANGES | UNCOUNTED_CHANGES


@pytest.mark.parametrize(
    ("change", "scan"), [(name, True) for name in CHANGES] + [(name, False) for name in COUNTED_CHANGES]
)
def test_a_change_after_construction_gets_no_stale_hit(change, scan, client):
    model = tiny()
    prefix = primed(model, client, scan_weights=scan)
    CHANGES[change](model)
    assert [generate_both(prefix, model, prompt()) for _ in range(2)] == [0, 32]


def test_new_weights_at_an_old_address_get_no_stale_hit(client):
    model = tiny()
    memory = key_weight(model).detach().numpy().copy()
    key_weight(model).data = torch.from_numpy(memory)
    prefix = primed(model, client, scan_weights=False)
    # As when the allocator hands a freed weight's memory to the next, in `model.half().float()`.
    memory *= 2
    key_weight(model).data = torch.from_numpy(memory)
    assert generate_both(prefix, model, prompt()) == 0


def test_kv_is_not_stored_if_the_model_changed_during_the_call(client, sent):
    def change(ids, scores):
        key_weight(model).detach().mul_(2)
        return scores

    model = tiny()
    PrefixCache(model, client, block_size=BLOCK).generate(prompt(), max_new_tokens=12, logits_processor=[change])
    assert sent == []


def test_a_forward_hook_needs_a_salt_and_shares_nothing_with_the_bare_model(client):
    model = tiny()
    plain, salted = primed(model, client), primed(model, client, salt="steered")
    model.model.layers[0].register_forward_hook(lambda module, args, output: output + 1)
    with one_warning("forward hooks"):
        assert generate_both(plain, model, prompt()) == 0
    assert [generate_both(salted, model, prompt()) for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("where", ["on the module", "on its class", "a hook for all"])
def test_a_replaced_forward_poisons_no_other_model(client, where):
    model, mlp = tiny(), transformers.models.llama.modeling_llama.LlamaMLP
    prefix, usual = PrefixCache(model, client, block_size=BLOCK), mlp.forward
    with contextlib.ExitStack() as stack:
        if where == "a hook for all":
            register = torch.nn.modules.module.register_module_forward_hook
            stack.enter_context(register(lambda module, args, output: output * 0 if type(module) is mlp else None))
        elif where == "on its class":
            stack.enter_context(mock.patch.object(mlp, "forward", functools.wraps(usual)(lambda _, states: states * 0)))
        else:
            model.model.layers[0].mlp.forward = lambda states: states * 0
        with one_warning("replaced forward"):
            assert generate_both(prefix, model, prompt()) == 0
    clean = tiny()
    assert generate_both(PrefixCache(clean, client, block_size=BLOCK), clean, prompt()) == 0


def test_a_forward_that_is_only_placed_or_compiled_costs_no_hit(client):
    model = tiny()
    prefix, layers = primed(model, client), model.model.layers
    accelerate.hooks.add_hook_to_module(layers[0], accelerate.hooks.AlignDevicesHook("cpu"))
    layers[1].mlp.forward = torch.compile(layers[1].mlp.forward, backend="eager")
    assert generate_both(prefix, model, prompt()) == 32


def test_numbers_and_tensors_count_wherever_a_module_keeps_them(client):
    model = tiny()
    prefix, mlp = primed(model, client), model.model.layers[0].mlp
    for change in (
        lambda: setattr(model.model, "embedding_multiplier", 12.0),
        lambda: setattr(mlp, "_scale", 0.5),
        lambda: setattr(mlp, "deltas", {"a": [torch.ones(2)]}),
        lambda: mlp.deltas["a"][0].add_(1),
    ):
        change()
        assert [generate_both(prefix, model, prompt()) for _ in range(2)] == [0, 32]


OWN_CODE = """
import numpy, torch

LIMIT = 0.25

def squash(states):
    return states.clamp(-LIMIT, LIMIT)

class Base(torch.nn.Module):
    def shift(self, states, by=0.5):
        return states + by

class Mlp(Base):
    def __init__(self):
        super().__init__()
        self.act, self.gain = torch.relu, numpy.ones(1, "float32")

    def forward(self, states):
        return self.shift(self.act(squash(states * 2))) * self.gain.item()
"""


@pytest.mark.parametrize(
    ("old", "new", "reused"),
    [
        ("import numpy, torch", "# A comment.\nimport numpy, torch", 32),
        ("states * 2", "states * -2", 0),
        ("states + by", "states - by", 0),
        ("by=0.5", "by=-0.5", 0),
        ("clamp(-LIMIT, LIMIT)", "clamp(LIMIT)", 0),
        ("0.25", "4.0", 0),
        ("torch.relu", "torch.tanh", 0),
        ("torch.relu", "lambda states: -states", 0),
        ("numpy.ones", "numpy.zeros", 0),
    ],
)
def test_a_module_of_ones_own_goes_by_its_code(client, old, new, reused):
    def model_with(source):
        model, names = tiny(), {"__name__": "__main__"}
        exec(source, names)
        model.model.layers[0].mlp = names["Mlp"]().eval()
        return model

    primed(model_with(OWN_CODE), client)
    model = model_with(OWN_CODE.replace(old, new))
    assert generate_both(PrefixCache(model, client, block_size=BLOCK), model, prompt()) == reused


def test_the_hooks_that_transformers_leaves_behind_cost_no_hit(client):
    model = tiny()
    prefix = primed(model, client)
    model(prompt(), output_hidden_states=True)
    model.enable_input_require_grads()
    assert generate_both(prefix, model, prompt()) == 32


def test_a_model_made_in_inference_mode_is_followed_too(client):
    with torch.inference_mode():
        model = tiny()
        prefix = primed(model, client)
        assert generate_both(prefix, model, prompt()) == 32
        key_weight(model)[5, 7] += 1
        assert generate_both(prefix, model, prompt()) == 0


def test_each_state_of_an_adapter_has_its_own_blocks(client):
    model = tiny()
    prefix, attention = primed(model, client), model.model.layers[0].self_attn
    adapter = attention.k_proj = Adapter(attention.k_proj).eval()
    assert generate_both(prefix, model, prompt()) == 0
    adapter.scaling["default"] = 2.0
    assert generate_both(prefix, model, prompt()) == 0
    adapter._off = True
    assert generate_both(prefix, model, prompt()) == 0
    adapter._off = False
    assert generate_both(prefix, model, prompt()) == 32


def test_autocast_has_its_own_blocks(client):
    model = tiny()
    prefix = primed(model, client)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert [generate_both(prefix, model, prompt(), tolerance=0.1) for _ in range(2)] == [0, 32]
    assert generate_both(prefix, model, prompt()) == 32


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
LENGTH_DEPENDENT = {
    "dynamic": lambda: tiny(max_position_embeddings=40, rope_parameters={"rope_type": "dynamic", "factor": 4.0}),
    "longrope": lambda: tiny(rope_parameters=LONG_ROPE | {"original_max_position_embeddings": 39}),
    "phi3": lambda: tiny("phi3", original_max_position_embeddings=39, rope_parameters=dict(LONG_ROPE)),
}


@pytest.mark.parametrize("kind", LENGTH_DEPENDENT)
def test_rope_that_depends_on_length_is_cached_only_below_its_threshold(kind, client, sent):
    model, long = LENGTH_DEPENDENT[kind](), prompt(60)
    prefix = primed(model, client, long[:, :37])
    assert generate_both(prefix, model, long[:, :39]) == 32
    sent.clear()
    with one_warning("from 40 tokens on"):
        # Dynamic scaling remembers the longest pass, so decoding further would change the reference.
        assert generate_both(prefix, model, long, max_new_tokens=1) == 0
        assert prefix.save(long[:, :37], model(long).cache) == 0
    assert sent == []


# What runs uncached

PADDED = torch.cat([torch.zeros(1, 3), torch.ones(1, 34)], dim=1).long()
UNCACHED_CALLS = {
    "batch": ("one prompt", {"input_ids": torch.cat([prompt(), prompt(seed=5)])}),
    "mask": ("padded", {"attention_mask": PADDED}),
    "inferred mask": ("padded", {"pad_token_id": int(prompt()[0, 3]), "eos_token_id": 2}),
    "positions": ("position_ids", {"position_ids": torch.arange(37)[None] * 2}),
    "embeddings": ("inputs_embeds", {"inputs_embeds": torch.linspace(-1, 1, 37 * 32).view(1, 37, 32)}),
    "no cache": ("use_cache", {"use_cache": False}),
    "no cache by config": (
        "use_cache",
        {"generation_config": transformers.GenerationConfig(use_cache=False)},
    ),
    "static": ("cache_implementation", {"cache_implementation": "static"}),
    "hidden states": ("output_hidden_states", {"output_hidden_states": True}),
    "assisted": ("assisted", {"prompt_lookup_num_tokens": 2}),
    "custom": ("custom_generate", {"custom_generate": transformers.GenerationMixin._sample}),
}


@pytest.mark.parametrize("call", UNCACHED_CALLS)
def test_a_call_that_keys_do_not_cover_runs_uncached_with_one_warning(call, client, sent):
    model, (cause, options) = tiny(), UNCACHED_CALLS[call]
    prefix = primed(model, client)
    assert generate_both(prefix, model, prompt(), max_new_tokens=1) == 32
    with one_warning(cause):
        for _ in range(2):
            assert generate_both(prefix, model, **{"input_ids": prompt()} | options) == 0
    assert len(sent) == 4


def test_a_callers_own_kv_is_left_to_the_model(client):
    model = tiny()
    prefix, kv = primed(model, client), model(prompt(10, seed=5)).cache
    expected = model.generate(prompt(), cache=model(prompt(10, seed=5)).cache, **OPTIONS)
    with one_warning("passes cache"):
        assert torch.equal(prefix.generate(prompt(), cache=kv, **OPTIONS).logits[0], expected.logits[0])
    assert kv.get_seq_length() == 40


def t5():
    config = transformers.T5Config(vocab_size=128, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def llava():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=tiny().config, vision_config=vision | {"image_size": 8, "patch_size": 4}, image_token_id=1
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def with_offloaded_weight():
    model = tiny()
    model.model.offloaded = torch.nn.Linear(2, 2, device="meta").eval()
    return model


UNCACHED_MODELS = {
    "unmasked window": ("mask does not apply", lambda: tiny("moshi", sliding_window=12, ffn_dim=32)),
    "stray window": ("mask does not apply", lambda: tiny(sliding_window=12)),
    "hybrid": ("LinearAttention", lambda: tiny("lfm2", layer_types=["conv", "full_attention"], **GROUPED)),
    "Qwen3-Next": ("qwen3_next.*LinearAttention", lambda: tiny("qwen3_next", **GATED_DELTA)),
    "Granite 4": ("granitemoehybrid.*LinearAttention", lambda: tiny("granitemoehybrid", **MAMBA2)),
    "recurrent": ("LinearAttention", lambda: tiny("mamba")),
    "encoder-decoder": ("encoder", t5),
    "multimodal": ("multimodal", llava),
    "looks ahead": ("another result", lambda: tiny(is_causal=False)),
    "shifted positions": ("another result", lambda: tiny("roberta", is_decoder=True, pad_token_id=1)),
    "offloaded": ("offloaded", with_offloaded_weight),
    "training": ("training mode", lambda: tiny("gpt2").train()),
    "faint dropout": ("training mode", lambda: tiny(attention_dropout=1e-9).train()),
}


@pytest.mark.parametrize("kind", UNCACHED_MODELS)
def test_a_model_that_cannot_be_restored_runs_uncached_with_one_warning(kind, client, sent):
    cause, build = UNCACHED_MODELS[kind]
    model = build()
    with one_warning(cause):
        prefix = PrefixCache(model, client, block_size=BLOCK)
        assert [generate_both(prefix, model, prompt()) for _ in range(2)] == [0, 0]
        assert prefix.restore(prompt()) is None
        assert prefix.save(prompt(), transformers.DynamicCache()) == 0
    assert sent == []


def test_a_new_model_without_dropout_is_cached_in_training_mode(client):
    model = tiny().train()
    prefix = PrefixCache(model, client, block_size=BLOCK)
    assert [generate_both(prefix, model, prompt()) for _ in range(2)] == [0, 32]


def test_a_model_is_cached_once_it_leaves_training_mode(client):
    model = tiny("gpt2").train()
    prefix = PrefixCache(model, client, block_size=BLOCK)
    model.eval()
    assert [generate_both(prefix, model, prompt()) for _ in range(2)] == [0, 32]


# Faults


@pytest.fixture
def impatient(node, transport):
    with tensorway.connect(node.address, transport=transport, timeout=1) as connected:
        yield connected


@pytest.mark.parametrize(("fail", "recover"), [("kill", "start"), ("pause", "resume")])
def test_a_lost_node_costs_a_recompute_and_hits_return_with_it(fail, recover, node, impatient):
    model, client = tiny(), impatient
    prefix = primed(model, client)
    getattr(node, fail)()
    assert [generate_both(prefix, model, prompt(seed=5)) for _ in range(2)] == [0, 0]
    getattr(node, recover)()
    # A read would prove nothing: over shared memory, it needs no node.
    assert eventually(lambda: client.put(["any"], [b""]).ok)
    assert generate_both(prefix, model, prompt()) == 32


def test_a_node_killed_between_lookup_and_load_costs_a_recompute(node, cache, monkeypatch):
    model, get_into = tiny(), tensorway.Cache.get_into
    prefix = primed(model, cache)

    def kill_first(*args):
        node.kill()
        return get_into(*args)

    monkeypatch.setattr(tensorway.Cache, "get_into", kill_first)
    assert generate_both(prefix, model, prompt()) == 0


def test_a_missing_middle_block_ends_the_prefix_and_is_stored_again(client, sent):
    model = tiny()
    prefix = primed(model, client)
    assert client.delete([sent[2]]).ok
    assert [generate_both(prefix, model, prompt(), max_new_tokens=1) for _ in range(2)] == [16, 32]
    assert sent[4:] == [sent[2]]


def test_a_block_of_the_wrong_size_ends_the_prefix_and_is_replaced(client, sent):
    model = tiny()
    prefix = primed(model, client)
    assert client.put([sent[1]], [b"short"]).ok
    assert [generate_both(prefix, model, prompt()) for _ in range(2)] == [8, 32]


def test_a_damaged_block_ends_the_prefix_and_is_replaced(node, cache, sent):
    model = tiny()
    prefix = primed(model, cache)
    [block] = cache.get([sent[2]])
    with node.memory_file.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        offset = memory.find(block[-32:])
        assert offset >= 0
        memory[offset] ^= 1
    assert [generate_both(prefix, model, prompt()) for _ in range(2)] == [16, 32]


def test_a_prompt_larger_than_the_cache_keeps_its_start(start_node):
    model, ids = tiny(head_dim=1024, num_hidden_layers=4), prompt(200)
    with tensorway.connect(start_node(memory="8MiB").address) as small:
        prefix = primed(model, small, ids)
        reused = [generate_both(prefix, model, ids, tolerance=1e-3, max_new_tokens=1) for _ in range(4)]
    # At 64 KiB a token, the cache has room for 128.
    assert all(64 <= count <= 128 for count in reused), reused


# Misuse


def test_wrong_arguments_name_their_cause(client):
    model = tiny()
    with pytest.raises(TypeError, match="model is a Linear"):
        PrefixCache(torch.nn.Linear(1, 1), client)
    with pytest.raises(TypeError, match=r"cache is a str.*tensorway\.connect"):
        PrefixCache(model, "an address")
    with pytest.raises(TypeError, match="salt is a bytes"):
        PrefixCache(model, client, salt=b"x")
    with pytest.raises(UsageError, match="block_size is 0"):
        PrefixCache(model, client, block_size=0)


def test_kv_that_does_not_fit_the_prompt_is_refused(client, sent):
    model, batch = tiny(), torch.cat([prompt(), prompt(seed=5)])
    prefix = PrefixCache(model, client, block_size=BLOCK)
    with pytest.raises(UsageError, match=r"shape \(2, 37\)"):
        prefix.restore(batch)
    with pytest.raises(UsageError, match="kv holds 20 tokens, but input_ids has 37"):
        prefix.save(prompt(), model(prompt()[:, :20]).cache)
    for kv in (model(batch).cache, tiny().bfloat16()(prompt()).cache):
        with pytest.raises(UsageError, match="shape, dtype and device"):
            prefix.save(prompt(), kv)
    assert sent == []


def test_a_missing_dependency_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import tensorway.engines.transformers"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert re.search(r"MissingExtraError: .* needs the 'transformers' extra", result.stderr)


# The example


def run_example(model):
    command = [sys.executable, EXAMPLE, "--model", model, "--memory", "16MiB"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})


def test_the_example_reuses_kv_in_a_second_process(tmp_path):
    words = ["?", *sorted(set(EXAMPLE.with_name("station_handbook.txt").read_text().split()) - {"?"})]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    tiny(vocab_size=len(words), max_position_embeddings=512).save_pretrained(tmp_path / "model")

    result = run_example(tmp_path / "model")

    assert (result.returncode, result.stderr) == (0, "")
    report = dict(re.findall(r"^  (.+?): +(.*)$", result.stdout, re.MULTILINE))
    assert report["Transport"] == "shared memory"
    assert report["Tokens reused"] == "416 of 428"
    assert report["Answer, cache"] == report["Answer, no cache"] != ""
    assert report["Same answer"] == "yes"


def test_the_example_explains_a_failed_download_in_one_line():
    result = run_example("no-such/model")
    assert result.returncode == 1
    assert re.fullmatch(r"error: cannot load the model no-such/model: .*--model.*\n", result.stderr)
