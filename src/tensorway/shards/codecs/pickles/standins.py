"""What a pickle holds in place of classes, arrays and tensors, and how those are put in afterwards."""

import collections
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


def refuse(what: str) -> NoReturn:
    raise UsageError(
        f"It is a pickle of {what}, and only plain data, NumPy arrays and torch tensors load by default, "
        "since a pickle can run any code. If you trust this data, pass trust_pickle=True"
    )


def resolved(value: Any) -> Any:
    return _Resolver().resolve(value) if _may_hold_stand_in(type(value)) else value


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
