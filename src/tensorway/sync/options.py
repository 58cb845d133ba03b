"""Checks a caller's options, and fills in the settings."""

import os
import shlex
from collections.abc import Iterable

from tensorway import settings
from tensorway.errors import UsageError
from tensorway.sync import excludes
from tensorway.sync.errors import printable
from tensorway.sync.messages import Options
from tensorway.sync.places import expand_home
from tensorway.units import check_seconds, parse_size


def make_options(
    *,
    exclude: Iterable[str] = (),
    max_size: int | str | None = None,
    ssh: str | None = None,
    remote_command: str | None = None,
    timeout: float | None = None,
    **switches: bool,
) -> Options:
    if isinstance(exclude, str | bytes):
        raise TypeError(f"exclude is a list of patterns. Write exclude=[{exclude!r}].")
    patterns = [os.fsencode(pattern) for pattern in exclude]
    excludes.gitignore(patterns)
    return Options(
        exclude=patterns,
        max_bytes=None if max_size is None else min(parse_size(max_size, name="--max-size"), (1 << 63) - 1),
        ssh=_words(_command(ssh, "SSH", "ssh")),
        remote_command=os.fsencode(_command(remote_command, "REMOTE_COMMAND", "tensorway")),
        timeout=_seconds(timeout),
        **{name: bool(on) for name, on in switches.items()},  # type: ignore[arg-type]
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


def _seconds(given: float | None) -> float:
    if given is not None:
        return check_seconds(given, name="--timeout")
    text = settings.variable("SYNC_TIMEOUT")
    try:
        return check_seconds(float(text), name="TENSORWAY_SYNC_TIMEOUT") if text else Options().timeout
    except ValueError:
        raise UsageError(f"TENSORWAY_SYNC_TIMEOUT is {text!r}. Set it to a number of seconds above zero.") from None
