"""`tensorway runs`. Each command imports the ledger itself, so that `--help` loads no SQL."""

import typer

app = typer.Typer(no_args_is_help=True, help="Record benchmark results, and tell when one got slower.")
