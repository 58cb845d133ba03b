"""A real etcd, from Debian's etcd-server."""

import subprocess

from support import eventually, reserve_port


class Etcd:
    def __init__(self, folder, *, host="127.0.0.1", prefix=(), flags=(), scheme="http", control_flags=()):
        self.folder, self.endpoint = folder, f"{host}:{reserve_port(self)}"
        self.address = f"etcd://{self.endpoint}/test"
        url, peer = f"{scheme}://{self.endpoint}", f"http://127.0.0.1:{reserve_port(self)}"
        self._control = [*prefix, "etcdctl", "--endpoints", url, *control_flags]
        self._command = [
            *(*prefix, "etcd", "--data-dir", folder, "--listen-client-urls", url, "--advertise-client-urls", url),
            *(
                "--listen-peer-urls",
                peer,
                "--initial-advertise-peer-urls",
                peer,
                "--initial-cluster",
                f"default={peer}",
            ),
            *("--heartbeat-interval", "20", "--election-timeout", "200", *flags),
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        eventually(lambda: self.control("endpoint", "health") is not None, 60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def control(self, *arguments):
        return subprocess.run([*self._control, *arguments], capture_output=True, text=True, check=True).stdout
