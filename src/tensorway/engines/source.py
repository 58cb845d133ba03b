"""Describes classes and functions as they are in memory, so that an edit under an old name gets new keys."""

import contextlib
import functools
import hashlib
import sys
import types
from pathlib import Path
from typing import Any

# Programs that run one model rarely have the same torch, and a configuration has the version of Transformers.
_BY_NAME = {"torch", "transformers", *sys.stdlib_module_names}
_CONSTANTS = (int, float, str, bytes, type(None))


class Source:
    """A program's own code goes by what it says and refers to, and an installed package's by name and version."""

    def __init__(self) -> None:
        self._seen: dict[object, int] = {}

    def describe(self, value: Any) -> object:
        """In terms that JSON can hold. Of what is neither code nor a constant, it gives only the type."""
        if isinstance(value, _CONSTANTS):
            return repr(value)
        if isinstance(value, tuple):
            return list(map(self.describe, value))
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, *value.keywords.items()))
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            return self.describe(value.__func__)
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, types.BuiltinFunctionType):
            return value.__qualname__
        if not isinstance(value, type | types.FunctionType):
            return type(value).__qualname__
        if value in self._seen:
            return self._seen[value]
        self._seen[value] = len(self._seen)
        return value.__qualname__, self._class(value) if isinstance(value, type) else self._function(value)

    def _class(self, kind: type) -> object:
        if package := _installed(kind.__module__):
            return package
        # What `__init__` does is in the instance.
        members = [item for item in vars(kind).items() if not item[0].startswith("__") or item[0] == "__call__"]
        return self.describe((kind.__bases__, *members))

    def _function(self, function: types.FunctionType) -> object:
        # Unlike __module__, this is not copied by functools.wraps.
        if package := _installed(function.__globals__.get("__name__", "")):
            return package, self.describe(getattr(function, "__wrapped__", None))
        digest, names = _code(function.__code__)
        used = [function.__globals__.get(name) for name in names]
        modules = [each for each in used if isinstance(each, types.ModuleType) and not _installed(each.__name__)]
        used += [vars(module).get(name) for module in modules for name in names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                used.append(cell.cell_contents)
        return digest, self.describe((function.__defaults__, *(function.__kwdefaults__ or {}).items(), *used))


@functools.cache
def _installed(module: str) -> str | None:
    """Returns the package's name and version, or None for a script, a notebook or the code of a checkpoint."""
    package = module.partition(".")[0]
    if package in _BY_NAME:
        return module
    found = sys.modules.get(package)
    folders = Path(getattr(sys.modules.get(module), "__file__", None) or "").parts
    if module != "__main__" and ("site-packages" in folders or "dist-packages" in folders):
        return f"{module} {getattr(found, '__version__', '')}"
    return None


def _code(code: types.CodeType) -> tuple[str, list[str]]:
    """Returns a digest that leaves out its file and lines, and the names that it uses."""
    constants: list[object] = []
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            digest, inner = _code(constant)
            constants.append(digest)
            names += inner
        else:
            constants.append(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
    return hashlib.sha256(code.co_code + repr((constants, code.co_names)).encode()).hexdigest(), names
