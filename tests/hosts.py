"""Several hosts on this machine: network namespaces on one bridge, with no way out. It needs root and iproute2."""

import contextlib
import os
import subprocess


class Hosts:
    def __init__(self, count):
        self._prefix = f"tw-{os.urandom(4).hex()}"
        self.ips = [f"10.77.0.{number + 1}" for number in range(count)]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for name in ["switch", *range(len(self.ips))]:
                subprocess.run(["ip", "netns", "add", f"{self._prefix}-{name}"], check=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", f"{self._prefix}-{name}"], check=False)
            self._ip("switch", "link add hub type bridge", "link set hub up")
            for number, ip in enumerate(self.ips):
                self._ip(
                    "switch",
                    f"link add port{number} type veth peer name eth0 netns {self._prefix}-{number}",
                    f"link set port{number} master hub up",
                )
                self._ip(number, f"address add {ip}/24 dev eth0", "link set eth0 up", "link set lo up")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def on(self, number):
        """What to put before a command to run it on that host."""
        return ["ip", "netns", "exec", f"{self._prefix}-{number}"]

    def unplug(self, number):
        """Its packets vanish, and neither side is told."""
        self._ip("switch", f"link set port{number} nomaster")

    def plug(self, number):
        self._ip("switch", f"link set port{number} master hub")

    def _ip(self, name, *commands):
        command = ["ip", "-netns", f"{self._prefix}-{name}", "-batch", "-"]
        subprocess.run(command, input="\n".join(commands), text=True, check=True)
