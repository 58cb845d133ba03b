"""Defaults, and the TENSORWAY_* variables that replace them. An empty variable counts as unset."""

import os
from pathlib import Path

from tensorway.errors import UsageError

VERSION = "0.1.0"
DEFAULT_PORT = 7411
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
SHARED_MEMORY_DIR = Path("/dev/shm")


def variable(name: str) -> str | None:
    return os.environ.get(f"TENSORWAY_{name}") or None


def path_variable(name: str) -> Path | None:
    value = variable(name)
    return typed_path(value) if value else None


def typed_path(text: str) -> Path:
    if "\0" in text:
        raise UsageError(f"The path {text!r} holds a NUL. If a backslash stood before a 0, use forward slashes.")
    # Unlike Path.expanduser, this leaves an unknown user's name as it is, as a shell does.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def cache_address() -> str:
    return variable("ADDRESS") or DEFAULT_ADDRESS


def config_dir() -> Path:
    import platformdirs

    return path_variable("HOME") or platformdirs.user_config_path("tensorway")


def data_dir() -> Path:
    import platformdirs

    return path_variable("HOME") or platformdirs.user_data_path("tensorway")


def default_state_dir(port: int | str) -> Path:
    return SHARED_MEMORY_DIR / f"tensorway-{os.geteuid()}-{port}"
