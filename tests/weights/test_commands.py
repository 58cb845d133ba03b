"""`tensorway weights`, on folders that Transformers writes and reads."""

import json
import sys

import pytest
import safetensors.torch
import torch
import transformers
from weights.models import blank, same, step, stored_bytes
from weights.victim import before_call

from tensorway.cli import main


@pytest.fixture
def weights(node, monkeypatch, capsys):
    def weights(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tensorway", "weights", *map(str, arguments), "--address", node.address])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        assert stopped.value.code == code, err
        return err if code else json.loads(out) if "--json" in arguments else out

    return weights


@pytest.fixture
def llama(tmp_path):
    sizes = {
        "vocab_size": 999,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    made = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True)).bfloat16()
    made.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    return made


def test_a_folder_is_published_fetched_by_delta_listed_and_removed(node, weights, llama, opened, tmp_path):
    saved, fetched = tmp_path / "saved", tmp_path / "new" / "fetched"
    assert (saved / "model.safetensors.index.json").exists()
    first = weights("publish", "org/model", saved, "--json")
    assert weights("fetch", "org/model", fetched, "--json") == first | {"fetched_bytes": first["nbytes"]}
    assert sorted(path.name for path in fetched.iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert same(transformers.AutoModelForCausalLM.from_pretrained(fetched).state_dict(), llama.state_dict())

    step(llama.state_dict(), 1)
    llama.save_pretrained(saved, max_shard_size="50KB")
    assert "version 2" in weights("publish", "org/model", saved)
    second = weights("fetch", "org/model", fetched, "--json")
    assert 0 < second["fetched_bytes"] == second["delta_bytes"] < second["nbytes"] / 100
    assert weights("publish", "copy", fetched, "--json")["digest"] == second["digest"]
    assert weights("fetch", "org/model", fetched, "--version", 1, "--json")["digest"] == first["digest"]

    assert [(each["name"], each["number"]) for each in weights("ls", "--json")] == [
        ("copy", 1),
        ("org/model", 1),
        ("org/model", 2),
    ]
    assert second["digest"][:12] in weights("ls")
    weights("rm", "copy")
    weights("rm", "org/model")
    assert (weights("ls", "--json"), stored_bytes(node.address)) == ([], 0)
    assert "Nothing is published" in weights("rm", "copy", code=1)


def test_a_trainers_versions_keep_the_folders_configuration(weights, llama, out, tmp_path):
    weights("publish", "policy", tmp_path / "saved")
    out.publish(step(llama.state_dict(), 1))
    weights("fetch", "policy", tmp_path / "trained")
    assert same(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained").state_dict(), llama.state_dict()
    )
    other = {"odd": torch.ones(3, dtype=torch.int8), "wide": torch.ones(2, dtype=torch.float64), "none": torch.ones(0)}
    out.publish(other)
    weights("fetch", "policy", tmp_path / "other")
    [file] = (tmp_path / "other").iterdir()
    assert same(safetensors.torch.load_file(file), other)
    with safetensors.safe_open(file, "pt") as opened:
        assert opened.metadata()["format"] == "pt"


def test_a_fetch_removes_the_files_that_only_an_earlier_version_had(weights, out, tmp_path):
    fetched = tmp_path / "fetched"
    out._publish({"a": torch.ones(2)}, {"config.json": b"{}", "chat_template.jinja": b"old"})
    weights("fetch", "policy", fetched)
    (fetched / "notes.txt").write_text("mine")
    out._publish({"a": torch.ones(2)}, {"config.json": b"{}"})
    weights("fetch", "policy", fetched)
    assert {path.name for path in fetched.iterdir()} == {"config.json", "model.safetensors", "notes.txt"}
    assert "is a file" in weights("fetch", "policy", fetched / "notes.txt", code=2)


def test_subfolders_of_configuration_come_along_and_others_are_named(weights, llama, tmp_path, caplog):
    saved, fetched = tmp_path / "saved", tmp_path / "fetched"
    kept = ["1_Pooling/config.json", "additional_chat_templates/tools.jinja"]
    for name in [*kept, "checkpoint-5/config.json", "checkpoint-5/optimizer.pt", ".cache/a.json"]:
        (saved / name).parent.mkdir(exist_ok=True)
        (saved / name).write_text(name)
    weights("publish", "policy", saved)
    assert caplog.messages == [f"Leaving out {saved / 'checkpoint-5'}, which holds more than configuration."]
    weights("fetch", "policy", fetched)
    assert sorted(path.read_text() for path in fetched.glob("*/*")) == kept
    (saved / kept[1]).unlink()
    weights("publish", "policy", saved)
    weights("fetch", "policy", fetched)
    assert list(fetched.glob("*/*")) == [fetched / kept[0]]


def test_an_adapter_is_fetched_under_the_name_that_peft_reads(weights, tmp_path):
    (saved := tmp_path / "saved").mkdir()
    (saved / "adapter_config.json").write_text("{}")
    safetensors.torch.save_file(state := {"lora_A.weight": torch.ones(2, 3)}, saved / "adapter_model.safetensors")
    weights("publish", "adapter", saved)
    for _ in range(2):
        weights("fetch", "adapter", tmp_path / "fetched")
    assert {path.name for path in (tmp_path / "fetched").iterdir()} == {path.name for path in saved.iterdir()}
    assert same(safetensors.torch.load_file(tmp_path / "fetched" / "adapter_model.safetensors"), state)


def test_part_of_a_model_is_not_published(weights, llama, tmp_path):
    saved = tmp_path / "saved"
    shard = max(saved.glob("*.safetensors"))
    whole = shard.read_bytes()
    safetensors.torch.save_file({"other": torch.ones(1)}, shard)
    assert f"{shard} lacks model." in weights("publish", "policy", saved, code=1)
    shard.unlink()
    assert f"{shard} cannot be read" in weights("publish", "policy", saved, code=1)
    (saved / "model.safetensors.index.json").unlink()
    assert "has only" in weights("publish", "policy", saved, code=1)
    assert weights("ls", "--json") == []
    shard.write_bytes(whole)
    assert weights("publish", "policy", saved, "--json")["nbytes"] == sum(each.nbytes for each in llama.parameters())


def test_a_folder_that_cannot_work_is_refused_and_left_as_it_is(weights, llama, out, tmp_path):
    saved = tmp_path / "saved"
    assert "not a folder" in weights("publish", "policy", tmp_path / "gone", code=2)
    assert "no .safetensors" in weights("publish", "policy", tmp_path, code=2)
    assert "Nothing is published" in weights("fetch", "policy", tmp_path / "gone", code=1)
    assert not (tmp_path / "gone").exists()
    weights("publish", "policy", saved)
    assert "another folder" in weights("fetch", "policy", saved, code=2)
    shard = min(saved.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} cannot be read" in weights("publish", "policy", saved, code=1)

    weights("fetch", "policy", tmp_path / "good")
    before = {path: path.read_bytes() for path in (tmp_path / "good").iterdir()}
    out.publish({"a": torch.ones(2, dtype=torch.complex128)})
    assert "complex128" in weights("fetch", "policy", tmp_path / "good", code=1)
    assert {path: path.read_bytes() for path in (tmp_path / "good").iterdir()} == before


def test_a_published_file_name_cannot_leave_the_folder(weights, out, tmp_path):
    out._publish(
        {"a": torch.ones(2)},
        dict.fromkeys(["../outside.json", f"{tmp_path}/a.json", "a/../../b.json", "config.json"], b"{}"),
    )
    weights("fetch", "policy", tmp_path / "fetched")
    assert [path.name for path in tmp_path.glob("**/*.json") if "state" not in str(path.parent)] == ["config.json"]


@pytest.mark.parametrize("own", ["model.safetensors", "train.py", "templates"])
def test_a_fetch_replaces_no_file_that_is_the_users_own(weights, out, tmp_path, own):
    out._publish({"a": torch.ones(2)}, {"config.json": b"{}", "train.py": b"theirs", "templates/a.jinja": b""})
    (mine := tmp_path / "mine").mkdir()
    safetensors.torch.save_file({"a": torch.zeros(2)}, mine / own)
    before = (mine / own).read_bytes()
    assert f"{mine / own} is in the way" in weights("fetch", "policy", mine, code=2)
    assert {path.name: path.read_bytes() for path in mine.iterdir()} == {own: before}


def test_a_model_whose_tensors_are_renamed_on_loading_keeps_its_configuration(weights, out, tmp_path):
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2)
    (made := transformers.MixtralForCausalLM(config)).save_pretrained(tmp_path / "saved")
    weights("publish", "policy", tmp_path / "saved")
    out.publish(made.state_dict())
    weights("fetch", "policy", tmp_path / "trained")
    assert same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained").state_dict(), made.state_dict())


