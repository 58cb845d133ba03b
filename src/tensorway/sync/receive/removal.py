"""Removes a file, a link or a tree, in its turn among the syncs to it."""

import contextlib
import os
import stat
import time
from collections.abc import Callable

from tensorway.sync.errors import SyncError, explain, home_refused, printable
from tensorway.sync.fs import folders, places
from tensorway.sync.receive import target


def remove_path(path: bytes, allowed: places.Allowed, check: Callable[[], None] = lambda: None) -> bool:
    """Returns whether something was there. A link goes itself, and what it leads to stays.

    `check` raises once whoever asked has gone, so that an interrupt stops the removal.
    """
    above, name = os.path.split(path.rstrip(b"/"))
    if name in (b"", b".", b"..") or b"\0" in name:
        raise SyncError(f"'{printable(path)}' does not end in a name. Name the file or folder to remove.")
    above = places.resolve(above or b".", None)
    real = folders.join(above, name)
    if not places.is_allowed(real, allowed):
        raise places.outside(path, allowed)
    if places.holds_home(real):
        raise home_refused(path)
    if any(places.is_within(folder, real) for folder in allowed or ()):
        raise SyncError(
            f"{printable(path)} is or holds an --allow-path folder, which is never removed. Name something inside it."
        )
    try:
        with contextlib.ExitStack() as held:
            parent = held.enter_context(folders.closing(folders.open_real(above, folders.STEP)))
            found = _take_turn(parent, name, held, check)
            folders.remove(parent, name, note=lambda path: check())
            target.clear_beside(parent, name)
            return found
    except (FileNotFoundError, NotADirectoryError) as error:
        if not os.path.lexists(real):
            return False
        raise explain(error, "remove", path) from None
    except OSError as error:
        raise explain(error, "remove", path) from None


def _take_turn(parent: int, name: bytes, held: contextlib.ExitStack, check: Callable[[], None]) -> bool:
    def wait() -> None:
        check()
        time.sleep(0.02)

    while (found := folders.look(parent, name)) and stat.S_ISDIR(found.st_mode):
        fd = held.enter_context(folders.closing(folders.open_writable(parent, name)))
        target.take_lock(fd, wait, held)
        if target.is_named(fd, parent, name):
            break
    return found is not None
