"""A node's place in a static list, noted beside its starts, so that a restart does not take it for a lone node."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from tensorway.cache.messages import AdoptRequest
from tensorway.node import starts
from tensorway.node.state_dir import is_ours


def read(places: Sequence[str]) -> AdoptRequest | None:
    """The last list that a node in one of these places has adopted."""
    notes = []
    for path in _paths(places):
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            if is_ours(path.parent):
                notes.append((path.stat().st_mtime_ns, msgspec.json.decode(path.read_bytes(), type=AdoptRequest)))
    return max(notes, key=lambda note: note[0])[1] if notes else None


def write(places: Sequence[str], adopted: AdoptRequest) -> None:
    """Without a note, the node needs a client that has the whole list."""
    for place in places:
        for path in _paths([place]):
            with contextlib.suppress(OSError):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                if is_ours(path.parent):
                    (draft := path.with_suffix(".new")).write_bytes(msgspec.json.encode(adopted))
                    draft.replace(path)
                    break


def _paths(places: Sequence[str]) -> Iterator[Path]:
    return (folder / f"{starts.file_name(place)}.list" for folder in starts.folders() for place in places)