@pytest.mark.parametrize(
    ("weight_files", "fetched"),
    [
        (["adapter_model"], ["adapter_config.json", "adapter_model.safetensors"]),
        (["adapter_model", "model"], ["model.safetensors"]),
    ],
)
def test_an_adapter_and_its_base_are_not_taken_for_each_other(weights, tmp_path, weight_files, fetched):
    (saved := tmp_path / "saved").mkdir()
    others = ["config.json", "bpe.codes", "source.spm", "tokenizer.model.v3"]
    for name in ["adapter_config.json", "r\udce9sultats.txt", *others]:
        (saved / name).write_text("{}")
    for name in weight_files:
        safetensors.torch.save_file({name: torch.ones(2)}, saved / f"{name}.safetensors")
    weights("publish", "policy", saved)
    weights("fetch", "policy", tmp_path / "fetched")
    assert {path.name for path in (tmp_path / "fetched").iterdir()} == {*fetched, *others}


def test_a_folder_whose_model_lies_in_another_file_is_refused(weights, tmp_path):
    (saved := tmp_path / "saved").mkdir()
    safetensors.torch.save_file({"a": torch.ones(2)}, saved / "value_head.safetensors")
    (saved / "pytorch_model.bin").touch()
    assert "no .safetensors files of its model" in weights("publish", "policy", saved, code=2)
    (saved / "pytorch_model.bin").unlink()
    (saved / "config.json").write_text('{"transformers_weights": "ema.safetensors"}')
    assert "has its weights in ema.safetensors" in weights("publish", "policy", saved, code=2)
    (saved / "chat_template.jinja").symlink_to("gone")
    assert "leads nowhere" in weights("publish", "policy", saved, code=1)


