"""The API that programs written for the `eic` module call, over Tensorway's cache."""

from tensorway.compat.eic.batches import IOBuffers, StringVector
from tensorway.compat.eic.client import Client
from tensorway.compat.eic.codes import StatusCode
from tensorway.compat.eic.options import (
    DelOption,
    ExistOption,
    GetOption,
    InitOption,
    LogLevel,
    MemoryInfo,
    MemoryType,
    SetOption,
    TransportType,
)

__all__ = [
    "Client",
    "DelOption",
    "ExistOption",
    "GetOption",
    "IOBuffers",
    "InitOption",
    "LogLevel",
    "MemoryInfo",
    "MemoryType",
    "SetOption",
    "StatusCode",
    "StringVector",
    "TransportType",
]
