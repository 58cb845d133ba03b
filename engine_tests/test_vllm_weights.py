"""Keys follow the weights in vLLM's memory, however they got there. Answers are judged by engines without the cache."""

import json
import re
import shutil

import pytest
import safetensors.torch
import tiny_models
import torch
from answers import BLOCK, assert_differs, assert_same, cached, prompt
from vllm_process import SCHEDULE_AHEAD, EngineError

PROMPTS = [prompt("weights", 5 * BLOCK + 3)]
OTHER = [prompt("after the update", 5 * BLOCK + 3)]
HIT = [5 * BLOCK]
SERVER = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
PICKY_LOADER = """
from vllm.model_executor.model_loader import get_model_loader, register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
import safetensors.torch

@register_model_loader("picky")
class Picky(BaseModelLoader):
    def download_model(self, config):
        pass

    def load_weights(self, model, config):
        folder = self.load_config.model_loader_extra_config["folder"]
        model.load_weights(safetensors.torch.load_file(f"{folder}/model.safetensors").items())
"""
# As trainers do, whose requests bring tensors of their own. Here those are the tensors of another folder.
TRAINERS_REQUEST = """
import vllm.lora.request as requests
from vllm.lora.lora_model import LoRAModel

requests.LoRARequest = type("TensorRequest", (requests.LoRARequest,), {})
read = LoRAModel.from_local_checkpoint
LoRAModel.from_local_checkpoint = lambda path, *arguments, **options: read(folder, *arguments, **options)
"""
# As some quantization libraries do.
HIDE_A_MATRIX = """
from vllm.model_executor.layers.linear import UnquantizedLinearMethod as Method

def hide(method, layer):
    layer.hidden = [layer.weight.data]
    del layer.weight

Method.process_weights_after_loading = hide
Method.apply = lambda method, layer, x, bias=None: x @ layer.hidden[0].T
"""


@pytest.fixture(scope="module")
def right(engine_of, tiny):
    """The answers of each seed's weights to PROMPTS and to OTHER."""
    answers = []
    for seed in (0, 1):
        with engine_of(tiny("llama", seed)) as plain:
            answers.append((plain.generate(PROMPTS), plain.generate(OTHER)))
    assert_differs(answers[0][0], answers[1][0])
    return answers


def check(engine, prompts, expected, hit, **options):
    results = engine.generate(prompts, **options)
    assert_same(results, expected)
    assert cached(results) == (HIT if hit else [0])


def reload(engine, folder):
    engine.run(f"llm.collective_rpc('reload_weights', kwargs={{'weights_path': {folder!r}}})")


@pytest.mark.parametrize("environment", [{}, SERVER], ids=["in its caller's process", "as a server"])
def test_reloaded_weights_get_their_own_keys_and_share_with_their_equals(start, tiny, right, environment):
    first, second = start(enable_prefix_caching=True, environment=environment), start()
    check(first, PROMPTS, right[0][0], hit=False)
    reload(first, tiny("llama", 1))
    assert first.reset()
    check(first, PROMPTS, right[1][0], hit=False)
    check(first, OTHER, right[1][1], hit=False)
    assert first.reset()
    check(second, PROMPTS, right[0][0], hit=True)
    check(second, OTHER, right[0][1], hit=False)

    # With no reset at all.
    reload(second, tiny("llama", 1))
    check(second, OTHER, right[1][1], hit=True)
    check(start(tiny("llama", 1)), PROMPTS, right[1][0], hit=True)
    reload(first, tiny("llama"))
    check(first, OTHER, right[0][1], hit=True)


@pytest.mark.parametrize(
    "write",
    [
        "llm.apply_model(lambda model: model.model.layers[0].input_layernorm.weight.data[5].add_(3) is None)",
        f"llm.apply_model(lambda model: model.model.embed_tokens.weight.data[{PROMPTS[0][-4]}].mul_(-1) is None)",
        "server.model.model.layers[0].input_layernorm.weight.data.mul_(2) is None",
        f"server.model.model.embed_tokens.weight.data[{PROMPTS[0][-4]}].mul_(-1) is None or llm.reset_prefix_cache()",
    ],
    ids=["one element", "one row", "in silence", "one row, and a reset"],
)
def test_a_write_in_place_neither_hits_old_kv_nor_spoils_it(start, right, write):
    engine, plain = start(), start(address=None)
    check(engine, PROMPTS, right[0][0], hit=False)
    engine.run(write), plain.run(write)
    assert_differs(expected := plain.generate(PROMPTS), right[0][0])
    assert_same(engine.generate(PROMPTS) + engine.generate(OTHER), expected + plain.generate(OTHER))
    check(engine, PROMPTS, expected, hit=True)
    unchanged = start()
    check(unchanged, PROMPTS, right[0][0], hit=True)
    check(unchanged, OTHER, right[0][1], hit=False)


