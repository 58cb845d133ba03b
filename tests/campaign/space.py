"""Asks a node about its space, below the public calls, which cannot see the arena's headroom."""

import os
import socket
import struct
import time

import msgspec

from faults import memory_shape
from support import Program
from tensorway import _native
from tensorway.cache.messages import SOCKET_NAME, Greeting
from tensorway.net.dial import Endpoint, dial

# A FrameHeader after its checksum, of which only the op and the grant's bytes are used.
_FRAME, _RESERVE = struct.Struct("<8xB3x64xQ8x"), 7

_STALLED = """
    from faults import tripwire
    data = tripwire(b"\\xee" * int(sys.argv[2]))
    tensorway.connect(sys.argv[1], transport="shm", timeout=120).put(["stalled"], [data])
    print("done")
"""


def grants_whole_arena(state_dir):
    """Whether one writer can reserve all but the line that a link may need. That evicts every value."""
    wanted = memory_shape(state_dir / "cache.mem").arena_bytes - 64
    endpoint = Endpoint(socket.AF_UNIX, os.fsencode(state_dir / SOCKET_NAME))
    greeting = msgspec.msgpack.encode(Greeting(os.urandom(16), 1))
    dialed = dial(endpoint, peer="the node", token=None, greeting=greeting, deadline=time.monotonic() + 120)
    with socket.socket(fileno=os.dup(dialed.socket.fd)) as sock:
        sock.setblocking(True)
        request = _FRAME.pack(_RESERVE, wanted)
        sock.sendall(_native.crc32c(request).to_bytes(4, "little") + request)
        op, granted = _FRAME.unpack(sock.recv(4 + _FRAME.size, socket.MSG_WAITALL)[4:])
    for descriptor in (*dialed.files, dialed.socket):
        descriptor.close()
    assert op == _RESERVE
    return granted == wanted


def stalling_writer(address, size):
    """A process that stops half-way through its copy into a reservation, and prints "done" once it has gone on."""
    return Program(_STALLED, address, size)
