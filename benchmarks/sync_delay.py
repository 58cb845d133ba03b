"""A link with delay, for kernels without netem. It delays packets, so TCP's windows matter as on a real network.

What is sent to FAR leaves through a TUN device, and comes back with its addresses exchanged: to NEAR, from FAR.
"""

import collections
import contextlib
import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

NEAR, FAR = "192.0.2.1", "192.0.2.2"

_TUNSETIFF = 0x400454CA
_IFF_TUN, _IFF_NO_PI = 0x0001, 0x1000
_MTU = 65_000
_RECEIVE_BUFFERS = Path("/proc/sys/net/ipv4/tcp_rmem")  # each namespace has its own
_INSIDE = "SYNC_BENCHMARK_NAMESPACE"


def enter_own_network() -> None:
    """Starts this program again in a network namespace of its own, unless it is there already."""
    if not os.environ.get(_INSIDE):
        os.execvpe("unshare", ["unshare", "--net", sys.executable, *sys.argv], {**os.environ, _INSIDE: "1"})


@contextlib.contextmanager
def delayed_link(round_trip_seconds: float) -> Iterator[None]:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"delay", _IFF_TUN | _IFF_NO_PI))
    steps = f"link set lo up\naddr add {NEAR} peer {FAR} dev delay\nlink set delay up mtu {_MTU} txqueuelen 10000\n"
    subprocess.run(["ip", "-batch", "-"], input=steps, text=True, check=True)
    # The default buffer holds two packets of this size, from which a window takes seconds to grow. This holds as many
    # as a sender starts with. The limit stays.
    least, _, most = _RECEIVE_BUFFERS.read_text().split()
    _RECEIVE_BUFFERS.write_text(f"{least} {16 * _MTU} {most}")
    relay = multiprocessing.get_context("fork").Process(
        target=_reflect, args=(device, round_trip_seconds / 2), daemon=True
    )
    relay.start()
    os.close(device)
    try:
        yield
    finally:
        relay.kill()
        relay.join()


def _reflect(device: int, seconds: float) -> None:
    held: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        select.select([device], [], [], max(held[0][0] - time.monotonic(), 0) if held else None)
        with contextlib.suppress(BlockingIOError):
            for _ in range(16):
                if (packet := os.read(device, _MTU))[0] >> 4 == 4:
                    held.append((time.monotonic() + seconds, packet))
        while held and held[0][0] <= time.monotonic():
            view = memoryview(held.popleft()[1])
            # The checksums are sums, so they stay right.
            os.writev(device, [view[:12], view[16:20], view[12:16], view[20:]])
