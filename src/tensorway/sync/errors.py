"""What can go wrong in a sync, and how it is worded."""

import errno
import os
from typing import TYPE_CHECKING

from tensorway.errors import TensorwayError, UsageError

if TYPE_CHECKING:
    from tensorway.sync.report import Report

_FREE_SPACE = "Free some space there, and run it again."
_PERMISSIONS = "Check its owner and mode."
_MOUNT = "A mount point there can be neither removed nor replaced. Unmount it, or leave it out."
_REMEDIES = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EACCES: _PERMISSIONS,
    errno.EPERM: _PERMISSIONS,
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "Check the path.",
    errno.EROFS: "Choose a folder that can be written to.",
    errno.EFBIG: "Choose a file system that takes a file so large.",
    errno.EBUSY: _MOUNT,
    errno.EXDEV: _MOUNT,
    errno.ENAMETOOLONG: "Shorten the name.",
}


class SyncError(TensorwayError):
    """A sync or a removal failed. Every old file is whole. Once targets were tried, `report` says how each fared."""

    report: "Report | None" = None


class LostError(SyncError):
    """The other end hung up or stalled. What has arrived of a large file is kept, so that it can be resumed."""


class SamePlaceError(UsageError):
    """Two locations are one folder."""


def printable(text: str | bytes) -> str:
    """One line that is safe on a terminal, whatever a file or a peer has called itself."""
    if isinstance(text, bytes):
        text = text.decode("utf-8", "backslashreplace")
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def home_refused(path: bytes) -> SyncError:
    return SyncError(
        f"{printable(path)} is or holds a home folder, which is never removed or emptied. Name something inside it."
    )


def explain(error: OSError, verb: str, path: bytes) -> SyncError:
    cause = os.strerror(error.errno) if error.errno else str(error)
    remedy = _REMEDIES.get(error.errno or 0, "Run it again once that is mended.")
    return SyncError(f"Cannot {verb} {printable(path)}: {cause}. {remedy}")
