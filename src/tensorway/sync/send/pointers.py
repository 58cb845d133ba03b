"""Small files and links that name the newest checkpoint, as `latest` does in DeepSpeed and Megatron."""

import os
import re

from tensorway.sync.fs.folders import join

_NUMBER = re.compile(rb"0*(\d+)")


def first_named(pointer: bytes, text: bytes, paths: list[bytes]) -> bytes | None:
    """The first of `paths` that the pointer leads to or into."""
    named = _steps(os.path.normpath(join(pointer.rpartition(b"/")[0], text.strip())))
    return next((path for path in paths if _steps(path)[: len(named)] == named), None)


def _steps(path: bytes) -> list[object]:
    """Only numbers count in a name that has some, since Megatron writes 500 for iter_0000500."""
    return [_NUMBER.findall(step) or step for step in path.split(b"/")]
