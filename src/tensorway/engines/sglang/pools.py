"""Finds the memory of the pages in SGLang's host pools."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from tensorway import Pages
from tensorway.engines.blocks import Pieces

# In these, each piece of a page lies a fixed step after that of the page before. Other pools may move theirs.
_REGULAR = ("MHATokenToKVPoolHost", "MLATokenToKVPoolHost")


class HostPool:
    def __init__(self, pool: Any) -> None:
        self.pool = pool
        self.span: int = l3_page_span(pool)
        self._pages = self._as_pages() if type(pool).__name__ in _REGULAR and self.span == pool.page_size else None

    def starts(self, indices: torch.Tensor) -> list[int]:
        return indices[:: self.span].tolist()

    def in_place(self, indices: torch.Tensor) -> Sequence[Pieces] | None:
        """Returns each page's own memory, or None if the pool can only copy a page in and out."""
        starts = self.starts(indices)
        if self._pages and not any(start % self.span for start in starts):
            return self._pages[[start // self.span for start in starts]]  # type: ignore[return-value]
        if (pieces := self._pieces(indices)) is None:
            return None
        # A pool with no pieces holds no bytes. Its keys only say that the other pools' pages were written.
        memory, each = [_memory(*piece) for piece in pieces], len(pieces) // len(starts)
        return [memory[page * each : (page + 1) * each] for page in range(len(starts))]

    def _as_pages(self) -> Pages | None:
        """From where SGLang says that the first and the last page lie, which holds for each of its layouts."""
        count = self.pool.size // self.span
        first, last = (self._pieces(torch.arange(self.span) + page * self.span) for page in (0, count - 1))
        if not first or not last or count < 2:
            return None
        return Pages(
            np.ndarray(
                (count, size), np.uint8, _memory(start, end - start + size), strides=((end - start) // (count - 1), 1)
            )
            for (start, size), (end, _) in zip(first, last, strict=True)
        )

    def _pieces(self, indices: torch.Tensor) -> list[tuple[int, int]] | None:
        try:
            described = self.pool.get_page_buffer_meta(indices)
        except (NotImplementedError, ValueError):
            return None
        return list(zip(*described, strict=True)) if described else []


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)