def test_kv_that_mixes_old_and_new_weights_is_never_stored(start, tiny, right):
    engine = start(enable_prefix_caching=True, max_num_batched_tokens=2 * BLOCK)
    engine.generate([OTHER[0][: 2 * BLOCK + 1]])
    under_way = engine.add(PROMPTS)
    engine.step_until_computed(2 * BLOCK)
    reload(engine, tiny("llama", 1))
    engine.finish(under_way)
    # Nobody has reset vLLM's own prefix cache, which serves this prompt's start.
    engine.generate(OTHER)
    assert "earlier weights" in engine.warnings()[-1]
    for seed in (0, 1):
        judge = start(tiny("llama", seed))
        assert_same(judge.generate(PROMPTS) + judge.generate(OTHER), right[seed][0] + right[seed][1])


def test_weights_that_were_there_for_one_step_spoil_no_kv(start, right):
    engine = start(prelude=SCHEDULE_AHEAD, max_num_batched_tokens=BLOCK)
    under_way = engine.add(PROMPTS)
    engine.step_until_computed(BLOCK)
    for _ in range(2):
        engine.run("llm.apply_model(lambda model: model.model.embed_tokens.weight.data.neg_() is None)")
        engine.step()
    assert_differs(engine.finish(under_way), right[0][0])
    engine.settle()
    assert_same(start().generate(PROMPTS), right[0][0])


def test_kv_that_was_loading_during_an_update_is_not_stored_as_new(start, tiny, right):
    start().generate(PROMPTS)
    engine = start(enable_prefix_caching=True)
    names = engine.add(PROMPTS)
    engine.step_until_loading(1)
    reload(engine, tiny("llama", 1))
    engine.finish(names + engine.add([[7, 8]]))
    # vLLM's own prefix cache now has what was loaded.
    engine.generate(PROMPTS)
    assert_same(start(tiny("llama", 1)).generate(PROMPTS), right[1][0])


def test_a_first_request_that_waits_for_no_lookup_ends_no_saving(start):
    engine = start(enable_prefix_caching=True)
    engine.generate([PROMPTS[0][: BLOCK + 1]], prompt_logprobs=1)
    engine.generate(PROMPTS)
    assert cached(start().generate(PROMPTS)) == HIT


@pytest.mark.parametrize("environment", [{}, SERVER], ids=["in its caller's process", "as a server"])
def test_a_sleep_or_a_reset_right_after_a_request_ends_no_sharing(start, right, environment):
    engine = start(environment=environment)
    engine.finish(engine.add(PROMPTS, tokens=1))
    engine.run("llm.sleep(1)")
    engine.run("llm.wake_up()")
    check(engine, PROMPTS, right[0][0], hit=True)
    engine.finish(engine.add(OTHER, tokens=1))
    assert engine.reset(connector=True)
    check(start(), OTHER, right[0][1], hit=True)
    assert engine.warnings() == []


def test_a_save_that_is_left_over_from_a_silent_write_is_dropped(start):
    engine, question = start("mistral"), prompt("left over", BLOCK - 5)
    [name] = engine.add([question], tokens=200)
    engine.step_until_computed(1)
    engine.run("[weight.data.mul_(2) is None for weight in server.model.parameters()]")
    engine.step_until_computed(BLOCK + 2)
    turn = [question + engine.run(f"list(server.outputs[{name!r}].outputs[0].token_ids)")]
    # Its checkpoint is saved in the next step, in which the workers also read their weights again.
    engine.abort([name])
    engine.run("llm.apply_model(lambda model: None)")
    engine.generate(OTHER)
    assert_same(start("mistral").generate(turn), start("mistral", address=None).generate(turn))


def test_a_reset_succeeds_during_a_save_to_a_frozen_node(start, node):
    engine = start(options={"transport": "tcp", "timeout": 2}, enable_prefix_caching=True)
    names = engine.add([PROMPTS[0][: BLOCK - 2]], tokens=4)
    engine.step_until_computed(1)
    node.pause()
    engine.finish(names)
    assert engine.reset(connector=True)
    node.resume()
    assert engine.blocks_in_use() == 0


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_an_engine_pauses_for_an_update_in_the_middle_of_a_load(start, tiny, kind):
    engine = start(kind, enable_prefix_caching=True)
    engine.generate(PROMPTS + OTHER)
    assert engine.reset()
    kept, aborted = engine.add(PROMPTS + OTHER)
    engine.step_until_loading(2)
    engine.abort([aborted])
    engine.run("llm.sleep(1, mode='keep')")
    engine.run("llm.wake_up()")
    reload(engine, tiny(kind, 1))
    assert_same(engine.finish([kept]), start(tiny(kind, 1), address=None).generate(PROMPTS))
    assert engine.blocks_in_use() == 0


