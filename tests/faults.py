"""Ways to make a fault happen at a chosen moment."""

import contextlib
import ctypes
import mmap
import os
import signal
import socket
import struct
import subprocess
import threading

from tensorway import _native
from tensorway.cache.server.sizing import Shape

_handlers = []


def tripwire(data):
    """A copy of `data` that stops this process (SIGSTOP) when native code gets half-way through it.

    Use it before connecting: it confines the process to one CPU, so that no helper thread copies ahead.
    """
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    buffer = mmap.mmap(-1, len(data))
    buffer.write(data)
    middle = len(data) // 2 // mmap.PAGESIZE * mmap.PAGESIZE
    page = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(buffer)) + middle)
    libc = ctypes.CDLL(None)

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def stop(_):
        os.kill(os.getpid(), signal.SIGSTOP)
        libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)

    _handlers.append(stop)
    libc.signal(signal.SIGSEGV, stop)
    assert libc.mprotect(page, mmap.PAGESIZE, 0) == 0
    return buffer


def flip_bit(path, marker):
    """Damages the first place where `marker` stands in a file."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        place = memory.find(marker)
        assert place >= 0
        memory[place + len(marker) // 2] ^= 1


def memory_shape(path):
    with path.open("rb") as file:
        return Shape(*struct.unpack("<16xQQQ", file.read(40)))


def memory_regions(path):
    """Where each part of a memory file starts and ends, as native/store/layout.h has it."""
    shape, buckets = memory_shape(path), 4096 + 24 * _native.MAX_WRITERS
    entries, arena = buckets + 64 * (shape.max_keys // 4 + 1), _native.file_bytes(0, shape.max_keys)
    hints = entries + 64 * (shape.max_keys + 1)
    return {
        "buckets": (buckets, entries),
        "entries": (entries, hints),
        "hints": (hints, arena),
        "arena": (arena, arena + shape.arena_bytes),
    }


_HANGING = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/types.h>
#include <unistd.h>

#define HANGS(call, variable) \\
  ssize_t call(int fd, void* vectors, int count, off_t offset, int flags) { \\
    while (access(getenv(variable), F_OK) == 0) usleep(10000); \\
    return ((typeof(call)*)dlsym(RTLD_NEXT, #call))(fd, vectors, count, offset, flags); \\
  }
HANGS(preadv2, "HANG_READS") HANGS(pwritev2, "HANG_WRITES")
"""


def hanging_disk(folder, preload=None):
    """A prefix for a node, whose disk then hangs for as long as `folder` has a file named reads, or writes."""
    library = folder / "hanging.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"], input=_HANGING, text=True, check=True)
    preload = f"{preload or os.environ.get('LD_PRELOAD', '')} {library}"
    return ["env", f"LD_PRELOAD={preload}", f"HANG_READS={folder}/reads", f"HANG_WRITES={folder}/writes"]


class Proxy:
    """Forwards TCP to a node. `edit_requests` and `edit_replies` see each chunk, and may change it or block."""

    def __init__(self, node):
        self.edit_requests = self.edit_replies = lambda chunk: chunk
        self.refuses = False
        self.open_directions = set()  # two for each connection
        self._node = node
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for sock in self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.refuses:
                    near.close()
                    continue
                far = socket.create_connection(self._node.endpoint)
                self.client = near
                self._sockets += [near, far]
                for ends in ((near, far, "edit_requests"), (far, near, "edit_replies")):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.open_directions.add(ends[0])
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, edit):
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                sink.sendall(getattr(self, edit)(chunk))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
        self.open_directions.discard(source)


class Gate:
    """A proxy's edit that holds up the first chunk with `marker` in it, until it is opened."""

    def __init__(self, marker):
        self._marker = marker
        self.reached = threading.Event()
        self._opened = threading.Event()

    def __call__(self, chunk):
        if self._marker in chunk and not self.reached.is_set():
            self.reached.set()
            self._opened.wait(60)
        return chunk

    def open(self):
        self._opened.set()
