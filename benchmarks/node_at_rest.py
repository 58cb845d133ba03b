"""Measures the CPU and memory of a node that nobody is using: empty, and full of 4 KiB values."""

import subprocess
import sys
import time

import psutil  # type: ignore[import-untyped]

import tensorway
from tensorway.cli.common import print_table
from tensorway.units import GIB, KIB, MIB, format_size

REST_SECONDS = 5


def at_rest(pid: int, memory_bytes: int) -> list[str]:
    node = psutil.Process(pid)
    time.sleep(0.5)

    def wake_ups() -> int:
        return sum(sum(psutil.Process(thread.id).num_ctx_switches()) for thread in node.threads())

    cpu_before, wake_ups_before = sum(node.cpu_times()[:2]), wake_ups()
    time.sleep(REST_SECONDS)
    cpu = sum(node.cpu_times()[:2]) - cpu_before
    return [f"{cpu:.2f}", str(wake_ups() - wake_ups_before), f"{(node.memory_info().rss - memory_bytes) / MIB:.0f}"]


def main() -> None:
    rows = [["memory", "state", f"CPU s in {REST_SECONDS} s", "wake-ups", "resident MiB beyond --memory"]]
    for memory_bytes in (128 * MIB, 512 * MIB, GIB, 4 * GIB):
        command = [sys.executable, "-m", "tensorway", "serve", "--listen", "127.0.0.1:0", "--memory", str(memory_bytes)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
            try:
                assert node.stdout
                with tensorway.connect(node.stdout.readline().split()[-1]) as cache:
                    rows.append([format_size(memory_bytes), "empty", *at_rest(node.pid, memory_bytes)])
                    for batch in range(memory_bytes // MIB * 5 // 4):
                        cache.put([f"{batch}/{number}" for number in range(256)], [bytes(4 * KIB)] * 256)
                    rows.append([format_size(memory_bytes), "full", *at_rest(node.pid, memory_bytes)])
            finally:
                node.terminate()
    print_table(rows, text_columns=2)


if __name__ == "__main__":
    main()
