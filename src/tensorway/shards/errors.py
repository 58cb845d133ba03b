"""What can go wrong with shards, beyond wrong usage."""

import importlib
from typing import Any

from tensorway.errors import MissingExtraError, TensorwayError


class ShardError(TensorwayError):
    """A shard is cut, damaged or out of reach, or has changed under its reader. The message names it."""


class SampleError(TensorwayError):
    """A sample cannot be decoded, transformed or collated. The message names its shard and key."""


def import_extra(module: str, feature: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(feature, extra) from error


def describe(error: BaseException) -> str:
    """Another error as the last sentence of a message."""
    text = str(error).rstrip(".")
    if isinstance(error, TensorwayError):
        return f"{text}."
    return f"{type(error).__name__}: {text}." if text else f"{type(error).__name__}."
