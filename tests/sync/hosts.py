"""Real servers for the tests, and a link between two ends that can be cut."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from support import COMMAND, eventually, reserve_port

TOKEN = "the token of the sync tests"


class FileNode:
    def __init__(self, state_dir, *allowed, token=TOKEN, wrapper=(), command=COMMAND):
        flags = [part for folder in allowed for part in ("--allow-path", folder)]
        self.process = subprocess.Popen(
            [*wrapper, *command, "serve", "--listen", "127.0.0.1:0", "--memory=1MiB", "--state-dir", state_dir, *flags],
            env={**os.environ, "TENSORWAY_TOKEN": token},
            stdout=subprocess.PIPE,
            text=True,
        )
        with self.process.stdout as output:
            self.address = output.readline().split()[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        self.process.wait()

    def at(self, path):
        return f"tw://{self.address}{path}"

    def sessions(self):
        return [child for host in psutil.Process(self.process.pid).children() for child in host.children()]


class Sshd:
    """Lets this user in with one key, and reads nothing of the user's or the system's own set-up."""

    def __init__(self, folder):
        program = shutil.which("sshd", path="/usr/sbin:/usr/bin:/sbin")
        assert program, "These tests need OpenSSH's sshd."
        for name in ("host", "user", "stranger"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        self.folder, self.port = folder, reserve_port(self)
        (folder / "known").write_text(f"[127.0.0.1]:{self.port} {(folder / 'host.pub').read_text()}")
        (folder / "config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"PermitUserRC no\nKexAlgorithms curve25519-sha256\nLogLevel ERROR\nSetEnv HOME={folder}\n"
        )
        self.process = subprocess.Popen([program, "-D", "-e", "-f", folder / "config"])
        eventually(lambda: socket.create_connection(("127.0.0.1", self.port)).close() or True)
        self.remote_command = shlex.join([sys.executable, "-m", "tensorway"])

    def command(self, key="user"):
        options = ["IdentitiesOnly=yes", "IdentityAgent=none", f"UserKnownHostsFile={self.folder}/known"]
        flags = ["-F", "none", "-p", str(self.port), "-i", str(self.folder / key)]
        return shlex.join(["ssh", *flags, *(f"-o{option}" for option in options)])

    def at(self, path):
        return f"{getpass.getuser()}@127.0.0.1:{path}"


class Link:
    """Forwards to a node and counts. `on_the_way(data, before)` may change what passes, or give None to cut it."""

    def __init__(self, node, on_the_way=lambda data, before: data, admits=lambda number: True, on_the_way_back=bytes):
        self.sent = 0
        self._on_the_way_back = on_the_way_back
        self._on_the_way, self._admits = on_the_way, admits
        self._node = ("127.0.0.1", int(node.address.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def at(self, path):
        return f"tw://127.0.0.1:{self._port}{path}"

    def _accept(self):
        with contextlib.suppress(OSError):
            for number in range(1000):
                near = self._listener.accept()[0]
                if self._admits(number):
                    threading.Thread(target=self._join, args=(near,), daemon=True).start()
                else:
                    near.close()

    def _join(self, near):
        with near, socket.create_connection(self._node) as far:
            back = threading.Thread(target=self._pump, args=(far, near, False), daemon=True)
            back.start()
            self._pump(near, far, True)
            back.join()

    def _pump(self, one, other, outward):
        with contextlib.suppress(OSError):
            while data := one.recv(1 << 16):
                if outward:
                    if (data := self._on_the_way(data, self.sent)) is None:
                        break
                    self.sent += len(data)
                other.sendall(data if outward else self._on_the_way_back(data))
        with contextlib.suppress(OSError):
            other.shutdown(socket.SHUT_WR)
