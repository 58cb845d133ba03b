"""Checks a caller's options, and fills in the settings."""

import itertools
import operator
import os
import re
import shlex
from collections.abc import Iterable, Sequence

from tensorway import settings
from tensorway.errors import UsageError
from tensorway.sync.errors import printable
from tensorway.sync.fs import excludes
from tensorway.sync.fs.places import expand_home
from tensorway.sync.locations import Location
from tensorway.sync.protocol.messages import MAX_STREAMS, MIN_RATE, Options
from tensorway.units import check_seconds, parse_size


def make_options(
    *,
    exclude: Iterable[str] = (),
    max_size: int | str | None = None,
    ssh: str | None = None,
    remote_command: str | None = None,
    timeout: float | None = None,
    bwlimit: int | str | None = None,
    streams: int | None = None,
    **switches: bool,
) -> Options:
    if isinstance(exclude, str | bytes):
        raise TypeError(f"exclude is a list of patterns. Write exclude=[{exclude!r}].")
    patterns = excludes.normalize(map(os.fsencode, exclude))
    excludes.gitignore(patterns)
    return Options(
        exclude=patterns,
        max_bytes=None if max_size is None else min(parse_size(max_size, name="--max-size"), (1 << 63) - 1),
        ssh=_words(_command(ssh, "SSH", "ssh")),
        remote_command=os.fsencode(_command(remote_command, "REMOTE_COMMAND", "tensorway")),
        timeout=_seconds(timeout),
        bytes_per_second=None if bwlimit is None else _rate(bwlimit),
        streams=None if streams is None else _streams(streams),
        opens_files=bool(switches.get("dry_run")),
        **{name: bool(on) for name, on in switches.items()},
    )


def check_patterns(patterns: Sequence[bytes], locations: Sequence[Location]) -> None:
    """Refuses a pattern that starts with a location's own path, since it would match nothing. The source is first."""
    if not patterns:
        return
    local = [location.path for location in locations if location.kind == "local"]
    tops = {os.path.normpath(expand_home(location.path)) for location in locations}
    tops.update(map(os.path.abspath, local), map(os.path.realpath, local), map(os.path.relpath, local))
    if locations[0].kind == "local":
        tops.add(os.path.realpath(locations[0].path).rpartition(b"/")[2])  # as rsync's patterns start
    for pattern, top in itertools.product(patterns, sorted(tops)):
        path, start = expand_home(pattern.removeprefix(b"!")).lstrip(b"/"), top.lstrip(b"/") + b"/"
        if not path.startswith(start) or path == start:
            continue
        # The tree may have a folder with its own name.
        if not any(os.path.lexists(folder + b"/" + start) for folder in local):
            raise UsageError(
                f"The pattern '{printable(pattern)}' starts with {printable(top)}, but patterns start inside that "
                f"folder. Write '/{printable(path.removeprefix(start))}'; or, for a folder of that name inside it, "
                f"'**/{printable(path)}'."
            )


def _command(given: str | None, variable: str, default: str) -> str:
    command = (settings.variable(variable) or default) if given is None else given
    if not command.strip() or "\0" in command:
        raise UsageError(f"--{variable.lower().replace('_', '-')} is not a command. Give one, or leave it out.")
    return command


def _words(command: str) -> list[bytes]:
    try:
        return [expand_home(os.fsencode(word)) for word in shlex.split(command)]
    except ValueError as error:
        raise UsageError(f"Cannot read --ssh '{printable(command)}': {error}. Quote it as for a shell.") from None


def _rate(given: int | str) -> int | None:
    size = given.strip().removesuffix("/s") if isinstance(given, str) else given
    rate = parse_size(size, name="--bwlimit")
    # Elsewhere a bare number counts KiB, as in rsync, and Mb counts bits. Either would be far off.
    if rate and isinstance(size, str) and re.fullmatch(r"\d{1,6}|.*[KMGT]i?b", size):
        raise UsageError(
            f"--bwlimit {given} could mean several rates. Give bytes a second with a unit, such as 100MiB."
        )
    if 0 < rate < MIN_RATE:
        raise UsageError(f"--bwlimit is {rate} bytes a second. Pass at least 1KiB, or 0 for no limit.")
    return min(rate, (1 << 63) - 1) or None


def _streams(given: int) -> int:
    if not 1 <= operator.index(given) <= MAX_STREAMS:
        raise UsageError(f"--streams is {given}. Pass a number from 1 to {MAX_STREAMS}.")
    return int(given)


def _seconds(given: float | None) -> float:
    if given is not None:
        return check_seconds(given, name="--timeout")
    text = settings.variable("SYNC_TIMEOUT")
    try:
        return check_seconds(float(text), name="TENSORWAY_SYNC_TIMEOUT") if text else Options().timeout
    except ValueError:
        raise UsageError(f"TENSORWAY_SYNC_TIMEOUT is {text!r}. Set it to a number of seconds above zero.") from None
