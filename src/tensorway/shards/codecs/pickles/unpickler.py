"""The unpickler that gives a pickle only what it is told to, and refuses one that is past the limits."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from tensorway import _native
from tensorway.errors import UsageError
from tensorway.shards.codecs.pickles import ndarrays, plain, standins
from tensorway.shards.codecs.pickles.standins import Global

Globals = Mapping[tuple[str, str], Global]

_GLOBALS = {**plain.GLOBALS, **ndarrays.GLOBALS}


class Unpickler(pickle.Unpickler):
    """`torch_globals` is called only for a pickle that names torch, since it imports that."""

    def __init__(self, file: io.BytesIO, torch_globals: Callable[[], Globals] = dict) -> None:
        super().__init__(file)
        self._file, self._torch_globals, self._has_stand_ins = file, torch_globals, False

    def find_class(self, module: str, name: str) -> Any:
        self._has_stand_ins = True
        allowed = self._torch_globals() if module.partition(".")[0] == "torch" else _GLOBALS
        return allowed.get((module, name)) or standins.refuse(repr(f"{module}.{name}"[:200]))

    def load(self) -> Any:
        if excess := _native.pickle_excess(self._file.getvalue(), self._file.tell()):
            raise UsageError(f"It is a damaged pickle, or one past a limit: it {excess}. Pack it again, or more simply")
        return super().load()

    def result(self) -> Any:
        value = self.load()
        return standins.resolved(value) if self._has_stand_ins else value
