"""SGLang's storage back end: pages go straight between its host pools and the cache."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)

from tensorway.engines.blocks import Pieces
from tensorway.engines.connection import LEASE_SECONDS, Connection
from tensorway.engines.keys import KeyScheme, digest
from tensorway.engines.options import UNCHAINED_REPLICAS, UnsupportedEngineError, read_options
from tensorway.engines.sglang.identity import Identity
from tensorway.engines.sglang.pools import HostPool
from tensorway.pages import Blocks

__all__ = ["TensorwayStorage"]

_KV = str(PoolName.KV)
# What the several kinds of host pool say of their pages. None of it depends on a pool's capacity.
_POOL_FACTS = (
    "layout",
    "storage_format_tag",
    "dtype",
    "temporal_dtype",
    "page_size",
    "size_per_token",
    "layer_num",
    "start_layer",
    "end_layer",
    "head_num",
    "head_dim",
    "v_head_dim",
    "kv_cache_dim",
)


class TensorwayStorage(HiCacheStorage):  # type: ignore[misc]
    """SGLang's factory makes one of these in each rank, and its cache controller is the only caller."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, factory_options: object = None) -> None:
        config = self._config = storage_config
        extra = config.extra_config or {}
        where = "--hicache-storage-backend-extra-config"
        self._options = read_options(extra, engine="sglang", where=where, shared=True, replicas=UNCHAINED_REPLICAS)
        if config.unified_suffixes is not None or config.unified_pool_plans is not None:
            raise UnsupportedEngineError(
                "TensorwayStorage keys pages by rank. Leave out --hicache-storage-key-scheme unified."
            )
        if config.kv_sharded_store:
            raise UnsupportedEngineError(
                "TensorwayStorage cannot serve ranks that each own some of the pages. Run without KV sharding."
            )
        # The older calls pass a page in another order of bytes.
        self._zero_copy = bool(extra.get("interface_v1"))
        self._pools: dict[str, HostPool] = {}
        self._identity = Identity(config.model_name, self._options.model_id)
        self._connection = Connection(self._options)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._pools[_KV] = HostPool(mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._pools[str(host_pool_name)] = HostPool(host_pool)

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return self._connection.match_prefix(self._keys(_KV, keys), lease=LEASE_SECONDS)

    def batch_get_v1(self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._get(_KV, keys, host_indices)

    def batch_set_v1(self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        stored = self._set(_KV, keys, host_indices)
        if before := extra_info and extra_info.prefix_keys:
            # Otherwise the older pages that these need would be evicted first.
            self._connection.match_prefix(self._keys(_KV, before))
        return stored

    def batch_exists_v2(self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        pages = self.batch_exists(keys)
        hits = {_KV: pages} if pages else {}
        lengths = set(range(1, pages + 1))
        for transfer in pool_transfers or ():
            # Such a pool never limits the hit, and one that is not reported is not read.
            if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:
                continue
            present = self._exists(transfer.name, keys[:pages])
            window = max(1, len(transfer.keys or ())) if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES else pages
            usable = _usable_lengths(present, window)
            lengths.intersection_update(usable)
            if usable:
                hits[transfer.name] = usable[-1]
        return PoolTransferResult(max(lengths, default=0), hits, sorted(lengths))

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return {each.name: self._get(each.name, each.keys or [], each.host_indices) for each in transfers}

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return {each.name: self._set(each.name, each.keys or [], each.host_indices) for each in transfers}

    def exists(self, key: str) -> bool:
        return self._exists(_KV, [key])[0]

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> torch.Tensor | None:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def batch_get(
        self, keys: Sequence[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        pages = target_locations or [self.mem_pool_host.get_dummy_flat_data_page() for _ in keys]
        filled = self._read(_KV, keys, pages)
        return [page if ok else None for page, ok in zip(pages, filled, strict=True)]

    def batch_set(
        self, keys: Sequence[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        return all(self._write(_KV, keys, values))

    def clear(self) -> None:
        self._connection.clear()

    def close(self) -> None:
        self._identity.close()
        self._connection.close()

    def _get(self, name: str, keys: Sequence[str], indices: torch.Tensor) -> list[bool]:
        host = self._pools[name]
        if not self._pair_up(name, keys, indices):
            return [False] * len(keys)
        if (pages := host.in_place(indices)) is not None:
            return self._read(name, keys, pages)
        copies = [host.pool.get_dummy_flat_data_page() for _ in keys]
        filled = self._read(name, keys, copies)
        for start, copy, ok in zip(host.starts(indices), copies, filled, strict=True):
            if ok:
                host.pool.set_from_flat_data_page(start, copy)
        return filled

    def _set(self, name: str, keys: Sequence[str], indices: torch.Tensor) -> list[bool]:
        host = self._pools[name]
        if not self._pair_up(name, keys, indices):
            return [False] * len(keys)
        if (pages := host.in_place(indices)) is None:
            pages = [host.pool.get_data_page(start, flat=True) for start in host.starts(indices)]
        return self._write(name, keys, pages)

    def _pair_up(self, name: str, keys: Sequence[str], indices: torch.Tensor | None) -> bool:
        """Whether there are pages to move, and slots for each. An error would end SGLang's storage thread."""
        if (0 if indices is None else len(indices)) == len(keys) * self._pools[name].span:
            return bool(keys)
        self._connection.warn(f"SGLang's {name} pages do not match their host indices, so Tensorway leaves them out.")
        return False

    def _exists(self, name: str, hashes: Sequence[str]) -> list[bool]:
        keys = self._keys(name, hashes)
        return self._connection.exists(keys) if keys else [False] * len(hashes)

    def _read(self, name: str, hashes: Sequence[str], pages: Sequence[Pieces]) -> list[bool]:
        if not (keys := self._keys(name, hashes)):
            return [False] * len(hashes)
        self._identity.note_loaded_kv()
        return self._connection.read(keys, pages)

    def _write(self, name: str, hashes: Sequence[str], pages: Sequence[Pieces]) -> list[bool]:
        if not (keys := self._keys(name, hashes)):
            self._connection.warn(
                "This server holds KV from before an update of its weights, so Tensorway stores and loads none. "
                "That ends at the next /flush_cache."
            )
            return [False] * len(hashes)
        sent = self._connection.write(
            keys, lambda indices: pages[indices] if isinstance(pages, Blocks) else [pages[at] for at in indices]
        )
        return [sent.get(index, True) for index in range(len(keys))]

    def _keys(self, name: str, hashes: Sequence[str]) -> list[str]:
        """Empty while the weights are in doubt.

        SGLang's hash of a page covers the tokens so far, the adapter's id, images and the cache salt.
        """
        if (model := self._identity.current()) is None:
            return []
        config, host = self._config, self._pools.get(name)
        pool = host and host.pool
        # Beside latent attention, which every rank has whole, these are split among the ranks.
        split = name == PoolName.MAMBA or (name in (PoolName.DRAFT, PoolName.DRAFT_SWA) and hasattr(pool, "head_num"))
        layout = digest(
            name,
            type(pool).__name__,
            [getattr(pool, fact, None) for fact in _POOL_FACTS],
            self._zero_copy,
            (config.tp_rank, config.tp_size) if split or not config.is_rank_replicated else None,
            (config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size),
            (config.dcp_rank, config.dcp_size),
        )
        scheme = KeyScheme(model=model, layout=layout, block_size=host.span if host else 1, salt=self._options.salt)
        return scheme.adopt(page.encode() for page in hashes)


def _usable_lengths(present: Sequence[bool], window: int) -> list[int]:
    """The lengths of the prefixes whose last `window` pages are all present."""
    lengths, run = [], 0
    for length, found in enumerate(present, 1):
        run = run + 1 if found else 0
        if run >= min(window, length):
            lengths.append(length)
    return lengths
