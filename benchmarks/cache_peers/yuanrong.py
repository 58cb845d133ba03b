"""openYuanrong's data system: one worker with its own metastore, and a client over shared memory."""

import importlib
import json
import os
import sys
from collections.abc import Sequence

import numpy as np

from cache_peers import pieces
from cache_peers.install import YUANRONG
from cache_peers.site import Site, free_port
from tensorway.bench.cache import Batch, Paged
from tensorway.units import MIB

_TUNING = {
    "start_metastore_service": "true",
    "shared_memory_populate": "true",
    "enable_fallocate": "false",
    "arena_per_tenant": "1",
    "oc_shm_transfer_threshold_kb": "1",
    "rocksdb_write_mode": "none",
    # Or it writes lines to its log for every call.
    "minloglevel": "1",
    "log_monitor": "false",
    # No stream service, whose threads poll.
    "sc_regular_socket_num": "0",
    "sc_stream_socket_num": "0",
    # It is stopped between its turns.
    "client_dead_timeout_s": "3600",
    "node_timeout_s": "3600",
    "node_dead_timeout_s": "7200",
}


class Yuanrong:
    name = "yuanrong"

    def __init__(self, site: Site) -> None:
        package, port = YUANRONG / "yr" / "datasystem", free_port()
        defaults = json.loads((package / "worker_config.json").read_text())
        settings = {name: entry.get("value", "") for name, entry in defaults.items()} | _TUNING
        settings |= {
            "worker_address": f"127.0.0.1:{port}",
            "metastore_address": f"127.0.0.1:{free_port()}",
            # Its allocator rounds large values up, and needs room to place them.
            "shared_memory_size_mb": site.data_bytes * 5 // 4 // MIB + 256,
        }
        flags = [f"--{name}={value}".replace("=./datasystem", f"={site.folder}") for name, value in settings.items()]
        command = [package / "datasystem_worker", *(flag for flag in flags if not flag.endswith("="))]
        site.serve(command, (site.folder / "probe" / "ready").exists, {"LD_LIBRARY_PATH": str(package / "lib")})

        os.environ.update(
            DATASYSTEM_CLIENT_LOG_DIR=str(site.folder),
            DATASYSTEM_MIN_LOG_LEVEL="1",
            DATASYSTEM_LOG_MONITOR_ENABLE="false",
        )
        sys.path.append(str(YUANRONG))
        module = importlib.import_module("yr.datasystem")
        self._client = module.KVClient("127.0.0.1", port, enable_exclusive_connection=True)
        self._client.init()

    def put(self, batch: Batch) -> None:
        if isinstance(batch.sources, Paged):
            # It lends its shared memory, so the pieces are copied once.
            array, _, ids = batch.sources
            buffers = self._client.mcreate(batch.keys, [batch.size // len(ids)] * len(ids))
            for buffer, block in zip(buffers, ids, strict=True):
                np.frombuffer(buffer.MutableData(), np.uint8).reshape(len(array), -1)[:] = array[:, block]
            self._client.mset_buffer(buffers)
        elif len(batch.keys) == 1:
            self._client.set(batch.keys[0], batch.sources[0])
        elif failed := self._client.mset(batch.keys, batch.sources):
            raise RuntimeError(f"openYuanrong did not store {len(failed)} keys.")

    def get(self, batch: Batch) -> None:
        found = self._client.get_read_only_buffers(batch.keys)
        pieces.fill(batch.destinations, (each.immutable_data() for each in found))

    def end_round(self, batches: Sequence[Batch]) -> None:
        keys = [key for batch in batches for key in batch.keys]
        for start in range(0, len(keys), 1000):
            self._client.delete(keys[start : start + 1000])
