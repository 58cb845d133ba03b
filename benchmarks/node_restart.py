"""Measures the CPU time that a node with many keys takes to stop, to start again, and to drop them all."""

import argparse
import random
import resource
import shutil
import subprocess
import sys
import tempfile

import psutil  # type: ignore[import-untyped]

import tensorway
from tensorway.cli.common import print_table
from tensorway.units import MIB

BATCH = 10_000


def cpu_seconds(node: subprocess.Popen[str]) -> float:
    return float(sum(psutil.Process(node.pid).cpu_times()[:2]))


def stop(node: subprocess.Popen[str]) -> float:
    before = cpu_seconds(node) + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    node.terminate()
    node.wait()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=2_000_000)
    count = parser.parse_args().keys // BATCH * BATCH
    rows = [["step", "keys", "CPU s"]]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as state, tempfile.TemporaryDirectory() as disk:
        flags = [f"--memory={count * 160}", f"--max-keys={count * 11 // 10}", f"--state-dir={state}", f"--disk={disk}"]
        flags += [f"--disk-size={count * 160 + MIB}", "--listen=127.0.0.1:0"]

        def start(step: str) -> tuple[subprocess.Popen[str], tensorway.Cache]:
            node = subprocess.Popen(
                [sys.executable, "-m", "tensorway", "serve", *flags], stdout=subprocess.PIPE, text=True
            )
            assert node.stdout
            address, seconds = node.stdout.readline().split()[-1], cpu_seconds(node)
            cache = tensorway.connect(address, transport="tcp", timeout=120)
            rows.append([step, f"{cache.stats()['keys']:,}", f"{seconds:.1f}"])
            return node, cache

        node, cache = start("start empty")
        try:
            # Rewrites leave the index, the memory and the order of use unrelated, as in a node that has run for long.
            for first in range(0, count, BATCH):
                cache.put([b"%d" % number for number in range(first, first + BATCH)], [bytes(48)] * BATCH)
            for _ in range(0, count, 2 * BATCH):
                cache.put([b"%d" % number for number in random.choices(range(count), k=BATCH)], [bytes(48)] * BATCH)
            node.kill()
            node.wait()
            node, cache = start("start from the memory file")
            rows.append(["stop, and save to disk", "", f"{stop(node):.1f}"])
            shutil.rmtree(state, ignore_errors=True)
            node, cache = start("start from the manifest")
            node.kill()
            node.wait()
            node, cache = start("start from the memory file, with the values on disk")
            before = cpu_seconds(node)
            rows.append(["drop them all", f"{cache.clear():,}", f"{cpu_seconds(node) - before:.1f}"])
        finally:
            node.kill()
            node.wait()
    print_table(rows)


if __name__ == "__main__":
    main()
