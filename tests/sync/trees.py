"""Trees to sync, and ways to compare them."""

import io
import os
import random
import stat
import zlib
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


def walk(top, prefix=""):
    """Each name from `top`, with its entry. pathlib would take most of the suite's time."""
    try:
        entries = list(os.scandir(top))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    for entry in entries:
        yield prefix + entry.name, entry
        if entry.is_dir(follow_symlinks=False):
            yield from walk(entry.path, f"{prefix}{entry.name}/")


def paths(top):
    return [top / name for name, _ in walk(top)]


def names(top):
    return sorted(name for name, _ in walk(top))


def snapshot(top):
    """All that a sync promises to keep, for everything below `top`."""
    found = {}
    for name, entry in walk(top):
        status, content = entry.stat(follow_symlinks=False), None
        if stat.S_ISREG(status.st_mode):
            with io.FileIO(entry) as file:
                content = zlib.crc32(file.readall()), status.st_size
        is_link = stat.S_ISLNK(status.st_mode)
        found[name] = str(Path(entry).readlink()) if is_link else (oct(status.st_mode), status.st_mtime_ns, content)
    return found


def litter(top):
    return [top / name for name, entry in walk(top) if entry.name.startswith(WORK)]


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def set_mtime(path, mtime_ns):
    os.utime(path, ns=(mtime_ns, mtime_ns))
