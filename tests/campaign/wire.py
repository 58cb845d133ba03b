"""What stands between the campaign's clients and a node."""

import collections
import contextlib
import socket
import threading
import time


class Wire:
    """Forwards TCP to `endpoint`, and hangs up on everyone while that is None."""

    def __init__(self):
        self.endpoint = None
        # For each of the next chunks: None, or the share of its length at which a bit is flipped.
        self.flips = collections.deque()
        self._held_until = {}  # by each socket that is open
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for sock in list(self._held_until):
            _shut(sock)

    def hold(self, seconds):
        """What the connections of this moment send arrives late, while new ones go through."""
        for until in list(self._held_until.values()):
            until[0] = time.monotonic() + seconds

    def close(self):
        _shut(self._listener)
        self.cut()

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._forward, args=self._listener.accept()[:1], daemon=True).start()

    def _forward(self, near):
        with near, socket.socket() as far, contextlib.suppress(OSError):
            if not (endpoint := self.endpoint):
                return
            far.connect(endpoint)
            for sock in (near, far):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._held_until[sock] = [0]
            replies = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            replies.start()
            self._pump(near, far)
            replies.join()
            del self._held_until[near], self._held_until[far]

    def _pump(self, source, sink):
        try:
            while chunk := source.recv(1 << 18):
                if (seconds := self._held_until[source][0] - time.monotonic()) > 0:
                    time.sleep(seconds)
                sink.sendall(self._damaged(chunk) if self.flips else chunk)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            _shut(source)
            _shut(sink)

    def _damaged(self, chunk):
        chunk = bytearray(chunk)
        with contextlib.suppress(IndexError):
            if (share := self.flips.popleft()) is not None:
                place, bit = divmod(int(share * len(chunk) * 8), 8)
                chunk[place] ^= 1 << bit
        return chunk


def _shut(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
