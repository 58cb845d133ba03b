"""`tensorway runs`. Each command imports the ledger itself, so that `--help` loads no SQL."""

from collections.abc import Callable

import typer

from tensorway.cli.runs import judging, reading, register, sharing, writing
from tensorway.cli.runs.options import with_options

app = typer.Typer(no_args_is_help=True, help="Record benchmark results, and tell when one got slower.")
app.add_typer(register.app, name="register")
_COMMANDS: dict[str, Callable[..., None]] = {
    "record": writing.record,
    "import": writing.import_files,
    "exclude": writing.exclude,
    "list": reading.list_runs,
    "show": reading.show,
    "compare": reading.compare,
    "check": judging.check,
    "changes": judging.changes,
    "report": sharing.report,
    "export": sharing.export,
    "push": sharing.push,
    "pull": sharing.pull,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(with_options(_command))
