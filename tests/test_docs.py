"""The manual's examples run, its commands are ones that Tensorway takes, and its links lead somewhere.

The examples of runs.md are in runs/test_manual.py, Ray's in node/ray_hosts.py, and Transformers' in install/.
"""

import re
from pathlib import Path

import pytest

import manual

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/cache.md",
        "docs/calls.md",
        "docs/sharing.md",
        "docs/ucx.md",
        "docs/sync.md",
        "docs/shards.md",
        "docs/loader.md",
    ],
)
def test_a_pages_example_prints_what_its_comments_say(page):
    manual.check_example((ROOT / page).read_text())


def test_the_eic_example_stores_its_page(node):
    manual.check_eic_example((ROOT / "docs/eic.md").read_text(), node)


@each_page
def test_whole_commands_are_taken_as_they_are_shown(page):
    manual.check_whole_commands(page.read_text())


@each_page
def test_commands_in_the_text_have_the_flags_that_it_names(page):
    manual.check_mentioned_flags(page.read_text())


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