def test_a_tied_models_folder_loads_without_the_name_that_it_lacks(weights, llama, source, tmp_path):
    weights("publish", "policy", tmp_path / "saved")
    replica = transformers.LlamaForCausalLM(llama.config).bfloat16()
    with pytest.raises(ValueError, match=r"Leave out lm_head\.weight"):
        source.load_into(replica.state_dict())
    source.load_into({name: each for name, each in replica.state_dict().items() if name != "lm_head.weight"})
    assert same(replica.state_dict(), llama.state_dict())


def test_an_inherited_configuration_names_the_dtype_of_the_new_tensors(weights, llama, out, tmp_path):
    weights("publish", "policy", tmp_path / "saved")
    for dtype in (torch.float32, torch.float16):
        out.publish(llama.to(dtype).state_dict())
        weights("fetch", "policy", tmp_path / "trained")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained", dtype="auto")
        assert same(loaded.state_dict(), llama.state_dict())


def test_only_the_dtypes_of_an_inherited_configuration_change(weights, out, tmp_path):
    def config(dtype):
        others = {"limit": float("inf"), "quantization_config": {"dtype": "float32"}, "ssm": {"dtype": "float32"}}
        return {"torch_dtype": dtype, "text_config": {"dtype": dtype}, "vision_config": {"dtype": None}} | others

    state = {"norm": torch.ones(2), "ids": torch.arange(99), "weight": torch.ones(9)}
    out._publish(state, {"config.json": json.dumps(config("float32")).encode()})
    out.publish(state | {"weight": state["weight"].bfloat16()})
    for version, dtype in ((1, "float32"), (2, "bfloat16")):
        weights("fetch", "policy", tmp_path / "fetched", "--version", version)
        assert json.loads((tmp_path / "fetched" / "config.json").read_text()) == config(dtype)


def test_a_fetch_that_a_trainer_overtakes_goes_on_to_the_newest_of_the_same_model(weights, out, tmp_path):
    def overtaken(files):
        return before_call(
            0, lambda: [out._publish({"a": torch.rand(9)}, files), out._publish(state, files)], ["get_into"]
        )

    state, fetched = {"a": torch.ones(9)}, tmp_path / "fetched"
    out._publish(blank(state), {"config.json": b"{}"})
    with overtaken(None):
        assert weights("fetch", "policy", fetched, "--json")["number"] == 3
    assert same(safetensors.torch.load_file(fetched / "model.safetensors"), state)
    out.publish(blank(state))
    with overtaken({"config.json": b'{"other": 1}'}):
        assert "Fetch it again" in weights("fetch", "policy", tmp_path / "other", code=1)
    assert not list((tmp_path / "other").iterdir())


def test_an_adapter_is_not_merged_with_the_files_beside_it(weights, tmp_path, caplog):
    for beside, wanted in [("value_head", "adapter_model"), ("model-00001-of-00001", "model")]:
        (saved := tmp_path / beside).mkdir()
        (saved / "adapter_config.json").write_text("{}")
        for name in ("adapter_model", beside):
            safetensors.torch.save_file({name.partition("-")[0]: torch.ones(2)}, saved / f"{name}.safetensors")
        weights("publish", "policy", saved)
        assert str(saved) in caplog.text
        weights("fetch", "policy", tmp_path / wanted)
        assert list(safetensors.torch.load_file(tmp_path / wanted / f"{wanted}.safetensors")) == [wanted]
