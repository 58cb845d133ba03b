"""What one pass over some tokens found, kept so that no other is needed."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from tensorway.shards.errors import ShardError, describe
from tensorway.shards.format.index import Numbers
from tensorway.shards.storage import disk


class TokenIndex:
    """Rows of 64-bit numbers in a file that is built once, and mapped, so that a process holds nothing for each row."""

    def __init__(self, folder: Path, key: str, shape: tuple[int, ...], build: Callable[[], Iterator[Numbers]]) -> None:
        self.path, self._shape = folder / f"sequences-1-{xxh3_128_hexdigest(os.fsencode(key))}.twtokens", shape
        try:
            if not self._is_whole():
                folder.mkdir(parents=True, exist_ok=True)
                with disk.locked(self.path.with_name(f".{self.path.name}.lock"), wait=True):
                    if not self._is_whole():
                        with disk.replacing(self.path) as file:
                            file.writelines(rows.astype("<i8").tobytes() for rows in build())
            self.__setstate__({})
        except OSError as error:
            remedy = "Make it writable, or choose another with the Dataset's index_dir or TENSORWAY_HOME."
            raise ShardError(f"Cannot keep an index of tokens in {folder}: {describe(error)} {remedy}") from error

    def _is_whole(self) -> bool:
        return self.path.exists() and self.path.stat().st_size == 8 * math.prod(self._shape)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "_shape": self._shape}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.rows: Numbers = np.asarray(np.memmap(self.path, "<i8", "r", shape=self._shape))
