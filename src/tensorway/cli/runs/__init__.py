"""`tensorway runs`. A command imports NumPy or the importers itself, so that the others start quickly."""

from collections.abc import Callable

import typer

from tensorway.cli.runs import check, publish, record, register, show
from tensorway.cli.runs.options import example, with_options

app = typer.Typer(no_args_is_help=True, help="Record benchmark results, and tell when one got slower.")
app.add_typer(register.app, name="register")
_IDS = "--model llama3-8b --hardware a3mega --software maxtext --chips 16"
# Each command, by an example of it.
_COMMANDS: dict[str, Callable[..., None]] = {
    f"record {_IDS} --step-time 5.67 --run-id job-1": record.record,
    f"import train.log {_IDS} --run-id job-2": record.import_files,
    "exclude job-1 --reason 'a slow host'": record.exclude,
    "accept job-2 --reason 'a larger vocabulary'": record.accept,
    "list --model llama3-8b --since 2025-03-01": show.list_runs,
    "show job-1": show.show,
    "compare job-1 job-2": show.compare,
    "check --metric mfu --max-drop 3%": check.check,
    "changes --min-change 2%": check.changes,
    "report -o runs.html": publish.report,
    "export -o runs.csv": publish.export,
    "push --timeout 60": publish.push,
    "pull --json": publish.pull,
}
_ADD_ROWS = (record.record, record.import_files, publish.push, publish.pull)
for _example, _command in _COMMANDS.items():
    _run = with_options(_command, may_start_a_ledger=_command in _ADD_ROWS)
    app.command(_example.split()[0], epilog=example(_example))(_run)
