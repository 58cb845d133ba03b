"""Reads many small ranges of cached files in one system call, since a call for each would be most of a loader's time.

The files are mapped, but only the kernel touches the mappings: it gathers the ranges into a memory file. So a file
that is cut, or a mount that is lost, gives an error here, where a plain read of a mapping would die of SIGBUS.
"""

import ctypes
import io
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from tensorway import forks
from tensorway.shards.index import Numbers
from tensorway.units import KIB

_IOV_MAX = 1024
_TAIL_BYTES = 128 * KIB

_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = _libc.pwritev.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]
_libc.pwritev.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_long]
_per_thread = threading.local()


class MappedFiles:
    def __init__(self, sizes: Sequence[int], open_file: Callable[[int], int]) -> None:
        self._addresses, self._last_addresses = np.zeros((2, len(sizes)), np.int64)
        self._last_bytes = np.zeros(len(sizes), np.uint8)
        weakref.finalize(self, _unmap, self._addresses, sizes).atexit = False
        for number, size in enumerate(sizes):
            with io.FileIO(open_file(number)) as file:
                # Python's mmap would keep a descriptor for each file.
                if (address := _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)) == -1:
                    raise OSError("the file cannot be mapped")
                self._addresses[number] = address
                start = max(size - _TAIL_BYTES, 0)
                tail = os.pread(file.fileno(), size - start, start).rstrip(b"\0") or b"\0"
                self._last_addresses[number], self._last_bytes[number] = address + start + len(tail) - 1, tail[-1]

    def read(self, files: Numbers, offsets: Numbers, sizes: Numbers) -> list[bytes] | None:
        """None if a file cannot be read. The ranges must lie within the files' sizes."""
        # The rest of the page in which a file was cut reads as zeros, so its last byte that is not zero is read too.
        used = np.flatnonzero(np.bincount(files))
        ranges = np.ones((len(files) + len(used), 2), np.int64)
        ranges[: len(files), 0], ranges[: len(files), 1] = self._addresses[files] + offsets, sizes
        ranges[len(files) :, 0] = self._last_addresses[used]
        scratch, total = _scratch(), 0
        for start in range(0, len(ranges), _IOV_MAX):
            some = ranges[start : start + _IOV_MAX]
            if _libc.pwritev(scratch, some.ctypes.data, len(some), total) != (size := int(some[:, 1].sum())):
                return None
            total += size
        gathered = os.pread(scratch, total, 0)
        if len(gathered) != total or not gathered.endswith(self._last_bytes[used].tobytes()):
            return None
        return list(map(io.BytesIO(gathered).read, sizes.tolist()))


def _scratch() -> int:
    if not hasattr(_per_thread, "file") or _per_thread.file.fd < 0:
        with forks.no_fork:
            _per_thread.file = forks.Descriptor(_libc.memfd_create(b"tensorway-shards", 1))  # MFD_CLOEXEC
    return int(_per_thread.file.fd)


def _unmap(addresses: Numbers, sizes: Sequence[int]) -> None:
    for address, size in zip(addresses.tolist(), sizes, strict=True):
        if address:
            _libc.munmap(address, size)
