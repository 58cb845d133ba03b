"""Which paths a sync leaves alone."""

import fnmatch
import os
from collections.abc import Callable

from tensorway.errors import UsageError
from tensorway.sync.errors import printable
from tensorway.sync.messages import Options

# Takes a path from the top of the tree, and whether it is a folder. The folders above it have passed already.
Matcher = Callable[[bytes, bool], bool]


def gitignore(patterns: list[bytes]) -> Matcher | None:
    if not patterns:
        return None
    from pathspec import GitIgnoreSpec

    lines = [_text(pattern) for pattern in patterns]
    for line in lines:
        try:
            GitIgnoreSpec.from_lines([line])
        except Exception:  # its own error, or that of whichever regular-expression library it chose
            raise UsageError(f"Cannot read the pattern '{printable(line)}'. Write it as in .gitignore.") from None
    # Given "logs/", pathspec would match "logs/*" too, and so prune a folder in which "!logs/keep" names a file.
    files = GitIgnoreSpec.from_lines(line for line in lines if not line.rstrip().endswith("/"))
    folders = GitIgnoreSpec.from_lines(line.rstrip()[:-1] if line.rstrip().endswith("/") else line for line in lines)
    return lambda path, is_folder: (folders if is_folder else files).match_file(_text(path))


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
