"""Which of UCX's transports a pool may use, and what they can reach. A lane is written TRANSPORT/DEVICE."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_RDMA_DEVICES = Path("/sys/class/infiniband")
_SHARED_MEMORY = ("mm", "sm", "shm")
# By the names that select a transport, since UCX warns of settings for one that is not in use.
_TUNING = {
    ("sysv", *_SHARED_MEMORY): {
        # Or UCX drops shared memory from endpoints that report a peer's failure.
        "SYSV_ERROR_HANDLING": "y",
        # A segment must be under 64 KiB. Each connection has a queue at both ends, so it is a short one.
        "SYSV_SEG_SIZE": "63K",
        "SYSV_FIFO_SIZE": "64",
        "SYSV_RX_BUFS_GROW": "66",
    },
    # A blocking connect to a host that does not answer would hold up a worker, and its other peers, for minutes.
    ("tcp",): {"TCP_CONN_NB": "y", "TCP_TX_SEG_SIZE": "256K", "TCP_RX_SEG_SIZE": "256K"},
}


def settings_for(configuration: str) -> dict[str, str]:
    """What to change in UCX's configuration, which is given as lines of NAME=VALUE."""
    chosen = re.search(r"^UCX_TLS=(.*)$", configuration, re.MULTILINE)
    transports = without_posix(without_unnamed_tcp(chosen[1] if chosen else "all"))
    named = set(re.findall(r"\w+", transports))
    # In UCX's rendezvous protocols the peer moves the bytes, and could do so after we have reused the memory.
    settings = {"TLS": transports, "PROTOS": "^get/rndv,put/rndv"}
    for names, tuning in _TUNING.items():
        if named.isdisjoint(names) == transports.startswith("^"):
            settings |= {name: value for name, value in tuning.items() if f"UCX_{name}" not in os.environ}
    return settings


def without_unnamed_tcp(transports: str) -> str:
    """Over TCP, UCX lets whoever reaches its port read and write the whole process. So that must be asked for."""
    if transports.strip() in ("", "all"):
        return "^tcp"
    if transports.startswith("^") and "tcp" not in transports[1:].split(","):
        return f"{transports},tcp"
    return transports


def without_posix(transports: str) -> str:
    """That lane finds a worker by its process and descriptor. Once it has closed, those may well name another file."""
    if transports.startswith("^"):
        return f"{transports},posix"
    names = ("sysv" if name in ("posix", *_SHARED_MEMORY) else name for name in transports.split(","))
    return ",".join(dict.fromkeys(names))


def parse(description: str) -> list[str]:
    """The lanes in UCX's description of a context."""
    return re.findall(r"^#\s+resource \d+\s+:.* (\S+/\S+)$", description, re.MULTILINE)


def rdma_devices() -> list[str]:
    return sorted(device.name for device in _RDMA_DEVICES.glob("*"))


def uses_rdma(lanes: Iterable[str]) -> bool:
    devices = rdma_devices()
    return any(lane.partition("/")[2].partition(":")[0] in devices for lane in lanes)


def reaches_other_hosts(lanes: Iterable[str]) -> bool:
    return any(lane.partition("/")[2] not in ("memory", "cuda", "lo") for lane in lanes)
