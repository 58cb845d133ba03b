"""Finds, among the files that a target holds, the one most like a file that is coming."""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterator

from tensorway.sync.fs import folders, places
from tensorway.sync.fs.folders import WORK_NAME, closing, join
from tensorway.sync.protocol import blocks
from tensorway.sync.protocol.messages import SMALL_BYTES, Begin, Entry
from tensorway.sync.receive.target import Target

# A target may be far larger than what is sent to it, so the search is bounded.
_MAX_SEEN = 100_000
_MAX_KEPT = 20_000
_MAX_NEIGHBOURS = 4
_CHECKPOINT_NAME = re.compile(rb"\d+|.*(?:step|ckpt|checkpoint|epoch|iter).*\d.*", re.IGNORECASE)


class ReuseIndex:
    """Paths are real and absolute, or else from the target's root."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._by_key: dict[object, list[bytes]] | None = None

    def may_help(self, entry: Entry) -> bool:
        return any(self._candidates(entry.name, entry.size, entry.mtime_ns))

    def open_best(self, path: bytes, begin: Begin) -> int | None:
        """Opens the file that shares most samples with the one that begins, if any shares one."""
        best, best_score = None, 0
        for candidate in self._worth_sampling(path, begin):
            with contextlib.suppress(OSError), closing(self._open(candidate, folders.READ)) as fd:
                if not stat.S_ISREG(os.fstat(fd).st_mode):
                    continue
                score = sum(map(bytes.__eq__, blocks.samples(fd, begin.size), begin.samples))
                if score > best_score:
                    if best is not None:
                        os.close(best)
                    best, best_score = os.dup(fd), score
                if score == len(begin.samples):
                    break
        return best

    def _worth_sampling(self, path: bytes, begin: Begin) -> Iterator[bytes]:
        yield path  # It often matches in full, and then there is no search.
        others = self._candidates(path.rpartition(b"/")[2], begin.size, begin.mtime_ns)
        # Sampling must stay cheap beside sending.
        limit = min(max(begin.size >> 18, 8), 64)
        yield from dict.fromkeys(other for paths in others for other in paths[:limit] if other != path)

    def _candidates(self, name: bytes, size: int, mtime_ns: int) -> list[list[bytes]]:
        if self._by_key is None:
            self._by_key = {}
            for mtime, path, found_size in sorted(itertools.islice(self._walk(), _MAX_KEPT), reverse=True):
                for key in ((found_size, mtime), path.rpartition(b"/")[2], found_size):
                    self._by_key.setdefault(key, []).append(path)
        # A file that was moved, one that came with an earlier step, and any of its size.
        return [self._by_key.get(key, []) for key in ((size, mtime_ns), name, size)]

    def _walk(self) -> Iterator[tuple[int, bytes, int]]:
        waiting, seen = [*self._neighbours(), b""], 0
        while waiting:
            folder, found = waiting.pop(), []
            with contextlib.suppress(OSError), closing(self._open(folder, folders.LIST)) as fd:
                for name, is_folder in folders.scan(fd):
                    if (seen := seen + 1) > _MAX_SEEN:
                        return
                    if name.startswith(WORK_NAME) or not (status := folders.look(fd, name)):
                        continue
                    if is_folder:
                        found.append((status.st_mtime_ns, join(folder, name)))
                    elif stat.S_ISREG(status.st_mode) and status.st_size > SMALL_BYTES:
                        yield status.st_mtime_ns, join(folder, name), status.st_size
            waiting += [path for _, path in sorted(found)]  # The newest is searched first.

    def _neighbours(self) -> list[bytes]:
        """For a target such as `step_200`, the latest folders beside it that differ only in the number."""
        above, own = os.path.split(self._target.real)
        if not _CHECKPOINT_NAME.fullmatch(own) or not places.is_allowed(above, self._target.allowed):
            return []
        found, shape = [], re.split(rb"\d+", own)
        with contextlib.suppress(OSError), closing(folders.open_real(above)) as fd:
            for name, is_folder in itertools.islice(folders.scan(fd), _MAX_SEEN):
                if is_folder and name != own and re.split(rb"\d+", name) == shape:
                    status = os.lstat(name, dir_fd=fd)
                    if status.st_uid == os.geteuid():
                        found.append((status.st_ctime_ns, join(above, name)))
        return [path for _, path in sorted(found)[-_MAX_NEIGHBOURS:]]

    def _open(self, path: bytes, flags: int) -> int:
        if path.startswith(b"/"):
            return folders.open_real(path, flags)
        return folders.open_below(self._target.root, path, flags)
