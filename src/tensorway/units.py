"""Sizes and durations, as people type and read them."""

import math
import numbers
import re
import sys
from fractions import Fraction

from tensorway.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"([0-9]{1,24}(?:\.[0-9]{0,24})?|\.[0-9]{1,24})\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


def parse_size(size: int | str, *, name: str = "size") -> int:
    """Returns a count of bytes. `4GiB`, `4Gi` and `4g` count in 1024s, as Docker does; `4GB` in 1000s."""
    if isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) >= 0:
        return int(size)
    match = _SIZE.fullmatch(size.strip()) if isinstance(size, str) else None
    if match:
        number, prefix, binary, byte = match.groups()
        if prefix:
            base: int = 1000 if byte and not binary else 1024
            return int(Fraction(number) * base ** ("kmgt".index(prefix.lower()) + 1))
        if number.isdigit():
            return int(number)
    raise UsageError(f"{name} is {size!r}, which is not a size. Write it like 512MiB, 1.5GiB or 65536.")


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.1f}".removesuffix(".0") + f" {unit}"


def check_seconds(seconds: float, *, name: str) -> float:
    """Returns a duration that is a finite number of seconds above zero."""
    if isinstance(seconds, bool) or not isinstance(seconds, float | int | numbers.Real):
        raise TypeError(f"{name} is a number of seconds, not {type(seconds).__name__}.")
    if not 0 < seconds < math.inf:
        raise UsageError(f"{name} is {seconds!r}. Pass a finite number of seconds above zero.")
    return float(min(seconds, sys.float_info.max) if isinstance(seconds, int) else seconds)
