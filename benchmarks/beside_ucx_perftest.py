"""write_many of 16 x 72 KiB beside ucx_perftest's put bandwidth, in turns; then an idle pool's CPU time.

Both run on the same UCX, with the same lane and settings, and write the same memory again and again. Set UCX_TLS and
UCX_NET_DEVICES to choose the lane, and TENSORWAY_UCX_DIR to choose the UCX.
"""

import os
import socket
import subprocess
import time
from collections.abc import Callable

from tensorway.bench import ucx as bench
from tensorway.bench.cache import Shape
from tensorway.bench.figure import Figure
from tensorway.bench.timing import take_turns
from tensorway.cli.common import print_table
from tensorway.ucx import lanes, library
from tensorway.units import KIB

SHAPE = Shape(16, 72 * KIB)
ROUNDS = 15
DEPTH = 8
IDLE_SECONDS = 25.0  # longer than UCX's keep-alive interval
PERFTEST_BYTES = 1 << 30


def perftest(message_bytes: int, *, own_memory: bool = False) -> float:
    """GB/s, with as many bytes in flight as the pool has."""
    from tensorway import _ucx

    folder = library.load().folder
    settings = {f"UCX_{name}": value for name, value in lanes.settings_for(_ucx.configuration()).items()}
    environment = {**os.environ, **settings, "LD_LIBRARY_PATH": str(folder), "UCX_WARN_UNUSED_ENV_VARS": "n"}
    # Ordinary memory, as the pool is given. In a segment that UCX shares, a put on one host is a plain memcpy.
    if not own_memory:
        environment["UCX_ALLOC_PRIO"] = "mmap"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [str(folder.parent / "bin" / "ucx_perftest"), "-p", port]
    count, depth = PERFTEST_BYTES // message_bytes, DEPTH * SHAPE.size // message_bytes
    test = f"-t ucp_put_bw -s {message_bytes} -n {count} -w {count // 10} -O {depth} -e -f -v".split()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(50):
                time.sleep(0.1)
                client = subprocess.run([*command, "127.0.0.1", *test], env=environment, capture_output=True, text=True)
                if client.returncode == 0:
                    # The overall bandwidth, in MiB/s.
                    return float(client.stdout.splitlines()[-1].split(",")[5]) * 2**20 / 1e9
            raise SystemExit(f"ucx_perftest failed: {client.stdout}{client.stderr}")
        finally:
            server.kill()


def main() -> None:
    with bench.local_target() as target:
        writer = bench.Writer(target, SHAPE.size, workers=1)
        writer.prepare(SHAPE)
        subjects: dict[str, Callable[[], float]] = {
            f"write_many, {SHAPE}": lambda: writer.gb_per_second(0.3, DEPTH),
            "ucx_perftest, the batch in one put": lambda: perftest(SHAPE.size),
            "ucx_perftest, one piece again and again": lambda: perftest(SHAPE.value_bytes),
        }
        if "sysv/memory" in writer.pool.lanes("target"):
            subjects["ucx_perftest, the batch into UCX's own memory"] = lambda: perftest(SHAPE.size, own_memory=True)
        figures = [Figure(str(SHAPE), name, speeds) for name, speeds in take_turns(subjects, ROUNDS).items()]
        writer.check()
        print(f"{library.load()}, over {', '.join(writer.pool.lanes('target'))}")
        rows = [("", "GB/s", "range", "write_many over it")]
        for each in figures:
            rows.append((each.subject, f"{each.median:.2f}", each.range(".2f"), f"{figures[0].over(each).median:.2f}"))
        print_table(rows)

        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        print(f"idle and connected: {(time.process_time() - before) / IDLE_SECONDS:.4%} of a core")
        writer.pool.close()


if __name__ == "__main__":
    main()