def test_a_call_that_only_sounds_harmless_is_an_update_too(start, right):
    write = f"worker.get_model().model.embed_tokens.weight.data[{PROMPTS[0][-4]}].mul_(-1) is None"
    prelude = f"from vllm.v1.worker.cpu_worker import CPUWorker; CPUWorker.get_new_weights = lambda worker: {write}"
    engine, plain = start(prelude=prelude), start(prelude=prelude, address=None)
    # This request keeps the engine from going idle.
    engine.add(OTHER, tokens=300)
    engine.finish(engine.add(PROMPTS))
    engine.run("llm.collective_rpc('get_new_weights')"), plain.run("llm.collective_rpc('get_new_weights')")
    assert_differs(expected := plain.generate(PROMPTS), right[0][0])
    assert_same(engine.finish(engine.add(PROMPTS)), expected)


def test_a_custom_loader_is_judged_by_what_it_loaded(start, tiny, right):
    def picking(seed):
        return start(
            prelude=PICKY_LOADER, load_format="picky", model_loader_extra_config={"folder": tiny("llama", seed)}
        )

    check(picking(0), PROMPTS, right[0][0], hit=False)
    check(picking(1), PROMPTS, right[1][0], hit=False)
    check(start(tiny("llama", 1)), PROMPTS, right[1][0], hit=True)


@pytest.mark.parametrize("kind", ["qwen3-next", "gpt-oss"])
def test_weights_that_vllm_repacks_are_in_the_key(start, tiny, tmp_path, kind):
    prompts = [prompt("repacked", 400)]
    start(kind).generate(prompts, tokens=1)
    tensors = safetensors.torch.load_file(f"{tiny(kind)}/model.safetensors")
    names = [name for name in tensors if re.search(r"layers\.0\..*(experts\.(0\.)?down|conv1d|A_log|sinks)", name)]
    assert names
    folder = shutil.copytree(tiny(kind), tmp_path / "model")
    for name, hits in [(None, True), *((name, False) for name in names)]:
        changed = {name: tensors[name] + 0.5} if name else {}
        safetensors.torch.save_file(tensors | changed, folder / "model.safetensors", {"format": "pt"})
        with start(str(folder), **tiny_models.SETTINGS[kind]) as engine:
            assert any(cached(engine.generate(prompts, tokens=1))) == hits, name


def test_one_model_id_does_not_make_other_weights_equal(start, tiny, right):
    for seed in (0, 1):
        check(start(tiny("llama", seed), options={"model_id": "ours"}), PROMPTS, right[seed][0], hit=False)


def test_new_files_in_the_old_folder_never_hit_at_another_number_of_ranks(start, tiny, right, tmp_path):
    folder = str(shutil.copytree(tiny("llama"), tmp_path / "model"))
    check(start(folder), PROMPTS, right[0][0], hit=False)
    shutil.copytree(tiny("llama", 1), folder, dirs_exist_ok=True)
    check(start(folder, tensor_parallel_size=2), PROMPTS, right[1][0], hit=False)


def test_weights_that_cannot_be_read_go_by_their_files_or_need_a_name(start, right):
    with pytest.raises(EngineError, match=r"outside the model's parameters.*model_id"):
        start(prelude=HIDE_A_MATRIX, load_format="dummy").warnings()
    check(start(prelude=HIDE_A_MATRIX), PROMPTS, right[0][0], hit=False)
    engine = start(prelude=HIDE_A_MATRIX)
    check(engine, PROMPTS, right[0][0], hit=True)
    engine.run("llm.apply_model(lambda model: model.model.layers[0].mlp.down_proj.hidden[0].mul_(2) is None)")
    assert cached(engine.generate(PROMPTS)) == [0]
    assert "cannot read them all" in engine.warnings()[0]


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    weights = {}
    for name, rows in (("v_proj", 64), ("o_proj", 128)):
        layer = f"base_model.model.model.layers.0.self_attn.{name}"
        weights |= {
            f"{layer}.lora_A.weight": torch.randn(8, 128) / 4,
            f"{layer}.lora_B.weight": torch.randn(rows, 8) / 4,
        }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def test_an_adapter_that_is_applied_only_in_part_shares_nothing_with_the_whole(start, tmp_path):
    lora, settings = ["adapter", 1, write_adapter(tmp_path / "adapter", 1)], {"enable_lora": True, "dtype": "bfloat16"}
    expected = start(address=None, **settings).generate(PROMPTS, lora=lora)
    assert_differs(start(lora_target_modules=["o_proj"], **settings).generate(PROMPTS, lora=lora), expected)
    check(start(**settings), PROMPTS, expected, hit=False, lora=lora)
    check(start(**settings), PROMPTS, expected, hit=True, lora=lora)


