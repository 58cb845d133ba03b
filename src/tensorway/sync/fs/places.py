"""Where a path really leads: whether a node may serve it, and whether two paths overlap."""

import contextlib
import functools
import itertools
import os
import pwd
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from tensorway import host
from tensorway.sync.errors import SyncError, printable
from tensorway.sync.fs import mounts
from tensorway.sync.fs.folders import join

# The real paths of the folders that may be touched. None: whatever the user may.
Allowed = Sequence[bytes] | None
# By their real paths, where folders stand in a tree: its top, and those that links out of it lead to.
Roots = Mapping[bytes, bytes]

_SHARED_KINDS = (b"nfs", b"nfs4", b"lustre", b"ceph")
_MAX_OWNERS_SEEN = 64


class Place(Struct):
    """Where a path really leads, in terms that hold whichever way its host was reached."""

    host: bytes
    path: bytes
    lineage: list[list[bytes]]  # the marks of each existing step of the path, from the top
    missing: list[bytes]  # the steps that do not exist yet


def is_within(path: bytes, folder: bytes) -> bool:
    return path == folder or path.startswith(folder.rstrip(b"/") + b"/")


def paths_in(roots: Roots, real: bytes) -> Iterator[bytes]:
    return (join(path, real[len(root) :].lstrip(b"/")) for root, path in roots.items() if is_within(real, root))


def is_allowed(real: bytes, allowed: Allowed) -> bool:
    return allowed is None or any(is_within(real, folder) for folder in allowed)


def expand_home(path: bytes) -> bytes:
    return os.path.expanduser(path)  # noqa: PTH111, since pathlib takes no bytes


def holds_home(real: bytes) -> bool:
    """Whether a folder is or holds the home of this user, of its owner, or of the owner of a folder directly in it."""
    homes, users = {expand_home(b"~")}, {os.geteuid()}
    with contextlib.suppress(OSError):
        users.add(os.lstat(real).st_uid)
        with os.scandir(real) as entries:
            for entry in itertools.islice(entries, _MAX_OWNERS_SEEN):
                users.add(entry.stat(follow_symlinks=False).st_uid)
    for user in users:
        with contextlib.suppress(KeyError):
            homes.add(os.fsencode(pwd.getpwuid(user).pw_dir))
    if any(is_within(home, real) for home in map(os.path.realpath, homes) if os.path.isdir(home)):  # noqa: PTH112
        return True
    # A bind mount gives a home a second path.
    return os.path.lexists(real) and holds(locate(real), locate(os.path.realpath(expand_home(b"~"))))


def resolve(path: bytes, allowed: Allowed) -> bytes:
    """The path without links or dots. Open it with `folders.open_real`, so that it stays the one that was checked."""
    if not path or b"\0" in path or len(path) > 4096:
        raise SyncError(f"'{printable(path[:200])}' is not a path. Check the location.")
    real = os.path.realpath(path)
    if not is_allowed(real, allowed):
        raise outside(path, allowed)
    return real


def outside(path: bytes, allowed: Allowed) -> SyncError:
    folders = ", ".join(map(printable, allowed or ()))
    return SyncError(
        f"{printable(path)} leads outside the folders that this node serves ({folders}). "
        "Choose a path inside one, or start the node with another --allow-path."
    )


def locate(real: bytes, table: mounts.Table | None = None) -> Place:
    table = mounts.table() if table is None else table
    steps = [step for step in real.split(b"/") if step]
    lineage: list[list[bytes]] = []
    mount, inside, existing = None, b"", 0
    for count in range(len(steps) + 1):
        path = b"/" + b"/".join(steps[:count])
        try:
            status = os.lstat(path)
        except OSError:
            break
        existing, inside = count, inside + b"/" + path.rpartition(b"/")[2]
        outer = mount
        while over := table.get((mount.id if mount else b"", path)):
            mount = over
        if mount and mount is not outer:
            inside = mount.root.rstrip(b"/")
            # A bind mount hides the folders above it, which may show somewhere else.
            hidden = inside.split(b"/")
            lineage += [[_path_mark(mount, b"/".join(hidden[:depth]))] for depth in range(1, len(hidden))]
        lineage.append(_marks(status, mount, inside))
    view = os.lstat(b"/")
    machine = b"%s %s %d %d" % (_boot_id(), os.fsencode(os.uname().nodename), view.st_dev, view.st_ino)
    return Place(machine, real, lineage, steps[existing:])


def _marks(status: os.stat_result, mount: mounts.Mount | None, inside: bytes) -> list[bytes]:
    """Two folders that share any of these are one."""
    marks = [b"%s %d %d" % (_boot_id(), status.st_dev, status.st_ino)]
    if os.major(status.st_dev) == 0 and status.st_ctime_ns % 10**9 and status.st_ino > 256:
        # A network file system has another device number on each host, but the same inodes and times.
        marks.append(b"%d %d" % (status.st_ino, status.st_ctime_ns))
    if mount:
        marks.append(_path_mark(mount, inside))
        # Those times move while a job writes, and hosts cache them. A server on loopback is a tunnel to anywhere.
        if mount.kind in _SHARED_KINDS and not mount.origin.startswith((b"127.", b"localhost", b"[::1]")):
            marks.append(b"%s %d" % (mount.origin, status.st_ino))
    return marks


def _path_mark(mount: mounts.Mount, inside: bytes) -> bytes:
    return b"%s %s %s" % (_boot_id(), mount.device, inside)


def holds(outer: Place, inner: Place) -> bool:
    """Whether `inner` is `outer`, or lies in it."""
    if not outer.lineage:
        return False
    if outer.missing:
        return _same(outer.lineage[-1], inner.lineage[-1:]) and inner.missing[: len(outer.missing)] == outer.missing
    return _same(outer.lineage[-1], inner.lineage)


def overlap(one: Place, other: Place) -> bool:
    return holds(one, other) or holds(other, one)


def is_directly_in(file: Place, folder: Place) -> bool:
    return bool(folder.lineage) and not folder.missing and _same(folder.lineage[-1], file.lineage[-2:])


def _same(marks: list[bytes], steps: list[list[bytes]]) -> bool:
    return any(mark in step for step in steps for mark in marks)


@functools.cache
def _boot_id() -> bytes:
    return host.boot_id().hex().encode()
