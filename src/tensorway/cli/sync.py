from typing import Annotated

import typer

from tensorway.cli.common import JsonOption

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
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder or a file.")],
    targets: Annotated[list[str], typer.Argument(metavar="TARGET", help="Folders. Several relay to one another.")],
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
    bwlimit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Send at most so much a second, such as 100MiB.")
    ] = None,
    streams: Annotated[
        int | None, typer.Option(metavar="COUNT", help="TCP streams to a node. Default: 8, or 1 within a host.")
    ] = None,
    ssh: SshOption = None,
    remote_command: RemoteCommandOption = None,
    timeout: TimeoutOption = None,
    json: JsonOption = False,
    agent: Annotated[bool, typer.Option("--agent", hidden=True, is_eager=True, callback=_serve)] = False,
) -> None:
    """Give each target folder the source folder's contents.

    A location is a local path, tw://HOST:PORT/ABSOLUTE/PATH (a node) or [USER@]HOST:PATH (ssh).

    \b
    Examples:
      tensorway sync ckpt me@gpu-2:/data/ckpt --exclude '*.tmp'
      tensorway sync ckpt tw://gpu-2:7411/data/ckpt tw://gpu-3:7411/data/ckpt
    """
    from tensorway.cli import sync_run

    sync_run.run(**{name: value for name, value in context.params.items() if name != "agent"})
