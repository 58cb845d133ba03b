"""`tensorway bench`: one module for each benchmark."""

import sys

import typer

from tensorway.cli.common import add_commands

BENCHMARKS = ("cache", "ucx", "sync", "shards")

app = typer.Typer(no_args_is_help=True, help="Measure Tensorway on this host.")
add_commands(app, __name__, BENCHMARKS, wanted=sys.argv[2:3])
