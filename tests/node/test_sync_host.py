import os
import socket
import subprocess
import sys

from tensorway import memfd


def test_a_full_node_hears_a_request_and_answers_that_it_is_busy():
    full = "from tensorway.node import sync_host; sync_host.MAX_SESSIONS = 1; sync_host.main()"
    line, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with (
        os.fdopen(memfd.create("tally")) as tally,
        subprocess.Popen([sys.executable, "-c", full, str(tally.fileno())], stdin=far_end, pass_fds=[tally.fileno()]),
        line,
        far_end,
    ):
        clients = []
        for _ in range(2):
            client, connection = socket.socketpair()
            with connection:
                socket.send_fds(line, [b"."], [connection.fileno()])
            clients.append(client)
        with clients[0], clients[1] as second:
            second.sendall(b"a request")
            assert b"The node is busy with 1 syncs" in second.makefile("rb").read()
