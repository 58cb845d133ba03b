"""Packs files of pickles into shards."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorway import settings
from tensorway.errors import TensorwayError, UsageError
from tensorway.shards.codecs.encode import Stored
from tensorway.shards.errors import describe
from tensorway.shards.storage import disk
from tensorway.shards.storage.filesystem import URL
from tensorway.shards.writer import Writer

MAX_SHARD_BYTES = "100MB"


class PackingError(TensorwayError, RuntimeError):
    """A sample could not be packed. The earlier shards are as they were."""


def suffix_list(suffixes: str | Iterable[str], name: str) -> list[str]:
    listed = list(suffixes) if isinstance(suffixes, Iterable) and not isinstance(suffixes, str) else [suffixes]
    if not listed or not all(isinstance(suffix, str) for suffix in listed):
        raise TypeError(f"{name} can only be str or Iterable[str], and is {suffixes!r}.")
    return listed


def _whole_sample(key: str, members: Mapping[str, bytes]) -> dict[str, Any]:
    return {"__key__": key, **members}


def pickles_to_tars(
    dir_input: str | os.PathLike[str],
    input_prefix_subset: Iterable[str],
    input_suffix: str | Iterable[str],
    dir_output: str | os.PathLike[str],
    output_prefix: str,
    func_output_data: Callable[[str, dict[str, Any]], Mapping[str, Any]] = _whole_sample,
    min_num_shards: int | None = None,
) -> None:
    """Packs `{dir_input}/{name}.{suffix}` for each name, in order, into `{dir_output}/{output_prefix}-000000.tar` on.

    `func_output_data(key, {suffix: bytes})` gives the sample, where the key is the name with hyphens for its dots.
    There are at least `min_num_shards` shards if there are as many names. Earlier shards with the prefix are replaced.
    """
    suffixes = suffix_list(input_suffix, "input_suffix")
    if isinstance(input_prefix_subset, str):
        raise TypeError("input_prefix_subset is a list of names, not a str. For a single one, write [it].")
    if min_num_shards is not None and min_num_shards < 1:
        raise UsageError(f"min_num_shards is {min_num_shards}. Pass 1 or more.")
    names = list(input_prefix_subset)
    each = max(len(names) // int(min_num_shards or 1), 1)
    with (
        _in_turn(os.fspath(dir_output), output_prefix),
        Writer(dir_output, prefix=output_prefix, max_bytes=MAX_SHARD_BYTES, max_samples=each) as writer,
    ):
        for name in names:
            try:
                members = {suffix: _read(Path(f"{os.fspath(dir_input)}/{name}.{suffix}")) for suffix in suffixes}
                writer.write(func_output_data(name.replace(".", "-"), members))
            except Exception as error:
                raise PackingError(f"Failed to write {name} into tar files: {describe(error)}") from error


@contextlib.contextmanager
def _in_turn(folder: str, prefix: str) -> Iterator[None]:
    """Lightning calls prepare_data() on every node at once, and on a shared disk Writer would refuse all but one."""
    with contextlib.ExitStack() as stack:
        # Writer says what is wrong with a folder or a prefix.
        with contextlib.suppress(OSError, ValueError):
            if not URL.match(folder):
                (path := settings.typed_path(folder)).mkdir(parents=True, exist_ok=True)
                stack.enter_context(disk.locked(path / f".{prefix}.turn.lock", wait=True))
        yield


def _read(path: Path) -> bytes:
    return Stored(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
