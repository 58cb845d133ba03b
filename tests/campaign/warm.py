"""A parent that has done its imports, and forks the campaign's processes. That makes a kill cheap."""

import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

NODE = ("tensorway.cli", "tensorway.cli.serve", "tensorway.cluster.membership")


class Parent:
    """Imports `modules`. Each child runs the `main` of the first, and is killed when the parent is closed."""

    def __init__(self, modules, environment):
        # Pools of threads do not survive a fork.
        environment = os.environ | environment | {"OMP_NUM_THREADS": "1"}
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen([sys.executable, "-P", __file__, *modules], stdin=theirs, env=environment)

    def __enter__(self):
        self.ask(None)
        return self

    def __exit__(self, *exception):
        self._socket.close()
        self._process.wait()

    def fork(self, *arguments, **environment):
        output, theirs = os.pipe()
        pid = self.ask([list(map(str, arguments)), environment], theirs)
        os.close(theirs)
        return Child(self, pid, os.fdopen(output))

    def ask(self, request, *descriptors):
        socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
        return json.loads(self._socket.recv(100))


class Child:
    """As much of a Popen as the campaign uses."""

    def __init__(self, parent, pid, stdout):
        self._parent, self.pid, self.stdout, self.returncode = parent, pid, stdout, None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._parent.ask(self.pid)
        return self.returncode

    def wait(self, timeout=300):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, f"Process {self.pid} does not end."
            time.sleep(0.002)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def _serve():
    """Returns only in a child. A request with a descriptor asks for one, and one with a pid for its exit status."""
    children = set()
    with socket.socket(fileno=0) as requests:
        while (message := socket.recv_fds(requests, 1 << 16, 1))[0]:
            request, answer = json.loads(message[0]), None
            if outputs := message[1]:
                if not (answer := os.fork()):
                    break
                children.add(answer)
                os.close(outputs[0])
            elif request and (ended := os.waitpid(request, os.WNOHANG))[0]:
                children.remove(request)
                answer = os.waitstatus_to_exitcode(ended[1])
            requests.send(json.dumps(answer).encode())
        else:
            for pid in children:
                os.kill(pid, signal.SIGKILL)
            os._exit(0)
    os.open(os.devnull, os.O_RDONLY)  # as the standard input, which has just been closed
    os.dup2(outputs[0], 1)
    os.close(outputs[0])
    sys.argv[1:] = request[0]
    os.environ.update(request[1])


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    program, *_ = map(importlib.import_module, sys.argv[1:])
    gc.freeze()
    _serve()
    program.main()
