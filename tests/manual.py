"""Checks of a page's text, for today's manual and for the first release's."""

import re
import shlex
import subprocess
import sys

import tensorway
from command_tree import check_line, commands


def blocks(text, language):
    return re.findall(rf"(?s)```(?:{language})\n(.*?)```", text)


def run_python(source):
    return subprocess.run([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True, check=True).stdout


def check_example(text):
    """The page's one program prints what its comments say."""
    [source] = blocks(text, "python")
    assert run_python(source).splitlines() == re.findall(r"print\(.*\)  # (.*)", source)


def check_eic_example(text, node):
    source = blocks(text, "python")[0].replace("127.0.0.1:7411", node.address)
    assert run_python(f"{source}print(int(status))") == "0\n"
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.stats().items() >= {"hits": 1, "used_bytes": 8192}.items()


def check_whole_commands(text):
    for block in blocks(text, "sh|console"):
        for line in re.findall(r"(?m)(?:^|\$ |do |  )tensorway (?!node ready|--)([^;\n]*)", block.replace("\\\n", "")):
            check_line(shlex.split(line.replace("$ids", "").replace("$seconds", "1"), comments=True))


def check_mentioned_flags(text):
    for mention in re.findall(r"`tensorway ([a-z][^`]*)`", text):
        words = tuple(re.match(r"[a-z ]+", mention)[0].split())
        meant = [command for name, command in commands().items() if name[: len(words)] == words[: len(name)]]
        flags = {flag for command in meant for each in command.params for flag in each.opts + each.secondary_opts}
        assert meant, mention
        assert set(re.findall(r"--[a-z-]+", mention)) <= flags | {"--help"}, mention