def test_an_adapter_goes_by_the_files_that_were_loaded(start, tmp_path):
    engine, folder = start(enable_lora=True, dtype="bfloat16"), tmp_path / "adapter"

    def hits(number):
        lora = number and ["adapter", number, str(folder)]
        return cached(engine.generate(PROMPTS, tokens=1, lora=lora) + engine.generate(PROMPTS, tokens=1, lora=lora))

    write_adapter(folder, seed=1)
    assert hits(None) == hits(1) == [0, *HIT]
    engine.run(f"llm.llm_engine.add_lora(__import__('vllm').lora.request.LoRARequest('adapter', 2, {str(folder)!r}))")
    write_adapter(folder, seed=2)
    assert hits(3) == [0, *HIT]
    # Its workers may still hold the first weights under these numbers.
    assert hits(1) == hits(2) == [0, 0]
    assert ["its files have changed" in warning for warning in engine.warnings()] == [True, True]


@pytest.mark.parametrize("moment", ["while a request runs", "between a lookup and the first step"])
def test_an_adapter_that_is_replaced_under_a_request_spoils_no_kv(start, tmp_path, moment):
    settings = {"enable_lora": True, "dtype": "bfloat16", "max_num_batched_tokens": BLOCK, "max_num_seqs": 1}
    engine, folder = start(**settings), tmp_path / "adapter"
    lora = ["adapter", 1, write_adapter(folder, seed=1)]
    names = engine.add(PROMPTS, lora=lora)
    if moment == "while a request runs":
        engine.step_until_computed(BLOCK)
        other = ["adapter", 1, write_adapter(tmp_path / "other", seed=2)]
        engine.run(f"llm.llm_engine.add_lora(__import__('vllm').lora.request.LoRARequest(*{other}, load_inplace=True))")
    else:
        # The first step reads the weights, and the second looks the request up.
        engine.step(2)
        write_adapter(folder, seed=2)
    engine.finish(names)
    engine.settle()
    write_adapter(folder, seed=1)
    assert_same(
        start(**settings).generate(PROMPTS, lora=lora), start(address=None, **settings).generate(PROMPTS, lora=lora)
    )


def test_an_adapter_that_is_loaded_again_under_its_name_stores_none_of_the_old_ones_kv(start, tmp_path):
    settings, folder = {"enable_lora": True, "dtype": "bfloat16"}, tmp_path / "adapter"
    engine, judge = start(enable_prefix_caching=True, **settings), start(**settings)
    engine.generate(PROMPTS, lora=["adapter", 1, write_adapter(folder, seed=1)])
    lora = ["adapter", 2, write_adapter(folder, seed=2)]
    # vLLM's own prefix cache goes by the name and the path.
    assert cached(engine.generate(PROMPTS, lora=lora)) == HIT
    check(judge, PROMPTS, start(address=None, **settings).generate(PROMPTS, lora=lora), hit=False, lora=lora)
    assert "reset_prefix_cache" in engine.warnings()[0]
    assert engine.reset()
    engine.generate([OTHER[0][: BLOCK + 1]], lora=lora)
    engine.generate(OTHER, lora=lora)
    assert cached(judge.generate(OTHER, lora=lora)) == HIT


@pytest.mark.parametrize("other", ["adapter", "other"], ids=["files that change afterwards", "other files"])
def test_an_adapter_that_a_worker_loads_by_itself_spoils_no_kv(start, tmp_path, other):
    settings = {"enable_lora": True, "dtype": "bfloat16"}
    engine, loaded = start(**settings), ["adapter", 1, write_adapter(tmp_path / other, seed=2)]
    engine.run(f"llm.collective_rpc('add_lora', args=(__import__('vllm').lora.request.LoRARequest(*{loaded}),))")
    lora = ["adapter", 1, write_adapter(tmp_path / "adapter", seed=1)]
    expected = start(address=None, **settings).generate(PROMPTS, lora=lora)
    assert_differs(engine.generate(PROMPTS, lora=lora), expected)
    check(start(**settings), PROMPTS, expected, hit=False, lora=lora)


def test_a_trainers_own_kind_of_adapter_request_does_not_go_by_its_path(start, tmp_path):
    settings, lora = {"enable_lora": True, "dtype": "bfloat16"}, ["adapter", 1, write_adapter(tmp_path / "adapter", 1)]
    trained = write_adapter(tmp_path / "trained", seed=2)
    trainer, other, plain = start(**settings), start(**settings), start(address=None, **settings)
    trainer.run(f"exec({TRAINERS_REQUEST!r}, dict(folder={trained!r}))")
    expected, of_trained = (plain.generate(PROMPTS, lora=each) for each in (lora, ["trained", 2, trained]))
    assert_differs(of_trained, expected)
    for hit in (False, True):
        check(trainer, PROMPTS, of_trained, hit=False, lora=lora)
        check(other, PROMPTS, expected, hit=hit, lora=lora)
