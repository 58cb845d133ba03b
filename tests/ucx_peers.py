"""A process with a UCX pool and a region, for the tests to write to."""

import ctypes
import zlib

import psutil

from support import MIB, Program, pause

_SOURCE = """
    import zlib
    from tensorway.ucx import WorkerPool
    pool, memory = WorkerPool(2), bytearray(int(sys.argv[1]))
    region = pool.register(memory)
    for line in sys.stdin:
        print(repr(eval(line)))
"""


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def held():
    """This process's descriptors, mappings, bytes from malloc, and resident bytes."""
    mallinfo2, me = ctypes.CDLL(None).mallinfo2, psutil.Process()
    mallinfo2.restype = _MallocInfo
    counts = mallinfo2().counts
    return me.num_fds(), len(me.memory_maps(grouped=False)), counts[4] + counts[7], me.memory_info().rss


class Target(Program):
    def __init__(self, size=32 * MIB, name="target"):
        super().__init__(_SOURCE, size)
        self.name, self.size = name, size
        self.worker, self.rkey, self.address = self.ask("pool.receive_address('writer'), region.rkey, region.address")

    def ask(self, expression):
        self.tell(expression)
        return eval(self.read())

    def write(self, pool, data, offset=0):
        return pool.write(self.name, self.worker, self.rkey, self.address + offset, data)

    def write_many(self, pool, pieces, offset=0):
        return pool.write_many(self.name, self.worker, self.rkey, self.address + offset, pieces)

    def holds(self, data, offset=0):
        return self.ask(f"zlib.crc32(memory[{offset}:{offset + len(data)}])") == zlib.crc32(data)

    def pause(self):
        pause(self.process)
