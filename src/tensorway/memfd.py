"""Files that live in memory and have no name."""

import os


def create(label: str) -> int:
    """A descriptor that closes on exec. Pythons built for old C libraries, such as conda's, lack os.memfd_create."""
    import ctypes  # Slow to import, and most syncs never come here.

    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), 1)  # MFD_CLOEXEC
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
