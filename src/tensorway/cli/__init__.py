"""The `tensorway` command: one module for each subcommand."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from tensorway import settings
from tensorway.errors import TensorwayError, UsageError

if TYPE_CHECKING:
    import typer

COMMANDS = ("serve", "status", "doctor", "drain", "cache", "token", "weights", "sync", "rm", "shards", "runs", "bench")


def _run_plain_sync() -> bool:
    # Typer's start-up alone takes as long as a whole rsync of an unchanged tree.
    if sys.argv[1:2] != ["sync"]:
        return False
    # What the imports make lasts to the end, so searching it for cycles would only add a tenth to the start.
    gc.disable()
    from tensorway.cli import sync_run

    gc.freeze()
    gc.enable()
    return sync_run.run_if_plain(sys.argv[2:])


def make_app(wanted: Sequence[str] = ()) -> "typer.Typer":
    """With every command, or to start quickly, with only a wanted one."""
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
        """Keeps and moves the bytes that ML jobs wait for.

        Commands exit 0 on success, 1 on failure and 2 on wrong usage. Each has examples in its --help.
        """

    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, callback=options)
    add_commands(app, __name__, COMMANDS, wanted=wanted)
    return app


def _run_with_typer() -> None:
    import typer

    app = make_app(sys.argv[1:2])
    try:
        sys.exit(app(prog_name="tensorway", standalone_mode=False) or 0)
    except typer.Abort as error:
        raise TensorwayError(f"The input ended early: {error.__cause__}") from None
    except Exception as error:
        # Typer's own complaints, in the form of ours. It does not export their class.
        if not hasattr(error, "format_message"):
            raise
        if (message := error.format_message()).startswith("Usage:"):
            print(message, file=sys.stderr)
            sys.exit(2)
        command = getattr(getattr(error, "ctx", None), "command_path", None)
        remedy = f"See '{command} --help'." if command else "See the command's --help."
        raise UsageError(f"{message}{'' if message.endswith(('.', '?')) else '.'} {remedy}") from None


def main() -> None:
    try:
        try:
            if not _run_plain_sync():
                _run_with_typer()
        finally:
            print(end="", flush=True)
    except KeyboardInterrupt:
        sys.exit(130)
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
