"""Mooncake Store: a master, a storage daemon, and a client that reaches it over shared memory or TCP."""

import ctypes
import importlib
import os
import sys
from collections.abc import Sequence

import numpy as np

from cache_peers.install import MOONCAKE, PROGRAMS
from cache_peers.site import Site, free_port, listens
from tensorway.bench.cache import Batch, Paged
from tensorway.units import MIB

_SETTINGS = {
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(MIB),
    "MC_STORE_MEMCPY": "1",
}


class Mooncake:
    name = "mooncake"

    def __init__(self, site: Site, *, shared_memory: bool) -> None:
        os.environ.update(_SETTINGS)
        master, daemon = _start_servers(site)
        for library in ("libibverbs.so.1", "libnuma.so.1"):
            ctypes.CDLL(str(PROGRAMS / "lib" / library))
        sys.path.append(str(MOONCAKE))
        module = importlib.import_module("mooncake.store")

        self._store, size = module.MooncakeDistributedStore(), len(site.buffers)
        if shared_memory:
            _check([self._store.setup_dummy(0, 16 * MIB, daemon)])
            # The daemon copies to and from these itself, so they must be memory that it can map.
            self._allocator = module.MooncakeHostMemAllocator()
            own = memoryview((ctypes.c_char * size).from_address(self._allocator.alloc(size))).cast("B")
            own[:] = site.buffers
            site.buffers = own
        else:
            _check([self._store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 16 * MIB, "tcp", "", master)])
        _check([self._store.register_buffer(ctypes.addressof(ctypes.c_char.from_buffer(site.buffers)), size)])

    def put(self, batch: Batch) -> None:
        if isinstance(batch.sources, Paged):
            _check(self._store.batch_put_from_multi_buffers(batch.keys, *_pieces(batch.sources)))
        else:
            _check(self._store.batch_put_from(batch.keys, *_places(batch, batch.source_address)))

    def get(self, batch: Batch) -> None:
        if isinstance(batch.destinations, Paged):
            _check(self._store.batch_get_into_multi_buffers(batch.keys, *_pieces(batch.destinations)))
        else:
            _check(self._store.batch_get_into(batch.keys, *_places(batch, batch.destination_address)))

    def end_round(self, batches: Sequence[Batch]) -> None:
        # A get leases its keys for seconds, during which they could not be evicted.
        _check([self._store.remove_all(force=True)])


def _start_servers(site: Site) -> tuple[str, str]:
    programs, environment = MOONCAKE / "mooncake", {"LD_LIBRARY_PATH": str(PROGRAMS / "lib")}
    master = free_port()
    flags = f"--rpc_address=127.0.0.1 --rpc_port={master} --metrics_host=127.0.0.1 --metrics_port={free_port()}"
    site.serve([programs / "mooncake_master", *flags.split()], listens(master), environment)
    daemon = free_port()
    flags = f"--host=127.0.0.1 --port={daemon} --metadata_server=P2PHANDSHAKE --protocol=tcp"
    flags += f" --master_server_address=127.0.0.1:{master} --global_segment_size={site.data_bytes * 3 // 2 // MIB}MB"
    site.serve([programs / "mooncake_client", *flags.split()], listens(daemon), environment)
    return f"127.0.0.1:{master}", f"127.0.0.1:{daemon}"


def _places(batch: Batch, start: int) -> tuple[list[int], list[int]]:
    size = batch.size // len(batch.keys)
    return list(range(start, start + batch.size, size)), [size] * len(batch.keys)


def _pieces(values: Paged) -> tuple[list[list[int]], list[list[int]]]:
    array, _, ids = values
    pieces, _, size = array.shape
    addresses = array.ctypes.data + np.add.outer(np.array(ids) * size, np.arange(pieces) * array.strides[0])
    return addresses.tolist(), [[size] * pieces] * len(ids)


def _check(codes: list[int]) -> None:
    if min(codes) < 0:
        raise RuntimeError(f"Mooncake failed with the code {min(codes)}.")
