"""Copies folders between hosts: only what is new, verified, and never at the cost of an old file."""

import os
from collections.abc import Iterable

from tensorway.sync import coordinator
from tensorway.sync.errors import SyncError
from tensorway.sync.locations import parse_location
from tensorway.sync.options import make_options
from tensorway.sync.report import Report, TargetReport

__all__ = ["Report", "SyncError", "TargetReport", "sync_dir"]


def sync_dir(
    source: str | os.PathLike[str],
    *targets: str | os.PathLike[str],
    exclude: Iterable[str] = (),
    delete: bool = False,
    atomic: bool = False,
    checksum: bool = False,
    max_size: int | str | None = None,
    dry_run: bool = False,
    fsync: bool = True,
    ssh: str | None = None,
    remote_command: str | None = None,
    timeout: float | None = None,
    bwlimit: int | str | None = None,
    streams: int | None = None,
) -> Report:
    """Gives each target folder the contents of the source folder, or the source file.

    A location is a local path, `tw://HOST:PORT/ABSOLUTE/PATH` or `[USER@]HOST:PATH`. When this returns, every target
    has the data, flushed unless `fsync` is false. Otherwise it raises, having served the targets that it could, and
    `SyncError.report` says which. Each old file is then whole; with `atomic`, each target is all old or all new.
    """
    if not targets:
        raise TypeError("sync_dir needs at least one target.")
    options = make_options(
        exclude=exclude,
        delete=delete,
        atomic=atomic,
        checksum=checksum,
        max_size=max_size,
        dry_run=dry_run,
        fsync=fsync,
        ssh=ssh,
        remote_command=remote_command,
        timeout=timeout,
        bwlimit=bwlimit,
        streams=streams,
    )
    return coordinator.check(coordinator.run(parse_location(source), list(map(parse_location, targets)), options))
