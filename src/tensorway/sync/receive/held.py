"""Finished files that wait in the work folder until all that is new has arrived."""

import contextlib
import enum
import os
from collections.abc import Iterator
from typing import BinaryIO

import xxhash


class Turn(enum.IntEnum):
    """The order in which they take their names. What may lead to something else comes after it."""

    LARGE = 0
    SMALL = 1
    POINTER = 2


def held_name(path: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(path).encode() + b".held"


class HeldFiles:
    """Their paths are kept on the disk, since there may be millions."""

    def __init__(self) -> None:
        self._lists: dict[Turn, BinaryIO] = {}

    def add(self, work: int, draft: bytes, path: bytes, turn: Turn) -> None:
        if turn not in self._lists:
            fd = os.open(b"held-%d" % turn, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=work)
            self._lists[turn] = os.fdopen(fd, "r+b")
        # A name that is renamed while its folder is listed can come twice.
        if not os.access(name := held_name(path), os.F_OK, dir_fd=work, follow_symlinks=False):
            self._lists[turn].write(path.hex().encode() + b"\n")
        os.rename(draft, name, src_dir_fd=work, dst_dir_fd=work)

    def turns(self) -> list[Iterator[bytes]]:
        """The paths of each turn. A disk that is too full for a list fails before the first."""
        for paths in self._lists.values():
            paths.seek(0)
        return [(bytes.fromhex(line.decode()) for line in paths) for _, paths in sorted(self._lists.items())]

    def close(self) -> None:
        while self._lists:
            with contextlib.suppress(OSError):  # Nothing that is left to write will be read.
                self._lists.popitem()[1].close()
