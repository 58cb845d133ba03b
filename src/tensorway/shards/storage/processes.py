"""What cannot cross a fork or a pickle: connections, threads and locks."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class PerProcess(Generic[Value]):
    """Call it for this process's own value, which `make` gives when it is first needed."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        # A parent's value is kept in its children: collecting it there could close the parent's connections.
        self._values: dict[int, Value] = {}

    def __call__(self) -> Value:
        if (process := os.getpid()) not in self._values:
            self._values.setdefault(process, self._make())
        return self._values[process]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_values": {}}
