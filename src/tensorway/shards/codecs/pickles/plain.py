"""The plain data that a pickle may hold."""

import collections
import datetime
import decimal
import pickle
from collections.abc import Callable
from typing import Any

from tensorway.shards.codecs.pickles.standins import Global, refuse


def _taking(kind: Callable[..., Any], *allowed: type) -> Global:
    """A constructor held to the kinds of argument that pickle itself gives it: bytes(10**12) is not among them."""

    def construct(*arguments: Any) -> Any:
        if any(type(argument) not in allowed for argument in arguments):
            raise pickle.UnpicklingError(f"it calls {kind.__name__} with arguments that pickle does not write")
        return kind(*arguments)

    return Global(construct, kind)


def _latin1(text: str, encoding: str) -> bytes:
    """How protocols before 3 spell bytes."""
    if encoding not in ("latin1", "latin-1"):
        refuse(f"text in the codec {encoding!r:.50}")
    return str.encode(text, "latin1")


def _bytearray(data: bytes | str = b"", encoding: str = "") -> bytearray:
    return bytearray(_latin1(data, encoding) if isinstance(data, str) else memoryview(data))


def _defaultdict(factory: Global | None = None) -> dict[Any, Any]:
    return collections.defaultdict(factory and factory.value)


_BUILTINS = {
    "set": _taking(set, list),
    "frozenset": _taking(frozenset, list),
    "complex": _taking(complex, float, int),
    "bytes": _taking(bytes, bytes),
    "bytearray": Global(_bytearray),
    "range": _taking(range, int),
    "slice": _taking(slice, int, type(None)),
    # Protocols before 3 still use Python 2's names.
    "xrange": _taking(range, int),
    "long": _taking(int),
    "unicode": _taking(str),
    **{kind.__name__: _taking(kind) for kind in (bool, int, float, str, list, tuple, dict)},
}
GLOBALS: dict[tuple[str, str], Global] = {
    **{(module, name): value for module in ("builtins", "__builtin__") for name, value in _BUILTINS.items()},
    # Protocols before 2 name this ahead of the class, which is the name that a refusal should give.
    ("copy_reg", "_reconstructor"): Global(lambda *arguments: refuse("an instance of a class")),
    ("_codecs", "encode"): Global(_latin1),
    ("collections", "OrderedDict"): _taking(collections.OrderedDict, list),
    ("collections", "Counter"): _taking(collections.Counter, dict),
    ("collections", "deque"): _taking(collections.deque, tuple, list, int),
    ("collections", "defaultdict"): Global(_defaultdict),
    ("decimal", "Decimal"): _taking(decimal.Decimal, str),
    ("datetime", "date"): _taking(datetime.date, bytes),
    ("datetime", "time"): _taking(datetime.time, bytes, datetime.timezone),
    ("datetime", "datetime"): _taking(datetime.datetime, bytes, datetime.timezone),
    ("datetime", "timedelta"): _taking(datetime.timedelta, int),
    ("datetime", "timezone"): _taking(datetime.timezone, datetime.timedelta, str),
}
