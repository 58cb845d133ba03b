"""The names of fields, and WebDataset's rule for which sample a file belongs to."""

import re

from tensorway.shards.format import tar

KEY = "__key__"
# Stands for KEY in an index where a ustar header splits the name in two. The field is then that whole header.
SPLIT_KEY = "/"
# A row is a single field under one of these names, and has no key in its file.
JSON_ROW, PARQUET_ROW = ROWS = "/json", "/parquet"

_LEADING_DOTS = re.compile(rb"(?:\./+)*")
_NO_SAMPLE = re.compile(rb"^__[^/]*__(?:/|$)|(?:^|/)__MACOSX/")


def without_leading_dots(name: bytes) -> bytes:
    return _LEADING_DOTS.sub(b"", name, count=1) if name.startswith(b"./") else name


def split(path: bytes) -> tuple[bytes, str] | None:
    """A file's key and lower-cased suffix, or None if it belongs to no sample."""
    start = path.rfind(b"/") + 1
    dot = path.find(b".", start)
    if dot <= start or (b"__" in path and _NO_SAMPLE.search(path)):
        return None
    return path[:dot], tar.text(path[dot + 1 :]).lower()


def key_in_header(header: bytes) -> str:
    name = without_leading_dots(tar.split_name(header))
    return tar.text((split(name) or (name,))[0])
