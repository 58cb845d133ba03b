from typing import Annotated

import typer

from tensorway.cli.common import JsonOption, print_json
from tensorway.cli.sync import RemoteCommandOption, SshOption, TimeoutOption


def rm(
    location: Annotated[
        str, typer.Argument(metavar="LOCATION", help="A local path, tw://HOST:PORT/PATH or [USER@]HOST:PATH.")
    ],
    ssh: SshOption = None,
    remote_command: RemoteCommandOption = None,
    timeout: TimeoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove a file, a link, or a folder with all that is in it.

    \b
    Example:
      tensorway rm tw://gpu-2:7411/data/ckpt/step_100
    """
    from tensorway.sync import SyncError, coordinator
    from tensorway.sync.locations import parse_location
    from tensorway.sync.options import make_options

    place = parse_location(location)
    removed = coordinator.remove(place, make_options(ssh=ssh, remote_command=remote_command, timeout=timeout))
    if as_json:
        print_json({"location": location, "removed": removed})
    if not removed:
        raise SyncError(f"There is nothing at {place}. Check the path.")
