"""Real processes for the tests to use and abuse."""

import atexit
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
import weakref

import psutil

KIB = 1 << 10
MIB = 1 << 20
COMMAND = [sys.executable, "-m", "tensorway"]


def eventually(check, timeout=20):
    """Returns the first truthy result of `check`, which may raise until then."""
    deadline = time.monotonic() + timeout
    while True:
        overdue = time.monotonic() > deadline
        try:
            if result := check():
                return result
        except Exception:
            if overdue:
                raise
        assert not overdue, "it never came true"
        time.sleep(0.01)


def reserve_port(owner=None):
    """A port of loopback that the kernel gives to nobody else while `owner`, or else this process, lives.

    It is bound but not listening, so connections are refused until a server binds it with SO_REUSEADDR, as all do.
    """
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    if owner is None:
        atexit.register(held.close)
    else:
        weakref.finalize(owner, held.close)
    return held.getsockname()[1]


def value(seed, size):
    """Bytes that differ for each seed."""
    block = random.Random(str(seed)).randbytes(min(size, 65521))
    return (block * (size // 65521 + 1))[:size]


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=150, check=False, **options)


def pause(process):
    process.send_signal(signal.SIGSTOP)
    threads = [psutil.Process(thread.id) for thread in psutil.Process(process.pid).threads()]
    eventually(lambda: all(not t.is_running() or t.status() == psutil.STATUS_STOPPED for t in threads))


class Node:
    """A `tensorway serve` that comes back on the same port and state directory."""

    def __init__(self, state_dir, memory, flags=(), *, prefix=(), address=None, python=sys.executable):
        self.python = python
        self.state_dir = state_dir
        self.prefix = prefix
        self.address = address or self.new_address()
        self.flags = ["--state-dir", state_dir, *(["--memory", memory] if memory else []), *flags]

    def new_address(self):
        return f"127.0.0.1:{reserve_port(self)}"

    def start(self):
        self.process = self.spawn(["serve", "--listen", self.address, *map(str, self.flags)])
        with self.process.stdout as output:
            line = output.readline()
        assert line.startswith("tensorway node ready on "), line
        self.address = line.split()[-1]

    def spawn(self, arguments):
        command = [*self.prefix, self.python, *COMMAND[1:], *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0

    def hide_socket(self):
        """As from another host. A socket that was only removed would be made again."""
        (decoy := self.state_dir / "decoy").touch()
        decoy.replace(self.state_dir / "node.sock")

    def pause(self):
        pause(self.process)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    @property
    def endpoint(self):
        host, port = self.address.rsplit(":", 1)
        return host, int(port)

    @property
    def memory_file(self):
        return self.state_dir / "cache.mem"


class Program:
    """Python source run in a process of its own, which is killed at the end of the `with`."""

    def __init__(self, source, *arguments, prefix=(), python=sys.executable):
        prelude = f"import os, sys, time, tensorway\nsys.path.append({sys.modules[__name__].__file__!r}[:-10])\n"
        command = [*prefix, python, "-u", "-c", prelude + textwrap.dedent(source), *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.process.__exit__(*exception)

    def read(self):
        return self.process.stdout.readline().strip()

    def tell(self, line=""):
        print(line, file=self.process.stdin, flush=True)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def wait_until_stopped(self):
        eventually(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


def fill(cache, prefix, count, size):
    """Puts `count` values, each made from its key, a few at a time. Returns the keys."""
    keys = [f"{prefix}{number}" for number in range(count)]
    step = max(1, min(64, MIB // max(size, 1)))
    for start in range(0, count, step):
        some = keys[start : start + step]
        assert cache.put(some, [value(key, size) for key in some]).ok
    return keys


def present(cache, keys):
    return [key for key, status in zip(keys, cache.exists(keys), strict=True) if status]


def alone(node, **options):
    """A client of this node by itself, whatever cluster it is in."""
    from tensorway.cache.client import Cache
    from tensorway.cache.client.routing import reach

    namespace = options.pop("namespace", "")
    return Cache(reach(node.address, alone=True, **{"timeout": 20, **options}), namespace)


def lose_list_notes(home):
    """Nodes that start after this do not know that they were in a static list."""
    for note in home.rglob("*.list"):
        note.unlink()


def held_by(node, keys, **options):
    with alone(node, **options) as cache:
        return present(cache, keys)


def listed(nodes):
    return ",".join(node.address for node in nodes)
