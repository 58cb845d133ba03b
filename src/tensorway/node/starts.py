"""When a node last started at each address, state directory and disk folder of this host.

A disk that was not mounted, or a state directory that was put aside, still holds the values that a node has replaced
since. Nothing in them shows that. So each start is noted in a place that outlasts both, and in the files that it uses:
files that missed a start are stale.
"""

import contextlib
import hashlib
import os
import socket
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from tensorway import settings
from tensorway.errors import NodeError
from tensorway.node.state_dir import is_ours


def last_start(places: Iterable[str]) -> int:
    """In nanoseconds of the wall clock, or zero."""
    times = [0]
    for place in places:
        for folder in folders():
            with contextlib.suppress(OSError, ValueError):
                times += [int((folder / file_name(place)).read_bytes())] if is_ours(folder) else []
    return max(times)


def next_start(places: Iterable[str]) -> int:
    """Later than every start in those places, even if the clock has been set back."""
    return max(time.time_ns(), last_start(places) + 1)


def note_start(places: Sequence[str], started_ns: int, disk: Path | None) -> None:
    """In the first folder that takes it and is not unmounted with `disk`, and in any that has earlier notes."""
    causes, is_noted, is_safe = [], False, False
    for folder in folders():
        try:
            if not is_safe or any((folder / file_name(place)).exists() for place in places):
                _write_notes(folder, places, started_ns)
                is_noted, is_safe = True, not (disk and _share_a_mount(folder, disk))
        except OSError as error:
            causes.append(f"{folder} ({error.strerror})")
    if not is_noted:
        raise NodeError(
            f"Cannot note this node's start in {' or '.join(causes)}, so it could not tell later whether its disk is "
            "out of date. Set TENSORWAY_HOME to a folder that it can write to, and that is not on that disk."
        )


def _write_notes(folder: Path, places: Iterable[str], started_ns: int) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_ours(folder):
        raise PermissionError(0, "it belongs to another user")
    for place in places:
        # It has a fixed length, and is overwritten in place: a crash leaves the old time or the new.
        fd = os.open(folder / file_name(place), os.O_WRONLY | os.O_CREAT | os.O_DSYNC, 0o600)
        with os.fdopen(fd, "wb") as file:
            file.write(b"%020d\n" % started_ns)


def _share_a_mount(one: Path, other: Path) -> bool:
    """Other than the root, which is always there."""
    return one.stat().st_dev == other.stat().st_dev != Path("/").stat().st_dev


def folders() -> tuple[Path, Path]:
    # A service's user often has no home.
    return settings.data_dir() / "node-starts-1", Path(f"/var/tmp/tensorway-{os.geteuid()}-node-starts-1")


def file_name(place: str) -> str:
    # Hosts may share a home.
    return hashlib.sha256(os.fsencode(f"{socket.gethostname()} {place}")).hexdigest()[:32]
