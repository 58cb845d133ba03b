import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tensorway.cli.common import JsonOption, print_json
from tensorway.units import format_size

if TYPE_CHECKING:
    from tensorway.sync.messages import Beat
    from tensorway.sync.report import Report

SshOption = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="How to log in, such as 'ssh -p 2222'. Default: TENSORWAY_SSH, then ssh."),
]
RemoteCommandOption = Annotated[
    str | None,
    typer.Option(
        metavar="COMMAND", help="Tensorway on the ssh host. Default: TENSORWAY_REMOTE_COMMAND, then tensorway."
    ),
]
TimeoutOption = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="Give up on a silent peer. Default: TENSORWAY_SYNC_TIMEOUT, then 30."),
]


def _serve(wanted: bool) -> None:
    if wanted:
        from tensorway.sync import agent

        agent.serve_standard_streams()
        raise typer.Exit


def sync(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder or a file.")],
    targets: Annotated[list[str], typer.Argument(metavar="TARGET...", help="Folders. Several relay to one another.")],
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Neither send nor delete these. As in .gitignore; repeatable."),
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Remove what the source does not have.")] = False,
    atomic: Annotated[bool, typer.Option("--atomic", help="Replace each target folder in one step.")] = False,
    checksum: Annotated[bool, typer.Option("--checksum", help="Compare contents, not sizes and mtimes.")] = False,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Refuse if the files to send add up to more.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would change, and change nothing.")] = False,
    no_fsync: Annotated[bool, typer.Option("--no-fsync", help="Do not wait for the disk.")] = False,
    ssh: SshOption = None,
    remote_command: RemoteCommandOption = None,
    timeout: TimeoutOption = None,
    as_json: JsonOption = False,
    agent: Annotated[bool, typer.Option("--agent", hidden=True, is_eager=True, callback=_serve)] = False,
) -> None:
    """Give each target folder the source folder's contents.

    A location is a local path, tw://HOST:PORT/ABSOLUTE/PATH (a node) or [USER@]HOST:PATH (ssh).
    """
    from tensorway.sync import coordinator
    from tensorway.sync.locations import parse_location
    from tensorway.sync.messages import Beat
    from tensorway.sync.options import make_options

    options = make_options(
        exclude=exclude or (),
        delete=delete,
        atomic=atomic,
        checksum=checksum,
        max_size=max_size,
        dry_run=dry_run,
        fsync=not no_fsync,
        ssh=ssh,
        remote_command=remote_command,
        timeout=timeout,
        progress=sys.stderr.isatty() and not dry_run,
    )
    origin, goals, meter = parse_location(source), [parse_location(target) for target in targets], Beat()
    with _progress_bar(meter) if options.progress else contextlib.nullcontext():
        report = coordinator.run(origin, goals, options, meter=meter)
    print_json(report) if as_json else _print_report(report)
    coordinator.check(report)


def _print_report(report: "Report") -> None:
    from tensorway.sync.errors import printable

    def show(text: str) -> str:
        return printable(os.fsencode(text))

    for name in report["vanished"]:
        print(f"warning: {show(name)} vanished before it could be sent.", file=sys.stderr)
    for name in report["skipped"]:
        print(f"warning: {show(name)} was skipped: it is no file or folder, and leads to none.", file=sys.stderr)
    for target in report["targets"]:
        if not target["ok"]:
            continue
        sent, deleted = target["files_sent"], target["files_deleted"]
        for verb, names, count in (("send", target["would_send"], sent), ("delete", target["would_delete"], deleted)):
            for name in names:
                print(f"{verb} {show(name)}")
            if names and count > len(names):
                print(f"... and {count - len(names):,} more to {verb}")
        files = f"{sent:,} file{'' if sent == 1 else 's'} ({format_size(target['bytes_sent'])})"
        parts = [f"would send {files}" if report["dry_run"] else f"sent {files}"]
        if target["bytes_reused"]:
            parts.append(f"reused {format_size(target['bytes_reused'])}")
        if deleted:
            parts.append(f"{'would delete' if report['dry_run'] else 'deleted'} {deleted:,}")
        parts.append(f"{target['files_unchanged']:,} unchanged")
        print(f"{show(target['target'])}: {', '.join(parts)}")


@contextlib.contextmanager
def _progress_bar(meter: "Beat") -> Iterator[None]:
    import threading

    def draw() -> None:
        # Not before there is something to show: ssh may be asking for a password.
        while not (meter.done_bytes or meter.queued):
            if finished.wait(0.05):
                return
        from rich import console, progress

        columns = (
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
        )
        with progress.Progress(
            *columns, console=console.Console(stderr=True), auto_refresh=False, transient=True
        ) as bar:
            task = bar.add_task("", total=None)
            while True:
                state = "waiting for another sync" if meter.queued else "syncing"
                bar.update(task, description=state, completed=meter.done_bytes, total=meter.total_bytes, refresh=True)
                if finished.wait(0.1):
                    return

    finished = threading.Event()
    thread = threading.Thread(target=draw, name="tensorway-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
