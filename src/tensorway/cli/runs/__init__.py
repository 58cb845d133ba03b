"""`tensorway runs`. Each command imports the ledger itself, so that `--help` loads no SQL."""

from collections.abc import Callable

import typer

from tensorway.cli.runs import judging, reading, register, sharing, writing
from tensorway.cli.runs.options import example, with_options

app = typer.Typer(no_args_is_help=True, help="Record benchmark results, and tell when one got slower.")
app.add_typer(register.app, name="register")
_IDS = "--model llama3-8b --hardware a3mega --software maxtext --chips 16"
# Each command, by an example of it.
_COMMANDS: dict[str, Callable[..., None]] = {
    f"record {_IDS} --step-time 5.67 --run-id job-1": writing.record,
    f"import train.log {_IDS} --run-id job-2": writing.import_files,
    "exclude job-1 --reason 'a slow host'": writing.exclude,
    "list --model llama3-8b --since 2025-03-01": reading.list_runs,
    "show job-1": reading.show,
    "compare job-1 job-2": reading.compare,
    "check --metric mfu --max-drop 3%": judging.check,
    "changes --min-change 2%": judging.changes,
    "report -o runs.html": sharing.report,
    "export -o runs.csv": sharing.export,
    "push --timeout 60": sharing.push,
    "pull --json": sharing.pull,
}
for _example, _command in _COMMANDS.items():
    app.command(_example.split()[0], epilog=example(_example))(with_options(_command))
