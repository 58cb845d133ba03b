"""What is mounted where. A device number does not tell: a bind mount, as containers have, shares its origin's."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    id: bytes
    device: bytes
    root: bytes  # the folder of its file system that shows at the mount point
    kind: bytes
    origin: bytes  # such as server:/export


# By the id of the mount that each lies on, and its mount point. The one at the top lies on b"".
Table = dict[tuple[bytes, bytes], Mount]


def table() -> Table:
    lines = [line.split(b" ") for line in _read("/proc/self/mountinfo").split(b"\n") if line]
    ids, found = {fields[0] for fields in lines}, {}
    for own, parent, device, root, point, *rest in lines:
        kind, origin = rest[rest.index(b"-") + 1 :][:2]
        below = parent if parent in ids and parent != own else b""
        found[below, _unescape(point)] = Mount(own, device, _unescape(root), kind, origin)
    return found


def kind(device: int) -> bytes:
    """The type of a file system, or nothing if it is not listed under this device number."""
    number = b"%d:%d" % (os.major(device), os.minor(device))
    return next((mount.kind for mount in table().values() if mount.device == number), b"")


def identity(fd: int) -> tuple[int, list[bytes]]:
    """Differs on the two sides of a mount point."""
    return os.fstat(fd).st_dev, _read(f"/proc/self/fdinfo/{fd}").partition(b"mnt_id:")[2].split()[:1]


def _unescape(field: bytes) -> bytes:
    return re.sub(rb"\\([0-3][0-7][0-7])", lambda code: bytes([int(code[1], 8)]), field) if b"\\" in field else field


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""
