"""The manual's examples run, its commands are ones that Tensorway takes, and its links lead somewhere.

The examples of runs.md are in runs/test_manual.py, Ray's in fleet/ray_hosts.py, and Transformers' in install/.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import tensorway
from command_tree import check_line, commands

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"(?s)```(?:{language})\n(.*?)```", page.read_text())


def run_python(source):
    return subprocess.run([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("page", ["README.md", "docs/cache.md", "docs/ucx.md", "docs/sync.md", "docs/shards.md"])
def test_a_pages_example_prints_what_its_comments_say(page):
    [source] = blocks(ROOT / page, "python")
    assert run_python(source).splitlines() == re.findall(r"print\(.*\)  # (.*)", source)


def test_the_eic_example_stores_its_page(node):
    source = blocks(ROOT / "docs/eic.md", "python")[0].replace("127.0.0.1:7411", node.address)
    assert run_python(f"{source}print(int(status))") == "0\n"
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.stats().items() >= {"hits": 1, "used_bytes": 8192}.items()


@each_page
def test_whole_commands_are_taken_as_they_are_shown(page):
    for block in blocks(page, "sh|console"):
        for line in re.findall(r"(?m)(?:^|\$ |do |  )tensorway (?!node ready|--)([^;\n]*)", block.replace("\\\n", "")):
            check_line(shlex.split(line.replace("$ids", "").replace("$seconds", "1"), comments=True))


@each_page
def test_commands_in_the_text_have_the_flags_that_it_names(page):
    for mention in re.findall(r"`tensorway ([a-z][^`]*)`", page.read_text()):
        words = tuple(re.match(r"[a-z ]+", mention)[0].split())
        meant = [command for name, command in commands().items() if name[: len(words)] == words[: len(name)]]
        flags = {flag for command in meant for each in command.params for flag in each.opts + each.secondary_opts}
        assert meant, mention
        assert set(re.findall(r"--[a-z-]+", mention)) <= flags | {"--help"}, mention


@each_page
def test_make_targets_and_scripts_that_are_named_exist(page):
    text, targets = page.read_text(), re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    assert set(re.findall(r"(?m)(?:`|^)make ([a-z-]+)(?:`| +[#A-Z]|$)", text)) <= set(targets)
    named = re.findall(r"\b(?:benchmarks|examples|deploy|tests|native)/[\w/-]+\.\w+", text)
    assert [name for name in named if not (ROOT / name).exists()] == []


@each_page
def test_links_lead_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / name if name else page).read_text())
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)]
