"""The option records that callers fill in field by field, often straight from YAML, where unset is None."""

from dataclasses import dataclass
from enum import IntEnum
from os import PathLike


class LogLevel(IntEnum):
    TRACE = 0
    DEBUG = 1
    INFO = 2
    WARNING = 3
    ERROR = 4
    FATAL = 5


class TransportType(IntEnum):
    """Each takes shared memory where it works. Else RDMA and GDR take UCX if the node offers it, and the rest TCP."""

    TRANSPORT_TCP = 0
    TRANSPORT_OTHER = 1
    TRANSPORT_RDMA = 2
    TRANSPORT_GDR = 3


class MemoryType(IntEnum):
    MEMORY_DEFAULT = 0
    MEMORY_CUDA = 1


@dataclass(slots=True, kw_only=True)
class InitOption:
    log_dir: str | PathLike[str] | None = None
    log_level: LogLevel | None = LogLevel.INFO
    transport_type: TransportType = TransportType.TRANSPORT_GDR
    flag_file: str | PathLike[str] | None = None
    multi_net_local_interface_names: str | None = None


@dataclass(slots=True, kw_only=True)
class MemoryInfo:
    type: MemoryType = MemoryType.MEMORY_DEFAULT
    cuda_id: int | None = 0


@dataclass(slots=True, kw_only=True)
class KeyOption:
    ns: str | None = ""


@dataclass(slots=True, kw_only=True)
class SetOption(KeyOption):
    ttl_second: float | None = -1


class GetOption(KeyOption):
    __slots__ = ()


class ExistOption(KeyOption):
    __slots__ = ()


class DelOption(KeyOption):
    __slots__ = ()
