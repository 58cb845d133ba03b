"""What the first release's manual and surface showed still works with this tree.

Ray's example is in node/ray_hosts.py, and the files that the release stored are in the `kept` folders.
"""

import ast
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import manual
from release import released_pages, released_text

pytestmark = pytest.mark.services


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("cache", "ucx", "sync", "shards", "runs"))]
)
def test_a_released_example_prints_what_its_comments_say(page):
    manual.check_example(released_text(page))


def test_the_released_eic_example_stores_its_page(node):
    manual.check_eic_example(released_text("docs/eic.md"), node)


def test_the_released_transformers_examples_reuse_their_prefix(tmp_path, monkeypatch):
    whole, own_loop = manual.blocks(released_text("docs/transformers.md"), "python")
    first, second = re.search(r"# (\d+), then (\d+)", whole).groups()
    # A tiny model lies under the real one's name, and also cuts the example's sentence into four tokens.
    tiny_model = """
        import tokenizers, transformers
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"A": 0, "long": 1, "document": 2, ".": 3}, "."))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(name)
        sizes = dict(vocab_size=4, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(name)
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    own_loop = textwrap.indent(f"input_ids = inputs.input_ids\n{own_loop}print(prefix.reused_tokens)", "    ")
    assert manual.run_python(f"{textwrap.dedent(tiny_model)}{whole}{own_loop}").split() == [first, second, second]


def test_the_released_ledger_script_finds_its_regression(tmp_path, monkeypatch):
    script = manual.blocks(released_text("docs/runs.md"), "sh")[0]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    result = subprocess.run(["sh", "-ec", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, (tmp_path / "runs.html").exists()) == (3, True), result.stderr
    assert "is 6.2 s, 9.3% worse than 5.67 s" in result.stdout


def test_the_released_manuals_commands_are_still_taken():
    text = "\n".join(map(released_text, released_pages()))
    assert "tensorway serve --memory" in text
    manual.check_whole_commands(text)
    manual.check_mentioned_flags(text)


def entries(surface):
    """Each line's parameters, if it is a function's, by the rest of the line and by the line that it stands under."""
    found, owner = {}, ""
    for line in surface.splitlines():
        function = re.fullmatch(r" *([\w.]+)(\(.*\))", line)
        name = function[1] if function else line.strip()
        if line.startswith(" "):
            name = f"{owner}: {name}"
        else:
            owner = name
        found[name] = function and ast.parse(f"def f{function[2]}: ...").body[0].args
    return found


def parameters(arguments):
    """The default of each, or None, by its name and its position."""
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    names = [(each.arg, position) for position, each in enumerate(arguments.args)]
    names += [(each.arg, "keyword") for each in arguments.kwonlyargs]
    found = {name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)}
    return found | {stars: "empty" for stars, each in (("*", arguments.vararg), ("**", arguments.kwarg)) if each}


def test_the_surface_keeps_each_released_name_and_takes_each_released_call():
    released = entries(released_text("tests/surface.txt"))
    today = entries(Path(__file__).with_name("surface.txt").read_text())
    assert [name for name in released if name not in today] == []
    for name, arguments in released.items():
        if arguments:
            old, new = parameters(arguments), parameters(today[name])
            assert old.items() <= new.items(), name
            assert None not in [new[added] for added in new.keys() - old.keys()], name
