"""Locations, as people type them."""

import os
import re
from typing import Literal, NamedTuple

from tensorway.errors import UsageError
from tensorway.net.address import parse_address
from tensorway.settings import DEFAULT_PORT
from tensorway.sync.errors import printable
from tensorway.sync.fs.places import expand_home

Kind = Literal["local", "ssh", "node"]

_FORMS = "Write a local path, tw://HOST:PORT/ABSOLUTE/PATH or [USER@]HOST:PATH."
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_SSH = re.compile(r"((?:[^/:\[]*@)?)(?:\[([^/\]]*)\]|([^/:]*)):(.*)", re.DOTALL)
# Nothing that ssh would take for an option, or that a ProxyCommand's shell would act on.
_LOGIN = re.compile(r"(?:\w[\w.@+-]*@)?[\w:][\w.:%+-]*")


class Location(NamedTuple):
    text: str
    kind: Kind
    host: str
    path: bytes

    def __str__(self) -> str:
        return printable(os.fsencode(self.text))


def parse_location(location: str | os.PathLike[str]) -> Location:
    """A path object is always local. In a string, a colon before the first slash names a host."""
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"A location is a str or a path, not {type(location).__name__}.")
    text = os.fsdecode(location)
    shown = f"'{printable(text[:300])}'"
    try:
        is_path = len(raw := os.fsencode(text)) > 0 and b"\0" not in raw
    except UnicodeEncodeError:
        is_path = False
    if not is_path:
        raise UsageError(f"{shown} is not a location. {_FORMS}")
    if len(raw) > 4096:
        raise UsageError(f"{shown} is not a location: it has {len(raw):,} bytes, and the limit is 4,096. Shorten it.")
    if isinstance(location, str) and (url := _URL.fullmatch(text)):
        address, slash, path = url[2].partition("/")
        if url[1].lower() != "tw" or not slash:
            raise UsageError(f"{shown} is not a location. {_FORMS}")
        host = parse_address(address, name=f"The node in {shown}")
        return Location(text, "node", str(host), os.fsencode(slash + path))
    if isinstance(location, str) and (remote := _SSH.fullmatch(text)):
        login = remote[1] + (remote[2] or remote[3] or "")
        if not _LOGIN.fullmatch(login) or not remote[4]:
            raise UsageError(f"{shown} is not a location. {_FORMS} Start a local path that has a colon with ./")
        if remote[4].startswith(f"{DEFAULT_PORT}/"):
            raise UsageError(f"{shown} is ambiguous. For a node, put tw:// before it. For ssh, put ./ after the colon.")
        if port := re.match(r"(\d+):(?:[/~]|$)", remote[4]):
            raise UsageError(
                f"{shown} is ambiguous. For a port, pass --ssh 'ssh -p {port[1]}'. "
                f"For a folder, spell it ./{port[1]}: instead."
            )
        return Location(text, "ssh", login, os.fsencode(remote[4]))
    return Location(text, "local", "", expand_home(raw) if isinstance(location, str) else raw)
