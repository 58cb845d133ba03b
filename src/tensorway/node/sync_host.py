"""Forks a process for each sync connection that the node passes on standard input, and ends them all with the node.

The node has threads and cannot fork safely, and a new interpreter would cost each sync a tenth of a second.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback

from tensorway.node.sync_counters import SyncCounters
from tensorway.sync import agent
from tensorway.sync.protocol.connection import PREAMBLE, frame
from tensorway.sync.protocol.messages import Failed

MAX_SESSIONS = 256


def main() -> None:
    counters, allowed = SyncCounters(int(sys.argv[1])), [os.fsencode(folder) for folder in sys.argv[2:]]
    for module in ("receiver", "removal"):
        importlib.import_module(f"tensorway.sync.receive.{module}")
    gc.freeze()
    sessions: set[int] = set()

    def reap(*_: object) -> None:
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                sessions.discard(pid)

    signal.signal(signal.SIGCHLD, reap)
    line = socket.socket(fileno=0)
    unwanted: list[socket.socket] = []  # oldest first
    while True:
        ready = select.select([line, *unwanted], [], [])[0]
        for connection in [each for each in unwanted if each in ready]:
            unwanted.remove(connection)
            _refuse(connection)
        if line not in ready:
            continue
        if not (fds := socket.recv_fds(line, 1, 1)[1]):
            break
        if len(sessions) >= MAX_SESSIONS:
            unwanted.append(socket.socket(fileno=fds[0]))
            if len(unwanted) > MAX_SESSIONS:
                _refuse(unwanted.pop(0))
            continue
        # Held off until the child is counted, which it must be before it is reaped.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        with contextlib.suppress(OSError):
            if pid := os.fork():
                sessions.add(pid)
            else:
                _run_session([line, *unwanted], fds[0], allowed, counters)
        os.close(fds[0])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    # A sync is safe against this at any moment.
    for pid in list(sessions):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _refuse(connection: socket.socket) -> None:
    """For a client that has spoken. Any sooner, it could take this for part of the handshake, or lose it to a reset."""
    with connection, contextlib.suppress(OSError):
        connection.recv(1 << 16, socket.MSG_DONTWAIT)
        connection.send(PREAMBLE + frame(Failed(f"The node is busy with {MAX_SESSIONS} syncs. Try later.")))


def _run_session(inherited: list[socket.socket], fd: int, allowed: list[bytes], counters: SyncCounters) -> None:
    try:
        for each in inherited:
            each.close()
        if sockets := agent.serve_in_node(socket.socket(fileno=fd), allowed):
            with contextlib.suppress(OSError):
                counters.add(sockets)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
