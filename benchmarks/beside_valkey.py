"""Runs the cache benchmark with Valkey (or Redis) as one more subject, through redis-py with hiredis."""

import argparse
import contextlib
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Any

import redis

import tensorway
from tensorway.bench.cache import (
    DEFAULT_SHAPES,
    Batch,
    Figure,
    Memcpy,
    Shape,
    Subject,
    Tensorway,
    Workspace,
    measure,
)
from tensorway.cli.bench.cache import print_figures
from tensorway.units import MIB

DATA_BYTES = 512 * MIB


class Valkey:
    """Most of a large set's time goes on touching new pages. A warm server never gives its pages back."""

    def __init__(self, client: Any, *, warm: bool) -> None:
        self.name = "valkey-warm" if warm else "valkey"
        self._client = client
        self._warm = warm

    def put(self, batch: Batch) -> None:
        if len(batch.keys) == 1:
            self._client.set(batch.keys[0], batch.sources[0])
            return
        pipeline = self._client.pipeline(transaction=False)
        for key, source in zip(batch.keys, batch.sources, strict=True):
            pipeline.set(key, source)
        pipeline.execute()

    def get(self, batch: Batch) -> None:
        if len(batch.destinations[0]) < MIB:
            values = self._client.mget(batch.keys)
        else:
            pipeline = self._client.pipeline(transaction=False)
            for key in batch.keys:
                pipeline.get(key)
            values = pipeline.execute()
        for destination, value in zip(batch.destinations, values, strict=True):
            destination[:] = value

    def end_round(self, batches: Sequence[Batch]) -> None:
        # Off the clock: its eviction is approximate, and would drop keys that the round is about to read.
        if not self._warm:
            self._client.flushall()
            return
        for batch in batches:
            self._client.delete(*batch.keys)


@contextlib.contextmanager
def running_valkey(program: str, *, warm: bool) -> Iterator[Valkey]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--appendonly", "no"]
    command += ["--maxmemory-policy", "allkeys-lru"]
    environment = os.environ | dict.fromkeys(("MALLOC_CONF", "JE_MALLOC_CONF"), "dirty_decay_ms:-1" if warm else "")
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            pool = redis.ConnectionPool(host="127.0.0.1", port=port, socket_read_size=MIB)
            client = redis.Redis(connection_pool=pool)
            while server.poll() is None:
                with contextlib.suppress(redis.ConnectionError):
                    client.ping()
                    break
                time.sleep(0.05)
            yield Valkey(client, warm=warm)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default=shutil.which("valkey-server") or shutil.which("redis-server"))
    parser.add_argument("--batch", type=Shape.parse, action="append", metavar="COUNTxSIZE")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if not options.server:
        parser.error("Neither valkey-server nor redis-server is on PATH. Install one, or pass --server.")

    with (
        running_valkey(options.server, warm=False) as valkey,
        running_valkey(options.server, warm=True) as warm_valkey,
        tensorway.local_node(memory=DATA_BYTES * 5 // 4) as node,
        tensorway.connect(node.address, transport="shm") as shm,
        tensorway.connect(node.address, transport="tcp") as tcp,
    ):
        subjects: list[Subject] = [Memcpy(), Tensorway(shm), Tensorway(tcp), valkey, warm_valkey]
        workspace = Workspace(DATA_BYTES)
        figures: list[Figure] = []
        for shape in options.batch or DEFAULT_SHAPES:
            figures += measure(subjects, shape, workspace, rounds=options.rounds)
    print_figures(figures, baselines=("memcpy", "valkey", "valkey-warm"))


if __name__ == "__main__":
    main()
