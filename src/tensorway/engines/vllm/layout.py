"""Cuts a worker's blocks into parts that do not depend on the number of ranks, where the heads allow it."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tensorway import Pages
from tensorway.engines.keys import digest
from tensorway.engines.options import UnsupportedEngineError
from tensorway.engines.paged import Transfer
from tensorway.engines.vllm import compat
from tensorway.engines.vllm.messages import part_keys

# Engines share KV if their numbers of ranks divide this.
_MAX_PARTS = 8
_STATES_BY_HEAD = ("MAMBA2", "GDN_ATTN")
_CANNOT_RESUME = {"CPU_MLA"}


class Layout:
    """One group's blocks on one rank."""

    def __init__(
        self, config: Any, specs: dict[str, Any], caches: dict[str, torch.Tensor], *, blocks: int, heads: dict[Any, int]
    ) -> None:
        """`heads` has the KV heads that an attention layer has on all ranks together, where that is known."""
        modules = [config.compilation_config.static_forward_context[name] for name in specs]
        layers = list(zip(specs.values(), modules, strict=True))
        views = [_by_block(name, caches.get(name), blocks) for name in specs]
        ranks = compat.get_tp_group().world_size
        # With MLA, or fewer KV heads than ranks, several ranks hold the same bytes. One saves, and all load.
        distinct = [
            getattr(spec, "max_tp_shards", None)
            or (heads.get(module, ranks) if getattr(spec, "num_kv_heads", 0) == 1 else ranks)
            for spec, module in layers
        ]
        shards = min(ranks, max(distinct))
        shard, replica = divmod(compat.get_tp_group().rank_in_group, ranks // shards)
        self.writes = replica == 0

        most = max(1, _MAX_PARTS // shards)
        self._steps: tuple[int, int] | None = None
        if all(_has_state_by_head(spec, module) for spec, module in layers):
            count = math.gcd(most, *(_state_parts(most, *module.kv_cache) for module in modules))
            pieces = [
                [piece for spec, module in layers for piece in _state_part(spec, part, count, *module.kv_cache)]
                for part in range(count)
            ]
        else:
            heads_of = [getattr(spec, "num_kv_heads", 0) for spec in specs.values()]
            by_head = heads_of == [view.shape[2] for view in views]
            views, self._steps, count = _cut(views, math.gcd(most, *heads_of) if by_head else 1)
            pieces = [views]
        self._pages = [Pages([view.permute(0, *_inner_order(view)) for view in part]) for part in pieces]
        self.parts = [f"{compat.get_pp_group().rank_in_group}.{shard * count + part}" for part in range(count)]

        shapes = [
            (view.dtype, view.shape[1:], [dim for dim in _inner_order(view) if view.shape[dim] > 1])
            for view in pieces[0]
        ]
        # Back ends pack keys and values differently within one shape, and the CPU's does so by instruction set.
        packing = [(spec.block_size, _backend(module), getattr(module, "isa", None)) for spec, module in layers]
        # A state that is not cut is only bytes here.
        states = self._steps and [(getattr(spec, "shapes", ()), getattr(spec, "dtypes", ())) for spec, _ in layers]
        self.digest = digest(compat.current_platform.device_name, list(specs), shapes, packing, states)

    def transfers(self, blocks: dict[str, int]) -> list[Transfer]:
        """Every part of the block that goes with each key."""
        if self._steps is None:
            parts = zip(self._pages, self.parts, strict=True)
            return [Transfer(pages, part_keys(blocks, [part]), list(blocks.values())) for pages, part in parts]
        block_step, part_step = self._steps
        rows = [block * block_step + part * part_step for block in blocks.values() for part in range(len(self.parts))]
        return [Transfer(self._pages[0], part_keys(blocks, self.parts), rows)]


def total_heads(models: Sequence[torch.nn.Module]) -> dict[Any, int]:
    """vLLM's attention layer knows only its own rank's heads. Its parent, or the projection beside it, knows all."""
    heads: dict[Any, Any] = {}
    for parent in (module for model in models for module in model.modules()):
        totals = {vars(each).get("total_num_kv_heads") for each in (parent, *parent.children())} - {None}
        if len(totals) == 1:
            heads |= dict.fromkeys(parent.children(), totals.pop())
    return heads


def _inner_order(view: torch.Tensor) -> list[int]:
    """The dimensions within a block as they lie in memory, which is the order with the longest runs."""
    return sorted(range(1, view.ndim), key=view.stride, reverse=True)


def _backend(module: Any) -> str:
    name: str = module.get_attn_backend().get_name()
    if name in _CANNOT_RESUME:
        raise UnsupportedEngineError(
            f"vLLM's attention back end {name} gives another answer when it resumes from a prefix, which "
            "is why vLLM turns its own prefix cache off there. Run it without --kv-transfer-config."
        )
    return name


def _by_block(name: str, cache: object, count: int) -> torch.Tensor:
    if not isinstance(cache, torch.Tensor) or cache.ndim != 4 or len(cache) % count:
        found = tuple(cache.shape) if isinstance(cache, torch.Tensor) else type(cache).__name__
        raise UnsupportedEngineError(
            f"The KV of {name} is {found}, and TensorwayConnector needs (blocks, heads, tokens, content) "
            f"for {count} blocks. Choose another attention back end, or run without --kv-transfer-config."
        )
    # A kernel may split each of the scheduler's blocks into several of its own.
    return cache.unflatten(0, (count, -1))  # type: ignore[no-any-return, no-untyped-call]


def _cut(views: list[torch.Tensor], count: int) -> tuple[list[torch.Tensor], tuple[int, int], int]:
    """Returns views with a row for each part of each block, the rows from block to block and from part to part, and
    the number of parts. With both in one dimension, one call moves them all. Rows in between go unused.
    """
    strides = [(view.stride(0), view.stride(2) * view.shape[2] // count) for view in views]
    steps = {(block // math.gcd(block, part), part // math.gcd(block, part)) for block, part in strides}
    if count == 1 or len(steps) > 1:
        return views, (1, 0), 1
    block_step, part_step = steps.pop()
    rows = (len(views[0]) - 1) * block_step + (count - 1) * part_step + 1
    firsts = [view[:, :, : view.shape[2] // count] for view in views]
    cut = [
        view.as_strided((rows, *view.shape[1:]), (view.stride(0) // block_step, *view.stride()[1:])) for view in firsts
    ]
    return cut, (block_step, part_step), count


def _has_state_by_head(spec: Any, module: Any) -> bool:
    known = hasattr(spec, "mamba_type") and spec.mamba_type.name in _STATES_BY_HEAD and len(spec.shapes) == 2
    return known and _state_groups(*module.kv_cache) > 0


def _state_groups(recent: torch.Tensor, state: torch.Tensor) -> int:
    """A layer keeps a (heads, head size, width) state, and its last few inputs to a convolution. Those have channels
    for each head, and two sets of `width` channels for each group of heads: queries and keys, or Mamba's B and C.
    """
    _, heads, head_size, width = state.shape
    return (max(recent.shape[1:]) - heads * head_size) // (2 * width)


def _state_parts(most: int, recent: torch.Tensor, state: torch.Tensor) -> int:
    count, groups = math.gcd(most, state.shape[1]), _state_groups(recent, state)
    return count if count % groups == 0 else math.gcd(count, groups)


def _state_part(spec: Any, part: int, count: int, recent: torch.Tensor, state: torch.Tensor) -> list[torch.Tensor]:
    """Some heads, and the channels of their groups. Where parts share a group, each has a copy, as ranks do."""
    _, heads, head_size, width = state.shape
    groups, channels = _state_groups(recent, state), 1 if recent.shape[1] > recent.shape[2] else 2
    if spec.mamba_type.name == "MAMBA2":
        own, *shared = recent.split([heads * head_size, groups * width, groups * width], channels)  # type: ignore[no-untyped-call]
    else:
        *shared, own = recent.split([groups * width, groups * width, heads * head_size], channels)  # type: ignore[no-untyped-call]
    first, some = part * groups // count * width, max(1, groups // count) * width
    shared = [each.narrow(channels, first, some) for each in shared]
    return [state.chunk(count, 1)[part], own.chunk(count, channels)[part], *shared]
