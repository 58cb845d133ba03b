"""The `tensorway` command as data."""

import functools
import sys
from unittest import mock

import typer

from tensorway.cli import make_app


@functools.cache
def commands():
    """Every command that is no group, by its words."""

    def walk(command, words):
        if not hasattr(command, "commands"):
            yield words, command
        for name, child in getattr(command, "commands", {}).items():
            yield from walk(child, (*words, name))

    with mock.patch.object(sys, "argv", ["tensorway"]):
        return dict(walk(typer.main.get_command(make_app()), ()))


def check_line(words):
    """Raises unless the words after `tensorway` name a command, and give it only flags and values that it takes."""
    [name] = [name for name in commands() if tuple(words[: len(name)]) == name]
    commands()[name].make_context("tensorway", list(words[len(name) :])).close()
