"""Which paths a sync leaves alone."""

import codecs
import fnmatch
import os
import re
from collections.abc import Callable

from tensorway.errors import UsageError
from tensorway.sync.errors import printable
from tensorway.sync.messages import Options

# Takes a path from the top of the tree, and whether it is a folder. The folders above it have passed already.
Matcher = Callable[[bytes, bool], bool]

_END = "\0"  # ends each pattern and each path, and is in no name
_TRAILING_SPACES = re.compile(r"(?<!\\) +$")


def gitignore(patterns: list[bytes]) -> Matcher | None:
    if not patterns:
        return None
    from pathspec import GitIgnoreSpec

    # Patterns that were read from a file may still have its byte-order mark and line ends.
    lines = [_text(pattern.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")) for pattern in patterns]
    for line in lines:
        try:
            GitIgnoreSpec.from_lines([line])
        except Exception:  # its own error, or that of whichever regular-expression library it chose
            raise UsageError(f"Cannot read the pattern '{printable(line)}'. Write it as in .gitignore.") from None
    lines = [_TRAILING_SPACES.sub("", line) for line in lines if line.strip(" !/")]
    files = GitIgnoreSpec.from_lines(_pinned(line) for line in lines if not line.endswith("/"))
    folders = GitIgnoreSpec.from_lines(_pinned(line.removesuffix("/")) for line in lines)
    return lambda path, is_folder: (folders if is_folder else files).match_file(_text(path) + _END)


def left_out(options: Options) -> Matcher | None:
    ignored = gitignore(options.exclude)
    if not options.file_globs and not options.folder_globs:
        return ignored

    def matches(path: bytes, is_folder: bool) -> bool:
        globs = options.folder_globs if is_folder else options.file_globs
        key = os.fsdecode(path if b"/" in path else b"./" + path)
        return any(fnmatch.fnmatch(key, os.fsdecode(glob)) for glob in globs) or bool(
            ignored and ignored(path, is_folder)
        )

    return matches


def _text(path: bytes) -> str:
    # pathspec's expressions treat a newline as the end, so it gets a character from the private range.
    return path.decode("utf-8", "surrogateescape").replace("\n", "\ue00a")


def _pinned(line: str) -> str:
    """In git a pattern speaks of the path itself; in pathspec also of all below it, which goes wrong with "!"."""
    return line + ("/*" if line.endswith("/**") else "") + _END
