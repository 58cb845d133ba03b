"""Small files and links that name the newest checkpoint, as `latest` does in DeepSpeed and Megatron."""

import os
import re

from tensorway.sync.fs import places
from tensorway.sync.fs.folders import join

# A name stands for a folder, or for a file with any extension but a log's.
_END = rb"(/|$|[._-](?!(log|out|err|txt)$)[^/\d]+(/|$))"


def first_named(pointer: bytes, text: bytes, paths: list[bytes], roots: places.Roots) -> bytes | None:
    """The first of `paths` that the pointer leads to or into."""
    if not paths or b"\0" in text:
        return None
    folder, text = pointer.rpartition(b"/")[0], text.strip()
    if text.startswith(b"/"):
        named = list(places.paths_in(roots, os.path.realpath(text)))
    else:
        named = [os.path.normpath(join(folder, text))]
    patterns = [_with_any_zeros(each) + _END for each in named]
    if text.isdigit():  # Megatron writes 500 for iter_0000500.
        patterns.append(re.escape(folder and folder + b"/") + rb"[^/\d]*" + _with_any_zeros(text) + _END)
    return next((path for path in paths if any(re.match(pattern, path) for pattern in patterns)), None)


def _with_any_zeros(name: bytes) -> bytes:
    return re.sub(rb"0*(\d+)", rb"0*\1", re.escape(name))
