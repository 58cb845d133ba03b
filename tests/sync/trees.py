"""Trees to sync, and ways to compare them."""

import hashlib
import os
import random
import stat
from pathlib import Path

WORK = ".tensorway-partial"


def noise(seed, size):
    """Bytes in which no block repeats."""
    return random.Random(str(seed)).randbytes(size)


def make(top, files):
    """A value is a file's content, None for a folder, or a Path for a link."""
    top.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = top / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir(exist_ok=True)
        elif isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return top


def paths(top):
    return [Path(folder, name) for folder, folders, files in os.walk(top) for name in folders + files]


def names(top):
    return sorted(str(path.relative_to(top)) for path in paths(top))


def snapshot(top):
    """All that a sync promises to keep, for everything below `top`."""
    found = {}
    for path in paths(top):
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            facts = str(path.readlink())
        else:
            content = hashlib.md5(path.read_bytes()).hexdigest() if stat.S_ISREG(status.st_mode) else None
            facts = (oct(status.st_mode), status.st_mtime_ns, content)
        found[str(path.relative_to(top))] = facts
    return found


def litter(top):
    return [path for path in paths(top) if path.name.startswith(WORK)]


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def set_mtime(path, mtime_ns):
    os.utime(path, ns=(mtime_ns, mtime_ns))
