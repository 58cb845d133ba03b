"""The paths that a source has, also as a file system that ignores case sees them."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator

from tensorway.sync.fs import folders
from tensorway.sync.fs.folders import WORK_NAME

_BUCKETS = 4096
_NUMBER = re.compile(rb"\d+")


class NameSet:
    """Takes 8 bytes for each path. Among a million, the odds of a false match are 2**-40."""

    def __init__(self, paths: Iterable[bytes] = ()) -> None:
        self._buckets = [bytearray() for _ in range(_BUCKETS)]
        self.add(paths)

    def add(self, paths: Iterable[bytes]) -> None:
        for code in map(hash, paths):
            self._buckets[code % _BUCKETS] += code.to_bytes(8, signed=True)

    def __contains__(self, path: bytes) -> bool:
        code = hash(path)
        return code.to_bytes(8, signed=True) in self._buckets[code % _BUCKETS]


class SourceNames:
    """What --delete must leave."""

    def __init__(self) -> None:
        self._paths = NameSet()
        self._unfinished: set[bytes] = set()  # without their numbers

    def add(self, paths: list[bytes]) -> None:
        self._paths.add(paths)
        # Marked with a byte that no path holds, and only where folding changes something.
        self._paths.add([b"\0" + folded for path in paths if (folded := fold(path)) != path])

    def spare_forerunners(self, unfinished: list[bytes]) -> None:
        """While step_2/model.pt is being written, step_1 may be the only whole checkpoint that is left."""
        for path in unfinished:
            self._unfinished.update(itertools.accumulate(_NUMBER.sub(b"0", path).split(b"/"), folders.join))

    def lacking(self, folder: bytes, fd: int) -> Iterator[bytes]:
        """The paths in a target's folder that the source does not have."""
        listed = None
        for name, _ in folders.scan(fd):
            # Unfinished files here are this sync's, or those of one whose target lies within.
            if (path := folders.join(folder, name)) in self._paths or name.startswith(WORK_NAME):
                continue
            if self._unfinished and _NUMBER.sub(b"0", path) in self._unfinished:
                continue
            # Where case is ignored, a file that has just arrived can be listed under its old spelling. Such a folder
            # answers to spellings that it does not list.
            folded = fold(path)
            if (folded in self._paths or b"\0" + folded in self._paths) and (others := _other_spellings(fd, name)):
                if listed is None:
                    with folders.closing(folders.open_below(fd, b"")) as again:
                        listed = NameSet(each for each, _ in folders.scan(again))
                if any(other not in listed for other in others):
                    continue
            yield path


def fold(path: bytes) -> bytes:
    """The same for the spellings that some file system takes for one: in either case, with accents apart or not."""
    if path.isascii():
        return path.lower()
    return _encode(unicodedata.normalize("NFD", unicodedata.normalize("NFD", _decode(path)).casefold()))


def _other_spellings(folder: int, name: bytes) -> list[bytes]:
    """Those that the folder answers to, among a few."""
    text = _decode(name)
    spellings = (text.swapcase(), unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
    others = {name.swapcase(), *map(_encode, spellings)} - {name}
    return [other for other in others if os.access(other, os.F_OK, dir_fd=folder, follow_symlinks=False)]


def _decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
