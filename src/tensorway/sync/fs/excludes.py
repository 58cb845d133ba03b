"""Which paths a sync leaves alone."""

import re
from collections.abc import Callable, Iterable

from tensorway.errors import UsageError
from tensorway.sync.errors import printable

# Takes a path from the top of the tree, and whether it is a folder. The folders above it have passed already.
Matcher = Callable[[bytes, bool], bool]

_END = "\0"  # ends each pattern and each path, and is in no name
_BRACES = re.compile(r"(?<!\\)\{[^{},]*,[^{}]*\}")
_NAMED_CLASS = re.compile(r"(?<!\\)\[[^]]*\[:[a-z]+:\]")  # which git knows, and pathspec does not
_HASH_NAME = re.compile(r"#(\w[\w.-]*|\*)#?/?\**")
_TRAILING_SPACES = re.compile(r"(?<!\\) +$")


def normalize(patterns: Iterable[bytes]) -> list[bytes]:
    """The lines that say something, each in a form that can match."""
    texts = (line.decode("utf-8-sig", "surrogateescape") for pattern in patterns for line in pattern.splitlines())
    # Git takes #recycle for a comment. Taken as a name it protects that folder, and otherwise matches nothing.
    texts = ("\\" + text if _HASH_NAME.fullmatch(text) else text for text in texts)
    lines = (_TRAILING_SPACES.sub("", text) for text in texts if text.strip(" !/") and not text.startswith("#"))
    return [_as_meant(line).encode("utf-8", "surrogateescape") for line in lines]


def gitignore(patterns: Iterable[bytes]) -> Matcher | None:
    if not (lines := list(map(_text, normalize(patterns)))):
        return None
    from pathspec import GitIgnoreSpec

    for line in lines:
        try:
            GitIgnoreSpec.from_lines([line])
        except Exception:  # its own error, or that of whichever regular-expression library it chose
            raise UsageError(f"Cannot read the pattern '{printable(line)}'. Write it as in .gitignore.") from None
    files = GitIgnoreSpec.from_lines(_pinned(line) for line in lines if not line.endswith("/"))
    folders = GitIgnoreSpec.from_lines(_pinned(line.removesuffix("/")) for line in lines)
    return lambda path, is_folder: (folders if is_folder else files).match_file(_text(path) + _END)


def _as_meant(line: str) -> str:
    """To git, ./logs and a//b match nothing. People mean the paths that they are."""
    sign, steps = "!" * line.startswith("!"), line.removeprefix("!").split("/")
    names = [step for step in steps if step not in ("", ".")]
    if _BRACES.search(line):
        raise UsageError(
            f"Only a shell expands the braces of '{printable(line)}'. "
            "Give each pattern apart, or write \\{ for a brace in a name."
        )
    if _NAMED_CLASS.search(line):
        raise UsageError(f"'{printable(line)}' has a class such as [:digit:]. Write a range such as [0-9] instead.")
    if ".." in names or not names:
        raise UsageError(
            f"The pattern '{printable(line)}' names nothing inside the source. "
            "Write the path from the source's top, such as /logs."
        )
    return sign + "/" * (steps[0] in ("", ".")) + "/".join(names) + "/" * (steps[-1] in ("", "."))


def _text(path: bytes) -> str:
    # pathspec's expressions treat a newline as the end, so it gets a character from the private range.
    return path.decode("utf-8", "surrogateescape").replace("\n", "\ue00a")


def _pinned(line: str) -> str:
    """In git a pattern speaks of the path itself; in pathspec also of all below it, which goes wrong with "!"."""
    return line + ("/*" if line.endswith("/**") else "") + _END
