"""The options that every serving engine passes on from its own configuration."""

import difflib
from collections.abc import Mapping
from typing import Any

import msgspec

from tensorway.errors import TensorwayError, UsageError

# For an engine that names a block but not the blocks before it. Its prompts then lie on every node, and with one copy
# the loss of any node would cut nearly all of them short.
UNCHAINED_REPLICAS = 2


class UnsupportedEngineError(TensorwayError):
    """An engine is set up in a way in which sharing its KV could change an answer."""


class Options(msgspec.Struct, frozen=True, kw_only=True):
    address: str | None = None
    namespace: str
    transport: str = "auto"
    timeout: float = 2.0
    replicas: int = 1
    salt: str = ""
    model_id: str | None = None
    """Stands for the weights, in place of a hash of them."""


def read_options(
    given: Mapping[str, Any], *, engine: str, where: str, shared: bool = False, replicas: int = 1
) -> Options:
    """`where` is the engine's name for the mapping. In a `shared` one, other names are the engine's own."""
    names = Options.__struct_fields__
    for name in given:
        if name in names:
            continue
        near = difflib.get_close_matches(str(name).lower().removeprefix("tensorway_"), names, n=1, cutoff=0.8)
        if near or not shared:
            remedy = f"Did you mean {near[0]!r}?" if near else f"It has {', '.join(names)}."
            raise UsageError(f"{where} has {name!r}, which is no option of Tensorway's. {remedy}")
    try:
        # Not strict, since a number that passes through a template or YAML often arrives in quotes.
        return msgspec.convert({"namespace": engine, "replicas": replicas, **given}, Options, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{where} is not valid: {error}. timeout and replicas are numbers; put the other options in quotes."
        ) from None
