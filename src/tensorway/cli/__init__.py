"""The `tensorway` command: one module for each subcommand."""

import os
import sys
from typing import Annotated

from tensorway import settings
from tensorway.errors import TensorwayError, UsageError

COMMANDS = ("serve", "status", "doctor", "cache", "sync", "rm", "shards", "runs", "bench")


def _run_plain_sync() -> bool:
    # Typer's start-up alone takes as long as a whole rsync of an unchanged tree.
    if sys.argv[1:2] != ["sync"]:
        return False
    from tensorway.cli import sync_run

    return sync_run.run_if_plain(sys.argv[2:])


def _run_with_typer() -> None:
    import typer

    from tensorway.cli.common import add_commands

    def show_version(wanted: bool) -> None:
        if wanted:
            print(f"tensorway {settings.VERSION}")
            raise typer.Exit

    def options(
        version: Annotated[
            bool, typer.Option("--version", callback=show_version, is_eager=True, help="Print the version.")
        ] = False,
    ) -> None:
        """Keeps and moves the bytes that ML jobs wait for."""

    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, callback=options)
    add_commands(app, __name__, COMMANDS, wanted=sys.argv[1:2])
    app(prog_name="tensorway")


def main() -> None:
    try:
        try:
            if not _run_plain_sync():
                _run_with_typer()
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
