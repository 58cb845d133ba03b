"""SGLang's own host pools, made from CPU tensors in place of a GPU's."""

import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

PAGE = 4
LAYERS = 3
CPU = torch.device("cpu")


def storage_config(**changes):
    ranks = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0, "attn_cp_size": 1}
    flags = {"is_mla_model": False, "enable_storage_metrics": False, "is_page_first_layout": True}
    return HiCacheStorageConfig(**ranks | flags | {"model_name": "org/model"} | changes)


def host_pool(kind="mha", layout="page_first", *, seed=0, dtype=torch.bfloat16, pages=12):
    """It is full of random bytes."""
    tokens = pages * PAGE

    def layers(*shape):
        tensors = tuple(torch.zeros(tokens, *shape, dtype=dtype) for _ in range(LAYERS))
        return tensors, torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.uint64)

    extent = {"pin_memory": False, "device_capacity_tokens": tokens, "start_layer": 0, "end_layer": LAYERS}
    common = {"page_size": PAGE, "dtype": dtype, "device": CPU}
    if kind == "mha":
        (k, k_table), (v, v_table) = layers(2, 8), layers(2, 8)
        buffers = info.KVBuffers(k=k, v=v, k_data_ptrs=k_table, v_data_ptrs=v_table, layout=info.KVBufferLayout.NHD)
        described = info.MHABufferInfo(buffers=buffers, head_num=2, head_dim=8, v_head_dim=8, **common)
        pool = MHATokenToKVPoolHost(described, 1.5, 0, PAGE, layout, **extent)
    else:
        buffers, table = layers(1, 32)
        widths = {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "kv_cache_dim": 32, "device_layer_num": LAYERS}
        described = info.MLABufferInfo(
            buffers=buffers, data_ptrs=table, layer_indices=tuple(range(LAYERS)), **widths, **common
        )
        pool = MLATokenToKVPoolHost(described, 1.5, 0, PAGE, layout, target_layer_num=LAYERS, **extent)
    scramble([pool.kv_buffer], seed)
    return pool


def mamba_pool(*, seed=0, side_state=False):
    described = info.MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 8, 2, 4, 4),
        conv=(torch.zeros(LAYERS, 8, 6, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(8, 5),) if side_state else (),
    )
    pool = MambaPoolHost(described, 1.5, 0, device_capacity=8, pin_memory=False, layout="page_first")
    scramble([pool.temporal_buffer, *pool.conv_buffer, *pool.slot_state_buffers], seed)
    return pool


def scramble(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors:
        tensor.view(torch.uint8).random_(generator=generator)


def slots(pool, pages):
    return torch.tensor([page * pool.page_size + slot for page in pages for slot in range(pool.page_size)])


def contents(pool):
    """Each page's bytes, as SGLang itself reads them."""
    starts = range(0, pool.size, pool.page_size)
    return [pool.get_data_page(start, flat=True).view(torch.uint8).numpy().tobytes() for start in starts]


def after_copy(source, source_pages, target, target_pages):
    """What `target` must hold once those pages, and no others, have come from `source`."""
    pages, expected = contents(source), contents(target)
    for old, new in zip(source_pages, target_pages, strict=True):
        assert expected[new] != pages[old]
        expected[new] = pages[old]
    return expected
