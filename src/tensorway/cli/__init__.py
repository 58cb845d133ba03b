"""The `tensorway` command: one module for each subcommand."""

import os
import sys
from typing import Annotated

import typer

from tensorway import settings
from tensorway.cli.common import add_commands
from tensorway.errors import TensorwayError, UsageError

COMMANDS = ("serve", "status", "doctor", "cache", "sync", "rm", "shards", "runs", "bench")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorway {settings.VERSION}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Keeps and moves the bytes that ML jobs wait for."""


def main() -> None:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, callback=_options)
    try:
        try:
            add_commands(app, __name__, COMMANDS, wanted=sys.argv[1:2])
            app(prog_name="tensorway")
        finally:
            print(end="", flush=True)
    except TensorwayError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        # A broken pipe only means that the reader has had enough, as `head` does.
        if not isinstance(error, BrokenPipeError):
            print(f"error: {error}", file=sys.stderr)
        # Python would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1)
