"""vLLM starts from a published version and follows the next ones. Engines that load the same files are the judges."""

import itertools

import pytest
import safetensors.torch
from answers import BLOCK, assert_differs, assert_same, cached, prompt
from vllm_process import EngineError

from tensorway import weights

PROMPTS = [prompt("live weights", 5 * BLOCK + 3)]
PLUGIN = {"weight_transfer_config": {"backend": "tensorway"}}
# Between the first rank's choice and the load, where no outside process could time it.
REUSE_THE_NUMBER = """
import safetensors.torch
from tensorway import weights
from tensorway.weights import catalog

def choose(*arguments, usual=weights.Subscriber._snapshot):
    weights.Subscriber._snapshot = usual
    chosen = usual(*arguments)
    catalog.remove("policy", address)
    with weights.Publisher("policy", address) as out:
        assert out.publish(safetensors.torch.load_file(file)).number == chosen.manifest.number
    return chosen

weights.Subscriber._snapshot = choose
"""


@pytest.fixture(scope="module")
def versions(engine_of, tiny):
    """Each one's tensors, with their answers."""
    made = []
    for seed in range(3):
        with engine_of(tiny("llama", seed)) as plain:
            made.append(
                (safetensors.torch.load_file(f"{tiny('llama', seed)}/model.safetensors"), plain.generate(PROMPTS))
            )
    for (_, one), (_, other) in itertools.combinations(made, 2):
        assert_differs(one, other)
    return made


def update(engine, **info):
    engine.run(
        f"llm.start_weight_update(), llm.update_weights({{'update_info': {info!r}}}), llm.finish_weight_update()"
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_engines_follow_three_versions_and_share_kv_only_within_each(start, node, tiny, versions, ranks):
    loader = {"load_format": "tensorway", "model_loader_extra_config": {"name": "policy", "address": node.address}}
    with weights.Publisher("policy", node.address) as out:
        for tensors, expected in versions:
            if out.publish(tensors).number == 1:
                # The folder gives only the configuration.
                engines = [start(tiny("llama", 2), **loader, **PLUGIN, tensor_parallel_size=ranks) for _ in range(2)]
            else:
                for engine in engines:
                    update(engine)
            results = [engine.generate(PROMPTS) for engine in engines]
            assert [cached(each) for each in results] == [[0], [5 * BLOCK]]
            for each in results:
                assert_same(each, expected)


def test_an_engine_that_started_from_files_takes_a_version_and_outlives_a_bad_update(start, node, versions):
    engine = start(address=None, **PLUGIN)
    with weights.Publisher("policy", node.address) as out:
        for tensors, _ in versions[1:]:
            out.publish(tensors)
    with pytest.raises(EngineError, match="Say which weights"):
        update(engine)
    engine.run(f"llm.init_weight_transfer_engine({{'init_info': {{'name': 'policy', 'address': {node.address!r}}}}})")
    for info, cause in (({"version": 3}, "no version 3"), ({"versoin": 1}, "unknown field")):
        with pytest.raises(EngineError, match=cause):
            update(engine, **info)
    assert_same(engine.generate(PROMPTS), versions[0][1])
    update(engine, version=1)
    assert_same(engine.generate(PROMPTS), versions[1][1])


def test_other_weights_under_the_chosen_number_are_refused_before_anything_changes(start, node, tiny, versions):
    engine, source = start(address=None, **PLUGIN), {"name": "policy", "address": node.address}
    with weights.Publisher("policy", node.address) as out:
        out.publish(versions[1][0])
    names = {"address": node.address, "file": f"{tiny('llama', 2)}/model.safetensors"}
    engine.run(f"exec({REUSE_THE_NUMBER!r}, {names!r})")
    with pytest.raises(EngineError, match="replaced meanwhile"):
        update(engine, **source)
    assert_same(engine.generate(PROMPTS), versions[0][1])
    update(engine, **source)
    assert_same(engine.generate(PROMPTS), versions[2][1])
