"""The unpickler, and the plain data that it allows."""

import collections
import datetime
import decimal
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from tensorway.errors import UsageError


class Sealed:
    """Refuses a pickle's attempt to set its attributes."""

    __slots__ = ()

    def __setstate__(self, state: object) -> None:
        raise pickle.UnpicklingError("it sets the state of something that has none")


class StandIn(Sealed):
    """Takes the place of a value while the pickle runs, so that the pickle never holds the value itself."""

    __slots__ = ()

    def __hash__(self) -> int:
        # A set or a key could not be rewritten afterwards.
        refuse("a tensor or a type that is a dict's key or in a set")

    def resolve(self, resolve: Callable[[Any], Any]) -> Any:
        raise pickle.UnpicklingError("it holds a part of an array or a tensor in place of a value")


class Global(StandIn):
    """What a pickle gets for a name. It can call `function`; `value` is what it means when it is not called."""

    __slots__ = ("function", "value")

    def __init__(self, function: Callable[..., Any] | None, value: Any = None) -> None:
        self.function, self.value = function or _not_callable, value

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def resolve(self, resolve: Callable[[Any], Any]) -> Any:
        return super().resolve(resolve) if self.value is None else self.value


class Unpickler(pickle.Unpickler):
    _has_stand_ins = False

    def find_class(self, module: str, name: str) -> Any:
        self._has_stand_ins = True
        return _allowed.get((module, name)) or _find(module, name)

    def result(self) -> Any:
        return self.resolved(self.load())

    def resolved(self, value: Any) -> Any:
        return _Resolver().resolve(value) if self._has_stand_ins and _may_hold_stand_in(type(value)) else value


def refuse(what: str) -> NoReturn:
    raise UsageError(
        f"It is a pickle of {what}, and only plain data, NumPy arrays and torch tensors load by default, "
        "since a pickle can run any code. If you trust this data, pass trust_pickle=True"
    )


def _find(module: str, name: str) -> Global:
    package = module.partition(".")[0]
    if package == "numpy":
        from tensorway.shards.pickles import ndarrays

        _allowed.update(ndarrays.GLOBALS)
    elif package == "torch":
        from tensorway.shards.pickles import tensors

        _allowed.update(tensors.GLOBALS)
    return _allowed.get((module, name)) or refuse(repr(f"{module}.{name}"[:200]))


def _may_hold_stand_in(kind: type) -> bool:
    return issubclass(kind, (StandIn, list, dict, collections.deque)) or kind is tuple


class _Resolver:
    """Puts each stand-in's value in its place. What the pickle shares stays shared."""

    def __init__(self) -> None:
        # The originals are kept, so that no id is used twice.
        self._done: dict[int, tuple[Any, Any]] = {}

    def resolve(self, value: Any) -> Any:
        if not _may_hold_stand_in(type(value)):
            return value
        if id(value) in self._done:
            return self._done[id(value)][1]
        self._done[id(value)] = value, value
        result = value
        if isinstance(value, StandIn):
            result = value.resolve(self.resolve)
        elif isinstance(value, dict):
            for key, item in list(dict.items(value)):
                value[key] = self.resolve(item)
            if type(value) is collections.OrderedDict:
                self.resolve(vars(value))
        elif any(map(_may_hold_stand_in, set(map(type, value)))):
            items = [self.resolve(item) for item in value]
            if isinstance(value, tuple):
                result = tuple(items)
            else:
                value.clear()
                value.extend(items)
        self._done[id(value)] = value, result
        return result


def _not_callable(*arguments: Any) -> NoReturn:
    raise pickle.UnpicklingError("it calls a type that pickles only name")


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
    "xrange": _taking(range, int),
    "slice": _taking(slice, int, type(None)),
    "long": _taking(int),
    "unicode": _taking(str),
    **{kind.__name__: _taking(kind) for kind in (bool, int, float, str, list, tuple, dict)},
}
_allowed: dict[tuple[str, str], Global] = {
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
