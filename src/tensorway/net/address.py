"""HOST:PORT, as people type it."""

import re
from typing import NamedTuple

from tensorway.errors import UsageError

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)):([0-9]{1,5})")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str, *, name: str = "The address", any_port: bool = False) -> Address:
    match = _ADDRESS.fullmatch(text.strip()) if len(text) < 300 and text.isascii() else None
    if not match:
        raise UsageError(f"{name} is {text[:300]!r}. Write it as HOST:PORT, like 127.0.0.1:7411 or [::1]:7411.")
    address = Address(match[1] or match[2], int(match[3]))
    if not (0 if any_port else 1) <= address.port <= 65535:
        raise UsageError(f"{name} is {text!r}, but a port is a number from 1 to 65535.")
    return address


def is_wildcard(host: str) -> bool:
    """Whether it stands for every address, as 0.0.0.0 and :: do."""
    return re.fullmatch(r"[0.:]+", host) is not None
